"""Tiny models, and the comparison of a cut model with the same model whole. The whole one is the right answer."""

import copy

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

SMALL = {"vocab_size": 101, "hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2,
         "num_attention_heads": 6, "num_key_value_heads": 2,
         "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}  # fmt: skip


def tiny(model_type, **changes):
    """The same on every rank. No weight is 0 or 1, so that each one's gradient tells."""
    config = transformers.AutoConfig.for_model(model_type, **SMALL | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def batch(seed=0, sequences=2, length=9):
    ids = torch.randint(0, 100, (sequences, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids}


def gathered(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def require_close(name, found, expected, scale=None):
    """Within f32's rounding, as a share of the largest element."""
    assert found.shape == expected.shape, f"{name} has the shape {list(found.shape)}, not {list(expected.shape)}"
    error, scale = (found - expected).abs().max().item(), max(expected.abs().max().item(), scale or 0)
    assert error <= 2e-4 * scale, f"{name} is off by {error:.2g} in {scale:.2g}"


def require_same_gradients(model, whole):
    expected = {name: one.grad for name, one in whole.named_parameters()}
    # Some are 0 but for rounding, such as that of the keys' bias.
    floor = 1e-3 * max(one.abs().max().item() for one in expected.values() if one is not None)
    for name, parameter in model.named_parameters():
        if expected[name] is None:
            assert parameter.grad is None or not gathered(parameter.grad).any(), f"{name} should have no gradient"
        else:
            assert parameter.grad is not None, f"{name} has no gradient"
            require_close(f"the gradient of {name}", gathered(parameter.grad), expected[name], floor)


def trains_alike(whole, cut, steps=10, **more):
    """`cut` makes the parallel model from a copy. Each replica has a batch of its own, and the whole model has all."""
    from shardwright.torch._parallel import parallel_of

    model = cut(copy.deepcopy(whole))
    sizes = parallel_of(model).grid.sizes
    replicas = sizes["dp"] * sizes["fsdp"] * sizes["ep"]
    own = dist.get_rank() // sizes["tp"] % replicas
    optimizers = [torch.optim.Adam(one.parameters(), 1e-3, eps=1e-5) for one in (whole, model)]
    for step in range(steps):
        batches = [batch(step * replicas + replica) | more for replica in range(replicas)]
        losses = [whole(**one).loss for one in batches]
        (sum(losses) / replicas).backward()
        loss = model(**batches[own]).loss
        loss.backward()
        require_close(f"the loss of step {step}", loss, losses[own])
        if step == 0:
            require_same_gradients(model, whole)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model
