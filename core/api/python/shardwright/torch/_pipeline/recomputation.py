"""Blocks that keep no activations, and run again in the backward pass."""

import functools
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..._live.description import Description, is_below
from ..._live.stages import recomputed
from .._calls import Inner, inside_hooks, outside_hooks, without_cache
from .._outline import Outline, core_of


class Recomputation:
    """Making one changes nothing, and refuses what cannot be done."""

    def __init__(self, told: Description, outline: Outline) -> None:
        self.outline = outline
        self.parts: dict[str, list[str]] = {}
        """By block, the modules that run again."""
        layers = [path for path in told.layers() if path in outline.modules]
        with_heads = [path for path in layers if "heads" in (told.modules[path].attributes or {})]
        for block, kind in recomputed(told).items():
            own = [path for path in with_heads if is_below(path, block)]
            # Where the lighter kind cannot be told apart, all of the block keeps within the plan's memory.
            self.parts[block] = own if kind == "select" and own else [block]

    def apply(self) -> None:
        modules = self.outline.modules
        blocks = {modules[path]: core_of(modules[block]) for block, paths in self.parts.items() for path in paths}
        for module, block in blocks.items():
            outside_hooks(module, functools.partial(_run_again, block))
        if blocks and (keywords := without_cache(self.outline.body)):
            inside_hooks(self.outline.body, functools.partial(_with_defaults, keywords))


def checkpoints_itself(block: nn.Module) -> bool:
    return bool(getattr(block, "gradient_checkpointing", False) and block.training)


def _run_again(block: nn.Module, inner: Inner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # A second run would add to a cache again.
    has_cache = any(hasattr(one, "get_seq_length") for one in (*args, *kwargs.values()))
    if has_cache or checkpoints_itself(block) or not torch.is_grad_enabled():
        return inner(*args, **kwargs)
    # It keeps the random state of these tensors' devices, and notices a write to them.
    seen = [getattr(one, "own", one) for one in (*args, *kwargs.values()) if isinstance(one, torch.Tensor)]
    return checkpoint(lambda *_: inner(*args, **kwargs), *seen, use_reentrant=False)


def _with_defaults(keywords: dict[str, bool], inner: Inner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    unset = {key: value for key, value in keywords.items() if kwargs.get(key) is None}
    return inner(*args, **kwargs | unset if torch.is_grad_enabled() else kwargs)
