#include "settings/options.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <shardwright/text.hpp>

#include "registry/blame.hpp"

namespace shardwright {
namespace {

std::vector<Option> host_options() {
  using enum OptionType;
  return {
      {"model", "MODEL", model, "", "a checkpoint's folder or file, or the name of a downloaded model"},
      {"family", "--family", text, "NAME",
       "the architecture, if config.json names an unknown one; `none` for rules alone"},
      {"adapter", "--adapter", model, "MODEL",
       "a low-rank adapter: run beside the model, or folded into what is written"},
      {"adapter_only", "--adapter-only", flag, "",
       "of a run that holds an adapter and its base, take only the adapter"},
      {"adapter_config", "--adapter-config", path, "FILE", "the adapter's config, in place of the run's own files"},
      {"adapter_alpha", "--adapter-alpha", real, "N", "the adapter's alpha, if the run's files do not give it"},
      {"adapter_name", "--adapter-name", text, "NAME", "which of the adapters in a run's files is meant"},
      {"base", "--base", model, "MODEL", "the model that it was trained from, for what the checkpoint lacks"},
      {"state", "--state", text, "PATH", "which nested state is the model, such as `ema` (default: `model`)"},
      {"names", "--names", text, "NAMING", "whose names the tensors have (default: detected); `stored` keeps them"},
      {"rename", "", other},
      {"weights_only", "--weights-only", flag, "", "leave out the optimizer's state and all else but the model"},
      {"set", "--set", assignments, "KEY=VALUE", "override a key of config.json; may be repeated"},
      {"trim_vocab", "--trim-vocab", count, "N", "keep only the first N rows of the vocabulary"},
      {"drop", "--drop", texts, "PATTERN", "leave out these tensors or files; may be repeated"},
      {"keep", "--keep", texts, "PATTERN", "carry these files or folders, which would stay behind; may be repeated"},
      {"allow_key", "--allow-key", texts, "KEY", "take an unknown key or argument as harmless; may be repeated"},
      {"follow_links", "--follow-links", flag, "", "copy what links lead to, even from outside the model's folder"},
      {"assume_complete", "--assume-complete", flag, "",
       "vouch that no rank's file is missing, where nothing shows it"},
      {"steps", "", other},
      {"against", "--against", model, "MODEL", "the checkpoint to compare with, in any layout or format"},
      {"replicas", "--replicas", text, "HOW", "`compare` all copies of a tensor (the default), or take the `first`"},
      {"input", "--input", path, "FILE", "safetensors with the model's inputs, such as input_ids"},
      {"prompt", "--prompt", text, "TEXT", "text to go on from; it needs Python's `tokenizers` package"},
      {"generate", "--generate", count, "N", "decode N more tokens: forward writes them, and verify checks each step"},
      {"why", "--why", flag, "", "name the op and the operand behind each collective"},
      {"gradients", "--training", flag, "",
       "also list the backward pass's collectives, and the gradients to be summed"},
      {"expect", "--expect", path, "FILE", "safetensors with inputs, and the outputs that they must give"},
      {"module", "--module", text, "PATH", "run only this module, from the tensor `input` to `output`"},
      {"batch", "--batch", count, "N", "sequences in the made-up input"},
      {"seq", "--seq", count, "N", "tokens in each sequence, such as 8192 or 8k"},
      {"sequence_parallel", "--sequence-parallel", toggle, "", "between blocks, cut activations by sequence over tp"},
      {"runtime", "--runtime", text, "NAME", "how processes reach each other (default: the launcher's, else threads)"},
      {"threads", "--threads", count, "N", "threads to use (default: one for each core, up to 16)"},
      {"quiet", "--quiet", flag, "", "no progress and no notes; what is left out is still shown"},
      {"json", "--json", flag, "", "print the result as JSON"},
      {"plugins.paths", "--plugin", paths, "FILE", "also load this library or family file; may be repeated"},
      {"plugins.load", "", texts},
      {"plugins.test", "--test", flag, "", "run every mode and rule on random sizes, against the whole computation"},
      {"requests", "", other},
      {"mesh.tp", "--tp", count, "N", "tensor-parallel ranks"},
      {"mesh.pp", "--pp", count, "N", "pipeline stages"},
      {"mesh.vpp", "--vpp", count, "N", "chunks on each pipeline stage"},
      {"mesh.ep", "--ep", count, "N", "expert-parallel ranks"},
      {"mesh.fsdp", "--fsdp", count, "N", "ranks that share the storage of each shard, as in FSDP2"},
      {"mesh.dp", "--dp", count, "N", "data-parallel ranks; they cut no weights"},
      {"mesh.cp", "--cp", count, "N", "ranks that share each sequence; they cut no weights"},
      {"pipeline.layers", "--layers", numbers, "N,N,...", "blocks in each of the pp × vpp cells, in running order"},
      {"pipeline.plan", "--stage-plan", path, "FILE", "put the blocks where this result of `balance` does"},
      {"strategy.name", "--strategy", text, "NAME", "what chooses each module's mode (default: `default`)"},
      {"patterns", "", other},
      {"rule", "", other},
      {"mutator", "", other},
      {"output.path", "-o,--output", output, "PATH", "where to write"},
      {"output.format", "--format", text, "NAME", "the format to write"},
      {"output.names", "--output-names", text, "NAMING", "write the tensors under a trainer's names"},
      {"output.dtype", "--dtype", text, "TYPE", "convert f32, bf16 and f16 tensors to one of these"},
      {"output.dequantise", "--dequantise,--dequantize", flag, "", "write quantised weights as plain floats"},
      {"output.quantise", "--quantise,--quantize", text, "SCHEME", "round the weights to nearest, such as `fp8-block`"},
      {"output.keep_plain", "--keep-plain", texts, "PATTERN", "do not quantise these modules; may be repeated"},
      {"like", "--like", model, "RELEASE", "write it as this model is stored: names, experts, dtypes, quantisation"},
      {"output.max_file_size", "--max-file-size", other, "SIZE",
       "start a new file at this size (default: 1GB to 5GB, by the model's)"},
      {"output.only_ranks", "--only-ranks", other, "RANKS", "write only these ranks' files, such as 0-3"},
      {"output.force", "--force", flag, "", "replace an existing checkpoint or file, once the new one is on disk"},
      {"output.sync", "--no-sync", flag, "", "do not wait for the disk; a power cut may then lose the output"},
      {"report", "--report", output, "FILE", "also write the answer as one HTML page"},
  };
}

/// Names go into completion scripts as they are.
bool is_plain(std::string_view name) {
  return !name.empty() &&
         std::ranges::all_of(name, [](unsigned char c) { return std::isalnum(c) || c == '-' || c == '_'; });
}

void require_own_table(const Option& option, const Options& host) {
  const std::vector<std::string> parts = split(option.key, '.');
  const auto shares_table = [&](const Option& other) { return split(other.key, '.').front() == parts.front(); };
  if (parts.size() == 2 && std::ranges::all_of(parts, is_plain) && std::ranges::none_of(host.all(), shares_table))
    return;
  throw Error(fmt::format("the key `{}` is not in a table of the plugin's own", option.key),
              {.works = "TABLE.KEY, where TABLE is no key of a plain job file"});
}

void require_distinct_flags(const std::vector<Option>& options) {
  std::set<std::string> seen{"-h", "--help", "--config"};
  for (const Option& option : options) {
    for (const std::string& flag : option.flag.empty() ? std::vector<std::string>{} : split(option.flag, ',')) {
      if (is_plain(flag) && seen.insert(flag).second) continue;
      throw Error(fmt::format("the flag `{}` is taken, or is no plain word", flag),
                  {.works = "another flag for " + option.key});
    }
  }
}

}  // namespace

Options::Options() {
  static const std::vector<Option> own = host_options();
  all_ = own;
}

Options::Options(const Registry& registry, const std::string& first) : Options() {
  std::vector<std::string> names = registry.names<Command>();
  std::ranges::stable_sort(
      names, {}, [&](const std::string& name) { return std::pair(name != first, registry.is_shipped<Command>(name)); });
  for (const std::string& name : names) {
    for (Option& option : checked_usage(registry, name).options) {
      if (find(option.key) == nullptr) all_.push_back(std::move(option));
    }
  }
  is_complete_ = true;
}

const Option* Options::find(std::string_view key) const {
  const auto found = std::ranges::find(all_, key, &Option::key);
  return found == all_.end() ? nullptr : &*found;
}

const Option& Options::at(std::string_view key) const {
  if (const Option* found = find(key)) return *found;
  throw Error(fmt::format("a job has no setting `{}`", key));
}

Usage checked_usage(const Registry& registry, const std::string& command) {
  static const Options host;
  return call_plugin<Command>(registry, command, [&](const Command& chosen) {
    const bool is_reserved = command == "completion" || (command == "run" && !registry.is_shipped<Command>(command));
    if (!is_plain(command) || command.starts_with('-') || is_reserved)
      throw Error("a command cannot have this name", {.works = "letters, digits, - and _; but not run or completion"});
    Usage usage = chosen.usage();
    for (const Option& option : usage.options) require_own_table(option, host);
    std::vector<Option> options;
    for (const std::string& key : usage.takes) options.push_back(host.at(key));
    options.insert(options.end(), usage.options.begin(), usage.options.end());
    for (const char* key : {"plugins.paths", "threads", "quiet", "json"}) options.push_back(host.at(key));
    require_distinct_flags(options);
    usage.options = std::move(options);
    return usage;
  });
}

}  // namespace shardwright
