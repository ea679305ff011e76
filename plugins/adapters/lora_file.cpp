#include "lora_file.hpp"

#include <algorithm>
#include <cmath>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>
#include <utility>

namespace shardwright::lora {
namespace {

constexpr std::size_t max_pattern_length = 1000;
constexpr double usual_alpha = 8;

/// A tensor's name, without the words that PEFT's wrappers add.
struct Name {
  std::string module;
  std::string part;
  /// How many wrappers lie around the one that it belongs to.
  std::int64_t depth = 0;
};

Name parse_name(const std::string& full) {
  constexpr std::string_view prefix = "base_model.model.";
  const std::vector<std::string> words = split(full.substr(full.starts_with(prefix) ? prefix.size() : 0), '.');
  Name name;
  for (std::size_t w = 0; w < words.size(); ++w) {
    const std::string& word = words[w];
    if (word.starts_with("lora_") || w + 1 == words.size() || !name.part.empty()) {
      name.part = join_path(name.part, word);
    } else if (word == "base_layer") {
      ++name.depth;
    } else if (word != "modules_to_save" && word != "original_module" && word != "token_adapter") {
      name.module += (name.module.empty() ? "" : ".") + word;
    }
  }
  if (name.module.empty()) throw Error("the adapter's " + full + " fits no module of the model");
  return name;
}

constexpr std::string_view copy_marker = ".modules_to_save.";

/// With `bias="all"` PEFT saves a copy's biases a second time. Those of its inner modules keep the adapter's name.
std::string first_name_of(const std::string& name, const std::set<std::string_view>& all) {
  const std::size_t at = name.find(copy_marker);
  const std::size_t rest = at == std::string::npos ? at : name.find('.', at + copy_marker.size());
  if (rest == std::string::npos) return name;
  const std::string first = name.substr(0, at) + name.substr(rest);
  const bool is_inner = name.find('.', rest + 1) != std::string::npos;
  return is_inner && all.contains(first) ? first : name;
}

/// As in PEFT, an entry of `modules_to_save` is the end of the path of the module, or of one above it.
bool is_saved_whole(const std::string& module, const Data& config) {
  return std::ranges::any_of(config["modules_to_save"].as_texts(), [&](const std::string& ending) {
    return (module + ".").find(ending + ".") != std::string::npos;
  });
}

bool is_frozen(const Parameter& tensor) { return tensor.name.find(".original_module.") != std::string::npos; }

void add_whole(Saved& saved, const std::string& part, ParameterPtr tensor) {
  ParameterPtr& kept = saved.whole[part];
  const auto is_second = [](const Parameter& one) { return one.name.find(copy_marker) != std::string::npos; };
  if (!kept || is_frozen(*kept) || (is_second(*kept) && !is_frozen(*tensor))) std::swap(kept, tensor);
  if (tensor) saved.spare.emplace(part, std::move(tensor));
}

/// Null for a part that belongs to no update.
ParameterPtr Factors::*member_for(const std::string& part) {
  if (part == "lora_A.weight" || part == "lora_embedding_A") return &Factors::a;
  if (part == "lora_B.weight" || part == "lora_embedding_B") return &Factors::b;
  if (part == "lora_magnitude_vector" || part == "lora_magnitude_vector.weight") return &Factors::magnitude;
  return part == "lora_B.bias" ? &Factors::bias : nullptr;
}

void put_once(ParameterPtr& place, const ParameterPtr& tensor) {
  if (const auto earlier = std::exchange(place, tensor))
    throw Error("the adapter's " + earlier->name + " and " + tensor->name + " are for one place");
}

/// PEFT would pass over a tensor that the config does not ask for, and make up one that it does.
void require_as_configured(const Data& config, const char* key, const ParameterPtr& tensor, const Factors& factors,
                           const std::string& part) {
  if (config.flag(key) == (tensor != nullptr)) return;
  throw Error(tensor ? "the adapter has " + tensor->name + ", and its config lacks `" + key + "`"
                     : "the adapter's config has `" + std::string(key) + "`, and " + factors.a->name + " no " + part,
              {.where = config[key].origin(), .works = "the adapter_config.json that belongs to these tensors"});
}

/// A convolution's B has dims of one element after its two.
void require_complete(const Factors& factors, const Data& config) {
  const Shape a = factors.a ? factors.a->shape() : Shape();
  const Shape b = factors.b ? factors.b->shape() : Shape();
  if (a.size() < 2 || b.size() != a.size() || a[0] != b[1] || count(a) == 0 || count(b) == 0 ||
      count(Shape(b.begin() + 2, b.end())) != 1) {
    throw Error("the adapter's " + factors.all().front()->name +
                " is not one of a pair of matrices A and B of one rank");
  }
  require_as_configured(config, "use_dora", factors.magnitude, factors, "lora_magnitude_vector");
  require_as_configured(config, "lora_bias", factors.bias, factors, "lora_B.bias");
}

Shape row_numbers_for(const std::string& module, const Data& config) {
  const Data& numbers = config["trainable_token_indices"];
  if (!numbers.is_table()) return numbers.as_ints();
  for (const auto& [ending, own] : numbers.as_table()) {
    if (ends_in(module, ending)) return own.as_ints();
  }
  return {};
}

}  // namespace

Adapter::Tensors Factors::all() const {
  Adapter::Tensors tensors{a, b, magnitude, bias};
  std::erase(tensors, nullptr);
  return tensors;
}

std::map<std::string, Saved> modules_in(const Data& config, const Adapter::Tensors& tensors) {
  std::map<std::string, Saved> modules;
  std::map<std::string, std::map<std::int64_t, Factors, std::greater<>>> wrappers;
  std::set<std::string_view> names;
  for (const auto& tensor : tensors) names.insert(tensor->name);
  for (const auto& tensor : tensors) {
    const Name name = parse_name(first_name_of(tensor->name, names));
    Saved& saved = modules[name.module];
    if (saved.example.empty()) saved.example = tensor->name;
    if (const auto member = member_for(name.part)) {
      Factors& factors = wrappers[name.module][name.depth];
      put_once(factors.*member, tensor);
      factors.is_lookup |= name.part == "lora_embedding_A";
    } else if (name.part == "trainable_tokens_delta") {
      put_once(saved.rows, tensor);
      saved.row_numbers = row_numbers_for(name.module, config);
    } else {
      add_whole(saved, name.part, tensor);
    }
  }
  for (auto& [module, saved] : modules) {
    saved.is_copy = is_saved_whole(module, config) && !config.flag("ensure_weight_tying");
    for (const auto& entry : wrappers[module]) require_complete(saved.updates.emplace_back(entry.second), config);
  }
  const Data& numbers = config["trainable_token_indices"];
  const bool wants_rows = numbers.is_table() ? !numbers.as_table().empty() : !numbers.as_list().empty();
  if (wants_rows && std::ranges::none_of(modules, [](const auto& one) { return one.second.rows != nullptr; })) {
    throw Error("the adapter's config has `trainable_token_indices`, and the adapter no trainable_tokens_delta",
                {.where = numbers.origin(), .works = "the adapter_config.json that belongs to these tensors"});
  }
  return modules;
}

std::vector<TrainedTensor> trained_tensors(const Data& config, const Adapter::Tensors& tensors) {
  std::vector<TrainedTensor> all;
  for (const auto& [module, saved] : modules_in(config, tensors)) {
    std::map<std::string, TrainedTensor> parts;
    for (const auto& [part, tensor] : saved.whole) (saved.is_copy ? parts[part].copy : parts[part].values) = tensor;
    for (const auto& [part, tensor] : saved.spare) {
      if (is_frozen(*tensor) && saved.is_copy) parts[part].values = tensor;
    }
    if (saved.rows) parts["weight"].set_rows = saved.row_numbers;
    for (const Factors& factors : saved.updates)
      parts["weight"].rows = factors.is_lookup ? factors.a->dims[1].size : factors.b->dims[0].size;
    for (auto& [part, trained] : parts) {
      trained.name = join_path(module, part);
      all.push_back(std::move(trained));
    }
  }
  return all;
}

Scales::Scales(const Data& config)
    : config_(config), ranks_(compiled(config["rank_pattern"])), alphas_(compiled(config["alpha_pattern"])) {}

Scales::Exceptions Scales::compiled(const Data& patterns) {
  Exceptions exceptions;
  for (const auto& [key, value] : patterns.as_table()) {
    if (key.size() > max_pattern_length) throw Error("a pattern is too long", {.where = value.origin()});
    // Unlike the default, this matcher never takes exponential time.
    exceptions.emplace_back(
        std::regex("(.*\\.)?(" + key + ")", std::regex::ECMAScript | std::regex_constants::__polynomial), &value);
  }
  return exceptions;
}

const Data* Scales::exception_for(const std::string& path, const Exceptions& exceptions) {
  for (const auto& [pattern, value] : exceptions) {
    if (path.size() > max_pattern_length) throw Error("a path is too long", {.where = value->origin()});
    if (std::regex_match(path, pattern)) return value;
  }
  return nullptr;
}

double Scales::of(const std::string& path, const Parameter& a, std::int64_t rank, std::int64_t fused) const {
  const Data* own_rank = exception_for(path, ranks_);
  const Data* own_alpha = exception_for(path, alphas_);
  const Data& stated = own_rank != nullptr ? *own_rank : config_["r"];
  const auto size = static_cast<double>(rank);
  // PEFT multiplies both numbers for what it fuses. The config that it saves says so, and a trainer's own does not.
  const auto widening = static_cast<double>(fused);
  const bool is_widened = own_rank == nullptr && !stated.is_null() && stated.as_real() * widening == size;
  if (!stated.is_null() && stated.as_real() != size && !is_widened) {
    throw Error(
        "the adapter's " + a.name + " has the rank " + std::to_string(rank) + ", and its config says " + stated.json(),
        {.where = stated.origin(),
         .cause = "the update is divided by `r` or its `rank_pattern`, so its size is in doubt",
         .works = "the adapter_config.json that belongs to these tensors"});
  }
  const double alpha = own_alpha != nullptr ? own_alpha->as_real()
                                            : config_.real("lora_alpha", usual_alpha) * (is_widened ? widening : 1);
  return alpha / (config_.flag("use_rslora") ? std::sqrt(size) : size);
}

}  // namespace shardwright::lora
