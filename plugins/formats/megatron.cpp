// Megatron-Core's torch_dist, its plain DCP saves, and the older files for each rank.
// namings/megatron.naming.toml has the tensors.
#include <algorithm>
#include <shardwright/files.hpp>
#include <shardwright/plugin.hpp>
#include <utility>

#include "support/distcp.hpp"

namespace {
using namespace shardwright;
using pickle::Value;

constexpr const char* naming_name = "megatron";
constexpr const char* common_file = "common.pt";
constexpr const char* common_item = "common_state/shard_0_1";
/// Where describe() puts the layers' empty extra states.
constexpr const char* filler_file = "__0_1.distcp";
constexpr const char* why_random_state = "each rank's random state cannot be carried over: resume with --no-load-rng";
/// These formats lie in files that a general format also takes for its own.
constexpr int surer_than_general = 3;

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

Data arguments_in(const Value& state) {
  Data arguments = pickle::to_data(state["args"]);
  if (!arguments.is_table()) return {};
  arguments.set("iteration", pickle::to_data(state["iteration"]));
  return arguments;
}

/// A DCP save may be named by its hidden metadata file.
Location dcp_folder(const Location& path) {
  return path.filename() == distcp::metadata_name ? absolute(path).parent_path() : path;
}

bool has_megatrons_names(const Location& folder) {
  return distcp::mentions(folder, ".self_attention.linear_proj.weight") &&
         distcp::mentions(folder, "embedding.word_embeddings.weight");
}

/// fsdp_dtensor and torch_dcp keep the nested state's keys in the names, and torch_dist does not.
bool is_nested(const Location& folder) {
  return distcp::mentions(folder, "model.embedding.word_embeddings.weight") ||
         distcp::mentions(folder, "model.module.");
}

/// Returns whether an item of a save cannot be carried, and accounts for it if so.
bool passes_over(Gatherer& gatherer, const std::string& name) {
  const std::string key = name.substr(0, name.find('/'));
  if (contains(name, "_extra_state")) {
    gatherer.leave_out(key, "a layer's scaling history for FP8 training, which training builds anew");
  } else if (name.starts_with("rng_state") || name.starts_with("rerun_state")) {
    gatherer.leave_out(key.substr(0, key.find('.')), why_random_state);
  } else if (contains(name, "optimizer.distributed.")) {
    gatherer.leave_out(key,
                       "the optimizer's state cannot be carried over, since it lies in dp_reshardable buckets: save "
                       "with --dist-ckpt-optim-fully-reshardable, or resume with --no-load-optim");
  } else {
    return false;
  }
  return true;
}

/// Gives `use` the value of an item that DCP stores as bytes.
void open_item(const Gatherer& gatherer, const StoredTensor& item, const std::function<void(const Value&)>& use) {
  if (item.pieces.empty()) return;
  const Piece& piece = item.pieces.front();
  torch::reading(gatherer.path_of(piece.file), [&] {
    const torch::Archive archive(gatherer.path_of(piece.file),
                                 Range{piece.offset_bytes, piece.offset_bytes + count(piece.region)});
    use(archive.root());
  });
}

/// --ckpt-format fsdp_dtensor and torch_dcp: the whole state, as torch's DCP flattens it.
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
      if (recorded.size() == 1 && name.starts_with("model."))
        return StatePath{"model", name.substr(name.find('.') + 1)};
      return recorded;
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
};

