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

from ..._library import Error
from ..._live.description import Description, refusal
from ..._live.joints import Cut
from ..._live.regions import length
from ..._live.trace import Call, Trace
from .._agreement import SameDraws
from .._outline import Outline, Slot
from .._parallel import Parallel
from .._running import Running, put_users_hooks_outside
from .._tensors.shards import local_of
from .collectives import Group, all_gather, reduce_scatter, sliced, with_complete_gradient
from .cut_layer import CutLayer, mapped, with_first
from .deferred import Deferred
from .sums import Sum
from .weights import summing

TOKENS = 1


class _Stream(Deferred):
    """A block's result, of which `own` is this rank's tokens."""


def _cannot(path: str, cause: str) -> Error:
    return refusal(f"cannot cut the sequence in {path}", cause, "leave out sequence_parallel")


@dataclasses.dataclass(frozen=True)
class Gathering:
    """A layer that needs all tokens, and the modules at which it gathers them and scatters its result."""

    layer: str
    entries: list[str]
    exits: list[str]


def _gathering(call: Call, trace: Trace, outline: Outline, layers: Mapping[str, CutLayer]) -> Gathering | None:
    if call.path in outline.modules:
        return Gathering(call.path, [call.path], [call.path])
    if call.path not in layers:
        return None
    entries = layers[call.path].layer.entries
    exits = [path for path, joint in layers[call.path].layer.joints.items() if joint.after]
    # No whole value may lie between them: the block's own code would take it for this rank's tokens.
    cut = {child.path for child in call.children if trace.is_cut(child.outputs[0])}
    is_closed = set(entries) == set(exits) or (len(exits) == 1 and cut.issuperset(entries))
    return Gathering(call.path, entries, exits) if is_closed else None


def _gatherings(
    block: Call, trace: Trace, told: Description, outline: Outline, layers: Mapping[str, CutLayer]
) -> dict[str, Gathering]:
    """The block's other layers, such as norms, work on each token alone."""
    found: dict[str, Gathering] = {}
    stream = set(block.inputs[:1])
    for number in range(block.begin, block.resting):
        one = trace.instructions[number]
        if trace.runner[number] is block:
            foreign = [v for v in one.get("inputs", []) if trace.maker[v] < block.begin and v not in trace.static]
            if not stream.issuperset(foreign) and one["kind"] == "op":
                raise _cannot(block.path, "it computes with values for each token that it is given beside its input")
            if one["kind"] == "collective" and trace.is_cut(one["inputs"][0]):
                raise _cannot(block.path, "its own code needs all tokens")
    for call in block.children:
        if any(trace.values[value]["dtype"] != "F32" for value in call.inputs[:1]):
            raise _cannot(block.path, f"{call.path} takes ids")
        if call.path not in told.modules:
            found |= _gatherings(call, trace, told, outline, layers)
        elif call.children or any(one["kind"] == "collective" for one in trace.instructions[call.begin : call.end]):
            if (gathering := _gathering(call, trace, outline, layers)) is None:
                raise _cannot(block.path, f"{call.path} needs all tokens, and is no module of its own")
            found[call.path] = gathering
    return found


def blocks_to_cut(told: Description, outline: Outline, layers: list[CutLayer]) -> dict[str, dict[str, Gathering]]:
    """By block, the layers that gather. Empty if the job does not ask for it. It changes nothing."""
    if not told.settings.get("sequence_parallel") or told.size("tp") == 1:
        return {}
    if not told.family:
        raise _cannot(type(outline.body).__name__, "no family says which of its modules work on each token alone")
    trace = Trace(told.traced(mesh={"tp": told.size("tp")}, sequence_parallel=True))
    blocks = {block for cell in told.cells for block in cell}
    by_path = {layer.layer.path: layer for layer in layers}
    return {call.path: _gatherings(call, trace, told, outline, by_path) for call in trace.calls if call.path in blocks}


def _first(args: Any, kwargs: dict[str, Any]) -> Any:
    return next(one for one in (*args, *kwargs.values()) if isinstance(one, torch.Tensor))


def _by_sequence(x: torch.Tensor, tokens: int) -> torch.Tensor:
    """Some blocks lay their sequences end to end."""
    return x.reshape(-1, tokens, x.shape[-1]) if x.dim() == 2 else x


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
        count = length(cut.ranges[self.group.rank()])
        if first.dim() < 2 or (first.shape[0] % count if first.dim() == 2 else first.shape[TOKENS] != count):
            raise _cannot(self.path, f"it gives a layer {list(first.shape)}, which is not [batch, tokens, ...]")
        done: dict[int, torch.Tensor] = {}

        def gathered(x: torch.Tensor) -> torch.Tensor:
            # A layer may be given the residual too.
            if x is not first and (x.shape != first.shape or x.untyped_storage() in self.given):
                return x
            if id(x) not in done:
                whole = all_gather(_by_sequence(x, count), cut, self.group, has_complete_gradient=False)
                done[id(x)] = whole.flatten(0, 1) if x.dim() == 2 else whole
                # The reduce-scatter that takes its gradient back also sums it.
                self.varying[done[id(x)].untyped_storage()] = True
            return done[id(x)]

        return _replaced(gathered, args, kwargs)

    def scatter(self, _module: nn.Module, _args: Any, output: Any) -> Any:
        def scattered(y: torch.Tensor) -> torch.Tensor:
            if self.cut and y.dim() == 2:
                return scattered(_by_sequence(y, self.cut.size)).flatten(0, 1)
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


def leave_sums_pending(blocks: dict[str, dict[str, Gathering]], layers: list[CutLayer]) -> None:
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


def cut_sequence(blocks: dict[str, dict[str, Gathering]], parallel: Parallel) -> None:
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
        put_users_hooks_outside(module)
        for layer in gathering.values():
            for entry in layer.entries:
                outline.modules[entry].register_forward_pre_hook(block.gather, with_kwargs=True, prepend=True)
            for last in layer.exits:
                outline.modules[last].register_forward_hook(block.scatter)
        for slot in (Slot(one, key) for one in module.modules() for key in one._parameters):
            if slot not in in_layers:
                Running.show(slot, functools.partial(_summed, group))
    for path in holders:
        outline.modules[path].register_forward_hook(_whole_outputs, prepend=True)
