#include "lora_changes.hpp"

#include <array>
#include <numeric>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <utility>

namespace shardwright::lora {
namespace {

constexpr const char* by_peft = "the model that PEFT's merge_and_unload() gives";

void require_shape(const Parameter& tensor, const Shape& shape, const std::string& path) {
  if (tensor.shape() != shape) refuse_shape(tensor, path, "it would have to be " + Data(shape).json());
}

const Target& target_in(const Targets::Held& held, const std::string& part, const Parameter& tensor,
                        const std::string& module) {
  const auto found = held.find(part);
  if (found == held.end()) refuse_shape(tensor, join_path(module, part), "the model has no such tensor there");
  return found->second;
}

[[noreturn]] void refuse_layout(const Parameter& tensor, const Target& target) {
  throw Error("cannot apply the adapter's " + tensor.name,
              {.cause = "the model's files divide " + target.path + " otherwise than its library does, as " +
                        target.place().path() + " shows",
               .works = by_peft});
}

/// The shapes of A and B for a matrix, a kernel or a stack of matrices.
std::pair<Shape, Shape> factor_shapes(const Shape& weight, const Update& update) {
  const std::int64_t inner = update.a->dims[0].size;
  if (update.a->dims.size() > 2) {
    Shape a = weight;
    Shape b(weight.size(), 1);
    b[0] = std::exchange(a[0], inner);
    b[1] = inner;
    return {a, b};
  }
  const std::size_t lead = weight.size() - 2;
  return {{inner, weight[lead + 1 - update.out_dim]}, {weight[lead + update.out_dim], inner}};
}

bool fits(const Shape& weight, const Update& update) {
  return update.a->dims[0].size % update.members == 0 &&
         factor_shapes(weight, update) == std::pair(update.a->shape(), update.b->shape());
}

/// The order in which transformers' modules of experts make their parameters. Unknown names come last.
std::ptrdiff_t order_of(const Target* target) {
  constexpr std::array<std::string_view, 13> names{
      "gate_up_proj", "gate_up_proj_bias", "gate_proj", "gate_proj_bias", "up_proj", "up_proj_bias", "w1", "v1",
      "down_proj",    "down_proj_bias",    "w2",        "weight",         "bias"};
  const auto found = std::ranges::find_if(names, [&](std::string_view name) { return ends_in(target->path, name); });
  return found == names.end() ? std::numeric_limits<std::ptrdiff_t>::max() : found - names.begin();
}

/// Gives each wrapper of a module the parameter that it is for.
class Wrappers {
 public:
  Wrappers(const std::vector<Factors>& wrappers, std::vector<const Target*> targets)
      : wrappers_(wrappers), targets_(std::move(targets)) {
    std::ranges::stable_sort(targets_, {}, order_of);
  }

  /// PEFT does not save the names. It wraps the module once for each parameter, in the module's own order. Where that
  /// is not known, or the shapes are against it, they must leave one choice.
  std::vector<std::vector<Addition>> readings() const {
    constexpr std::size_t most_wrappers = 6;
    if (targets_.size() != wrappers_.size() || targets_.size() > most_wrappers) return {};
    const bool knows_order = order_of(targets_.back()) != std::numeric_limits<std::ptrdiff_t>::max();
    std::vector<std::size_t> order(targets_.size());
    std::iota(order.begin(), order.end(), 0);
    std::vector<std::vector<Addition>> found;
    for (bool is_first = true; is_first || std::ranges::next_permutation(order).found; is_first = false) {
      std::vector<std::vector<Addition>> own;
      for (const std::size_t out_dim : {0, 1}) {
        if (auto one = reading(order, out_dim); !one.empty()) own.push_back(std::move(one));
      }
      if (own.empty()) continue;
      if (is_first && knows_order) return own;
      if (!found.empty()) return {};
      found = std::move(own);
    }
    return found;
  }

 private:
  /// All the stacks of a module are taken the same way round. A matrix is always [out, in].
  std::vector<Addition> reading(const std::vector<std::size_t>& order, std::size_t out_dim) const {
    std::vector<Addition> additions;
    for (std::size_t w = 0; w < wrappers_.size(); ++w) {
      const Target& target = *targets_[order[w]];
      const bool is_stack = target.shape.size() == 3;
      const Update update{wrappers_[w], 1, is_stack ? out_dim : 0, is_stack ? target.shape[0] : 1};
      if (update.a->dims.size() != 2 || count(target.shape) == 0 || !fits(target.shape, update)) return {};
      additions.push_back({&target, update, true});
    }
    return additions;
  }

  const std::vector<Factors>& wrappers_;
  std::vector<const Target*> targets_;
};

class Matching {
 public:
  Matching(const Data& config, const Data& base_config) : config_(config), base_config_(base_config), scales_(config) {}

