// SwissArmyTransformer: one torch.save for each tensor-parallel rank. namings/sat.naming.toml has the tensors.
#include <shardwright/files.hpp>
#include <shardwright/plugin.hpp>

#include "support/gatherer.hpp"
#include "support/job_label.hpp"

namespace {
using namespace shardwright;

constexpr const char* naming_name = "sat";
constexpr std::string_view rank_pattern = "mp_rank_#_model_states.pt";
constexpr const char* arguments_name = "model_config.json";
/// It refuses an iteration of 0.
constexpr const char* written_step = "1";

std::string rank_name(std::int64_t rank) { return "mp_rank_" + padded(rank, 2) + "_model_states.pt"; }

/// Relative to a step's folder; empty if there is none. In an output of ours there must be one, even if it is missing.
std::string arguments_file(const Location& folder) {
  for (const std::string place : {"", "../"}) {
    if (is_regular_file(folder / (place + arguments_name))) return place + arguments_name;
  }
  const bool is_written = folder.filename() == written_step && exists(folder / "../.shardwright-job");
  return is_written ? std::string("../") + arguments_name : "";
}

/// Lays out each rank's archive, and puts the offsets of its tensors in their pieces. Emits the rest if asked to.
void lay_out(Checkpoint& output, const Format::Emit* emit) {
  std::vector<torch::ArchiveLayout> layouts(output.files.size(), torch::ArchiveLayout(0));
  std::vector<opcodes::Code> items(layouts.size());
  for (StoredTensor& tensor : output.tensors) {
    for (Piece& piece : tensor.pieces)
      items[piece.file] += opcodes::text(tensor.name) + layouts[piece.file].add(tensor.dtype, piece);
  }
  for (std::size_t f = 0; f < layouts.size(); ++f) {
    const opcodes::Code job = opcodes::text(job_key) + opcodes::text(job_label(output.files[f]));
    output.files[f].size_bytes =
        layouts[f].finish(opcodes::dict(opcodes::text("module") + opcodes::dict(items[f]) + job));
    if (emit != nullptr) layouts[f].emit(output.files[f].name, *emit);
  }
}

void account_for_rest(Gatherer& gatherer, const pickle::Value& state) {
  const auto is_random = [](const std::string& key) { return key.ends_with("_rng_state"); };
  gatherer.account_for_other_keys(
      state, [&](const std::string& key) { return key == "module" || key == job_key || is_random(key); });
  for (const auto& entry : state.entries()) {
    if (const std::string key(entry.first->text); is_random(key)) {
      gatherer.leave_out(key, "each rank's random state cannot be carried over: resume with --no-load-rng");
    }
  }
}

class Sat final : public Format {
 public:
  int recognise(const Location& path) const override {
    const auto files = numbered_files(path, rank_pattern);
    return !files.empty() && (!arguments_file(path).empty() || files.back().second[0] > 0) ? 2 : 0;
  }

  Checkpoint read(const Location& folder) const override {
    Gatherer gatherer(folder, naming_name);
    Data& arguments = gatherer.provenance().arguments;
    if (const std::string name = arguments_file(folder); !name.empty() && gatherer.add_file(name))
      arguments = read_json_file(folder / name);
    const std::int64_t present = numbered_files(folder, rank_pattern).back().second[0] + 1;
    const Mesh mesh({{"tp", std::max(present, arguments.integer("model_parallel_size", 1))}});
    gatherer.add_archives({0, mesh.ranks()}, rank_name,
                          [&](const torch::Archive& archive, std::int64_t rank, std::size_t file) {
                            gatherer.add_state({}, archive.root().at("module"), archive, file);
                            gatherer.checkpoint().files[file].job = job_in_label(archive.root()[job_key].text);
                            if (rank == 0) account_for_rest(gatherer, archive.root());
                          });
    gatherer.provenance().unplaced = mesh;
    if (!arguments.has("model_parallel_size"))
      gatherer.provenance().doubt = "no model_config.json says how many ranks there were";
    return gatherer.finish();
  }

  void arrange(const Plan& plan, const Data& /*options*/, Checkpoint& output) const override {
    for (std::int64_t rank = 0; rank < plan.mesh.ranks(); ++rank)
      output.files.push_back({written_step + ("/" + rank_name(rank)), 0, rank});
    add_pieces_by_rank(plan, output);
    lay_out(output, nullptr);
  }

  void describe(const Plan& /*plan*/, const Checkpoint& output, const Emit& emit) const override {
    Checkpoint copy = output;
    lay_out(copy, &emit);
    emit(arguments_name, 0, output.provenance->arguments.json(4) + "\n");
    emit("latest", 0, written_step);
  }

  std::string naming() const override { return naming_name; }
};

}  // namespace

SHARDWRIGHT_PLUGIN("sat", registry) { registry.add<Sat>("sat"); }
