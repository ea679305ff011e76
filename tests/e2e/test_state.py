"""Layers with state: cut by their dims, right while decoding, and caught when they forget."""

import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import BUILD, DATA, ROOT, load, logits, refused, save, sw, sw_json, write

MIXER = ("--plugin", BUILD / "tests/mixer.so", "--plugin", ROOT / "docs/examples/state/min_gru.toml")
HISTORY = BUILD / "tests/history.so"
HIDDEN, HEADS, WIDTH, GROUPS, SIZE, TAPS, VOCAB, LAYERS = 16, 8, 4, 4, 3, 4, 40, 2
INNER, CHANNELS = HEADS * WIDTH, HEADS * WIDTH + 2 * GROUPS * SIZE
IDS = np.random.default_rng(1).integers(VOCAB, size=(2, 7))


@pytest.fixture
def weights():
    """Writes a Mamba-2 into `model`."""
    mixer = {"in_proj.weight": (INNER + CHANNELS + HEADS, HIDDEN), "conv1d.weight": (CHANNELS, 1, TAPS),
             "conv1d.bias": (CHANNELS,), "dt_bias": (HEADS,), "A_log": (HEADS,), "D": (HEADS,),
             "norm.weight": (INNER,), "out_proj.weight": (HIDDEN, INNER)}  # fmt: skip
    shapes = {"backbone.embeddings.weight": (VOCAB, HIDDEN), "backbone.norm_f.weight": (HIDDEN,)}
    shapes["lm_head.weight"] = (VOCAB, HIDDEN)
    for layer in range(LAYERS):
        shapes[f"backbone.layers.{layer}.norm.weight"] = (HIDDEN,)
        shapes |= {f"backbone.layers.{layer}.mixer.{name}": shape for name, shape in mixer.items()}
    random = np.random.default_rng(0)
    tensors = {name: random.normal(scale=0.5, size=shape).astype(np.float32) for name, shape in shapes.items()}
    save("model/model.safetensors", tensors)
    config = {"model_type": "mamba2", "hidden_size": HIDDEN, "num_heads": HEADS, "head_dim": WIDTH, "n_groups": GROUPS,
              "state_size": SIZE, "conv_kernel": TAPS, "vocab_size": VOCAB, "num_hidden_layers": LAYERS,
              "layer_norm_epsilon": 1e-5}  # fmt: skip
    write("model/config.json", json.dumps(config))
    return {name: values.astype(np.float64) for name, values in tensors.items()}


