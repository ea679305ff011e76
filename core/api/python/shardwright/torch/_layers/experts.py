"""Sends each token to the ranks that hold its experts, runs the user's module there, and brings the results back."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from ..._live.description import Description, refusal
from ..._live.experts import WEIGHTED, Deal, deals_of
from ..._live.regions import ranges_from
from .._grid import Grid
from .._outline import Outline, copies_of, core_of
from .collectives import Group, sliced
from .folding import fold_only
from .weights import scaled_gradient


@dataclass(frozen=True)
class _Route:
    """How many rows go to each rank, and how many come from each."""

    sent: list[int]
    received: list[int]
    group: Group

    def back(self) -> "_Route":
        return _Route(self.received, self.sent, self.group)

    def carry(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Matrices of any dtypes travel side by side, in one all-to-all."""
        starts = _starts(tensors)

        def columns(packed: torch.Tensor) -> list[torch.Tensor]:
            pairs = zip(starts, tensors, strict=False)
            return [packed.narrow(1, at, one.shape[1] * one.itemsize).view(one.dtype) for at, one in pairs]

        going, coming = (
            tensors[0].new_empty([sum(rows), starts[-1]], dtype=torch.uint8) for rows in (self.sent, self.received)
        )
        for column, tensor in zip(columns(going), tensors, strict=True):
            column.copy_(tensor)
        dist.all_to_all_single(coming, going, self.received, self.sent, group=self.group)
        return columns(coming)


