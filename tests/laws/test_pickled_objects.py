"""Tensors that a pickle keeps outside its dicts and lists are never lost unasked."""

import argparse

import numpy as np
import pytest
from archives import FAKE_TORCH, Storage, tensor, torch_save
from support import load, refused, sw_json

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)


def _rebuild_parameter_with_state():
    pass


_rebuild_parameter_with_state.__module__ = "torch._utils"
FAKE_TORCH["torch._utils"]._rebuild_parameter_with_state = _rebuild_parameter_with_state


class Parameter:
    def __init__(self, values, **attributes):
        self.arguments = (tensor(values), False, {}, attributes)

    def __reduce__(self):
        return _rebuild_parameter_with_state, self.arguments


def left_out(*flags):
    result = sw_json("merge", "x.pt", "-o", "out", "--no-sync", *flags)
    assert load("out/model.safetensors")["a.w"].tolist() == VALUES.tolist()
    return [entry["name"] for entry in result["account"]["left_out"]]


@pytest.mark.parametrize(
    ("state", "name"),
    [
        ({"a.w": tensor(VALUES), "head": argparse.Namespace(weight=tensor(-VALUES))}, "head"),
        ({"a.w": tensor(VALUES), "b._packed_params": (tensor(-VALUES), None)}, "b._packed_params"),
        ({"a.w": tensor(VALUES), "table": Storage(VALUES)}, "table"),
        ({"a.w": Parameter(VALUES, scale=tensor(-VALUES))}, "a.w.__dict__"),
    ],
    ids=["object", "tuple", "storage", "attribute"],
)
def test_they_stop_a_write_until_they_are_dropped_by_name(state, name):
    torch_save("x.pt", state)
    refused("merge", "x.pt", "-o", "out", says=[name, "has tensors inside", "--drop"])
    assert name in left_out("--drop", name)


def test_a_trainer_s_bookkeeping_is_left_out_and_listed():
    loop = argparse.Namespace()
    loop.owner = loop
    state = {"rng_state": (tensor(VALUES), 3), "args": argparse.Namespace(class_weights=tensor(VALUES)), "loop": loop}
    torch_save("x.pt", {"model": {"a.w": Parameter(VALUES, is_sharded=False)}} | state)
    assert set(state) <= set(left_out())
