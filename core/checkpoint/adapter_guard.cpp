#include "checkpoint/adapter_guard.hpp"

#include <fmt/format.h>

#include "base/text.hpp"
#include "checkpoint/folders/hub_cache.hpp"
#include "checkpoint/folders/library_files.hpp"
#include "checkpoint/folders/references.hpp"
#include "checkpoint/guard.hpp"
#include "checkpoint/side_files.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

bool is_only_adapter(const Plan& plan, const std::vector<SideFile>& side_files) {
  const auto has = [&](std::string_view name) { return std::ranges::count(side_files, name, &SideFile::name) > 0; };
  // Training state may be among the tensors, and a trainer's own keys before their names.
  const auto is_adapters = [](const PlannedTensor& one) {
    return name_fits(one.name, {"*base_model.*", "*.lora[._]*", "prompt_*", "prefix_task_*"});
  };
  if (std::ranges::none_of(plan.tensors, is_adapters)) return false;
  if (has(adapter_config_name) && !has(config_name)) return true;
  Checkpoint beside;
  beside.side_files = side_files;
  const auto name = weights_name(library_files_for(plan, beside).file(1, 1));
  return name && name->role() == WeightsName::Role::adapter;
}

bool holds_whole_model(const Registry& registry, const fs::path& path) {
  Checkpoint read = checkpoint_at(registry, path);
  if (!read.tensors.empty()) {
    Plan names;
    for (const StoredTensor& tensor : read.tensors) names.tensors.emplace_back().name = tensor.name;
    for (SideFile& side : read.side_files) side.source = path_of(read, side);
    return !is_only_adapter(names, read.side_files);
  }
  if (!fs::is_directory(path)) return false;
  const std::optional<WeightsName> weights = preferred_among(list_folder(path));
  return weights ? weights->role() == WeightsName::Role::model
                 : fs::exists(path / config_name) || fs::exists(path / pipeline_index_name);
}

/// A relative name may be meant from the adapter's folder or from the current one.
std::vector<fs::path> bases_named_by(const Payload& payload) {
  const auto side = std::ranges::find(payload.side_files, adapter_config_name, &SideFile::name);
  if (side == payload.side_files.end()) return {};
  const Data config = side->literal.empty() ? config_if_readable(side->source) : parse_json(side->literal, side->name);
  const Data name = config.is_table() ? config["base_model_name_or_path"] : Data();
  if (!name.is_text() || name.as_text().empty()) return {};
  std::vector<fs::path> bases;
  for (const fs::path& from : {payload.folder, fs::path()}) {
    try {
      bases.push_back(locate_model(name.as_text(), from, {}));
    } catch (const std::runtime_error&) {
      // Copying an adapter needs no base.
    }
  }
  return bases;
}

[[noreturn]] void refuse_adapter(const Context& context, const Payload& payload, const fs::path& target,
                                 const std::string& cause, const fs::path& model, const fs::path& beside) {
  throw Error(fmt::format("cannot write an adapter to {}", target.string()),
              {.where = context.settings["output"]["path"].origin(),
               .cause = cause,
               .works = fmt::format("{}; to fold the adapter into the model, `merge {} --adapter {}` to that output",
                                    another_output(beside, true), model.string(), payload.label)});
}

}  // namespace

void guard_adapters_base(const Context& context, const Payload& payload, const fs::path& target) {
  for (const fs::path& base : bases_named_by(payload)) {
    Originals sources;
    sources.add_place(base);
    const std::string harm = sources.harm_of_writing(target);
    // The name may lead to an earlier output of this adapter, or to a folder that is no model.
    if (harm.empty() || !is_only_adapter(payload.plan, payload.side_files) ||
        !holds_whole_model(context.registry, base))
      continue;
    refuse_adapter(context, payload, target, harm + ", which the adapter names as its base", base, base);
  }
}

void guard_whole_model(const Context& context, const Payload& payload, const fs::path& target) {
  if (!fs::exists(target) || !is_only_adapter(payload.plan, payload.side_files)) return;
  if (holds_whole_model(context.registry, target))
    refuse_adapter(context, payload, target, "it holds a whole model, of which nothing would be left", target, target);
}

}  // namespace shardwright
