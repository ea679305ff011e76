"""The state of torch's random numbers, so that a resumed run draws what an unbroken one would."""

import base64
from typing import Any

import torch

from .._agreement import generators_of
from .._grid import Grid
from .._together import from_all


def draws_of_all(grid: Grid) -> dict[str, Any]:
    """The different `states`, and the number of each rank's."""
    own = tuple((kind, bytes(one.get_state().tolist())) for kind, one in generators_of(grid).items())
    numbers: dict[tuple[tuple[str, bytes], ...], int] = {}
    ranks = [numbers.setdefault(state, len(numbers)) for state in from_all(own, grid)]
    states = [{kind: base64.b64encode(raw).decode() for kind, raw in state} for state in numbers]
    return {"states": states, "ranks": ranks, "tp": grid.size("tp"), "pp": grid.size("pp")}


def restore_draws(record: dict[str, Any], grid: Grid) -> None:
    """It needs as many stages and replicas as there were, unless all had one state. Else nothing changes."""
    ranks, tp = record["ranks"], grid.size("tp")
    if len(record["states"]) == 1:
        number = 0
    elif record["pp"] == grid.size("pp") and len(ranks) // record["tp"] == len(grid.ranks) // tp:
        number = ranks[grid.rank // tp * record["tp"] + (grid.rank % tp if tp == record["tp"] else 0)]
    else:
        return
    for kind, generator in generators_of(grid).items():
        if text := record["states"][number].get(kind):
            generator.set_state(torch.tensor(list(base64.b64decode(text)), dtype=torch.uint8, device="cpu"))
