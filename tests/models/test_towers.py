"""Towers: how they are cut and placed, which inputs are refused, and what verify says. These need no torch."""

import json
from pathlib import Path

import numpy as np
import pytest
from kept import restore
from recipe import recipes
from support import load, merges_to, plant, ranks, refused, save, sw, sw_json, write

RECIPES = recipes()


def prepare(model_type):
    restore(model_type, RECIPES[model_type])
    return load("inputs.safetensors")


def running(inputs, model="model"):
    save("given.safetensors", {name: np.ascontiguousarray(array) for name, array in inputs.items()})
    return "forward", model, "--input", "given.safetensors", "-o", "result.safetensors", "--force", "--no-sync"


def logits(inputs, *flags, model="model"):
    sw(*running(inputs, model), *flags)
    return load("result.safetensors")["logits"]


def edit_config(change):
    config = json.loads(Path("model/config.json").read_text())
    change(config)
    write("model/config.json", json.dumps(config))


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5", "llava", "gemma3"])
def test_a_tower_is_cut_on_the_first_stage_and_verified(model_type):
    prepare(model_type)
    sw("split", "model", "--tp", 2, "--pp", 2, "-o", "out", "--no-sync")
    whole, held = load("model/model.safetensors"), ranks("out")
    tower = [name for name in whole if "vis" in name and ("attn." in name or "mlp." in name) and ".head." not in name]
    for name in (name for name in tower if whole[name].ndim == 2):
        assert [rank[name].size for rank in held if name in rank] == [whole[name].size // 2] * 2, name
    report = sw_json("verify", "out", "--against", "model", "--generate", 3)
    assert report["not_run"] == []
    assert any("vis" in module["path"] for module in report["modules"])


def test_a_tower_with_few_heads_does_not_limit_tp():
    inputs = prepare("qwen3_vl")
    edit_config(lambda config: config["vision_config"].update(num_heads=2))
    sw("split", "model", "--tp", 4, "-o", "out", "--no-sync")
    assert np.abs(logits(inputs, model="out") - logits(inputs)).max() < 1e-4
    assert merges_to("out")


def test_a_tower_that_no_family_describes():
    inputs = prepare("mistral3")
    sw("split", "model", "--tp", 2, "--pp", 2, "-o", "out", "--no-sync")
    name = "model.vision_tower.ln_pre.weight"
    assert [name in rank for rank in ranks("out")] == [True, True, False, False]
    assert (
        "not run: model.multi_modal_projector, model.vision_tower" in sw("verify", "out", "--against", "model").stdout
    )
    refused(*running(inputs | {"pixel_values": np.ones((1, 3, 16, 16), "f")}), says=["pixel_values", "no family"])
    for path in sorted(Path("out").glob("rank-*.safetensors"))[:2]:
        plant(path, {name: load(path)[name] + 1})
    assert name in sw("verify", "out", "--against", "model", status=1).stdout


def test_text_leaves_a_described_tower_idle():
    save("text.safetensors", {"input_ids": prepare("llava")["input_ids"][:, -4:].copy()})
    report = sw_json("verify", "model", "--tp", 2, "--input", "text.safetensors")
    assert sorted(report["not_run"]) == ["model.multi_modal_projector", "model.vision_tower"]


def test_a_checkpoint_without_its_tower_runs_on_text():
    inputs = prepare("gemma3")
    text = {"input_ids": inputs["input_ids"]}
    expected = logits(text)
    tensors = load("model/model.safetensors")
    save("model/model.safetensors", {name: tensor for name, tensor in tensors.items() if "language_model" in name})
    assert np.array_equal(logits(text), expected)
    refused(*running(inputs), says=["pixel_values", "does not hold the tower"])


def test_inputs_that_do_not_fit_are_refused():
    good = prepare("qwen3_vl")
    ids, marks, pixels, grids = (
        good[name] for name in ("input_ids", "mm_token_type_ids", "pixel_values", "image_grid_thw")
    )
    for change, says in [
        ({"pixel_values_videos": pixels}, "cannot be run on pixel_values_videos"),
        ({"input_ids": np.where(np.arange(ids.shape[1]) == 1, 5, ids)}, "stands for 14 tokens, and input_ids has 12"),
        ({"pixel_values": pixels[4:]}, "tells of 56 rows, and pixel_values has 52"),
        ({"pixel_values": pixels[:, 1:]}, "[any, 24]"),
        ({"image_grid_thw": grids + 1}, "multiples of [1, 2, 2]"),
        ({"image_grid_thw": grids[::-1]}, "marks runs of [6, 4, 4] tokens"),
        ({"image_grid_thw": grids.astype("f")}, "image_grid_thw holds floats"),
        ({"image_grid_thw": None}, "without image_grid_thw"),
        ({"mm_token_type_ids": None}, "without mm_token_type_ids"),
        ({"mm_token_type_ids": marks[:, 1:]}, "mm_token_type_ids has the shape"),
        ({"mm_token_type_ids": 2 * marks}, "mm_token_type_ids[0, 1] is 2"),
    ]:
        refused(*running({name: array for name, array in (good | change).items() if array is not None}), says=[says])


def test_experts_as_qwen3_vl_publishes_them():
    inputs = prepare("qwen3_vl_moe")
    expected = logits(inputs)
    tensors = load("model/model.safetensors")
    turned = {name: tensor.transpose(0, 2, 1).copy() for name, tensor in tensors.items() if ".experts." in name}
    save("model/model.safetensors", tensors | turned)
    assert np.abs(logits(inputs, "--tp", 2, "--ep", 2) - expected).max() < 1e-4


def test_a_split_with_the_tower_whole_on_every_rank_still_serves():
    """Release 0.1.0 wrote such folders."""
    inputs = prepare("llava")
    older = [
        "--plugin",
        write("older.toml", 'wraps = ["llava"]'),
        "--plugin",
        write("z.conventions.toml", "towers = []"),
    ]
    sw("split", "model", "--tp", 2, "--pp", 2, *older, "-o", "out", "--no-sync")
    name = "model.vision_tower.encoder.layers.0.mlp.fc1.weight"
    assert [rank[name].shape for rank in ranks("out")] == [(40, 32)] * 4
    sw("check", "out", "--against", "model")
    assert sw_json("verify", "out", "--against", "model")["not_run"] == []
    assert np.abs(logits(inputs, model="out") - logits(inputs)).max() < 1e-4
    assert merges_to("out")
    sw("split", "out", "--tp", 4, "-o", "again", "--no-sync")
    assert [rank[name].shape for rank in ranks("again")] == [(10, 32)] * 4