class TorchDist final : public Format {
 public:
  int recognise(const Location& given) const override {
    const Location path = dcp_folder(given);
    if (!is_regular_file(path / "metadata.json"))
      return has_megatrons_names(path) && !is_nested(path) ? surer_than_general : 0;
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
    Plan sharded = plan;
    const auto common = std::ranges::find(plan.tensors, common_file, &PlannedTensor::name);
    std::erase_if(sharded.tensors, [](const PlannedTensor& tensor) { return tensor.name == common_file; });
    distcp::arrange(sharded, step_of(output) + "/", output);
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
    Checkpoint flat = output;
    for (auto& [name, entry] : flat.entries) entry.path = StatePath(1, name);
    distcp::describe(flat, step + "/",
                     {.fillers = extra_states(plan), .filler = torch::saved(list(of(Data()))), .unlisted = common_file},
                     emit);
    if (!resumes(output)) {
      Data arguments = output.provenance->arguments;
      arguments.set("iteration", 0);
      emit(step + "/" + common_file, 0,
           torch::saved(dict(text("args") + instance(global("argparse", "Namespace"), of(arguments)) +
                             text("checkpoint_version") + of(Data(3.0)) + text("iteration") + integer(0))));
    }
    emit(step + "/metadata.json", 0,
         Data{{"sharded_backend", "torch_dist"},
              {"sharded_backend_version", 1},
              {"common_backend", "torch"},
              {"common_backend_version", 1}}
             .json());
    emit("latest_checkpointed_iteration.txt", 0, resumes(output) ? std::to_string(iteration_of(output)) : step);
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
    if (std::ranges::none_of(gatherer.checkpoint().files, is_labelled) || !distcp::mentions(folder, filler_file))
      return;
    gatherer.add_archive(filler_file, {}, [](const torch::Archive& /*archive*/, std::size_t /*file*/) {});
    if (!is_regular_file(folder / "metadata.json")) gatherer.add_file("metadata.json");
    if (!is_regular_file(folder / common_file) && !distcp::mentions(folder, common_item))
      gatherer.add_file(common_file);
  }

  static bool resumes(const Checkpoint& output) {
    return output.entries.contains(common_file) || output.entries.contains(common_item);
  }

  static std::int64_t iteration_of(const Checkpoint& output) {
    const Data& iteration = output.provenance->arguments["iteration"];
    return iteration.is_int() ? std::max<std::int64_t>(1, iteration.as_int()) : 1;
  }

  /// From a release, Megatron loads no optimizer.
  static std::string step_of(const Checkpoint& output) {
    return resumes(output) ? "iter_" + padded(iteration_of(output), 7) : "release";
  }

  /// Megatron's modules each ask for an extra state, which only FP8 training fills.
  static std::vector<std::string> extra_states(const Plan& plan) {
    std::vector<std::string> names;
    for (const PlannedTensor& tensor : plan.tensors) {
      if (!tensor.name.ends_with(".weight") || contains(tensor.name, "optimizer.")) continue;
      std::vector<std::string> modules{tensor.name.substr(0, tensor.name.rfind('.'))};
      if (modules[0].ends_with(".linear_proj"))
        modules.push_back(modules[0].substr(0, modules[0].rfind('.')) + ".core_attention");
      const bool by_layer = tensor.name.starts_with("decoder.layers.") && std::isdigit(tensor.name[15]) == 0;
      Shape stack(tensor.shape.begin(),
                  tensor.shape.begin() + (by_layer ? 1 : 0) + (contains(tensor.name, ".experts.experts.") ? 1 : 0));
      if (stack.empty()) stack = {1};
      for (std::int64_t item = 0; item < count(stack); ++item) {
        const Shape place = stack.size() == 1 ? Shape{item} : Shape{item / stack[1], item % stack[1]};
        for (const std::string& module : modules)
          names.push_back(module + "._extra_state/shard_" + dotted(Data(place).as_list()) + "_" +
                          dotted(Data(stack).as_list()));
      }
    }
    return names;
  }
};

/// The number that follows `marker` in a tensor's name.
struct NumberInName {
  NumberInName(const std::string& name, std::initializer_list<std::string_view> markers) {
    for (const std::string_view marker : markers) {
      const std::size_t found = name.find(marker);
      if (found == std::string::npos) continue;
      begin = found + marker.size();
      size = std::min(name.find('.', begin), name.size()) - begin;
      if (const auto numbers = numbers_in(std::string_view(name).substr(begin, size), "#")) value = numbers->front();
      return;
    }
  }

  static NumberInName of_layer(const std::string& name) { return {name, {"decoder.layers.", "encoder.layers."}}; }
  static NumberInName of_expert(const std::string& name) {
    return {name,
            {".local_experts.", ".experts.linear_fc1.weight", ".experts.linear_fc2.weight", ".experts.linear_fc1.bias",
             ".experts.linear_fc2.bias"}};
  }

