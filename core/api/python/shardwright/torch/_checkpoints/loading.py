"""Resuming a cut model from a checkpoint in any layout: first all that can be refused, and then the changes."""

from typing import Any

from torch import nn

from ..._job import StrPath
from ..._live.description import refusal
from .._parallel import parallel_of
from .._together import from_all, together
from .configs import require_same_adapters, require_same_model
from .draws import restore_draws
from .held import held_by, saved_name, with_extra_state
from .optimizers import Record, Restoring, path_of
from .record import record_in
from .saving import Optimizers, listed, without_optimizer
from .schedulers import state_for
from .source import origin_of, reading_options
from .stored import Stored
from .values import decoded


def _paired(stored: Stored, noun: str, given: list[Any], saved: list[Record]) -> list[tuple[Any, Record]]:
    if given and len(given) != len(saved):
        cause = f"it has the state of {len(saved)} that `save` was given, and there are {len(given)}"
        raise refusal(f"cannot resume the {noun} from {stored.place}", cause, f"no {noun}, to go without its state")
    return list(zip(given, saved, strict=False))


def load(
    model: nn.Module,
    optimizer: Optimizers | StrPath = None,
    path: StrPath | None = None,
    *,
    scheduler: Any = None,
    **settings: Any,
) -> int:
    """Resumes from what `save` wrote, on any layout, and returns its step.

    With no optimizer it takes the weights of a checkpoint in any format, and the step is 0 if that has none. The
    keywords are a job's, such as `dequantise=True`, or `set={KEY: VALUE}` for a config that differs on purpose. All
    processes call it, and each reads its own shards.
    Nothing changes until all have verified theirs.

    >>> step = load(model, optimizer, "run/step-100", scheduler=scheduler)
    >>> load(model, "Qwen/Qwen3-0.6B")
    """
    optimizers, path = without_optimizer(optimizer, path)
    parallel = parallel_of(model)
    outline, told, held = parallel.outline, parallel.told, held_by(parallel)
    with together(parallel.grid):
        options = {"family": told.settings.get("family")} | settings
        stored = Stored(path, outline, told, reading_options(options, settings))
        stored.match([name for name in told.tensors if name in outline.added or not stored.is_adapter] or told.tensors)
        wanted = {name: one for name, one in held.items() if name in stored.names}
        stored.require_dtypes({name: one.tensor for name, one in wanted.items()})
        require_same_adapters(stored)
        require_same_model(stored, settings.get("set"))
        record = record_in(stored)
        named = {saved_name(outline, name): one for name, one in held.items()}
        elsewhere = {saved_name(outline, name) for name in told.tensors} - named.keys()
        pairs = _paired(stored, "optimizer", optimizers, record["optimizers"])
        restorings = [Restoring(one, saved, named, elsewhere) for one, saved in pairs]
        pairs = _paired(stored, "scheduler", listed(scheduler), record["schedulers"])
        schedulers = [(one, state_for(one, saved, optimizers, named)) for one, saved in pairs]
    with together(parallel.grid):
        weights = dict(stored.weights(wanted))
        for number, restoring in enumerate(restorings):
            restoring.read(stored, path_of(number, len(restorings)))
        stored.verify()

    for name, one in wanted.items():
        one.shard.copy_(weights.pop(name))
    for place, module in with_extra_state(parallel).items():
        if place in record["modules"]:
            module.set_extra_state(decoded(record["modules"][place]))
    for restoring in restorings:
        restoring.apply()
    for one, state in schedulers:
        one.load_state_dict(state)
    if any(from_all(bool(restorings), parallel.grid)):
        restore_draws(record["draws"], parallel.grid)
    parallel.origins = list(dict.fromkeys([origin_of(path), *parallel.origins]))
    return int(record["step"])
