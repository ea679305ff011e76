"""Each micro-batch's share of the loss of the whole batch.

A loss is a mean over labelled tokens, so a micro-batch weighs as many as it has. Which labels count depends on whether
the loss shifts them. That is learnt by watching the cross entropy, which also shows when the shares were wrong.
Of any other loss nothing is known, unless the caller says what it is a mean over.
"""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..._library import Error
from ..._live.description import refusal
from .._calls import without_cache
from .microbatches import Batch

Loss = Callable[..., torch.Tensor]

_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_CRITERIA = {one: inspect.signature(one) for one in (functional.cross_entropy, functional.nll_loss)}


class _Mean:
    """How a cross entropy counts its targets."""

    def __init__(self, ignored: int = -100, weights: torch.Tensor | None = None) -> None:
        self.ignored, self.weights = ignored, weights

    def count(self, targets: torch.Tensor) -> torch.Tensor:
        kept = targets != self.ignored
        if self.weights is None:
            return kept.sum().float()
        return (self.weights[targets.clamp(0, len(self.weights) - 1)] * kept).sum().float()


class _Means(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[_Mean, torch.Tensor]] = []
        self.results: list[torch.Tensor] = []
        self.sum: torch.Tensor | None = None
        """The latest result of a criterion that adds, and takes no mean."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is functional.cross_entropy or function is functional.nll_loss:
            given = _CRITERIA[function].bind(*args, **kwargs or {}).arguments
            if given.get("reduction", "mean") == "mean" and not given["target"].is_floating_point():
                mean = _Mean(given.get("ignore_index", -100), given.get("weight"))
                self.seen.append((mean, mean.count(given["target"])))
                self.results.append(result.detach().float().clone())
        if kwargs and kwargs.get("reduction") == "sum":
            self.sum = result
        return result


def is_criterion(loss: Loss) -> bool:
    """One of torch's own, which treat each row alone."""
    return (getattr(loss, "__module__", None) or "").startswith("torch.nn.")


def joins_rows(body: nn.Module, batch: Batch) -> str | None:
    """The part of the model, if any, whose result for a row depends on the other rows."""
    config = getattr(body, "config", None)
    asked = batch.kwargs.get("output_router_logits")
    configs = config, getattr(config, "text_config", None)
    if asked or (asked is None and any(getattr(one, "output_router_logits", False) for one in configs)):
        return "the routers' loss"
    return next((path for path, one in body.named_modules() if one.training and isinstance(one, _BATCH_NORMS)), None)


def wrong_shares() -> Error:
    cause = "the loss is no plain cross entropy over the tokens that `labels` has, so this step's gradients are wrong"
    works = 'microbatches=1, the targets as `labels`, or mean_over="tokens" or "rows"'
    return refusal("cannot weigh the micro-batches", cause, works)


