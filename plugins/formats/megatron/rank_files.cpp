// --ckpt-format torch: a torch.save for each rank.
#include <algorithm>
#include <shardwright/files.hpp>
#include <utility>

#include "megatron.hpp"

namespace shardwright::megatron {
namespace {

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
    // With experts cut over fewer ranks than the rest, only some pairs of tp and ep ranks exist.
    const auto name_if_saved = [&](std::int64_t rank) {
      return is_folded_ && !exists(folder_ / name_of(rank)) ? "" : name_of(rank);
    };
    gatherer_.add_archives({0, mesh_.ranks()}, name_if_saved, std::bind_front(&LegacyReader::add_rank, this));
    gatherer_.provenance().unplaced = mesh_;
    return gatherer_.finish();
  }

 private:
  void open(const std::string& name, const std::function<void(const torch::Archive&)>& use,
            const AwaitTurn& await_turn = {}) const {
    torch::reading(folder_ / name, [&] { use(torch::Archive(folder_ / name, {}, await_turn)); });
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
    side_by_side(folder_, mesh_.size("pp"), [&](std::int64_t stage, const AwaitTurn& await_turn) {
      std::int64_t rank = stage * per_stage;
      while (rank + 1 < (stage + 1) * per_stage && !exists(folder_ / name_of(rank))) ++rank;
      if (!exists(folder_ / name_of(rank))) {
        throw Error((folder_ / name_of(stage * per_stage)).string() + " is missing",
                    {.cause = "no file holds the layers of stage " + std::to_string(stage)});
      }
      const auto count_in = [&](const torch::Archive& archive) {
        await_turn();
        for_each_tensor(archive.root(), [&](std::int64_t chunk, const std::string& name, const Value&) {
          std::int64_t& layers = first_layers_[{chunk, stage}];
          layers = std::max(layers, NumberInName::of_layer(name).value.value_or(-1) + 1);
        });
      };
      open(name_of(rank), count_in, await_turn);
    });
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

void add_rank_files(Registry& registry) { registry.add<Legacy>("megatron-legacy"); }

}  // namespace shardwright::megatron
