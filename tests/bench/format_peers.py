"""For bench_formats.py: the tools that it races, and large files in the formats that Shardwright only reads."""

import os
import re
import sys
import time
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

RANKS = 8


def timed(work, *arguments, **options):
    start = time.perf_counter()
    work(*arguments, **options)
    print(f"{time.perf_counter() - start:.3f} s after imports")


def consolidate(source, out):
    from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files

    # As many files as we write, so that its threads have one each.
    names = sorted({name for path in source.glob("*.safetensors") for name in safe_open(path, "pt").keys()})  # noqa: SIM118
    files = {name: 1 + number % 2 for number, name in enumerate(names)}
    timed(consolidate_safetensors_files, str(source), str(out), files, num_threads=len(os.sched_getaffinity(0)))


def zero_to_fp32(source, out):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import huggingface_hub.serialization  # noqa: F401
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

    timed(convert_zero_checkpoint_to_fp32_state_dict, str(source), str(out), safe_serialization=True)


def tensors_of(model):
    return {name: tensor for path in sorted(model.glob("*.safetensors")) for name, tensor in load_file(path).items()}


def write_zero3(model, out):
    """Without moments, which neither side reads."""
    tensors = tensors_of(model)
    (out / "step").mkdir()
    (out / "latest").write_text("step")
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    for rank in range(RANKS):
        flat = torch.cat([tensor.view(RANKS, -1)[rank].float() for tensor in tensors.values()])
        stem = out / f"step/zero_pp_rank_{rank}_mp_rank_00"
        torch.save(
            {"module": {}, "buffer_names": [], "param_shapes": [shapes], "shared_params": {}}, f"{stem}_model_states.pt"
        )
        zero = {"zero_stage": 3, "partition_count": RANKS, "fp32_flat_groups": [flat]}
        torch.save({"optimizer_state_dict": zero}, f"{stem}_optim_states.pt")


def write_torch(model, out):
    torch.save(tensors_of(model), out / "pytorch_model.bin")


def write_fsdp(model, out):
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    tensors = tensors_of(model)
    for rank in range(RANKS):
        dist.init_process_group("fake", rank=rank, world_size=RANKS, store=FakeStore())
        mesh = init_device_mesh("cpu", (RANKS,))
        state = {
            name: DTensor.from_local(t.chunk(RANKS)[rank].clone(), mesh, [Shard(0)]) for name, t in tensors.items()
        }
        for shard in state.values():
            shard._spec.mesh = mesh  # torch caches specs, and takes the meshes of all ranks for equal.
        torch.save(state, out / f"model_world_size_{RANKS}_rank_{rank}.pt")
        dist.destroy_process_group()


def write_meta(model, out):
    """The rows stay as they are, which makes it another model that costs as much to convert."""
    names = {r"^model\.": "", "embed_tokens": "tok_embeddings", "lm_head": "output",
             r"self_attn\.(.)_proj": r"attention.w\1",
             "mlp.gate_proj": "feed_forward.w1", "mlp.down_proj": "feed_forward.w2", "mlp.up_proj": "feed_forward.w3",
             "input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}  # fmt: skip
    tensors = tensors_of(model)
    for rank in range(RANKS):
        state = {}
        for name, tensor in tensors.items():
            for old, new in names.items():
                name = re.sub(old, new, name)
            dim = 1 if name.endswith(("wo.weight", "w2.weight")) else 0
            state[name] = (
                tensor
                if tensor.ndim == 1
                else tensor.chunk(RANKS, dim)[rank].clone(memory_format=torch.contiguous_format)
            )
        torch.save(state, out / f"consolidated.{rank:02}.pth")


if __name__ == "__main__":
    Path(sys.argv[3]).mkdir()
    globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
