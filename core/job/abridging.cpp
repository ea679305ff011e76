#include "job/abridging.hpp"

#include <shardwright/strategy.hpp>
#include <shardwright/text.hpp>
#include <unordered_map>

#include "checkpoint/tensors.hpp"
#include "model/encoder.hpp"
#include "model/reading.hpp"
#include "model/tree.hpp"

namespace shardwright {
namespace {

std::string member_path(const AlikeStack& stack, std::size_t number) {
  return join_path(stack.path, std::to_string(number));
}

/// Whether a layer declared them as one stack, which its patterns deal out.
bool is_layers_stack(const Registry& registry, const Branch& branch, const AlikeStack& stack) {
  const auto* layer = dynamic_cast<const Module*>(&branch);
  return layer != nullptr && std::ranges::any_of(layer->roles, [&](const auto& role) {
           return role.second.copies == static_cast<std::int64_t>(stack.members) &&
                  contains(registry.patterns(layer->kind).parameters(), role.first);
         });
}

/// Whether the rule matches some members' modules or tensors, and not the same ones of others.
bool singles_out(const Rule& rule, const AlikeStack& stack, const Branch& first) {
  if (rule.match.find_first_of("0123456789") == std::string::npos) return false;
  std::vector<std::string> endings{""};
  walk("", first, [&](const std::string& path, const NodePtr& /*node*/) {
    endings.push_back("." + path);
    return true;
  });
  return std::ranges::any_of(endings, [&](const std::string& ending) {
    const bool matches_first = path_matches(rule.match, member_path(stack, 0) + ending);
    for (std::size_t number = 1; number < stack.members; ++number) {
      if (path_matches(rule.match, member_path(stack, number) + ending) != matches_first) return true;
    }
    return false;
  });
}

/// Finds each stack's first member in a model that was built without the others.
class MemberFinder {
 public:
  MemberFinder(const Registry& registry, const Model& model, const std::vector<Rule>& rules)
      : registry_(registry), model_(model), rules_(rules), tensors_(tensors_of(model)) {
    for (std::size_t t = 0; t < tensors_.size(); ++t) places_[tensors_[t]->name] = t;
    walk("", *model.root, [&](const std::string& path, const NodePtr& node) {
      if (const auto* parameter = node_as<Parameter>(*node); parameter != nullptr && parameter->name != path)
        tied_.insert({path, parameter->name});
      return true;
    });
  }

  /// Nothing unless the whole model would have had each other member right after it, and just like it.
  std::optional<FirstMember> find(const AlikeStack& stack) const {
    const auto branch = model_.root->find_as<Branch>(stack.path);
    const auto first = branch && branch->children().size() == 1 ? branch->find_as<Module>("0") : nullptr;
    if (!first || first->is_block || (!model_.family.empty() && !is_layers_stack(registry_, *branch, stack))) return {};
    const std::string start = stack.path + ".";
    if (const auto tie = tied_.lower_bound(start); tie != tied_.end() && tie->starts_with(start)) return {};
    if (std::ranges::any_of(rules_, [&](const Rule& rule) { return singles_out(rule, stack, *first); })) return {};

    const std::size_t each = stack.member(0).size();
    std::set<std::size_t> places;
    for (const StateDict::Tensor* tensor : stack.member(0)) {
      if (!places_.contains(tensor->name) || (!model_.family.empty() && model_.undescribed.contains(tensor->name)))
        return {};
      places.insert(places_.at(tensor->name));
    }
    if (tensors_of(Model{first}).size() != each || *places.rbegin() - *places.begin() + 1 != each) return {};
    return FirstMember{*places.begin(), each, static_cast<std::int64_t>(stack.members), start.size()};
  }

