"""Cuts a live torch module as a job says, to train it or to serve it (docs/torch.md)."""

from ._checkpoints.loading import load
from ._checkpoints.saving import save
from ._clipping import clip_grad_norm_
from ._parallel import replica
from ._parallelize import parallelize
from ._pipeline.step import step
from ._transfer.calls import Transfer, transfer
from ._verify import verify

__all__ = ["Transfer", "clip_grad_norm_", "load", "parallelize", "replica", "save", "step", "transfer", "verify"]
