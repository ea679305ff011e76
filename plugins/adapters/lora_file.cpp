#include "lora_file.hpp"

#include <algorithm>
#include <cmath>
#include <regex>
#include <shardwright/error.hpp>

namespace shardwright::lora {
namespace {

constexpr std::size_t max_pattern_length = 1000;

void refuse_variants(const Data& config) {
  for (const char* key : {"use_dora", "use_qalora", "lora_bias", "layer_replication", "target_parameters",
                          "alora_invocation_tokens", "trainable_token_indices", "arrow_config", "use_bdlora"}) {
    const Data& value = config[key];
    if (value.is_null() || value == Data(false) || value == Data(Data::List{})) continue;
    throw Error("`" + std::string(key) + "` is not implemented", {.where = value.origin()});
  }
}

/// As in PEFT, a key is a regular expression for the end of a module's path, and the first that fits wins.
double scale_of(const std::string& module, std::int64_t rank, const Data& config) {
  double alpha = config.real("lora_alpha", 8);
  for (const auto& [key, value] : config["alpha_pattern"].as_table()) {
    if (std::max(key.size(), module.size()) > max_pattern_length)
      throw Error("a pattern or a path is too long", {.where = value.origin()});
    // Unlike the default, this matcher never takes exponential time.
    const std::regex pattern("(.*\\.)?(" + key + ")", std::regex::ECMAScript | std::regex_constants::__polynomial);
    if (!std::regex_match(module, pattern)) continue;
    alpha = value.as_real();
    break;
  }
  return alpha / (config.flag("use_rslora") ? std::sqrt(static_cast<double>(rank)) : static_cast<double>(rank));
}

/// Without the words that PEFT's wrappers add.
std::string plain_name(std::string name) {
  constexpr std::string_view prefix = "base_model.model.";
  if (name.starts_with(prefix)) name.erase(0, prefix.size());
  for (const std::string_view word : {".base_layer.", ".modules_to_save."}) {
    if (const std::size_t at = name.find(word); at != std::string::npos) name.erase(at, word.size() - 1);
  }
  return name;
}

void list_modules(const std::string& path, const Branch& branch, std::vector<std::string>& paths) {
  for (const auto& [name, node] : branch.children()) {
    const auto* below = dynamic_cast<const Branch*>(node.get());
    if (below == nullptr) continue;
    paths.push_back(join_path(path, name));
    list_modules(join_path(path, name), *below, paths);
  }
}

/// The base may have been saved with a longer or a shorter prefix than the adapter was trained with.
std::string locate(const std::string& module, const Branch& root, const std::string& tensor) {
  if (root.find_as<Module>(module)) return module;
  std::vector<std::string> fitting;
  list_modules("", root, fitting);
  std::erase_if(fitting, [&](const std::string& path) {
    const std::string without_first = module.substr(module.find('.') + 1);
    return (path != without_first && !path.ends_with("." + module)) || !root.find_as<Module>(path);
  });
  if (fitting.size() == 1) return fitting.front();
  throw Error(
      "the adapter's " + tensor + " fits " + (fitting.empty() ? "no module" : "several modules") + " of the model",
      {.works = "the model that the adapter was trained on"});
}

}  // namespace

std::map<std::string, Change> changes_to(const Branch& root, const Data& config, const Adapter::Tensors& tensors) {
  refuse_variants(config);
  std::map<std::string, Change> by_own_path;
  for (const auto& tensor : tensors) {
    const std::string name = plain_name(tensor->name);
    const std::size_t dot = std::min(name.find(".lora_"), name.rfind('.'));
    if (dot == std::string::npos) throw Error("the adapter's " + tensor->name + " fits no module of the model");
    Change& change = by_own_path[name.substr(0, dot)];
    const std::string part = name.substr(dot + 1);
    if (part == "lora_A.weight" || part == "lora_embedding_A") {
      change.update.a = tensor;
      change.update.is_lookup = part == "lora_embedding_A";
    } else if (part == "lora_B.weight" || part == "lora_embedding_B") {
      change.update.b = tensor;
    } else {
      change.replaced[part] = tensor;
    }
  }
  std::map<std::string, Change> changes;
  for (auto& [module, change] : by_own_path) {
    Update& update = change.update;
    const auto& any = update.a ? update.a : update.b;
    if (any && (!update.a || !update.b || update.a->dims.size() != 2 || update.b->dims.size() != 2 ||
                update.a->dims[0].size != update.b->dims[1].size || update.a->dims[0].size == 0))
      throw Error("the adapter's " + any->name + " is not one of a pair of matrices A and B of one rank");
    if (any) update.scale = scale_of(module, update.a->dims[0].size, config);
    const std::string path = locate(module, root, (any ? any : change.replaced.begin()->second)->name);
    if (!changes.emplace(path, std::move(change)).second) throw Error("the adapter changes " + path + " twice");
  }
  return changes;
}

}  // namespace shardwright::lora
