"""A model on the meta device gets its values: each process reads its own shards, and no more."""

import warnings

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..._job import StrPath
from ..._live.description import Description, refusal
from .._grid import Grid
from .._outline import Outline
from .._parallel import Parallel
from .._tensors.placing import placing_of
from .._tensors.sharded import Sharded
from .._tensors.shards import successor
from .._together import together
from .configs import require_same_adapters, require_same_model
from .held import held_by
from .model_files import name_or_path
from .source import origin_of, place_of, reading_options, require_applicable
from .stored import Stored, some_of
from .unstored import computed_buffers, new_adapters


def _is_on_meta(outline: Outline) -> bool:
    return any(outline.tensor(name).is_meta for name in outline.slots)


def settle_meta(model: nn.Module) -> None:
    """What its library would do on loading it: accelerate's init_empty_weights leaves tied tensors apart, and a config
    may describe a quantised checkpoint where the modules are plain."""
    if not any(one.is_meta for one in model.parameters()):
        return
    body = Outline(model).body
    if hasattr(body, "tie_weights") and not hasattr(model, "peft_config"):
        body.tie_weights()
    if not hasattr(body, "hf_quantizer"):
        for config in (getattr(module, "config", None) for module in body.modules()):
            getattr(config, "__dict__", {}).pop("quantization_config", None)


class Filling:
    """Making one changes nothing, and refuses a checkpoint that does not fit. A model with weights needs no filling."""

    def __init__(self, outline: Outline, told: Description, grid: Grid, weights: StrPath | None) -> None:
        is_read = _is_on_meta(outline)
        require_applicable(told, outline, is_read)
        if weights is not None and not is_read:
            works = "building it on the meta device; or `load`, after parallelize"
            raise refusal("cannot apply `weights`", "the model has its weights already", works)
        named = [told.settings[key] for key in ("adapter", "model", "base") if is_read and key in told.settings]
        self.origins = [origin_of(one) for one in ([weights] if weights else []) + [place_of(one) for one in named]]
        self.stored: Stored | None = None
        with together(grid):
            self.unstored = computed_buffers(outline)
            if is_read:
                self._open(outline, told, weights)

    def _open(self, outline: Outline, told: Description, weights: StrPath | None) -> None:
        named = told.settings.get("model")
        source = weights or (place_of(named) if named else name_or_path(outline.body))
        if not source:
            works = "weights=PATH, or `model` in the job file"
            raise refusal("the model is on the meta device", "nothing says where its weights are", works)
        keys = told.settings | (told.settings.get("output") or {})
        stored = self.stored = Stored(source, outline, told, reading_options(told.options, keys))
        # Some constructors make real tensors even there, so the checkpoint's values win wherever it has any.
        tensors = {name: outline.tensor(name) for name in outline.slots}
        empty = {name for name, one in tensors.items() if one.is_meta}
        stored.match(empty - outline.added.keys())
        stored.require_dtypes({name: tensors[name] for name in stored.names})
        require_same_adapters(stored)
        # Whatever differs from the config that the model was built from was changed on purpose.
        if origin_of(source) != origin_of(name_or_path(outline.body)):
            require_same_model(stored, told.settings.get("set"))
        self.unstored |= new_adapters(outline, sorted(empty - stored.names.keys()))
        if kept := tensors.keys() - stored.names.keys() - outline.added.keys():
            warnings.warn(f"{source} lacks {some_of(kept)}, so the model keeps its own values of those", stacklevel=4)

    def put_unstored(self) -> None:
        """They are then cut as those of any model are."""
        made = {
            id(one): nn.Parameter(one, slot.tensor.requires_grad) if isinstance(slot.tensor, nn.Parameter) else one
            for slot, one in self.unstored.items()
        }
        for slot, one in self.unstored.items():
            slot.set(made[id(one)])

    def read_shards(self, parallel: Parallel, offloads: bool) -> None:
        parallel.origins = self.origins
        if self.stored is None:
            return
        with together(parallel.grid):
            wanted = {name: held for name, held in held_by(parallel).items() if name in self.stored.names}
            for name, values in self.stored.weights(wanted):
                empty = wanted[name].tensor
                is_parameter = isinstance(empty, nn.Parameter)
                device = torch.device("cpu") if offloads and is_parameter and empty.dim() else parallel.grid.device
                filled = values.to(device)
                if is_parameter:
                    filled = Sharded.of(filled, placing_of(empty)) if isinstance(empty, DTensor) else filled
                    filled = successor(empty, filled)
                for slot in parallel.outline.slots[name]:
                    slot.set(filled)
            self.stored.verify()
