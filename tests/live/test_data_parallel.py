"""dp and fsdp, alone and over tp, give the whole model's loss, gradients and clipped Adam steps."""

import copy
import functools

import pytest
import shardwright.torch as swt
import torch
from processes import on_ranks
from torch import nn
from training import batch, gathered, require_close, require_same_gradients, tiny


def uneven():
    """As SmolLM2: at tp 2 both ranks hold the second KV head, and the table is tied."""
    return tiny("llama", num_attention_heads=9, num_key_value_heads=3, hidden_size=36, tie_word_embeddings=True)


def lm_loss(model, seed, _replica):
    return model(**batch(seed)).loss


def both_go_back(model, whole, step=0, loss_of=lm_loss):
    """The whole model has every replica's batch."""
    own, count = swt.replica(model)
    losses = [loss_of(whole, step * count + replica, replica) for replica in range(count)]
    (sum(losses) / count).backward()
    loss = loss_of(model, step * count + own, own)
    loss.backward()
    require_close(f"the loss of step {step}", loss, losses[own])


def trains(whole, steps=10, loss_of=lm_loss, **settings):
    whole = copy.deepcopy(whole)
    model = swt.parallelize(copy.deepcopy(whole), **settings)
    optimizers = [torch.optim.AdamW(one.parameters(), 1e-3, eps=1e-5, weight_decay=1) for one in (whole, model)]
    for step in range(steps):
        both_go_back(model, whole, step, loss_of)
        if step == 0:
            require_same_gradients(model, whole)
        norms = [nn.utils.clip_grad_norm_(one.parameters(), 0.1) for one in (model, whole)]
        assert norms[1] > 0.1
        require_close("the norm", *norms)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for (name, found), expected in zip(model.named_parameters(), whole.parameters(), strict=True):
        require_close(name, gathered(found), expected)
    return model, whole


def each(*cases):
    for case in cases:
        case()


@pytest.mark.parametrize(
    ("world", "layouts"),
    [(2, [{}, {"tp": 2}]), (3, [{"fsdp": 3}]), (4, [{"tp": 2, "fsdp": 2}, {"fsdp": 2}, {"tp": 2}])],
)
def test_ten_clipped_steps(world, layouts):
    on_ranks(world, each, *(functools.partial(trains, uneven(), **one) for one in layouts), seconds=40)
