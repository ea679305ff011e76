#include "megatron.hpp"

#include <shardwright/plugin.hpp>

namespace shardwright::megatron {

Data arguments_in(const Value& state) {
  Data arguments = pickle::to_data(state["args"]);
  if (!arguments.is_table()) return {};
  arguments.set("iteration", pickle::to_data(state["iteration"]));
  return arguments;
}

opcodes::Code release_arguments(const Checkpoint& output) {
  Data arguments = output.provenance->arguments;
  arguments.set("iteration", 0);
  // A naming leaves out nulls, and a config that is built without this one takes a rank of 512.
  if (arguments.flag("multi_latent_attention") && !arguments.has("q_lora_rank")) arguments.set("q_lora_rank", {});
  return opcodes::instance(opcodes::global("argparse", "Namespace"), opcodes::of(arguments));
}

Location dcp_folder(const Location& path) {
  return path.filename() == distcp::metadata_name ? absolute(path).parent_path() : path;
}

Names names_in(const Location& folder) {
  constexpr std::string_view projection = ".self_attention.linear_proj.weight";
  constexpr std::string_view other_projection = ".self_attention.out_proj.weight";
  constexpr std::string_view table = "embedding.word_embeddings.weight";
  constexpr std::string_view wrapped = "model.module.";
  constexpr std::string_view nested_table = "model.embedding.word_embeddings.weight";
  constexpr std::string_view inner_table = "language_model.embedding.";
  constexpr std::string_view nested_inner_table = "model.language_model.embedding.";
  const auto found = distcp::mentioned(
      folder, {projection, other_projection, table, wrapped, nested_table, inner_table, nested_inner_table});
  if ((!found.contains(projection) && !found.contains(other_projection)) || !found.contains(table))
    return Names::foreign;
  const bool is_nested = found.contains(wrapped) || found.contains(nested_inner_table) ||
                         (found.contains(nested_table) && !found.contains(inner_table));
  return is_nested ? Names::nested : Names::flat;
}

bool passes_over(Gatherer& gatherer, const std::string& name) {
  const std::string key = name.substr(0, name.find('/'));
  if (has_part(name, "_extra_state")) {
    gatherer.leave_out(key, "a layer's scaling history for FP8 training, which training builds anew");
  } else if (name.starts_with("rng_state") || name.starts_with("rerun_state")) {
    gatherer.leave_out(key.substr(0, key.find('.')), why_random_state);
  } else if (has_part(name, "optimizer.distributed.")) {
    gatherer.leave_out(key,
                       "the optimizer's state cannot be carried over, since it lies in dp_reshardable buckets: save "
                       "with --dist-ckpt-optim-fully-reshardable, or resume with --no-load-optim");
  } else {
    return false;
  }
  return true;
}

void open_item(const Gatherer& gatherer, const StoredTensor& item, const std::function<void(const Value&)>& use,
               const AwaitTurn& await_turn) {
  if (item.pieces.empty()) return;
  const Piece& piece = item.pieces.front();
  torch::reading(gatherer.path_of(piece.file), [&] {
    const torch::Archive archive(gatherer.path_of(piece.file),
                                 Range{piece.offset_bytes, piece.offset_bytes + count(piece.region)}, await_turn);
    if (await_turn) await_turn();
    use(archive.root());
  });
}

}  // namespace shardwright::megatron

SHARDWRIGHT_PLUGIN("megatron", registry) {
  shardwright::megatron::add_torch_dist(registry);
  shardwright::megatron::add_nested_dcp(registry);
  shardwright::megatron::add_rank_files(registry);
}
