// DeepSpeed's ZeRO 1, 2 and 3. Its master weights and moments lie in flat, padded partitions, one on each rank.
#include <algorithm>
#include <array>
#include <shardwright/files.hpp>
#include <shardwright/plugin.hpp>

#include "support/gatherer.hpp"

namespace {
using namespace shardwright;
using pickle::Value;

constexpr const char* whole_model_file = "mp_rank_00_model_states.pt";
constexpr const char* optimizer_ending = "_optim_states.pt";

constexpr std::array counter_keys{"lr_scheduler", "global_steps", "global_samples", "skipped_steps"};
constexpr std::array layout_keys{"module",        "buffer_names",        "param_shapes",
                                 "shared_params", "frozen_param_shapes", "frozen_param_fragments"};

/// With only the first of its files left, such a run would pass for one without tensor parallelism.
void require_one_model_rank(const Value& state) {
  if (const Value& ranks = state["mp_world_size"]; !ranks.is_none() && ranks.as_int() > 1) {
    throw Error("it is one of " + std::to_string(ranks.as_int()) +
                " tensor-parallel ranks (mp_world_size), whose cuts ZeRO does not record");
  }
}

std::string rank_file(std::int64_t rank, const std::string& ending) {
  return "zero_pp_rank_" + std::to_string(rank) + "_mp_rank_00" + ending;
}

std::vector<std::string> names_ending(const Location& folder, std::string_view ending) {
  std::vector<std::string> names;
  for (const Location& path : is_directory(folder) ? list_folder(folder) : std::vector<Location>()) {
    if (path.string().ends_with(ending)) names.push_back(path.filename());
  }
  return names;
}

/// Adds the elements `flat` of a tensor, which lie together from `offset_bytes`, as the few boxes that they form.
void add_flat(StoredTensor& tensor, Range flat, std::size_t file, std::int64_t offset_bytes, SharedRegions& regions) {
  const Shape& shape = tensor.shape;
  while (flat.size() > 0) {
    // The box runs along the outermost dim at one of whose steps it starts, and one of whose steps still fits.
    Region region = whole(shape);
    std::int64_t step = count(shape);
    std::int64_t taken = 1;
    for (std::size_t d = 0; d < shape.size(); ++d) {
      step /= shape[d];
      const std::int64_t index = flat.begin / step % shape[d];
      const std::int64_t steps = flat.begin % step == 0 ? std::min(shape[d] - index, flat.size() / step) : 0;
      region[d] = {{index, index + std::max<std::int64_t>(1, steps)}};
      if (steps == 0) continue;
      taken = steps * step;
      break;
    }
    tensor.pieces.push_back({regions.of(std::move(region)), file, offset_bytes});
    flat.begin += taken;
    offset_bytes += bytes_of(tensor.dtype, taken);
  }
}

torch::Tensor flat_tensor(const torch::Archive& archive, const Value& value) {
  torch::Tensor tensor = archive.tensor(value);
  if (!tensor.strides.empty()) throw Error("a flat partition is not contiguous");
  return tensor;
}

struct Parameter {
  std::string name;
  Shape shape;
};

std::vector<Parameter> parameters_in(const Value& shapes) {
  std::vector<Parameter> parameters;
  for (const auto& [name, shape] : shapes.entries()) parameters.push_back({name->as_text(), shape->as_sizes()});
  return parameters;
}

/// ZeRO-3 gives each rank an equal, padded share of every parameter.
Range share_of(const Shape& shape, std::int64_t ranks, std::int64_t rank) {
  const std::int64_t share = count(shape) / ranks + (count(shape) % ranks > 0 ? 1 : 0);
  return {rank * share, (rank + 1) * share};
}

/// The elements of a parameter that lie in one of a rank's partitions, from `offset` on.
struct Fragment {
  const Parameter* parameter;
  Range elements;
  std::int64_t offset;
};

class Reader {
 public:
  explicit Reader(const Location& folder) : gatherer_(folder), folder_(folder) {}

