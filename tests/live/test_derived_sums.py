"""The sums that `plan --training` lists, against the shares that torch finds in the whole model.

A cut layer's result is the sum of the ranks' results, and one rank's is that of the whole layer with the other ranks'
columns of its last projections set to 0. So torch gives each rank's gradients with no help from the host.
"""

import copy

import pytest
import shardwright
import torch
from training import batch, tiny

LAST = ("o_proj.weight", "out_proj.weight", "down_proj.weight", "experts.down_proj")
HEADS = {"num_attention_heads": 12, "num_key_value_heads": 2, "intermediate_size": 72}
MIXTURE = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
TYPES = {
    "llama": {},
    "phi3": {},
    "qwen3": {"head_dim": 8},
    "qwen3_moe": MIXTURE | {"num_experts": 4},
    "deepseek_v3": MIXTURE | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
                              "num_key_value_heads": 12, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4,
                              "qk_nope_head_dim": 8, "v_head_dim": 8},
    "qwen3_next": MIXTURE | {"num_experts": 4, "shared_expert_intermediate_size": 24, "head_dim": 8,
                             "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2,
                             "linear_num_value_heads": 12, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
}  # fmt: skip


def reached_by(rank, tp, whole, path):
    """For each of a layer's parameters, the elements to which one rank gives a gradient."""
    model = copy.deepcopy(whole)
    layer, results = model.get_submodule(path), []
    layer.register_forward_hook(lambda _, __, output: results.append(output[0] if type(output) is tuple else output))
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            for other, columns in enumerate(parameter.chunk(tp, -1) if name.endswith(LAST) else ()):
                columns.mul_(other == rank)
    model(**batch(), use_cache=False)
    (results[0] * torch.randn_like(results[0])).sum().backward()
    return {name: one.grad.flatten() != 0 for name, one in layer.named_parameters(path) if not name.endswith(LAST)}


def shares_in(whole, tp):
    """For each parameter, the sets of several ranks that give a gradient to one element."""
    found = {}
    for path, _ in whole.named_modules():
        if path.count(".") != 3 or not path.endswith(("attn", "mlp")):
            continue
        ranks = [reached_by(rank, tp, whole, path) for rank in range(tp)]
        for name in ranks[0]:
            patterns = torch.stack([one[name] for one in ranks], 1).unique(dim=0)
            if groups := sorted(one.nonzero().flatten().tolist() for one in patterns if one.sum() > 1):
                found[name] = groups
    return found


@pytest.mark.parametrize("tp", [2, 3, 4])
@pytest.mark.parametrize("model_type", TYPES)
def test_the_sums_are_the_shares(model_type, tp, tmp_path):
    whole = tiny(model_type, **HEADS | TYPES[model_type])
    whole.config.save_pretrained(tmp_path)
    sums = shardwright.plan(tmp_path, tp=tp, training=True)["gradient_sums"]
    assert {one["weight"]: one.get("holders", [list(range(tp))]) for one in sums} == shares_in(whole, tp)
