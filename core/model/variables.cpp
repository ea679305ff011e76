#include "model/variables.hpp"

#include <fmt/format.h>

#include <shardwright/error.hpp>
#include <shardwright/limits.hpp>
#include <shardwright/text.hpp>

namespace shardwright {

MissingKey::MissingKey(std::string name, const Data& config, const Data& asked_by)
    : Error(fmt::format("{} has no `{}`", config.origin().empty() ? "config.json" : config.origin(), name),
            {.where = asked_by.origin(), .cause = "the family needs that key"}),
      key(std::move(name)) {}

Variables::Variables(const Data& family, const Data& config, std::int64_t index, IsStored is_stored, ShapeOf shape_of)
    : family_(family),
      definitions_(family["config"]),
      config_(config),
      index_(index),
      is_stored_(std::move(is_stored)),
      shape_of_(std::move(shape_of)) {}

Variables Variables::within(Data self) const {
  Variables inner(family_, config_, index_, is_stored_, shape_of_);
  inner.self_ = std::move(self);
  return inner;
}

Data Variables::compute(const Data& source) {
  if (source.is_table()) {
    Data table = Data::Table{};
    for (const auto& [key, value] : source.as_table()) table.set(key, compute(value));
    return table;
  }
  return source.is_text() ? compute(parse_expression(source), source) : source;
}

Data Variables::compute(const Expression& expression, const Data& source) {
  Data value = evaluate(
      expression, [&](const std::string& name, bool optional) { return lookup(name, optional, source); },
      [&](const std::string& question, const std::string& name) -> Data {
        if (question == "stored") return is_stored_ && is_stored_(name);
        if (question == "shape") return shape_of_ ? shape_of_(name).as_list() : Data::List{};
        if (question == "has") return is_written(name);
        return {};
      });
  if (value.origin().empty()) value.set_origin(source.origin());
  return value;
}

Data Variables::lookup(const std::string& name, bool optional, const Data& asked_by) {
  if (name == "index") return index_;
  const std::vector<std::string> keys = split(name, '.');
  if (keys.front() == "self" && !self_.is_null()) {
    const Data* value = &self_;
    for (std::size_t i = 1; i < keys.size(); ++i) value = &(*value)[keys[i]];
    return *value;
  }
  // Within its own definition, a name means the config's key.
  const bool is_defined = definitions_.has(keys.front()) && !computing_.contains(keys.front());
  const Data written = is_defined ? Data() : setting(keys.front());
  const Data* value = is_defined ? &defined(keys.front()) : &written;
  for (std::size_t i = 1; i < keys.size(); ++i) value = &(*value)[keys[i]];
  if (!value->is_null() || optional || is_defined) return *value;
  throw MissingKey(name, config_, asked_by);
}

bool Variables::holds(const Data& condition) {
  if (!condition.is_text()) return condition.as_bool();
  const Expression choice{.kind = Expression::Kind::operation,
                          .text = "?:",
                          .operands = {parse_expression(condition), {.value = true}, {.value = false}}};
  return compute(choice, condition).as_bool();
}

std::vector<std::string> Variables::holding(const Data& conditions) {
  std::vector<std::string> keys;
  for (const auto& [key, condition] : conditions.as_table()) {
    if (holds(condition)) keys.push_back(key);
  }
  return keys;
}

bool Variables::is_written(const std::string& key) const {
  return std::ranges::count(config_.as_table(), key, &Data::Entry::first) > 0;
}

Data Variables::setting(const std::string& key) {
  if (key == "outer" && config_.has(nested_key)) return config_[nested_key];
  if (is_written(key)) return config_[key];
  if (config_.has(nested_key) && family_["nested_defaults"].has(key)) return family_["nested_defaults"][key];
  // TOML has no null, and a family may need to take back a default of the one that it extends.
  const Data& usual = family_["defaults"][key];
  return usual == Data("null") ? Data() : usual;
}

const Data& Variables::defined(const std::string& name) {
  if (!values_.contains(name)) {
    if (std::ssize(computing_) == max_nesting)
      throw Error(fmt::format("names are defined by others more than {} levels deep", max_nesting),
                  {.where = definitions_[name].origin()});
    computing_.insert(name);
    Data value = compute(definitions_[name]);
    computing_.erase(name);
    require_modest(value);
    values_[name] = std::move(value);
  }
  return values_.at(name);
}

}  // namespace shardwright
