// Meta's consolidated.*.pth: one torch.save for each tensor-parallel rank. namings/meta.naming.toml has the tensors.
#include <shardwright/files.hpp>
#include <shardwright/plugin.hpp>

#include "support/gatherer.hpp"

namespace {
using namespace shardwright;

constexpr std::string_view rank_pattern = "consolidated.#.pth";
constexpr const char* arguments_name = "params.json";

class Meta final : public Format {
 public:
  int recognise(const Location& path) const override {
    if (exists(path / "model.safetensors") || exists(path / "model.safetensors.index.json")) return 0;
    return numbers_in(path.filename().native(), rank_pattern) || !numbered_files(path, rank_pattern).empty() ? 2 : 0;
  }

  Checkpoint read(const Location& path) const override {
    const Location folder = is_directory(path) ? path : absolute(path).parent_path();
    Gatherer gatherer(folder, "meta");
    if (exists(folder / arguments_name)) gatherer.provenance().arguments = read_json_file(folder / arguments_name);
    gatherer.claim({arguments_name, "checklist.chk"});
    const Mesh mesh({{"tp", numbered_files(folder, rank_pattern).back().second[0] + 1}});
    gatherer.add_archives(
        {0, mesh.ranks()}, [](std::int64_t rank) { return "consolidated." + padded(rank, 2) + ".pth"; },
        [&](const torch::Archive& archive, std::int64_t /*rank*/, std::size_t file) {
          gatherer.add_state({}, archive.root(), archive, file);
        });
    gatherer.provenance().unplaced = mesh;
    if (gatherer.provenance().arguments.is_null())
      gatherer.provenance().doubt = "only params.json shows how many ranks there were, and it is not here";
    return gatherer.finish();
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("meta", registry) { registry.add<Meta>("meta"); }
