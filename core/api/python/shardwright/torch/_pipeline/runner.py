"""A step under pp, on torch's stages and schedules."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ..._library import Error
from ..._live.description import Description
from ..._live.stages import recomputed
from .._agreement import agree_on_call, most_of
from .._grid import Grid
from .._outline import Outline, core_of
from .microbatches import Batch
from .objective import Objective
from .recomputation import checkpoints_itself
from .schedules import Schedule
from .script import Crossing, Script
from .stage import Run, Stage
from .ties import Ties

FORMS_KEPT = 256


class _Cell(nn.Module):
    """What torch takes for a stage's module. The model is not its child, or torch would clear FSDP's gradients."""

    def __init__(self, work: Callable[..., Any], weights: Callable[[], Iterator[nn.Parameter]]) -> None:
        super().__init__()
        self.forward, self.parameters = work, weights


def _autocast_as_now(device: torch.device) -> Callable[[], Any]:
    kind = device.type
    return functools.partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))


def _copied(batch: Batch) -> Batch:
    """The model may write to its inputs, and it runs on them more than once."""
    return Batch(*tree_map_only(torch.Tensor, torch.Tensor.clone, (batch.args, batch.kwargs)))


class Pipeline:
    """Making one changes nothing, and refuses what cannot be run."""

    def __init__(self, told: Description, outline: Outline, compares_inputs: bool) -> None:
        self.told, self.outline, self.schedule = told, outline, Schedule(told)
        self.stage = Stage(told, outline)
        self.compares_inputs = compares_inputs
        self.cells = self.stage.cells
        self.scripts: dict[Any, Script] = {}
        """By the form of a micro-batch."""
        self.state: Any = None
        """What else the scripts depend on."""
        self.built: dict[Any, Any] = {}

    def apply(self, grid: Grid, varying: WeakIdKeyDictionary) -> None:
        self.grid = grid
        self.ties = Ties(self.told, self.outline, grid)
        self.stage.apply(grid.coordinate("pp"), grid.device, varying)

    def step(self, objective: Objective, accumulating: Callable[[], Any]) -> tuple[torch.Tensor, bool]:
        """The loss, and whether the shares of it were wrong."""
        goes_back = torch.is_grad_enabled()
        if self.compares_inputs:
            agree_on_call([(part.args, part.kwargs) for part in objective.parts], self.grid, "pp")
        scripts = self._scripts(objective, accumulating)
        crossings = [Crossing.after(cell, scripts) for cell in range(len(self.cells) - 1)]
        self.work = functools.partial(
            self._work, objective, scripts, crossings, goes_back, _autocast_as_now(self.grid.device)
        )
        if goes_back:
            self.ties.before()
        # torch's schedules in a V cannot leave out the backward pass, so without gradients they run an empty one.
        with accumulating(), torch.enable_grad(), torch.autocast(self.grid.device.type, enabled=False):
            self._run(len(scripts), crossings)
        ending = torch.zeros(2, dtype=torch.float64, device=self.grid.device)
        if objective.shares:
            ending[0], ending[1] = objective.total(), objective.is_wrong()
        dist.broadcast(ending, group=self.grid.group("pp"), group_src=self.cells[-1].stage)
        if goes_back:
            self.ties.after()
        return ending[0].to(scripts[0].loss_dtype, copy=True), bool(ending[1])

    def _scripts(self, objective: Objective, accumulating: Callable[[], Any]) -> list[Script]:
        model, kind = self.outline.model, self.grid.device.type
        config = getattr(getattr(self.outline.body, "config", None), "__dict__", {})
        state = (
            [(one.training, checkpoints_itself(one)) for one in model.modules()],
            [(one.requires_grad, one.dtype) for one in model.parameters()],
            {key: one for key, one in config.items() if isinstance(one, bool | str)},
        )
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        manner = torch.is_grad_enabled(), autocast, getattr(objective.loss, "__code__", type(objective.loss))
        forms = [(manner, part.form()) for part in objective.parts]
        distinct = dict(zip(forms, objective.parts, strict=True))
        new = [form for form in distinct if form not in self.scripts]
        # Replicas may run collectives together, so all rehearse equally often.
        is_stale = state != self.state or len(self.scripts) > FORMS_KEPT
        is_stale, count, most = most_of(self.grid, int(is_stale), len(new), len(distinct))
        if is_stale:
            self.scripts, self.built, self.state, new, count = {}, {}, state, list(distinct), most
        if count:
            parts = [distinct[form] for form in new] + [objective.parts[0]] * (count - len(new))
            # Its end puts FSDP's shards back, as a backward pass would have.
            with accumulating():
                self.scripts |= zip(new, self._rehearsed(objective, parts), strict=False)
        return [self.scripts[form] for form in forms]

    def _rehearsed(self, objective: Objective, parts: list[Batch]) -> list[Script]:
        """Each cell in turn runs on stand-ins alone, and says what it gives and needs."""
        said: list[Any] = [[Script() for _ in parts]]
        for number, cell in enumerate(self.cells):
            problem = None
            if cell.stage == self.stage.number:
                try:
                    with self._leaving_no_trace():
                        for part, script in zip(parts, said[0], strict=True):
                            self._rehearse(objective, number, part, script)
                except Exception as raised:
                    problem = raised
                    said = [f"{raised}" if isinstance(raised, Error) else f"stage {cell.stage} failed: {raised!r}"]
            dist.broadcast_object_list(said, group=self.grid.group("pp"), device=self.grid.device, group_src=cell.stage)
            if isinstance(said[0], str):
                raise problem or Error(said[0])
        return list(said[0])

    def _rehearse(self, objective: Objective, cell: int, part: Batch, script: Script) -> None:
        with self.stage.running(cell, script, None) as run:
            if cell < len(self.cells) - 1:
                objective.output(_copied(part))
            else:
                script.loss_dtype = self._loss(objective, _copied(part), run).dtype

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        device, modules = self.grid.device, list(self.outline.model.modules())
        buffers = [(one, one.clone()) for module in modules if module.training for one in module.buffers(False)]
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
        with torch.no_grad():
            for buffer, before in buffers:
                buffer.copy_(before)

    def _loss(self, objective: Objective, part: Batch, run: Run) -> torch.Tensor:
        output = objective.output(part)
        with run.origins:
            loss = objective.loss_of(part, output)
        run.origins.use([loss])
        return loss

    def _work(
        self,
        objective: Objective,
        scripts: list[Script],
        crossings: list[Crossing],
        goes_back: bool,
        autocast: Callable[[], Any],
        cell: int,
        buffers: tuple[torch.Tensor, ...],
        number: int,
    ) -> Any:
        script = scripts[number]
        with torch.set_grad_enabled(goes_back):
            part = _copied(objective.parts[number])
            received = crossings[cell - 1].unpack(script, buffers) if cell else {}
            with self.stage.running(cell, script, received) as run:
                with autocast():
                    if cell == len(crossings):
                        return objective.share(number, lambda: self._loss(objective, part, run))
                    objective.output(part)
                return crossings[cell].pack(script, run.values, self.grid.device)

    def _can_part_backward(self, cell: int, crossings: list[Crossing]) -> bool:
        """torch finds a weight's gradient from where it meets the cell's input, and runs that part of the graph again.
        So it would miss a weight that never does, recompute for each, and pass by the hooks of other axes."""
        blocks, again = self.cells[cell].blocks, recomputed(self.told)
        return (
            len(self.grid.ranks) == self.grid.size("pp")
            and not any(path in again or checkpoints_itself(core_of(self.outline.modules[path])) for path in blocks)
            and all(crossing.has_one_gradient for crossing in crossings[max(cell - 1, 0) : cell + 1])
        )

    def _build(self, count: int, crossings: list[Crossing]) -> Any:
        from torch.distributed.pipelining import PipelineStage

        def work(cell: int, *buffers: torch.Tensor, number: int) -> Any:
            return self.work(cell, buffers, number)

        def is_undivided(cell: int) -> bool:
            return self.schedule.parts_backward and not self._can_part_backward(cell, crossings)

        examples = [(), *(one.examples() for one in crossings), (torch.empty((), device="meta"),)]
        stages = [
            PipelineStage(
                _Cell(functools.partial(work, cell), self.outline.model.parameters),
                *(cell, len(self.cells), self.grid.device, examples[cell], examples[cell + 1]),
                group=self.grid.group("pp"),
                # It then does all with the inputs' gradients, and nothing later.
                dw_builder=(lambda: lambda: None) if is_undivided(cell) else None,
            )
            for cell in range(len(self.cells))
            if self.cells[cell].stage == self.stage.number
        ]
        return self.schedule.of(stages, count, lambda share, _target: share)

    def _run(self, count: int, crossings: list[Crossing]) -> None:
        key = count, *crossings
        # One that fails is left in no state to run again.
        built, self.built = self.built.get(key) or self._build(count, crossings), {}
        try:
            built.step(kwarg_mbs=[{"number": n} for n in range(count)], target_mbs=[None] * count, return_outputs=False)
        except RuntimeError as problem:
            if isinstance(problem.__cause__, Error):
                raise problem.__cause__ from None
            raise
        finally:
            del self.work
        self.built = {key: built}
