// --ckpt-format torch_dist: a DCP save under Megatron's own keys, and a state that all ranks share.
#include <algorithm>
#include <shardwright/files.hpp>

#include "megatron.hpp"

namespace shardwright::megatron {
namespace {

constexpr const char* common_file = "common.pt";
constexpr const char* common_item = "common_state/shard_0_1";
/// Where describe() puts the layers' empty extra states.
constexpr const char* filler_file = "__0_1.distcp";
constexpr const char* extra_state_infix = "._extra_state/shard_";

class TorchDist final : public Format {
 public:
  int recognise(const Location& given) const override {
    const Location path = dcp_folder(given);
    if (!is_regular_file(path / "metadata.json")) return names_in(path) == Names::flat ? surer_than_general : 0;
    try {
      return read_json_file(path / "metadata.json").has("sharded_backend") ? surer_than_general : 0;
    } catch (const Error&) {
      return 0;
    }
  }

  Checkpoint read(const Location& path) const override {
    const Location folder = dcp_folder(path);
    const Data metadata = exists(folder / "metadata.json") ? read_json_file(folder / "metadata.json") : Data();
    if (const Data& backend = metadata["sharded_backend"]; !backend.is_null() && backend != Data("torch_dist")) {
      throw Error("cannot read the backend " + backend.json(),
                  {.where = backend.origin(), .works = "Megatron's --ckpt-convert-format torch_dist"});
    }
    Gatherer gatherer(folder, naming_name);
    gatherer.claim({"metadata.json"});
    bool has_moments = false;
    distcp::read(gatherer, [&](const std::string& name, const StatePath&) -> std::optional<StatePath> {
      if (passes_over(gatherer, name)) return std::nullopt;
      const std::size_t dot = name.find('.');
      if (!name.starts_with("optimizer.") && !name.starts_with("chained_")) return StatePath(1, name);
      has_moments = true;
      return dot == std::string::npos ? StatePath(1, name) : StatePath{name.substr(0, dot), name.substr(dot + 1)};
    });
    read_common(gatherer, has_moments);
    require_written_files(gatherer);
    return gatherer.finish();
  }

  void arrange(const Plan& plan, const Data& /*options*/, Checkpoint& output) const override {
    const auto common = std::ranges::find(plan.tensors, common_file, &PlannedTensor::name);
    Plan sharded;
    if (common != plan.tensors.end()) {
      sharded = plan;
      sharded.tensors.erase(sharded.tensors.begin() + (common - plan.tensors.begin()));
    }
    distcp::arrange(common == plan.tensors.end() ? plan : sharded, step_of(output) + "/", output);
    if (common != plan.tensors.end()) {
      output.tensors.insert(output.tensors.begin() + (common - plan.tensors.begin()),
                            {common_file, DType::u8, common->shape, {{whole(common->shape), output.files.size()}}});
      output.files.push_back({step_of(output) + "/" + common_file, common->shape.front(), 0});
    }
    const auto is_state = [](const auto& entry) { return entry.first == dotted(entry.second.path); };
    if (!resumes(output) && std::ranges::any_of(output.entries, is_state))
      output.notes.emplace_back(
          "this is a release, from which Megatron loads the weights and no other trainer's state");
  }

  void describe(const Plan& plan, const Checkpoint& output, const Emit& emit) const override {
    using namespace opcodes;
    const std::string step = step_of(output);
    // Megatron names every tensor by itself, however a source nested them.
    const auto path_of = [](const std::string& name) { return StatePath(1, name); };
    distcp::describe(
        output, step + "/",
        {.values = {{torch::saved(list(of(Data()))), extra_states(plan)}}, .unlisted = common_file, .path_of = path_of},
        emit);
    if (!resumes(output)) {
      emit(step + "/" + common_file, 0,
           torch::saved(dict(text("args") + release_arguments(output) + text("checkpoint_version") + of(Data(3.0)) +
                             text("iteration") + integer(0))));
    }
    emit(step + "/metadata.json", 0,
         Data{{"sharded_backend", "torch_dist"},
              {"sharded_backend_version", 1},
              {"common_backend", "torch"},
              {"common_backend_version", 1}}
             .json());
    emit(tracker_file, 0, resumes(output) ? std::to_string(iteration_of(output)) : step);
  }

  std::string naming() const override { return naming_name; }
  bool holds_training_state() const override { return true; }

