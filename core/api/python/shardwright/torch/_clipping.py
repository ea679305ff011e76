"""Clipping by the norm of a whole model's gradients."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .._library import Error
from ._grid import WITHIN_STAGE
from ._parallel import parallel_of
from ._tensors.norms import norms_of, total_norm
from ._tensors.placing import placing_of


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> torch.Tensor:
    """Scales the gradients so that the whole model's norm is at most `max_norm`, and returns what it was.

    Every process of the model calls it, even one whose stage has no gradient:

        norm = swt.clip_grad_norm_(model, 1.0)
    """
    grid, order = parallel_of(model).grid, float(norm_type)
    leads = not any(grid.coordinate(axis) for axis in WITHIN_STAGE)
    parameters = [one for one in model.parameters() if one.grad is not None]
    companies = [placing_of(one).company if isinstance(one, DTensor) else None for one in parameters]
    norms = norms_of([one.grad for one in parameters], order)
    counted = [norm for norm, one in zip(norms, companies, strict=True) if (one.counts if one else leads)]
    total = total_norm(counted, order, grid.along("pp", *WITHIN_STAGE), grid.device).float()
    if error_if_nonfinite and not total.isfinite():
        raise Error(f"cannot clip gradients whose norm of order {order} is {total.item()}")
    nn.utils.clip_grads_with_norm_(parameters, max_norm, total)
    return total
