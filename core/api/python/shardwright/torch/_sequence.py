"""Sequence parallelism: within blocks, each rank of tp has a stretch of the tokens, and layers gather them.

The model's own code between blocks is given a tensor that stands for all tokens, and is gathered only if it is used.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .._library import Error
from .._live.description import Description, refusal
from .._live.regions import length
from .._live.trace import Call, Trace
from .._live.wiring import Cut
from ._agreement import SameDraws
from ._collectives import Group, all_gather, reduce_scatter, sliced, with_complete_gradient
from ._deferred import Deferred
from ._layers import CutLayer, mapped, with_first
from ._outline import Outline, Slot
from ._parallel import Parallel
from ._running import Running
from ._sums import Sum
from ._tensors import local_of
from ._weights import summing

TOKENS = 1


class _Stream(Deferred):
    """A block's result, of which `own` is this rank's tokens."""


def _cannot(path: str, cause: str) -> Error:
    return refusal(f"cannot cut the sequence in {path}", cause, "leave out sequence_parallel")


def _gathering_layers(block: Call, trace: Trace, told: Description, outline: Outline) -> list[str]:
    """The block's layers that need all tokens. The others, such as norms, work on each token alone."""
    found, stream = [], set(block.inputs[:1])
    for number in range(block.begin, block.resting):
        one = trace.instructions[number]
        if trace.runner[number] is block:
            foreign = [v for v in one.get("inputs", []) if trace.maker[v] < block.begin and v not in trace.static]
            if not stream.issuperset(foreign) and one["kind"] == "op":
                raise _cannot(block.path, "it computes with values for each token that it is given beside its input")
            if one["kind"] == "collective" and trace.is_cut(one["inputs"][0]):
                raise _cannot(block.path, "its own code needs all tokens")
    for call in block.children:
        if call.path not in told.modules:
            found += _gathering_layers(call, trace, told, outline)
        elif call.children or any(one["kind"] == "collective" for one in trace.instructions[call.begin : call.end]):
            if call.path not in outline.modules:
                raise _cannot(block.path, f"{call.path} needs all tokens, and is no module of its own")
            found.append(call.path)
    return list(dict.fromkeys(found))


def blocks_to_cut(told: Description, outline: Outline) -> dict[str, list[str]]:
    """By block, the layers that gather. Empty if the job does not ask for it. It changes nothing."""
    if not told.settings.get("sequence_parallel") or told.size("tp") == 1:
        return {}
    if not told.family:
        raise _cannot(type(outline.body).__name__, "no family says which of its modules work on each token alone")
    trace = Trace(told.traced(mesh={"tp": told.size("tp")}, sequence_parallel=True))
    blocks = {block for cell in told.cells for block in cell}
    return {call.path: _gathering_layers(call, trace, told, outline) for call in trace.calls if call.path in blocks}


def _first(args: Any, kwargs: dict[str, Any]) -> Any:
    return next(one for one in (*args, *kwargs.values()) if isinstance(one, torch.Tensor))


