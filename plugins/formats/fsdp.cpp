// One torch.save of DTensors for each rank, as verl writes them from FSDP.
#include <algorithm>
#include <shardwright/plugin.hpp>

#include "support/gatherer.hpp"

namespace {
using namespace shardwright;
using pickle::Value;

constexpr std::string_view model_pattern = "model_world_size_#_rank_#.pt";
constexpr std::int64_t max_split_factor = 1 << 16;

std::string file_name(const std::string& kind, std::int64_t ranks, std::int64_t rank) {
  return kind + "_world_size_" + std::to_string(ranks) + "_rank_" + std::to_string(rank) + ".pt";
}

bool is_dtensor(const Value& value) {
  return torch::is_tensor(value) && value.name() == "_rebuild_from_type_v2" && value.argument(1).name() == "DTensor";
}

/// A DeviceMesh has held its sizes in three ways.
Shape axis_sizes(const Value& mesh, const torch::Archive& archive) {
  if (torch::is_tensor(mesh["mesh"])) return archive.tensor(mesh["mesh"]).shape;
  const Value& layout = mesh.at("_layout");
  const bool has_axes = !layout["axes"].is_none();
  Shape sizes;
  for (const Value* axis : layout.at(has_axes ? "axes" : "shape").items) {
    const Value& factors = has_axes ? axis->at("shape") : *axis;
    sizes.push_back(factors.kind == Value::Kind::integer ? factors.as_int() : count(factors.as_sizes()));
  }
  return sizes;
}

/// Part `index` of `parts`, as torch.chunk cuts.
Range chunk(Range all, std::int64_t parts, std::int64_t index) {
  const std::int64_t size = (all.size() + parts - 1) / parts;
  return {std::min(all.end, all.begin + index * size), std::min(all.end, all.begin + (index + 1) * size)};
}

/// One mesh axis cutting one dim.
struct AxisCut {
  std::int64_t ranks;
  std::int64_t coordinate;
  std::int64_t split_factor;
};

Ranges held_ranges(std::int64_t size, std::vector<AxisCut> cuts) {
  // FSDP2 marks its cut as strided to say that it comes after the later axes'. Taken literally, that would misplace
  // rows of an uneven cut.
  std::int64_t later_ranks = 1;
  for (std::size_t c = 1; c < cuts.size(); ++c) later_ranks = count(Shape{later_ranks, cuts[c].ranks});
  if (cuts.size() > 1 && cuts.front().split_factor == later_ranks) {
    cuts.front().split_factor = 1;
    std::rotate(cuts.begin(), cuts.begin() + 1, cuts.end());
  }
  Ranges held = whole({size}).front();
  for (const AxisCut& cut : cuts) {
    Ranges local;
    for (std::int64_t part = 0; part < cut.split_factor; ++part)
      append(local, chunk(chunk({0, count(held)}, cut.split_factor, part), cut.ranks, cut.coordinate));
    held = select(held, local);
  }
  return held;
}

Region held_region(const Value& spec, const Shape& shape, const torch::Archive& archive) {
  const Shape sizes = axis_sizes(spec.at("mesh"), archive);
  const Shape coordinates = spec.at("mesh").at("_coordinate_on_dim").as_sizes();
  const auto& placements = spec.at("placements").items;
  if (sizes.size() != placements.size() || coordinates.size() != placements.size())
    throw Error("its placements do not fit its mesh");
  std::vector<std::vector<AxisCut>> cuts(shape.size());
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    const Value& placement = *placements[axis];
    if (placement.name() == "Replicate") continue;
    const bool is_strided = placement.name() == "_StridedShard";
    if (placement.name() != "Shard" && !is_strided)
      throw Error("its placement is " + std::string(placement.name()) + ", so no rank holds its values");
    const std::int64_t dim = placement.at("dim").as_int();
    const AxisCut cut{sizes[axis], coordinates[axis], is_strided ? placement.at("split_factor").as_int() : 1};
    if (dim < -std::ssize(shape) || dim >= std::ssize(shape) || cut.coordinate >= cut.ranks ||
        cut.ranks > Mesh::max_ranks || cut.split_factor < 1 || cut.split_factor > max_split_factor)
      throw Error("its placement is out of range");
    cuts[static_cast<std::size_t>(dim < 0 ? dim + std::ssize(shape) : dim)].push_back(cut);
  }
  Region region;
  for (std::size_t d = 0; d < shape.size(); ++d) region.push_back(held_ranges(shape[d], cuts[d]));
  return region;
}

