#include "job/input.hpp"

#include <fmt/format.h>

#include "base/blame.hpp"
#include "base/file.hpp"
#include "base/parse.hpp"
#include "base/text.hpp"
#include "formats/hub_cache.hpp"
#include "formats/side_files.hpp"
#include "job/commands/balance.hpp"
#include "model/family.hpp"
#include "sharding/axes.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr std::string_view no_family = "none";

std::string detect_format(const Registry& registry, const fs::path& path) {
  std::string best;
  int surest = 0;
  for (const std::string& name : registry.names<Format>()) {
    if (const int sureness =
            call_plugin<Format>(registry, name, [&](const Format& format) { return format.recognise(path); });
        sureness > surest) {
      surest = sureness;
      best = name;
    }
  }
  if (!best.empty()) return best;
  if (fs::is_regular_file(path)) {
    const File file(path, File::Mode::read);
    refuse_lfs_pointer(path, file.read_text(0, std::min<std::int64_t>(file.size(), 64)));
  }
  throw Error(fmt::format("{} is no checkpoint that a loaded plugin reads", path.string()),
              {.cause = fs::is_directory(path) && fs::is_empty(path) ? "the folder is empty" : "",
               .works = "a folder or file in one of these formats: " + join(registry.names<Format>())});
}

bool compares_replicas(const Data& how) {
  if (how.is_null() || how.as_text() == "compare") return true;
  if (how.as_text() == "first") return false;
  throw Error(fmt::format("unknown way to treat replicas: `{}`", how.as_text()),
              {.where = how.origin(), .works = "compare or first"});
}

/// Packed weights and their scales must be cut and cast together, and nothing here knows which go with which.
void refuse_quantised(const Data& config, std::string_view action) {
  if (!config.is_table() || !config.has("quantization_config")) return;
  throw Error(
      fmt::format("cannot {} quantised weights", action),
      {.where = config["quantization_config"].origin(),
       .cause = "their scales and zero points would not follow them",
       .works = "the unquantised model; or --family none with --pp or --fsdp, which need no knowledge of the packing"});
}

}  // namespace

Input::Input(const Context& context, std::string_view key, ReadOptions options) : context_(context) {
  const Data& model = context.settings[key];
  if (model.is_null())
    throw Error("no model is given", {.works = "name one after the command, or set `model` in the job file"});
  label_ = model.text("name");
  path_ = locate_model(label_, model.text("base"), model.origin());
  format_ = detect_format(context.registry(), path_);
  open_ = std::make_shared<const OpenCheckpoint>(
      call_plugin<Format>(context.registry(), format_, [&](const Format& format) { return format.read(path_); }));
  if (!compares_replicas(context.settings["replicas"])) options.compare_replicas = false;
  for (const StoredTensor& tensor : checkpoint().tensors)
    sources_.push_back(std::make_shared<const StoredSource>(open_, tensor, options));
}

Data Input::config() const {
  const bool is_config = checkpoint().files.empty() && !checkpoint().plan && fs::is_regular_file(path_);
  if (!is_config && std::ranges::count(checkpoint().side_files, config_name, &SideFile::name) == 0) return {};
  Data config = read_json_file(is_config ? path_ : checkpoint().folder / config_name);
  config.as_table();
  return config;
}

std::string Input::family() const {
  const Registry& registry = context_.registry();
  if (const Data& chosen = context_.settings["family"]; !chosen.is_null()) {
    if (chosen.as_text() == no_family) return {};
    registry.get<Family>(chosen.as_text(), chosen.origin());
    return chosen.as_text();
  }
  const auto& stored = checkpoint().plan;
  if (stored && contains(registry.names<Family>(), stored->family)) return stored->family;
  const Data type = config()["model_type"];
  return type.is_text() ? family_for(registry, type.as_text()) : "";
}

