#include "job/options.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>

#include "base/file.hpp"
#include "base/text.hpp"
#include "job/checkpoint_options.hpp"
#include "job/commands/balance.hpp"
#include "job/commands/estimate.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

/// The keys directly below `table`; the top-level ones if it is empty.
std::vector<std::string> keys_below(const std::string& table) {
  const std::string prefix = table.empty() ? "" : table + ".";
  std::vector<std::string> keys;
  for (const Option& option : options()) {
    if (!option.key.starts_with(prefix)) continue;
    std::string key = split(option.key.substr(prefix.size()), '.').front();
    if (!contains(keys, key)) keys.push_back(std::move(key));
  }
  return keys;
}

Data at_origin_of(const Data& source, Data value) {
  value.set_origin(source.origin());
  return value;
}

Data path_from(const Data& text, const fs::path& base) {
  if (text.as_text().empty()) throw Error("the path is empty", {.where = text.origin()});
  return at_origin_of(text, typed_path(text.as_text(), base).string());
}

/// One text where a list is expected is a list of one.
Data::List items_of(const Data& value) { return value.is_text() ? Data::List(1, value) : value.as_list(); }

/// A count may be written with a `k`, for 1,024.
Data count_from(const Data& value) {
  constexpr std::size_t max_digits = 12;
  const std::string text = value.is_text() ? lower(value.as_text()) : "";
  const std::string digits = text.ends_with('k') ? text.substr(0, text.size() - 1) : "";
  Data count =
      is_digits(digits) && digits.size() <= max_digits ? at_origin_of(value, 1024 * std::stoll(digits)) : value;
  count.as_count();
  return count;
}

Data checked_value(const Data& value, OptionType type, const fs::path& base) {
  Data list = at_origin_of(value, Data::List{});
  switch (type) {
    case OptionType::text:
      value.as_text();
      break;
    case OptionType::count:
      return count_from(value);
    case OptionType::numbers:
      value.as_ints();
      break;
    case OptionType::flag:
    case OptionType::toggle:
      value.as_bool();
      break;
    case OptionType::path:
      return path_from(value, base);
    case OptionType::model:
      return at_origin_of(value, {{"name", value.as_text()}, {"base", base.string()}});
    case OptionType::texts:
      for (const Data& item : items_of(value)) list.push(at_origin_of(item, item.as_text()));
      return list;
    case OptionType::paths:
      for (const Data& item : items_of(value)) list.push(path_from(item, base));
      return list;
    case OptionType::other:
      break;
  }
  return value;
}

/// In TOML it is easy to put a key under the wrong heading.
void refuse_misplaced(const std::string& table, const std::string& name, const Data& value) {
  for (const Option& option : options()) {
    const std::vector<std::string> parts = split(option.key, '.');
    if (parts.back() != name) continue;
    throw Error(
        fmt::format("unknown key `{}` {}", name, table.empty() ? "at the top" : fmt::format("under [{}]", table)),
        {.where = value.origin(),
         .works =
             parts.size() == 1 ? "put it before the first [table]" : fmt::format("put it under [{}]", parts.front())});
  }
}

Data checked_table(const Data& settings, const std::string& table, const fs::path& base) {
  const std::vector<std::string> known = keys_below(table);
  Data result = at_origin_of(settings, Data::Table{});
  for (const auto& [name, value] : settings.as_table()) {
    if (value.is_null()) continue;
    const std::string key = table.empty() ? name : fmt::format("{}.{}", table, name);
    const auto found = std::ranges::find(options(), key, &Option::key);
    if (!contains(known, name)) {
      refuse_misplaced(table, name, value);
      // A mesh may have axes of any name. Planning refuses one that nothing uses.
      if (table != "mesh") Data{{name, value}}.allow_only(known);
      result.set(name, checked_value(value, OptionType::count, base));
    } else {
      result.set(name,
                 found == options().end() ? checked_table(value, key, base) : checked_value(value, found->type, base));
    }
  }
  return result;
}

Data checked_step(const Data& step, const fs::path& base) {
  if (!step.is_table()) return at_origin_of(step, {{"command", at_origin_of(step, step.as_text())}});
  Data::Table own = step.as_table();
  std::erase_if(own, [](const Data::Entry& entry) { return entry.first == "command"; });
  for (const char* key : {"steps", "plugins"}) {
    if (step.has(key))
      throw Error(fmt::format("a step cannot have `{}` of its own", key), {.where = step[key].origin()});
  }
  step.at("command").as_text();
  return at_origin_of(step, {{"command", step["command"]}, {"settings", checked_settings(own, base)}});
}