  void add(const std::string& module, const Saved& saved, const Targets::Held& held) {
    for (const auto& [part, tensor] : saved.whole) {
      const Target& target = target_in(held, part, *tensor, module);
      require_shape(*tensor, target.shape, target.path);
      if (!target.is_whole && target.matrices().empty()) refuse_layout(*tensor, target);
      changes.replacements.push_back({&target, tensor, saved.is_copy});
    }
    for (const auto& entry : saved.spare) changes.spare.emplace_back(held.begin()->second.place(), entry.second);
    if (saved.rows) add_rows(saved, target_in(held, "weight", *saved.rows, module));
    if (saved.updates.empty()) return;
    std::vector<const Target*> named = parameters_in(module, held, false);
    if (named.size() != saved.updates.size()) named = parameters_in(module, held, true);
    if (!named.empty() || saved.updates.size() > 1) return add_to_parameters(module, saved.updates, named);
    add_to_module(module, saved.updates.front(), held);
  }

  Changes changes;

 private:
  void add_rows(const Saved& saved, const Target& table) {
    if (!table.is_whole || table.shape.size() != 2) refuse_shape(*saved.rows, table.path, "that is no table");
    const Shape& numbers = saved.row_numbers;
    if (!numbers.empty()) require_shape(*saved.rows, {std::ssize(numbers), table.shape[1]}, table.path);
    for (const std::int64_t number : numbers) {
      if (number < 0 || number >= table.shape[0])
        refuse_shape(*saved.rows, table.path, "that has no row " + std::to_string(number));
    }
    changes.rows.push_back({table.place(), saved.rows, numbers});
  }

  /// Whether `target_modules` may mean one of the modules that an expert had before transformers stacked them. PEFT
  /// then takes the stack for a target.
  bool names_former_module(const Target& stack) const {
    const Data& modules = config_["target_modules"];
    if (stack.shape.size() != 3 || !modules.is_list()) return stack.shape.size() == 3 && modules.is_text();
    return std::ranges::any_of(modules.as_texts(), [&](const std::string& name) {
      return ends_in(stack.path, "gate_up_proj")
                 ? ends_in(name, "gate_proj") || ends_in(name, "w1")
                 : ends_in(stack.path, "down_proj") && (ends_in(name, "down_proj") || ends_in(name, "w2"));
    });
  }

  std::vector<const Target*> parameters_in(const std::string& module, const Targets::Held& held,
                                           bool with_former) const {
    const std::vector<std::string> endings = config_["target_parameters"].as_texts();
    std::vector<const Target*> named;
    for (const auto& entry : held) {
      const Target& target = entry.second;
      const std::string path = join_path(module, entry.first);
      const bool is_named = std::ranges::any_of(endings, [&](const std::string& one) { return ends_in(path, one); });
      if ((is_named && (target.shape.size() == 2 || target.shape.size() == 3)) ||
          (with_former && entry.first != "weight" && names_former_module(target)))
        named.push_back(&target);
    }
    return named;
  }

  /// Which dim of a stack's square matrices B's rows belong to. Up to version 0.18 PEFT took them for [in, out]; it now
  /// does so only where transformers marks them as transposed.
  std::size_t square_out_dim(const Parameter& a) const {
    constexpr std::array transposed_types{"aria", "aria_text", "ergo", "gpt_oss", "openai_privacy_filter"};
    const std::string version = config_["peft_version"].is_text() ? config_.text("peft_version") : "";
    if (contains(transposed_types, base_config_.text("model_type")) || version.starts_with("0.18.")) return 1;
    if (!version.starts_with("0.19.0")) return 0;
    throw Error("cannot tell which way round the adapter's " + a.name + " is",
                {.where = config_["peft_version"].origin(),
                 .cause = "the experts' matrices are square, and PEFT exchanged their dims at about that version",
                 .works = by_peft});
  }

  void add_to_parameters(const std::string& module, const std::vector<Factors>& wrappers,
                         const std::vector<const Target*>& named) {
    const std::vector<std::vector<Addition>> readings = Wrappers(wrappers, named).readings();
    const Parameter& first = *wrappers.front().a;
    if (readings.empty()) {
      std::vector<std::string> shapes;
      shapes.reserve(named.size());
      for (const Target* target : named) shapes.push_back(target->path + " " + bracketed(target->shape));
      refuse_shape(first, module,
                   "it has " + plural(std::ssize(wrappers), "pair") + " of A and B there, for `target_parameters` " +
                       "that name " + (named.empty() ? "nothing" : join(shapes)));
    }
    const bool has_stack = std::ranges::any_of(named, [](const Target* target) { return target->shape.size() == 3; });
    for (Addition addition : readings[readings.size() > 1 && has_stack ? square_out_dim(first) : 0]) {
      const Target& target = *addition.target;
      Update& update = addition.update;
      if (update.magnitude || update.bias)
        refuse_shape(*update.all().back(), target.path, "that is no module's weight");
      if (target.matrices().empty()) refuse_layout(*update.a, target);
      const bool is_fused = ends_in(target.path, "gate_up_proj") && names_former_module(target);
      update.scale =
          scales_.of(module + target.path.substr(target.path.rfind('.')), *update.a, update.rank(), is_fused ? 2 : 1);
      changes.additions.push_back(std::move(addition));
    }
  }

