"""One expert is planned for all like it. Whatever tells one from the others must still do so."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import DATA, load, load_raw, merges_to, ranks, refused, same, save, save_raw, sw, write

GLM = DATA / "glm4_moe"
EXPERT = "model.layers.1.mlp.experts.{}.{}_proj.weight"


def changed(change):
    tensors = load(GLM / "model.safetensors")
    change(tensors)
    save("model/model.safetensors", tensors)
    write("model/config.json", (GLM / "config.json").read_text())
    return tensors


@pytest.mark.parametrize("expert", [0, 5])
def test_a_rule_for_one_expert_leaves_the_others_alone(expert):
    whole = load(GLM / "model.safetensors")
    write("job.toml", f'[[rule]]\nmatch = "**.experts.{expert}"\nmode = "replicate"\n')
    sw("split", GLM, "--config", "job.toml", "--tp", 2, "-o", "out")
    for number in range(8):
        name = EXPERT.format(number, "up")
        expected = whole[name] if number == expert else np.split(whole[name], 2)[1]
        assert same(ranks("out")[1][name], expected)


@pytest.mark.parametrize("experts", [[0], [5], range(8)])
def test_a_tensor_that_the_family_does_not_know_stays_whole(experts):
    extra = {f"model.layers.1.mlp.experts.{number}.gain": np.arange(4.0) + number for number in experts}
    changed(lambda tensors: tensors.update(extra))
    done = sw("split", "model", "--tp", 2, "-o", "out")
    assert f"does not know {len(extra)} tensor" in done.stderr
    assert all(same(held[name], values) for held in ranks("out") for name, values in extra.items())
    assert merges_to("out")


def test_one_expert_may_have_another_dtype():
    name = EXPERT.format(6, "down")
    whole = changed(lambda tensors: tensors.update({name: np.ones(tensors[name].shape, np.float64)}))
    sw("split", "model", "--ep", 2, "-o", "out")
    assert same(ranks("out")[1][name], whole[name]) and name not in ranks("out")[0]


def test_a_later_experts_fault_is_named():
    name = EXPERT.format(6, "down")
    changed(lambda tensors: tensors.update({name: tensors[name][1:]}))
    refused("split", "model", "--tp", 2, "-o", "out", says=[f"{name} has the shape"])
    changed(lambda tensors: [tensors.pop(EXPERT.format(7, role)) for role in ("gate", "up", "down")])
    refused("split", "model", "--tp", 2, "-o", "out", says=["missing", EXPERT.format(7, "gate")])


def test_scales_follow_their_own_experts():
    tensors = load_raw(GLM / "model.safetensors")
    for number, (name, (_, shape, _)) in enumerate(list(tensors.items())):
        if ".experts." in name:
            scales = np.arange(np.prod(shape) // 4, dtype=np.float32) + number
            tensors[name] = ("F8_E4M3", shape, bytes(int(np.prod(shape))))
            tensors[name + "_scale_inv"] = ("F32", (shape[0] // 2, shape[1] // 2), scales.tobytes())
    save_raw("model/model.safetensors", tensors)
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [2, 2]}
    write(
        "model/config.json", json.dumps(json.loads((GLM / "config.json").read_text()) | {"quantization_config": scheme})
    )
    sw("split", "model", "--tp", 2, "-o", "out")
    held = load_raw(sorted(Path("out").glob("rank-*"))[1])
    for number in range(8):
        name = EXPERT.format(number, "up") + "_scale_inv"
        assert held[name][2] == tensors[name][2][len(tensors[name][2]) // 2 :]


def test_a_number_with_a_leading_zero_does_not_share_a_place_in_a_stack():
    twin = EXPERT.format("07", "up")
    changed(lambda tensors: tensors.update({twin: tensors[EXPERT.format(6, "up")]}))
    refused("split", "model", "--tp", 2, "--format", "vllm", "-o", "out", says=[f"--drop {twin}", "the same numbers"])
