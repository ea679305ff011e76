#include "checkpoint/alike_stacks.hpp"

#include <charconv>
#include <optional>
#include <tuple>
#include <unordered_map>

namespace shardwright {
namespace {

/// Shorter lists save nothing, and are seldom stacks.
constexpr std::size_t least_alike_members = 4;

/// "layers.1.experts.7.up.weight" is "up.weight" of member 7 of "layers.1.experts".
struct MemberName {
  std::string_view stack;
  std::size_t number = 0;
  std::string_view ending;
  const StateDict::Tensor* tensor = nullptr;
};

/// Only as std::to_string spells it.
std::optional<std::size_t> member_number(std::string_view word) {
  std::size_t number = 0;
  const auto [end, problem] = std::from_chars(word.data(), word.data() + word.size(), number);
  if (problem != std::errc() || end != word.data() + word.size() || (word.size() > 1 && word.front() == '0')) return {};
  return number;
}

/// By the last of two or more numbers.
std::optional<MemberName> member_name(const StateDict::Tensor& tensor) {
  const std::string_view name = tensor.name;
  std::optional<MemberName> found;
  bool is_in_block = false;
  for (std::size_t at = 0, dot = 0; (dot = name.find('.', at)) != std::string_view::npos; at = dot + 1) {
    const auto number = member_number(name.substr(at, dot - at));
    if (number && std::exchange(is_in_block, true))
      found = {name.substr(0, at - 1), *number, name.substr(dot + 1), &tensor};
  }
  return found;
}

std::optional<AlikeStack> stack_if_alike(std::vector<MemberName>& names) {
  std::ranges::sort(names, {}, [](const MemberName& name) { return std::tie(name.number, name.ending); });
  const auto each = static_cast<std::size_t>(std::ranges::count(names, 0U, &MemberName::number));
  if (each == 0 || names.size() % each != 0 || names.size() / each < least_alike_members) return {};
  AlikeStack stack{std::string(names.front().stack), names.size() / each};
  stack.tensors.reserve(names.size());
  for (std::size_t t = 0; t < names.size(); ++t) {
    const MemberName& own = names[t];
    const MemberName& first = names[t % each];
    if (own.number != t / each || own.ending != first.ending || own.tensor->dtype != first.tensor->dtype ||
        own.tensor->shape != first.tensor->shape)
      return {};
    stack.tensors.push_back(own.tensor);
  }
  return stack;
}

}  // namespace

std::vector<AlikeStack> alike_stacks(const StateDict& state) {
  std::vector<std::vector<MemberName>> lists;
  std::unordered_map<std::string_view, std::size_t> numbers;
  for (const StateDict::Tensor& tensor : state.tensors) {
    const auto name = tensor.is_training_state ? std::nullopt : member_name(tensor);
    if (!name) continue;
    const auto [number, is_new] = numbers.try_emplace(name->stack, lists.size());
    (is_new ? lists.emplace_back() : lists[number->second]).push_back(*name);
  }
  std::vector<AlikeStack> stacks;
  for (std::vector<MemberName>& names : lists) {
    if (auto stack = stack_if_alike(names)) stacks.push_back(std::move(*stack));
  }
  return stacks;
}

StackSizes sizes_of(const std::vector<AlikeStack>& stacks) {
  StackSizes sizes;
  for (const AlikeStack& stack : stacks) sizes[stack.path] = static_cast<std::int64_t>(stack.members);
  return sizes;
}

StateDict abridged(const StateDict& state, const std::vector<AlikeStack>& stacks) {
  std::vector<bool> is_later(state.tensors.size());
  for (const AlikeStack& stack : stacks) {
    for (const StateDict::Tensor* tensor : std::span(stack.tensors).subspan(stack.member(0).size()))
      is_later[static_cast<std::size_t>(tensor - state.tensors.data())] = true;
  }
  StateDict firsts;
  firsts.config = state.config;
  for (std::size_t t = 0; t < state.tensors.size(); ++t) {
    if (!is_later[t] && !state.tensors[t].is_training_state) firsts.tensors.push_back(state.tensors[t]);
  }
  return firsts;
}

}  // namespace shardwright