def _starts(tensors: Sequence[torch.Tensor]) -> list[int]:
    """In bytes, where each lies in a row that holds them all, and where that ends. They are aligned for any dtype."""
    return [0, *itertools.accumulate(-(-one.shape[1] * one.itemsize // 8) * 8 for one in tensors)]


class _AllToAll(torch.autograd.Function):
    """If `anchor` needs a gradient, this rank takes part in the backward pass even though its own tensors need none."""

    @staticmethod
    def forward(context: Any, route: _Route, factor: float, anchor: Any, *tensors: torch.Tensor) -> Any:
        context.route, context.factor = route, factor
        context.is_real = [one.is_floating_point() for one in tensors]
        return tuple(route.carry(tensors))

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        returned = iter(context.route.back().carry(list(itertools.compress(gradients, context.is_real))))
        return None, None, None, *(next(returned) * context.factor if real else None for real in context.is_real)


def _summed_by_row(values: torch.Tensor, rows: torch.Tensor, count: int) -> torch.Tensor:
    """Unlike index_add, this keeps no values for the backward pass, and adds in a fixed order on a GPU."""
    total = values.new_zeros([count, values.shape[1]], dtype=torch.promote_types(values.dtype, torch.float32))
    return total.index_put_((rows,), values.to(total.dtype), accumulate=True).to(values.dtype)


class DealtExperts:
    """Stands in for a module's `forward`, so that hooks see what they saw in the whole model.

    Making one changes nothing, and refuses what cannot be placed.
    """

    def __init__(self, deal: Deal, number: int, told: Description, outline: Outline) -> None:
        self.deal, self.number = deal, number
        if deal.path not in outline.modules:
            raise self._refusal("its tensors are not those of one module")
        self.wrapper = outline.modules[deal.path]
        self.signature = inspect.signature(core_of(self.wrapper).forward)
        named = [one for one in self.signature.parameters.values() if one.kind < one.VAR_POSITIONAL]
        taken = len(deal.arguments)
        if len(named) < taken or any(one.default is one.empty for one in named[taken:]):
            raise self._refusal(f"its forward takes {self.signature}, and `live.{deal.kind}` has {deal.arguments}")
        self.names = dict(zip(deal.arguments, (one.name for one in named), strict=False))
        for name in sorted(outline.names_below(deal.path)):
            if not told.tensors[name].is_described:
                raise self._refusal(f"nothing describes its parameter {name}")
        self.group: Group | None = None
        self.tables = functools.cache(self._tables)

    def _refusal(self, cause: str) -> Exception:
        works = f'keep it whole: [[rule]] match = "{self.deal.path}", mode = "replicate"'
        return refusal(f"cannot deal the experts of {self.deal.path} in a live model", cause, works)

    def apply(self, grid: Grid) -> None:
        self.group = grid.group("ep") if len(self.deal.held) > 1 else None
        self.own = self.deal.held[self.group.rank() if self.group else 0]
        fold_only(self.wrapper, self._own_factors)
        for module in copies_of(self.wrapper):
            for attribute in self.deal.counts:
                if getattr(module, attribute, None) == self.deal.count:
                    setattr(module, attribute, len(self.own))
            module.forward = functools.update_wrapper(functools.partial(self._run, module.forward), module.forward)

    def _own_factors(self, stack: torch.Tensor) -> torch.Tensor:
        """An adapter's gradient is averaged over ep, where the others have zeros for these experts."""
        return scaled_gradient(sliced(stack, 0, ranges_from(self.own)), len(self.deal.held))

    def _tables(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """By expert: the rank that holds it, and its place on this one, or -1. One more entry stands for no expert."""
        ranks = {expert: rank for rank, held in enumerate(self.deal.held) for expert in held}
        places = {expert: place for place, expert in enumerate(self.own)}
        listed = [[table.get(expert, -1) for expert in range(self.deal.count + 1)] for table in (ranks, places)]
        return torch.tensor(listed[0], device=device), torch.tensor(listed[1], device=device)

    def _run(self, forward: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        bound = self.signature.bind(*args, **kwargs)
        given = {argument: bound.arguments[name] for argument, name in self.names.items()}

        def run(**own: torch.Tensor) -> torch.Tensor:
            bound.arguments.update({self.names[argument]: tensor for argument, tensor in own.items()})
            return forward(*bound.args, **bound.kwargs)

        if self.deal.arguments == WEIGHTED:
            x = given["weighted_tokens"]
            experts = torch.arange(self.deal.count, device=x.device).repeat_interleave(len(x) // self.deal.count)
            # The rows of tokens that chose otherwise are zeros, and so are their results.
            choices = experts.masked_fill(~x.any(1), self.deal.count)[:, None]
            y = self._mixed(functools.partial(self._by_expert, run), choices, x)
        else:
            x, choices, weights = (given[argument] for argument in ("tokens", "choices", "weights"))
            if choices.is_floating_point() or choices.shape != weights.shape:
                found = f"{choices.dtype} {list(choices.shape)} and {weights.dtype} {list(weights.shape)}"
                table = f"`live.{self.deal.kind}` has {self.deal.arguments}"
                raise self._refusal(f"{table}, and the choices and weights are then {found}")
            matrices = (one.reshape(-1, one.shape[-1]) for one in (choices, x, weights))
            y = self._mixed(functools.partial(self._by_choice, run), *matrices)
        return y.view(x.shape)

    def _mixed(
        self, compute: Callable[..., torch.Tensor], choices: torch.Tensor, *values: torch.Tensor
    ) -> torch.Tensor:
        """A token goes once to each rank that holds any of its experts, and their sum comes back."""
        owners = self.tables(choices.device)[0][choices]
        if self.group is None:
            return self._served(compute, int((owners == 0).sum()), choices, *values)
        ranks = self.group.size()
        needs = owners == torch.arange(ranks, device=choices.device)[:, None, None]
        route, pairs, needs_gradient = self._agreed(self.group, needs, values)
        rows = torch.nonzero_static(needs.any(2), size=sum(route.sent))[:, 1]
        anchor = choices.new_empty(0, dtype=torch.float32, requires_grad=needs_gradient)
        # An expert's gradient is the sum over the ranks that it serves, and should be their mean. So gradients are
        # divided on the way to the experts, and restored on the way back.
        arrived = _AllToAll.apply(route, ranks, anchor, *(one[rows] for one in (choices, *values)))
        (results,) = _AllToAll.apply(route.back(), 1 / ranks, None, self._served(compute, pairs, *arrived))
        return _summed_by_row(results, rows, len(choices))

    def _agreed(self, group: Group, needs: torch.Tensor, values: Sequence[torch.Tensor]) -> tuple[_Route, int, bool]:
        """The route, how many choices of this rank's experts will come, and whether any rank needs gradients back."""
        state = [self.number, _starts(values)[-1], torch.is_grad_enabled()]
        needs_gradient = torch.is_grad_enabled() and any(one.requires_grad for one in values)
        counts = torch.stack([needs.any(2).sum(1), needs.sum((1, 2))], 1)
        going = torch.cat([counts, counts.new_tensor([needs_gradient, *state]).expand(len(counts), -1)], 1)
        coming = torch.empty_like(going)
        dist.all_to_all_single(coming, going, group=group)
        said, heard = torch.stack([going, coming]).tolist()
        if any(row[3:] != state for row in heard):
            raise refusal(
                f"the ranks of ep are out of step at {self.deal.path}",
                "another is at another mixture, computes in another dtype, or differs in whether gradients are on",
                "call the model as often, and in the same way, on each",
            )
        route = _Route([row[0] for row in said], [row[0] for row in heard], group)
        return route, sum(row[1] for row in heard), any(row[2] for row in heard)

    def _served(
        self, compute: Callable[..., torch.Tensor], pairs: int, choices: torch.Tensor, x: torch.Tensor, *weights: Any
    ) -> torch.Tensor:
        """The module is given a row for each choice of one of its experts, so it never hears of the others."""
        places = self.tables(choices.device)[1][choices]
        rows, columns = torch.nonzero_static(places >= 0, size=pairs).unbind(1)
        y = compute(x[rows], *(one[rows, columns, None] for one in (places, *weights)))
        return _summed_by_row(y, rows, len(x))

    @staticmethod
    def _by_choice(run: Any, x: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if len(x) > 0:
            return run(tokens=x, choices=choices, weights=weights)
        # With no token the module would leave the graph, and this rank the backward pass.
        x, choices, weights = (torch.nn.functional.pad(one, (0, 0, 0, 1)) for one in (x, choices, weights))
        return run(tokens=x, choices=choices, weights=weights)[:0]

    def _by_expert(self, run: Any, x: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
        """Zeros give each expert as many rows as the busiest has."""
        count = len(self.own)
        is_for = choices == torch.arange(count, device=x.device)
        most = max(int(is_for.sum(0).max()), 1)
        slots = (choices * most + is_for.cumsum(0).gather(1, choices) - 1)[:, 0]
        filled = x.new_zeros([count * most, x.shape[1]]).index_put((slots,), x)
        return run(weighted_tokens=filled)[slots]


def dealt_experts(told: Description, outline: Outline, tp_rank: int) -> list[DealtExperts]:
    return [DealtExperts(deal, number, told, outline) for number, deal in enumerate(deals_of(told, tp_rank))]
