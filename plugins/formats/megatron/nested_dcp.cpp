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
    return has_megatrons_names(folder) && is_nested(folder) && !exists(folder / "metadata.json") ? surer_than_general
                                                                                                 : 0;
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
    for (const StoredTensor& item : gatherer.checkpoint().tensors) {
      // A namespace is one item, and a dict one for each key.
      if (item.name == "args") {
        open_item(gatherer, item, [&](const Value& value) { arguments = pickle::to_data(value); });
      } else if (item.name.starts_with("args.") && item.dtype == DType::u8) {
        open_item(gatherer, item, [&](const Value& value) {
          arguments.set(item.name.substr(item.name.find('.') + 1), pickle::to_data(value));
        });
      }
    }
    if (!arguments.is_table()) arguments = {};
    return gatherer.finish();
  }

  void arrange(const Plan& plan, const Data& /*options*/, Checkpoint& output) const override {
    distcp::arrange(plan, std::string(release) + "/", output);
  }

  void describe(const Plan& /*plan*/, const Checkpoint& output, const Emit& emit) const override {
    Checkpoint nested = output;
    for (const StoredTensor& tensor : output.tensors)
      nested.entries[tensor.name].path = {"model", std::string(wrapper) + tensor.name};
    distcp::describe(nested, std::string(release) + "/",
                     {.values = {{torch::saved(release_arguments(output)), {"args"}},
                                 {torch::saved(opcodes::of(Data(3.0))), {"checkpoint_version"}},
                                 {torch::saved(opcodes::integer(0)), {"iteration"}}}},
                     emit);
    emit(tracker_file, 0, release);
  }

  std::string naming() const override { return "megatron-fsdp"; }
};

}  // namespace

void add_nested_dcp(Registry& registry) { registry.add<NestedDcp>("megatron-dcp"); }

}  // namespace shardwright::megatron
