"""Whether a parallel model computes what the whole one does, and if not, where that begins and why."""

import statistics
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..._library import Error
from ..._live.description import refusal
from .gradients import Gradients
from .measures import distance, share, size_of
from .pair import Pair
from .report import Difference, Report
from .runs import FINEST, LOSS, Loss, Run, Runs, Step
from .state import State
from .values import Values
from .weights import compare_weights, zeros_filled


def _unlike_outputs(runs: Runs, found: Run, right: Run) -> Iterator[Error]:
    """A projection of outputs of other shapes would be another loss."""
    for path in () if runs.has_loss or not runs.gives_outputs else sorted(found.outputs.keys() | right.outputs.keys()):
        own, whole = (list(run.outputs[path].shape) if path in run.outputs else "missing" for run in (found, right))
        if own != whole:
            why = f"it is {own} on rank {runs.ranks.own}, and {whole} in the whole model"
            works = "an output that is whole or a DTensor; or loss=... for the whole model, and step=... for the other"
            yield refusal(f"cannot compare the output {path}".strip(), why, works)


def _compare_outputs(runs: Runs, found: Run, right: Run, allowances: dict[str, float]) -> list[Difference]:
    runs.ranks.refuse_together(_unlike_outputs(runs, found, right))
    model, own = type(runs.pair.whole).__name__, []
    losses = runs.ranks.from_all([float(run.outputs[LOSS]) for run in (found, right) if LOSS in run.outputs])
    means = [statistics.fmean(side) for side in zip(*(pair for pair in losses if len(pair) == 2), strict=True)]
    for path, output in found.outputs.items():
        if path not in right.outputs or output.shape != right.outputs[path].shape:
            continue
        error, size = distance(output, right.outputs[path]), size_of(right.outputs[path])
        # A step may give the mean over the replicas, and a plan may part one batch among them.
        if error > allowances[path] and not (path == LOSS and abs(means[0] - means[1]) <= allowances[path]):
            name, what = (model, "loss") if path == LOSS else (f"{model} ({path})" if path else model, "output")
            cause = None if error < torch.inf else "not finite"
            own.append(Difference(name, what, cause, None, share(error, size), share(allowances[path], size)))
    told = [one for some in runs.ranks.from_all(own) for one in some]
    told.sort(key=lambda one: (one.what == "loss", -one.error))
    return [one for index, one in enumerate(told) if all(one.subject != other.subject for other in told[:index])]


def _traced_back(runs: Runs, outputs: list[Difference], gradients: Gradients, allowed: float) -> list[Difference]:
    """All the differences, behind the one where they begin."""
    values = Values(runs, allowed)
    gradients.try_the_loss()
    # Where the outputs were compared and are right, so is the forward pass.
    origin = values.forward(bool(outputs)) if outputs or not runs.gives_outputs else None
    if origin is None and not outputs:
        gradients.try_parts_of_the_batch()
        causes = {wrong.cause for wrong in gradients.wrong.values()}
        if gradients.right or len(causes) > 1 or None in causes:
            origin = values.backward(gradients)
    found = [origin] * bool(origin) + [one for one in outputs if not origin or one.subject != origin.subject]
    for name, wrong in gradients.wrong.items():
        found.append(wrong.difference(name, "gradient", is_first=not found))
    return [one for one in found if one]


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _notes(runs: Runs, gradients: Gradients, filled: list[str]) -> Iterator[str]:
    if runs.quieted:
        yield f"the modules that draw random numbers, such as `{runs.quieted[0]}`, ran as in eval()"
    if filled:
        yield f"weights that are all zeros had small random values for the run: {_some(filled)}"
    if zero := gradients.zero:
        yield f"not checked, since these inputs give them no gradient but zero ({len(zero)}): {_some(zero)}"
    if blind := gradients.blind:
        cure = "; float32 would show it" if runs.rounding > 100 * FINEST else ""
        yield f"not checked, since rounding could hide a fault in their gradients ({len(blind)}): {_some(blind)}{cure}"


def _report(runs: Runs, tolerance: float) -> Report:
    weights, apart = compare_weights(runs.pair, runs.ranks, tolerance)
    if weights:
        return Report(tuple(weights), "their weights", ("nothing was run, since all would follow from the weights",))
    runs.rounding = max(runs.rounding, apart)
    with zeros_filled(runs.pair) as filled:
        return _report_of_runs(runs, tolerance, filled)


def _report_of_runs(runs: Runs, tolerance: float, filled: list[str]) -> Report:
    runs.prepare()
    found = runs.parallel()
    right = runs.whole()
    for_outputs, for_gradients = runs.allowances(right, tolerance)
    outputs = _compare_outputs(runs, found, right, for_outputs)
    gradients = Gradients(runs, found, right, for_gradients)
    shares = [share(for_outputs[path], size_of(one)) for path, one in right.outputs.items()]
    shares += [share(for_gradients[name], size_of(one)) for name, one in right.gradients.items() if size_of(one)]
    allowed = max(runs.ranks.from_all(statistics.median(shares)))
    differences = _traced_back(runs, outputs, gradients, allowed) if outputs or gradients.wrong else []
    has_results = any(runs.ranks.from_all(bool(found.outputs)))
    results = ", their outputs" if runs.gives_outputs else ", their loss" if has_results else ""
    compared = f"their weights{results} and {len(gradients.right)} gradients"
    notes, unchecked = tuple(_notes(runs, gradients, filled)), (*gradients.zero, *gradients.blind)
    return Report(tuple(differences), f"{compared}, to about {allowed:.1g}", notes, unchecked)


def verify(
    parallel_model: nn.Module | Sequence[nn.Module],
    whole_model: nn.Module,
    inputs: Any,
    *,
    loss: Loss | None = None,
    step: Step | None = None,
    tolerance: float = 0.0,
    group: dist.ProcessGroup | None = None,
) -> Report:
    """Runs both models forward and backward, and names the first module or parameter that differs, and why.

        whole = copy.deepcopy(model)
        report = verify(parallelize(model, tp=2), whole, {"input_ids": ids, "labels": ids})
        assert report, report

    Call it on every rank. All get the same report, and a warning too if it is bad. Both models are left as they were.

    `parallel_model` has DTensors or replicated tensors for parameters, whoever cut it. It may be one stage, or a list
    of this rank's stages, with the whole model's names. `inputs` is this replica's batch: a dict of keywords, a tuple
    or a tensor. `loss(output)` gives the loss; without it that is the output's `loss`, or else a fixed projection.
    `step(parallel_model, inputs)` takes the place of the parallel model's forward and backward passes, and may return
    the loss. `tolerance` is a share of each tensor's size that is allowed beyond rounding. `group` has the processes
    of a plan of your own that does not span them all.
    """
    if not dist.is_initialized():
        raise refusal("cannot verify", "there is no process group", "torch.distributed.init_process_group() first")
    is_one = isinstance(parallel_model, nn.Module)
    pair = Pair([parallel_model] if is_one else parallel_model, whole_model, group)
    if not is_one and step is None:
        raise refusal("cannot run a list of stages", "only their schedule knows how", "step=...")
    state = State(pair)
    with state.kept():
        report = _report(Runs(pair, state, parallel_model, inputs, loss, step), tolerance)
    if not report:
        warnings.warn(str(report), RuntimeWarning, stacklevel=2)
    return report