  /// The config has one `fan_in_fan_out` for all modules, so it decides only where neither a layer nor the shapes do.
  std::size_t out_dim_of(const Target& weight, const Update& update) const {
    if (update.is_lookup || weight.shape.size() != 2) return update.is_lookup ? 1 : 0;
    const Place& place = weight.place();
    if (weight.is_whole && place.module->roles.contains("weight"))
      return place.module->roles.at("weight").dims == std::vector<std::string>{"in", "out"} ? 1 : 0;
    if (weight.shape[0] == weight.shape[1]) return config_.flag("fan_in_fan_out") ? 1 : 0;
    return update.b->dims[0].size == weight.shape[1] ? 1 : 0;
  }

  void add_to_module(const std::string& module, const Factors& factors, const Targets::Held& held) {
    const Target& weight = target_in(held, "weight", *factors.a, module);
    if (weight.shape.size() != factors.a->dims.size())
      refuse_shape(*factors.a, weight.path, "that is " + bracketed(weight.shape));
    if (weight.shape.size() > 2 && !weight.is_whole) refuse_layout(*factors.a, weight);
    Addition addition{&weight, {factors}};
    Update& update = addition.update;
    update.out_dim = out_dim_of(weight, update);
    update.scale = scales_.of(module, *update.a, update.rank());
    const auto [a, b] = factor_shapes(weight.shape, update);
    require_shape(*update.a, a, weight.path);
    require_shape(*update.b, b, weight.path);
    if (update.magnitude) require_whole_outputs(weight, update);
    if (update.bias) {
      addition.bias = &target_in(held, "bias", *update.bias, module);
      require_shape(*update.bias, addition.bias->shape, addition.bias->path);
      if (!addition.bias->is_whole) refuse_layout(*update.bias, *addition.bias);
    }
    changes.additions.push_back(std::move(addition));
  }

  /// An output's length is taken within one stored tensor.
  static void require_whole_outputs(const Target& weight, const Update& update) {
    const std::int64_t outputs = weight.shape[update.out_dim];
    if (count(update.magnitude->shape()) != outputs) require_shape(*update.magnitude, {outputs}, weight.path);
    for (const Target::Piece& piece : weight.pieces) {
      if (weight.pieces.size() > 1 && piece.held.is_turned != (update.out_dim == 1))
        refuse_layout(*update.magnitude, weight);
    }
  }

  const Data& config_;
  const Data& base_config_;
  Scales scales_;
};

/// PEFT may save a masked language model's frozen decoder, which no file has. Its weight is the table again, and its
/// bias may be that of the head around it.
void place_frozen_decoder(const Targets& targets, std::map<std::string, Saved>& modules) {
  const auto found = std::ranges::find_if(modules, [&](const auto& entry) {
    const auto& [module, saved] = entry;
    return (ends_in(module, "decoder") || ends_in(module, "vocab_projector")) && !saved.is_copy && !saved.rows &&
           saved.updates.empty() && !targets.has(module, "weight");
  });
  if (found == modules.end()) return;
  const std::string owner =
      targets.has(found->first, "bias") ? found->first : found->first.substr(0, found->first.rfind('.'));
  if (!targets.has(owner, "bias")) return;
  const Saved decoder = std::move(modules.extract(found).mapped());
  Saved& head = modules[owner];
  if (head.example.empty()) head.example = decoder.example;
  for (const auto& [part, tensor] : decoder.whole) {
    if (part != "bias" || !head.whole.emplace(part, tensor).second) head.spare.emplace(part, tensor);
  }
  head.spare.insert(decoder.spare.begin(), decoder.spare.end());
}

}  // namespace

void refuse_shape(const Parameter& tensor, const std::string& path, const std::string& cause) {
  throw Error("the adapter's " + tensor.name + " " + Data(tensor.shape()).json() + " does not fit " + path,
              {.cause = cause, .works = "the model that the adapter was trained on"});
}

Changes changes_to(const Targets& targets, const Data& config, const Adapter::Tensors& tensors,
                   const Data& base_config) {
  Matching matching(config, base_config);
  std::set<std::tuple<const Module*, std::string, Shape, std::int64_t>> changed;
  std::map<std::string, Saved> modules = modules_in(config, tensors);
  place_frozen_decoder(targets, modules);
  // A missing module says more about a wrong base than a shape does.
  for (const auto& [module, saved] : modules) targets.of(module, saved.example);
  for (const auto& [module, saved] : modules) {
    const std::size_t before = matching.changes.additions.size();
    matching.add(module, saved, targets.of(module, saved.example));
    // One tensor may have several names.
    for (const Addition& addition : std::span(matching.changes.additions).subspan(before)) {
      for (const auto& [place, stored, held] : addition.target->pieces) {
        if (!changed.emplace(place.module, place.name, stored.place, stored.rows.front().stored).second)
          throw Error("the adapter changes " + place.path() + " twice");
      }
    }
  }
  return std::move(matching.changes);
}

}  // namespace shardwright::lora
