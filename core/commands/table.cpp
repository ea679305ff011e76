// Each command's summary, examples and options.
#include <fmt/format.h>

#include "base/text.hpp"
#include "commands/commands.hpp"
#include "commands/describe.hpp"
#include "job/options.hpp"

namespace shardwright {
namespace {

using Keys = std::vector<std::string_view>;

Keys operator+(Keys a, const Keys& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

Keys keys_below(std::string_view table) {
  Keys keys;
  for (const Option& row : options()) {
    if (row.key.starts_with(std::string(table) + '.')) keys.push_back(row.key);
  }
  return keys;
}

std::string_view type_name(OptionType type) {
  switch (type) {
    case OptionType::count:
      return "count";
    case OptionType::numbers:
      return "numbers";
    case OptionType::flag:
      return "flag";
    case OptionType::toggle:
      return "toggle";
    case OptionType::path:
    case OptionType::model:
      return "path";
    case OptionType::paths:
      return "paths";
    case OptionType::texts:
    case OptionType::assignments:
      return "texts";
    default:
      return "text";
  }
}

std::vector<Command> all_commands() {
  const Keys model{"model",      "base", "state", "names",     "weights_only", "set",
                   "trim_vocab", "drop", "keep",  "allow_key", "follow_links", "assume_complete"};
  const Keys layout{"mesh.tp", "mesh.pp",         "mesh.vpp",      "mesh.ep", "mesh.fsdp",
                    "mesh.dp", "pipeline.layers", "pipeline.plan", "family"};
  const Keys writing{"output.path", "output.format",        "output.names", "output.dtype", "output.dequantise",
                     "adapter",     "output.max_file_size", "output.force", "output.sync",  "replicas",
                     "runtime"};
  const Keys activations{"mesh.cp", "sequence_parallel"};
  const Keys training = Keys{"mesh.pp", "mesh.vpp"} + training_keys();
  const Keys reporting{"report", "output.path", "output.force"};
  const Keys splitting = model + layout + writing + Keys{"output.only_ranks"};
  return {
      {"run",
       "Run the steps that a job file lists",
       {"run configs/demo.toml", "run job.toml --tp 8 --force"},
       Keys(model.begin() + 1, model.end()) + layout + writing + Keys{"output.only_ranks"},
       nullptr},
      {"inspect",
       "Show a checkpoint's format, family, layout and module tree",
       {"inspect openai-community/gpt2"},
       model + Keys{"family"},
       inspect_command},
      {"plan",
       "Show how each tensor would be cut, the bytes on each rank, and the collectives",
       {"plan openai-community/gpt2 --tp 4 --pp 2", "plan Llama-3.1-70B/config.json --tp 8 --pp 4"},
       model + layout + activations +
           Keys{"batch", "seq", "output.dtype", "output.dequantise", "adapter", "report", "output.force"},
       plan_command},
      {"split",
       "Write one file for each rank",
       {"split openai-community/gpt2 --tp 4 --pp 2 -o out/gpt2"},
       splitting,
       split_command,
       Chaining::writes},
      {"reshard",
       "Go from any layout to any other, with no whole copy in between",
       {"reshard out/gpt2 --tp 3 -o out/gpt2-tp3"},
       splitting,
       split_command,
       Chaining::writes},
      {"merge",
       "Join the ranks into a Hugging Face folder",
       {"merge out/gpt2-tp3 -o out/whole"},
       model + writing + Keys{"family"},
       merge_command,
       Chaining::writes},
      {"check",
       "Check checksums, coverage and replicas, or compare two checkpoints",
       {"check out/gpt2", "check out/gpt2 --against openai-community/gpt2"},
       model + Keys{"against", "replicas", "family", "adapter", "output.dtype", "output.dequantise"},
       check_command,
       Chaining::compares},
      {"forward",
       "Run the ranks on the CPU, and write the logits",
       {"forward out/gpt2 --input ids.safetensors --generate 20 -o out.safetensors"},
       model + layout + activations +
           Keys{"adapter", "input", "generate", "output.path", "output.force", "output.sync", "runtime"},
       forward_command},
      {"verify",
       "Show that the ranks compute what the whole model does",
       {"verify openai-community/gpt2 --tp 4 --pp 2", "verify out/gpt2 --against openai-community/gpt2"},
       model + layout + activations +
           Keys{"adapter", "against", "expect", "input", "module", "batch", "seq", "runtime"},
       verify_command,
       Chaining::compares},
      {"propagate",
       "Answer questions about ops' sharding rules, one JSON request a line",
       {"propagate < requests.jsonl"},
       {},
       propagate_command},
      {"balance",
       "Choose each pipeline stage's layers, and which of them to recompute",
       {"balance configs/balance-layers.json --pp 4 --vpp 2 --micro-batches 8 --memory 40GB -o plan.json",
        "balance configs/balance-layers.json --pp 4 --micro-batches 8 --memory 58GiB --score train.yaml --export "
        "mindformers --svg step.svg",
        "balance meta-llama/Llama-3.1-70B --gpu H100-80GB --tp 8 --pp 4 --seq 8k --micro-batches 16",
        "balance --calibrate dry-runs.yaml -o layers.json"},
       keys_below("balance") + training + reporting,
       balance_command},
      {"estimate",
       "Say whether a layout fits, and how long a training step takes",
       {"estimate meta-llama/Llama-3.1-70B --gpu H100-80GB --gpus 64 --tp 8 --pp 4 --seq 8k --global-batch 128 "
        "--sequence-parallel",
        "estimate meta-llama/Llama-3.1-70B --serve --gpu H200 --tp 2", "estimate --calibrate runs.csv -o ours.toml"},
       Keys{"model", "base", "state"} + training + Keys{"pipeline.layers", "pipeline.plan", "cluster.memory"} +
           keys_below("estimate") + reporting,
       estimate_command},
      {"search",
       "List the layouts that fit, fastest first; a layout flag pins that choice",
       {"search meta-llama/Llama-3.1-70B --gpu H100-80GB --gpus 64 --seq 8192 --global-batch 128",
        "search config.json --gpu B200 --gpus 16 --seq 32k --global-batch 32 --export torchtitan -o train.toml"},
       Keys{"model", "base", "state"} + training + Keys{"cluster.memory"} + keys_below("search") + reporting,
       search_command},
      {"plugins",
       "List what is loaded, from where, and what each registers",
       {"plugins --test --plugin build/libmy_layer.so"},
       {"plugins.test"},
       plugins_command},
  };
}

}  // namespace

std::vector<std::string_view> training_keys() {
  return {"cluster.gpu",
          "cluster.gpus",
          "seq",
          "training.global_batch",
          "training.micro_batch",
          "mesh.tp",
          "mesh.dp",
          "mesh.fsdp",
          "mesh.cp",
          "mesh.ep",
          "sequence_parallel",
          "training.zero",
          "training.recompute",
          "training.precision",
          "training.attention",
          "training.stack",
          "family"};
}

const std::vector<Command>& commands() {
  static const std::vector<Command> all = all_commands();
  return all;
}

const Command& command(const Data& name) {
  std::vector<std::string> names;
  for (const Command& command : commands()) {
    if (command.name == name.as_text()) return command;
    names.emplace_back(command.name);
  }
  throw Error(fmt::format("unknown command `{}`", name.as_text()),
              {.where = name.origin(), .works = suggest(name.as_text(), names)});
}

Data internal::describe_commands() {
  Data all;
  for (const Command& command : commands()) {
    Data described;
    for (const std::string_view key : command.options + Keys{"plugins.paths", "threads", "quiet", "json"}) {
      const Option& row = option(key);
      described.push({{"key", key},
                      {"flag", row.flag},
                      {"type", type_name(row.type)},
                      {"value_name", row.value_name},
                      {"help", row.help}});
    }
    all.set(command.name,
            {{"summary", command.summary}, {"examples", command.examples}, {"options", std::move(described)}});
  }
  return all;
}

}  // namespace shardwright
