#include "adapter_guard.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/text.hpp>

#include "file_names.hpp"
#include "hub_cache.hpp"
#include "library_files.hpp"
#include "occupant.hpp"
#include "references.hpp"

namespace shardwright::huggingface {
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

bool holds_whole_model(const Registry& registry, const Location& path) {
  Checkpoint read = checkpoint_at(registry, path);
  if (!read.tensors.empty()) {
    Plan names;
    for (const StoredTensor& tensor : read.tensors) names.tensors.emplace_back().name = tensor.name;
    for (SideFile& side : read.side_files) side.source = path_of(read, side);
    return !is_only_adapter(names, read.side_files);
  }
  if (!is_directory(path)) return false;
  const std::optional<WeightsName> weights = preferred_among(list_folder(path));
  return weights ? weights->role() == WeightsName::Role::model
                 : exists(path / config_name) || exists(path / pipeline_index_name);
}

/// A relative name may be meant from the adapter's folder or from the current one.
std::vector<Location> bases_named_by(const Registry& registry, const Incoming& output) {
  const auto side = std::ranges::find(output.side_files, adapter_config_name, &SideFile::name);
  if (side == output.side_files.end()) return {};
  const Data config = side->literal.empty() ? config_if_readable(side->source) : parse_json(side->literal, side->name);
  const Data name = config.is_table() ? config["base_model_name_or_path"] : Data();
  if (!name.is_text() || name.as_text().empty()) return {};
  // No server is asked about a distant base unless the output would touch it.
  if (const std::size_t scheme_size = name.as_text().find("://"); scheme_size != std::string::npos) {
    if (output.target.is_local() || !output.target.string().starts_with(name.as_text().substr(0, scheme_size + 1)))
      return {};
    return {typed_location(registry, name.as_text())};
  }
  std::vector<Location> bases;
  for (const Location& from : {output.source, Location()}) {
    try {
      bases.push_back(locate_model(registry, name.as_text(), from, {}));
    } catch (const std::runtime_error&) {
      // Copying an adapter needs no base.
    }
  }
  return bases;
}

[[noreturn]] void refuse_adapter(const Incoming& output, const std::string& cause, const Location& model,
                                 const Location& beside) {
  throw Error(fmt::format("cannot write an adapter to {}", output.target.string()),
              {.where = output.where,
               .cause = cause,
               .works = fmt::format("{}; to fold the adapter into the model, `merge {} --adapter {}` to that output",
                                    another_output(beside, true), model.string(), output.label)});
}

}  // namespace

void guard_adapters_base(const Registry& registry, const Incoming& output) {
  for (const Location& base : bases_named_by(registry, output)) {
    const std::string harm = harm_to(base, output.target);
    // The name may lead to an earlier output of this adapter, or to a folder that is no model.
    if (harm.empty() || !is_only_adapter(output.plan, output.side_files) || !holds_whole_model(registry, base))
      continue;
    refuse_adapter(output, harm + ", which the adapter names as its base", base, base);
  }
}

void guard_whole_model(const Registry& registry, const Incoming& output) {
  if (!exists(output.target) || !is_only_adapter(output.plan, output.side_files)) return;
  if (holds_whole_model(registry, output.target))
    refuse_adapter(output, "it holds a whole model, of which nothing would be left", output.target, output.target);
}

}  // namespace shardwright::huggingface
