"""Runs each model forward and backward, and measures how far rounding alone moves the whole one."""

import contextlib
import functools
import statistics
import sys
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from ..._library import Error
from ..._live.description import refusal
from .._pipeline.step import step as our_step
from .._tensors.shards import local_of
from .choices import Choices, Made
from .measures import distance, floats_in, gathered, noise, size_of, tensors_in, unmasked
from .pair import Pair, outermost
from .ranks import Ranks
from .state import State, drawing, watching

Loss = Callable[[Any], torch.Tensor]
Step = Callable[[Any, Any], Any]

LOSS = "(loss)"
FINEST = 8 * torch.finfo(torch.float32).eps
"""Sums in f32 are rounded at every term, and those of 16-bit numbers only at the end."""
_TRIALS = 3
_MARGIN = 3


@dataclass
class Run:
    outputs: dict[str, torch.Tensor]
    gradients: dict[Any, torch.Tensor]
    """The whole model's by name, in the order in which they are finished. The parallel model's by parameter."""


def _call(model: Any, inputs: Any) -> Any:
    if isinstance(inputs, dict):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def _own_loss(output: Any) -> torch.Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    return loss if isinstance(loss, torch.Tensor) and (loss is not output or loss.dim() == 0) else None


def _outputs(output: Any) -> dict[str, torch.Tensor]:
    return {path: gathered(one) for path, one in floats_in(output).items() if path != "loss"}


def _projection(outputs: dict[str, torch.Tensor]) -> torch.Tensor:
    terms = [
        (unmasked(x.float()) * noise(x.shape, zlib.crc32(path.encode())).to(x.device)).sum() / max(x.numel(), 1) ** 0.5
        for path, x in outputs.items()
    ]
    return torch.stack(terms).sum()


