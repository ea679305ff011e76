"""Runs that transformers held in memory go back to releases that it saved, and it loads them."""

import json
from pathlib import Path

import pytest
from support import all_raw, sw, sw_json

TEXT = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}  # fmt: skip
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2,
          "image_size": 8, "patch_size": 4}  # fmt: skip
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 24, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8,
          "linear_num_key_heads": 2, "linear_num_value_heads": 4}  # fmt: skip
MULTIMODAL = {
    "llava": {"text_config": TEXT | {"model_type": "llama"}, "image_token_id": 95,
              "vision_config": VISION | {"model_type": "clip_vision_model"}},
    "gemma3": {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
    "qwen3_5": {"text_config": TEXT | HYBRID, "vision_config": QWEN_VISION},
    "qwen3_5_moe": {"text_config": TEXT | HYBRID | EXPERTS | {"shared_expert_intermediate_size": 16},
                    "vision_config": QWEN_VISION},
}  # fmt: skip


def released_and_trained(auto, config):
    """Saves the release in bf16. Returns its state, and the model after training."""
    import torch

    torch.manual_seed(0)
    model = auto.from_config(config).to(torch.bfloat16)
    model.save_pretrained("release")
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.float()
    with torch.no_grad():
        for tensor in model.parameters():
            tensor += torch.randn_like(tensor) / 8
    return before, model


def serves(auto, expected):
    import torch

    changed = sw_json("merge", "run", "--like", "release", "-o", "served", "--no-sync")["account"]["changed"]
    assert {k: v[:2] for k, v in all_raw("served").items()} == {k: v[:2] for k, v in all_raw("release").items()}
    model, loading = auto.from_pretrained("served", output_loading_info=True)
    assert not any(loading.values()), loading
    assert model.dtype == torch.bfloat16
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor.to(torch.bfloat16), expected[name].to(torch.bfloat16)), name
    sw("check", "served", "--against", "run", "--like", "release")
    return {entry["name"] for entry in changed if "from the release" in entry["why"]}


def save_run(state):
    import torch

    Path("run").mkdir()
    torch.save({"model": state}, "run/state.pt")


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_a_mixture_from_memory(peers, kind):
    from transformers import AutoConfig
    from transformers import AutoModelForCausalLM as Auto

    sizes = TEXT | (EXPERTS if kind == "qwen3_moe" else {"num_local_experts": 4, "num_experts_per_tok": 2})
    _, model = released_and_trained(Auto, AutoConfig.for_model(kind, **sizes))
    save_run(model.state_dict())
    assert not serves(Auto, model.state_dict())


@pytest.mark.parametrize("kind", MULTIMODAL)
@pytest.mark.parametrize("saved", ["without its towers", "as a language model"])
def test_a_frozen_tower_comes_from_the_release(peers, kind, saved):
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers import AutoModelForImageTextToText as Auto

    before, model = released_and_trained(Auto, AutoConfig.for_model(kind, **json.loads(json.dumps(MULTIMODAL[kind]))))
    text = {k: v for k, v in model.state_dict().items() if k.startswith(("model.language_model.", "lm_head."))}
    if saved == "without its towers":
        save_run(text)
    else:
        alone = AutoModelForCausalLM.from_config(model.config.text_config).float()
        alone.load_state_dict({name.replace("language_model.", ""): tensor for name, tensor in text.items()})
        alone.save_pretrained("run")
    assert len(serves(Auto, before | text)) == len(before) - len(text)
