#include "job/runnable.hpp"

#include <fmt/format.h>

#include <set>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "model/encoded.hpp"
#include "model/tree.hpp"

namespace shardwright {
namespace {

constexpr std::size_t most_named = 8;

bool is_all_zero(const Parameter& parameter) {
  if (!parameter.source || parameter.dims.size() != 1) return false;
  std::vector<std::byte> bytes(static_cast<std::size_t>(bytes_of(parameter.dtype, count(parameter.shape()))));
  parameter.source->read(whole(parameter.shape()), bytes);
  return std::ranges::all_of(bytes, [](std::byte byte) { return byte == std::byte{}; });
}

class UnreadTensors {
 public:
  UnreadTensors(const Model& model, const Program& program, std::vector<std::string> allowed)
      : model_(model), allowed_(std::move(allowed)) {
    for (const auto& [name, weight] : program.weights) {
      read_.insert(name);
      read_.insert(weight.members.begin(), weight.members.end());
    }
  }

  /// `must_run` says that `branch` lies in a block, or in a layer that runs.
  void collect(const std::string& path, const Branch& branch, bool must_run, std::vector<std::string>& names) const {
    for (const auto& [name, node] : branch.children()) {
      const auto* parameter = node_as<Parameter>(*node);
      if (parameter != nullptr && must_run && !is_settled(*parameter)) names.push_back(parameter->name);
      const auto* below = node_as<Branch>(*node);
      if (below == nullptr || (contains(model_.spare_lists, path) && !is_block(*node))) continue;
      collect(join_path(path, name), *below, must_run || runs_whole(*below), names);
    }
  }

 private:
  static bool is_block(Node& node) {
    const auto* module = node_as<Module>(node);
    return module != nullptr && module->is_block;
  }

  /// A list of blocks, or a layer that runs. Beside those, a model of the family's own type may have parts that the
  /// family knows it can leave, such as a vision tower. Of another type it knows nothing.
  bool runs_whole(const Branch& branch) const {
    const auto* module = dynamic_cast<const Module*>(&branch);
    if (module == nullptr)
      return std::ranges::any_of(branch.children(), [](const Branch::Child& child) { return is_block(*child.node); });
    const bool is_described = !module->kind.empty() || module->steps;
    return std::ranges::any_of(branch.children(), [&](const Branch::Child& child) {
      const auto* layer = node_as<Module>(*child.node);
      return (is_described || (model_.foreign_type && layer != nullptr && !layer->kind.empty())) &&
             reads_any(*child.node);
    });
  }

  bool reads_any(Node& node) const {
    if (const auto* parameter = node_as<Parameter>(node)) return read_.contains(parameter->name);
    const auto* branch = node_as<Branch>(node);
    return branch != nullptr &&
           std::ranges::any_of(branch->children(), [&](const Branch::Child& child) { return reads_any(*child.node); });
  }

  bool is_settled(const Parameter& parameter) const {
    return read_.contains(parameter.name) || count(parameter.shape()) == 0 ||
           (parameter.encoded && parameter.encoded->is_for_activations) || ends_like_any(allowed_, parameter.name) ||
           ends_like_any(model_.leftovers, parameter.name) ||
           (ends_like_any(model_.leftovers_if_zero, parameter.name) && is_all_zero(parameter));
  }

  const Model& model_;
  std::vector<std::string> allowed_;
  std::set<std::string> read_;
};

std::string allowing(const std::set<std::string>& patterns) {
  std::vector<std::string> flags;
  flags.reserve(patterns.size());
  for (const std::string& pattern : patterns)
    flags.push_back(pattern.find('*') == std::string::npos ? "--allow-key " + pattern
                                                           : fmt::format("--allow-key '{}'", pattern));
  return join(flags, " ");
}

void require_read_tensors(const Context& context, const Model& model, const Program& program) {
  const std::string path = context.settings.text("module");
  const auto start = path.empty() ? model.root : model.root->find_as<Module>(path);
  if (!start) return;
  std::vector<std::string> names;
  UnreadTensors(model, program, context.settings["allow_key"].as_texts()).collect(path, *start, !path.empty(), names);
  if (names.empty()) return;
  std::set<std::string> forms;
  for (const std::string& name : names) forms.insert(without_numbers(name));
  throw Error(fmt::format("the model cannot be run: no step of the family `{}` reads {}", model.family,
                          some_of(fold_numbered(names), most_named)),
              {.cause = "a result that leaves out part of a block or a layer is not this model's",
               .works = fmt::format("the config.json that belongs to these weights; a family that reads them, with "
                                    "--plugin FILE.toml; or, if they change nothing, {}",
                                    allowing(forms))});
}

void require_read_keys(const Context& context, const Model& model) {
  const std::vector<std::string> allowed = context.settings["allow_key"].as_texts();
  std::vector<std::string> keys = model.unread_keys;
  std::erase_if(keys, [&](const std::string& key) { return ends_like_any(allowed, key); });
  if (keys.empty()) return;
  throw Error(
      fmt::format("the model cannot be run: the family `{}` does not read the config's {}", model.family, join(keys)),
      {.cause = fmt::format("it was not written for the model type {}, so these may change what is computed",
                            model.foreign_type.value_or("")),
       .works = fmt::format("a family that reads them, with --plugin FILE.toml; `verify --expect FILE`, with "
                            "the real model's outputs; or, if they change nothing, {}",
                            allowing({keys.begin(), keys.end()}))});
}

}  // namespace

void require_runnable(const Context& context, const Model& model, const Program& program, bool is_judged) {
  require_read_tensors(context, model, program);
  if (!is_judged) require_read_keys(context, model);
}

}  // namespace shardwright
