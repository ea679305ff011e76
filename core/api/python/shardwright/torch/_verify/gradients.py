"""Compares the parameters' gradients, one at a time, and looks for the cause of each that is wrong."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ..._live.regions import Region, indices, ranges_from
from .._tensors.layout import part_of
from .._tensors.shards import local_of
from .causes import FEWEST, Cause, Copy, Evidence, on
from .measures import checksum, distance, off_by, share, size_of, sketch, wide
from .pair import Held
from .report import Difference
from .runs import Run, Runs

_BLIND = 0.4
"""If rounding explains this share of a gradient, it would explain a missing half too."""
_MOST_MICRO_BATCHES = 16

_Shard = tuple[Region, int, float]
"""With its checksum and its error."""


@dataclass
class Wrong:
    evidence: Evidence
    size: float
    cause: Cause | None

    def difference(self, name: str, what: str, is_first: bool) -> Difference:
        cause = self.cause or (self.evidence.disagreement() if is_first else None)
        error, allowed = share(self.evidence.error, self.size), share(self.evidence.allowed, self.size)
        return Difference(name, what, str(cause) if cause else None, cause.axis if cause else None, error, allowed)


class Gradients:
    """The right gradient is the mean, over the ranks, of the whole model's on each rank's own inputs."""

    def __init__(self, runs: Runs, found: Run, right: Run, allowances: dict[str, float]) -> None:
        self.runs, self.ranks, self.pair, self.found, self.own = runs, runs.ranks, runs.pair, found, right
        self.wrong: dict[str, Wrong] = {}
        """In the order in which the backward pass finishes them."""
        self.right: list[str] = []
        self.blind: list[str] = []
        """Rounding could hide a fault in them."""
        self.zero: list[str] = []
        """Neither model gives them a gradient other than zero. One of a stack, such as an expert, is `name[3]`."""
        have = [name for name, held in self.pair.held.items() if any(one.tensor in found.gradients for one in held)]
        told = self.ranks.from_all((list(right.gradients), have, allowances))
        places = [(place, name) for finished, _, _ in told for place, name in enumerate(finished)]
        self.given = dict.fromkeys(name for _, held, _ in told for name in held)
        """Those of which the parallel model has a gradient on any rank."""
        names = dict.fromkeys(name for _, name in sorted(places)) | self.given
        measured = self.ranks.from_all({name: self._measured(name) for name in names})
        for name in names:
            size, allowed = measured[0][name][0], sum(one.get(name, 0) for _, _, one in told) / len(told)
            shards = [shard for one in measured for shard in one[name][1]]
            if wrong := self._judged(name, size, shards, allowed if name in self.given else 0):
                self.wrong[name] = wrong
            elif allowed < _BLIND * size:
                self.right.append(name)
                self.zero += [f"{name}[{index}]" for index in measured[0][name][2]]
            else:
                (self.blind if size else self.zero).append(name)
        self.zero += [name for name, one in self.pair.parameters.items() if one.requires_grad and name not in names]

    def _whole(self, run: Run, name: str) -> torch.Tensor:
        return wide(run.gradients[name] if name in run.gradients else torch.zeros_like(self.pair.tensors[name]))

    def _local(self, held: Held) -> torch.Tensor:
        gradient = self.found.gradients.get(held.tensor)
        return wide(torch.zeros_like(local_of(held.tensor.detach())) if gradient is None else gradient)

    def _evidence(
        self, name: str, expected: torch.Tensor, allowed: float, mask: torch.Tensor | None = None
    ) -> Evidence:
        """With a mask, only of the elements that it keeps."""
        shape, own = expected.shape, []
        expected = expected if mask is None else expected * mask.to(expected.device)
        for held in self.pair.held[name]:
            found, part = self._local(held), part_of(expected, held.region)
            found = found if mask is None else found * part_of(mask.expand(shape), held.region).to(found.device)
            if found.numel():
                sketches = sketch(found, shape, held.region), sketch(part, shape, held.region)
                own.append(
                    Copy(self.ranks.own, held.name, held.region, distance(found, part), *sketches, held.cut_over)
                )
        told = self.ranks.from_all((own, sketch(expected) if self.ranks.own == self.ranks.all[0] else None))
        return Evidence([copy for copies, _ in told for copy in copies], told[0][1], allowed, self.ranks)

    def _expected(self, name: str) -> torch.Tensor:
        return self.ranks.mean_over_batches(self._whole(self.own, name))

    def _measured(self, name: str) -> tuple[float, list[_Shard], list[int]]:
        expected, shards = self._expected(name), []
        for held in self.pair.held[name]:
            found = self._local(held)
            if found.numel():
                shards.append((held.region, checksum(found), distance(found, part_of(expected, held.region))))
        idle = (~expected.flatten(1).any(1)).nonzero().flatten().tolist() if expected.dim() == 3 else []
        return size_of(expected), shards, idle

    def _judged(self, name: str, size: float, shards: list[_Shard], allowed: float) -> Wrong | None:
        errors = {(region, bits): error for region, bits, error in shards}
        are_replicas_equal = len(errors) == len({region for region, _ in errors})
        if are_replicas_equal and math.hypot(*errors.values()) <= min(allowed, _BLIND * size):
            return None
        expected = self._expected(name)
        evidence = self._evidence(name, expected, allowed)
        if not evidence.is_wrong:
            cause = evidence.unmistakable_cause() if evidence.error > _BLIND * size else None
            return Wrong(evidence, size, cause) if cause else None
        cause = self._absence(evidence, size) or evidence.cause()
        return Wrong(evidence, size, cause or next(self._in_part(name, expected, allowed), None))

    @staticmethod
    def _absence(evidence: Evidence, size: float) -> Cause | None:
        if evidence.whole.isnan().any():
            return Cause("infinite", "not finite in the whole model, so nothing can be said of it")
        if not size:
            return Cause("absent", "the whole model gives it no gradient: is it frozen there?")
        wrong = evidence.wrong
        if wrong and not any(copy.found.any() for copy in wrong):
            where = "" if len(wrong) == len(evidence.copies) else " " + on(copy.rank for copy in wrong)
            return Cause("absent", f"no gradient{where}: it is frozen, or the way to it is detached")
        return None

    def _in_part(self, name: str, expected: torch.Tensor, allowed: float) -> Iterator[Cause]:
        """One weight may hold several, such as a latent and a key that all heads share, and only one be at fault."""
        for dim, size in enumerate(expected.shape):
            squares = torch.zeros(size, dtype=torch.float64, device="cpu")
            for held in self.pair.held[name]:
                off = off_by(self._local(held), part_of(expected, held.region)).square_().movedim(dim, 0)
                squares[indices(held.region[dim])] = off.unsqueeze(-1).flatten(1).sum(1).cpu().double()
            is_wrong = self.ranks.reduced(squares, dist.ReduceOp.MAX).cpu() > 4 * allowed**2 / size
            if not 0 < int(is_wrong.sum()) < size:
                continue
            mask = is_wrong.view([size if other == dim else 1 for other in range(expected.dim())])
            if expected.numel() // size * int(is_wrong.sum()) >= FEWEST and (
                cause := self._evidence(name, expected, allowed, mask).cause()
            ):
                ranges = ranges_from(is_wrong.nonzero().flatten().tolist())
                which = ", ".join(f"{begin}:{end}" for begin, end in ranges) if len(ranges) < 4 else "some"
                yield dataclasses.replace(cause, text=f"{cause.text} (only in {which} of dim {dim})")

    def try_the_loss(self) -> None:
        """A step may scale its loss wrongly. That scales every gradient alike, as a fault of one axis seldom does."""
        causes = [wrong.cause for wrong in self.wrong.values() if wrong.cause]
        if not self.runs.step or self.right or not causes:
            return
        factor, passes = causes[0].factor, self.runs.passes
        if any(one.kind != "scaled" or abs(one.factor / factor - 1) > 0.01 for one in causes):
            return
        is_likeliest = passes > 1 and factor in (passes, 1 / passes)
        text = f"the step's loss is {factor:.5g} times the whole model's"
        if is_likeliest:
            how = f"is not divided by {passes}" if factor > 1 else f"is divided by {passes} once too often"
            text = f"the loss of each of the step's {passes} micro-batches {how}"
        for wrong in self.wrong.values():
            if (cause := wrong.cause) and is_likeliest:
                wrong.cause = Cause("scaled", text, None, factor, (cause.text,) * bool(cause.axis) + cause.others)
            elif cause:
                wrong.cause = dataclasses.replace(cause, others=(*cause.others, text))

    def try_parts_of_the_batch(self) -> None:
        """Whether the gradients that have no cause yet are those of some of the inputs alone."""
        names = [name for name, wrong in self.wrong.items() if not wrong.cause]
        if not names:
            return
        if not self.ranks.has_one_batch:
            for name in names:
                self._try_replicas(name)
        rows = min(self.ranks.from_all(self.runs.rows))
        # Counts that divide the batch are the likelier.
        for count in sorted(range(2, min(rows, _MOST_MICRO_BATCHES) + 1), key=lambda count: rows % count > 0):
            if any(self.wrong[name].cause for name in names) or (rows % count and count > 4):
                break
            parts = [self._sketches(names, one) for one in torch.arange(self.runs.rows).tensor_split(count)]
            for name in names:
                wrong = self.wrong[name]
                wrong.cause = wrong.cause or _by_micro_batches(wrong.evidence, [part[name] for part in parts])
        causes = {self.wrong[name].cause for name in names} - {None}
        for wrong in (self.wrong[name] for name in names if len(causes) == 1):
            if len(wrong.evidence.whole) < FEWEST:
                (wrong.cause,) = causes

    def _try_replicas(self, name: str) -> None:
        wrong = self.wrong[name]
        for rank, own in self.ranks.by_rank(sketch(self._whole(self.own, name))).items():
            if not wrong.cause and _is_multiple(wrong.evidence, own):
                axis = self.ranks.among(set(self.ranks.batch.values()))
                wrong.cause = Cause("batch", f"only one replica's batch counts: rank {rank}'s", axis)

    def _sketches(self, names: list[str], rows: torch.Tensor) -> dict[str, torch.Tensor]:
        try:
            run = self.runs.whole(slice(int(rows[0]), int(rows[-1]) + 1))
        except Exception:
            # The first dim of these inputs is no batch, so nothing will fit.
            run = Run({}, {})
        told = self.ranks.from_all({name: sketch(self._whole(run, name)).nan_to_num() for name in names})
        return {name: torch.stack([one[name] for one in told]).mean(0) for name in names}


def _is_multiple(evidence: Evidence, *parts: torch.Tensor) -> bool:
    """Whether the gradient is a weighted sum of these."""
    found, basis = evidence.assembled(), torch.stack(parts, 1)
    if len(found) < max(FEWEST, 2 * len(parts) + 2) or not basis.isfinite().all() or evidence.disagreement():
        return False
    nearest = basis @ (torch.linalg.pinv(basis) @ found)
    return evidence.fits(found, nearest) and bool((found - nearest).norm() < found.norm() / 4)


def _by_micro_batches(evidence: Evidence, parts: list[torch.Tensor]) -> Cause | None:
    for which, part in ("last", parts[-1]), ("first", parts[0]):
        if _is_multiple(evidence, part):
            return Cause("batch", f"only the {which} micro-batch of {len(parts)} is kept")
    if _is_multiple(evidence, *parts):
        return Cause("batch", f"its {len(parts)} micro-batches count unequally: some are lost, or summed again")
    return None