 private:
  /// The arguments, the parameter groups and the scheduler. They are carried over only beside the moments.
  static void read_common(Gatherer& gatherer, bool has_moments) {
    Checkpoint& checkpoint = gatherer.checkpoint();
    if (is_regular_file(checkpoint.folder / common_file)) {
      const std::size_t file = gatherer.add_file(common_file).value();
      const Shape shape{checkpoint.files[file].size_bytes};
      gatherer.tensor(StatePath(1, common_file), DType::u8, shape).pieces.push_back({whole(shape), file});
      checkpoint.entries[common_file] = {StatePath(1, common_file), true};
    }
    const auto is_common = [](const StoredTensor& tensor) {
      return tensor.name == common_file || tensor.name == common_item;
    };
    for (const StoredTensor& tensor : checkpoint.tensors) {
      if (!is_common(tensor)) continue;
      if (!has_moments)
        gatherer.leave_out(tensor.name, "the trainer's arguments and counters, without an optimizer to resume");
      if (gatherer.provenance().arguments.has("num_layers")) continue;
      open_item(gatherer, tensor, [&](const Value& root) {
        gatherer.provenance().arguments = arguments_in(root.kind == Value::Kind::list ? root.item(0) : root);
      });
    }
    if (!has_moments) std::erase_if(checkpoint.tensors, is_common);
  }

  /// A trainer's save may have been stripped to its weights. One of ours lacks a file only if it was lost.
  static void require_written_files(Gatherer& gatherer) {
    const Location folder = gatherer.checkpoint().folder;
    const auto is_labelled = [](const StoredFile& file) { return file.job.has_value(); };
    if (std::ranges::none_of(gatherer.checkpoint().files, is_labelled)) return;
    const auto found = distcp::mentioned(folder, {extra_state_infix, common_item});
    if (!found.contains(extra_state_infix)) return;
    gatherer.add_archive(filler_file, {}, [](const torch::Archive& /*archive*/, std::size_t /*file*/) {});
    if (!is_regular_file(folder / "metadata.json")) gatherer.add_file("metadata.json");
    if (!is_regular_file(folder / common_file) && !found.contains(common_item)) gatherer.add_file(common_file);
  }

  static bool resumes(const Checkpoint& output) {
    return output.entries.contains(common_file) || output.entries.contains(common_item);
  }

  static std::int64_t iteration_of(const Checkpoint& output) {
    const Data& iteration = output.provenance->arguments["iteration"];
    return iteration.is_int() ? std::max<std::int64_t>(1, iteration.as_int()) : 1;
  }

  static std::string step_of(const Checkpoint& output) {
    return resumes(output) ? "iter_" + padded(iteration_of(output), 7) : release;
  }

  /// Megatron's modules each ask for an extra state, which only FP8 training fills.
  static std::vector<std::string> extra_states(const Plan& plan) {
    std::vector<std::string> names;
    for (const PlannedTensor& tensor : plan.tensors) {
      // A weight that is stored in parts has one state.
      const bool is_weight = tensor.name.ends_with(".weight") || tensor.name.ends_with(".weight.query");
      if (!is_weight || has_part(tensor.name, "optimizer.")) continue;
      std::vector<std::string> modules{tensor.name.substr(0, tensor.name.rfind(".weight"))};
      if (modules[0].ends_with(".linear_proj"))
        modules.push_back(modules[0].substr(0, modules[0].rfind('.')) + ".core_attention");
      const bool by_layer = tensor.name.starts_with("decoder.layers.") && std::isdigit(tensor.name[15]) == 0;
      Shape stack(tensor.shape.begin(),
                  tensor.shape.begin() + (by_layer ? 1 : 0) + (has_part(tensor.name, ".experts.experts.") ? 1 : 0));
      if (stack.empty()) stack = {1};
      for (std::int64_t item = 0; item < count(stack); ++item) {
        const Shape place = stack.size() == 1 ? Shape{item} : Shape{item / stack[1], item % stack[1]};
        for (const std::string& module : modules)
          names.push_back(module + extra_state_infix + dotted(Data(place).as_list()) + "_" +
                          dotted(Data(stack).as_list()));
      }
    }
    return names;
  }
};

}  // namespace

void add_torch_dist(Registry& registry) { registry.add<TorchDist>("megatron"); }

}  // namespace shardwright::megatron