class Objective:
    def __init__(
        self, model: nn.Module, body: nn.Module, parts: list[Batch], loss: Loss | None, mean_over: str | None
    ) -> None:
        self.model, self.parts, self.loss, self.mean_over = model, parts, loss, mean_over
        self.may_add = joins_rows(body, parts[0]) is not None
        """The caller has been warned that the loss has a term which is taken over each micro-batch."""
        self.defaults = without_cache(body)
        self.shifts = hasattr(body, "generate") and not getattr(getattr(body, "config", None), "is_encoder_decoder", 0)
        self.counts: torch.Tensor | None = None
        """For each way of counting, from the likeliest on, the count of each micro-batch."""
        self.fitting: torch.Tensor | bool = True
        self.shares: list[torch.Tensor] = []
        self.checked: dict[int, list[torch.Tensor]] = defaultdict(list)
        """For each cross entropy: each share that was given, and the count that it should be in proportion to."""
        self.is_doubtful: torch.Tensor | bool = False

    def output(self, batch: Batch) -> Any:
        given = {key: one for key, one in batch.kwargs.items() if key != "labels" or self.loss is None}
        return self.model(*batch.args, **self.defaults | given)

    def loss_of(self, batch: Batch, output: Any) -> torch.Tensor:
        if self.loss is not None:
            loss = self.loss(output, batch.kwargs["labels"]) if "labels" in batch.kwargs else self.loss(output)
        elif isinstance(output, Mapping):
            loss = output.get("loss")
        elif isinstance(output, tuple | list):
            loss = next((one for one in output if isinstance(one, torch.Tensor) and one.dim() == 0), None)
        else:
            loss = getattr(output, "loss", output)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            works = "give `labels` to a model that computes its loss, or loss=lambda output, labels: ..."
            raise refusal("cannot take a step", "there is no loss that is one number", works)
        return loss.reshape(()) if loss.dim() else loss

    def share(self, number: int, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        """`compute` gives the micro-batch's own loss."""
        means = _Means()
        with means if len(self.parts) > 1 else contextlib.nullcontext():
            loss = compute()
        is_divided_for_all = not means.seen and self.parts[number].kwargs.get("num_items_in_batch") is not None
        is_sum = is_divided_for_all or loss is means.sum
        weight = loss.new_ones(()) if is_sum or len(self.parts) == 1 else self._weight(number, means, loss.detach())
        # The mean over no tokens is NaN.
        share = torch.where(weight > 0, loss, 0) * weight.to(loss.dtype)
        self.shares.append(share.detach().clone())
        return share

    def _weight(self, number: int, means: _Means, loss: torch.Tensor) -> torch.Tensor:
        device, by_rows = loss.device, len(self.parts[number].main) / sum(len(part.main) for part in self.parts)
        if self.mean_over == "rows":
            return loss.new_tensor(by_rows, dtype=torch.float64)
        mean, seen = means.seen[0] if len(means.seen) == 1 else (_Mean(), None)
        if self.counts is None:
            self.counts = torch.stack([self._counts(part, mean).to(device) for part in self.parts], 1)
            self.fitting = torch.ones(len(self.counts), dtype=torch.bool, device=device)
        if seen is not None:
            self.fitting = self.fitting & torch.isclose(self.counts[:, number], seen)
        # All on the device, so that the host need not wait.
        counts = self.counts.index_select(0, torch.as_tensor(self.fitting).int().argmax()[None])[0].double()
        weight = torch.where(counts.sum() > 0, counts[number] / counts.sum(), 1 / len(counts))
        for place, (_, count) in enumerate(means.seen):
            self.checked[place].append(torch.stack([weight, count.double()]))
        if self.mean_over is None and not self.may_add:
            # Where rows and tokens give the same weight, it does not matter which the loss is a mean over.
            self.is_doubtful = self.is_doubtful | (((weight - by_rows).abs() > 1e-6) & self._is_unknown(means, loss))
        return weight

    def _is_unknown(self, means: _Means, loss: torch.Tensor) -> torch.Tensor | bool:
        """A model whose loss calls no cross entropy of torch's has a fused one, or compares numbers."""
        if not means.results:
            return self.loss is not None and not is_criterion(self.loss)
        total = torch.stack(means.results).sum()
        ways = torch.stack([total, total / len(means.results)])
        return ~torch.isclose(ways, loss.float(), rtol=4 * torch.finfo(loss.dtype).eps + 1e-6, equal_nan=True).any()

    def _counts(self, part: Batch, mean: _Mean) -> torch.Tensor:
        given = part.kwargs
        labels = given["shift_labels"] if given.get("shift_labels") is not None else given.get("labels")
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point() or labels.dim() == 0:
            # Micro-batches that the caller has made may differ in length too.
            size = labels.numel() if isinstance(labels, torch.Tensor) else len(part.main)
            return torch.tensor([size, part.main.shape[:2].numel(), part.main[..., 1:].numel()]).float()
        mask = given.get("attention_mask")
        has_mask = isinstance(mask, torch.Tensor) and mask.shape == labels.shape
        shown = labels.masked_fill(mask == 0, mean.ignored) if has_mask else labels
        ways = [labels, labels[..., 1:], shown[..., 1:]]
        if self.shifts and labels.dim() > 1 and given.get("shift_labels") is None:
            ways[:2] = ways[1], ways[0]
        return torch.stack([mean.count(one) for one in ways])

    def total(self) -> torch.Tensor:
        return torch.stack(self.shares).sum()

    def is_wrong(self) -> torch.Tensor | bool:
        is_wrong = self.is_doubtful
        for weights, counts in (torch.stack(pairs).T for pairs in self.checked.values()):
            fits = torch.isclose(weights * counts.sum(), counts * weights.sum(), rtol=1e-4).all()
            is_wrong = is_wrong | ((counts.sum() > 0) & ~fits)
        return is_wrong
