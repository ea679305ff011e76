"""check --against names the likely cause of a difference, and none where none fits."""

import numpy as np
import pytest
from support import llama, save, sw, sw_json

RANDOM = np.random.default_rng(0)
W = RANDOM.standard_normal((32, 32), dtype=np.float32)
ROTARY = [head + row for head in range(0, 32, 8) for row in (0, 2, 4, 6, 1, 3, 5, 7)]
BY_GROUP = [*range(8), *range(16, 20), *range(24, 28), *range(8, 16), *range(20, 24), *range(28, 32)]


def causes(ours, theirs):
    report = sw_json("check", save("a.safetensors", ours), "--against", save("b.safetensors", theirs), status=1)
    return {found["tensor"]: found["cause"] for found in report["differences"]}


def through_bf16(values):
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


@pytest.mark.parametrize(
    ("name", "ours", "theirs", "cause"),
    [
        ("a.w", W.T, W, "transposed"),
        ("a.w", W[:8].T, W[:8], "transposed"),
        ("a.w", np.vstack([np.split(W, 16)[r] for r in sorted(range(16), key=str)]), W, "ranks out of order"),
        ("a.w", np.roll(W, 16, 1), W, "ranks out of order"),
        ("a.bias", np.roll(W[0], 8), W[0], "ranks out of order"),
        ("a.qkv_proj.weight", W[BY_GROUP], W, "fused parts in another order"),
        ("a.gate_up_proj.weight", np.roll(W, 16, 0), W, "fused parts in another order"),
        ("a.q_proj.weight", W[ROTARY], W, "rotary order"),
        ("a.q_proj.weight", W, W[ROTARY].astype(np.float16), "rotary order"),
        ("a.w", np.pad(W, ((0, 5), (0, 0))), W, "padding"),
        ("a.w", W.astype(np.float16), W, "rounding only"),
        ("a.w", through_bf16(W), W, "rounding only"),
        ("a.w", np.nextafter(W, np.float32(9)), W, "rounding only"),
        ("a.w", W * np.float32(1.001), W, None),
        ("a.w", np.pad(W + 1, ((0, 5), (0, 0))), W, None),
        ("a.w", np.vstack([W[:16], W[:16]]), W, None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_tensor(name, ours, theirs, cause):
    assert causes({name: ours, "same": W}, {name: theirs, "same": W}) == {name: cause}


def test_parts_that_were_taken_apart_wrongly():
    def unfused(rows):
        return dict(zip(("attn.q.weight", "attn.k.weight", "attn.v.weight"), np.split(rows, [16, 24]), strict=True))

    assert set(causes(unfused(W[BY_GROUP]), unfused(W)).values()) == {"fused parts in another order"}


def test_the_text_has_the_size_the_cause_and_what_each_lacks():
    save("a.safetensors", {"w": W.T, "only_a": W})
    save("b.safetensors", {"w": W, "only_b": W})
    text = sw("check", "a.safetensors", "--against", "b.safetensors", status=1).stdout
    for phrase in (f"{np.abs(W.T.astype(float) - W).max():.6g}; likely cause: transposed",
                   "only_a: it is missing from b.safetensors", "only_b: it is missing from a.safetensors"):  # fmt: skip
        assert phrase in text


def test_a_tied_head_may_be_stored_once_or_twice():
    tensors = llama(tied=True)
    for offset, status in ((0, 0), (1, 1)):
        save("both.safetensors", tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + offset})
        sw("check", "both.safetensors", "--against", "model", status=status)
        sw("check", "model", "--against", "both.safetensors", status=status)