def rms(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def silu(x):
    return x / (1 + np.exp(-x))


def mixed(w, u):
    """In the paper's quadratic form, which has no state."""
    batch, tokens, _ = u.shape
    gate, xbc, step = np.split(u @ w("in_proj.weight").T, [INNER, INNER + CHANNELS], -1)
    padded = np.pad(xbc, [(0, 0), (TAPS - 1, 0), (0, 0)])
    xbc = silu(sum(padded[:, k : k + tokens] * w("conv1d.weight")[:, 0, k] for k in range(TAPS)) + w("conv1d.bias"))
    x, b, c = np.split(xbc, [INNER, INNER + GROUPS * SIZE], -1)
    x = x.reshape(batch, tokens, HEADS, WIDTH)
    b, c = (one.reshape(batch, tokens, GROUPS, SIZE).repeat(HEADS // GROUPS, 2) for one in (b, c))
    step = np.logaddexp(0, step + w("dt_bias"))
    total = np.cumsum(-np.exp(w("A_log")) * step, 1)
    decay = np.exp(np.minimum(total[:, :, None] - total[:, None], 0)) * np.tri(tokens)[:, :, None]
    y = np.einsum("bthn,bshn,btsh,bsh,bshw->bthw", c, b, decay, step, x) + w("D")[:, None] * x
    y = rms((y.reshape(gate.shape) * silu(gate)).reshape(batch, tokens, GROUPS, -1)).reshape(gate.shape)
    return (y * w("norm.weight")) @ w("out_proj.weight").T


def mamba(weights, ids):
    x = weights["backbone.embeddings.weight"][ids]
    for block in (f"backbone.layers.{layer}." for layer in range(LAYERS)):
        x = x + mixed(lambda name, at=block: weights[f"{at}mixer.{name}"], rms(x) * weights[block + "norm.weight"])
    return (rms(x) * weights["backbone.norm_f.weight"]) @ weights["lm_head.weight"].T


@pytest.mark.parametrize(
    "layout",
    [
        [],
        ["--tp", 2, "--pp", 2],
        ["--tp", 3],
        ["--tp", 8],
        ["--tp", 4, "--fsdp", 2, "--sequence-parallel"],
        ["--cp", 2],
    ],
)
def test_a_recurrent_model_computes_and_decodes_what_numpy_does(weights, layout):
    save("in.safetensors", {"input_ids": IDS})
    sw("forward", "model", *layout, "--input", "in.safetensors", "--generate", 6, "-o", "out.safetensors")
    out = load("out.safetensors")
    assert np.abs(out["logits"] - mamba(weights, IDS)).max() < 1e-4
    assert np.array_equal(mamba(weights, out["output_ids"]).argmax(-1)[:, 6:-1], out["output_ids"][:, 7:])
    assert sw_json("verify", "model", *layout, "--seq", 5, "--generate", 4)["decoding"]["ok"]


def in_first_mixer(*flags):
    listed = sw_json("plan", "model", *flags)["collectives"]
    return [one for one in listed if one["module"].startswith("backbone.layers.0")]


@pytest.mark.parametrize("tp", [2, 4])
def test_joined_parts_and_groups_of_heads_need_no_gather(weights, tp):
    found = in_first_mixer("--tp", tp, "--batch", 2, "--seq", 10)
    assert [(one["kind"], one["bytes"]) for one in found] == [("all_reduce", 2 * 10 * HIDDEN * 4)]


@pytest.mark.parametrize("tp", [3, 8])
def test_a_group_on_several_ranks_needs_only_its_sum(weights, tp):
    found = in_first_mixer("--tp", tp, "--batch", 2, "--seq", 10)
    assert [(one["kind"], one["bytes"]) for one in found] == [("all_reduce", 2 * 10 * n * 4) for n in (GROUPS, HIDDEN)]


def test_why_names_the_op_and_the_operand(weights):
    # Over 8 ranks, a group of two heads does not lie on one, and a plain norm needs it whole.
    family = 'extends = "mamba2"\nblocks.decoder.modules.recurrent.modules.norm.spans_ranks = false'
    flags = ("--plugin", write("mine.toml", family), "--family", "mine", "--tp", 8)
    gather, reduce = in_first_mixer(*flags, "--why")
    mixer = "backbone.layers.0.mixer"
    assert gather["kind"] == "all_gather"
    assert gather["why"] == {"op": "reshape", "module": f"{mixer}.norm", "operand": 0,
                             "tensor": "the result of multiply", "is_for_result": False,
                             "from": "[whole, whole, tp by 8 units]", "to": "[whole, whole, whole]"}  # fmt: skip
    assert [reduce["why"][key] for key in ("op", "operand", "tensor")] == ["matmul", 1, f"{mixer}.out_proj.weight"]
    text = sw("plan", "model", *flags, "--why").stdout
    assert re.search(r"\{0-1\}\.mixer\.norm +all_gather .* reshape needs operand 0 \(the result of multiply\)", text)
    assert "why" not in in_first_mixer(*flags)[0]


@pytest.mark.parametrize("infinity", ["Infinity", '{"__float__": "Infinity"}'])
def test_an_infinite_limit_is_read_and_kept_in_both_spellings(weights, infinity):
    config = Path("model/config.json")
    config.write_text(config.read_text()[:-1] + f', "time_step_limit": [0.0, {infinity}]}}')
    sw("split", "model", "--tp", 2, "-o", "out", "--no-sync")
    assert np.abs(logits("out", IDS) - mamba(weights, IDS)).max() < 1e-4
    sw("merge", "out", "-o", "merged", "--no-sync")
    assert json.loads(Path("merged/config.json").read_text()) == json.loads(config.read_text())
    sw("check", "merged", "--against", "model")


def test_serving_counts_a_state_once_for_a_sequence_of_any_length(weights):
    elements = LAYERS * ((TAPS - 1) * CHANNELS + HEADS * WIDTH * SIZE)
    for tp, seq in ((1, 64), (4, 64), (4, 4096)):
        served = sw_json("estimate", "model", "--serve", "--gpu", "H200", "--tp", tp, "--seq", seq)
        sizes = {(rank["state_bytes_per_sequence"], rank["cache_bytes_per_token"]) for rank in served["by_rank"]}
        assert sizes == {(2 * elements // tp, 0)}
        assert served["sequences"] > 0


def smoothed(how):
    """gpt2, whose third block smooths its input in that way. Returns the model and its flags."""
    shutil.copytree(DATA / "gpt2", "model")
    gains = {f"transformer.h.{block}.smooth.gain": np.linspace(0.5, 1, 64, dtype=np.float32) for block in range(4)}
    save("model/model.safetensors", load("model/model.safetensors") | gains)
    family = f"""extends = "gpt2"
        [blocks.decoder]
        steps = ["x = x + attention(attention_norm(smooth(x)))", "x = x + mlp(mlp_norm(x))"]
        modules.smooth = {{ kind = "smoother", hidden = "hidden", how = "index == 2 ? '{how}' : 'rightly'" }}"""
    return "model", "--plugin", HISTORY, "--plugin", write("mine.toml", family), "--family", "mine", "--tp", 2


@pytest.mark.parametrize("how", ["with_no_update", "by_an_op_that_forgets", "looking_ahead"])
def test_verify_finds_the_one_layer_that_forgets(how):
    model = smoothed(how)
    sw("verify", *model, "--seq", 4)
    found = sw_json("verify", *model, "--seq", 4, "--generate", 3, status=1)
    assert [one["path"] for one in found["decoding"]["modules"] if not one["ok"]] == ["transformer.h.2.smooth"]
    assert found["first_difference"] == "transformer.h.2.smooth"
    assert "differs from one full pass" in sw("verify", *model, "--seq", 4, "--generate", 1, status=1).stdout


@pytest.mark.parametrize(
    ("how", "says"),
    [
        ("with_no_history", "it is decoding, and is given no history"),
        ("with_a_wrong_shape", "holds floats [1, 2, 64], and is updated with F32 [64, 3]"),
        ("as_if_a_cache", "`history` is a state of fixed shape"),
        ("with_two_updates", "twice, or without reading it"),
        ("with_a_short_filter", "192 numbers cannot be a constant of shape [64, 2]"),
    ],
)
def test_a_misused_state_is_an_error(how, says):
    refused("verify", *smoothed(how), "--seq", 4, "--generate", 2, says=["transformer.h.2.smooth", says])


def test_a_state_that_shares_no_dim_with_a_parameter_is_cut_as_its_reader_wants():
    model = smoothed("by_another_name")
    sw("verify", *model, "--seq", 4, "--generate", 3)
    served = sw_json("estimate", *model, "--serve", "--gpu", "H200", "--seq", 16)
    blocks, rows, columns, element_bytes = 4, 2, 64 // 2, 2
    assert {rank["state_bytes_per_sequence"] for rank in served["by_rank"]} == {blocks * rows * columns * element_bytes}


def test_a_constant_has_the_elements_that_it_was_given():
    x = np.random.default_rng(0).normal(size=(2, 6, 64)).astype(np.float32)
    padded = np.pad(x * np.linspace(0.5, 1, 64, dtype=np.float32), [(0, 0), (2, 0), (0, 0)])
    y = 0.25 * padded[:, :-2] + np.arange(64) % 3 * padded[:, 1:-1] + padded[:, 2:]
    expected = save("expected.safetensors", {"input": x, "output": y.astype(np.float32)})
    sw("verify", *smoothed("rightly"), "--module", "transformer.h.1.smooth", "--expect", expected, "--generate", 3)


@pytest.mark.parametrize(
    ("how", "forgets"),
    [("rightly", False), ("looking_ahead", False), ("with_no_update", True), ("by_an_op_that_forgets", True)],
)
def test_testing_plugins_finds_a_layer_that_forgets(how, forgets):
    write("job.toml", '[plugins]\nload = ["elementwise", "convolution", "normalise"]')
    tests = sw_json("plugins", "--test", "--config", "job.toml", "--plugin", HISTORY, env={"HOW": how}, status=forgets)
    failed = [test for test in tests["tests"] if test["failed"]]
    assert len(failed) == 2 * forgets
    assert all("`smoother`" in test["name"] and "forgets its history" in test["smallest_failure"] for test in failed)


def test_the_example_computes_what_its_author_does():
    pytest.importorskip("safetensors")
    runpy.run_path(str(ROOT / "docs/examples/state/make_model.py"))
    sw("verify", "gru", *MIXER, "--tp", 3, "--expect", "gru.safetensors", "--generate", 4)


def test_the_example_passes_its_own_tests():
    write("job.toml", '[plugins]\nload = ["elementwise", "rearrange", "matmul", "linear"]')
    tests = sw_json("plugins", "--test", "--config", "job.toml", *MIXER[:2])["tests"]
    assert all(next(test["cut"] for test in tests if name in test["name"]) > 10 for name in ("`blend`", "channels of"))


@pytest.mark.parametrize(
    ("name", "layout"),
    [("llama", ["--tp", 3, "--pp", 2]), ("gpt2", ["--tp", 2, "--cp", 2]), ("gpt_oss", ["--ep", 2, "--tp", 2])],
)
def test_models_with_a_cache_decode_as_they_compute(name, layout):
    decoding = sw_json("verify", DATA / name, *layout, "--generate", 4)["decoding"]
    # gpt2 has 32 positions.
    assert (decoding["ok"], decoding["steps"], decoding["prompt"]) == (True, 4, 28 if name == "gpt2" else 32)
    assert len(decoding["modules"]) > 20


def test_decoding_needs_a_decoder_and_room():
    refused("verify", DATA / "gpt2", "--generate", 32, says=["positions for 32 tokens", "--generate 31"])
    sw("verify", DATA / "gpt2", "--generate", 31)
    refused("verify", DATA / "roberta", "--generate", 2, says=["cannot generate"])


@pytest.mark.parametrize(
    ("step", "function"),
    [
        ("-exp(4 * x)", lambda x: -np.exp(4 * x)),
        ("softplus(100 * x)", lambda x: np.logaddexp(0, 100 * x)),
        ("rsqrt(x * x + 0.001)", lambda x: (x * x + 0.001) ** -0.5),
    ],
)
def test_functions_in_a_familys_steps(step, function):
    table = np.linspace(-2, 2, 60, dtype=np.float32).reshape(5, 12)
    save("model/model.safetensors", {"embed.weight": table})
    write("model/config.json", '{"model_type": "mine"}')
    family = f"""inputs.input_ids.vocab = 5
        [model]
        inputs = ["input_ids"]
        outputs = ["logits"]
        steps = ["x = embed(input_ids)", "logits = {step}"]
        modules.embed = {{ kind = "embedding", vocab = 5, hidden = 12, mode = "col" }}"""
    got = logits("model", np.arange(5)[None], "--plugin", write("mine.toml", family), "--tp", 2)
    assert np.allclose(got[0], function(table.astype(np.float64)), rtol=2e-5, atol=1e-30)


def test_a_layer_that_runs_twice_has_two_histories():
    steps = '["logits = head(norm(layers(layers(embed(input_ids)))))"]'
    looped = ("--plugin", write("looped.toml", f'extends = "llama"\nmodel.steps = {steps}'), "--family", "looped")
    assert sw_json("verify", DATA / "llama", *looped, "--tp", 2, "--generate", 3)["decoding"]["ok"]
    serve = ("estimate", DATA / "llama", "--serve", "--gpu", "H200", "--seq", 32)
    once, twice = (sw_json(*serve, *flags)["by_rank"][0]["cache_bytes_per_token"] for flags in ((), looped))
    assert twice == 2 * once
