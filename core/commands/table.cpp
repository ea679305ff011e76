// Each command's summary, examples and options.
#include <fmt/format.h>

#include <shardwright/text.hpp>

#include "commands/commands.hpp"
#include "commands/describe.hpp"
#include "registry/ledger.hpp"
#include "settings/options.hpp"

namespace shardwright {
namespace {

using Keys = std::vector<std::string>;

Keys operator+(Keys a, const Keys& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

std::string_view type_name(OptionType type) {
  switch (type) {
    case OptionType::count:
      return "count";
    case OptionType::numbers:
      return "numbers";
    case OptionType::real:
      return "real";
    case OptionType::flag:
      return "flag";
    case OptionType::toggle:
      return "toggle";
    case OptionType::path:
    case OptionType::output:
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

Keys model_keys() {
  return {"model",        "base",           "state",         "names",       "weights_only", "set",
          "trim_vocab",   "drop",           "keep",          "allow_key",   "follow_links", "assume_complete",
          "adapter_only", "adapter_config", "adapter_alpha", "adapter_name"};
}

Keys layout_keys() {
  return {"mesh.tp", "mesh.pp",         "mesh.vpp",      "mesh.ep",       "mesh.fsdp",
          "mesh.dp", "pipeline.layers", "pipeline.plan", "strategy.name", "family"};
}

struct CommandRow {
  std::string name;
  std::string summary;
  std::vector<std::string> examples;
  Keys takes;
  /// Null for `run`, which is the Job's own work.
  Result (*run)(const Context&);
  Chaining chaining = Chaining::reads;
};

class HostCommand final : public Command {
 public:
  explicit HostCommand(CommandRow row) : row_(std::move(row)) {}

  Usage usage() const override { return {row_.summary, row_.examples, row_.takes}; }
  Result run(const Session& session) const override {
    if (row_.run == nullptr) throw Error("`run` cannot be a step");
    return row_.run(session.context());
  }
  Chaining chaining() const { return row_.chaining; }

 private:
  CommandRow row_;
};

std::vector<CommandRow> all_commands() {
  const Keys model = model_keys();
  const Keys layout = layout_keys();
  const Keys writing{
      "output.path",          "output.format",    "output.names", "output.dtype", "output.dequantise", "adapter",
      "output.max_file_size", "output.force",     "output.sync",  "replicas",     "runtime",           "like",
      "output.quantise",      "output.keep_plain"};
  const Keys activations{"mesh.cp", "sequence_parallel"};
  const Keys splitting = model + layout + writing + Keys{"output.only_ranks"};
  return {
      {"run",
       "Run the steps that a job file lists",
       {"run configs/demo.toml", "run job.toml --tp 8 --force"},
       Keys(model.begin() + 1, model.end()) + layout + writing + Keys{"output.only_ranks"},
       nullptr},
      {"inspect",
       "Show a checkpoint's format, family, layout and module tree",
       {"inspect models/base"},
       model + Keys{"family"},
       inspect_command},
      {"plan",
       "Show how each tensor would be cut, the bytes on each rank, and the collectives",
       {"plan models/base --tp 4 --pp 2", "plan config.json --tp 8 --pp 4 --training"},
       model + layout + activations +
           Keys{"batch", "seq", "why", "gradients", "output.dtype", "output.dequantise", "adapter", "report",
                "output.force"},
       plan_command},
      {"split",
       "Write one file for each rank",
       {"split models/base --tp 4 --pp 2 -o out/ranks"},
       splitting,
       split_command,
       Chaining::writes},
      {"reshard",
       "Go from any layout to any other, with no whole copy in between",
       {"reshard out/ranks --tp 3 -o out/tp3"},
       splitting,
       split_command,
       Chaining::writes},
      {"merge",
       "Join the ranks into a whole model",
       {"merge out/tp3 -o out/whole", "merge runs/grpo --like models/release-fp8 -o out/served"},
       model + writing + Keys{"family"},
       merge_command,
       Chaining::writes},
      {"check",
       "Check checksums, coverage and replicas, or compare two checkpoints",
       {"check out/ranks", "check out/ranks --against models/base"},
       model + Keys{"against", "replicas", "family", "adapter", "output.dtype", "output.dequantise", "like",
                    "output.quantise", "output.keep_plain"},
       check_command,
       Chaining::compares},
      {"forward",
       "Run the ranks on the CPU, and write the logits or generate text",
       {"forward out/ranks --input ids.safetensors --generate 20 -o out.safetensors"},
       model + layout + activations +
           Keys{"adapter", "input", "prompt", "generate", "output.path", "output.force", "output.sync", "runtime"},
       forward_command},
      {"verify",
       "Show that the ranks compute what the whole model does",
       {"verify models/base --tp 4 --pp 2", "verify out/ranks --against models/base"},
       model + layout + activations +
           Keys{"adapter", "against", "expect", "input", "module", "batch", "seq", "generate", "runtime"},
       verify_command,
       Chaining::compares},
      {"propagate",
       "Answer questions about ops' sharding rules, one JSON request a line",
       {"propagate < requests.jsonl"},
       {},
       propagate_command},
      {"plugins",
       "List what is loaded, from where, and what each registers",
       {"plugins --test --plugin build/libmy_layer.so"},
       {"plugins.test"},
       plugins_command},
  };
}

}  // namespace

std::vector<std::string> model_and_layout_keys() { return model_keys() + layout_keys(); }

Chaining chaining_of(const Command& command) {
  const auto* own = dynamic_cast<const HostCommand*>(&command);
  return own != nullptr ? own->chaining() : Chaining::reads;
}

void register_commands(Registry& registry) {
  for (const CommandRow& row : all_commands()) registry.add<HostCommand>(row.name, row);
}

Data internal::describe_commands(const Registry& registry) {
  Data all;
  const std::vector<std::string> names = registry.names<Command>();
  // In the order in which they were registered.
  for (const Ledger::Claim& claim : Ledger::of(registry).claims()) {
    if (claim.category != Command::category || !contains(names, claim.name)) continue;
    const Usage usage = checked_usage(registry, claim.name);
    Data options;
    for (const Option& row : usage.options) {
      if (row.flag.empty()) continue;
      options.push({{"key", row.key},
                    {"flag", row.flag},
                    {"type", type_name(row.type)},
                    {"value_name", row.value_name},
                    {"help", row.help}});
    }
    all.set(claim.name, {{"summary", usage.summary}, {"examples", usage.examples}, {"options", std::move(options)}});
  }
  return all;
}

Data internal::describe_run() {
  Registry registry;
  const CommandRow row = all_commands().front();
  registry.add<HostCommand>(row.name, row);
  Ledger::end_shipped(registry);
  return describe_commands(registry)[row.name];
}

}  // namespace shardwright
