"""Mixtures of experts under tp and ep give the whole model's losses and gradients."""

import contextlib
import copy
import functools
import itertools
from unittest import mock

import peft
import pytest
import shardwright
import shardwright.torch as swt
import torch
import torch.distributed as dist
from mixtures import OneByOne, mixture, one_by_one
from processes import on_ranks
from torch import nn
from training import batch, gathered, require_close, require_same_gradients, trains_alike

WHOLE = {"patterns": {"moe": "whole"}}
ROUTERS_LOSS = {"output_router_logits": True}
IMPLEMENTATIONS = ("eager", "batched_mm", "grouped_mm")


def kinds():
    """A gated shared expert; biases, transposed; tokens weighed beforehand; a shared expert beside the block."""
    return [
        mixture("qwen2_moe", implementation="grouped_mm"),
        mixture("gpt_oss"),
        mixture("llama4_text", intermediate_size_mlp=20),
        mixture("granitemoeshared", implementation="batched_mm", shared_intermediate_size=10),
    ]


def goes_back_alike(whole, model, loss_of):
    """`loss_of` takes a model and a replica."""
    own, replicas = swt.replica(model)
    losses = [loss_of(whole, replica) for replica in range(replicas)]
    (sum(losses) / replicas).backward()
    loss = loss_of(model, own)
    loss.backward()
    require_close("the loss", loss, losses[own])
    require_same_gradients(model, whole)


def each_goes_back(models, layouts, more=()):
    for whole, settings in itertools.product(models, layouts):
        try:
            goes_back_alike(*with_cut(copy.deepcopy(whole), **settings), functools.partial(uneven_loss, **dict(more)))
        except Exception as problem:
            raise AssertionError(f"{type(whole).__name__} with {settings}") from problem


def uneven_loss(model, replica, **more):
    return model(**batch(replica, 1 + replica, 6 + 3 * replica), use_cache=False, **more).loss


def with_cut(whole, **settings):
    return whole, swt.parallelize(copy.deepcopy(whole), **settings)


@contextlib.contextmanager
def calls_of(collective):
    with mock.patch.object(dist, collective, wraps=getattr(dist, collective)) as watched:
        yield watched.call_args_list


def test_each_kind_of_experts():
    on_ranks(2, each_goes_back, kinds(), [{"tp": 2}, {"ep": 2}, {"tp": 2, **WHOLE}])


def test_each_implementation_with_counts_and_widths_that_do_not_divide():
    """Widths of 6, 5 and 5 are too ragged for grouped_mm, and one rank of ep has a single expert."""
    models = [mixture("gpt_oss", implementation=one) for one in IMPLEMENTATIONS]
    models.append(mixture("mixtral", implementation="grouped_mm"))
    on_ranks(3, each_goes_back, models, [{"tp": 3}, {"ep": 3}])


def test_ep_with_other_axes():
    whole = mixture("qwen2_moe", router_aux_loss_coef=1.0)
    layouts = [{"tp": 2}, {"tp": 2, "sequence_parallel": True, **WHOLE}, {"dp": 2}, {"fsdp": 2}]
    on_ranks(4, each_goes_back, [whole], [{"ep": 2, **layout} for layout in layouts], ROUTERS_LOSS)


def test_the_routers_loss_over_ten_steps():
    """It reaches the router by a way that crosses no collective, and must count once."""
    whole = mixture("mixtral", router_aux_loss_coef=1.0)
    assert whole(**batch(), **ROUTERS_LOSS).loss - whole(**batch()).loss > 1

    def work():
        each_goes_back([whole], [{"tp": 2}], ROUTERS_LOSS)
        trains_alike(whole, functools.partial(swt.parallelize, ep=2), **ROUTERS_LOSS)

    on_ranks(2, work)


