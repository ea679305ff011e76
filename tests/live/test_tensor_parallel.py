"""Tensor parallelism gives the whole model's loss and gradients, and leaves the model's own features working."""

import copy
import functools

import pytest
import shardwright.torch as swt
import torch
import transformers
from processes import collectives_run, on_ranks
from training import batch, gathered, require_close, require_same_gradients, tiny, trains_alike


@pytest.mark.parametrize(("tp", "heads", "kv_heads"), [(2, 6, 2), (3, 8, 2), (4, 6, 1)])
def test_ten_steps_of_adam(tp, heads, kv_heads):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 8}
    whole = tiny("qwen3", attention_bias=True, tie_word_embeddings=True, **sizes)
    on_ranks(tp, lambda: trains_alike(whole, functools.partial(swt.parallelize, tp=tp)) and None)


def test_a_block_has_four_all_reduces():
    def work():
        counts = []
        for layers in (1, 2):
            model = swt.parallelize(tiny("llama", num_hidden_layers=layers), tp=2)
            with collectives_run() as run:
                model(**batch()).loss.backward()
            counts.append(run)
        return counts

    one, two = on_ranks(2, work)[0]
    assert two - one == {"all_reduce": 4}
    # The table's sum, the head's logits and their gradient, and the comparison of the ranks' inputs.
    assert one == {"all_reduce": 4 + 2, "all_gather": 2}


def test_recomputation_accumulation_and_the_gradient_of_an_input():
    def work(whole):
        model = swt.parallelize(copy.deepcopy(whole), tp=3).train()
        for is_reentrant in (False, True):
            model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
            given = []
            for one in (model, whole):
                one.zero_grad()
                one(**batch(0)).loss.backward()
                given.append(torch.linspace(-1, 1, 2 * 9 * 48).reshape(2, 9, 48).requires_grad_())
                one(inputs_embeds=given[-1], labels=batch(1)["labels"]).loss.backward()
            require_same_gradients(model, whole)
            require_close("the gradient of the input", given[0].grad, given[1].grad)

    on_ranks(3, work, tiny("qwen3", head_dim=8))


def test_generate_gives_the_same_tokens():
    def work(whole):
        model, ids = swt.parallelize(copy.deepcopy(whole), tp=3), batch()["input_ids"]
        mask = torch.ones_like(ids)
        mask[0, :3] = 0
        for more in ({}, {"num_beams": 2}, {"cache_implementation": "static"}):
            with torch.inference_mode():
                both = [one.generate(ids, attention_mask=mask, max_new_tokens=5, **more) for one in (model, whole)]
            assert torch.equal(*both), more

    on_ranks(3, work, tiny("llama"))


def test_an_id_outside_the_table_fails_on_every_rank():
    def work(whole):
        model = swt.parallelize(whole, tp=2)
        for wrong in (101, -1):
            with pytest.raises(IndexError):
                model(torch.tensor([[5, wrong]]))

    on_ranks(2, work, tiny("llama"))


def test_sixteen_bits_round_no_worse_than_in_the_whole_model():
    def error(model, exact):
        pairs = zip(model.parameters(), exact.parameters(), strict=True)
        return sum((gathered(one.grad).float() - right.grad).square().sum() for one, right in pairs) ** 0.5

    def work(exact):
        exact(**batch()).loss.backward()
        for autocasts in (False, True):
            whole = copy.deepcopy(exact).to(torch.float32 if autocasts else torch.bfloat16)
            whole.zero_grad()
            model = swt.parallelize(copy.deepcopy(whole), tp=3)
            for one in (model, whole):
                with torch.autocast("cpu", enabled=autocasts):
                    loss = one(**batch()).loss
                loss.backward()
            assert error(model, exact) < 1.5 * error(whole, exact)

    on_ranks(3, work, tiny("qwen3", head_dim=8, attention_bias=True).bfloat16().float())


def test_doubles_agree_to_their_own_precision():
    def work(whole):
        model = swt.parallelize(copy.deepcopy(whole), tp=3)
        for one in (model, whole):
            one(batch()["input_ids"]).logits.square().mean().backward()
        for own, right in zip(model.parameters(), whole.parameters(), strict=True):
            assert torch.allclose(gathered(own.grad), right.grad, rtol=0, atol=1e-13)

    on_ranks(3, work, tiny("gpt2").double())


@pytest.mark.parametrize("settings", [{"tp": 2}, {"pp": 2}])
def test_a_body_whose_config_ties_a_head_that_it_lacks(settings):
    def loss(output, _labels):
        return output.last_hidden_state[..., ::2].square().mean()

    def work(whole):
        model = swt.parallelize(copy.deepcopy(whole), **settings)
        expected = loss(whole(batch()["input_ids"]), None)
        expected.backward()
        require_close("the loss", swt.step(model, **batch(), loss=loss), expected)
        require_same_gradients(model, whole)
        return [name for name, _ in model.named_parameters()]

    names = on_ranks(2, work, tiny("llama", tie_word_embeddings=True).model)
    assert ("embed_tokens.weight" in names[1]) == ("tp" in settings)


def test_a_tower_with_fewer_heads_than_ranks():
    def work(whole):
        model, inputs = swt.parallelize(copy.deepcopy(whole), tp=3), batch()
        inputs["input_ids"][:, :4] = 100
        for one in (model, whole):
            one(**inputs, pixel_values=torch.linspace(-1, 1, 2 * 3 * 64).reshape(2, 3, 8, 8)).loss.backward()
        require_same_gradients(model, whole)

    tower = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 2}
    tower |= {"image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(
        vision_config=tower,
        text_config=tiny("llama").config,
        image_token_index=100,
    )
    on_ranks(3, work, transformers.LlavaForConditionalGeneration(config).eval())