std::string Input::absence() const {
  if (checkpoint().absent.empty()) return {};
  std::vector<std::string> names;
  Shape ranks;
  for (const StoredFile& file : checkpoint().absent) {
    names.push_back(file.name);
    if (file.rank) ranks.push_back(*file.rank);
  }
  const std::string which =
      ranks.empty() ? "" : fmt::format(" ({} {})", ranks.size() == 1 ? "rank" : "ranks", number_ranges(ranks));
  return fmt::format("{} {} missing{}", some_of(names, 8), names.size() == 1 ? "is" : "are", which);
}

void Input::require_weights() const {
  if (const std::string missing = absence(); !missing.empty()) {
    throw Error(fmt::format("{} is incomplete", label_),
                {.cause = missing, .works = "copy the files here, or write them again with --only-ranks"});
  }
  if (!checkpoint().tensors.empty()) return;
  const std::string download = download_command_for(checkpoint().folder);
  throw Error(fmt::format("{} has no weights that a loaded plugin reads", label_),
              {.cause = join(checkpoint().notes, "; "),
               .works = download.empty() ? "a folder with .safetensors files; `plan` and `inspect` need only the config"
                                         : download});
}

Model Input::model(const std::string& family, const std::vector<Rule>& rules) const {
  StoredParameters stored;
  for (std::size_t t = 0; t < sources_.size(); ++t) {
    const StoredTensor& tensor = checkpoint().tensors[t];
    const auto parameter = stored[tensor.name] = std::make_shared<Parameter>();
    parameter->name = tensor.name;
    parameter->dtype = tensor.dtype;
    parameter->source = sources_[t];
    for (const std::int64_t size : tensor.shape) parameter->dims.push_back({size});
  }
  const Data settings = family.empty() ? Data() : config();
  if (!family.empty() && settings.is_null())
    throw Error(fmt::format("{} has no {}", label_, config_name),
                {.cause = fmt::format("the family `{}` takes its sizes from it", family)});
  if (family.empty() && stored.empty()) {
    throw Error(fmt::format("{} has no weights, and no family describes the model type {}", label_,
                            config()["model_type"].json()),
                {.works = "--family with one of " + join(context_.registry().names<Family>())});
  }
  refuse_quantised(settings, "cut");
  return describe(context_.registry(), std::move(stored), settings, family, rules);
}

PlannedModel Input::plan() const {
  const Data settings = with_stage_plan(context_.settings, context_.registry());
  const Choices choices = read_choices(settings, context_.registry());
  const auto& stored = checkpoint().plan;
  Model described = model(family(), choices.rules);
  if (described.family.empty() && !settings.has("family")) {
    if (const Data type = config()["model_type"]; !type.is_null())
      context_.work.note(fmt::format("no family describes the model type {}", type.json()));
  }
  if (settings["output"].has("dtype")) refuse_quantised(config(), "cast");
  run_mutators(described, context_.registry(), settings);
  return make_plan(described, context_.registry(), settings, choices, stored ? &*stored : nullptr);
}

PlannedModel Input::plan_or_stored() const {
  const Data& settings = context_.settings;
  const auto& stored = checkpoint().plan;
  const auto is_given = [&](const char* key) { return settings.has(key); };
  if (!stored || std::ranges::any_of(std::array{"pipeline", "patterns", "rule"}, is_given) ||
      !std::ranges::all_of(settings["mesh"].as_table(), cuts_no_weights, &Data::Entry::first)) {
    return plan();
  }
  Model described = model(family(), {});
  run_mutators(described, context_.registry(), settings);
  return adopt_plan(described, *stored, settings["mesh"]);
}

PlannedModel Input::plan_uncut(const std::string& usual_family, bool with_mutators) const {
  const std::string own = family();
  Model described = model(own.empty() ? usual_family : own, {});
  if (with_mutators) run_mutators(described, context_.registry(), context_.settings);
  return make_plan(described, context_.registry(), {}, {}, nullptr);
}

PlannedModel Input::plan_whole() const {
  Model plain = model({}, {});
  if (context_.settings["output"].has("dtype")) refuse_quantised(config(), "cast");
  run_mutators(plain, context_.registry(), context_.settings);
  return make_plan(plain, context_.registry(), {}, {}, nullptr);
}

}  // namespace shardwright