  Checkpoint read() {
    const std::vector<std::string> optimizer_files = names_ending(folder_, optimizer_ending);
    for (const std::string& name : names_ending(folder_, "_states.pt")) {
      if (name.starts_with("layer_") || name.starts_with("expp_") || name.find("mp_rank_00_") == std::string::npos) {
        throw Error(
            "cannot read " + (folder_ / name).string(),
            {.cause = "it is of a run with tensor, pipeline or expert parallelism, whose cuts ZeRO does not record",
             .works = "DeepSpeed's ds_to_universal.py, or the trainer's own export"});
      }
    }
    is_stage3_ = !exists(folder_ / whole_model_file);
    if (optimizer_files.empty() && !is_stage3_) return read_without_optimizer();
    prefix_ = !optimizer_files.empty() && optimizer_files.front().starts_with("bf16_") ? "bf16_" : "";
    require(optimizer_files.empty() ? rank_file(0, optimizer_ending) : optimizer_files.front(),
            [&](const torch::Archive& archive) { count_ranks(archive.root().at("optimizer_state_dict")); });

    const std::string first_model = is_stage3_ ? rank_file(0, "_model_states.pt") : whole_model_file;
    require(first_model,
            [&](const torch::Archive& archive) { read_model(archive, gatherer_.add_file(first_model, 0).value()); });
    if (is_stage3_ && has_frozen_) {
      gatherer_.add_archives(
          {1, ranks_}, [](std::int64_t rank) { return rank_file(rank, "_model_states.pt"); },
          std::bind_front(&Reader::add_frozen, this));
    }
    for (std::int64_t rank = 1; rank < ranks_ && !has_frozen_; ++rank)
      gatherer_.claim({rank_file(rank, "_model_states.pt")});
    gatherer_.add_archives(
        {0, ranks_}, [&](std::int64_t rank) { return prefix_ + rank_file(rank, optimizer_ending); },
        std::bind_front(&Reader::read_partitions, this));
    add_shared();
    return gatherer_.finish();
  }

 private:
  void require(const std::string& name, const std::function<void(const torch::Archive&)>& use) const {
    if (!exists(folder_ / name)) throw Error((folder_ / name).string() + " is missing");
    torch::reading(folder_ / name, [&] { use(torch::Archive(folder_ / name)); });
  }

  Checkpoint read_without_optimizer() {
    gatherer_.add_archive(whole_model_file, 0, [&](const torch::Archive& archive, std::size_t file) {
      require_one_model_rank(archive.root());
      gatherer_.add_state({}, archive.root().at("module"), archive, file);
      gatherer_.account_for_other_keys(archive.root(),
                                       [](const std::string& key) { return std::ranges::count(layout_keys, key) > 0; });
    });
    gatherer_.note("there are no ZeRO partitions, so these are the module's own weights and not the fp32 masters");
    return gatherer_.finish();
  }

  void count_ranks(const Value& zero) {
    const Value& counts = zero.at("partition_count");
    const Shape sizes = counts.kind == Value::Kind::integer ? Shape{counts.as_int()} : counts.as_sizes();
    if (sizes.empty() || std::ranges::count(sizes, sizes.front()) != std::ssize(sizes))
      throw Error("its parameter groups are cut over different numbers of ranks, as experts are");
    ranks_ = Mesh({{"dp", sizes.front()}}).ranks();
    is_stage3_ = !zero["fp32_flat_groups"].is_none();
  }

  void read_model(const torch::Archive& archive, std::size_t file) {
    const Value& state = archive.root();
    require_one_model_rank(state);
    for (const Value* group : state.at("param_shapes").items) groups_.push_back(parameters_in(*group));
    for (const auto& [alias, name] : state["shared_params"].entries())
      shared_.emplace_back(alias->as_text(), name->as_text());
    for (const Value* name : state["buffer_names"].items) {
      if (const Value& buffer = state.at("module")[name->text]; !buffer.is_none())
        gatherer_.add_leaf({"model", name->as_text()}, buffer, archive, file);
    }
    add_frozen(archive, 0, file);
    add_unoptimized(archive, file);
    for (const char* key : counter_keys) {
      if (!state[key].is_none()) gatherer_.add_state(StatePath(1, key), state[key], archive, file);
    }
    gatherer_.account_for_other_keys(state, [](const std::string& key) {
      return std::ranges::count(layout_keys, key) + std::ranges::count(counter_keys, key) > 0;
    });
  }

  /// Only the module has stage 1's frozen parameters, and those that no optimizer was given.
  void add_unoptimized(const torch::Archive& archive, std::size_t file) {
    std::set<std::string> held;
    for (const StoredTensor& tensor : gatherer_.checkpoint().tensors) held.insert(tensor.name);
    for (const auto& alias : shared_) held.insert("model." + alias.first);
    for (const auto& group : groups_) {
      for (const Parameter& parameter : group) held.insert("model." + parameter.name);
    }
    for (const auto& [key, value] : archive.root()["module"].entries()) {
      const std::string name(key->text);
      if (!torch::is_tensor(*value) || held.contains("model." + name)) continue;
      if (is_stage3_) {
        gatherer_.object(name, "the module has it, and no ZeRO-3 partition holds its values");
      } else {
        gatherer_.add_leaf({"model", name}, *value, archive, file);
      }
    }
  }

