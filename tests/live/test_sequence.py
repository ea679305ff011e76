"""Sequence parallelism gives the whole model's results, and sends what Megatron's does."""

import copy
import functools

import pytest
import shardwright
import shardwright.torch as swt
import torch
from processes import collectives_run, on_ranks
from training import batch, require_close, require_same_gradients, tiny, trains_alike

CUT = functools.partial(swt.parallelize, sequence_parallel=True)


@pytest.mark.parametrize("tp", [2, 4])
def test_it_trains(tp):
    """Nine tokens are shared unevenly."""

    def work(models):
        for whole, more in models:
            trains_alike(whole, functools.partial(CUT, tp=tp), steps=3, **more)

    experts = tiny("qwen2_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16,
                   shared_expert_intermediate_size=20, router_aux_loss_coef=1.0)  # fmt: skip
    models = [(tiny("qwen3", head_dim=8, attention_bias=True), {}), (tiny("gpt2"), {}), (tiny("olmo2"), {})]
    models.append((tiny("opt", ffn_dim=20, word_embed_proj_dim=48), {}))
    on_ranks(tp, work, [*models, (experts, {"output_router_logits": True})])


def test_norms_see_their_own_tokens_and_no_block_reduces_whole_values():
    def work(layers):
        model, seen = CUT(tiny("llama", num_hidden_layers=layers), tp=2), []
        model.model.layers[1].input_layernorm.register_forward_hook(lambda _, args, y: seen.append(y.shape[1]))
        with collectives_run() as counts:
            model(**batch(length=8)).loss.backward()
        assert seen == [4]
        return counts

    two, three = (on_ranks(2, work, layers)[0] for layers in (2, 3))
    # The two all-reduces are those of the norms' weights.
    assert three - two == {"all_gather": 4, "reduce_scatter": 4, "all_reduce": 2}


def test_hidden_states_recomputation_and_decoding():
    def work(whole):
        model = CUT(copy.deepcopy(whole), tp=2)
        found, expected = (one(**batch(), output_hidden_states=True).hidden_states for one in (model, whole))
        for number, pair in enumerate(zip(found, expected, strict=True)):
            require_close(f"hidden state {number}", *pair)
        ids = batch()["input_ids"]
        assert torch.equal(*(one.generate(ids, max_new_tokens=4, do_sample=False) for one in (model, whole)))
        for is_reentrant in (False, True):
            model.train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
            for one in (model, whole):
                one.zero_grad()
                # Passes of several lengths wait for one backward().
                sum(one(**batch(length=length)).loss for length in (7, 10, 4)).backward()
            require_same_gradients(model, whole)

    on_ranks(2, work, tiny("llama", num_hidden_layers=3))


def test_a_block_that_is_given_values_for_each_token_is_refused():
    def work(model):
        with pytest.raises(shardwright.Error, match=r"cannot cut the sequence in model\.layers\.0"):
            CUT(model, tp=2)

    sizes = {"head_dim": 8, "global_head_dim": 8, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 101}
    on_ranks(2, work, tiny("gemma4_text", **sizes))