  std::string shifted(std::string name, std::int64_t by) const {
    return value ? name.replace(begin, size, std::to_string(*value + by)) : name;
  }

  std::size_t begin = 0;
  std::size_t size = 0;
  std::optional<std::int64_t> value;
};

constexpr const char* rank_file = "model_optim_rng.pt";

std::vector<std::pair<std::string, Shape>> rank_folders(const Location& folder) {
  for (const char* pattern : {"mp_rank_#_#_#", "mp_rank_#_#", "mp_rank_#"}) {
    if (auto found = numbered_files(folder, pattern); !found.empty()) return found;
  }
  return {};
}

/// Layers and experts count from 0 on each rank, so they are given their numbers in the whole model.
class LegacyReader {
 public:
  explicit LegacyReader(const Location& folder) : gatherer_(folder, naming_name), folder_(folder) {}

  Checkpoint read() {
    const auto folders = rank_folders(folder_);
    const auto first =
        std::ranges::find_if(folders, [&](const auto& one) { return exists(folder_ / one.first / rank_file); });
    if (first == folders.end()) throw Error((folder_ / folders.front().first / rank_file).string() + " is missing");
    open(first->first + "/" + rank_file,
         [&](const torch::Archive& archive) { read_arguments(archive.root(), folders); });
    count_layers();
    for (std::int64_t rank = 0; rank < mesh_.ranks(); ++rank) {
      // With experts cut over fewer ranks than the rest, only some pairs of tp and ep ranks exist.
      if (is_folded_ && !exists(folder_ / name_of(rank))) continue;
      gatherer_.add_archive(name_of(rank), rank,
                            [&](const torch::Archive& archive, std::size_t file) { add_rank(archive, rank, file); });
    }
    gatherer_.provenance().unplaced = mesh_;
    return gatherer_.finish();
  }

 private:
  void open(const std::string& name, const std::function<void(const torch::Archive&)>& use) const {
    torch::reading(folder_ / name, [&] { use(torch::Archive(folder_ / name)); });
  }

  void read_arguments(const Value& state, const std::vector<std::pair<std::string, Shape>>& folders) {
    if (const Data version = pickle::to_data(state["checkpoint_version"]); version.is_number() && version.as_real() < 2)
      throw Error("its checkpoint_version is " + version.json() + ", and before 2.0 Q, K and V lay in another order");
    const Data& arguments = gatherer_.provenance().arguments = arguments_in(state);
    Shape seen(3, 1);
    for (const auto& one : folders) {
      for (std::size_t i = 0; i < one.second.size(); ++i) seen[i] = std::max(seen[i], one.second[i] + 1);
    }
    // A lone suffix counts stages, unless the arguments say that there are expert ranks.
    const std::int64_t ep = arguments.integer("expert_model_parallel_size", seen[2]);
    const std::int64_t pp = arguments.integer("pipeline_model_parallel_size", ep > 1 && seen[2] == 1 ? 1 : seen[1]);
    const std::int64_t tp = arguments.integer("tensor_model_parallel_size", seen[0]);
    mesh_ = Mesh({{"pp", pp}, {"ep", ep}, {"tp", tp}});
    is_folded_ = ep > 1 && arguments.integer("expert_tensor_parallel_size", tp) != tp;
    if (ep > 1) local_experts_ = arguments.at("num_experts").as_count() / ep;
    if (!arguments.has("tensor_model_parallel_size"))
      gatherer_.provenance().doubt = "no stored arguments say how many ranks there were";
    account_for_rest(state);
  }

  void account_for_rest(const Value& state) {
    if (!state["rng_state"].is_none()) gatherer_.leave_out("rng_state", why_random_state);
    if (!state["optimizer"].is_none()) {
      gatherer_.leave_out(
          "optimizer",
          "its state cannot be carried over, since it does not name its parameters: save with "
          "--ckpt-format torch_dist --dist-ckpt-optim-fully-reshardable, or resume with --no-load-optim");
    }
    gatherer_.account_for_other_keys(state, [](const std::string& key) {
      return key == "args" || key == "rng_state" || key == "optimizer" || key == "model" || numbers_in(key, "model#");
    });
  }

