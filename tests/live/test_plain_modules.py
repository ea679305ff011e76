"""A module that no family describes is cut by a job's rules."""

import copy

import pytest
import shardwright
import shardwright.torch as swt
import torch
from processes import collectives_run, on_ranks
from support import write
from torch import nn
from torch.nn import functional
from training import batch, require_close, require_same_gradients


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads, self.qkv, self.out = 5, nn.Linear(20, 60), nn.Linear(20, 20)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.num_heads, 4)).permute(2, 0, 3, 1, 4)
        return self.out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class FusedProduct(torch.autograd.Function):
    """As kernels for a head and its loss are: it takes a weight, and not its module."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight, gradient.flatten(0, 1).T @ x.flatten(0, 1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mixer, self.head = nn.Embedding(101, 20), Mixer(), nn.Linear(20, 101, bias=False)
        # The norm needs all features, and no rule says so.
        self.wide = nn.Sequential(nn.Linear(20, 33), nn.LayerNorm(33), nn.Linear(33, 20))
        self.ffn = nn.Sequential(nn.Linear(20, 31), nn.GELU(), nn.Linear(31, 20))
        self.scale = nn.Parameter(torch.rand(20))
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids)
        x = x + self.mixer(x) + self.wide(x) * self.scale
        return self.head(x + self.ffn(x)) + x @ self.table.weight.T + FusedProduct.apply(x, self.head.weight)


LINEAR = [
    {"match": "table", "kind": "embedding"},
    *({"match": name, "kind": "linear", "mode": "col"} for name in ("mixer.qkv", "wide.0", "head")),
    *({"match": name, "kind": "linear", "mode": "row"} for name in ("mixer.out", "wide.2")),
]
LAYERS = """
[mesh]
tp = 2

[[rule]]
match = "ffn"
kind = "mlp"
names = { up = "0", down = "2" }
hidden = 20
width = 31
activation = "gelu"
bias = true

[[rule]]
match = "mixer"
kind = "attention"
names = { qkv = "qkv", o = "out" }
hidden = 20
heads = 5
fused = true
bias = true
"""


def compared(whole, *job, **settings):
    model, ids = swt.parallelize(copy.deepcopy(whole), *job, **settings), batch()["input_ids"]
    expected = whole(ids)
    expected.square().mean().backward()
    with collectives_run() as counts:
        found = model(ids)
        found.square().mean().backward()
    require_close("the output", found, expected)
    require_same_gradients(model, whole)
    return model, counts


@pytest.mark.parametrize("tp", [2, 3])
def test_a_linear_map_alone_takes_and_gives_whole_values(tp):
    def work(whole):
        model, _ = compared(whole, tp=tp, rule=LINEAR)
        assert model.head.weight is model.table.weight
        return [list(model.get_parameter(name).to_local().shape) for name in ("wide.0.weight", "wide.2.weight")]

    first = -(-33 // tp)
    assert on_ranks(tp, work, Net())[0] == [[first, 20], [20, first]]


def test_a_layer_of_several_has_one_all_reduce_each_way():
    def work(whole):
        return compared(whole, "job.toml", compare_inputs=False)[1]

    write("job.toml", LAYERS)
    assert on_ranks(2, work, Net())[0] == {"all_reduce": 4}


def test_refusals_leave_the_model_as_it_was():
    def work(model):
        before = dict(model.named_parameters())
        for settings, phrase in [
            ({"tp": 2}, "nothing says how to cut"),
            ({"ep": 2, "rule": LINEAR}, "over ep"),
            ({"tp": 2, "rule": [*LINEAR, {"match": "head", "kind": "linear", "mode": "row"}]}, "in two ways"),
            ({"tp": 2, "rule": [{"match": "wid.0", "kind": "linear"}]}, "matches nothing"),
            ({"tp": 3, "rule": LINEAR}, "takes 3 processes"),
            ({"cp": 2}, "over `cp`"),
            ({"tpp": 2}, "tpp"),
            ({"tp": 2, "rule": LINEAR, "sequence_parallel": True}, "no family says"),
        ]:
            with pytest.raises(shardwright.Error, match=phrase):
                swt.parallelize(model, **settings)
            assert all(one is before[name] for name, one in model.named_parameters())
            assert not any(one._forward_hooks or one._forward_pre_hooks for one in model.modules())
        with pytest.raises(shardwright.Error, match="already"):
            swt.parallelize(swt.parallelize(model, tp=2, rule=LINEAR), tp=2, rule=LINEAR)

    on_ranks(2, work, Net())
