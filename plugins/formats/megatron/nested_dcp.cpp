// --ckpt-format fsdp_dtensor and torch_dcp: the whole state, as torch's DCP flattens it. The first is written too.
#include <shardwright/files.hpp>

#include "megatron.hpp"

namespace shardwright::megatron {
namespace {

/// Megatron-FSDP wraps the model once.
constexpr std::string_view wrapper = "module.";

class NestedDcp final : public Format {
 public:
  int recognise(const Location& path) const override {
    const Location folder = dcp_folder(path);
    return !exists(folder / "metadata.json") && names_in(folder) == Names::nested ? surer_than_general : 0;
  }

  Checkpoint read(const Location& path) const override {
    Gatherer gatherer(dcp_folder(path), naming_name);
    distcp::read(gatherer, [&](const std::string& name, StatePath recorded) -> std::optional<StatePath> {
      if (passes_over(gatherer, name)) return std::nullopt;
      if (!name.starts_with("model.")) return recorded;
      const std::string own = name.substr(name.find('.') + 1);
      return StatePath{"model", own.starts_with(wrapper) ? own.substr(wrapper.size()) : own};
    });
    Data& arguments = gatherer.provenance().arguments;
    // A namespace is one item, and a dict one for each key.
    std::vector<const StoredTensor*> items;
    for (const StoredTensor& item : gatherer.checkpoint().tensors) {
      if (item.name == "args" || (item.name.starts_with("args.") && item.dtype == DType::u8)) items.push_back(&item);
    }
    side_by_side(gatherer.checkpoint().folder, items.size(), [&](std::size_t i, const AwaitTurn& await_turn) {
      const std::string& name = items[i]->name;
      const auto take = [&](const Value& value) {
        (name == "args" ? arguments : arguments.set(name.substr(name.find('.') + 1), {})) = pickle::to_data(value);
      };
      open_item(gatherer, *items[i], take, await_turn);
    });
    if (!arguments.is_table()) arguments = {};
    return gatherer.finish();
  }

  void arrange(const Plan& plan, const Data& /*options*/, Checkpoint& output) const override {
    distcp::arrange(plan, std::string(release) + "/", output);
  }

  void describe(const Plan& /*plan*/, const Checkpoint& output, const Emit& emit) const override {
    const auto path_of = [](const std::string& name) { return StatePath{"model", std::string(wrapper) + name}; };
    distcp::describe(output, std::string(release) + "/",
                     {.values = {{torch::saved(release_arguments(output)), {"args"}},
                                 {torch::saved(opcodes::of(Data(3.0))), {"checkpoint_version"}},
                                 {torch::saved(opcodes::integer(0)), {"iteration"}}},
                      .path_of = path_of},
                     emit);
    emit(tracker_file, 0, release);
  }

  std::string naming() const override { return "megatron-fsdp"; }
};

}  // namespace

void add_nested_dcp(Registry& registry) { registry.add<NestedDcp>("megatron-dcp"); }

}  // namespace shardwright::megatron
