#include "checkpoint/namings/arguments.hpp"

#include <fmt/format.h>

#include <cmath>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/module.hpp>
#include <shardwright/text.hpp>

namespace shardwright {
namespace {

/// A number that went through f32 is still the same setting.
constexpr double setting_tolerance = 1e-6;
constexpr std::size_t max_shown_bytes = 160;

/// `--rotary-base` is stored as `rotary_base`.
std::string stored_key(std::string flag) {
  flag.erase(0, flag.find_first_not_of('-'));
  std::ranges::replace(flag, '-', '_');
  return flag;
}

bool has_key(const Data& table, const std::string& key) {
  return std::ranges::count(table.as_table(), key, &Data::Entry::first) > 0;
}

bool is_same_setting(const Data& a, const Data& b) {
  if (a.is_number() && b.is_number())
    return std::fabs(a.as_real() - b.as_real()) <= setting_tolerance * std::fabs(a.as_real());
  if (a.is_list() && b.is_list()) return std::ranges::equal(a.as_list(), b.as_list(), is_same_setting);
  if (!a.is_table() || !b.is_table()) return a == b;
  return a.as_table().size() == b.as_table().size() && std::ranges::all_of(a.as_table(), [&](const Data::Entry& entry) {
           return is_same_setting(entry.second, b[entry.first]);
         });
}

std::string shown_value(const Data& value) {
  const std::string text = value.json();
  return text.size() <= max_shown_bytes ? text : text.substr(0, text.rfind(',', max_shown_bytes)) + ", ...";
}

/// `key` is dotted.
Data with_setting(Data config, std::string_view key, const Data& value) {
  const std::size_t dot = key.find('.');
  const std::string_view first = key.substr(0, dot);
  config.set(first, dot == std::string_view::npos ? value : with_setting(config[first], key.substr(dot + 1), value));
  return config;
}

Data with_settings(Data config, const Data& values) {
  for (const auto& [key, value] : values.as_table()) config = with_setting(std::move(config), key, value);
  return config;
}

Convention under_config(const Convention& convention, Data config) {
  Facts facts = convention.facts();
  facts.config = std::move(config);
  return convention.with(std::move(facts));
}

bool is_allowed(const ArgumentChoices& choices, const std::string& name) {
  return std::ranges::any_of(choices.allowed,
                             [&](const std::string& one) { return stored_key(one) == stored_key(name); });
}

/// One setting, on which the arguments and the config differ.
struct Clash {
  std::string setting;
  /// The arguments that state it, as the trainer's users know them.
  std::vector<std::string> by;
  Data stated;
  Data configured;

  std::string words(bool writing) const {
    const std::string source = by.empty() ? "the trainer's code" : join(by);
    return fmt::format("{} is {} in the config, and {} {} by {}", setting, shown_value(configured),
                       writing ? "would be" : "was", shown_value(stated), source);
  }

