// The native format: a manifest, and one safetensors file for each rank (docs/native-format.md).
#include "checkpoint/native/native.hpp"

#include <fmt/format.h>

#include <map>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/finder.hpp>
#include <shardwright/spec_data.hpp>
#include <shardwright/text.hpp>

#include "base/parse.hpp"
#include "checkpoint/identity.hpp"
#include "checkpoint/native/manifest.hpp"
#include "checkpoint/native/rank_header.hpp"
#include "checkpoint/safetensors.hpp"
#include "plan/load.hpp"
#include "transfer/checksum.hpp"

namespace shardwright {
namespace {

std::string rank_name(std::int64_t rank) { return fmt::format("rank-{:05}.safetensors", rank); }

using TensorsByName = std::map<std::string_view, StoredTensor*>;

void add_pieces(const safetensors::Header& header, const Data& shards, std::size_t file, const TensorsByName& tensors) {
  std::map<std::string_view, const Data*> by_name;
  for (const auto& [name, shard] : shards.as_table()) by_name[name] = &shard;
  for (const safetensors::Entry& entry : header.entries) {
    if (!tensors.contains(entry.name) || !by_name.contains(entry.name))
      throw Error(fmt::format("the manifest or the header does not describe {}", entry.name));
    StoredTensor& tensor = *tensors.at(entry.name);
    const Data& shard = *by_name.at(entry.name);
    Region region = region_from(shard.at("ranges"), tensor.shape);
    if (entry.dtype != tensor.dtype || entry.shape != shape_of(region))
      throw Error(fmt::format("{} is not of the dtype and shape recorded for it", entry.name));
    tensor.pieces.push_back({std::move(region), file, entry.offset_bytes, {}, from_hex(shard.at("checksum"))});
  }
}

void add_rank(Checkpoint& checkpoint, std::int64_t rank, std::uint64_t job, const TensorsByName& tensors) {
  const Location path = checkpoint.folder / rank_name(rank);
  const safetensors::Header header = safetensors::read_header(path);
  try {
    if (!is_sealed(header.text)) throw Error("its header's checksum fails, so it changed after it was written");
    const Data own = parse_json(header.metadata.at("shardwright").as_text(), "its metadata");
    if (from_hex(own.at("job")) != job) {
      throw Error(fmt::format("another job wrote it: it has job id {}, and {} has {}", own.text("job"), manifest_name,
                              to_hex(job)));
    }
    if (own.at("rank").as_int() != rank)
      throw Error(fmt::format("it holds rank {}, not rank {}", own["rank"].as_int(), rank));
    add_pieces(header, own.at("shards"), checkpoint.files.size(), tensors);
  } catch (const Error& problem) {
    throw Error(fmt::format("cannot read {}", path.string()),
                {.cause = problem.what(), .works = "copy or write the file again"});
  }
  checkpoint.files.push_back({rank_name(rank), header.file_bytes, rank, {}, job});
}

/// Tensors that are alike have the same regions, so those are worked out once.
void place_alike(const Plan& plan, const std::vector<std::size_t>& group, Checkpoint& output) {
  const std::int64_t per_stage = plan.mesh.ranks() / plan.mesh.size("pp");
  const PlannedTensor& first = plan.tensors[group.front()];
  std::vector<Region> regions;
  std::vector<Ranges> members;
  for (std::int64_t rank = 0; rank < per_stage; ++rank) {
    regions.push_back(region_of(first.spec, first.shape, plan.mesh, rank));
    members.push_back(ranges_of({first.member.cut()}, first.member.count, plan.mesh, rank));
  }
  for (const std::size_t t : group) {
    const PlannedTensor& planned = plan.tensors[t];
    StoredTensor& tensor = output.tensors[t] = {planned.name, planned.dtype, planned.shape};
    tensor.pieces.reserve(planned.stages.size() * per_stage / plan.mesh.size(planned.member.axes));
    for (const std::int64_t stage : planned.stages) {
      for (std::int64_t rank = 0; rank < per_stage; ++rank) {
        const Ranges& held = members[rank];
        if (held.empty() || planned.member.index < held.front().begin || planned.member.index >= held.front().end)
          continue;
        tensor.pieces.push_back({regions[rank], static_cast<std::size_t>(stage * per_stage + rank), 0, {}, 0});
      }
    }
  }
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
    for (const PlannedTensor& tensor : manifest.plan.tensors)
      checkpoint.tensors.push_back({tensor.name, tensor.dtype, tensor.shape});
    TensorsByName tensors;
    for (StoredTensor& tensor : checkpoint.tensors) tensors[tensor.name] = &tensor;
    std::set<std::string> present;
    for (const Location& file : list_folder(checkpoint.folder)) present.insert(file.filename());
    for (std::int64_t rank = 0; rank < manifest.plan.mesh.ranks(); ++rank) {
      if (present.contains(rank_name(rank))) {
        add_rank(checkpoint, rank, manifest.job, tensors);
      } else {
        checkpoint.absent.push_back({rank_name(rank), 0, rank});
      }
    }
    checkpoint.side_files = std::move(manifest.side_files);
    checkpoint.metadata = std::move(manifest.metadata);
    checkpoint.plan = std::move(manifest.plan);
    return checkpoint;
  }

  void arrange(const Plan& plan, const Data& /*options*/, Checkpoint& output) const override {
    const std::int64_t ranks = plan.mesh.ranks();
    for (std::int64_t rank = 0; rank < ranks; ++rank) output.files.push_back({rank_name(rank), 0, rank});
    std::vector<std::string> strided;
    output.tensors.resize(plan.tensors.size());
    for (const auto& group : alike_tensors(plan)) place_alike(plan, group, output);
    for (const StoredTensor& tensor : output.tensors) {
      if (!std::ranges::all_of(tensor.pieces, is_box)) strided.push_back(tensor.name);
    }
    if (!strided.empty()) {
      output.notes.push_back("torch's DCP reader cannot load this folder, since these shards are strided: " +
                             some_of(fold_numbered(strided)));
    }
    RankHeader header(JsonText::Keeps::size);
    safetensors::place_pieces(output, [&](std::size_t rank, const auto& slots) {
      header.build(0, static_cast<std::int64_t>(rank), slots);
      return header.size();
    });
  }

  bool holds_training_state() const override { return true; }

  void describe(const Plan& plan, const Checkpoint& output, const Emit& emit) const override {
    std::string manifest = manifest_text(plan, output);
    const std::uint64_t job = job_id(manifest, output);
    const auto slots = safetensors::slots_by_file(output);
    RankHeader header(JsonText::Keeps::text);
    for (std::int64_t rank = 0; rank < std::ssize(slots); ++rank) {
      header.build(job, rank, slots[rank]);
      emit(output.files[rank].name, 0, header.sealed());
    }
    emit(std::string(manifest_name), 0, with_job(std::move(manifest), job));
  }
};

}  // namespace

void register_native_format(Registry& registry) { registry.add<Native>(native_format); }

}  // namespace shardwright