Shape global_shape(const Value& tensor, const torch::Archive& archive) {
  return is_dtensor(tensor) ? tensor.argument(2).item(2).as_sizes() : archive.tensor(tensor).shape;
}

/// An optimizer knows its parameters by position. They are given names only if one way of doing so fits.
class ParameterNames {
 public:
  /// Parameters are DTensors and buffers are not. A tied parameter comes twice, and counts once.
  void learn(const std::string& name, const Value& tensor, const torch::Archive& archive, const Piece& piece) {
    if (count(piece.region) == 0 || offsets_.insert(piece.offset_bytes).second)
      by_shape_[global_shape(tensor, archive)].push_back(name);
  }

  /// By position, as text. Empty if they cannot be told.
  std::map<std::string, std::string> match(const Value& optimizer, const torch::Archive& archive) const {
    std::map<std::int64_t, Shape> shapes;
    for (const auto& [position, state] : optimizer["state"].entries()) {
      if (position->kind != Value::Kind::integer) return {};
      for (const auto& moment : state->entries()) {
        if (is_dtensor(*moment.second)) shapes.emplace(position->number, global_shape(*moment.second, archive));
      }
    }
    std::map<std::string, std::string> names;
    for (const Value* group : optimizer["param_groups"].items) {
      const Value& given = (*group)["param_names"];
      std::map<Shape, std::size_t> used;
      for (std::size_t p = 0; p < group->at("params").items.size(); ++p) {
        const std::int64_t position = group->at("params").item(p).as_int();
        std::string& name = names[std::to_string(position)];
        if (!given.is_none()) {
          name = given.item(p).as_text();
          continue;
        }
        const auto alike = shapes.contains(position) ? by_shape_.find(shapes[position]) : by_shape_.end();
        if (alike == by_shape_.end() || used[alike->first] == alike->second.size()) return {};
        name = alike->second[used[alike->first]++];
      }
      // Had the group only some parameters of a shape, nothing would tell which.
      for (const auto& [shape, taken] : used) {
        if (taken != by_shape_.at(shape).size()) return {};
      }
    }
    return names;
  }

 private:
  std::map<Shape, std::vector<std::string>> by_shape_;
  std::set<std::int64_t> offsets_;
};

class Reader {
 public:
  Reader(const Location& folder, std::int64_t ranks) : gatherer_(folder), folder_(folder), ranks_(ranks) {}

  Checkpoint read() {
    const bool has_optimizer = !numbered_files(folder_, "optim_world_size_#_rank_#.pt").empty();
    const bool has_extra = exists(folder_ / file_name("extra_state", ranks_, 0));
    read_model(has_optimizer || has_extra);
    if (has_optimizer) unless_damaged("optimizer", [&] { read_optimizer(); });
    if (has_extra) unless_damaged("extra_state", [&] { read_extra(); });
    gatherer_.claim({"fsdp_config.json"});
    if (is_directory(folder_ / "huggingface")) gatherer_.provenance().side_folder = folder_ / "huggingface";
    return gatherer_.finish();
  }

 private:
  /// The weights can be merged whatever became of the other files.
  void unless_damaged(const std::string& part, const std::function<void()>& read) {
    try {
      read();
    } catch (const Cancelled&) {
      throw;
    } catch (const Error& problem) {
      gatherer_.add_problem({part, "state"}, problem.what());
    }
  }

  const Piece& add_shard(const StatePath& path, const Value& dtensor, const torch::Archive& archive, std::size_t file) {
    try {
      const Value& state = dtensor.argument(3);
      const Value& fields = state.kind == Value::Kind::tuple ? state.item(1) : state;
      const torch::Tensor local = archive.tensor(fields.at("_local_tensor"));
      StoredTensor& tensor = gatherer_.tensor(path, local.dtype, global_shape(dtensor, archive));
      const CopyOnWrite<Region> region = gatherer_.regions().of(held_region(fields.at("_spec"), tensor.shape, archive));
      if (shape_of(region) != local.shape && (count(region) > 0 || count(local.shape) > 0)) {
        throw Error("its shard is " + Data(local.shape).json() + ", but its placements give " +
                    Data(shape_of(region)).json());
      }
      return tensor.pieces.emplace_back(count(region) > 0 ? local.piece(region, file) : Piece{region, file});
    } catch (const Error& problem) {
      throw Error(dotted(path) + ": " + problem.what());
    }
  }

