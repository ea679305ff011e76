#include "model/family_inputs.hpp"

#include <fmt/format.h>

#include <shardwright/tables.hpp>
#include <shardwright/text.hpp>

namespace shardwright {
namespace {

void read_shape(const Data& sizes, Variables& variables, InputRule& rule) {
  Shape& shape = rule.input.shape;
  shape.clear();
  for (const Data& size : sizes.as_list()) {
    if (size.is_table()) {
      size.allow_only({"any"});
      rule.free_dims.push_back(shape.size());
    }
    shape.push_back(size == Data("batch") ? ModelInput::batch
                    : size == Data("seq") ? ModelInput::sequence
                                          : variables.compute(size.is_table() ? size.at("any") : size).as_count());
  }
}

InputRule rule_from(const std::string& name, const Data& entry, Variables& variables) {
  const Data values = variables.compute(without(entry, {"grids_of", "marks"}));
  InputRule rule{.input = {.name = name, .dtype = values.flag("float") ? DType::f32 : DType::i64},
                 .is_optional = values.flag("optional"),
                 .lasts = entry.flag("lasts"),
                 .needs = entry["needs"].as_texts(),
                 .grids_of = entry.text("grids_of"),
                 .marks = entry.text("marks")};
  ModelInput& input = rule.input;
  if (entry.has("shape")) read_shape(entry["shape"], variables, rule);
  if (values.has("vocab") && input.dtype == DType::f32)
    throw Error("an input of floats has no `vocab`", {.where = entry["vocab"].origin()});
  if (values.has("vocab")) input.vocab = values["vocab"].as_count(0);
  if (values.has("max_length")) input.max_length = values["max_length"].as_int();
  if (values.has("default"))
    input.fill =
        input.dtype == DType::f32 ? values["default"].as_real() : static_cast<double>(values["default"].as_int());
  if (values.has("placeholder")) rule.placeholder = values["placeholder"].as_count(0);
  if (values.has("rows")) rule.rows = values["rows"].as_count();
  if (values.has("tokens")) rule.tokens = values["tokens"].as_count();
  for (const Data& size : entry["multiples"].as_list()) rule.multiples.push_back(variables.compute(size).as_count());
  return rule;
}

/// Whatever ties an input to others is checked here, so that reading and making up inputs can rely on it.
void require_sound(const InputRule& rule, const std::vector<InputRule>& all, const Data& entry) {
  const auto require = [&](bool holds, std::string_view otherwise) {
    if (!holds) throw Error(fmt::format("the input {} {}", rule.input.name, otherwise), {.where = entry.origin()});
  };
  const ModelInput& input = rule.input;
  const auto is_ids = [](const ModelInput& one) { return one.dtype == DType::i64 && one.shape == ModelInput().shape; };
  if (rule.placeholder) {
    require(rule.is_optional && input.dtype == DType::f32 && contains(rule.free_dims, 0U) &&
                std::ranges::min(input.shape) > 0,
            "has a `placeholder`, so it must be optional, and hold floats in any number of rows of one shape");
    require(is_ids(all.front().input), "has a `placeholder`, so the first input must be ids");
  }
  for (const std::string& other : {rule.grids_of, rule.marks}) {
    const auto is_it = [&](const InputRule& one) { return one.input.name == other && one.placeholder; };
    require(other.empty() || (rule.is_optional && std::ranges::any_of(all, is_it)),
            "must be optional, and tell of an input that has a `placeholder`");
  }
  require(rule.marks.empty() || is_ids(input), "marks tokens, so it must be ids of the shape [batch, seq]");
  require(rule.grids_of.empty() ||
              (input.dtype == DType::i64 && input.shape.size() == 2 && input.shape[1] == std::ssize(rule.multiples)),
          "holds grids, so it must be rows of integers, with one of `multiples` for each column");
}

}  // namespace

std::vector<InputRule> input_rules(const Data& entries, const std::vector<std::string>& taken, Variables& variables) {
  std::vector<std::string> names = taken;
  for (const auto& [name, entry] : entries.as_table()) {
    entry.allow_only({"shape", "float", "vocab", "max_length", "default", "optional", "lasts", "needs", "placeholder",
                      "rows", "tokens", "grids_of", "multiples", "marks"});
    if (!entry.has("optional") || !variables.holds(entry["optional"])) continue;
    if (contains(taken, name))
      throw Error(fmt::format("{} is optional, so it cannot be among the model's `inputs`", name),
                  {.where = entry["optional"].origin(), .works = fmt::format("model.{} in the steps", name)});
    names.push_back(name);
  }
  std::vector<InputRule> rules;
  rules.reserve(names.size());
  for (const std::string& name : names) rules.push_back(rule_from(name, entries[name], variables));
  for (const InputRule& rule : rules) require_sound(rule, rules, entries[rule.input.name]);
  return rules;
}

std::vector<AssumedInput> assumed_inputs(const Data& entries, Variables& variables) {
  std::vector<AssumedInput> all;
  for (const auto& [name, entry] : entries.as_table()) {
    entry.allow_only({"of", "first", "step", "padding", "unless_given", "when"});
    if (entry.has("when") && !variables.holds(entry["when"])) continue;
    const Data values = variables.compute(without(entry, {"of", "unless_given", "when"}));
    all.push_back({.name = name,
                   .of = entry.at("of").as_text(),
                   .first = values.integer("first", 0),
                   .step = values.integer("step", 0),
                   .padding = values.has("padding") ? std::optional(values["padding"].as_int()) : std::nullopt,
                   .unless_given = entry["unless_given"].as_texts()});
  }
  return all;
}

}  // namespace shardwright
