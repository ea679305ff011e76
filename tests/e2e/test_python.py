"""The Python package, on the library of this build."""

import gc
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from support import DATA, SANITIZED, llama, load, ranks, same, sw

if SANITIZED:
    pytest.skip("Python is not built with sanitizers", allow_module_level=True)
import shardwright

TABLE = "model.embed_tokens.weight"


def arrays(tensors):
    return {name: np.from_dlpack(tensor) for name, tensor in tensors.items()}


def read_bytes():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_commands_return_data_and_raise_on_errors():
    notes, done = [], []
    result = shardwright.split(DATA / "llama", Path("out"), tp=np.int64(3), sync=False, patterns={"embedding": "col"},
                               note=notes.append, progress=lambda *figures: done.append(figures))  # fmt: skip
    assert result["ranks"] == 3
    assert "uneven" in notes[0]
    assert done[-1][1] == done[-1][2] > 0
    assert ranks("out")[0][TABLE].shape == (131, 22)
    assert shardwright.verify("out", against=DATA / "llama")["ok"]
    assert not shardwright.check("out", against=DATA / "gpt2")["ok"]
    assert shardwright.inspect("out")["mesh"] == {"tp": 3}
    assert shardwright.propagate([{"rule": "add", "mesh": [2], "inputs": []}])[0]["error"]
    with pytest.raises(shardwright.Error, match="already exists"):
        shardwright.merge(DATA / "llama", "out")
    with pytest.raises(shardwright.Error, match="unknown key `tpp`"):
        shardwright.plan("out", tpp=2)


def test_every_command_is_a_function():
    listed = sw("--help").stdout.partition("Subcommands:")[2].partition("\n\n")[0]
    commands = {line.split()[0] for line in listed.splitlines() if line.strip()} - {"completion"}
    assert len(commands) >= 11
    assert commands <= set(shardwright.__all__)


def test_ctrl_c_stops_a_job_and_leaves_nothing():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("an older xdist has put this worker on a thread that gets no signals")
    llama()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.

    def interrupt(_task, done, _total):
        if done == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            threading.Event().wait(0.3)

    with pytest.raises(KeyboardInterrupt):
        shardwright.split("model", "out", tp=2, progress=interrupt)
    with pytest.raises(ZeroDivisionError):
        shardwright.split("model", "out", tp=2, progress=lambda *_: 1 / 0)
    assert os.listdir() == ["model"]


@pytest.mark.parametrize("stored", [[], ["--tp", 2, "--fsdp", 3], ["--tp", 3, "--pp", 2]])
def test_a_rank_loads_from_any_layout_as_split_would_write_it(stored):
    sw("split", DATA / "gpt2", *stored, "-o", "source", "--no-sync")
    sw("split", DATA / "gpt2", "--tp", 3, "--pp", 2, "-o", "expected", "--no-sync")
    shards = shardwright.Shards("source", tp=3, pp=2)
    for rank, expected in enumerate(ranks("expected")):
        got = arrays(shards.load(rank))
        gc.collect()
        assert got.keys() == expected.keys()
        assert all(same(got[name], tensor) for name, tensor in expected.items())


@pytest.mark.parametrize(("source", "factor"), [("model", 1), ("four", 1), ("eight", 1), ("out", 2)])
def test_loading_reads_only_what_the_rank_needs_and_the_rest_of_its_checksums(source, factor):
    llama(hidden=512, head_dim=128, kv_heads=4, width=1024)
    for folder, layout in (("out", ("--tp", 2)), ("four", ("--tp", 4)), ("eight", ("--tp", 4, "--fsdp", 2))):
        sw("split", "model", *layout, "-o", folder, "--no-sync")
    shards = shardwright.Shards(source, tp=4)
    before = read_bytes()
    loaded = sum(tensor.nbytes for tensor in shards.load(1).values())
    assert loaded <= read_bytes() - before < 1.01 * factor * loaded


def test_buffers_that_the_caller_owns_are_filled_or_refused():
    whole = llama()
    shards = shardwright.Shards("model", tp=2)
    mine, raw = np.zeros((32, 32), np.float32), bytearray(128)
    shards.load_into(1, {TABLE: mine, "model.norm.weight": raw})
    assert same(mine, whole[TABLE][32:])
    assert raw == whole["model.norm.weight"].tobytes()
    wrong = {"must be F32": mine.astype(np.int32), "not F32 .16, 64": mine.reshape(16, 64), "not contiguous": mine.T,
             "read-only": bytes(4096), "has 5 bytes": bytearray(5), "neither": [1.0]}  # fmt: skip
    for says, buffer in wrong.items():
        with pytest.raises(shardwright.Error, match=says):
            shards.load_into(1, {TABLE: buffer})
    with pytest.raises(shardwright.Error, match="did you mean"):
        shards.load_into(1, {TABLE + "s": mine})
    with pytest.raises(shardwright.Error, match="no rank 2"):
        shards.load(2)


def test_tensors_in_memory_are_cut_and_joined():
    whole = load(DATA / "gpt2/model.safetensors")
    shards, name = shardwright.Shards(DATA / "gpt2/config.json", tp=2, pp=2), "transformer.h.3.attn.c_attn.bias"
    parts = [None, None, *(shards.cut(name, rank, whole[name]) for rank in (2, 3))]
    assert same(np.from_dlpack(parts[3]), whole[name].reshape(3, 2, 32)[:, 1].ravel())
    assert same(np.from_dlpack(shards.join(name, parts)), whole[name])


def test_ranks_saved_one_by_one_make_a_checkpoint():
    whole = llama(tied=True)
    shards = shardwright.Shards("model", tp=3, pp=2)
    changed = [{name: 2 * array for name, array in arrays(shards.load(rank)).items()} for rank in range(6)]
    for rank in range(5):
        shards.save(rank, changed[rank], "out", tag="step 1")
    with pytest.raises(shardwright.Error, match="another job"):
        shards.save(5, changed[5], "out", tag="step 2")
    with pytest.raises(shardwright.Error, match="without its shard"):
        shards.save(5, {TABLE: changed[5][TABLE]}, "out", tag="step 1")
    shards.save(5, changed[5], "out", tag="step 1")
    sw("merge", "out", "-o", "whole")
    assert all(same(tensor, 2 * whole[name]) for name, tensor in load("whole/model.safetensors").items())
    assert Path("whole/config.json").exists()


def test_torch_shares_bf16_without_a_copy_and_lends_its_own(peers):
    import torch
    from safetensors.torch import load_file

    expected = {k: v for path in (DATA / "llama").glob("*.safetensors") for k, v in load_file(path).items()}[TABLE][66:]
    shards = shardwright.Shards(DATA / "llama", tp=2)
    tensor = shards.load(1)[TABLE]
    shared = torch.from_dlpack(tensor)
    assert torch.equal(shared, expected)
    shared.zero_()
    assert not any(tensor.bytes())
    shards.load_into(1, {TABLE: shared})
    assert torch.equal(torch.from_dlpack(tensor), expected)
    with pytest.raises(shardwright.Error, match="not F16"):
        shards.load_into(1, {TABLE: shared.half()})
