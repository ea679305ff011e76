#include "job/options.hpp"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace shardwright {
namespace {

std::vector<Option> all_options() {
  using enum OptionType;
  return {
      {"model", "MODEL", model, "", "a checkpoint's folder or file, or a name in the Hugging Face cache"},
      {"family", "--family", text, "NAME",
       "the architecture, if config.json names an unknown one; `none` for rules alone"},
      {"adapter", "--adapter", model, "MODEL", "a LoRA adapter: run beside the model, or folded into what is written"},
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
      {"generate", "--generate", count, "N", "go on for N tokens, greedily, and write output_ids"},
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
      {"patterns", "", other},
      {"rule", "", other},
      {"mutator", "", other},
      {"output.path", "-o,--output", path, "PATH", "where to write"},
      {"output.format", "--format", text, "NAME", "the format to write"},
      {"output.names", "--output-names", text, "NAMING", "write the tensors under a trainer's names"},
      {"output.dtype", "--dtype", text, "TYPE", "convert f32, bf16 and f16 tensors to one of these"},
      {"output.dequantise", "--dequantise,--dequantize", flag, "", "write quantised weights as plain floats"},
      {"output.max_file_size", "--max-file-size", other, "SIZE",
       "start a new file at this size (default: 1GB to 5GB, by the model's)"},
      {"output.only_ranks", "--only-ranks", other, "RANKS", "write only these ranks' files, such as 0-3"},
      {"output.force", "--force", flag, "", "replace an existing checkpoint or file, once the new one is on disk"},
      {"output.sync", "--no-sync", flag, "", "do not wait for the disk; a power cut may then lose the output"},
      {"balance.layers", "LAYERS", path, "", "a JSON file with each layer's time and memory; with --gpu, a model"},
      {"balance.micro_batches", "--micro-batches", count, "N", "micro-batches in a step"},
      {"balance.memory", "--memory", other, "SIZE", "the limit for each stage: a number of MB, or such as 80GB"},
      {"balance.constant_memory", "--constant-memory", other, "SIZE", "what each stage holds besides its layers"},
      {"balance.schedule", "--schedule", text, "NAME", "one that `plugins` lists (default: 1f1b, or interleaved)"},
      {"balance.effort", "--effort", count, "N", "search N times as long (default: 1)"},
      {"balance.export", "--export", text, "TARGET",
       "the best plan that megatron or mindformers can run, in its terms"},
      {"balance.score", "--score", path, "FILE", "show your own plan beside ours: MindFormers YAML, or plan JSON"},
      {"balance.svg", "--svg", path, "FILE", "draw the timeline, and memory over time"},
      {"balance.average", "--average", paths, "FILE", "another profile of the same layers; may be repeated"},
      {"balance.twice_forward", "--twice-forward", flag, "", "take a plain backward as two forwards, as SAPP does"},
      {"balance.calibrate", "--calibrate", path, "FILE", "instead, fit layer sizes to this YAML of dry-run peaks"},
      {"cluster.gpu", "--gpu", model, "GPU", "A100-40GB, A100-80GB, H100-80GB, H200, B200, or a TOML file"},
      {"cluster.gpus", "--gpus", count, "N", "GPUs in all: tp × pp × dp × cp"},
      {"cluster.memory", "--memory", other, "SIZE", "what each GPU has, if not what its file says: such as 72GiB"},
      {"training.stack", "--stack", model, "STACK", "the trainer's profile, by name or file (default: megatron)"},
      {"training.global_batch", "--global-batch", count, "N", "sequences in a step"},
      {"training.micro_batch", "--micro-batch", count, "N", "sequences in a micro-batch"},
      {"training.zero", "--zero", other, "STAGE",
       "0 to 3: over dp, cut nothing, the optimizer, gradients too, weights too"},
      {"training.recompute", "--recompute", text, "KIND", "none, selective or full"},
      {"training.precision", "--precision", text, "TYPE",
       "bf16 (the default) or fp8: of products, or of a served cache"},
      {"training.attention", "--attention", text, "KERNEL", "fused (the default), or plain, which stores the scores"},
      {"estimate.serve", "--serve", flag, "", "instead, weights and KV cache on each rank, and the tokens that fit"},
      {"estimate.table", "--table", path, "FILE", "instead, estimate each run of this CSV"},
      {"estimate.calibrate", "--calibrate", path, "FILE",
       "instead, fit a stack's profile to this CSV of measured runs"},
      {"search.top", "--top", count, "N", "layouts to list (default: 10)"},
      {"search.export", "--export", text, "TARGET",
       "keep to what megatron, mindformers or torchtitan runs; or toml, for split"},
      {"report", "--report", path, "FILE", "also write the answer as one HTML page"},
  };
}

}  // namespace

const std::vector<Option>& options() {
  static const std::vector<Option> all = all_options();
  return all;
}

const Option& option(std::string_view key) {
  const auto found = std::ranges::find(options(), key, &Option::key);
  if (found == options().end()) throw std::logic_error("no such option: " + std::string(key));
  return *found;
}

}  // namespace shardwright