  std::string name_of(std::int64_t rank) const {
    std::string name = "mp_rank_" + padded(mesh_.coordinate(rank, "tp"), 2);
    for (const char* axis : {"pp", "ep"}) {
      if (mesh_.size(axis) > 1) name += "_" + padded(mesh_.coordinate(rank, axis), 3);
    }
    return name + "/" + rank_file;
  }

  /// Visits the tensors of each virtual stage.
  static void for_each_tensor(const Value& state,
                              const std::function<void(std::int64_t, const std::string&, const Value&)>& visit) {
    const bool is_virtual = !state["model0"].is_none();
    for (std::int64_t chunk = 0; chunk == 0 || !state["model" + std::to_string(chunk)].is_none(); ++chunk) {
      for_each_leaf(state.at(is_virtual ? "model" + std::to_string(chunk) : "model"), {},
                    [&](const StatePath& path, const Value& leaf) {
                      if (torch::is_tensor(leaf)) visit(chunk, dotted(path), leaf);
                    });
    }
  }

  /// Stages may be uneven in any way, so their layers are counted rather than derived from the arguments.
  void count_layers() {
    const std::int64_t per_stage = mesh_.ranks() / mesh_.size("pp");
    for (std::int64_t stage = 0; stage < mesh_.size("pp"); ++stage) {
      std::int64_t rank = stage * per_stage;
      while (rank + 1 < (stage + 1) * per_stage && !exists(folder_ / name_of(rank))) ++rank;
      if (!exists(folder_ / name_of(rank))) {
        throw Error((folder_ / name_of(stage * per_stage)).string() + " is missing",
                    {.cause = "no file holds the layers of stage " + std::to_string(stage)});
      }
      open(name_of(rank), [&](const torch::Archive& archive) {
        for_each_tensor(archive.root(), [&](std::int64_t chunk, const std::string& name, const Value&) {
          std::int64_t& layers = first_layers_[{chunk, stage}];
          layers = std::max(layers, NumberInName::of_layer(name).value.value_or(-1) + 1);
        });
      });
    }
    std::int64_t before = 0;
    for (auto& cell : first_layers_) before += std::exchange(cell.second, before);
  }

  void add_rank(const torch::Archive& archive, std::int64_t rank, std::size_t file) {
    for_each_tensor(archive.root(), [&](std::int64_t chunk, std::string name, const Value& leaf) {
      if (name.ends_with(".experts.weight1")) {
        throw Error(name + " holds all of a rank's experts in one block",
                    {.works = "a save without --moe-use-legacy-grouped-gemm, or with --ckpt-format torch_dist"});
      }
      name = NumberInName::of_layer(name).shifted(name, first_layers_[{chunk, mesh_.coordinate(rank, "pp")}]);
      name = NumberInName::of_expert(name).shifted(name, local_experts_ * mesh_.coordinate(rank, "ep"));
      if (!passes_over(gatherer_, name)) gatherer_.add_leaf(StatePath(1, name), leaf, archive, file);
    });
  }

  Gatherer gatherer_;
  Location folder_;
  Mesh mesh_;
  bool is_folded_ = false;
  std::int64_t local_experts_ = 0;
  /// By virtual stage, then stage, which is running order.
  std::map<std::pair<std::int64_t, std::int64_t>, std::int64_t> first_layers_;
};

class Legacy final : public Format {
 public:
  int recognise(const Location& path) const override {
    return rank_folders(step_folder(path)).empty() ? 0 : surer_than_general;
  }
  Checkpoint read(const Location& path) const override { return LegacyReader(step_folder(path)).read(); }

 private:
  /// One rank's file or folder stands for its step, since alone it would pass for the whole model.
  static Location step_folder(const Location& path) {
    const Location file = path.filename() == rank_file ? path : path / rank_file;
    const Location folder = absolute(file).lexically_normal().parent_path();
    return is_regular_file(file) && folder.filename().native().starts_with("mp_rank_") ? folder.parent_path() : path;
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("megatron", registry) {
  registry.add<TorchDist>("megatron");
  registry.add<NestedDcp>("megatron-dcp");
  registry.add<Legacy>("megatron-legacy");
}
