"""Tensor parallelism gives the whole model's loss and gradients."""

import functools

import pytest
import shardwright.torch as swt
from processes import on_ranks
from training import tiny, trains_alike


def trains(whole, **settings):
    trains_alike(whole, functools.partial(swt.parallelize, **settings))


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_even_heads(model_type):
    on_ranks(2, functools.partial(trains, tiny(model_type, head_dim=8, attention_bias=True), tp=2))
