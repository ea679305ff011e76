#include "job/projections.hpp"

#include <shardwright/text.hpp>
#include <shardwright/values.hpp>

#include "model/facts.hpp"
#include "model/tree.hpp"

namespace shardwright {
namespace {

std::set<std::string> described_projections(const Module& root) {
  const std::vector<std::string> dims{"out", "in"};
  std::set<std::string> names;
  const auto add_own = [&](const Module& module) {
    for (const auto& entry : module.roles) {
      if (entry.second.dims != dims) continue;
      if (const auto weight = module.find_as<Parameter>(entry.second.path)) names.insert(weight->name);
    }
  };
  for_each_block(root, [&](const Module& block) { for_each_node<Module>(block, add_own); });
  return names;
}

}  // namespace

std::vector<std::string> paths_above(const std::string& name) {
  std::vector<std::string> paths;
  for (std::size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1))
    paths.push_back(name.substr(0, dot));
  return paths;
}

std::set<std::string> projections_in(const Context& context, const Input& input, const StateDict& state) {
  const Data& conventions = conventions_in(context.registry);
  const Model model = input.decoded(state, {});
  const FamilyFacts& facts = facts_of(*model.root);
  const bool is_described = !model.family.empty();
  const std::set<std::string> described = described_projections(*model.root);
  const std::vector<std::string> weights = conventions["quantised"]["weights"].as_texts();
  std::vector<std::string> words = conventions["quantised"]["never"].as_texts();
  for (const Data& word : conventions["prediction"]["paths"].as_list()) words.push_back(word.as_text());
  for (const Data* more : {&conventions["towers"], &conventions["quantised"]["never_by_name"]}) {
    for (const Data& word : is_described ? Data::List() : more->as_list()) words.push_back(word.as_text());
  }
  const auto stays_plain = [&](const std::string& path) {
    return ends_like_any(words, path) || contains(facts.towers, path) || contains(facts.predictions, path);
  };
  std::set<std::string> names;
  for (const StateDict::Tensor& tensor : state.tensors) {
    if (tensor.shape.size() != 2 || count(tensor.shape) == 0 || !is_convertible(tensor.dtype)) continue;
    const bool is_in_block =
        is_described ? described.contains(tensor.name) : without_numbers(tensor.name) != tensor.name;
    if (is_in_block && ends_like_any(weights, tensor.name) &&
        std::ranges::none_of(paths_above(tensor.name), stays_plain))
      names.insert(tensor.name);
  }
  return names;
}

}  // namespace shardwright
