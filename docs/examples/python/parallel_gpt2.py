"""Tensor-parallel gpt2 in plain torch. Each process loads only its own rank, from a checkpoint in any layout.

usage: torchrun --nproc-per-node N parallel_gpt2.py MODEL [FOLDER TO SAVE IN]
"""

import sys

import shardwright
import torch
import torch.distributed as dist
from torch.nn import functional
from transformers import GPT2LMHeadModel

GPT2 = "openai-community/gpt2"
HEAD_DIM, LAYERS = 64, 12
CHANGED = "h.0.mlp.c_fc.weight"


def summed(x: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(x)
    return x


def forward(w: dict[str, torch.Tensor], ids: torch.Tensor, begin: int, end: int) -> torch.Tensor:
    """The logits of this rank's part of the vocabulary, from `begin` to `end`."""

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.layer_norm(x, x.shape[-1:], w[name + ".weight"], w[name + ".bias"])

    def col(x: torch.Tensor, name: str) -> torch.Tensor:
        return x @ w[name + ".weight"] + w[name + ".bias"]

    def row(x: torch.Tensor, name: str) -> torch.Tensor:
        return summed(x @ w[name + ".weight"]) + w[name + ".bias"]

    owned = (ids >= begin) & (ids < end)
    x = summed(w["wte.weight"][(ids - begin) * owned] * owned[:, None]) + w["wpe.weight"][: len(ids)]
    for h in (f"h.{layer}." for layer in range(LAYERS)):
        q, k, v = col(norm(x, h + "ln_1"), h + "attn.c_attn").unflatten(1, (3, -1, HEAD_DIM)).permute(1, 2, 0, 3)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + row(mixed.transpose(0, 1).flatten(1), h + "attn.c_proj")
        x = x + row(functional.gelu(col(norm(x, h + "ln_2"), h + "mlp.c_fc"), approximate="tanh"), h + "mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T


def main(model: str, save_in: str | None = None) -> None:
    torch.set_grad_enabled(False)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    shards = shardwright.Shards(model, tp=dist.get_world_size())
    weights = {name: torch.from_dlpack(tensor) for name, tensor in shards.load(rank).items()}

    [[begin, end]] = shards.of(rank)["wte.weight"].ranges[0]
    ids = torch.tensor([464, 3139, 286, 4881, 318, 40000])
    whole = GPT2LMHeadModel.from_pretrained(GPT2)
    if model != GPT2:
        whole.transformer.get_parameter(CHANGED).mul_(0.5)
    torch.testing.assert_close(
        forward(weights, ids, begin, end), whole(ids[None]).logits[0, :, begin:end], rtol=1e-5, atol=1e-3
    )
    print(f"rank {rank} of {shards.ranks} agrees with transformers")

    if save_in:
        weights[CHANGED] *= 0.5
        shards.save(rank, weights, save_in, tag="halved")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
