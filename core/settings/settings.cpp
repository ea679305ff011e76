#include "settings/settings.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/tables.hpp>
#include <shardwright/text.hpp>

#include "base/file.hpp"
#include "base/parse.hpp"
#include "base/thread_pool.hpp"
#include "settings/options.hpp"

namespace shardwright {
namespace fs = std::filesystem;
namespace {

constexpr std::size_t default_max_threads = 16;
constexpr std::int64_t max_threads = 1024;

/// The keys directly below `table`; the top-level ones if it is empty.
std::vector<std::string> keys_below(const std::string& table, const Options& options) {
  const std::string prefix = table.empty() ? "" : table + ".";
  std::vector<std::string> keys;
  for (const Option& option : options.all()) {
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
Data count_option(const Data& value) {
  constexpr std::size_t max_digits = 12;
  const std::string text = value.is_text() ? lower(value.as_text()) : "";
  const std::string digits = text.ends_with('k') ? text.substr(0, text.size() - 1) : "";
  Data count =
      is_digits(digits) && digits.size() <= max_digits ? at_origin_of(value, 1024 * std::stoll(digits)) : value;
  count.as_count();
  return count;
}

/// A value is JSON, or else text. Python's spellings are taken too.
Data assigned_value(const std::string& text) {
  if (text == "True" || text == "False") return text == "True";
  if (text == "None") return {};
  try {
    return parse_json(text, "the value");
  } catch (const Error&) {
    if (text.starts_with('{') || text.starts_with('[') || text.starts_with('"')) throw;
    return text;
  }
}

void add_assignments(const std::string& path, const Data& table, Data& flat) {
  for (const auto& [key, value] : table.as_table()) {
    const std::string name = path.empty() ? key : path + "." + key;
    if (value.is_table()) {
      add_assignments(name, value, flat);
    } else {
      flat.set(name, value);
    }
  }
}

/// From a table, or from texts such as KEY=VALUE, to values by dotted path.
Data checked_assignments(const Data& value) {
  Data flat = at_origin_of(value, Data::Table{});
  if (value.is_table()) add_assignments("", value, flat);
  for (const Data& item : value.is_table() ? Data::List() : items_of(value)) {
    const std::string& text = item.as_text();
    const std::size_t sign = text.find('=');
    if (sign == 0 || sign == std::string::npos || sign + 1 == text.size()) {
      throw Error(fmt::format("expected KEY=VALUE, found `{}`", text),
                  {.where = value.origin(), .works = "such as rope_theta=500000, or sliding_window=null"});
    }
    flat.set(text.substr(0, sign), at_origin_of(value, assigned_value(text.substr(sign + 1))));
  }
  for (const auto& entry : flat.as_table()) {
    if (std::ssize(split(entry.first, '.')) > max_nesting)
      throw Error(fmt::format("a key has more than {} parts", max_nesting), {.where = value.origin()});
  }
  return flat;
}

Data checked_value(const Data& value, OptionType type, const fs::path& base) {
  Data list = at_origin_of(value, Data::List{});
  switch (type) {
    case OptionType::text:
      value.as_text();
      break;
    case OptionType::count:
      return count_option(value);
    case OptionType::numbers:
      value.as_ints();
      break;
    case OptionType::real:
      return at_origin_of(value, value.as_real());
    case OptionType::flag:
    case OptionType::toggle:
      value.as_bool();
      break;
    case OptionType::path:
    case OptionType::output:
      return path_from(value, base);
    case OptionType::model:
      return at_origin_of(value, {{"name", value.as_text()}, {"base", base.string()}});
    case OptionType::texts:
      for (const Data& item : items_of(value)) list.push(at_origin_of(item, item.as_text()));
      return list;
    case OptionType::paths:
      for (const Data& item : items_of(value)) list.push(path_from(item, base));
      return list;
    case OptionType::assignments:
      return checked_assignments(value);
    case OptionType::other:
      break;
  }
  return value;
}

/// In TOML it is easy to put a key under the wrong heading.
void refuse_misplaced(const std::string& table, const std::string& name, const Data& value, const Options& options) {
  for (const Option& option : options.all()) {
    const std::vector<std::string> parts = split(option.key, '.');
    if (parts.back() != name) continue;
    throw Error(
        fmt::format("unknown key `{}` {}", name, table.empty() ? "at the top" : fmt::format("under [{}]", table)),
        {.where = value.origin(),
         .works =
             parts.size() == 1 ? "put it before the first [table]" : fmt::format("put it under [{}]", parts.front())});
  }
}

Data checked_table(const Data& settings, const std::string& table, const fs::path& base, const Options& options) {
  const std::vector<std::string> known = keys_below(table, options);
  Data result = at_origin_of(settings, Data::Table{});
  for (const auto& [name, value] : settings.as_table()) {
    if (value.is_null()) continue;
    const std::string key = table.empty() ? name : fmt::format("{}.{}", table, name);
    const Option* found = options.find(key);
    // A strategy's options, and a table that may be a plugin's, are checked when that is known.
    const bool is_foreign = table == "strategy" || (table.empty() && value.is_table() && !options.is_complete());
    const bool is_url = (key == "output.path" || key == "adapter_config") && !scheme_of(value.as_text()).empty();
    if (is_url || (is_foreign && !contains(known, name))) {
      result.set(name, value);
    } else if (!contains(known, name)) {
      refuse_misplaced(table, name, value, options);
      // A mesh may have axes of any name. Planning refuses one that nothing uses.
      if (table != "mesh") Data{{name, value}}.allow_only(known);
      result.set(name, checked_value(value, OptionType::count, base));
    } else {
      result.set(name,
                 found == nullptr ? checked_table(value, key, base, options) : checked_value(value, found->type, base));
    }
  }
  return result;
}

Data checked_step(const Data& step, const fs::path& base, const Options& options) {
  if (!step.is_table()) return at_origin_of(step, {{"command", at_origin_of(step, step.as_text())}});
  for (const char* key : {"steps", "plugins"}) {
    if (step.has(key))
      throw Error(fmt::format("a step cannot have `{}` of its own", key), {.where = step[key].origin()});
  }
  step.at("command").as_text();
  return at_origin_of(
      step, {{"command", step["command"]}, {"settings", checked_settings(without(step, {"command"}), base, options)}});
}

}  // namespace

Data checked_settings(const Data& settings, const fs::path& base, const Options& options) {
  Data result = checked_table(settings, "", base, options);
  for (const char* key : {"rule", "mutator"}) {
    if (result[key].is_table())
      throw Error(fmt::format("[{}] must have two pairs of brackets", key),
                  {.where = result[key].origin(), .works = fmt::format("[[{}]]", key)});
  }
  if (result.has("steps")) {
    Data steps = at_origin_of(result["steps"], Data::List{});
    for (const Data& step : items_of(result["steps"])) steps.push(checked_step(step, base, options));
    result.set("steps", std::move(steps));
  }
  return result;
}

Data merged_settings(Data settings, const Data& changes) {
  for (const auto& [key, value] : changes.as_table()) {
    Data merged = value;
    // One strategy's options mean nothing to another.
    const bool is_other =
        key == "strategy" && value.has("name") && settings[key].has("name") && value["name"] != settings[key]["name"];
    if (value.is_table() && settings[key].is_table() && !is_other) merged = merged_settings(settings[key], value);
    if (key == "paths") {
      merged = settings[key].as_list();
      for (const Data& path : value.as_list()) merged.push(path);
    }
    settings.set(key, std::move(merged));
  }
  return settings;
}

const Data& setting_at(const Data& settings, std::string_view key) {
  const Data* value = &settings;
  for (const std::string& name : split(key, '.')) value = &(*value)[name];
  return *value;
}

std::vector<fs::path> paths_read(const Data& settings, const Options& options) {
  std::vector<fs::path> paths;
  if (settings.has("job_file")) paths.emplace_back(settings.text("job_file"));
  for (const Option& option : options.all()) {
    const Data& value = setting_at(settings, option.key);
    if (value.is_null()) continue;
    if (option.type == OptionType::model && scheme_of(value.text("name")).empty())
      paths.push_back(typed_path(value.text("name"), value.text("base")));
    if (option.type != OptionType::path && option.type != OptionType::paths) continue;
    for (const Data& path : items_of(value)) paths.emplace_back(path.as_text());
  }
  return paths;
}

std::size_t thread_count(const Data& settings, std::size_t processes) {
  const auto usual =
      static_cast<std::int64_t>(std::clamp<std::size_t>(available_cores() / processes, 1, default_max_threads));
  return static_cast<std::size_t>(std::min(settings.integer("threads", usual), max_threads));
}

}  // namespace shardwright