  void add_frozen(const torch::Archive& archive, std::int64_t rank, std::size_t file) {
    for (const auto& [name, shape] : parameters_in(archive.root()["frozen_param_shapes"])) {
      has_frozen_ = true;
      const Value& stored = archive.root().at("frozen_param_fragments").at(name);
      if (!is_stage3_) {
        gatherer_.add_leaf({"model", name}, stored, archive, file);
        continue;
      }
      const torch::Tensor fragment = flat_tensor(archive, stored);
      const Range share = share_of(shape, ranks_, rank);
      if (count(fragment.shape) != share.size()) throw Error("its share of " + name + " has the wrong size");
      add_flat(gatherer_.tensor({"model", name}, fragment.dtype, shape),
               {share.begin, std::min(share.end, count(shape))}, file, fragment.offset_bytes, gatherer_.regions());
    }
  }

  /// Stages 1 and 2 lay a group's parameters end to end, and cut that into one stretch for each rank.
  std::vector<Fragment> stretch_of_group(std::size_t group, const Value& paddings, std::int64_t size) {
    const Range held{reached_[group], reached_[group] + size};
    reached_[group] = held.end;
    std::vector<Fragment> fragments;
    std::int64_t start = 0;
    for (const Parameter& parameter : groups_.at(group)) {
      const std::int64_t elements = count(parameter.shape);
      const std::int64_t first = std::clamp<std::int64_t>(held.begin - start, 0, elements);
      fragments.push_back(
          {&parameter, {first, std::clamp(held.end - start, first, elements)}, start + first - held.begin});
      const std::int64_t padding = paddings.is_none() ? 0 : paddings.item(group).item(fragments.size() - 1).as_int();
      if (padding < 0 || padding > max_elements || elements > max_elements || start > max_elements)
        throw Error("the size of a group overflows");
      start += elements + padding;
    }
    return fragments;
  }

  /// Stage 3 lays a rank's shares end to end, over as many partitions as it takes.
  std::vector<std::vector<Fragment>> shares_of_rank(std::int64_t rank, const Shape& sizes) const {
    std::vector<std::vector<Fragment>> partitions(sizes.size());
    std::size_t partition = 0;
    std::int64_t used = 0;
    for (const auto& group : groups_) {
      for (const Parameter& parameter : group) {
        const Range share = share_of(parameter.shape, ranks_, rank);
        for (; partition + 1 < sizes.size() && used == sizes[partition]; ++partition) used = 0;
        if (sizes.empty() || share.size() > sizes[partition] - used)
          throw Error("its partitions end before " + parameter.name + " does");
        partitions[partition].push_back({&parameter, {share.begin, std::min(share.end, count(parameter.shape))}, used});
        used += share.size();
      }
    }
    if (!sizes.empty() && (used != sizes[partition] ||
                           std::any_of(sizes.begin() + std::int64_t(partition) + 1, sizes.end(), std::identity())))
      throw Error("its partitions hold more than the model's parameters");
    return partitions;
  }

  void add_fragments(const std::vector<Fragment>& fragments, const torch::Tensor& flat, std::size_t file,
                     const std::function<StatePath(const std::string&)>& path_for) {
    for (const auto& [parameter, elements, offset] : fragments) {
      StoredTensor& tensor = gatherer_.tensor(path_for(parameter->name), flat.dtype, parameter->shape);
      if (elements.size() <= 0) continue;
      if (offset + elements.size() > count(flat.shape))
        throw Error("its partition ends before " + tensor.name + " does");
      add_flat(tensor, elements, file, flat.offset_bytes + bytes_of(flat.dtype, offset), gatherer_.regions());
    }
  }

