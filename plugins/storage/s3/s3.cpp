// s3://, for AWS S3 and the servers that speak its protocol.
#include <shardwright/lazy.hpp>
#include <shardwright/plugin.hpp>
#include <shardwright/storage.hpp>

namespace {
using namespace shardwright;

class S3 final : public Storage {
 public:
  std::shared_ptr<const Volume> connect(const std::filesystem::path& path) const override {
    return std::shared_ptr<const Volume>(
        lazy_function<Volume*(const char*)>("s3_volume", "shardwright_connect_s3")(path.c_str()));
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("s3", registry) { registry.add<S3>("s3"); }
