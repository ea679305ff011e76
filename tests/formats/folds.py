"""What PEFT said of an adapted model, which a judge keeps in one file beside the run's folder."""

import numpy as np
from support import load


def recorded(run, part):
    facts = load(f"{run}.safetensors")
    return {name.removeprefix(f"{part}/"): values for name, values in facts.items() if name.startswith(f"{part}/")}


def require_fold(folder, run):
    """Two ways of summing in f32 differ by a few units in the last place. A tied head may be stored or not."""
    ours, theirs = load(f"{folder}/model.safetensors"), recorded(run, "folded")
    for tensors in (ours, theirs):
        tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name], values, rtol=0, atol=2e-6, err_msg=name)


def require_adapter(folder, run):
    """PEFT also saves a frozen table that has an update, which it does not need."""
    ours, theirs = load(f"{folder}/adapter_model.safetensors"), recorded(run, "adapter")
    theirs = {name: values for name, values in theirs.items() if not name.endswith("base_layer.weight")}
    assert {name: values.tobytes() for name, values in ours.items()} == {k: v.tobytes() for k, v in theirs.items()}