 private:
  const Registry& registry_;
  const Model& model_;
  const std::vector<Rule>& rules_;
  std::vector<std::shared_ptr<const Parameter>> tensors_;
  std::unordered_map<std::string_view, std::size_t> places_;
  /// Both paths of each tie.
  std::set<std::string> tied_;
};

std::optional<Abridged> abridge_what_fits(const Input& input, const std::string& family,
                                          const std::vector<Rule>& rules) {
  for (std::vector<AlikeStack> stacks = alike_stacks(input.state()); !stacks.empty();) {
    Abridged result{input.model(family, rules, stacks)};
    const MemberFinder finder(input.registry(), result.model, rules);
    std::map<FirstMember, AlikeStack> found;
    for (AlikeStack& stack : stacks) {
      if (const auto first = finder.find(stack)) found.emplace(*first, std::move(stack));
    }
    for (auto& [first, stack] : found) {
      result.firsts.push_back(first);
      result.stacks.push_back(std::move(stack));
    }
    if (found.size() == stacks.size()) return result;
    stacks = std::move(result.stacks);
  }
  return {};
}

/// An error about an abridged model would name too few tensors.
template <class Attempt>
std::optional<Abridged> unless_at_fault(const Attempt& attempt) {
  try {
    return attempt();
  } catch (const Cancelled&) {
    throw;
  } catch (const Error&) {
    return {};
  }
}

StoredParameters gathered_member(Encoder& encoder, const AlikeStack& stack, std::size_t number) {
  StoredParameters stored;
  for (const StateDict::Tensor* tensor : stack.member(number)) stored[tensor->name] = parameter_of(*tensor);
  encoder.gather(stored);
  return stored;
}

/// The names are compared after their first `a_skips` and `b_skips` characters.
bool are_packed_alike(const Parameter& a, std::size_t a_skips, const Parameter& b, std::size_t b_skips) {
  const auto end_alike = [&](const std::string& x, const std::string& y) {
    return x.size() >= a_skips && y.size() >= b_skips && x.compare(a_skips, x.size(), y, b_skips) == 0;
  };
  if (!end_alike(a.name, b.name) || !a.encoded != !b.encoded) return false;
  const auto name = [](const auto& packed) -> const std::string& { return packed->name; };
  return !a.encoded || (a.encoded->shape == b.encoded->shape && *a.encoded->packing == *b.encoded->packing &&
                        std::ranges::equal(a.encoded->tensors, b.encoded->tensors, end_alike, name, name));
}

}  // namespace

std::vector<StateDict::Tensor> Abridged::tensors() const {
  const auto built = tensors_of(model);
  std::vector<StateDict::Tensor> all;
  all.reserve(count_with_later_members(built.size(), firsts));
  std::size_t next = 0;
  const auto add_built_until = [&](std::size_t end) {
    for (; next < end; ++next)
      all.push_back({built[next]->name, built[next]->dtype, built[next]->shape(), built[next]->source});
  };
  for (std::size_t s = 0; s < stacks.size(); ++s) {
    add_built_until(firsts[s].start + firsts[s].size);
    const auto by_name = stacks[s].member(0);
    const auto name = [](const StateDict::Tensor* tensor) -> const std::string& { return tensor->name; };
    std::vector<std::size_t> order;
    for (std::size_t t = firsts[s].start; t < next; ++t)
      order.push_back(std::ranges::lower_bound(by_name, built[t]->name, {}, name) - by_name.begin());
    for (std::size_t number = 1; number < stacks[s].members; ++number) {
      for (const std::size_t place : order) {
        const StateDict::Tensor& tensor = *stacks[s].member(number)[place];
        all.push_back({tensor.name, tensor.dtype, tensor.shape, tensor.source});
      }
    }
  }
  add_built_until(built.size());
  return all;
}

std::optional<Abridged> abridged_model(const Input& input, const std::string& family, const std::vector<Rule>& rules) {
  return unless_at_fault([&] { return abridge_what_fits(input, family, rules); });
}

std::optional<Abridged> abridged_for_writing(const Input& input, bool is_whole) {
  const Data& settings = input.settings();
  if (input.is_adapter() || input.is_live() || input.adapter() != nullptr || settings.has("mutator") ||
      settings["output"].has("dtype") || settings["output"].flag("dequantise"))
    return {};
  return unless_at_fault([&]() -> std::optional<Abridged> {
    if (is_whole) return abridge_what_fits(input, {}, {});
    const Choices choices = read_choices(input.registry(), settings);
    if (choices.strategy != Choices().strategy || !input.registry().is_shipped<Strategy>(choices.strategy)) return {};
    const std::string family = input.likely_family(input.state().config);
    auto result = family.empty() ? std::nullopt : abridge_what_fits(input, family, choices.rules);
    if (!result) return {};
    input.plan(result->model);  // For its errors.
    input.family();             // For its note.
    return result;
  });
}

void require_packed_alike(const Registry& registry, const Data& config, const std::vector<AlikeStack>& stacks,
                          Work& work) {
  const Data& scheme = config[config_key(registry, "quantisation")];
  if (scheme.is_null()) return;
  parallel_for(stacks.size(), work.threads(), [&](std::size_t s, std::size_t /*thread*/) {
    const AlikeStack& stack = stacks[s];
    Encoder encoder(registry, scheme);
    const StoredParameters first = gathered_member(encoder, stack, 0);
    const std::size_t first_skips = member_path(stack, 0).size();
    for (std::size_t number = 1; number < stack.members; ++number) {
      const auto is_alike = [&, skips = member_path(stack, number).size()](const auto& a, const auto& b) {
        return are_packed_alike(*a.second, first_skips, *b.second, skips);
      };
      if (!std::ranges::equal(first, gathered_member(encoder, stack, number), is_alike))
        throw Error(member_path(stack, number) + " is not packed as the first of its stack is");
    }
  });
}

}  // namespace shardwright
