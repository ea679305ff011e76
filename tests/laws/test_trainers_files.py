"""Trainers' files are known by their names, show that they are whole, and have all that they hold accounted for."""

import json
import os
from argparse import Namespace

import numpy as np
import pytest
from archives import as_views, torch_load, torch_save
from judging import computes, copy_of, merged, written_by
from support import all_raw, load, refused, same, save, sw
from trained import LOGITS, base, converted, megatron


def test_torch_dist_without_its_metadata_json_is_known_by_its_names():
    folder = megatron("dist")
    (folder / "iter_0000007/metadata.json").unlink()
    left_out = converted(folder)[1]["left_out"]
    assert computes("merged", LOGITS)
    assert sorted(os.listdir("merged")) == ["config.json", "model.safetensors"]
    assert {"rng_state", "common.pt", "decoder.layers.mlp.linear_fc1._extra_state"} <= left_out
    assert any(name.startswith("optimizer.distributed") for name in left_out)
    (folder / "iter_0000007/common.pt").unlink()
    refused("merge", folder, "-o", "out", says=["--base"])
    converted(folder, "--base", base(), "--trim-vocab", 37)
    assert computes("merged", LOGITS)


def fsdp_dtensor_state(**arguments):
    """The judge's Llama as Megatron's FSDP names it: layers numbered, and gate and up apart."""
    folder = megatron("dist", **arguments)
    merged(folder, "--names", "stored")
    model = {}
    for name, values in load("merged/model.safetensors").items():
        stacked = name.startswith("decoder.layers.")
        for layer, one in enumerate(values if stacked else [values]):
            key = "module." + name.replace("layers.", f"layers.{layer}.")
            is_gated = key.endswith("linear_fc1.weight")
            model |= dict(zip((key + "_w", key + "_v"), np.split(one, 2), strict=True)) if is_gated else {key: one}
    moments = {"module." + name: {"exp_avg": -values} for name, values in model.items()}
    stored = torch_load(next(folder.glob("*/common.pt")))["args"]
    return {"args": stored, "iteration": 7, "model": model, "optimizer": {"state": moments}}


def test_fsdp_dtensor_is_known_by_its_names(peers):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.utils._pytree import tree_map_only

    for name, arguments in {"plain": {}, "centred": {"apply_layernorm_1p": True}}.items():
        state = tree_map_only(np.ndarray, torch.tensor, fsdp_dtensor_state(**arguments))
        dcp.save(state, checkpoint_id=f"{name}/iter_0000007", no_dist=True)
    converted("plain")
    assert computes("merged", LOGITS)
    assert all_raw("merged") == merged(written_by("megatron") / "llama/dist")[0]
    refused("merge", "centred", "--base", base(), "-o", "out", says=["--apply-layernorm-1p"])


def test_a_nested_dcp_with_megatrons_names_gives_its_arguments():
    state = fsdp_dtensor_state()
    torch_save("state.pt", as_views(state | {"args": Namespace(**vars(state["args"]))}))
    sw("split", "state.pt", "--fsdp", 2, "--format", "dcp", "-o", "nested", "--no-sync")
    converted("nested")
    assert computes("merged", LOGITS)


def test_one_ranks_file_stands_for_its_step():
    converted(written_by("megatron") / "llama/legacy/iter_0000007/mp_rank_01_000/model_optim_rng.pt")
    assert computes("merged", LOGITS)


def save_shards(rows, ranks, present):
    """Tensors of these many rows, as torch's chunks. Returns them."""
    tensors = {f"w{size}": np.arange(size * 2, dtype=np.float32).reshape(size, 2) for size in rows}
    for rank in range(present):
        starts = {name: rank * -(-len(values) // ranks) for name, values in tensors.items()}
        held = {name: values[starts[name] :][: -(-len(values) // ranks)] for name, values in tensors.items()}
        info = json.dumps({name: {"saved_offsets": [start, 0]} for name, start in starts.items()})
        save(f"dcp/shard-{rank + 1:05}-model-00001-of-00001.safetensors", held, {"DCP_SHARDING_INFO": info})
    return tensors


# 5 rows end on the third of four ranks, and so show nothing.
@pytest.mark.parametrize(("rows", "ranks", "present"), [([8], 2, 1), ([8], 2, 2), ([5, 8], 4, 3)])
def test_shards_that_cannot_show_their_last_rank_need_the_users_word(rows, ranks, present):
    save_shards(rows, ranks, present)
    refused("merge", "dcp", "-o", "out", says=["--assume-complete"])
    assert merged("dcp", "--assume-complete")[0]["w8"][1] == (8 * present // ranks, 2)


def test_a_short_last_chunk_shows_that_the_shards_are_whole():
    tensors = save_shards([7, 8], 2, 2)
    save("dcp/model-mtp.safetensors", {"mtp.weight": np.ones(2, np.float32)})
    merged("dcp")
    assert all(same(load("merged/model.safetensors")[name], tensors[name]) for name in tensors)


def test_rank_files_without_a_count_need_the_users_word():
    folder = copy_of(written_by("sat") / "decoder")
    arguments = json.loads((folder / "model_config.json").read_text())
    del arguments["model_parallel_size"]
    (folder / "model_config.json").write_text(json.dumps(arguments))
    refused("merge", folder, "-o", "out", says=["how many ranks", "--assume-complete"])


def test_weights_that_a_script_saved_beside_the_model_stop_a_merge():
    folder = megatron()
    for path in folder.glob("iter_*/*/*.pt"):
        state = torch_load(path) | {"projector": {"weight": np.ones(3, np.float32)}, "epoch": 3}
        torch_save(path, as_views(state))
    refused("merge", folder, "-o", "out", says=["projector", "--drop"])
    assert {"projector", "epoch"} <= converted(folder, "--drop", "projector")[1]["left_out"]


def test_an_unknown_tensor_stops_a_merge_inside_a_block_and_is_carried_outside():
    folder = megatron()
    extra = {"decoder.layers.0.mlp.gamma": np.ones(3, np.float32), "value_head.weight": np.ones(2, np.float32)}
    for path in folder.glob("iter_*/mp_rank_*_000/*.pt"):
        state = torch_load(path)
        state["model0"] |= extra
        torch_save(path, as_views(state))
    refused("merge", folder, "-o", "out", says=["mlp.gamma", "part of a block", "--names stored"])
    assert extra.keys() <= merged(folder, "--names", "stored")[0].keys()
    assert merged(folder, "--drop", "decoder.layers.0.mlp.gamma")[0].keys() & extra.keys() == {"value_head.weight"}


def test_one_file_of_a_tensor_parallel_deepspeed_run_is_no_model():
    module = {"layer.weight": np.ones((2, 2), np.float32)}
    torch_save("step/mp_rank_00_model_states.pt", as_views({"module": module, "mp_world_size": 2}))
    refused("merge", "step", "-o", "out", says=["2 tensor-parallel ranks"])