def test_a_rank_whose_experts_get_no_token():
    def work():
        for implementation in IMPLEMENTATIONS:
            whole = mixture("gpt_oss", implementation=implementation)
            whole.model.layers[0].mlp.router.bias.data[3:] = -1e4
            whole, model = with_cut(whole, ep=2)
            goes_back_alike(whole, model, uneven_loss)
            assert not gathered(model.model.layers[0].mlp.experts.down_proj.grad)[3:].any()
        whole, model = with_cut(mixture("llama4_text", 8, intermediate_size_mlp=20, num_experts_per_tok=1), ep=2)
        for one in (whole, model):
            one.model.layers[0].feed_forward.router.register_forward_hook(first_experts_only)
        goes_back_alike(whole, model, uneven_loss)

    def first_experts_only(_router, _args, output):
        return output[0] * (torch.arange(8) < 4), output[1]

    on_ranks(2, work)


def test_frozen_parts_and_recomputation():
    def work():
        for trained in (lambda name: "experts." not in name, lambda name: "layers.1.mlp.experts.down" in name):
            whole = mixture("qwen3_moe", num_hidden_layers=2)
            for name, parameter in whole.named_parameters():
                parameter.requires_grad_(trained(name))
            goes_back_alike(*with_cut(whole, ep=2), uneven_loss)
        for reentrant in (False, True):
            whole, model = with_cut(mixture("qwen3_moe", num_hidden_layers=2).train(), ep=2)
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            goes_back_alike(whole, model, uneven_loss)

    on_ranks(2, work)


def test_a_rank_serves_gradients_that_only_another_needs():
    def work():
        whole, model = with_cut(mixture("qwen3_moe").requires_grad_(False), ep=2)
        gradients = []
        for one in (whole, model):
            x = torch.randn(1, 6, 48, generator=torch.Generator().manual_seed(1)).requires_grad_(dist.get_rank() == 0)
            factor = torch.ones((), requires_grad=True)
            (one(inputs_embeds=x).logits.square().mean() * factor).backward()
            gradients.append(x.grad)
        if dist.get_rank() == 0:
            require_close("the inputs' gradient", gradients[1], gradients[0])

    on_ranks(2, work)


def test_replicas_that_stop_generating_at_different_times():
    def work():
        whole, model = with_cut(mixture("qwen3_moe"), ep=2)
        ids, asked = batch(dist.get_rank(), 1, 4)["input_ids"], {"max_new_tokens": 2 + 3 * dist.get_rank()}
        assert torch.equal(model.generate(ids, **asked), whole.generate(ids, **asked))
        with torch.set_grad_enabled(dist.get_rank() == 0), pytest.raises(shardwright.Error, match="out of step at"):
            model.model.layers[0].mlp(torch.ones(1, 2, 48))

    on_ranks(2, work)


def test_half_precision():
    """The cut model is about as near to the whole one in f32 as the whole one in bf16 is."""

    def work():
        exact, x = mixture("mixtral", implementation="grouped_mm"), torch.randn(2, 9, 48)
        for settings in ({"ep": 2}, {"tp": 2}):
            models = [exact, *with_cut(copy.deepcopy(exact).bfloat16(), **settings)]
            results = [one.model.layers[0].mlp(x.bfloat16().to(one.dtype)) for one in models]
            results[2].sum().backward()
            assert results[2].dtype == torch.bfloat16
            assert (results[2] - results[0]).norm() < 2 * (results[1] - results[0]).norm()

    on_ranks(2, work)


def test_a_token_goes_once_to_each_rank_that_needs_it():
    def work():
        whole, model = with_cut(mixture("qwen3_moe", 6, num_experts_per_tok=3), ep=2)
        x = torch.randn(1, 20, 48, generator=torch.Generator().manual_seed(dist.get_rank()))
        owners = whole.model.layers[0].mlp.gate(x)[2] // 3
        with calls_of("all_to_all_single") as calls, torch.no_grad():
            model.model.layers[0].mlp(x)
        _counts, going, coming = (call.args for call in calls)
        assert going[3] == coming[2] == [int((owners == rank).any(1).sum()) for rank in (0, 1)]

    on_ranks(2, work)