def _only(rows: slice, gradient: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(gradient).slice_scatter(gradient[rows], 0, rows.start, rows.stop)


def _digest(inputs: Any) -> Hashable:
    tensors = [(path, gathered(one).detach().cpu().double().nan_to_num(0, 1, -1)) for path, one in tensors_in(inputs)]
    return tuple(sorted((path, tuple(x.shape), float((x * noise(x.shape, 0)).sum())) for path, x in tensors))


def _local_gradient(parameter: torch.Tensor) -> torch.Tensor:
    gradient = parameter.grad.detach()
    # A gradient that says that it is still to be summed is right: the optimizer sums it.
    if isinstance(gradient, DTensor) and isinstance(parameter, DTensor) and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    return local_of(gradient)


class Runs:
    def __init__(self, pair: Pair, state: State, model: Any, inputs: Any, loss: Loss | None, step: Step | None) -> None:
        self.pair, self.state, self.model, self.loss, self.step = pair, state, model, loss, step
        self.inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
        self.is_pipelined = bool(step is None and pair.ours and pair.ours.pipeline)
        if self.is_pipelined and loss and isinstance(self.inputs, dict):
            # `step` keeps them from a model whose loss is given.
            self.inputs.pop("labels", None)
        self.gives_outputs = not (step or self.is_pipelined)
        self.rows = next((len(one) for _, one in tensors_in(self.inputs) if one.dim()), 1)
        stage = tuple(one.name for one in pair.held_parameters())
        self.ranks = Ranks(pair.group, pair.axes(), _digest(self.inputs), stage)
        self.choices: Made = {}
        self.rounding = FINEST
        """The share by which one module's output may be off."""
        self.quieted: list[str] = []
        self.has_loss = False
        self.passes = 0
        """How often the user's step calls the model."""

    def _given(self, is_whole: bool, rows: slice = slice(None)) -> Any:
        """Models write to their inputs, and leave gradients on them."""
        device = next((one.device for one in self.pair.parameters.values() if is_whole), None)

        def copied(x: torch.Tensor) -> torch.Tensor:
            own = gathered(x.detach()).to(device) if is_whole else x.detach()
            own = own[rows] if is_whole and x.dim() and len(x) == self.rows else own
            return own.clone().requires_grad_(x.requires_grad)

        return tree_map_only(torch.Tensor, copied, self.inputs)

    def _note_dtypes(self, _name: str, output: Any) -> None:
        for one in floats_in(output).values():
            if one.dtype in (torch.float16, torch.bfloat16):
                self.rounding = max(self.rounding, torch.finfo(one.dtype).eps)
            elif one.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
                self.rounding = max(self.rounding, torch.finfo(torch.float16).eps)

    def prepare(self) -> None:
        """Gives the whole model the parallel one's modes, but turns training off in each module that draws random
        numbers, as dropout does. Turning it off in all would leave recomputation and the like unchecked."""
        pair, modules = self.pair, outermost(self.pair.whole_modules)
        told = self.ranks.from_all({name: module.training for name, module in pair.parallel_modules})
        modes = {name: mode for one in told for name, mode in one.items()}
        for name, module in pair.whole_modules:
            module.training = modes.get(name, modes[""])
        while True:
            self.state.reset()
            refusals: list[Error] = []
            with torch.no_grad(), watching(modules, leave=self._note_dtypes):
                found = drawing(modules, self.state.randomness, functools.partial(self._try_whole, refusals))
            self.ranks.refuse_together(refusals)
            training = {name for name, module in pair.whole_modules if module.training}
            if not (found := set().union(*self.ranks.from_all(found & training))):
                return
            self.quieted += sorted(found)
            for name, module in pair.whole_modules + pair.parallel_modules:
                module.training &= name not in found

    def _try_whole(self, refusals: list[Error]) -> None:
        try:
            output = _call(self.pair.whole, self._given(is_whole=True))
            loss = self.loss(output) if self.loss else _own_loss(output)
        except Exception as error:
            why = f"on rank {self.ranks.own}, {type(error).__name__}: {error}"
            works = "a dict of keywords, a tuple of arguments or a tensor; each stage of a pipeline is given all"
            refusals.append(refusal("the whole model cannot run these inputs", why, works))
            return
        self.has_loss = loss is not None
        if loss is None and (self.step or not floats_in(output)):
            why = "the whole model's output has no `loss`" + (", and a step needs one" if self.step else "")
            refusals.append(refusal("there is nothing to go back from", why, "labels among the inputs, or loss=..."))

    def _pass(self, model: Any, inputs: Any, rows: slice | None = None) -> dict[str, torch.Tensor]:
        """With `rows`, only their gradients go back."""
        output = _call(model, inputs)
        outputs = _outputs(output)
        for x in outputs.values():
            if rows and x.requires_grad and x.dim() and len(x) == self.rows:
                x.register_hook(functools.partial(_only, rows))
        if self.has_loss:
            loss = gathered(self.loss(output) if self.loss else _own_loss(output))
            loss = outputs[LOSS] = loss.mean()
        else:
            loss = _projection(outputs)
        outputs = {path: one.detach().clone() for path, one in outputs.items()}
        if loss.requires_grad:
            loss.backward()
        return outputs

    def _through_stages(self, model: Any, inputs: Any) -> torch.Tensor | None:
        if self.has_loss and not self.loss:
            return _call(functools.partial(our_step, model), inputs)
        # Such a loss is made for the whole batch.
        loss_of = self.loss or (lambda output: _projection(_outputs(output)))
        loss = _call(functools.partial(our_step, model, microbatches=1, loss=lambda y, *_: loss_of(y).mean()), inputs)
        return loss if self.has_loss else None

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self.state.reset()
        with contextlib.ExitStack() as stack:
            # Compiled code passes over hooks that are added later.
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.enable_grad())
            yield

    def parallel(self) -> Run:
        made: Made = {}
        modules = outermost(self.pair.parallel_modules)
        calls: list[str] = []
        counting = watching(modules[:1], enter=lambda name, _: calls.append(name))
        with self._running(), Choices(made).within(modules), watching(modules, leave=self._note_dtypes), counting:
            if step := self._through_stages if self.is_pipelined else self.step:
                loss = step(self.model, self._given(is_whole=False))
                is_loss = isinstance(loss, float) or (isinstance(loss, torch.Tensor) and loss.numel() == 1)
                outputs = {LOSS: gathered(torch.as_tensor(loss)).detach().reshape(())} if is_loss else {}
            else:
                outputs = self._pass(self.model, self._given(is_whole=False))
        self.pair.reshard()
        self.choices = {}
        for rank, (theirs, rounding, passes) in self.ranks.by_rank((made, self.rounding, len(calls))).items():
            self.rounding, self.passes = max(self.rounding, rounding), max(self.passes, passes)
            for key, rows in theirs.items() if self.ranks.batch[rank] == self.ranks.batch[self.ranks.own] else ():
                self.choices.setdefault(key, []).extend(rows)
        held = [one.tensor for one in self.pair.held_parameters() if one.tensor.grad is not None]
        return Run(outputs, {parameter: _local_gradient(parameter) for parameter in held})

    def whole(self, rows: slice | None = None) -> Run:
        """On this rank's inputs, or on some rows of them."""
        finished: dict[str, None] = {}
        with self._running(), contextlib.ExitStack() as stack:
            stack.enter_context(Choices(self.choices, self.rounding**0.5).within(outermost(self.pair.whole_modules)))
            for name, parameter in self.pair.parameters.items():
                if parameter.requires_grad:
                    note = functools.partial(lambda name, _: finished.setdefault(name), name)
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(note))
            # A loss from outside the model has the labels of the whole batch.
            if rows and self.has_loss and not self.loss:
                outputs = self._pass(self.pair.whole, self._given(True, rows))
            else:
                outputs = self._pass(self.pair.whole, self._given(is_whole=True), rows)
        gradients = {name: self.pair.parameters[name].grad for name in finished}
        return Run(outputs, {name: one for name, one in gradients.items() if one is not None})

    def _shaken(self, trial: int, name: str, output: Any) -> Any:
        if type(output) in (tuple, list):
            return type(output)(self._shaken(trial, name, one) for one in output)
        if not isinstance(output, torch.Tensor) or not output.is_floating_point():
            return output
        # Seeded by name, so that a module that is run again gives the same.
        generator = torch.Generator(output.device).manual_seed(zlib.crc32(name.encode(), trial))
        factors = torch.empty(output.shape, dtype=torch.float32, device=output.device)
        factors.uniform_(1 - self.rounding, 1 + self.rounding, generator=generator)
        return (output * factors).to(output.dtype)

    def allowances(self, right: Run, tolerance: float) -> tuple[dict[str, float], dict[str, float]]:
        """How far each output and each gradient may be from the whole model's.

        The whole model runs again with the output of each module that has weights off by about its rounding. That shows
        what this model makes of rounding: how it grows with depth, and how large it is beside a sum that cancels.
        """
        modules = [(name, module) for name, module in self.pair.whole_modules if module._parameters]
        tables = right.outputs, right.gradients
        moved = [dict.fromkeys(table, 0.0) for table in tables]
        for trial in range(_TRIALS):
            with watching(outermost(modules), leave=functools.partial(self._shaken, trial)):
                run = self.whole()
            for most, table, found in zip(moved, tables, (run.outputs, run.gradients), strict=True):
                for key in table.keys() & found.keys():
                    if found[key].shape == table[key].shape and (off := distance(found[key], table[key])) < torch.inf:
                        most[key] = max(most[key], off)
            del run, found
        floor = 2 * self.rounding + tolerance
        outputs, gradients = (
            {key: _MARGIN * off + floor * size_of(table[key]) for key, off in most.items()}
            for most, table in zip(moved, tables, strict=True)
        )
        # What cancels exactly in one order of summing leaves a trace in another.
        usual = statistics.median(gradients.values() or [0])
        return outputs, {name: allowed or usual for name, allowed in gradients.items()}
