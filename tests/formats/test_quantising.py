"""--quantise, and --like with a quantised release: the bytes are the quantisers' own."""

import hashlib
import json
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from judges.awkward import write_model
from judging import JUDGES, KEPT, SCRATCH, judge, kept_and_fresh, python_for, written_by
from kept import digest, restore
from quantise import quantise, resized
from recipe import Recipe
from shardwright import Merged
from support import DATA, all_raw, load, load_raw, refused, save_raw, shared, sw, sw_json

CASES = [case.split() for case in json.loads((KEPT / "llmcompressor/digests.json").read_text())]
KINDS = ["phi3", "qwen3", "deepseek_v3", "mixtral", "qwen3_moe", "gpt_oss", "llama4_text", "qwen3_next", "gemma3",
         "llava"]  # fmt: skip
Q_PROJ = "model.layers.0.self_attn.q_proj.weight"


@cache
def awkward(name):
    return write_model(name, Path(SCRATCH.name) / "awkward" / name)


@cache
def kinds():
    judge("llmcompressor", "write_kinds", Path(SCRATCH.name) / "kinds")
    return Path(SCRATCH.name) / "kinds"


def merged(model, *flags, out="out"):
    return sw_json("merge", model, *flags, "-o", out, "--force", "--no-sync")


def scheme_in(folder):
    return json.loads((Path(folder) / "config.json").read_text())["quantization_config"]


def digests(folder):
    sums = {}
    for name, entry in sorted(all_raw(folder).items()):
        sums.setdefault(name.rpartition(".")[2], hashlib.sha256()).update(repr((name, entry[:2])).encode() + entry[2])
    return {kind: digest.hexdigest()[:16] for kind, digest in sums.items()}


def differing(ours, theirs):
    ours, theirs = all_raw(ours), all_raw(theirs)
    return sorted(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name))


def packed_modules(folder):
    return {name.removesuffix(".weight_scale") for name in all_raw(folder) if name.endswith(".weight_scale")}


def require_same_scheme(ours, theirs):
    """We also list the embeddings, and plain modules under their names in memory."""
    assert set(theirs.pop("ignore")) <= set(ours.pop("ignore"))
    assert ours == theirs


@kept_and_fresh
@pytest.mark.parametrize(("model", "scheme"), CASES)
def test_the_bytes_are_llmcompressors(model, scheme, age):
    folder = written_by("llmcompressor", age)
    merged(awkward(model), "--quantise", scheme)
    assert digests("out") == json.loads((folder / "digests.json").read_text())[f"{model} {scheme}"]
    require_same_scheme(scheme_in("out"), json.loads((folder / "configs.json").read_text())[scheme])


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model_is_stored_as_llmcompressor_stores_it(kind):
    folder = kinds() / kind
    if kind != "gpt_oss":  # Nothing loads what it makes of those experts.
        merged(folder / "plain", "--quantise", (folder / "scheme").read_text())
        assert differing("out", folder / "quantised") == []
        if "group_0" in scheme_in(folder / "quantised")["config_groups"]:
            require_same_scheme(scheme_in("out"), scheme_in(folder / "quantised"))
    merged(folder / "plain", "--like", folder / "quantised")
    assert differing("out", folder / "quantised") == []


@pytest.mark.parametrize("scheme", ["FP8_BLOCK", "W4A16_ASYM", "NVFP4A16"])
def test_the_model_free_path_differs_only_in_negative_zeros_of_fp8(scheme):
    merged(awkward("bf16"), "--quantise", scheme)
    ours, theirs = all_raw("out"), all_raw(kinds() / f"model-free-{scheme}")
    assert ours.keys() == theirs.keys()
    for name, (dtype, shape, raw) in theirs.items():
        a, b = np.frombuffer(ours[name][2], "u1"), np.frombuffer(raw, "u1")
        assert ours[name][:2] == (dtype, shape)
        assert ((a == b) | ((dtype == "F8_E4M3") & (a == 0) & (b == 0x80))).all(), name


@pytest.mark.parametrize(
    "name", ["transformers-block", "transformers-ue8m0", "transformers-narrow", "modelopt-FP8", "modelopt-NVFP4"]
)
def test_another_quantisers_release_gets_that_quantisers_bytes(name):
    merged(awkward("bf16"), "--like", kinds() / name)
    assert differing("out", kinds() / name) == []


