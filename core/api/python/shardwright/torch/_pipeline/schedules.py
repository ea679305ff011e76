"""torch's schedules, by the names that `balance` has for them."""

from collections.abc import Callable
from typing import Any

from ..._live.description import Description, refusal
from ..._live.stages import asked_of_run, cells_of

_CLASSES = {
    "gpipe": "ScheduleGPipe",
    "1f1b": "Schedule1F1B",
    "interleaved": "ScheduleInterleaved1F1B",
    "zb_h1": "ScheduleInterleavedZeroBubble",
    "zb_v": "ScheduleZBVZeroBubble",
    "dualpipe_v": "ScheduleDualPipeV",
}
_SINGLE = ("gpipe", "1f1b")
_IN_A_V = ("zb_v", "dualpipe_v")


class Schedule:
    """Making one refuses what torch cannot run."""

    def __init__(self, told: Description) -> None:
        stages, self.pp = [cell.stage for cell in cells_of(told)], told.size("pp")
        chunks = len(stages) // self.pp
        self.name = str(asked_of_run(told, "schedule") or ("1f1b" if chunks == 1 else "interleaved"))
        what = f"cannot run the schedule `{self.name}`"
        if self.name not in _CLASSES:
            raise refusal(what, "torch.distributed.pipelining does not have it", ", ".join(_CLASSES))
        if self.name in _IN_A_V and stages != [*range(self.pp), *reversed(range(self.pp))]:
            raise refusal(what, "the cells do not lie in a V", f"the stage plan of `balance --schedule {self.name}`")
        if self.name in _SINGLE and chunks > 1:
            raise refusal(what, f"it takes one chunk on each stage, and vpp is {chunks}", "interleaved")
        self.parts_backward = self.name in ("zb_h1", *_IN_A_V)
        """It computes the weights' gradients apart from the inputs'."""

    def fitting(self, most: int) -> int:
        """The largest count of micro-batches that it takes. Interleaving is in equal rounds."""
        is_in_rounds = self.name in ("interleaved", "zb_h1")
        return next(n for n in range(most, 0, -1) if not is_in_rounds or n % max(1, n // self.pp) == 0)

    def of(self, stages: list[Any], count: int, loss: Callable[..., Any]) -> Any:
        # Importing it takes a second, which a job without pp should not wait.
        from torch.distributed import pipelining

        # With so few micro-batches these have no steady state, and torch wants their plainer kin.
        few = {"1f1b": ("gpipe", self.pp), "dualpipe_v": ("zb_v", 2 * self.pp)}
        other, least = few.get(self.name, (self.name, 0))
        name = other if count < least else self.name
        return getattr(pipelining, _CLASSES[name])(
            stages[0] if name in _SINGLE else stages, count, loss, scale_grads=False
        )
