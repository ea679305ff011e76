"""PEFT's adapters on a cut model train as they do on the whole one."""

import copy
import functools

import peft
import pytest
import shardwright
import shardwright.torch as swt
import torch
from processes import on_ranks
from training import batch, require_close, require_same_gradients, tiny, trains_alike

LORA = functools.partial(peft.LoraConfig, r=3, init_lora_weights=False, task_type="CAUSAL_LM")
ADAPTERS = {
    "all linear maps": LORA(target_modules="all-linear", lora_bias=True),
    "the table and the head": LORA(target_modules=["embed_tokens", "lm_head"]),
    "trained copies": LORA(target_modules=["v_proj"], modules_to_save=["embed_tokens", "lm_head", "input_layernorm"]),
    "DoRA": LORA(target_modules=["k_proj", "o_proj", "down_proj"], use_dora=True),
    "some tokens": LORA(target_modules=["q_proj"], trainable_token_indices=[4, 50, 99]),
    "IA3": peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "LoHa": peft.LoHaConfig(r=2, target_modules=["v_proj", "o_proj"], init_weights=False),
    "a prompt": peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
}


def adapted(model, config):
    torch.manual_seed(1)
    return peft.get_peft_model(model, copy.deepcopy(config)).eval()


def train_all(cases, settings):
    for name, whole in cases.items():
        try:
            trains_alike(whole, functools.partial(swt.parallelize, **settings), steps=2)
        except Exception as problem:
            raise AssertionError(name) from problem


def test_each_kind_with_uneven_heads():
    base = functools.partial(tiny, "llama", num_attention_heads=9, num_key_value_heads=3, hidden_size=36)
    cases = {name: adapted(base(attention_bias=True, mlp_bias=True), config) for name, config in ADAPTERS.items()}
    on_ranks(2, train_all, cases, {"tp": 2})


def test_fused_weights_and_experts():
    experts = LORA(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    cases = {
        "transposed": adapted(tiny("gpt2"), LORA(target_modules=["c_attn", "c_proj"], fan_in_fan_out=True)),
        "fused": adapted(tiny("phi3"), LORA(target_modules="all-linear")),
        "experts": adapted(tiny("mixtral", num_local_experts=3, intermediate_size=24), experts),
    }
    on_ranks(3, train_all, cases, {"tp": 3})


@pytest.mark.parametrize("is_late", [False, True])
def test_lora_comes_before_or_after_the_cut(is_late):
    def work(base):
        config = LORA(target_modules=["q_proj", "k_proj", "o_proj", "down_proj", "lm_head"])
        if is_late:
            model = adapted(swt.parallelize(copy.deepcopy(base), tp=2), config)
        else:
            model = swt.parallelize(adapted(copy.deepcopy(base), config), tp=2)
        whole = adapted(base, config)
        for one in (whole, model):
            optimizer = torch.optim.SGD(one.parameters(), 0.1)
            one(**batch()).loss.backward()
            optimizer.step()
        require_same_gradients(model, whole)
        expected = whole(**batch(1)).logits
        require_close("the logits after a step", model(**batch(1)).logits, expected)
        with whole.disable_adapter(), model.disable_adapter():
            require_close("the base's logits", model(**batch(1)).logits, whole(**batch(1)).logits)
        require_close("the merged logits", model.merge_and_unload()(**batch(1)).logits, expected)

    on_ranks(2, work, tiny("llama"))


def test_what_cannot_be_followed_is_refused():
    def work(base):
        prefix = adapted(copy.deepcopy(base), peft.PrefixTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"))
        with pytest.raises(shardwright.Error, match="prefix tuning"):
            swt.parallelize(prefix, tp=2)
        with pytest.raises(shardwright.Error, match=r"wraps all of model\.layers\.0\.mlp"):
            swt.parallelize(
                adapted(copy.deepcopy(base), LORA(target_modules=["q_proj"], modules_to_save=["mlp"])), tp=2
            )
        late = adapted(swt.parallelize(copy.deepcopy(base), dp=2), LORA(target_modules=["q_proj"]))
        with pytest.raises(shardwright.Error, match=r"q_proj\.lora_A.* was added after the model was cut"):
            late(**batch())
        model = swt.parallelize(base, tp=2)
        model.model.layers[1].mlp.down_proj = torch.nn.Linear(35, 48)
        with pytest.raises(shardwright.Error, match=r"layers\.1\.mlp\.down_proj was replaced"):
            model(**batch())

    on_ranks(2, work, tiny("llama"))
