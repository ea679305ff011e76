"""What released files and serving ask of these models, beyond what transformers' own files show."""

import numpy as np
import pytest
from kept import restore
from recipe import recipes
from support import load, save, sw, sw_json

RECIPES = recipes()


def assert_kept_logits(kept):
    sw("forward", "model", "--tp", 2, "--input", "inputs.safetensors", "-o", "result.safetensors", "--no-sync")
    assert np.abs(load("result.safetensors")["logits"][-1, -1] - kept["last_row"]).max() < 1e-4


def test_deepseek_v4_runs_with_no_prefix_and_a_table_of_i32():
    kept = restore("deepseek_v4", RECIPES["deepseek_v4"])
    tensors = {}
    for name, values in load("model/model.safetensors").items():
        name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("lm_head", "head")
        tensors[name.replace("hc_head.hc_", "hc_head_")] = values.astype(np.int32) if "tid2eid" in name else values
    save("model/model.safetensors", tensors)
    assert_kept_logits(kept)


def test_gemma4_passes_over_the_keys_of_a_block_that_reuses_others():
    kept = restore("gemma4_text", RECIPES["gemma4_text"])
    tensors = load("model/model.safetensors")
    for part in ("k_proj", "v_proj", "k_norm"):
        tensors[f"model.layers.3.self_attn.{part}.weight"] = tensors[f"model.layers.0.self_attn.{part}.weight"]
    save("model/model.safetensors", tensors)
    assert_kept_logits(kept)


def test_a_cache_of_summaries_has_a_row_for_each_group():
    restore("deepseek_v4", RECIPES["deepseek_v4"])
    tokens = 60
    answer = sw_json("estimate", "model", "--serve", "--gpu", "h100", "--seq", tokens)
    # Four windows of 5, two blocks that pool 2 tokens for attention and for an indexer, and one that pools 3.
    elements = 4 * 5 * 24 + 2 * tokens // 2 * (24 + 16) + tokens // 3 * 24
    assert answer["by_rank"][0]["cache_bytes_per_token"] == pytest.approx(2 * elements / tokens)
