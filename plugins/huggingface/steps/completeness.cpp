#include "completeness.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <optional>
#include <set>
#include <shardwright/error.hpp>
#include <shardwright/format.hpp>
#include <shardwright/text.hpp>

#include "config_keys.hpp"
#include "towers.hpp"

namespace shardwright::huggingface {
namespace {

constexpr const char* set_the_keys =
    "--set KEY=VALUE, for each key that the run changed; or its own config.json beside it";

[[noreturn]] void refuse_base(const OpenModel& input, const std::string& cause, const std::string& works) {
  throw Error(fmt::format("the base's config does not describe {}", input.label()), {.cause = cause, .works = works});
}

/// "model.layers.3.mlp.up.weight" lies in the list "model.layers", in block "3", in its child "mlp".
struct BlockPlace {
  std::string list;
  std::string number;
  std::string child;
};

std::optional<BlockPlace> block_place(const std::string& name) {
  const std::vector<std::string> parts = split(name, '.');
  const auto number = std::ranges::find_if(parts, is_digits);
  if (number == parts.end() || number + 1 == parts.end()) return std::nullopt;
  return BlockPlace{join({parts.begin(), number}, "."), *number, number[1]};
}

void require_family_fit(const OpenModel& input, const Model& model) {
  std::vector<std::string> unread;
  for (const std::string& name : model.undescribed) {
    const auto place = block_place(name);
    const auto first = place ? model.root->find_as<Module>(place->list + ".0") : nullptr;
    if (!first || !first->is_block || ends_like_any(model.leftovers, name)) continue;
    const auto block = model.root->find_as<Module>(join_path(place->list, place->number));
    if ((block && block->is_block) || !contains(model.spare_lists, place->list)) unread.push_back(name);
  }
  if (unread.empty()) return;
  refuse_base(input, fmt::format("a model with that config has no {}", some_of(fold_numbered(unread))),
              fmt::format("{}; or --drop PATTERN, to go without them", set_the_keys));
}

using Shapes = std::map<std::string, Shape>;

Shapes shapes_in(const StateDict& state) {
  Shapes shapes;
  for (const StateDict::Tensor& tensor : state.tensors) {
    if (!tensor.is_training_state) shapes[tensor.name] = tensor.shape;
  }
  return shapes;
}

/// For each list, the children of each block.
using BlockLists = std::map<std::string, std::map<std::string, std::set<std::string>>>;

BlockLists block_lists(const Shapes& tensors) {
  BlockLists lists;
  for (const auto& entry : tensors) {
    if (const auto place = block_place(entry.first)) lists[place->list][place->number].insert(place->child);
  }
  return lists;
}

/// Libraries name some modules otherwise in memory than in files, so only what no renaming explains is held against it.
void require_same_blocks(const OpenModel& input, const Shapes& ours, const Shapes& theirs) {
  const BlockLists base_lists = block_lists(theirs);
  const Data::Table keys = leaves_of(input.state().config);
  for (const auto& [list, blocks] : block_lists(ours)) {
    if (!base_lists.contains(list)) continue;
    const auto& base_blocks = base_lists.at(list);
    const Data count = blocks.size();
    const auto counts_them = [&](const Data::Entry& key) {
      return key.second == count &&
             (key.first.ends_with("layers") || key.first.ends_with("layer") || key.first.ends_with("depth")) &&
             key.first.find("nextn") == std::string::npos;
    };
    if (blocks.size() != base_blocks.size() && std::ranges::none_of(keys, counts_them))
      refuse_base(
          input,
          fmt::format("it has {} in {}, and the base {}", plural(count.as_int(), "block"), list, base_blocks.size()),
          set_the_keys);
    for (const auto& [number, children] : blocks) {
      if (!base_blocks.contains(number) || input.settings().flag("assume_complete") || input.settings().has("drop"))
        continue;
      std::vector<std::string> lost;
      std::ranges::set_difference(base_blocks.at(number), children, std::back_inserter(lost));
      if (lost.empty() || !std::ranges::includes(base_blocks.at(number), children)) continue;
      refuse_base(input, fmt::format("it has nothing of {}.{}.{}, which the base has", list, number, lost.front()),
                  "a save of the whole model, with its frozen tensors; or --assume-complete, to write what there is");
    }
  }
}

void require_same_shapes(const OpenModel& input, const Shapes& ours, const Shapes& theirs) {
  const Vocabulary vocabulary = input.vocabulary(input.state());
  for (const auto& [name, shape] : ours) {
    const bool is_in_block = block_place(name).has_value();
    if (const auto twin = theirs.find(name); twin == theirs.end()) {
      const std::string weight = name.substr(0, name.rfind('.') + 1) + "weight";
      if (is_in_block && name.ends_with(".bias") && theirs.contains(weight))
        refuse_base(input, fmt::format("it has {}, and the base does not", name), set_the_keys);
    } else if (twin->second != shape && !vocabulary.tensors.contains(name) &&
               (is_in_block || name.find("embed") != std::string::npos || name.ends_with("wpe.weight"))) {
      refuse_base(input,
                  fmt::format("its {} is {}, and the base's {}", name, bracketed(shape), bracketed(twin->second)),
                  set_the_keys);
    }
  }
}

void require_like_base(const OpenModel& input) {
  const StateDict base = input.base_tensors();
  const Shapes ours = shapes_in(input.state());
  const Shapes theirs = shapes_in(base);
  require_same_blocks(input, ours, theirs);
  // Once the user has set keys, the base's sizes are no longer the config's.
  if (!input.settings().has("set") && packed_tensor_in(input.registry(), base).empty() &&
      packed_tensor_in(input.registry(), input.state()).empty())
    require_same_shapes(input, ours, theirs);
}

/// With no family, the table shows a lost rank, and the last block a lost stage.
bool has_configured_sizes(const OpenModel& input) {
  const Data config = language_config(input.registry(), input.opened().config);
  const StateDict::Tensor* table = input.state().find(input.vocabulary(input.state()).table);
  if (table == nullptr || !config["vocab_size"].is_int() || !config["hidden_size"].is_int()) return false;
  if (table->shape.size() != 2 || table->shape[0] < config["vocab_size"].as_int() ||
      table->shape[1] != config["hidden_size"].as_int())
    return false;
  if (!config["num_hidden_layers"].is_int()) return true;
  const std::string last = fmt::format(".{}.", config["num_hidden_layers"].as_int() - 1);
  return std::ranges::any_of(input.state().tensors, [&](const StateDict::Tensor& tensor) {
    return tensor.name.find(last) != std::string::npos;
  });
}

bool has_trainers_names(const OpenModel& input) {
  const NamingOutcome& translation = input.translation();
  return input.settings()["names"] == Data(stored_names) || (translation.renames && !translation.is_applied);
}

/// A trainer resumes with the model that it had, whatever the config describes.
bool writes_for_trainer(const OpenModel& input) {
  const Data& name = input.settings()["output"]["format"];
  return !name.is_null() && name != Data("native") &&
         input.registry().get<Format>(name.as_text(), name.origin()).holds_training_state();
}

void require_fit(const OpenModel& input, const std::string& family) {
  try {
    input.described_by(family);
  } catch (const Error& problem) {
    Explanation explanation = problem.explanation();
    const bool has_doubt = !input.checkpoint().provenance->doubt.empty();
    explanation.works +=
        fmt::format("\n  if no rank's file is missing, --names stored{} writes the tensors as they are",
                    has_doubt ? " --assume-complete" : "");
    throw Error(problem.headline(), explanation);
  }
}

}  // namespace

void require_gathered(const OpenModel& input) {
  std::vector<std::string> empty;
  for (const StateDict::Tensor& tensor : input.state().tensors) {
    if (!tensor.is_training_state && tensor.shape == Shape{0} && tensor.name.ends_with(".weight"))
      empty.push_back(tensor.name);
  }
  if (empty.empty()) return;
  const std::string again =
      "save it again with the weights gathered (DeepSpeed: stage3_gather_16bit_weights_on_model_save)";
  throw Error(fmt::format("{} has {} with no values", input.label(), plural(std::ssize(empty), "empty weight")),
              {.cause = fmt::format("the shape is [0] for {}, as when ZeRO 3 or FSDP has not gathered them for saving",
                                    some_of(fold_numbered(empty), 2)),
               .works = input.is_adapter() ? again : "the trainer's own files of that step as the model; or " + again});
}

void require_base_fit(const OpenModel& input) {
  if (!input.has_base_config() || has_trainers_names(input)) return;
  if (const std::string family = input.family(); !family.empty()) {
    // It is for planning to report a tensor that is missing or misshapen.
    std::optional<Model> model;
    try {
      model = input.described_by(family);
    } catch (const Error&) {
      if (!input.checkpoint().provenance) throw;
      return;
    }
    return require_family_fit(input, *model);
  }
  require_like_base(input);
}

void require_complete(const OpenModel& input) {
  require_base_fit(input);
  if (!has_trainers_names(input) && !writes_for_trainer(input)) require_towers(input);
  const auto& provenance = input.checkpoint().provenance;
  if (!provenance || provenance->doubt.empty() || input.settings().flag("assume_complete")) return;
  if (input.is_adapter() && input.settings().has("base")) {
    input.model();  // Its base has the sizes that it must fit.
    return;
  }
  if (!input.state().config.is_null() && !has_trainers_names(input)) {
    if (const std::string family = input.family(); !family.empty()) return require_fit(input, family);
    if (has_configured_sizes(input)) return;
  }
  throw Error(fmt::format("nothing shows that {} is complete", input.label()),
              {.cause = provenance->doubt,
               .works = (input.is_adapter() || input.state().config.is_null()) && !has_trainers_names(input)
                            ? "--base MODEL, whose config gives the sizes; or --assume-complete, if no file is missing"
                            : "--assume-complete, if no file is missing"});
}

void require_whole_model(const OpenModel& input) {
  const Checkpoint& checkpoint = input.checkpoint();
  const bool has_ranks =
      std::ranges::any_of(checkpoint.files, [](const StoredFile& file) { return file.rank.has_value(); });
  if (!checkpoint.provenance || has_trainers_names(input) || (!has_ranks && !input.settings().has("base"))) return;
  if (const std::string family = input.family(); !family.empty()) require_fit(input, family);
}

}  // namespace shardwright::huggingface
