"""Models, jobs and uses that are turned away before anything changes."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from .._live.description import Description, joined, refusal
from .._live.regions import dims_cut
from ._outline import Outline, core_of
from ._parallel import ATTRIBUTE, Parallel


def require_whole(model: nn.Module) -> None:
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise refusal(f"cannot cut a {type(model).__name__}", "it is no module with parameters", "a torch.nn.Module")
    what = f"cannot cut this {type(model).__name__}"
    if any(
        ATTRIBUTE in module.__dict__ or isinstance(module, nn.parallel.DistributedDataParallel)
        for module in model.modules()
    ):
        raise refusal(what, "it is already parallel", "one call, with every axis")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor):
            raise refusal(what, f"{name} is already distributed", "a whole model, or one on the meta device")
        if nn.parameter.is_lazy(parameter):
            raise refusal(what, f"{name} has no shape yet", "run it once first")


def require_plain_tables(told: Description, outline: Outline) -> None:
    """Some of torch's options for a table need all its rows, or change them on one replica alone."""
    for path, module in outline.modules.items():
        if isinstance(table := core_of(module), nn.Embedding | nn.EmbeddingBag):
            planned = told.tensors.get(outline.first_names.get(joined(path, "weight"), ""))
            is_cut = planned is not None and told.size("tp") > 1 and dims_cut(planned.spec, "tp")
            for option in ("sparse", "max_norm", *(["scale_grad_by_freq"] if is_cut else [])):
                if getattr(table, option):
                    raise refusal(f"cannot distribute {path}", f"it has `{option}`", "a table without that option")


def require_cuttable(told: Description, outline: Outline) -> None:
    """A job that cuts nothing would only repeat the work on every rank."""
    for axis in ("tp", "ep"):
        if told.size(axis) == 1:
            continue
        cut = [name for name, one in told.tensors.items() if dims_cut(one.spec, axis) or axis in one.member[2]]
        if not cut:
            cause = "it has no experts" if axis == "ep" and told.family else "no family or rule says how"
            works = "; ".join([*told.notes, "[[rule]] entries, or fsdp"])
            raise refusal(f"nothing of {type(outline.body).__name__} is cut over {axis}", cause, works)
        for name in cut:
            tensor = outline.tensor(name)
            is_plain = type(tensor) is nn.Parameter and tensor.is_floating_point() and tensor.element_size() > 1
            if isinstance(tensor, nn.Parameter) and not is_plain:
                works = "plain weights, or a model on the meta device with dequantise=True"
                raise refusal(f"cannot cut {name}", f"it is a {type(tensor).__name__} of {tensor.dtype}", works)
    for note in told.notes if told.size("tp") > 1 and dist.get_rank() == 0 and not told.settings.get("quiet") else ():
        warnings.warn(note, stacklevel=3)


def _save_if_given(save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("state_dict") is None:
        works = "shardwright.torch.save(model, path) on every process, then `shardwright merge`"
        raise refusal("save_pretrained cannot write a cut model", "no one process holds all of it", works)
    return save(*args, **kwargs)


def _refuse_resizing(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise refusal("cannot resize the table of a cut model", "its rows are dealt out", "resizing before parallelize")


def guard_methods(parallel: Parallel) -> None:
    """A stage would write its own weights as if they were all. PEFT gathers an adapter itself, but not from stages."""
    outline = parallel.outline
    if len(parallel.grid.ranks) > 1 and hasattr(outline.body, "resize_token_embeddings"):
        outline.body.resize_token_embeddings = _refuse_resizing
    for module in dict.fromkeys([outline.body, outline.model] if parallel.grid.size("pp") > 1 else [outline.body]):
        if len(parallel.grid.ranks) > 1 and hasattr(module, "save_pretrained"):
            module.save_pretrained = functools.partial(_save_if_given, module.save_pretrained)
