"""Types of model, each against itself whole. `./dev models` does the same for all of them."""

import copy

import cutting
import pytest
import shardwright.torch as swt
from processes import on_ranks
from required import REQUIRED
from shardwright import Error
from training import batch, tiny
from transformers.models.mamba2 import modeling_mamba2

# At tp 3 the second rank has one head of the first group and two of the second.
EIGHT = {"num_attention_heads": 8, "num_key_value_heads": 2}
AWKWARD = {
    "a norm over all keys": ("olmo2", EIGHT, {}),
    "a gain for each key head": ("cohere", EIGHT | {"use_qk_norm": True}, {}),
    "a size in the config": ("phi3", EIGHT, {}),
    "interleaved keys": ("qwen3_next", {"linear_num_value_heads": 8, "linear_num_key_heads": 2}, {}),
    "a buffer and a grouped norm": ("falcon_h1", {"mamba_n_groups": 2}, {"serves": True}),
    "four turns": ("codegen", {"n_head": 8, "rotary_dim": 4}, {}),
    "a bias for each head": ("bloom", {}, {"serves": True}),
    "a bias in the mask": ("falcon", {"alibi": True}, {}),
    "a flag that is not handed down": ("gpt2", {}, {"serves": True}),
    "a bias that blocks share": ("t5", {"num_decoder_layers": 2}, {"serves": True}),
    "a bias beside the head": ("bert", {}, {"patterns": {"norm": "col", "embedding": "col"}}),
    "cut inputs": ("gptj", {}, {"patterns": {"attention": "hidden", "mlp": "hidden"}}),
    "a bare parameter": ("dinov2", {}, {"rule": [{"match": "**.lambda1", "dim": 0}]}),
}


def require_trained(outcome, whole=()):
    if isinstance(outcome, Exception):
        raise outcome
    assert outcome == whole


@pytest.fixture(scope="module")
def required():
    return cutting.examine_types(2, REQUIRED, steps=1)


@pytest.mark.parametrize("model_type", REQUIRED)
def test_a_required_type_trains_at_tp_2(required, model_type):
    # Gemma 3's projector is a bare matrix.
    require_trained(required[model_type], ("project",) if model_type == "gemma3" else ())


@pytest.fixture(scope="module")
def awkward():
    def work(name):
        model_type, changes, options = AWKWARD[name]
        whole, inputs = cutting.tiny_case(model_type, **changes)
        if model_type == "t5":
            whole.gradient_checkpointing_enable({"use_reentrant": True})
        return cutting.examine(whole, cutting.padded(inputs), steps=1, **options)

    return cutting.examine_all(3, list(AWKWARD), work)


@pytest.mark.parametrize("name", AWKWARD)
def test_uneven_heads(awkward, name):
    require_trained(awkward[name], ("lambda1",) if name == "a bare parameter" else ())


def test_no_collective_is_left_out_in_silence():
    def fused(projected, *_rest, outproj_weight, **_options):
        return projected[..., : outproj_weight.shape[1]] @ outproj_weight.T

    def work(mamba, inputs, llama):
        # As where mamba_ssm is installed.
        modeling_mamba2.mamba2_split_conv1d_scan_combined = lambda *_args, **_options: None
        model = swt.parallelize(copy.deepcopy(mamba), tp=2)
        expected = mamba(**inputs, use_cache=False).logits
        modeling_mamba2.mamba2_split_conv1d_scan_combined = fused
        cutting.require_close("the logits", model(**inputs, use_cache=False).logits, expected)
        assert all(module.training for module in model.modules())

        mlp = llama.model.layers[1].mlp
        mlp.forward = lambda x: mlp.up_proj(x) @ mlp.down_proj.weight.T
        with pytest.raises(Error, match=r"never called model.layers.1.mlp.down_proj"):
            swt.parallelize(llama, tp=2)(**batch())

    on_ranks(2, work, *cutting.tiny_case("mamba2"), tiny("llama"))


def test_a_size_in_a_shared_config_is_the_modules_alone():
    def work(whole):
        model = swt.parallelize(whole, tp=2)
        own = model.model.layers[0].self_attn.config
        model.set_attn_implementation("eager")
        return model.config.num_attention_heads, own.num_attention_heads, own._attn_implementation

    assert on_ranks(2, work, tiny("phi3"))[0] == (6, 3, "eager")
