"""megatron-core as the judge: its own GPTModel saves, loads and runs, over gloo and with its CUDA calls stubbed."""

import argparse
import contextlib
import dataclasses
import json
import multiprocessing
import shutil
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import IDS, main, on_ranks, run_uncompiled, save

run_uncompiled()
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda *_: None
torch.Tensor.cuda = lambda tensor: tensor
ones = torch.ones
torch.ones = lambda *sizes, device=None, **options: ones(*sizes, **options)

from megatron.core import dist_checkpointing, parallel_state, tensor_parallel  # noqa: E402
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor  # noqa: E402
from megatron.core.dist_checkpointing.optimizer import make_sharded_optimizer_tensor  # noqa: E402
from megatron.core.dist_checkpointing.strategies import filesystem_async  # noqa: E402
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec  # noqa: E402
from megatron.core.transformer import MLATransformerConfig, TransformerConfig, multi_latent_attention  # noqa: E402
from megatron.core.transformer.dot_product_attention import DotProductAttention  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402

# Undefined without Transformer Engine.
moe_utils.te_general_gemm = None
multi_latent_attention.TELinear = type("TELinear", (), {})
# Only Transformer Engine's attention takes the sizes that latent attention passes. This one finds them in the tensors.
set_up = DotProductAttention.__init__
DotProductAttention.__init__ = lambda *given, k_channels=None, v_channels=None, **options: set_up(*given, **options)
tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
# Each rank would otherwise start a second interpreter, and import torch again, to hold this queue.
filesystem_async._get_write_results_queue = lambda: multiprocessing.get_context("fork").Manager().Queue()
preload = filesystem_async.FileSystemWriterAsync.preload_tensors
filesystem_async.FileSystemWriterAsync.preload_tensors = staticmethod(lambda buckets, *_, **__: preload(buckets, False))

LLAMA = {"num_layers": 4, "hidden_size": 16, "ffn_hidden_size": 12, "num_attention_heads": 4, "kv_channels": 4,
         "group_query_attention": True, "num_query_groups": 2, "max_position_embeddings": 64, "vocab_size": 37,
         "make_vocab_size_divisible_by": 8, "position_embedding_type": "rope", "rotary_base": 500,
         "normalization": "RMSNorm", "norm_epsilon": 1e-3, "swiglu": True, "add_bias_linear": False,
         "untie_embeddings_and_output_weights": True}  # fmt: skip
MODELS = {
    "llama": LLAMA | {"use_rope_scaling": True, "rope_scaling_factor": 4.0},
    "qwen2": LLAMA | {"num_layers": 2, "add_qkv_bias": True, "untie_embeddings_and_output_weights": False,
                      "rotary_interleaved": True},
    "mixtral": LLAMA | {"num_layers": 2, "num_experts": 4, "moe_router_topk": 2, "ffn_hidden_size": 4},
    "gpt2": LLAMA | {"num_layers": 1, "position_embedding_type": "learned_absolute", "normalization": "LayerNorm",
                     "swiglu": False, "add_bias_linear": True, "group_query_attention": False, "num_query_groups": 1,
                     "untie_embeddings_and_output_weights": False, "max_position_embeddings": 8},
}  # fmt: skip
LAYOUTS = {
    "llama": {"tp": 2, "pp": 2, "vpp": 2},
    "qwen2": {"tp": 2, "pp": 2},
    "mixtral": {"tp": 2, "ep": 2},
    "gpt2": {"tp": 2},
}


def config_of(args, **layout):
    """As Megatron-LM's training script makes it: each field from the argument of its name, then a few from others."""
    is_latent = args.get("multi_latent_attention", False)
    assert is_latent or args.get("rope_type", "rope") == "rope", "only latent attention has another rope_type"
    kind = MLATransformerConfig if is_latent else TransformerConfig
    fields = {field.name: args[field.name] for field in dataclasses.fields(kind) if field.name in args}
    gelu = partial(torch.nn.functional.gelu, approximate="tanh" if args.get("bias_gelu_fusion") else "none")
    fields |= layout | {
        "num_query_groups": args["num_query_groups"] if args["group_query_attention"] else None,
        "layernorm_epsilon": args["norm_epsilon"], "gated_linear_unit": args["swiglu"],
        "activation_func": torch.nn.functional.silu if args["swiglu"] else gelu,
        "num_moe_experts": args.get("num_experts"), "pipeline_dtype": torch.float32, "bf16": False, "fp16": False,
        "use_cpu_initialization": True, "perform_initialization": False,
        "hidden_dropout": 0.0, "attention_dropout": 0.0,
    }  # fmt: skip
    config = kind(**fields)
    if args["position_embedding_type"] == "yarn":
        vars(config).update({f"yarn_{key}": args[key] for key in ("rotary_scaling_factor", "mscale", "mscale_all_dim")})
        vars(config).update({key: value for key, value in args.items() if key.startswith("yarn_")})
    return config


def spec_of(config, vp_stage):
    spec = get_gpt_decoder_block_spec(config, False, config.normalization, vp_stage=vp_stage)
    # The usual spec, Transformer Engine's, stores the latent norms with the projections that follow them.
    fused = {f"self_attention.{part}_layernorm.": f"self_attention.linear_{part}_up_proj.layer_norm_"
             for part in ("q", "kv")}  # fmt: skip
    for layer in spec.layer_specs if config.multi_latent_attention else []:
        layer.submodules.sharded_state_dict_keys_map = fused
    return spec


