#include "lora_file.hpp"

#include <algorithm>
#include <cmath>
#include <regex>
#include <shardwright/error.hpp>
#include <utility>

namespace shardwright::lora {
namespace {

constexpr std::size_t max_pattern_length = 1000;
constexpr double usual_alpha = 8;

/// A number with exceptions by module. As in PEFT, the key of an exception is a regular expression for the end of a
/// module's path, and the first that fits wins.
class ByModule {
 public:
  ByModule(const Data& usual, const Data& exceptions) : usual_(usual) {
    for (const auto& [key, value] : exceptions.as_table()) {
      if (key.size() > max_pattern_length) throw Error("a pattern is too long", {.where = value.origin()});
      // Unlike the default, this matcher never takes exponential time.
      exceptions_.emplace_back(
          std::regex("(.*\\.)?(" + key + ")", std::regex::ECMAScript | std::regex_constants::__polynomial), &value);
    }
  }

  const Data& of(const std::string& module) const {
    for (const auto& [pattern, value] : exceptions_) {
      if (module.size() > max_pattern_length) throw Error("a path is too long", {.where = value->origin()});
      if (std::regex_match(module, pattern)) return *value;
    }
    return usual_;
  }

 private:
  const Data& usual_;
  std::vector<std::pair<std::regex, const Data*>> exceptions_;
};

double scale_of(const Update& update, const Data& stated_rank, const Data& alpha, bool is_stabilised) {
  const auto rank = static_cast<double>(update.a->dims[0].size);
  if (!stated_rank.is_null() && stated_rank.as_real() != rank) {
    throw Error("the adapter's " + update.a->name + " has the rank " + std::to_string(update.a->dims[0].size) +
                    ", and its config says " + stated_rank.json(),
                {.where = stated_rank.origin(),
                 .cause = "the update is divided by `r` or its `rank_pattern`, so its size is in doubt",
                 .works = "the adapter_config.json that belongs to these tensors"});
  }
  return (alpha.is_null() ? usual_alpha : alpha.as_real()) / (is_stabilised ? std::sqrt(rank) : rank);
}

/// As in PEFT, an entry of `modules_to_save` is the end of the path of the module, or of one above it.
bool is_saved_whole(const std::string& module, const Data& config) {
  return std::ranges::any_of(config["modules_to_save"].as_texts(), [&](const std::string& ending) {
    return (module + ".").find(ending + ".") != std::string::npos;
  });
}

/// Without the words that PEFT's wrappers add.
std::string plain_name(std::string name) {
  constexpr std::string_view prefix = "base_model.model.";
  if (name.starts_with(prefix)) name.erase(0, prefix.size());
  for (const std::string_view word : {".base_layer.", ".modules_to_save.", ".original_module."}) {
    if (const std::size_t at = name.find(word); at != std::string::npos) name.erase(at, word.size() - 1);
  }
  return name;
}

/// The base may have been saved with a longer or a shorter prefix than the adapter was trained with.
std::string locate(const std::string& module, const Branch& root, const std::string& tensor, const Data& config) {
  if (root.find_as<Module>(module)) return module;
  // transformers saves a multimodal model's language model under the names that it had in version 4.
  if (constexpr std::string_view in_memory = "model.language_model."; module.starts_with(in_memory)) {
    for (const char* in_files : {"language_model.model.", "model."}) {
      if (std::string path = in_files + module.substr(in_memory.size()); root.find_as<Module>(path)) return path;
    }
  }
  std::vector<std::string> fitting;
  const std::string without_first = module.substr(module.find('.') + 1);
  walk("", root, [&](const std::string& path, const NodePtr& node) {
    const bool fits = path == without_first || path.ends_with("." + module);
    if (fits && std::dynamic_pointer_cast<Branch>(node) && root.find_as<Module>(path)) fitting.push_back(path);
    return true;
  });
  if (fitting.size() == 1) return fitting.front();
  if (const std::string task = config.text("task_type");
      fitting.empty() && is_saved_whole(module, config) && !task.empty()) {
    throw Error("the adapter's " + tensor + " fits no module of the model",
                {.cause = "it is of a head for the task " + task + ", and adding a head is not implemented",
                 .works = "a base that has that head: load it with transformers' class for the task, and save it"});
  }
  throw Error(
      "the adapter's " + tensor + " fits " + (fitting.empty() ? "no module" : "several modules") + " of the model",
      {.cause = "the model is another, or its files name that module otherwise or tie it to another",
       .works = "the model that the adapter was trained on; if it is, PEFT's own merge_and_unload"});
}

void add_whole(Change& change, const std::string& part, std::shared_ptr<Parameter> tensor) {
  const auto is_frozen = [](const auto& one) { return one->name.find(".original_module.") != std::string::npos; };
  std::shared_ptr<Parameter>& kept = change.replaced[part];
  if (!kept || is_frozen(kept)) std::swap(kept, tensor);
  if (tensor) change.spare.push_back(std::move(tensor));
}

/// By the modules' paths as the adapter has them.
std::map<std::string, Change> changes_in(const Adapter::Tensors& tensors) {
  std::map<std::string, Change> changes;
  for (const auto& tensor : tensors) {
    const std::string name = plain_name(tensor->name);
    const std::size_t dot = std::min(name.find(".lora_"), name.rfind('.'));
    if (dot == std::string::npos) throw Error("the adapter's " + tensor->name + " fits no module of the model");
    Change& change = changes[name.substr(0, dot)];
    const std::string part = name.substr(dot + 1);
    const bool is_a = part == "lora_A.weight" || part == "lora_embedding_A";
    if (!is_a && part != "lora_B.weight" && part != "lora_embedding_B") {
      add_whole(change, part, tensor);
      continue;
    }
    if (is_a) change.update.is_lookup = part == "lora_embedding_A";
    if (const auto earlier = std::exchange(is_a ? change.update.a : change.update.b, tensor))
      throw Error("the adapter's " + earlier->name + " and " + tensor->name + " are for one place");
  }
  return changes;
}

}  // namespace

std::map<std::string, Change> changes_to(const Branch& root, const Data& config, const Adapter::Tensors& tensors) {
  const ByModule ranks(config["r"], config["rank_pattern"]);
  const ByModule alphas(config["lora_alpha"], config["alpha_pattern"]);
  std::map<std::string, Change> changes;
  for (auto& [module, change] : changes_in(tensors)) {
    Update& update = change.update;
    const auto& any = update.a ? update.a : update.b;
    if (any && (!update.a || !update.b || update.a->dims.size() != 2 || update.b->dims.size() != 2 ||
                update.a->dims[0].size != update.b->dims[1].size || update.a->dims[0].size == 0))
      throw Error("the adapter's " + any->name + " is not one of a pair of matrices A and B of one rank");
    if (any) update.scale = scale_of(update, ranks.of(module), alphas.of(module), config.flag("use_rslora"));
    change.is_copy = is_saved_whole(module, config);
    const std::string path = locate(module, root, (any ? any : change.replaced.begin()->second)->name, config);
    if (!changes.emplace(path, std::move(change)).second) throw Error("the adapter changes " + path + " twice");
  }
  return changes;
}

}  // namespace shardwright::lora
