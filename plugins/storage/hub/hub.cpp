// hf://, the Hugging Face Hub.
#include <shardwright/lazy.hpp>
#include <shardwright/plugin.hpp>
#include <shardwright/storage.hpp>

namespace {
using namespace shardwright;

class Hub final : public Storage {
 public:
  std::shared_ptr<const Volume> connect(const std::filesystem::path& path) const override {
    return std::shared_ptr<const Volume>(
        lazy_function<Volume*(const char*)>("hub_volume", "shardwright_connect_hub")(path.c_str()));
  }
  bool is_read_only() const override { return true; }
};

}  // namespace

SHARDWRIGHT_PLUGIN("hub", registry) { registry.add<Hub>("hf"); }
