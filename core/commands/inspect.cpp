// inspect: what a checkpoint is.
#include <fmt/format.h>

#include <set>
#include <shardwright/checked.hpp>
#include <shardwright/config.hpp>
#include <shardwright/spec_data.hpp>
#include <shardwright/text.hpp>

#include "commands/commands.hpp"
#include "job/input.hpp"
#include "model/encoded.hpp"
#include "model/tree.hpp"
#include "plan/describe.hpp"

namespace shardwright {
namespace {

using Rows = std::vector<std::vector<std::string>>;

/// The tree's lines, as a name and a description each. Numbered neighbours that look alike are shown once.
Rows tree_rows(const std::string& path, const Branch& branch, const std::string& indent) {
  Rows rows;
  Rows previous;
  std::size_t run_row = 0;
  std::string run_start;
  for (const auto& [name, node] : branch.children()) {
    Rows own{{"", ""}};
    if (const auto* parameter = dynamic_cast<const Parameter*>(node.get())) {
      own[0][1] = fmt::format(
          "{} {}{}", lower(parameter->encoded ? parameter->encoded->scheme->method : name_of(parameter->dtype)),
          bracketed(parameter->shape()),
          parameter->name == join_path(path, name) ? "" : ", tied to " + parameter->name);
    } else if (const auto* effect = dynamic_cast<const Effect*>(node.get())) {
      own[0][1] = effect->kind;
    } else if (const auto* below = dynamic_cast<const Branch*>(node.get())) {
      if (const auto* module = dynamic_cast<const Module*>(below)) own[0][1] = module->kind;
      for (auto& row : tree_rows(join_path(path, name), *below, indent + "  ")) own.push_back(std::move(row));
    }
    if (is_digits(name) && is_digits(run_start) && own == previous) {
      rows[run_row][0] = fmt::format("{}{}-{}", indent, run_start, name);
      continue;
    }
    run_row = rows.size();
    run_start = name;
    rows.insert(rows.end(), own.begin(), own.end());
    rows[run_row][0] = indent + name;
    previous = std::move(own);
  }
  return rows;
}

bool has_packed(const Context& context, const Input& input) {
  return !packed_tensor_in(context.registry, input.state()).empty();
}

/// Packed tensors are still taken together, if they can be read. `told` is a problem that the user has heard of.
Model without_family(const Context& context, const Input& input, const std::string& told = {}) {
  if (!has_packed(context, input)) return input.model({}, {});
  try {
    // With no other key in the config, no family takes the model.
    StateDict state = input.state();
    const std::string key = config_key(context.registry, "quantisation");
    state.config = {{key, language_config(context.registry, input.config())[key]}};
    return input.decoded(state, {});
  } catch (const Error& problem) {
    if (problem.what() != told) context.work.note(problem.what());
    return input.model({}, {});
  }
}

/// A checkpoint that does not fit its family can still be looked at, and that is when people most want to.
Model best_description(const Context& context, const Input& input) {
  try {
    const std::string family = input.family();
    return family.empty() ? without_family(context, input) : input.model(family, {});
  } catch (const Error& problem) {
    if (input.checkpoint().tensors.empty() || context.settings.has("family")) throw;
    context.work.note(problem.what());
    return without_family(context, input, problem.what());
  }
}

/// For a model whose packed tensors cannot be read. Nothing if no family builds it.
std::optional<std::int64_t> parameters_by_config(const Context& context, const Input& input) {
  try {
    const std::string family = input.likely_family(input.config());
    if (family.empty()) return std::nullopt;
    Data config = language_config(context.registry, input.config());
    config.set(config_key(context.registry, "quantisation"), {});
    const Model model = describe(context.registry, {}, config, family, {});
    std::set<const Parameter*> seen;
    std::int64_t total = 0;
    for_each_node<Parameter>(*model.root, [&](const Parameter& parameter) {
      if (seen.insert(&parameter).second) total = checked_add(total, count(parameter.shape()));
    });
    return total;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

Result inspect_command(const Context& context) {
  const Input input(context, "model");
  const Model model = best_description(context, input);
  input.note_unknown_type();
  if (const std::string missing = input.absence(); !missing.empty()) context.work.note(missing);

  std::int64_t parameters = 0;
  std::int64_t others = 0;
  std::int64_t bytes = 0;
  std::set<const Parameter*> seen;
  Data::List tensors;
  Data::List modules;
  walk("", *model.root, [&](const std::string& path, const NodePtr& node) {
    if (const auto* module = dynamic_cast<const Module*>(node.get()); module != nullptr && !module->kind.empty())
      modules.push_back({{"path", path}, {"kind", module->kind}});
    const auto* parameter = dynamic_cast<const Parameter*>(node.get());
    if (parameter == nullptr || !seen.insert(parameter).second) return true;
    std::int64_t& total = model.family.empty() || !model.undescribed.contains(parameter->name) ? parameters : others;
    if (!parameter->encoded || !parameter->encoded->is_for_activations)
      total = checked_add(total, count(parameter->shape()));
    const auto list = [&](const Parameter& stored) {
      bytes = checked_add(bytes, bytes_of(stored.dtype, count(stored.shape())));
      tensors.push_back({{"name", stored.name}, {"dtype", name_of(stored.dtype)}, {"shape", stored.shape()}});
    };
    if (!parameter->encoded) list(*parameter);
    for (std::size_t t = 0; parameter->encoded && t < parameter->encoded->tensors.size(); ++t)
      list(*parameter->encoded->tensors[t]);
    return true;
  });

  std::string remark =
      others == 0 ? "" : fmt::format(", and {} elements in tensors that the family does not know", with_commas(others));
  if (std::ranges::none_of(seen, [](const Parameter* one) { return one->encoded != nullptr; }) &&
      model.family.empty() && has_packed(context, input)) {
    const auto stated = parameters_by_config(context, input);
    parameters = stated.value_or(parameters);
    remark = stated ? ", by its config" : " elements as stored, which may be packed words and scales";
  }

  const Checkpoint& checkpoint = input.checkpoint();
  const Mesh mesh =
      checkpoint.plan ? checkpoint.plan->mesh : checkpoint.provenance.value_or(Provenance{}).unplaced.value_or(Mesh());
  const bool has_pieces =
      std::ranges::any_of(checkpoint.tensors, [](const StoredTensor& tensor) { return tensor.pieces.size() > 1; });
  const Rows facts{{"model", input.path().string()},
                   {"format", checkpoint.tensors.empty() ? "a config, with no weights"
                                                         : fmt::format("{}, {}", input.format(),
                                                                       plural(std::ssize(checkpoint.files), "file"))},
                   {"family", model.family.empty() ? "none" : model.family},
                   {"layout", mesh.ranks() > 1 ? to_string(mesh)
                              : has_pieces     ? "in pieces"
                                               : "whole"},
                   {"parameters", with_commas(parameters) + remark},
                   {"size", fmt::format("{} in {}", human_bytes(bytes), plural(std::ssize(tensors), "tensor"))}};
  return {.data = {{"path", input.path().string()},
                   {"format", input.format()},
                   {"family", model.family.empty() ? Data() : Data(model.family)},
                   {"mesh", to_data(mesh)},
                   {"ranks", mesh.ranks()},
                   {"parameters", parameters},
                   {"other_elements", others},
                   {"bytes", bytes},
                   {"modules", std::move(modules)},
                   {"tensors", std::move(tensors)}},
          .text = aligned(facts) + "\n" + aligned(tree_rows("", *model.root, ""))};
}

}  // namespace shardwright
