"""Runs that transformers held in memory go back to releases that it saved, and it loads them."""

import json
import shutil
from pathlib import Path

import pytest
from support import all_raw, refused, sw, sw_json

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
    "llama4": {"text_config": TEXT | {"num_local_experts": 2, "intermediate_size_mlp": 16},
               "vision_config": VISION | {"vision_output_dim": 16, "projector_input_dim": 16,
                                          "projector_output_dim": 16}},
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
    text = {k: v for k, v in model.state_dict().items() if "language_model." in k or k.startswith("lm_head.")}
    if saved == "without its towers":
        save_run(text)
    else:
        alone = AutoModelForCausalLM.from_config(model.config.text_config).float()
        alone.load_state_dict({name.replace("language_model.", ""): tensor for name, tensor in text.items()})
        alone.save_pretrained("run")
    assert len(serves(Auto, before | text)) == len(before) - len(text)


def multimodal(kind):
    """Saves the release. Returns the trained model, and its language model as a model of its own."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    config = AutoConfig.for_model(kind, **json.loads(json.dumps(MULTIMODAL[kind])))
    _, model = released_and_trained(AutoModelForImageTextToText, config)
    return model, AutoModelForCausalLM.from_config(model.config.text_config).float()


def require_same_logits(folder, model):
    import transformers
    from adapters_by_peft import outputs_of

    kind = getattr(transformers, json.loads(Path(folder, "config.json").read_text())["architectures"][0])
    loaded, loading = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    assert abs(outputs_of(loaded) - outputs_of(model)).max() < 1e-4


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_language_model_takes_its_own_part_of_a_bases_config(peers, kind):
    _, alone = multimodal(kind)
    save_run(alone.state_dict())
    sw("merge", "run", "--base", "release", "-o", "out", "--no-sync")
    require_same_logits("out", alone)
    sw("check", "out", "--against", "run", "--base", "release")
    shutil.copy("release/config.json", "out")
    sw("check", "out", "--against", "run", "--base", "release", status=1)


@pytest.mark.parametrize("base", ["release", "release/config.json"])
def test_a_base_gives_no_tower(peers, base):
    model, _ = multimodal("llava")
    save_run({name: tensor for name, tensor in model.state_dict().items() if "language" in name or "lm_head" in name})
    refused("merge", "run", "--base", base, "-o", "out", says=["no tensors for", "vision_", "--like"])
    sw("merge", "run", "--base", base, "--format", "dcp", "-o", "resumed", "--no-sync")
    sw("merge", "run", "--base", base, "--assume-complete", "-o", "out", "--no-sync")
    assert "lacks a tower" in sw("check", "out", "--against", "run", "--base", base, status=1).stdout


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe", "llama4"])
def test_an_adapter_of_the_language_model_folds_into_the_whole(peers, kind):
    import peft
    import torch
    from adapters_by_peft import shake
    from transformers import AutoModelForCausalLM

    multimodal(kind)
    model = AutoModelForCausalLM.from_pretrained("release", dtype=torch.float32)
    model.resize_token_embeddings(100, mean_resizing=False)
    stacks = ["experts.down_proj"] if kind != "qwen3_5" else None
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=stacks,
                             modules_to_save=["embed_tokens", "lm_head"])  # fmt: skip
    model = peft.get_peft_model(model, config)
    shake([one for one in model.parameters() if one.requires_grad], 0.1)
    model.save_pretrained("adapter")
    sw("merge", "release", "--adapter", "adapter", "--dtype", "f32", "-o", "out", "--no-sync")
    require_same_logits("out", model)
    flags = ["--adapter", "adapter", "--like", "release"]
    sw("merge", "release", *flags, "-o", "served", "--no-sync")
    sw("check", "served", "--against", "release", *flags)
    assert all_raw("served").keys() == all_raw("release").keys()