  bool is_allowed_by(const ArgumentChoices& choices) const {
    return is_allowed(choices, setting) ||
           std::ranges::any_of(by, [&](const std::string& one) { return is_allowed(choices, one); });
  }
};

/// Nothing if they agree, or if either does not say.
std::optional<Clash> clash_over(const Convention& convention, const std::string& setting) {
  const Facts& facts = convention.facts();
  const Data& statement = convention["stated"][setting];
  Clash clash{setting, statement["by"].as_texts(), {}, {}};
  const auto is_stored = [&](const std::string& flag) { return has_key(facts.arguments, stored_key(flag)); };
  // An absent argument has its default only where nothing else describes the model.
  if (std::ranges::any_of(clash.by, is_stored)) {
    std::erase_if(clash.by, std::not_fn(is_stored));
  } else if (!facts.writing && !facts.derived && (!clash.by.empty() || !facts.arguments.is_table())) {
    return std::nullopt;
  }
  clash.stated = convention.compute(statement.at("value"));
  if (clash.stated.is_null()) return std::nullopt;
  clash.configured = convention.compute(convention["settings"].at(setting).at("value"));
  if (clash.configured.is_null() || is_same_setting(clash.stated, clash.configured)) return std::nullopt;
  return clash;
}

std::vector<std::string> stated_settings(const Convention& convention) {
  std::vector<std::string> settings;
  if (!convention.holds(convention["stated"]["when"])) return settings;
  for (const auto& entry : convention["stated"].as_table()) {
    if (entry.first != "when") settings.push_back(entry.first);
  }
  return settings;
}

/// The values, by dotted key, with which the config says what the arguments do. Null if it cannot.
Data amendment(const Convention& convention, const Clash& clash) {
  const Data locals{{"stated", clash.stated}};
  const std::string table = convention.settings_table();
  for (const Data& way : convention["settings"][clash.setting]["set"].as_list()) {
    if (!convention.holds(way["when"], locals)) continue;
    Data values;
    for (const auto& [key, source] : way.as_table()) {
      if (key != "when") values.set(join_path(table, key), convention.compute(source, locals));
    }
    if (!clash_over(under_config(convention, with_settings(convention.facts().config, values)), clash.setting))
      return values;
  }
  return {};
}

bool is_overridden(const Convention& convention, const ArgumentChoices& choices, const std::string& setting) {
  std::vector<std::string> keys = convention["settings"][setting]["keys"].as_texts();
  keys.push_back(setting);
  for (const std::string& key : std::vector(keys)) keys.push_back(join_path(convention.settings_table(), key));
  return std::ranges::any_of(choices.overrides.as_table(), [&](const Data::Entry& given) {
    return std::ranges::any_of(keys, [&](const std::string& key) {
      return (given.first + ".").starts_with(key + ".") || key.starts_with(given.first + ".");
    });
  });
}

std::string as_flags(const Data& values) {
  std::vector<std::string> flags;
  for (const auto& [key, value] : values.as_table()) {
    const bool is_plain = !value.is_table() && !value.is_list();
    flags.push_back(fmt::format(fmt::runtime(is_plain ? "--set {}={}" : "--set '{}={}'"), key,
                                value.is_text() ? value.as_text() : value.json()));
  }
  return join(flags, " ");
}

/// All that stands in the way, for one error.
struct Obstacles {
  std::vector<std::string> causes;
  /// The flags that let the job go on with another model than was trained.
  std::vector<std::string> waivers;
  /// The flags that make the config say what the arguments do.
  std::vector<std::string> amendments;

