"""What real quantisers wrote is read as they read it, cut, run, and put together again."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from judging import copy_of, written_by
from support import all_raw, load, logits, merges_to, sw, sw_json, write

IDS = np.arange(12).reshape(2, 6) * 5 % 16
# Those with a star are also kept in tests/data.
CASES = {
    "compressed_tensors": "int4_asym* int4_f16 int8_packed_asym int3_ragged* int_by_tensor int_by_block int8_static* "
    "int4_in_bytes fp8_cache fp8_ragged nvfp4 mxfp4* mxfp6* mxfp8 mixed* widths table_and_head experts_int4 "
    "experts_nvfp4* fp8_exponents fp8_stacked fp4_experts* "
    "fp4_experts_deepseek fp4_stacked* mxfp8_method",
    "auto_round": "asym4 asym3* asym5 gptqmodel by_module* mxfp4 mxfp8* nvfp4 fp8 fp8_static",
    "modelopt": "fp8_cache fp8_channel fp8_block int8_smoothed* int4 nvfp4 mxfp4 mxfp8 mixed* experts_nvfp4 "
    "stacked_nvfp4* stacked_fp8 stacked_channel",
}
ALL = [
    (age, judge, case.rstrip("*"))
    for judge, cases in CASES.items()
    for case in cases.split()
    for age in (("kept", "fresh") if case.endswith("*") else ("fresh",))
]


def cases(*, but=(), only=""):
    chosen = [one for one in ALL if only in ("", one[1]) and not any(word in "/".join(one[1:]) for word in but)]
    return pytest.mark.parametrize("model", chosen, ids="-".join, indirect=True)


@pytest.fixture
def model(request):
    age, judge, case = request.param
    return written_by(judge, age) / case


def as_f32(dtype, shape, raw):
    if dtype == "BF16":
        return (np.frombuffer(raw, "<u2").astype("<u4") << 16).view("<f4").reshape(shape)
    return np.frombuffer(raw, {"F32": "<f4", "F16": "<f2"}[dtype]).astype("<f4").reshape(shape)


def dequantises(model, original):
    expected = json.loads((original / "expected/weights.json").read_text())
    sw("merge", model, "--dequantise", "--dtype", expected["dtype"], "-o", "plain", "--force", "--no-sync")
    plain = all_raw("plain")
    digests = {name: hashlib.sha256(as_f32(*plain[name]) + 0).hexdigest()[:16] for name in expected["digests"]}
    return digests == expected["digests"]


@cases()
def test_the_weights_are_those_that_the_quantiser_reads(model):
    assert dequantises(model, model)
    elements = sum(int(np.prod(shape)) for _, shape, _ in all_raw("plain").values())
    assert sw_json("inspect", model)["parameters"] == elements
    assert sw_json("inspect", model, "--family", "none")["parameters"] == elements


@cases()
def test_the_cut_model_computes_the_same_and_merges_to_the_same_bytes(model):
    sw("merge", model, "--dequantise", "--dtype", "f32", "-o", "plain", "--no-sync")
    expected, source = logits("plain", IDS), model
    is_mixture = any(".experts." in name for name in all_raw(model))
    for number, layout in enumerate([["--tp", 2, *["--ep", 2] * is_mixture], ["--fsdp", 3]]):
        sw("reshard", source, *layout, "-o", source := f"cut{number}", "--no-sync")
        assert np.abs(logits(source, IDS) - expected).max() < 1e-4, layout
    assert merges_to(source, model)
    sw("check", "cut0", "--against", model)


@cases()
def test_any_region_of_a_weight_can_be_read_alone(model):
    import shardwright

    sw("merge", model, "--dequantise", "--dtype", "f32", "-o", "plain", "--no-sync")
    merged = shardwright.Merged(model, dequantise=True, dtype="f32")
    for name, whole in load("plain/model.safetensors").items():
        ranges = [[(1, 2), (3, size // 2 + 1), (size // 2 + 2, size - 1)] if size > 8 else [(size - 1, size)]
                  for size in whole.shape]  # fmt: skip
        part = whole[np.ix_(*[np.concatenate([np.arange(*one) for one in dim]) for dim in ranges])]
        assert np.array_equal(np.from_dlpack(merged.read(name, ranges)), part), name


@cases(but=("cache", "stacked", "fp4_experts", "table_and_head", "smoothed", "modelopt/int4", "fp8_static"))
def test_a_config_alone_gives_the_stored_tensors(model):
    def squeezed(shape):
        return [size for size in shape if size != 1 or "modelopt" not in str(model)]

    listed = sw_json("inspect", shutil.copy(model / "config.json", "."))["tensors"]
    ours = {one["name"]: (one["dtype"], squeezed(one["shape"])) for one in listed if "_proj." in one["name"]}
    assert ours == {k: (dtype, squeezed(shape)) for k, (dtype, shape, _) in all_raw(model).items() if "_proj." in k}


@cases(only="modelopt")
def test_either_file_of_modelopt_is_enough(model):
    copy = copy_of(model)
    (copy / "hf_quant_config.json").rename("aside")
    assert dequantises(copy, model)
    Path("aside").rename(copy / "hf_quant_config.json")
    config = json.loads((copy / "config.json").read_text())
    del config["quantization_config"]
    write(copy / "config.json", json.dumps(config))
    assert dequantises(copy, model)