def build(args, tp=1, pp=1, vpp=None, ep=1):
    """This rank's chunks of the model."""
    parallel_state.initialize_model_parallel(tp, pp, vpp, expert_model_parallel_size=ep)
    config = config_of(args, tensor_model_parallel_size=tp, pipeline_model_parallel_size=pp,
                       virtual_pipeline_model_parallel_size=vpp, expert_model_parallel_size=ep)  # fmt: skip
    multiple = args["make_vocab_size_divisible_by"] * tp
    stage = parallel_state.get_pipeline_model_parallel_rank()
    return [
        GPTModel(
            config, spec_of(config, chunk if vpp else None),
            -(-args["vocab_size"] // multiple) * multiple, args["max_position_embeddings"],
            pre_process=stage == 0 and chunk == 0, post_process=stage == pp - 1 and chunk == (vpp or 1) - 1,
            parallel_output=False, share_embeddings_and_output_weights=not args["untie_embeddings_and_output_weights"],
            position_embedding_type=args["position_embedding_type"], rotary_base=args["rotary_base"],
            rope_scaling=args.get("use_rope_scaling", False), rope_scaling_factor=args.get("rope_scaling_factor", 8.0),
            rotary_percent=args.get("rotary_percent", 1.0), vp_stage=chunk if vpp else None,
            seq_len_interpolation_factor=args.get("rotary_seq_len_interpolation_factor"),
        ).eval()
        for chunk in range(vpp or 1)
    ]  # fmt: skip


def by_chunk(states):
    return {"model": states[0]} if len(states) == 1 else {f"model{i}": state for i, state in enumerate(states)}


def load_into(chunks, step):
    state = dist_checkpointing.load(by_chunk([chunk.sharded_state_dict() for chunk in chunks]), str(step))
    for key, chunk in by_chunk(chunks).items():
        chunk.load_state_dict(state[key])


def save_logits(model, args, path):
    mask = torch.ones(8, 8).triu(1).bool()[None, None]
    with torch.no_grad():
        logits = model(IDS, torch.arange(8)[None], mask)
    if dist.get_rank() == 0:
        save({"input_ids": IDS, "logits": logits[..., : args["vocab_size"]]}, path)


def write_whole(folder, args):
    (model,) = build(args)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.4)
    save_logits(model, args, folder / "logits.safetensors")
    (folder / "whole").mkdir()
    dist_checkpointing.save({"model": model.sharded_state_dict()}, str(folder / "whole"))


def write_cut(folder, args, layout, has_moments):
    """Megatron reshards its own whole model, then saves it both ways."""
    chunks = build(args, **layout)
    load_into(chunks, folder / "whole")
    tp, pp, ep = (layout.get(axis, 1) for axis in ("tp", "pp", "ep"))
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, "expert_model_parallel_size": ep}
    common = {
        "args": argparse.Namespace(**args, **sizes, params_dtype=torch.float32),
        "iteration": 7,
        "checkpoint_version": 3.0,
    }

    state = by_chunk([chunk.sharded_state_dict() for chunk in chunks])
    rank, world = dist.get_rank(), dist.get_world_size()
    state["rng_state"] = ShardedObject("rng_state", [rank], (world,), (rank,))
    if has_moments:
        state["optimizer"] = {
            "state": {name: make_sharded_optimizer_tensor(tensor, -tensor.data, "optimizer.state.exp_avg")
                      for name, tensor in state["model"].items() if "linear_qkv" in name and name.endswith("weight")},
            "param_groups": [{"lr": 0.25}],
        }  # fmt: skip
    else:
        key = "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.bucket_idx_0.exp_avg"
        state["optimizer"] = ShardedTensor.from_rank_offsets(key, torch.ones(3), (0, rank, world))
    step = folder / "dist/iter_0000007"
    step.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(state | common, str(step))

    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02}"
    name += f"_{parallel_state.get_pipeline_model_parallel_rank():03}" if pp > 1 else ""
    name += f"_{parallel_state.get_expert_model_parallel_rank():03}" if ep > 1 else ""
    (place := folder / "legacy/iter_0000007" / name).mkdir(parents=True)
    torch.save(
        by_chunk([chunk.state_dict_for_save_checkpoint() for chunk in chunks]) | common, place / "model_optim_rng.pt"
    )
    for kind in ("dist", "legacy"):
        (folder / kind / "latest_checkpointed_iteration.txt").write_text("7")


def write(folder):
    for name, args in MODELS.items():
        (place := Path(folder) / name).mkdir(parents=True)
        layout = LAYOUTS[name]
        on_ranks(1, write_whole, place, args)
        on_ranks(
            layout["tp"] * layout.get("pp", 1) * layout.get("ep", 1), write_cut, place, args, layout, name == "qwen2"
        )
        shutil.rmtree(place / "whole")


def run(layout, *steps):
    """Builds each model from the arguments that we stored, loads it at `layout`, and saves its logits beside it."""
    layout = json.loads(layout)

    def ran(step):
        args = vars(dist_checkpointing.load_common_state_dict(step)["args"])
        chunks = build(args, **layout)
        load_into(chunks, step)
        save_logits(chunks[0], args, Path(step).parent / "logits.out")

    for step in steps:
        on_ranks(layout.get("tp", 1), ran, step)


def fields(path):
    """Each field of the configs, with its default if that is a plain value."""
    defaults = {field.name: field.default for kind in (MLATransformerConfig, TransformerConfig)
                for field in dataclasses.fields(kind)}  # fmt: skip
    Path(path).write_text(json.dumps(defaults, default=lambda _: None))


if __name__ == "__main__":
    main(write, run, fields)