def test_gpt_oss_stacks_get_the_bytes_of_the_kernels_that_transformers_packs_them_with():
    script = [python_for("vllm"), JUDGES / "by_triton_kernels.py", kinds() / "gpt_oss/plain", "release"]
    subprocess.run(script, check=True, timeout=900)
    merged(kinds() / "gpt_oss/plain", "--like", "release")
    assert differing("out", "release") == []


def test_transformers_loads_it_and_computes_what_we_do():
    cases = {kind: (kinds() / kind / "plain", "int4") for kind in ("phi3", "qwen3", "mixtral", "gemma3", "llava")}
    cases |= {name: (kinds() / "phi3/plain", name) for name in ("fp8-block", "fp8-tensor", "int8", "int4-asym-g32")}
    for out, (model, scheme) in cases.items():
        merged(model, "--dtype", "f32", "--quantise", scheme, out=out)
    judge("llmcompressor", "load", *cases)
    for out in cases:
        sw("forward", out, "--input", f"{out}-logits.safetensors", "-o", "result.safetensors", "--force", "--no-sync")
        assert np.abs(load("result.safetensors")["logits"] - load(f"{out}-logits.safetensors")["logits"]).max() < 1e-4


@pytest.mark.parametrize("scheme", ["fp8-block", "int4-asym", "nvfp4"])
def test_threads_and_ranks_change_no_byte(scheme, peers):
    merged(awkward("large"), "--quantise", scheme, "--threads", 1, out="one")
    sw("split", awkward("large"), "--quantise", scheme, "--fsdp", 2, "--threads", 5, "-o", "ranks", "--no-sync")
    merged("ranks")
    assert differing("out", "one") == []


