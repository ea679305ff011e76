"""Casting rounds as torch does; every other dtype is copied as it is."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import DATA, all_raw, llama, load, load_raw, merges_to, refused, same, save, save_raw, sw, write

HALVES = np.arange(65536, dtype=np.uint16)
# Every high half, with the low halves at which rounding turns. The odd length leaves a tail for the scalar code.
LOWS = np.array([0, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xF000], np.uint32)
SINGLES = ((HALVES.astype(np.uint32)[:, None] << 16) | LOWS).ravel()[5:].view(np.float32)
INPUTS = {"f32": SINGLES, "f16": HALVES.view(np.float16), "bf16": HALVES}


def widen(array):
    return (array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array.astype(np.float32)


def nearest_bf16(values):
    """By comparing distances to both neighbours, not by the usual bit trick."""
    down = (values.view(np.uint32) >> 16).astype(np.uint16)
    low, high = (np.abs(widen(bits)).astype(np.float64) for bits in (down, down + np.uint16(1)))
    high[np.isinf(high)] = 2.0**128
    below, above = np.abs(values) - low, high - np.abs(values)
    return down + ((above < below) | ((above == below) & (down % 2 == 1)))


def narrowed(values, dtype):
    return {"f32": lambda v: v, "bf16": nearest_bf16, "f16": lambda v: v.astype(np.float16)}[dtype](widen(values))


def within_range(dtype):
    """The inputs, without the finite values that would become infinite."""
    return {k: v[~(np.isfinite(widen(v)) & np.isinf(widen(narrowed(v, dtype))))] for k, v in INPUTS.items()}


def converted(inputs, dtype):
    save("in.safetensors", inputs)
    sw("merge", "in.safetensors", "--dtype", dtype, "-o", "out")
    return load("out/model.safetensors")


def agree(got, expected, source):
    nan = np.isnan(widen(source))
    return same(got[~nan], expected[~nan]) and np.isnan(widen(got)[nan]).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
def test_rounding_is_to_nearest_even(dtype):
    inputs = within_range(dtype)
    for name, got in converted(inputs, dtype).items():
        assert agree(got, narrowed(inputs[name], dtype), inputs[name]), name


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_rounding_is_torchs(peers, dtype):
    import torch
    from safetensors.torch import load_file

    inputs = within_range(dtype.replace("loat", ""))
    for name, got in converted(inputs, dtype).items():
        expected = load_file("in.safetensors")[name].to(getattr(torch, dtype))
        assert agree(got, expected.view(torch.uint8).numpy().view(got.dtype), inputs[name]), name


def test_a_cast_keeps_infinities_updates_the_config_and_leaves_other_types_alone():
    others = {"ids": np.arange(5) << 40, "exact": np.array([0.1]), "mask": np.array([True, False])}
    big = np.array([65519, -65519, np.inf, np.nan] * 3, np.float32)
    llama(change=lambda tensors: tensors.update(others, big=big), note="é\n", limit=float("inf"))
    sw("split", "model", "--tp", 2, "--dtype", "FP16", "-o", "out")
    shard = load("out/rank-00001.safetensors")
    assert same(shard["big"], big.astype(np.float16))
    assert all(same(shard[name], tensor) for name, tensor in others.items())
    assert shard["lm_head.weight"].dtype == np.float16
    before, after = (json.loads(Path(folder, "config.json").read_text()) for folder in ("model", "out"))
    assert after == before | {"torch_dtype": "float16"}
    sw("check", "out")
    refused("split", "model", "--dtype", "int8", "-o", "no", says=["f32, bf16 or f16"])


def test_a_job_that_casts_is_checked_against_the_rounded_source():
    job = f'model = "{DATA}/gpt2"\nsteps = ["split", "check"]\nmesh.tp = 2\n[output]\npath = "out"\ndtype = "bf16"'
    sw("run", write("job.toml", job))
    assert "BF16 against F32" in sw("check", "out", "--against", DATA / "gpt2", status=1).stdout


BITS = {"F64": 64, "I64": 64, "U64": 64, "C64": 64, "F32": 32, "I32": 32, "U32": 32, "F16": 16, "BF16": 16, "I16": 16,
        "U16": 16, "BOOL": 8, "I8": 8, "U8": 8, "F8_E4M3": 8, "F8_E5M2": 8, "F8_E8M0": 8, "F8_E4M3FNUZ": 8,
        "F8_E5M2FNUZ": 8, "F6_E2M3": 6, "F6_E3M2": 6, "F4": 4}  # fmt: skip
ROW_RULE = '[[rule]]\nmatch = "*"\nkind = "linear"\nmode = "row"'


def test_every_dtype_is_cut_as_bytes():
    random = np.random.default_rng(0)
    entries = {f"{dtype}.weight": (dtype, (3, 16), random.bytes(6 * bits)) for dtype, bits in BITS.items()}
    odd = {"scalar": ("F32", (), bytes(range(4))), "empty": ("F16", (0, 3), b""), "nibbles": ("F4", (2, 3), b"abc")}
    save_raw("model/model.safetensors", entries | odd, {"source": "a note"})
    sw("split", "model", "--tp", 2, "--config", write("job.toml", ROW_RULE), "-o", "out")
    shard = load_raw("out/rank-00001.safetensors")
    for name, (dtype, _, raw) in entries.items():
        assert shard[name] == (dtype, (3, 8), np.frombuffer(raw, np.uint8).reshape(3, 2, -1)[:, 1].tobytes())
    assert merges_to("out")
    assert b'"source":"a note"' in Path("merged/model.safetensors").read_bytes()


def test_a_cut_inside_a_byte_is_refused():
    save_raw("model/model.safetensors", {"fc.weight": ("F4", (2, 6), bytes(range(6)))})
    job = write("job.toml", ROW_RULE)
    refused("split", "model", "--tp", 2, "--config", job, "-o", "out", says=["fc.weight", "inside a byte", "tp = 1, 3"])
    sw("split", "model", "--tp", 3, "--config", job, "-o", "out")
    assert load_raw("out/rank-00002.safetensors")["fc.weight"][2] == bytes([2, 5])


def test_tensors_of_many_bands_are_cut_and_joined():
    random = np.random.default_rng(1)
    whole = {"a.weight": random.random((2051, 1027), np.float32), "b.weight": random.random((2, 1_300_001), np.float32)}
    save("model/model.safetensors", whole)
    sw("split", "model", "--tp", 3, "--fsdp", 2, "--config", write("job.toml", ROW_RULE), "-o", "out", "--threads", 5)
    shard = load("out/rank-00004.safetensors")
    assert same(shard["a.weight"], whole["a.weight"][1026:, 343:686])
    assert same(shard["b.weight"], whole["b.weight"][1:, 433_334:866_668])
    sw("reshard", "out", "--tp", 7, "-o", "again", "--threads", 3)
    sw("merge", "again", "-o", "whole")
    assert all_raw("whole") == all_raw("model")
