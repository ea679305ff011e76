"""Each kind of loss is planted in a good output, and `check --against` must find it."""

from pathlib import Path

import numpy as np
import pytest
from finetunes import HEAD, TABLE, as_bf16, base, dump, edit, read, tokenizer, trained
from support import DATA, llama, load, load_raw, save, save_raw, sw, sw_json, write

FILE = "out/model.safetensors"
ROPE = {"rope_type": "linear", "factor": 2.0}


def change_tensors(change):
    tensors = load(FILE)
    change(tensors)
    save(FILE, tensors)


def randomise(tensors):
    numbers = np.random.default_rng(0)
    shapes = {name: values.shape for name, values in tensors.items()} | {"v_head.weight": (1, 32)}
    tensors |= {name: numbers.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()}


def lose_rows():
    change_tensors(lambda tensors: tensors.update({name: tensors[name][:48] for name in (TABLE, HEAD)}))
    edit("out/config.json", vocab_size=48)


def lose_head():
    change_tensors(lambda tensors: tensors.pop(HEAD))
    edit("out/config.json", tie_word_embeddings=True)


def lose_key(key):
    dump("out/config.json", {k: v for k, v in read("out/config.json").items() if k != key})


# What is done to the output, what the problem must name, and whether `verify` must find it too.
LOSSES = {
    "rows": (lose_rows, TABLE, False),
    "head": (lose_head, HEAD, True),
    "tensor": (lambda: change_tensors(lambda tensors: tensors.pop("v_head.weight")), "v_head.weight", True),
    "tokenizer": (lambda: Path("out/tokenizer.json").unlink(), "tokenizer.json", True),
    "other tokenizer": (lambda: tokenizer("out", 48), "tokenizer.json", True),
    "template": (lambda: Path("out/chat_template.jinja").unlink(), "chat_template.jinja", True),
    "base's file": (lambda: Path("out/generation_config.json").unlink(), "generation_config.json", True),
    "config": (lambda: Path("out/config.json").unlink(), "config.json", False),
    "theta": (lambda: edit("out/config.json", rope_theta=1e4), "rope_theta", True),
    "scaling": (lambda: lose_key("rope_scaling"), "rope_scaling", True),
    "activation": (lambda: edit("out/config.json", hidden_act="gelu"), "hidden_act", True),
    "end token": (lambda: edit("out/config.json", eos_token_id=2), "eos_token_id", True),
    "dtype": (lambda: edit("out/config.json", torch_dtype="bfloat16"), "torch_dtype", True),
    "count of rows": (lambda: edit("out/config.json", vocab_size=48), "vocab_size", False),
    "quantisation": (
        lambda: edit("out/config.json", quantization_config={"quant_method": "fp8"}),
        "quant_method",
        False,
    ),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_planted_loss(loss):
    plant, named, is_verified = LOSSES[loss]
    base(rope_theta=5e5, rope_scaling=ROPE, torch_dtype="bfloat16")
    trained(vocab=52, change=randomise)
    tokenizer("run", 48, "abcd")
    write("run/chat_template.jinja", "{{ messages }}")
    sw("merge", "run", "--base", "base", "-o", "out", "--no-sync")
    against = ["out", "--against", "run", "--base", "base"]
    sw("check", *against)
    plant()
    assert any(named in problem for problem in sw_json("check", *against, status=1)["problems"])
    if is_verified:
        sw("verify", *against, status=1)


@pytest.mark.parametrize("format", ["megatron", "vllm"])
def test_rows_that_were_taken_for_padding(format):
    llama(vocab=52)
    sw("split", "model", "--format", format, "-o", "ranks", "--no-sync")
    sw("merge", "ranks", "-o", "out", "--no-sync")
    assert any("padding" in entry["why"] for entry in sw_json("check", "out", "--against", "ranks")["accepted"])
    lose_rows()
    assert TABLE in sw("check", "out", "--against", "ranks", status=1).stdout


def test_a_cast_passes_only_if_it_is_asked_for_and_rounds_to_the_nearest():
    tensors = llama()
    sw("merge", "model", "--dtype", "bf16", "-o", "out", "--no-sync")
    sw("check", "out", "--against", "model", status=1)
    assert "rounded to bf16" in sw("check", "out", "--against", "model", "--dtype", "bf16").stdout
    truncated = (tensors[HEAD].view(np.uint32) >> 16).astype(np.uint16)
    change_tensors(lambda written: written.update({HEAD: truncated}))
    (problem,) = sw_json("check", "out", "--against", "model", "--dtype", "bf16", status=1)["problems"]
    assert HEAD in problem and "more than rounding" in problem


def test_a_rounded_routing_bias():
    entries = load_raw(DATA / "glm4_moe/model.safetensors")
    bias = next(name for name in entries if name.endswith("e_score_correction_bias"))
    values = np.linspace(6.99, 7.01, entries[bias][1][0], dtype=np.float32)
    save_raw("model/model.safetensors", entries | {bias: ("F32", values.shape, values.tobytes())})
    dump("model/config.json", read(DATA / "glm4_moe/config.json"))
    sw("merge", "model", "--dtype", "bf16", "-o", "out", "--no-sync")
    sw("check", "out", "--against", "model", "--dtype", "bf16")
    change_tensors(lambda written: written.update({bias: as_bf16(values)}))
    for command in (["check", "--dtype", "bf16"], ["verify"]):
        assert "must keep its precision" in sw(*command, "out", "--against", "model", status=1).stdout


def test_another_spelling_of_a_config_is_no_difference():
    llama(rope_theta=500000, rope_scaling=None, transformers_version="4.40.0")
    llama("out", rope_parameters={"rope_type": "default", "rope_theta": 5e5}, hidden_act="silu")
    sw("check", "out", "--against", "model")


@pytest.mark.parametrize("format", ["dcp", "megatron"])
def test_losing_the_config_too_hides_nothing(format):
    base()
    sw("split", "base", "--format", format, "-o", "ranks", "--no-sync")
    for name in ("config.json", "tokenizer.json"):
        Path("ranks", name).unlink()
    assert "tokenizer.json: it is missing" in sw("check", "ranks", "--against", "base", status=1).stdout


def test_an_empty_config():
    llama()
    llama("out")
    write("out/config.json", "")
    assert "config.json" in sw("check", "out", "--against", "model", status=1).stdout
