// The sharded_state of vLLM and SGLang: safetensors for each rank. Only their namings differ.
#include <algorithm>
#include <shardwright/plugin.hpp>
#include <shardwright/safetensors.hpp>

#include "support/gatherer.hpp"

namespace {
using namespace shardwright;

constexpr std::string_view rank_pattern = "model-rank-#-part-#.safetensors";
constexpr std::string_view staged_pattern = "model-pp-#-tp-#-part-#.safetensors";
/// In the metadata of the files that are written here.
constexpr const char* naming_key = "shardwright_naming";
/// The host's record of the dtypes and values that the naming changed, by which it changes them back.
constexpr const char* given_key = "shardwright_given";

/// vLLM names the stage. SGLang numbers the ranks of all stages in one row.
std::string file_name(const Mesh& mesh, std::int64_t rank, std::int64_t part, bool names_stage) {
  const std::int64_t stage = mesh.coordinate(rank, "pp");
  const std::int64_t tp_rank = mesh.coordinate(rank, "tp");
  const std::string place = names_stage && mesh.size("pp") > 1
                                ? "pp-" + std::to_string(stage) + "-tp-" + std::to_string(tp_rank)
                                : "rank-" + std::to_string(stage * mesh.size("tp") + tp_rank);
  return "model-" + place + "-part-" + std::to_string(part) + ".safetensors";
}

/// A file's name, and its stage, tp rank and part.
using NumberedFile = std::pair<std::string, Shape>;

std::vector<NumberedFile> files_in(const Location& folder) {
  std::vector<NumberedFile> files = numbered_files(folder, staged_pattern);
  if (!files.empty()) return files;
  files = numbered_files(folder, rank_pattern);
  for (NumberedFile& file : files) file.second.insert(file.second.begin(), 0);
  return files;
}

struct Origin {
  std::string engine = "sglang";
  std::string naming;
  Data metadata;
};

/// The engines' files have the same names, and may be cut differently. Only vLLM saves the scales of its KV cache,
/// and Mamba 2, which has no such cache.
/// Neither engine writes any metadata, so a header that has some but no naming is from Shardwright 0.1.
Origin origin_of(const Location& folder, const std::vector<NumberedFile>& files) {
  Origin origin;
  Data& metadata = origin.metadata;
  std::vector<std::string> of_first_rank;
  for (const auto& [name, numbers] : files) {
    if (numbers[1] == files.front().second[1]) of_first_rank.push_back(name);
  }
  side_by_side(folder, of_first_rank.size(), [&](std::size_t f, const AwaitTurn& await_turn) {
    const Checkpoint header = read_safetensors(folder / of_first_rank[f], await_turn);
    await_turn();
    if (f == 0) metadata = header.metadata;
    if (std::ranges::any_of(header.tensors, [](const StoredTensor& one) {
          return one.name.ends_with("._k_scale") || one.name.ends_with(".mixer.A");
        }))
      origin.engine = "vllm";
  });
  origin.naming = origin.engine == "vllm" && metadata.has("format") ? "vllm-legacy" : origin.engine;
  if (metadata.has(naming_key)) origin.naming = metadata.text(naming_key);
  if (origin.naming.starts_with("vllm")) origin.engine = "vllm";
  return origin;
}

/// In SGLang's row, a rank of the second stage has other layers than the first rank:
/// it has tensors that the first lacks, and lacks some that it has. A lost part does only one of these.
Mesh with_stages(const Mesh& row, const Checkpoint& checkpoint) {
  std::map<std::int64_t, std::set<std::string_view>> held;
  for (const StoredTensor& tensor : checkpoint.tensors) {
    for (const Piece& piece : tensor.pieces) held[checkpoint.files[piece.file].rank.value_or(0)].insert(tensor.name);
  }
  const auto second = std::ranges::find_if(held, [&](const auto& rank) {
    const auto& first = held.begin()->second;
    return !std::ranges::includes(first, rank.second) && !std::ranges::includes(rank.second, first);
  });
  if (second == held.end() || row.ranks() % second->first != 0) return row;
  return Mesh({{"pp", row.ranks() / second->first}, {"tp", second->first}});
}

void add_tensors(Gatherer& gatherer) {
  std::vector<StoredFile>& files = gatherer.checkpoint().files;
  side_by_side(gatherer.checkpoint().folder, files.size(), [&](std::size_t file, const AwaitTurn& await_turn) {
    torch::reading(gatherer.path_of(file), [&] {
      const Checkpoint header = read_safetensors(gatherer.path_of(file), await_turn);
      await_turn();
      files[file].job = header.files.front().job;
      for (const StoredTensor& tensor : header.tensors)
        gatherer.add_whole(StatePath(1, tensor.name), {tensor.dtype, tensor.shape, {}, tensor.pieces[0].offset_bytes},
                           file);
    });
  });
}

class ShardedState final : public Format {
 public:
  explicit ShardedState(std::string engine) : engine_(std::move(engine)) {}

