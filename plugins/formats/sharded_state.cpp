// The sharded_state of vLLM and SGLang: safetensors for each rank. Only their namings differ.
#include <shardwright/plugin.hpp>
#include <shardwright/safetensors.hpp>

#include "support/gatherer.hpp"

namespace {
using namespace shardwright;
namespace fs = std::filesystem;

constexpr std::string_view rank_pattern = "model-rank-#-part-#.safetensors";
constexpr std::string_view staged_pattern = "model-pp-#-tp-#-part-#.safetensors";

std::string file_name(const Mesh& mesh, std::int64_t rank, std::int64_t part) {
  const std::string stage =
      mesh.size("pp") > 1 ? "pp-" + std::to_string(mesh.coordinate(rank, "pp")) + "-tp-" : "rank-";
  return "model-" + stage + std::to_string(mesh.coordinate(rank, "tp")) + "-part-" + std::to_string(part) +
         ".safetensors";
}

/// The stage, the tp rank and the part of each file.
std::vector<Shape> numbers_of_files(const fs::path& folder) {
  std::vector<Shape> all;
  for (const auto& file : numbered_files(folder, staged_pattern)) all.push_back(file.second);
  if (!all.empty()) return all;
  for (const auto& file : numbered_files(folder, rank_pattern)) all.push_back({0, file.second[0], file.second[1]});
  return all;
}

class ShardedState final : public Format {
 public:
  /// Either engine's files can be read by the first.
  ShardedState(std::string naming, bool reads) : naming_(std::move(naming)), reads_(reads) {}

  int recognise(const fs::path& path) const override { return numbers_of_files(path).empty() ? 0 : reads_ ? 2 : 1; }

  Checkpoint read(const fs::path& folder) const override {
    Shape most{0, 0};
    std::map<Shape, std::int64_t> last_parts;
    for (const Shape& numbers : numbers_of_files(folder)) {
      most = {std::max(most[0], numbers[0]), std::max(most[1], numbers[1])};
      last_parts[{numbers[0], numbers[1]}] = numbers[2];
    }
    const Mesh mesh({{"pp", most[0] + 1}, {"tp", most[1] + 1}});
    Gatherer gatherer(folder, naming_);
    for (std::int64_t rank = 0; rank < mesh.ranks(); ++rank) {
      for (std::int64_t part = 0; part <= last_parts[{mesh.coordinate(rank, "pp"), mesh.coordinate(rank, "tp")}];
           ++part) {
        const auto file = gatherer.add_file(file_name(mesh, rank, part), rank);
        if (!file) continue;
        torch::reading(gatherer.path_of(*file), [&] {
          for (const StoredTensor& tensor : read_safetensors(gatherer.path_of(*file)).tensors)
            gatherer.add_whole(StatePath(1, tensor.name),
                               {tensor.dtype, tensor.shape, {}, tensor.pieces[0].offset_bytes}, *file);
        });
      }
    }
    gatherer.provenance().unplaced = mesh;
    return gatherer.finish();
  }

  void arrange(const Plan& plan, const Data& /*options*/, Checkpoint& output) const override {
    for (std::int64_t rank = 0; rank < plan.mesh.ranks(); ++rank)
      output.files.push_back({file_name(plan.mesh, rank, 0), 0, rank});
    add_pieces_by_rank(plan, output);
    arrange_safetensors(output, metadata_of(output));
  }

  void describe(const Plan& /*plan*/, const Checkpoint& output, const Emit& emit) const override {
    describe_safetensors(output, metadata_of(output), emit);
  }

  std::string naming() const override { return naming_; }

 private:
  static std::vector<Data> metadata_of(const Checkpoint& output) {
    std::vector<Data> metadata(output.files.size(), Data{{"format", "pt"}});
    return metadata;
  }

  std::string naming_;
  bool reads_;
};

}  // namespace

SHARDWRIGHT_PLUGIN("sharded_state", registry) {
  registry.add<ShardedState>("vllm", "vllm", true);
  registry.add<ShardedState>("sglang", "sglang", false);
}