std::vector<Option> all_options() {
  using enum OptionType;
  std::vector<Option> all{
      {"model", "MODEL", model, "", "a checkpoint's folder or file, or a name in the Hugging Face cache"},
      {"family", "--family", text, "NAME",
       "the architecture, if config.json names an unknown one; `none` for rules alone"},
      {"adapter", "--adapter", model, "MODEL", "a LoRA adapter: run beside the model, or folded into what is written"},
      {"steps", "", other},
      {"against", "--against", model, "MODEL", "the checkpoint to compare with, in any layout or format"},
      {"replicas", "--replicas", text, "HOW", "`compare` all copies of a tensor (the default), or take the `first`"},
      {"input", "--input", path, "FILE", "safetensors with the model's inputs, such as input_ids"},
      {"generate", "--generate", count, "N", "go on for N tokens, greedily, and write output_ids"},
      {"expect", "--expect", path, "FILE", "safetensors with inputs, and the outputs that they must give"},
      {"module", "--module", text, "PATH", "run only this module, from the tensor `input` to `output`"},
      {"batch", "--batch", count, "N", "sequences in the made-up input"},
      {"seq", "--seq", count, "N", "tokens in each sequence, such as 8192 or 8k"},
      {"sequence_parallel", "--sequence-parallel", toggle, "", "between blocks, cut activations by sequence over tp"},
      {"runtime", "--runtime", text, "NAME", "how processes reach each other (default: the launcher's, else threads)"},
      {"threads", "--threads", count, "N", "threads to use (default: one for each core, up to 16)"},
      {"quiet", "--quiet", flag, "", "no progress and no notes"},
      {"json", "--json", flag, "", "print the result as JSON"},
      {"plugins.paths", "--plugin", paths, "FILE", "also load this library or family file; may be repeated"},
      {"plugins.load", "", texts},
      {"plugins.test", "--test", flag, "", "run every mode and rule on random sizes, against the whole computation"},
      {"requests", "", other},
      {"mesh.tp", "--tp", count, "N", "tensor-parallel ranks"},
      {"mesh.pp", "--pp", count, "N", "pipeline stages"},
      {"mesh.vpp", "--vpp", count, "N", "chunks on each pipeline stage"},
      {"mesh.ep", "--ep", count, "N", "expert-parallel ranks"},
      {"mesh.fsdp", "--fsdp", count, "N", "ranks that share the storage of each shard, as in FSDP2"},
      {"mesh.dp", "--dp", count, "N", "data-parallel ranks; they cut no weights"},
      {"mesh.cp", "--cp", count, "N", "ranks that share each sequence; they cut no weights"},
      {"pipeline.layers", "--layers", numbers, "N,N,...", "blocks in each of the pp × vpp cells, in running order"},
      {"pipeline.plan", "--stage-plan", path, "FILE", "put the blocks where this result of `balance` does"},
      {"patterns", "", other},
      {"rule", "", other},
      {"mutator", "", other},
      {"output.path", "-o,--output", path, "PATH", "where to write"},
      {"output.format", "--format", text, "NAME", "the format to write"},
      {"output.dtype", "--dtype", text, "TYPE", "convert f32, bf16 and f16 tensors to one of these"},
      {"output.dequantise", "--dequantise,--dequantize", flag, "", "write quantised weights as plain floats"},
      {"output.max_file_size", "--max-file-size", other, "SIZE",
       "start a new file at this size (default: 1GB to 5GB, by the model's)"},
      {"output.only_ranks", "--only-ranks", other, "RANKS", "write only these ranks' files, such as 0-3"},
      {"output.force", "--force", flag, "", "replace an existing output, once the new one is complete"},
      {"output.sync", "--no-sync", flag, "", "do not wait for the disk; a power cut may then lose the output"},
  };
  for (const Option& own : checkpoint_options()) all.push_back(own);
  for (const Option& own : balance_options()) all.push_back(own);
  for (const Option& own : estimate_options()) all.push_back(own);
  return all;
}

}  // namespace

const std::vector<Option>& options() {
  static const std::vector<Option> all = all_options();
  return all;
}

const Option& option(std::string_view key) {
  const auto found = std::ranges::find(options(), key, &Option::key);
  if (found == options().end()) throw std::logic_error("no such option: " + std::string(key));
  return *found;
}

Data checked_settings(const Data& settings, const fs::path& base) {
  Data result = checked_table(settings, "", base);
  for (const char* key : {"rule", "mutator"}) {
    if (result[key].is_table())
      throw Error(fmt::format("[{}] must have two pairs of brackets", key),
                  {.where = result[key].origin(), .works = fmt::format("[[{}]]", key)});
  }
  if (result.has("steps")) {
    Data steps = at_origin_of(result["steps"], Data::List{});
    for (const Data& step : items_of(result["steps"])) steps.push(checked_step(step, base));
    result.set("steps", std::move(steps));
  }
  return result;
}

Data merged_settings(Data settings, const Data& changes) {
  for (const auto& [key, value] : changes.as_table()) {
    Data merged = value;
    if (value.is_table() && settings[key].is_table()) merged = merged_settings(settings[key], value);
    if (key == "paths") {
      merged = settings[key].as_list();
      for (const Data& path : value.as_list()) merged.push(path);
    }
    settings.set(key, std::move(merged));
  }
  return settings;
}

}  // namespace shardwright