  void add(std::string cause, const std::string& name) {
    causes.push_back(std::move(cause));
    waivers.push_back("--allow-key " + stored_key(name));
  }
};

void find_refused(const Convention& convention, const ArgumentChoices& choices, Account& account, Obstacles& found) {
  for (const std::string& flag : convention.reasons("refused")) {
    if (is_allowed(choices, flag)) {
      account.leave_out(stored_key(flag), "a stored argument that --allow-key calls harmless");
    } else {
      found.add(fmt::format("{} changes the mathematics in a way that no config here carries", flag), flag);
    }
  }
}

/// Each NAME of an `args.NAME` in a part of a naming.
void add_mentioned(const Data& part, std::set<std::string>& names) {
  const std::string text = part.json();
  const std::string_view prefix = "args.";
  for (std::size_t at = text.find(prefix); at != std::string::npos; at = text.find(prefix, at)) {
    at += prefix.size();
    const std::size_t end = text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_", at);
    names.insert(text.substr(at, end - at));
  }
}

}  // namespace

Data derive_config(const Convention& convention, const ArgumentChoices& choices) {
  std::vector<std::string> reasons = convention.reasons("underivable");
  std::erase_if(reasons, [&](const std::string& reason) { return is_allowed(choices, reason); });
  if (!reasons.empty())
    throw Error(fmt::format("no config.json can be derived for a model trained with {}", join(reasons)));
  Data config = convention.compute(convention["config"]);
  for (const std::string& key : convention.compute(convention["null_keys"]).as_texts()) {
    if (!config.has(key)) config.set(key, {});
  }
  return with_settings(std::move(config), choices.overrides);
}

void require_same_sizes(const Convention& convention) {
  const std::string table = convention.settings_table();
  const Data& config = table.empty() ? convention.facts().config : convention.facts().config[table];
  const Convention by_arguments = under_config(convention, {});
  for (const std::string& key : convention["needs"].as_texts()) {
    Data stored;
    try {
      if (config[key].is_number()) stored = by_arguments.compute(convention["config"][key]);
    } catch (const Error&) {
      continue;  // The arguments do not say.
    }
    if (!stored.is_number() || stored.as_real() == config[key].as_real()) continue;
    throw Error("the config is another model's",
                {.where = config[key].origin(),
                 .cause = fmt::format("the config has {} = {}, and the stored arguments give {}", key,
                                      config[key].json(), stored.json()),
                 .works = "the trained model's config.json; or none beside the weights, and --base with that model"});
  }
}

Data reconcile(const Convention& convention, const ArgumentChoices& choices, Account& account) {
  Obstacles found;
  find_refused(convention, choices, account, found);
  const bool has_refused = !found.causes.empty();
  Convention current = convention;
  for (const std::string& setting : stated_settings(convention)) {
    const auto clash = clash_over(current, setting);
    if (!clash) continue;
    const std::string was = fmt::format("the stored arguments give {}", shown_value(clash->stated));
    if (const bool is_set = is_overridden(current, choices, setting); is_set || clash->is_allowed_by(choices)) {
      account.change(setting, fmt::format("{}, and {} overrules them", was, is_set ? "--set" : "--allow-key"));
      continue;
    }
    const Data values = amendment(current, *clash);
    if (!values.is_null() && (!current.facts().own || convention["settings"][setting].flag("yields"))) {
      account.change(setting, fmt::format("{}, and the {} had {}", was, current.facts().own ? "config" : "base",
                                          shown_value(clash->configured)));
      current = under_config(current, with_settings(current.facts().config, values));
      continue;
    }
    found.add(clash->words(false), setting);
    if (!values.is_null()) found.amendments.push_back(as_flags(values));
  }
  if (found.causes.empty()) return current.facts().config;

  std::vector<std::string> ways;
  if (found.amendments.size() == found.causes.size()) {
    ways.push_back(join(found.amendments, " ") + ", which takes the stored arguments' word");
  } else if (!has_refused && !convention.facts().own) {
    ways.emplace_back("--base MODEL, if there is one whose config computes the same");
  }
  ways.emplace_back("--names stored, which keeps the trainer's tensors");
  ways.push_back("or " + join(found.waivers, " ") + ", if you know that it does not matter");
  throw Error("the config would not be the trained model's",
              {.cause = join(found.causes, "; "), .works = join(ways, "; ")});
}

void list_unknown_arguments(const Convention& convention, Account& account) {
  // A naming that lists nothing as harmless does not claim to know its trainer's arguments.
  if (convention["harmless"].is_null()) return;
  std::set<std::string> known;
  for (const char* part :
       {"applies", "sizes", "unsupported", "underivable", "refused", "stated", "config", "tensor", "scope", "copy"})
    add_mentioned(convention[part], known);
  for (const auto& entry : convention["layout"].as_table()) known.insert(entry.first);
  const std::vector<NamePattern> harmless = NamePattern::all_in(convention["harmless"]);
  for (const Data::Entry& argument : convention.facts().arguments.as_table()) {
    const auto fits = [&](const NamePattern& pattern) { return pattern.match(argument.first).has_value(); };
    if (argument.second.is_null() || known.contains(argument.first) || std::ranges::any_of(harmless, fits)) continue;
    account.leave_out(argument.first,
                      fmt::format("a stored argument that `{}` does not have, as forks add; the config ignores it",
                                  convention.name()));
  }
}

Data arguments_to_store(const Convention& convention, bool with_model) {
  Data::Table kept = convention.facts().arguments.as_table();
  Data computed;
  for (const Data& part : {with_model ? convention["arguments"] : Data(), convention["layout"]}) {
    for (const auto& [key, source] : part.as_table()) computed.set(key, convention.compute(source));
  }
  // What the config no longer has must not survive from the source.
  std::erase_if(kept,
                [&](const Data::Entry& entry) { return has_key(computed, entry.first) && !entry.second.is_null(); });
  Data arguments = kept.empty() ? Data() : Data(std::move(kept));
  for (const auto& [key, value] : computed.as_table()) {
    if (!value.is_null()) arguments.set(key, value);
  }
  return arguments;
}

void require_described(const Convention& convention, const ArgumentChoices& choices, Account& account) {
  Obstacles found;
  for (const std::string& setting : stated_settings(convention)) {
    const auto clash = clash_over(convention, setting);
    if (clash && clash->is_allowed_by(choices)) {
      account.change(setting, fmt::format("--allow-key lets the trainer take it for {}", shown_value(clash->stated)));
    } else if (clash) {
      found.add(clash->words(true), setting);
    }
  }
  if (found.causes.empty()) return;
  throw Error(fmt::format("`{}` would take this for another model", convention.name()),
              {.cause = join(found.causes, "; "),
               .works = fmt::format("another format; or {}, if your trainer computes it by other means",
                                    join(found.waivers, " "))});
}

}  // namespace shardwright
