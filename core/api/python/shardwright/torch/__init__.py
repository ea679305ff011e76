"""Cuts a live torch module as a job says, to train it or to serve it (docs/torch.md)."""

from ._parallel import replica
from ._parallelize import parallelize

__all__ = ["parallelize", "replica"]
