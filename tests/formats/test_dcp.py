"""torch's distributed checkpoints, and the files of DTensors that verl saves."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest
from judging import KEPT, computes, copy_of, judge, kept_and_fresh, merged, native_state, written_by
from support import (
    DATA,
    all_raw,
    contents,
    flip,
    llama,
    load,
    load_raw,
    offset_of,
    ranks,
    refused,
    same,
    save,
    sw,
    sw_json,
)


@kept_and_fresh
@pytest.mark.parametrize("name", ["dcp", "dcp_safetensors", "verl", "verl_grid"])
def test_what_fsdp2_saved_merges(age, name):
    folder = written_by("torch", age)
    tensors, notes = merged(folder / name, *["--assume-complete"] * (name == "dcp_safetensors"))
    assert tensors == all_raw(folder / "trained")
    assert ("optimizer (training state" in notes) == (name in ("dcp", "verl"))
    if name == "verl":
        assert "global_step_3/actor, the latest step" in notes and "random state" in notes
        assert sorted(os.listdir("merged")) == ["config.json", "model.safetensors"]


@kept_and_fresh
@pytest.mark.parametrize("name", ["dcp", "verl"])
def test_moments_take_their_parameters_cut(age, name):
    folder = written_by("torch", age)
    sw("split", folder / name, "--base", folder / "trained", "--tp", 2, "-o", "tp2")
    moments = load(folder / "moments.safetensors")
    for rank, held in enumerate(ranks("tp2")):
        for module, dim in (("self_attn.k_proj", 0), ("mlp.down_proj", 1)):
            state = f"optimizer.state.model.layers.0.{module}.weight"
            assert same(held[f"{state}.exp_avg_sq"], np.split(moments[f"{state}.exp_avg_sq"], 2, dim)[rank])
            assert held[f"{state}.step"] == 3
    sw("reshard", "tp2", "--fsdp", 3, "--format", "dcp", "-o", "again")
    sw("check", "again", "--against", folder / name)
    state = native_state("again")
    assert all(same(state[key], values) for key, values in moments.items())
    assert merged("tp2")[0] == all_raw(folder / "trained")


def test_a_run_on_2_ranks_resumes_on_3():
    folder = written_by("torch", "fresh")
    sw("reshard", folder / "verl", "--fsdp", 3, "--format", "dcp", "-o", "dcp")
    judge("torch", "resume", "dcp", 3, "losses.json")
    unbroken = json.loads((folder / "losses.json").read_text())
    assert json.loads(Path("losses.json").read_text()) == pytest.approx(unbroken, rel=1e-5)


def test_a_merge_does_not_need_the_optimizers_files():
    actor = copy_of(written_by("torch") / "verl/global_step_3/actor")
    (actor / "optim_world_size_2_rank_1.pt").write_bytes(b"damaged")
    assert merged(actor)[0] == all_raw(written_by("torch") / "trained")
    refused("split", actor, "--format", "dcp", "-o", "out", says=["optim_world_size_2_rank_1.pt", "--weights-only"])
    assert not any(name.startswith("optimizer") for name in native_state(actor, "--weights-only"))


def test_torch_loads_ours_at_another_world_size(peers):
    llama(heads=14, head_dim=2, hidden=28, vocab=65, tied=True)
    jobs = {
        "overlapping": ("model", "--tp", 3, "--fsdp", 2, "--format", "dcp"),
        "strided": (DATA / "gpt2", "--tp", 2, "--pp", 2, "--format", "dcp"),
        "strided_safetensors": (DATA / "gpt2", "--tp", 4, "--format", "dcp-safetensors"),
        "dtypes": (KEPT / "samples/truth.safetensors", "--fsdp", 2, "--format", "dcp"),
        "native": (DATA / "llama", "--tp", 4, "--pp", 2),
    }
    for name, job in jobs.items():
        sw("split", *job, "-o", name)
    judge("torch", "load", 3, *jobs)
    for name, (source, *_) in jobs.items():
        expected = all_raw(source) if Path(source).is_dir() else load_raw(source)
        if name in ("overlapping", "strided"):
            expected["lm_head.weight"] = expected.get("model.embed_tokens.weight") or expected["transformer.wte.weight"]
        assert load_raw(f"{name}.safetensors") == expected


@pytest.mark.parametrize("name", ["dcp", "dcp-safetensors"])
@pytest.mark.parametrize("model", ["llama", "gpt2", "glm4_moe"])
def test_there_and_back_whatever_the_threads(name, model):
    layout = ("--tp", 2, "--pp", 2, "--fsdp", 3, "--format", name)
    for threads in (1, 3):
        sw("split", DATA / model, *layout, "--threads", threads, "-o", f"out{threads}")
    assert contents("out1") == contents("out3")
    assert sw_json("inspect", "out1")["format"] == name
    assert merged("out1")[0] == all_raw(DATA / model)


@pytest.mark.parametrize("name", ["dcp", "megatron"])
def test_several_machines_fill_one_folder(name):
    sw("split", DATA / "llama", "--tp", 2, "--format", name, "-o", "whole")
    for rank in (1, 0):
        sw("split", DATA / "llama", "--tp", 2, "--format", name, "--only-ranks", rank, "-o", "parts")
    assert contents("parts") == contents("whole")


@pytest.mark.parametrize(
    ("name", "file"),
    [("dcp", "__1_0.distcp"), ("verl_grid", "model_world_size_4_rank_2.pt"),
     ("dcp_safetensors", "shard-00001-model-00001-of-00001.safetensors")],
)  # fmt: skip
def test_a_missing_rank_is_named_with_a_tensor(name, file):
    (copy_of(written_by("torch") / name) / file).unlink()
    refused("merge", "copy", "-o", "out", says=[file, "missing", ".weight is not whole"])
    assert file in sw("check", "copy", status=1).stdout


def test_a_lost_last_shard_shows_against_the_config_or_in_our_own_files():
    folder = written_by("torch")
    (copy_of(folder / "dcp_safetensors") / "shard-00002-model-00001-of-00001.safetensors").unlink()
    refused("merge", "copy", "--base", folder / "trained", "-o", "out", says=["lm_head.weight has 19 rows"])
    sw("split", KEPT / "samples/truth.safetensors", "--fsdp", 3, "--format", "dcp-safetensors", "-o", "ours")
    os.remove(last := "ours/shard-00003-model-00001-of-00001.safetensors")
    refused("merge", "ours", "-o", "out", says=[Path(last).name, "missing"])


def test_damage_to_classic_dcp():
    folder = copy_of(KEPT / "samples/dcp_classic")
    whole = (folder / "__1_0.distcp").read_bytes()
    (folder / "__1_0.distcp").write_bytes(whole[:-2000])
    refused("merge", folder, "-o", "out", says=["__1_0.distcp", "truncated"])
    (folder / "__1_0.distcp").write_bytes(whole)
    metadata = (folder / ".metadata").read_bytes()
    (folder / ".metadata").write_bytes(metadata.replace(b"__1_0.distcp", b"../_0.distcp"))
    refused("merge", folder, "-o", "out", says=["could lead out"])
    (folder / ".metadata").unlink()
    refused("merge", folder, "-o", "out", says=[".metadata is missing", "hidden"])


def test_chunks_that_overlap():
    save("whole.safetensors", {"a.w": np.arange(2468, dtype=np.float32)})
    sw("split", "whole.safetensors", "--fsdp", 2, "--format", "dcp", "-o", "dcp")
    metadata = Path("dcp/.metadata").read_bytes()
    offset = b"offset%sctorch\nSize\n((J"
    for key in (offset % b"s", offset % b""):
        metadata = metadata.replace(key + struct.pack("<i", 1234), key + struct.pack("<i", 1200))
    Path("dcp/.metadata").write_bytes(metadata)
    refused("merge", "dcp", "-o", "out", says=["a.w", "__0_0.distcp", "__1_0.distcp", "overlap"])


@pytest.mark.parametrize(
    ("second", "says"), [(3, "no file holds the element [2, 0]"), (1, "disagree"), (0, "disagree")]
)
def test_gaps_and_overlaps_that_torchs_reader_takes(second, says):
    for name, offset in (("a", 0), ("b", second)):
        info = json.dumps({"w": {"saved_offsets": [offset, 0]}})
        save(f"dcp/{name}.safetensors", {"w": np.full((2, 3), ord(name), np.float32)}, {"DCP_SHARDING_INFO": info})
    refused("merge", "dcp", "--assume-complete", "-o", "out", says=["w: ", "a.safetensors", "b.safetensors", says])


def test_damaged_training_state_is_found_in_a_native_folder():
    sw("split", written_by("torch") / "dcp", "-o", "one")
    name = "optimizer.state.lm_head.weight.exp_avg"
    flip("one/rank-00000.safetensors", offset_of("one/rank-00000.safetensors", name))
    assert name in sw("check", "one", status=1).stdout
    refused("reshard", "one", "--format", "dcp", "-o", "out", says=[name, "checksum"])


@kept_and_fresh
@pytest.mark.parametrize("name", ["titan_plain", "titan_fused"])
def test_torchtitan(age, name):
    folder = written_by("torch", age)
    sw("merge", folder / "meta3", "-o", "base")
    tensors, notes = merged(folder / name)
    assert "tok_embeddings.weight" in tensors and "never guessed" in notes and "--base" in notes
    assert computes(folder / name, folder / "meta_logits.safetensors", "--base", "base")
    sw("check", folder / name, "--against", "base")

    state = native_state(folder / name, "--base", "base")
    query = "model.layers.0.self_attn.q_proj.weight"
    assert same(state[f"optimizer.state.{query}.exp_avg"], -state[query])
    # To be resumed, it must come back under its own names.
    sw("reshard", folder / name, "--base", "base", "--tp", 2, "--fsdp", 3, "--format", "dcp", "-o", "again")
    sw("check", "again", "--against", folder / name, "--names", "stored")


def test_writing_torchtitans_names():
    folder = written_by("torch")
    sw("split", folder / "meta3", "--tp", 2, "--format", "dcp", "--output-names", "torchtitan", "-o", "ours")
    assert merged("ours", "--names", "stored")[0] == merged(folder / "titan_fused")[0]
