#include "model/reading.hpp"

#include <cmath>
#include <shardwright/limits.hpp>
#include <shardwright/tables.hpp>

#include "model/conventions.hpp"
#include "model/family.hpp"
#include "model/unread_keys.hpp"

namespace shardwright {
namespace {

/// Empty if none does.
std::string claimant_of(const Registry& registry, const Data& config) {
  const Data type = model_type_of(registry, config);
  const auto names = type.is_text() ? families_for(registry, type.as_text()) : std::vector<std::string>{};
  return names.empty() ? "" : names.front();
}

Data description_for(const Registry& registry, const std::string& family, const Data& config) {
  const std::string name = family.empty() ? claimant_of(registry, config) : family;
  return name.empty() ? conventions_in(registry) : registry.get<Family>(name).resolved(registry);
}

Data with_whole_counts(const Data& config, const std::vector<std::string>& counts) {
  constexpr double largest_exact = 0x1p53;
  Data result = config;
  for (const auto& [key, value] : config.as_table()) {
    if (value.is_table()) result.set(key, with_whole_counts(value, counts));
    if (!value.is_number() || value.is_int() || !ends_like_any(counts, key)) continue;
    if (const double number = value.as_real(); number == std::floor(number) && std::abs(number) < largest_exact)
      result.set(key, std::llround(number)).set_origin(value.origin());
  }
  return result;
}

void set_values(Data& table, const Data& values) {
  for (const auto& [key, value] : values.as_table()) {
    if (!value.is_null()) table.set(key, value);
  }
}

/// Where a config and the one inside it have the same type, a family that does not look inside describes the inner one.
bool means_inner(const Registry& registry, const std::string& family, const Data& config, const std::string& key) {
  const Data type = model_type_of(registry, config[key]);
  return (type.is_null() || type == model_type_of(registry, config)) &&
         !unread_keys(registry.get<Family>(family).resolved(registry), Data{{key, config[key]}}).empty();
}

/// The key under which a config holds its language model's, and that config. The key is empty if the language model's
/// keys lie among the others, and the config is null if there is no model inside another.
std::pair<std::string, Data> nested_config(const Registry& registry, const Data& conventions, const Data& config) {
  const std::string claimant = claimant_of(registry, config);
  const Data& nested = conventions["nested"];
  std::vector<std::string> keys = nested["keys"].as_texts();
  std::erase_if(keys, [&](const std::string& key) {
    return !config[key].is_table() || (!claimant.empty() && !means_inner(registry, claimant, config, key));
  });
  if (keys.empty() && !claimant.empty()) return {};
  const Data description{{"config", overlaid(conventions["config"], nested["config"].as_table())}};
  if (keys.empty() && Variables(description, config).compute(nested["flat"]) == Data(true)) keys.emplace_back();
  for (const std::string& key : keys) {
    Data inner = key.empty() ? config : config[key];
    Data outer = config;
    outer.set("inner", inner);
    Variables variables(description, outer);
    set_values(inner, variables.compute(nested["values"]));
    const bool is_sure = claimant.empty() && !claimant_of(registry, inner).empty();
    if (!is_sure && variables.compute(nested["unless"]) == Data(true)) continue;
    inner.set(nested_key, config);
    return {key, inner};
  }
  return {};
}

}  // namespace

Reading::Reading(const Registry& registry, const std::string& family, const Data& config)
    : whole_(with_whole_counts(config, conventions_in(registry)["counts"].as_texts())),
      config_(language_config(registry, whole_)),
      description_(description_for(registry, family, config_)),
      variables_(description_, config_) {}

Data Reading::value(const std::string& name, bool optional) {
  constexpr std::string_view each = "each.";
  if (!name.starts_with(each)) return variables_.lookup(name, optional, {});
  Data blocks = variables_.lookup("block_count", optional, {});
  if (blocks.is_null()) return blocks;
  Data::List values;
  for (std::int64_t index = 0; index < std::min<std::int64_t>(blocks.as_count(0), max_blocks); ++index)
    values.push_back(Variables(description_, config_, index).lookup(name.substr(each.size()), true, {}));
  return values;
}

std::string config_key(const Registry& registry, std::string_view thing) {
  const Data& key = Conventions::key(registry, thing);
  return key.is_null() ? "" : key.as_text();
}

Data model_type_of(const Registry& registry, const Data& config) { return config[config_key(registry, "type")]; }

DType config_dtype(const Registry& registry, const Data& config) {
  for (const std::string& key : Conventions::key(registry, "dtypes").as_texts()) {
    if (config.has(key)) return parse_dtype(config.text(key)).value_or(DType::f32);
  }
  return DType::f32;
}

Data language_config(const Registry& registry, const Data& config) {
  if (config.is_null() || config.has(nested_key)) return config;
  const Data& conventions = conventions_in(registry);
  const Data whole = with_whole_counts(config, conventions["counts"].as_texts());
  const auto [key, inner] = nested_config(registry, conventions, whole);
  return inner.is_null() ? whole : inner;
}

bool is_tied(const Registry& registry, const Data& config) {
  return Reading(registry, {}, config).value("tied", true) == Data(true);
}

Data untied(const Registry& registry, const Data& config) {
  const Data& conventions = conventions_in(registry);
  const auto untie = [&](const Data& table) {
    Data result = table;
    set_values(result, Variables(conventions, table).compute(conventions["untied"]));
    return result;
  };
  Data result = untie(config);
  if (const std::string key = nested_config(registry, conventions, config).first; !key.empty())
    result.set(key, untie(config[key]));
  return result;
}

}  // namespace shardwright
