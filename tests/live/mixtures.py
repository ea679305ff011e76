"""Tiny mixtures of experts, as transformers keeps them and as other code does."""

import torch
from torch import nn
from training import tiny

COUNTS = {"qwen2_moe": "num_experts", "qwen3_moe": "num_experts", "deepseek_v3": "n_routed_experts"}


def mixture(model_type, experts=5, implementation="eager", **changes):
    """Five experts and a width of 16 divide among neither two ranks nor three."""
    sizes = {COUNTS.get(model_type, "num_local_experts"): experts, "num_experts_per_tok": 2, "head_dim": 8}
    sizes |= {"intermediate_size": 16, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 10}
    model = tiny(model_type, **sizes | {"num_hidden_layers": 1} | changes)
    model.config._experts_implementation = implementation
    return model


class Expert(nn.Module):
    def __init__(self, hidden, width, bias):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(hidden, width, bias), nn.Linear(hidden, width, bias)
        self.down_proj = nn.Linear(width, hidden, bias)

    def forward(self, x):
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class OneByOne(nn.Module):
    """It calls each expert that has tokens, and no other."""

    def __init__(self, hidden, count, width, bias=False, shared=0):
        super().__init__()
        self.gate = nn.Linear(hidden, count, bias=False)
        self.experts = nn.ModuleList(Expert(hidden, width, bias) for _ in range(count))
        self.shared_experts = Expert(hidden, shared, bias) if shared else None

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, chosen = self.gate(tokens).softmax(-1).topk(2)
        y = self.shared_experts(tokens) if self.shared_experts else torch.zeros_like(tokens)
        for number in chosen.unique().tolist():
            rows, places = torch.where(chosen == number)
            y = y.index_add(0, rows, self.experts[number](tokens[rows]) * weights[rows, places, None])
        return y.view_as(x)


def one_by_one(count=12):
    model = mixture("mixtral", count)
    for block in model.model.layers:
        block.mlp = OneByOne(model.config.hidden_size, count, 16)
    return model
