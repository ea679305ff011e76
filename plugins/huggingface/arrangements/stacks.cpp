// Experts, one by one (`experts.3.up_proj.weight`) or stacked (`experts.gate_up_proj`). The first are the logical ones.
#include <array>
#include <optional>
#include <shardwright/text.hpp>

#include "regrouping.hpp"

namespace shardwright::huggingface {
namespace {

constexpr std::string_view experts_word = "experts.";
/// A header could otherwise ask for billions of views.
constexpr std::int64_t most_experts = 1 << 16;

/// What ends a projection's name, and its stack's.
struct Leaf {
  std::string_view apart;
  std::string_view stacked;
  std::size_t dims;
};
constexpr std::array<Leaf, 3> leaves{{{"weight", "", 2}, {"bias", "_bias", 1}, {"weight_scale_inv", "_scale_inv", 2}}};

/// One kind of stack.
struct Stacking {
  std::string name;
  /// As they follow an expert's number.
  std::vector<std::string> projections;
  Leaf leaf;
  bool is_turned = false;
  bool is_interleaved = false;
};

/// The tensors of one mixture, by what follows `experts.`.
struct Mixture {
  std::string prefix;
  std::map<std::string, std::size_t> positions;
  bool has_numbers = false;
};

std::vector<Stacking> stackings(bool is_gated, bool is_turned, bool is_interleaved) {
  std::vector<Stacking> kinds;
  for (const Leaf& leaf : leaves) {
    const auto add = [&](const char* name, std::vector<std::string> projections) {
      for (std::string& projection : projections) (projection += '.') += leaf.apart;
      const bool has_pairs = is_interleaved && projections.size() > 1;
      kinds.push_back(
          {name + std::string(leaf.stacked), std::move(projections), leaf, is_turned && leaf.dims == 2, has_pairs});
    };
    is_gated ? add("gate_up_proj", {"gate_proj", "up_proj"}) : add("up_proj", {"up_proj"});
    add("down_proj", {"down_proj"});
  }
  return kinds;
}

std::map<std::string, Mixture> mixtures_in(const Arrangement& all) {
  std::map<std::string, Mixture> mixtures;
  for (std::size_t i = 0; i < all.size(); ++i) {
    const std::string& name = all[i].name;
    const std::size_t at = name.rfind(experts_word);
    if (at == std::string::npos || (at > 0 && name[at - 1] != '.')) continue;
    const std::string prefix = name.substr(0, at + experts_word.size());
    const std::string rest = name.substr(prefix.size());
    const bool is_numbered = is_digits(rest.substr(0, rest.find('.')));
    if (!is_numbered && rest.find("_proj") == std::string::npos) continue;
    Mixture& mixture = mixtures[prefix];
    mixture.prefix = prefix;
    mixture.positions[rest] = i;
    mixture.has_numbers |= is_numbered;
  }
  return mixtures;
}

/// `each` is the shape of one expert's projection.
Composite stack_of(const std::string& prefix, const Stacking& kind, DType dtype, std::int64_t experts,
                   const Shape& each) {
  const std::int64_t fused = std::ssize(kind.projections);
  Composite stack{prefix + kind.name, dtype, {experts, fused * each.front()}, {}};
  if (each.size() > 1) stack.shape.insert(stack.shape.begin() + (kind.is_turned ? 1 : 2), each.back());
  for (std::int64_t expert = 0; expert < experts; ++expert) {
    for (std::int64_t i = 0; i < fused; ++i) {
      const Segment rows = kind.is_interleaved ? Segment{0, i, each[0], fused} : Segment{0, i * each[0], each[0]};
      const std::string& projection = kind.projections[static_cast<std::size_t>(i)];
      stack.parts.push_back({prefix + std::to_string(expert) + '.' + projection, {expert}, {rows}, each});
      stack.parts.back().is_turned = kind.is_turned;
    }
  }
  return stack;
}

/// Gives a stack its parts. False if it has no shape for them.
bool find_parts(Composite& stack, const std::string& prefix, const Stacking& kind) {
  if (stack.shape.size() != kind.leaf.dims + 1 || count(stack.shape) == 0 || bits_of(stack.dtype) < 8) return false;
  Shape each(stack.shape.begin() + 1, stack.shape.end());
  if (kind.is_turned) std::ranges::reverse(each);
  if (each.front() % std::ssize(kind.projections) != 0 || stack.shape.front() > most_experts) return false;
  each.front() /= std::ssize(kind.projections);
  stack = stack_of(prefix, kind, stack.dtype, stack.shape.front(), each);
  return true;
}

/// Nothing unless experts 0, 1, ... all have the projections, alike.
std::optional<Composite> gathered(const Arrangement& all, const Mixture& mixture, const Stacking& kind) {
  const Composite* first = nullptr;
  for (std::int64_t expert = 0;; ++expert) {
    for (const std::string& projection : kind.projections) {
      const auto found = mixture.positions.find(std::to_string(expert) + '.' + projection);
      if (found == mixture.positions.end()) {
        if (expert == 0 || projection != kind.projections.front()) return std::nullopt;
        return stack_of(mixture.prefix, kind, first->dtype, expert, first->shape);
      }
      const Composite& tensor = all[found->second];
      if (first == nullptr) first = &tensor;
      if (tensor.dtype != first->dtype || tensor.shape != first->shape || tensor.shape.size() != kind.leaf.dims ||
          count(tensor.shape) == 0 || bits_of(tensor.dtype) < 8)
        return std::nullopt;
    }
  }
}

/// Whether the stacks are [experts, in, out], where their shapes tell.
std::optional<bool> turning_of(const Arrangement& all, const Mixture& mixture) {
  const auto up = mixture.positions.find("gate_up_proj");
  const auto down = mixture.positions.find("down_proj");
  if (up == mixture.positions.end() || down == mixture.positions.end()) return std::nullopt;
  const Shape& widening = all[up->second].shape;
  const Shape& narrowing = all[down->second].shape;
  if (widening.size() != 3 || narrowing.size() != 3) return std::nullopt;
  return widening[1] == narrowing[2];
}

/// A scale for each block of rows stays with its rows only if no block has both a gate's and an up's.
bool has_whole_blocks(const Arrangement& stacks, const Data& config) {
  const auto is_scale = [](const Composite& stack) { return stack.name.ends_with(leaves.back().stacked); };
  if (std::ranges::none_of(stacks, is_scale) || !stacks.front().name.ends_with("gate_up_proj")) return true;
  const Data& block = config["quantization_config"]["weight_block_size"];
  const View& gate = stacks.front().parts.front();
  return block.is_list() && !block.as_list().empty() && gate.rows.front().step == 1 && !gate.is_turned &&
         gate.shape.front() % block.as_list().front().as_count() == 0;
}

/// The stacks that a mixture's tensors are, or make. None unless that is all of them: packed ones are left alone.
Arrangement stacks_in(Arrangement& all, const Mixture& mixture, const std::vector<Stacking>& kinds) {
  Arrangement stacks;
  std::size_t used = 0;
  for (const Stacking& kind : kinds) {
    if (mixture.has_numbers) {
      std::optional<Composite> stack = gathered(all, mixture, kind);
      if (!stack) continue;
      used += stack->parts.size();
      stacks.push_back(std::move(*stack));
    } else if (const auto found = mixture.positions.find(kind.name);
               found != mixture.positions.end() && find_parts(all[found->second], mixture.prefix, kind)) {
      ++used;
      stacks.push_back(all[found->second]);
    }
  }
  return used == mixture.positions.size() ? stacks : Arrangement();
}

Arrangement one_by_one(const Arrangement& stacks) {
  Arrangement tensors;
  for (const Composite& stack : stacks) {
    for (const View& part : stack.parts)
      tensors.push_back({part.name, stack.dtype, part.shape, {whole_view(part.name, part.shape)}});
  }
  return tensors;
}

Arrangement restacked(Arrangement stacks, const std::string& prefix, const std::vector<Stacking>& kinds) {
  for (Composite& stack : stacks) {
    const Stacking& kind = *std::ranges::find(kinds, stack.name.substr(prefix.size()), &Stacking::name);
    stack = stack_of(prefix, kind, stack.dtype, stack.shape.front(), stack.parts.front().shape);
  }
  return stacks;
}

/// "stacked", "apart", or "" for as they are.
std::string layout_in(const Data& style, Form form) {
  if (form == Form::saved) return style.text("saved");
  return form == Form::in_memory ? "stacked" : form == Form::one_by_one ? "apart" : "";
}

}  // namespace

void regroup_experts(Arrangement& all, const Data& style, const Data& config, Form form) {
  if (!style.is_null()) style.allow_only({"saved", "gated", "transposed", "either_way", "interleaved"});
  const auto kinds = [&](bool is_turned) {
    return stackings(style.flag("gated", true), is_turned, style.flag("interleaved"));
  };
  const bool is_usually_turned = style.flag("transposed");
  const std::string layout = layout_in(style, form);
  Regrouping regrouping;
  for (const auto& [prefix, mixture] : mixtures_in(all)) {
    if (mixture.has_numbers && layout != "stacked") continue;
    const bool is_turned = turning_of(all, mixture).value_or(is_usually_turned);
    if (is_turned != is_usually_turned && !style.flag("either_way")) continue;
    Arrangement stacks = stacks_in(all, mixture, kinds(is_turned));
    if (stacks.empty() || layout.empty() || !has_whole_blocks(stacks, config)) continue;
    std::vector<std::size_t> positions;
    for (const auto& entry : mixture.positions) positions.push_back(entry.second);
    if (layout == "apart") {
      stacks = one_by_one(stacks);
    } else if (is_turned != is_usually_turned) {
      stacks = restacked(std::move(stacks), prefix, kinds(is_usually_turned));
    }
    regrouping.replace(positions, std::move(stacks));
  }
  regrouping.apply(all);
}

}  // namespace shardwright::huggingface
