"""Norms whose features are cut: only sums move, and nothing if each group lies on one rank."""

import json

import numpy as np
import pytest
from support import logits, save, sw_json, write

HIDDEN, KV_HEADS, WIDTH, VOCAB = 8, 4, 5, 9
FAMILY = """inputs.input_ids.vocab = 9
    [model]
    inputs = ["input_ids"]
    outputs = ["logits"]
    steps = ["logits = norm(keys(embed(input_ids)))"]
    dims.heads = { units = 12 }
    dims.kv = { follows = "heads", units = 4, width = 5 }
    modules.embed = { kind = "embedding", vocab = 9, hidden = 8, mode = "replicate" }
    modules.keys = { kind = "linear", in = 8, out = "kv" }
    [model.modules.norm]
    kind = "norm"
    mode = "col"
    hidden = "kv"
    type = "type"
    width = "width"
    head_dim = 5
    spans_ranks = true"""


@pytest.mark.parametrize("kind", ["rms", "layer"])
@pytest.mark.parametrize(
    ("groups", "tp", "reductions"),
    # Over 3, 5 or 12 ranks, some ranks share a KV head.
    [(1, 2, 1), (1, 3, 1), (1, 5, 1), (1, 12, 1), (2, 2, 0), (2, 3, 1), (2, 4, 1), (4, 3, 0), (4, 12, 0)],
)
def test_a_norm_of_heads_that_ranks_may_share(kind, groups, tp, reductions):
    size = KV_HEADS * WIDTH
    shapes = {"embed.weight": (VOCAB, HIDDEN), "keys.weight": (size, HIDDEN), "norm.weight": (size,)}
    random = np.random.default_rng(0)
    weights = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    save("model/model.safetensors", weights)
    write("model/config.json", json.dumps({"model_type": "mine", "type": kind, "width": size // groups}))
    flags = ("--plugin", write("mine.toml", FAMILY), "--tp", tp)

    x = (weights["embed.weight"] @ weights["keys.weight"].T).reshape(VOCAB, groups, -1)
    x = x - x.mean(-1, keepdims=True) * (kind == "layer")
    expected = (x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)).reshape(VOCAB, size) * weights["norm.weight"]
    assert np.abs(logits("model", np.arange(VOCAB)[None], *flags)[0] - expected).max() < 1e-5

    found = sw_json("plan", "model", *flags, "--batch", 1, "--seq", 10)["collectives"]
    sums = 10 * KV_HEADS * (3 if kind == "layer" else 1)
    assert [(one["kind"], one["bytes"]) for one in found] == [("all_reduce", 4 * sums)] * reductions