  void read_partitions(const torch::Archive& archive, std::int64_t rank, std::size_t file) {
    const Value& zero = archive.root().at("optimizer_state_dict");
    std::vector<torch::Tensor> masters;
    Shape sizes;
    for (const Value* master : zero.at(is_stage3_ ? "fp32_flat_groups" : "single_partition_of_fp32_groups").items)
      sizes.push_back(count(masters.emplace_back(flat_tensor(archive, *master)).shape));
    if (!is_stage3_ && sizes.size() != groups_.size())
      throw Error("it has other parameter groups than the model's file");

    auto partitions = is_stage3_ ? shares_of_rank(rank, sizes) : std::vector<std::vector<Fragment>>();
    for (std::size_t p = 0; p < masters.size(); ++p) {
      if (!is_stage3_) partitions.push_back(stretch_of_group(p, zero["param_alignment_paddings"], sizes[p]));
      add_fragments(partitions[p], masters[p], file, [](const std::string& name) { return StatePath{"model", name}; });
    }
    try {
      read_moments(archive, zero[is_stage3_ ? "optimizer_state_dict" : "base_optimizer_state"], partitions, rank, file);
    } catch (const Error& problem) {
      gatherer_.add_problem({"optimizer", "state"}, gatherer_.path_of(file).string() + ": " + problem.what());
    }
  }

  /// The optimizer takes each partition for one parameter. Its state is given back to the model's own.
  void read_moments(const torch::Archive& archive, const Value& optimizer,
                    const std::vector<std::vector<Fragment>>& partitions, std::int64_t rank, std::size_t file) {
    if (!optimizer.is_mapping()) {
      return gatherer_.leave_out("optimizer",
                                 "its state cannot be carried over: save without elastic_checkpoint and NVMe offload");
    }
    for (const auto& [position, state] : optimizer["state"].entries()) {
      if (position->as_int() < 0 || position->as_int() >= std::ssize(partitions))
        throw Error("it has state for no partition");
      const auto& fragments = partitions[static_cast<std::size_t>(position->as_int())];
      for (const auto& entry : state->entries()) {
        const Value& value = *entry.second;
        const auto path_for = [&](const std::string& name) {
          return StatePath{"optimizer", "state", name, entry.first->as_text()};
        };
        if (torch::is_tensor(value) && !archive.tensor(value).shape.empty()) {
          add_fragments(fragments, flat_tensor(archive, value), file, path_for);
        } else if (rank == 0) {
          for (const Fragment& fragment : fragments)
            gatherer_.add_leaf(path_for(fragment.parameter->name), value, archive, file);
        }
      }
    }
    for (std::size_t g = 0; rank == 0 && g < std::min(groups_.size(), optimizer["param_groups"].items.size()); ++g) {
      Data::List names;
      for (const Parameter& parameter : groups_[g]) names.emplace_back(parameter.name);
      for_each_leaf(optimizer["param_groups"].item(g), {"optimizer", "param_groups", g},
                    [&](const StatePath& path, const Value& leaf) {
                      path.back() == Data("params") ? gatherer_.add_value(path, opcodes::of(Data(names)), file)
                                                    : gatherer_.add_leaf(path, leaf, archive, file);
                    });
    }
  }

  void add_shared() {
    for (const auto& [alias, name] : shared_) {
      const auto& tensors = gatherer_.checkpoint().tensors;
      const auto found = std::ranges::find(tensors, "model." + name, &StoredTensor::name);
      if (found == tensors.end()) continue;
      StoredTensor copy = *found;  // Adding a tensor moves the others.
      gatherer_.tensor({"model", alias}, copy.dtype, copy.shape).pieces = std::move(copy.pieces);
    }
  }

  static constexpr std::int64_t max_elements = std::int64_t{1} << 56;

  Gatherer gatherer_;
  Location folder_;
  /// Of the optimizer's files, which start with bf16_ in such runs.
  std::string prefix_;
  std::int64_t ranks_ = 1;
  bool is_stage3_ = false;
  bool has_frozen_ = false;
  std::vector<std::vector<Parameter>> groups_;
  std::vector<std::pair<std::string, std::string>> shared_;
  /// For each group, where the stretches of the ranks so far end.
  std::map<std::size_t, std::int64_t> reached_;
};

class DeepSpeed final : public Format {
 public:
  int recognise(const Location& path) const override {
    if (!names_ending(path, optimizer_ending).empty() || exists(path / rank_file(0, "_model_states.pt"))) return 2;
    // SwissArmyTransformer's files have this name too, and its format is surer of its own.
    return exists(path / whole_model_file) ? 1 : 0;
  }

  Checkpoint read(const Location& path) const override { return Reader(path).read(); }
};

}  // namespace

SHARDWRIGHT_PLUGIN("deepspeed", registry) { registry.add<DeepSpeed>("deepspeed"); }