def test_one_sum_each_way_serves_a_mixture_and_its_shared_expert():
    """With the attention's that makes two for a block. The third going back is for the router's gradient."""

    def work():
        for whole, settings in [(one, {}) for one in (*kinds(), one_by_one())] + [(kinds()[0], WHOLE)]:
            decoder, x = swt.parallelize(whole, tp=2, **settings).model, torch.randn(2, 7, 48, requires_grad=True)
            with calls_of("all_reduce") as forward:
                y = decoder(inputs_embeds=x).last_hidden_state
            with calls_of("all_reduce") as backward:
                y.square().sum().backward()
            sizes = [call.args[0].numel() for call in backward]
            assert (len(forward), sizes.count(x.numel()), len(sizes)) == (2, 2, 3), type(whole).__name__

    on_ranks(2, work)


def test_a_balancing_bias_moves_as_in_the_whole_model():
    def balance(router, _args, output):
        load = torch.bincount(output[2].flatten(), minlength=5).float()
        router.e_score_correction_bias += 0.02 * (load.mean() - load).sign()

    def work():
        whole = mixture("glm4_moe", n_routed_experts=5, first_k_dense_replace=0)
        whole.model.layers[0].mlp.gate.register_forward_hook(balance)
        bias = trains_alike(whole, functools.partial(swt.parallelize, tp=2), 3).model.layers[0].mlp.gate
        assert bias.e_score_correction_bias.any()
        assert torch.equal(bias.e_score_correction_bias, whole.model.layers[0].mlp.gate.e_score_correction_bias)

    on_ranks(2, work)


def test_lora_on_experts():
    def work():
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
        whole = peft.get_peft_model(mixture("gpt_oss", 3, "grouped_mm", intermediate_size=12), config)
        each_goes_back([whole], [{"ep": 2}, {"tp": 2}, {"tp": 2, **WHOLE}])
        config.target_parameters = ["experts.gate_up_proj"]
        each_goes_back([peft.get_peft_model(mixture("granitemoe"), config)], [{"tp": 2}])

    on_ranks(2, work)


def test_experts_that_are_kept_one_by_one():
    """Some get no token."""
    names = {"router": "gate", "shared": "shared_experts", "gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
    sizes = {"hidden": 8, "experts": 3, "top_k": 2, "width": 7, "shared_width": 4}
    rule = {"match": "0", "kind": "moe", "mode": "width", "bias": True, "activation": "silu", "names": names, **sizes}

    def work():
        each_goes_back([one_by_one(24)], [{"tp": 2}])
        torch.manual_seed(0)
        x, own = torch.randn(2, 5, 8), nn.Sequential(OneByOne(8, 3, 7, bias=True, shared=4), nn.Linear(8, 2))
        goes_back_alike(*with_cut(own, tp=2, rule=[rule]), lambda model, _: model(x).square().mean())

    on_ranks(2, work)


def test_what_cannot_be_dealt_is_refused_before_anything_changes():
    def refused(model, words, **settings):
        before = dict(model.named_parameters())
        with pytest.raises(shardwright.Error, match=words):
            swt.parallelize(model, **settings)
        assert all(parameter is before[name] for name, parameter in model.named_parameters())

    def work():
        refused(one_by_one(), r"experts\.0\..* over ep(?s:.*)modules of their own", ep=2)
        refused(one_by_one(), r"experts\.0\..* over tp", tp=2, **WHOLE)
        rule = [{"match": "model.norm.weight", "dim": 0, "axes": ["ep"]}]
        refused(mixture("qwen3_moe"), "cannot cut model.norm.weight over ep", ep=2, rule=rule)
        model = mixture("qwen3_moe", num_hidden_layers=2)
        model.model.layers[1].mlp.experts.forward = lambda x, routing: x
        refused(model, r"layers\.1\.mlp\.experts(?s:.*)its forward takes \(x, routing\)", ep=2)
        swt.parallelize(model, ep=2, rule=[{"match": "model.layers.1.mlp.experts", "mode": "replicate"}])
        model = mixture("qwen3_moe")
        model.model.layers[0].mlp.experts.gain = nn.Parameter(torch.ones(5))
        refused(model, r"experts\.gain", ep=2)

    on_ranks(2, work)
