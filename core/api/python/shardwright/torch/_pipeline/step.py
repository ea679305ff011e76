"""One step of training, by micro-batches, on any layout."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn

from ..._live.description import refusal
from ..._live.stages import asked_of_run
from .._agreement import most_of
from .._parallel import Parallel, parallel_of
from .microbatches import Batch, Rows
from .objective import Loss, Objective, is_criterion, joins_rows, wrong_shares

MICROBATCHES_A_STAGE = 4
"""As in `balance`."""


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=4)


def _parted(parallel: Parallel, batch: Batch, asked: Any, is_known: bool) -> list[Batch]:
    """A loss that is not known may compare rows, so it gets all at once unless the caller asks otherwise."""
    if asked is None:
        asked = asked_of_run(parallel.told, "micro_batches") if is_known else 1
    if asked is not None and (not isinstance(asked, int) or asked < 1):
        raise refusal(f"cannot make {asked!r} micro-batches", "that is no count", "1 or more, or a list of batches")
    rows, joint = Rows(batch, parallel.outline.body), joins_rows(parallel.outline.body, batch)
    usual = MICROBATCHES_A_STAGE * parallel.grid.size("pp") if parallel.pipeline and not joint else 1
    wanted = min(asked or usual, rows.count)
    if rows.obstacle and wanted > 1:
        _warn(f"the batch is one micro-batch, since {rows.obstacle}; microbatches=[{{...}}, {{...}}] parts it")
        wanted = 1
    # Replicas may run collectives together, so all have equally many.
    count = -most_of(parallel.grid, -wanted)[0]
    if parallel.pipeline and (fitting := parallel.pipeline.schedule.fitting(count)) != count:
        if asked == count:
            _warn(
                f"torch's `{parallel.pipeline.schedule.name}` cannot run {count} micro-batches, so there are {fitting}"
            )
        count = fitting
    if joint and count > 1:
        _warn(f"{joint} is taken over each micro-batch, and not over the whole batch as with microbatches=1")
    return rows.parted(count)


def _listed(parallel: Parallel, common: Batch, listed: Sequence[Mapping[str, Any]]) -> list[Batch]:
    count, what = len(listed), f"cannot run {len(listed)} micro-batches"
    most, negated = most_of(parallel.grid, count, -count)
    if most != -negated or not count:
        raise refusal(what, f"the processes have from {-negated} to {most}", "equally many on each, and at least one")
    if parallel.pipeline and (fitting := parallel.pipeline.schedule.fitting(count)) != count:
        raise refusal(what, f"torch's `{parallel.pipeline.schedule.name}` takes them in equal rounds", f"{fitting}")
    return [Batch(common.args, common.kwargs | dict(one)) for one in listed]


def _one_by_one(objective: Objective, accumulating: Callable[[], Any]) -> tuple[torch.Tensor, bool]:
    def loss_of(part: Batch) -> torch.Tensor:
        return objective.loss_of(part, objective.output(part))

    with accumulating():
        for number, part in enumerate(objective.parts):
            share = objective.share(number, functools.partial(loss_of, part))
            if share.requires_grad:
                with torch.autocast(share.device.type, enabled=False):
                    share.backward()
    return objective.total(), bool(objective.is_wrong())


def step(
    model: nn.Module,
    /,
    *args: Any,
    microbatches: int | Sequence[Mapping[str, Any]] | None = None,
    loss: Loss | None = None,
    mean_over: Literal["tokens", "rows"] | None = None,
    **batch: Any,
) -> torch.Tensor:
    """Runs a batch forward and backward, adds to the gradients, and returns the batch's loss on every stage.

    >>> loss = step(model, input_ids=ids, labels=ids)
    >>> optimizer.step()

    `microbatches` is the most to part the rows into, or a list of batches. With `loss`, the model is not given
    `labels`, and the loss is `loss(output, labels)`. `mean_over` says whether that is a mean over labelled tokens or
    over rows, and so lets the batch be parted. Under `no_grad` it only goes forward.
    """
    parallel, whole = parallel_of(model), Batch(args, batch)
    if mean_over not in (None, "tokens", "rows"):
        raise refusal(f"a loss cannot be a mean over {mean_over!r}", "there is no such count", '"tokens" or "rows"')
    if isinstance(microbatches, Sequence) and not isinstance(microbatches, str):
        parts = _listed(parallel, whole, microbatches)
    else:
        parts = _parted(parallel, whole, microbatches, loss is None or is_criterion(loss) or mean_over is not None)
    objective = Objective(model, parallel.outline.body, parts, loss, mean_over)
    # Gradients that are held back are whole ones, for which only a stage has room under fsdp.
    may_wait = parallel.pipeline or (len(parts) > 1 and parallel.grid.size("fsdp") == 1)
    replicas = parallel.replicas if may_wait and torch.is_grad_enabled() else None
    accumulating = replicas.accumulating if replicas else contextlib.nullcontext
    total, is_wrong = (parallel.pipeline.step if parallel.pipeline else _one_by_one)(objective, accumulating)
    if is_wrong:
        raise wrong_shares()
    return total