def _replaced(change: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return mapped(change, args), {key: mapped(change, value) for key, value in kwargs.items()}


class _Block:
    def __init__(self, path: str, is_last: bool, group: Group, varying: WeakIdKeyDictionary) -> None:
        self.path, self.is_last, self.group, self.varying = path, is_last, group, varying
        self.cut: Cut | None = None
        """None while it runs on fewer tokens than there are ranks, as it does in decoding."""
        self.given = WeakIdKeyDictionary()
        """The storages of its other arguments, which are not cut."""

    def enter(self, _module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        first, ranks = _first(args, kwargs), self.group.size()
        size = first.shape[TOKENS]
        ends = [size * rank // ranks for rank in range(ranks + 1)]
        self.cut = Cut(TOKENS, size, tuple(((ends[r], ends[r + 1]),) for r in range(ranks))) if size >= ranks else None
        if self.cut is None:
            return None
        # Code that has used the stand-in may have written to it.
        if isinstance(first, _Stream) and first.is_untouched:
            own = first.own
        else:
            whole = first.value() if isinstance(first, Deferred) else first
            own = self._own_tokens(with_complete_gradient(whole, self.group))
            own.all_tokens = whole

        def entered(x: torch.Tensor) -> torch.Tensor:
            if x is first:
                return own
            x = x.value() if isinstance(x, Deferred) else x
            self.given[x.untyped_storage()] = True
            return x

        return _replaced(entered, args, kwargs)

    def _own_tokens(self, whole: torch.Tensor) -> torch.Tensor:
        assert self.cut
        return sliced(whole, TOKENS, self.cut.ranges[self.group.rank()]).clone()

    def leave(self, _module: nn.Module, _args: Any, output: Any) -> Any:
        cut = self.cut

        def left(own: torch.Tensor) -> torch.Tensor:
            if own.requires_grad:
                # Recomputation runs the layers again, perhaps after a pass of another length.
                own.register_hook(lambda _gradient: setattr(self, "cut", cut))
            if cut is None:
                return own
            gather = functools.partial(all_gather, cut=cut, group=self.group, has_complete_gradient=True)
            return gather(own) if self.is_last else _Stream((own.shape[0], cut.size, *own.shape[2:]), own, gather)

        return with_first(left, output)

    def gather(self, _module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        cut, first = self.cut, _first(args, kwargs)
        if cut is None:
            return None
        if first.dim() < 3 or first.shape[TOKENS] != length(cut.ranges[self.group.rank()]):
            raise _cannot(self.path, f"it gives a layer {list(first.shape)}, which is not [batch, tokens, ...]")
        done: dict[int, torch.Tensor] = {}

        def gathered(x: torch.Tensor) -> torch.Tensor:
            # A layer may be given the residual too.
            if x is not first and (x.shape != first.shape or x.untyped_storage() in self.given):
                return x
            if id(x) not in done:
                done[id(x)] = all_gather(x, cut, self.group, has_complete_gradient=False)
                # The reduce-scatter that takes its gradient back also sums it.
                self.varying[done[id(x)].untyped_storage()] = True
            return done[id(x)]

        return _replaced(gathered, args, kwargs)

    def scatter(self, _module: nn.Module, _args: Any, output: Any) -> Any:
        def scattered(y: torch.Tensor) -> torch.Tensor:
            if self.cut and y.shape[TOKENS] != self.cut.size:
                raise _cannot(self.path, f"a layer gives {list(y.shape)}, which is not [batch, tokens, ...]")
            if self.cut and isinstance(y, Sum) and y.is_untouched:
                own = reduce_scatter(y.own, self.cut, self.group)
                return y.dropout(own) if y.dropout else own
            y = y.value() if isinstance(y, Deferred) else y
            return self._own_tokens(y) if self.cut else y

        return with_first(scattered, output)


def _whole_outputs(_module: nn.Module, _args: Any, output: Any) -> Any:
    """What leaves the model is gathered now. A caller might use it on one rank only."""

    def whole(x: torch.Tensor) -> torch.Tensor:
        return x.value() if isinstance(x, Deferred) else x.__dict__.get("all_tokens", x)

    if not isinstance(output, Mapping):
        return mapped(whole, output)
    for key in list(output):
        output[key] = mapped(whole, output[key])  # type: ignore[index]
    return output


def _summed(group: Group, tensor: torch.Tensor) -> torch.Tensor:
    return summing([local_of(tensor)], [None], group)[0]


def leave_sums_pending(blocks: dict[str, list[str]], layers: list[CutLayer]) -> None:
    """Each rank goes back from its own tokens, so no gradient inside a block is complete."""
    for layer in layers:
        if layer.layer.path not in (path for paths in blocks.values() for path in paths):
            continue
        layer.final_sum = Sum.of
        for joint in layer.layer.joints.values():
            for steps in (joint.before, joint.after):
                steps[:] = [s if s.cut is None else dataclasses.replace(s, has_complete_gradient=False) for s in steps]
        for weight in layer.weights.values():
            weight.is_complete = weight.is_complete and weight.use.is_addend


def cut_sequence(blocks: dict[str, list[str]], parallel: Parallel) -> None:
    """Its hooks must lie outside FSDP's, which would take a stand-in for the block's result."""
    layers, outline, group, device = parallel.layers, parallel.outline, parallel.grid.group("tp"), parallel.grid.device
    lasts = {cell[-1] for cell in parallel.told.cells if cell}
    in_layers = {slot for layer in layers for slots in layer.slots.values() for slot in slots}
    varying = layers[0].varying if layers else WeakIdKeyDictionary()
    holders = {path[:at] for path in blocks for at in [0, *(i for i, one in enumerate(path) if one == ".")]}
    for path, gathering in blocks.items():
        block, module, draws = _Block(path, path in lasts, group, varying), outline.modules[path], SameDraws(device)
        module.register_forward_pre_hook(block.enter, with_kwargs=True, prepend=True)
        module.register_forward_pre_hook(draws.mark)
        module.register_forward_hook(draws.rejoin)
        module.register_forward_hook(block.leave)
        for layer in gathering:
            outline.modules[layer].register_forward_pre_hook(block.gather, with_kwargs=True, prepend=True)
            outline.modules[layer].register_forward_hook(block.scatter)
        for slot in (Slot(one, key) for one in module.modules() for key in one._parameters):
            if slot not in in_layers:
                Running.show(slot, functools.partial(_summed, group))
    for path in holders:
        outline.modules[path].register_forward_hook(_whole_outputs, prepend=True)