  void read_model(bool is_nested) {
    const auto name_of = [&](std::int64_t rank) { return file_name("model", ranks_, rank); };
    gatherer_.add_archives({0, ranks_}, name_of,
                           [&](const torch::Archive& archive, std::int64_t rank, std::size_t file) {
                             for_each_leaf(archive.root(), is_nested ? StatePath(1, "model") : StatePath(),
                                           [&](const auto& path, const Value& leaf) {
                                             if (!is_dtensor(leaf))
                                               return gatherer_.add_leaf(path, leaf, archive, file);
                                             const Piece& piece = add_shard(path, leaf, archive, file);
                                             if (rank == 0 && path.back().is_text())
                                               parameters_.learn(path.back().as_text(), leaf, archive, piece);
                                           });
                           });
  }

  void read_optimizer() {
    const auto name_of = [&](std::int64_t rank) {
      std::string name = file_name("optim", ranks_, rank);
      if (!exists(folder_ / name)) throw Error((folder_ / name).string() + " is missing");
      return name;
    };
    gatherer_.add_archives(
        {0, ranks_}, name_of, [&](const torch::Archive& archive, std::int64_t rank, std::size_t file) {
          if (rank == 0) name_parameters(archive);
          for_each_leaf(archive.root(), StatePath(1, "optimizer"), [&](StatePath path, const Value& leaf) {
            if (path.size() > 3 && path[1] == Data("state") && names_.contains(dotted({path[2]})))
              path[2] = names_[dotted({path[2]})];
            if (is_dtensor(leaf)) {
              add_shard(path, leaf, archive, file);
            } else if (path.back() == Data("params") && !names_.empty()) {
              Data::List names;
              for (const Value* position : leaf.items) names.emplace_back(names_[std::to_string(position->as_int())]);
              gatherer_.add_value(path, opcodes::of(Data(names)), file);
            } else {
              gatherer_.add_leaf(path, leaf, archive, file);
            }
          });
        });
  }

  void name_parameters(const torch::Archive& archive) {
    names_ = parameters_.match(archive.root(), archive);
    const auto& state = archive.root()["state"].items;
    if (!names_.empty() || state.empty() || state.front()->kind != Value::Kind::integer) return;
    gatherer_.note(
        "the optimizer's state stays keyed by position, since shapes do not tell its parameters apart; an optimizer "
        "built from named_parameters() saves their names");
  }

  void read_extra() {
    gatherer_.add_archive(file_name("extra_state", ranks_, 0), 0, [&](const torch::Archive& archive, std::size_t file) {
      for (const auto& [key, value] : archive.root().entries()) {
        if (key->text != "rng") {
          gatherer_.add_state(StatePath(1, key->as_text()), *value, archive, file);
          continue;
        }
        gatherer_.leave_out("rng",
                            "each rank's random state cannot be carried over; in verl, resume with `extra` left out of "
                            "checkpoint.load_contents");
      }
    });
  }

  Gatherer gatherer_;
  Location folder_;
  std::int64_t ranks_;
  ParameterNames parameters_;
  std::map<std::string, std::string> names_;
};

class Fsdp final : public Format {
 public:
  int recognise(const Location& path) const override {
    return numbers_in(path.filename().native(), model_pattern) || !numbered_files(path, model_pattern).empty() ? 2 : 0;
  }

  Checkpoint read(const Location& path) const override {
    if (!is_directory(path))
      return Reader(absolute(path).parent_path(), numbers_in(path.filename().native(), model_pattern)->front()).read();
    const auto files = numbered_files(path, model_pattern);
    if (files.front().second[0] != files.back().second[0]) {
      throw Error(path.string() + " holds saves of several world sizes",
                  {.cause = "it has " + files.front().first + " and " + files.back().first,
                   .works = "one of those files as the model, which brings the others of its world size"});
    }
    return Reader(path, files.front().second[0]).read();
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("fsdp", registry) { registry.add<Fsdp>("fsdp"); }
