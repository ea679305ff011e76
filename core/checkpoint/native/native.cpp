// The native format: a manifest, and one safetensors file for each rank (docs/native-format.md).
#include "checkpoint/native/native.hpp"

#include <fmt/format.h>

#include <set>
#include <shardwright/error.hpp>
#include <shardwright/finder.hpp>
#include <shardwright/text.hpp>

#include "base/parse.hpp"
#include "checkpoint/identity.hpp"
#include "checkpoint/native/manifest.hpp"
#include "checkpoint/native/rank_header.hpp"
#include "checkpoint/safetensors.hpp"
#include "plan/load.hpp"

namespace shardwright {
namespace {

std::string rank_name(std::int64_t rank) { return fmt::format("rank-{:05}.safetensors", rank); }

/// Each rank that has a tensor gives it one piece, so room for them all is made at once.
std::size_t holders_of(const PlannedTensor& tensor, const Mesh& mesh) {
  return tensor.stages.size() * (mesh.ranks() / mesh.size("pp") / mesh.size(tensor.member.axes));
}

void add_ranks(const Manifest& manifest, const Shape& ranks, Checkpoint& checkpoint) {
  constexpr std::size_t most_foreseen = 1024;
  const RankReader reader(manifest.plan, manifest.job);
  side_by_side(checkpoint.folder, ranks.size(), [&](std::size_t file, const AwaitTurn& await_turn) {
    RankReader::Rank found = reader.read(checkpoint.folder / rank_name(ranks[file]), ranks[file], await_turn);
    await_turn();
    for (auto& [t, region, offset_bytes, checksum] : found.shards) {
      std::vector<Piece>& pieces = checkpoint.tensors[t].pieces;
      if (pieces.empty())
        pieces.reserve(
            std::min({holders_of(manifest.plan.tensors[t], manifest.plan.mesh), ranks.size(), most_foreseen}));
      pieces.push_back({std::move(region), file, offset_bytes, {}, checksum});
    }
    checkpoint.files.push_back({rank_name(ranks[file]), found.file_bytes, ranks[file], {}, manifest.job});
  });
}

/// What each rank of a stage has of a tensor, and of all that are like it.
struct Cutting {
  Cutting(const PlannedTensor& tensor, const Mesh& mesh) {
    for (std::int64_t rank = 0; rank < mesh.ranks() / mesh.size("pp"); ++rank) {
      regions.emplace_back(region_of(tensor.spec, tensor.shape, mesh, rank));
      const Ranges held = ranges_of({tensor.member.cut()}, tensor.member.count, mesh, rank);
      members.push_back(held.empty() ? Range{} : held.front());
    }
  }

  void add_pieces(const PlannedTensor& planned, std::vector<Piece>& pieces) const {
    for (const std::int64_t stage : planned.stages) {
      for (std::size_t rank = 0; rank < regions.size(); ++rank) {
        if (planned.member.index < members[rank].begin || planned.member.index >= members[rank].end) continue;
        pieces.push_back({regions[rank], stage * regions.size() + rank, 0, {}, 0});
      }
    }
  }

  std::vector<CopyOnWrite<Region>> regions;
  std::vector<Range> members;
};

/// In the plan's order, so that each later pass goes straight through memory.
void add_tensors(const Plan& plan, Checkpoint& output) {
  std::vector<Cutting> cuttings;
  std::vector<std::size_t> cutting_of(plan.tensors.size());
  for (const auto& group : alike_tensors(plan)) {
    for (const std::size_t t : group) cutting_of[t] = cuttings.size();
    cuttings.emplace_back(plan.tensors[group.front()], plan.mesh);
  }
  output.tensors.reserve(plan.tensors.size());
  for (std::size_t t = 0; t < plan.tensors.size(); ++t) {
    const PlannedTensor& planned = plan.tensors[t];
    StoredTensor& tensor = output.tensors.emplace_back(StoredTensor{planned.name, planned.dtype, planned.shape});
    tensor.pieces.reserve(holders_of(planned, plan.mesh));
    cuttings[cutting_of[t]].add_pieces(planned, tensor.pieces);
  }
}

safetensors::WriteHeader headers_of(std::uint64_t job) {
  return [job](std::size_t rank, const safetensors::Slots& slots, safetensors::HeaderText& header) {
    return write_rank_header(job, static_cast<std::int64_t>(rank), slots, header);
  };
}

class Native final : public Format {
 public:
  int recognise(const Location& path) const override {
    return path.filename() == manifest_name || exists(path / manifest_name) || exists(path / rank_name(0)) ? 2 : 0;
  }

  Checkpoint read(const Location& path) const override {
    Checkpoint checkpoint;
    checkpoint.folder = is_directory(path) ? path : absolute(path).parent_path();
    if (!exists(checkpoint.folder / manifest_name)) {
      throw Error(fmt::format("{} is missing", (checkpoint.folder / manifest_name).string()),
                  {.cause = "the folder has rank files but no manifest, so it is incomplete",
                   .works = "copy or write the checkpoint again"});
    }
    Manifest manifest = read_manifest(checkpoint.folder / manifest_name);
    checkpoint.tensors.reserve(manifest.plan.tensors.size());
    for (const PlannedTensor& tensor : manifest.plan.tensors)
      checkpoint.tensors.push_back({tensor.name, tensor.dtype, tensor.shape});
    std::set<std::string> names;
    for (const Location& file : list_folder(checkpoint.folder)) names.insert(file.filename());
    Shape present;
    for (std::int64_t rank = 0; rank < manifest.plan.mesh.ranks(); ++rank) {
      if (names.contains(rank_name(rank))) {
        present.push_back(rank);
      } else {
        checkpoint.absent.push_back({rank_name(rank), 0, rank});
      }
    }
    add_ranks(manifest, present, checkpoint);
    checkpoint.side_files = std::move(manifest.side_files);
    checkpoint.metadata = std::move(manifest.metadata);
    checkpoint.plan = std::move(manifest.plan);
    return checkpoint;
  }

  void arrange(const Plan& plan, const Data& /*options*/, Checkpoint& output) const override {
    const std::int64_t ranks = plan.mesh.ranks();
    for (std::int64_t rank = 0; rank < ranks; ++rank) output.files.push_back({rank_name(rank), 0, rank});
    std::vector<std::string> strided;
    add_tensors(plan, output);
    for (const StoredTensor& tensor : output.tensors) {
      if (!std::ranges::all_of(tensor.pieces, is_box)) strided.push_back(tensor.name);
    }
    if (!strided.empty()) {
      output.notes.push_back("torch's DCP reader cannot load this folder, since these shards are strided: " +
                             some_of(fold_numbered(strided)));
    }
    safetensors::place_pieces(output, headers_of(0));
  }

  bool holds_training_state() const override { return true; }

  void describe(const Plan& plan, const Checkpoint& output, const Emit& emit) const override {
    std::string manifest = manifest_text(plan, output);
    const std::uint64_t job = job_id(manifest, output);
    manifest = with_job(std::move(manifest), job);
    safetensors::emit_headers(output, headers_of(job), emit);
    emit(std::string(manifest_name), 0, manifest);
  }
};

}  // namespace

void register_native_format(Registry& registry) { registry.add<Native>(native_format); }

}  // namespace shardwright