  int recognise(const Location& path) const override {
    const std::vector<NumberedFile> files = files_in(path);
    if (files.empty()) return 0;
    try {
      return origin_of(path, files).engine == engine_ ? 2 : 1;
    } catch (const Error&) {
      return engine_ == "vllm" ? 2 : 1;  // Either one will report the damage.
    }
  }

  Checkpoint read(const Location& folder) const override {
    const std::vector<NumberedFile> files = files_in(folder);
    Shape most{0, 0};
    std::map<Shape, std::int64_t> last_parts;
    for (const auto& [name, numbers] : files) {
      most = {std::max(most[0], numbers[0]), std::max(most[1], numbers[1])};
      last_parts[{numbers[0], numbers[1]}] = numbers[2];
    }
    const Mesh mesh({{"pp", most[0] + 1}, {"tp", most[1] + 1}});
    const Origin origin = origin_of(folder, files);
    Gatherer gatherer(folder, origin.naming);
    if (origin.metadata.has(given_key)) gatherer.checkpoint().metadata.set(given_key, origin.metadata[given_key]);
    if (!origin.metadata.has("format")) gatherer.provenance().arguments.set("by_engine", true);
    for (std::int64_t rank = 0; rank < mesh.ranks(); ++rank) {
      for (std::int64_t part = 0; part <= last_parts[{mesh.coordinate(rank, "pp"), mesh.coordinate(rank, "tp")}];
           ++part) {
        if (const auto file = gatherer.add_file(file_name(mesh, rank, part, true), rank)) gatherer.add_crcs(*file, {});
      }
    }
    add_tensors(gatherer);
    gatherer.provenance().unplaced = mesh.size("pp") > 1 ? mesh : with_stages(mesh, gatherer.checkpoint());
    gatherer.provenance().doubt = "its files do not say how many ranks there are";
    return gatherer.finish();
  }

  void arrange(const Plan& plan, const Data& /*options*/, Checkpoint& output) const override {
    for (std::int64_t rank = 0; rank < plan.mesh.ranks(); ++rank)
      output.files.push_back({file_name(plan.mesh, rank, 0, engine_ == "vllm"), 0, rank});
    add_pieces_by_rank(plan, output);
    arrange_safetensors(output, metadata_of(output));
  }

  void describe(const Plan& /*plan*/, const Checkpoint& output, const Emit& emit) const override {
    describe_safetensors(output, metadata_of(output), emit);
  }

  std::string naming() const override { return engine_; }

 private:
  static std::vector<Data> metadata_of(const Checkpoint& output) {
    const std::string naming = output.provenance.value_or(Provenance()).naming;
    std::vector<Data> metadata(output.files.size(), Data{{"format", "pt"}, {naming_key, naming}});
    if (output.metadata.has(given_key)) metadata.front().set(given_key, output.metadata[given_key]);
    return metadata;
  }

  std::string engine_;
};

}  // namespace

SHARDWRIGHT_PLUGIN("sharded_state", registry) {
  registry.add<ShardedState>("vllm", "vllm");
  registry.add<ShardedState>("sglang", "sglang");
}