@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-tensor", "w3a16-asym", "nvfp4"])
def test_any_region_can_be_read_in_any_order(scheme):
    merged(awkward("large"), "--quantise", scheme)
    model = Merged(awkward("large"), quantise=scheme)
    for name, (_, shape, raw) in sorted(all_raw("out").items(), reverse=True):
        if "gate_proj" in name and len(shape) == 2:
            ranges = [[(size // 5, size // 3 + 1), (size - 1, size)] if size > 4 else [(0, size)] for size in shape]
            indices = [np.concatenate([np.arange(*one) for one in dim]) for dim in ranges]
            expected = np.frombuffer(raw, "u1").reshape(*shape, -1)[np.ix_(*indices)]
            assert model.read(name, ranges).bytes().tobytes() == expected.tobytes(), name


@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-tensor", "int4", "w8a16-asym", "mxfp4", "mxfp8", "nvfp4"])
def test_check_finds_each_scheme_within_its_rounding(scheme):
    merged(awkward("bf16"), "--quantise", scheme)
    sw("check", "out", "--against", awkward("bf16"), "--quantise", scheme)


def test_check_finds_the_weights_whose_global_scale_overflows_f16():
    merged(awkward("f16"), "--quantise", "nvfp4")
    said = sw("check", "out", "--against", awkward("f16"), "--quantise", "nvfp4", status=1).stdout
    assert "2 problems" in said and "layers.1.mlp.gate_proj" in said and "layers.1.mlp.up_proj" in said


@pytest.mark.parametrize(("name", "twin"), [("FP8", "fp8-tensor"), ("NVFP4", "nvfp4a16")])
def test_a_preset_that_needs_calibration_is_written_as_its_twin_and_says_so(name, twin):
    account = merged(awkward("f16"), "--quantise", name)["account"]
    merged(awkward("f16"), "--quantise", twin, out="twin")
    assert differing("out", "twin") == [] and scheme_in("out") == scheme_in("twin")
    assert any(twin in entry["why"] and "calibration" in entry["why"] for entry in account["changed"])


def test_a_weight_that_the_groups_do_not_divide_stays_plain_and_is_listed():
    result = merged(awkward("f16"), "--quantise", "int4")
    assert any("groups of 128" in note and "down_proj" in note for note in result["notes"])
    assert scheme_in("out")["ignore"] == [
        "lm_head", "model.embed_tokens", "model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj",
    ]  # fmt: skip
    changed = {entry["name"] for entry in result["account"]["changed"]}
    assert {f"{module}.weight" for module in packed_modules("out")} <= changed


def test_more_stays_plain_on_request_with_all_that_an_engine_fuses_it_with():
    result = merged(awkward("f16"), "--quantise", "fp8-block", "--keep-plain", "layers.1", "--keep-plain", "k_proj")
    modules = ("self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
    assert packed_modules("out") == {f"model.layers.0.{module}" for module in modules}
    assert any("fuses" in note and "v_proj" in note for note in result["notes"])
    refused("merge", awkward("f16"), "--quantise", "int4", "--keep-plain", "kproj", "-o", "x", says=["names no weight"])


@pytest.mark.parametrize(
    ("kind", "flags", "is_stacked", "is_packed", "note"),
    [
        ("gpt_oss", [], True, False, "stay plain"),
        ("mistral4", [], True, False, "stay plain"),
        ("qwen3_vl_moe", [], False, True, "vLLM loads"),
        ("qwen3_vl_moe", ["--keep-plain", "down_proj"], True, False, ""),
        ("llama4_text", ["--keep-plain", "experts"], False, False, ""),
    ],
)
def test_experts_are_stored_as_something_loads_them(kind, flags, is_stacked, is_packed, note):
    restore(kind, Recipe())
    result = merged("model", "--quantise", "fp8-channel", *flags)
    assert any(name.endswith("experts.gate_up_proj") for name in all_raw("out")) == is_stacked
    assert any(".experts." in module for module in packed_modules("out")) == is_packed
    assert any(name.endswith("experts.0.gate_proj") for name in scheme_in("out")["ignore"]) != is_packed
    assert note in " ".join(result["notes"])


def rewritten(folder, change):
    save_raw(f"{folder}/model.safetensors", change(load_raw(f"{folder}/model.safetensors")))


def as_llmcompressor_names_them(tensors):
    for saved, held in ((".w1.", ".gate_proj."), (".w2.", ".down_proj."), (".w3.", ".up_proj.")):
        tensors = {name.replace(saved, held): entry for name, entry in tensors.items()}
    return tensors


@pytest.mark.parametrize("kind", ["llama4_text", "qwen3_vl_moe", "mixtral", "qwen3_moe"])
def test_dequantised_experts_are_stored_as_transformers_saves_them(kind):
    kept = restore(kind, Recipe())
    sw("split", "model", "--format", "dcp", "--output-names", "transformers", "-o", "run", "--no-sync")
    merged("run", out="saved")
    assert digest("saved") == kept["saved"]
    merged("saved", "--dtype", "bf16", "--quantise", "fp8-channel", out="packed")
    rewritten("packed", as_llmcompressor_names_them)
    sw("split", "packed", "--dequantise", "--tp", 2, "-o", "ranks", "--no-sync")
    sw("verify", "ranks", "--against", "packed")
    for source, flags in (("packed", ["--dequantise"]), ("ranks", [])):
        merged(source, *flags)
        assert {name: entry[1] for name, entry in all_raw("out").items()} == {
            name: entry[1] for name, entry in all_raw("saved").items()
        }
        sw("check", "out", "--against", "packed", "--dequantise")


@pytest.mark.parametrize(("scheme", "leaf"), [("fp8-channel", "_scale"), ("fp8-channel", ""), ("int4", "_shape")])
def test_drop_takes_all_of_a_quantised_weight_or_none(scheme, leaf):
    merged(awkward("f16"), "--quantise", scheme, out="packed")
    for command in ("merge", "split"):
        refused(command, "packed", "--drop", Q_PROJ + leaf, "-o", "x", says=[Q_PROJ + leaf, "--dequantise"])
    merged("packed", "--drop", "model.layers.1")


def test_scales_are_not_dropped_from_a_packing_that_no_config_explains():
    merged(awkward("f16"), "--quantise", "fp8-channel", out="packed")
    Path("packed/config.json").unlink()
    refused("merge", "packed", "--drop", "**.weight_scale", "-o", "x", says=["one quantised weight"])


def test_a_note_says_that_a_releases_observer_is_not_used():
    merged(awkward("f16"), "--quantise", "fp8-channel", out="release")
    assert "observer" not in " ".join(merged(awkward("f16"), "--like", "release")["notes"])
    config = Path("release/config.json")
    config.write_text(config.read_text().replace("memoryless_minmax", "mse"))
    assert "observer `mse`" in " ".join(merged(awkward("f16"), "--like", "release")["notes"])
    assert scheme_in("out") == scheme_in("release")


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("scheme", ["fp8-block", "nvfp4"])
def test_a_weight_that_is_not_finite_is_an_error(scheme, value, word):
    shutil.copytree(awkward("f16"), "model")
    tensors = load_raw("model/model.safetensors")
    dtype, shape, raw = tensors[Q_PROJ]
    save_raw("model/model.safetensors", tensors | {Q_PROJ: (dtype, shape, raw[:-2] + np.float16(value).tobytes())})
    refused("merge", "model", "--quantise", scheme, "-o", "out", says=[Q_PROJ, word])
    assert not Path("out").exists()


def test_what_cannot_be_quantised_is_refused():
    refused("merge", awkward("f16"), "--quantise", "fp8-blok", "-o", "out", says=["did you mean `fp8-block`"])
    refused("merge", DATA / "gpt2", "--quantise", "fp8-block", "-o", "out", says=["no weight", "[out, in]"])
    refused("merge", DATA / "llama", "--quantise", "int4", "-o", "out", says=["groups of 128", "each row"])
    refused("merge", DATA / "llama", "--keep-plain", "mlp", "-o", "out", says=["only with --quantise"])
    merged(DATA / "llama", "--keep-plain", "mlp", "--quantise", "fp8-channel")


@pytest.mark.parametrize(
    "name",
    ["autoround_awq", "autoround_gptq_mixed", "autoround_native", "ct_fp8_mixed", "ct_mxfp4", "ct_nvfp4", "ct_w4a16",
     "ct_w8a8", "gptqmodel_2bit_asym", "gptqmodel_desc_act", "modelopt_fp8"],
)  # fmt: skip
def test_other_values_are_stored_in_a_releases_form_within_its_rounding(name, peers):
    release = shared(f"quantised/{name}")
    merged(shared("quantised/ct_fp8_dynamic"), "--dequantise", out="run")
    merged("run", "--like", release)
    assert {key: entry[:2] for key, entry in all_raw("out").items() if not key.endswith(".bias")} == {
        key: entry[:2] for key, entry in all_raw(release).items() if not key.endswith(".bias")
    }
    sw("check", "out", "--against", "run", "--like", release)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16}
WIDE_EXPERTS = ("gpt_oss", {12: 320, 24: 640}, {"intermediate_size": 320})
# name: model, sizes, config, its quantisation, what is packed, and half a step as a share of the largest value
FORMS = {
    "gptq, transposed": ("gpt2", {}, {}, GPTQ, ".c_", 1 / 15),
    "gptq, 3 bits with zeros": ("gpt2", {}, {}, GPTQ | {"bits": 3, "sym": False, "desc_act": True}, ".c_", 1 / 7),
    "awq": ("gpt2", {}, {}, GPTQ | {"quant_method": "awq"}, ".c_", 1 / 15),
    "fbgemm": ("llama", {}, {}, {"quant_method": "fbgemm_fp8"}, "_proj", 1 / 28),
    "stacks in blocks": (*WIDE_EXPERTS, {"quant_method": "fp8", "weight_block_size": [24, 48]}, "experts", 1 / 28),
    "stacks with one scale": (*WIDE_EXPERTS, {"quant_method": "fp8"}, "experts", 1 / 28),
    "stacks in mxfp4": (*WIDE_EXPERTS, {"quant_method": "mxfp4"}, "experts", 0),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_holds_the_values_to_half_a_step(name):
    model, sizes, changes, quantisation, word, share = FORMS[name]
    shapes, config = resized(DATA / model, sizes, **changes)
    quantise(shapes, config, quantisation, lambda key: word in key and "bias" not in key, transposed=model == "gpt2")
    stored = load_raw("packed/model.safetensors")
    save_raw("packed/model.safetensors", {key: entry for key, entry in stored.items() if "input_scale" not in key})
    merged("plain", "--like", "packed")
    merged("out", "--dequantise", out="back")
    back = load("back/model.safetensors")
    for key, values in load("plain/model.safetensors").items():
        # Scales in f16 add 2^-11.
        assert np.abs(back[key] - values).max() <= (share + 2**-10) * np.abs(values).max(), key
    sw("check", "out", "--against", "plain", "--like", "packed")
