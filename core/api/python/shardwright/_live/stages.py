"""A pipeline's cells in the order in which the model runs through them, and what the job asks of each block."""

from dataclasses import dataclass, replace

from .description import Description, is_below, refusal


@dataclass(frozen=True)
class Cell:
    """One chunk of one stage."""

    stage: int
    blocks: list[str]


def cells_of(told: Description) -> list[Cell]:
    places = told.settings.get("pipeline", {}).get("places") or range(len(told.cells))
    return [Cell(place % told.size("pp"), told.cells[place]) for place in places]


def asked_of_run(told: Description, key: str) -> object:
    """What the stage plan says, or else the job's table `balance`."""
    return told.settings.get("pipeline", {}).get(key) or told.settings.get("balance", {}).get(key)


def recomputed(told: Description) -> dict[str, str]:
    """By each block that is recomputed, the kind. The job's own word wins over its stage plan."""
    blocks = [block for cell in cells_of(told) for block in cell.blocks]
    runs = told.settings.get("pipeline", {}).get("recompute") or [{"kind": "none", "count": len(blocks)}]
    kinds = [run["kind"] for run in runs for _ in range(run["count"])]
    if (word := told.settings.get("training", {}).get("recompute")) is not None:
        if word not in ("none", "selective", "full"):
            raise refusal(f"there is no recomputation `{word}`", "the job asks for it", "none, selective or full")
        if word != "none" and not blocks:
            raise refusal("there is nothing to recompute", "the model has no numbered blocks", 'recompute = "none"')
        kinds = ["select" if word == "selective" else word] * len(blocks)
    return {block: kind for block, kind in zip(blocks, kinds, strict=True) if kind != "none"}


def share_between_stages(told: Description, first_names: dict[str, str]) -> None:
    """The host knows a tensor by its first name. The stages of its other names need it too."""
    stages = {block: cell.stage for cell in cells_of(told) for block in cell.blocks}
    for name, first in first_names.items():
        if name == first or name in told.ties or first in told.ties:
            continue
        users = [stage for block, stage in stages.items() if is_below(name, block)]
        if users or not told.family:
            planned = told.tensors[first]
            told.tensors[first] = replace(planned, stages=sorted({*planned.stages, *(users or range(told.size("pp")))}))
