"""A checkpoint in any format, opened to be read into a live model."""

import json
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..._job import StrPath
from ..._library import Error, Handle, call_for_json, stoppable
from ..._live.description import Description, refusal
from ..._live.regions import Region, shape_of, whole
from ..._merged import Header, Merged
from .._layers.adapters import original_of
from .._outline import DTYPES, Outline
from .held import Held, saved_name
from .source import is_distant

_CONFIGS = ("config.json", "adapter_config.json")
_BATCH_BYTES = 64 << 20
_PLAIN_FLOATS = ("F64", "F32", "F16", "BF16")


def some_of(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:8]) + (f" and {len(listed) - 8} more" if len(listed) > 8 else "")


class Stored(Merged):
    """`options` are a job's. No value may be used before `verify` has returned."""

    def __init__(self, place: StrPath, outline: Outline, told: Description, options: dict[str, Any]) -> None:
        self.place, self.outline, self.told = place, outline, told
        self.names: dict[str, list[str]] = {}
        """By the first name of each of the model's tensors that it has, those that it stores it under."""
        options = options | {"model": place}
        if outline.added:
            # As it is stored, an adapter is not folded into its base.
            self._open(options | {"names": "stored", "base": None})
            if any(saved_name(outline, name) in self.tensors for name in outline.added) or self.is_adapter:
                return
        # A trainer's files may need a config to be understood, and the model has the one that counts.
        if outline.config and not options.get("base") and self._lacks_config():
            self._config = tempfile.NamedTemporaryFile("w", suffix=".json")  # noqa: SIM115  The host watches it.
            json.dump(outline.config, self._config)
            self._config.flush()
            options = options | {"base": self._config.name}
        self._open(options)

    def _lacks_config(self) -> bool:
        if is_distant(self.place):
            place = os.fsencode(self.place)
            return not stoppable(
                lambda: call_for_json(
                    "internal_files_among", self.told.host.handle, place, json.dumps(_CONFIGS).encode()
                )
            )
        return Path(self.place).exists() and not any(Path(self.place, name).exists() for name in _CONFIGS)

    def _open(self, options: dict[str, Any]) -> None:
        job = self.told.host.job(options, "merge")
        self._take(stoppable(lambda: Handle("internal_held", self.told.handle, job)))
        # PEFT's own folder leaves the adapter's name out of its tensors', and may have the base's table.
        added = [saved_name(self.outline, name) for name in self.outline.added]
        is_live = not added or any(name in self.tensors for name in added)
        has_base = _CONFIGS[0] in self.files or (is_live and any(".base_layer.weight" in name for name in self.tensors))
        self.is_adapter = _CONFIGS[1] in self.files and not has_base
        """It holds an adapter without its base."""

    def _spellings(self, name: str, prefixes: tuple[str, str]) -> list[str]:
        """The names that a tensor may be stored under, the most exact first."""
        outline, saved = self.outline, saved_name(self.outline, name)
        plain = (original_of(name, outline.added[name]) if name in outline.added else None) or name
        found = [saved, prefixes[1] + plain.removeprefix(prefixes[0]) if plain.startswith(prefixes[0]) else plain]
        adapters = list(getattr(outline.model, "peft_config", ()))
        if self.is_adapter and name in outline.added and len(adapters) == 1:
            shortened = saved.replace(f"vector.{adapters[0]}.weight", "vector")
            found.append(".".join(word for word in shortened.split(".") if word not in ("modules_to_save", *adapters)))
        return found

    def _matched(self, prefixes: tuple[str, str]) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, first in self.outline.first_names.items():
            stored = next((one for one in self._spellings(name, prefixes) if one in self.tensors), None)
            if stored and stored not in found.setdefault(first, []):
                found[first].append(stored)
        return found

    def _prefixes(self) -> list[tuple[str, str]]:
        """A model's body may have been saved without its head or inside a larger model, or be loaded so. Each pair is
        how names start in the model, and how in the checkpoint."""
        pairs = [("", "")]
        for own in dict.fromkeys(["", getattr(self.outline.body, "base_model_prefix", "") + "."]):
            inside = [name for name in self.told.tensors if name.startswith(own) and name not in self.outline.added]
            end = "." + max(inside, key=len, default="").removeprefix(own)
            starts = (name.removesuffix(end[1:]) for name in self.tensors if ("." + name).endswith(end))
            pairs += [(own, start) for start in starts if not re.search(r"(^|\.)\d+\.", start)]
        return pairs

    def _spare(self) -> list[str]:
        """What the model has no place for, and does not say that it computes or goes without."""
        body, used = self.outline.body, {name for names in self.names.values() for name in names}
        ignored = list(getattr(body, "_keys_to_ignore_on_load_unexpected", None) or ())
        computed = {".".join(name.split(".")[-2:]) for name, _ in body.named_buffers()}
        computed -= {".".join(name.split(".")[-2:]) for name in self.outline.first_names}
        return [
            name
            for name, header in self.tensors.items()
            if not (name in used or header.is_training_state or ".".join(name.split(".")[-2:]) in computed)
            and not any(re.search(pattern, name) for pattern in ignored)
        ]

    def match(self, needed: Collection[str]) -> None:
        """Fills `names`. Refuses if any that is needed is missing, or if any is spare or has another shape."""
        self.names = max(map(self._matched, self._prefixes()), key=len)
        found = {name: self.tensors[stored[0]] for name, stored in self.names.items()}
        problems = []
        if missing := [name for name in needed if name not in found]:
            problems.append(f"it lacks {some_of(missing)}")
        if spare := self._spare():
            problems.append(f"the model has no {some_of(spare)}")
        if misshapen := [
            f"{name} is {self.tensors[stored].shape} in it and {self.told.tensors[name].shape} in the model"
            for name, names in self.names.items()
            for stored in names
            if self.tensors[stored].shape != self.told.tensors[name].shape
        ]:
            problems.append(some_of(misshapen))
        if problems:
            raise self.misfit("; ".join(problems), can_drop=not missing and not misshapen)

    def misfit(self, cause: str, can_drop: bool = False) -> Error:
        works = "a model that is built from this checkpoint's config"
        if _CONFIGS[0] in self.files and b'"quantization_config"' in self.file(_CONFIGS[0]):
            works = "dequantise=True, since it is quantised"
        elif self.is_adapter and not self.outline.added:
            works = "its base in its place, with adapter= this one"
        elif can_drop:
            works += "; or drop=[PATTERN, ...], to go without them"
        return refusal(f"{self.place} does not fit the model", cause, works)

    def require_dtypes(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Floats are cast. Other codes mean nothing in another dtype."""
        for name, tensor in tensors.items():
            stored = self.tensors[self.names[name][0]].dtype
            if DTYPES.get(stored) != tensor.dtype and not (stored in _PLAIN_FLOATS and tensor.is_floating_point()):
                raise self.misfit(f"{name} is {stored} in it and {tensor.dtype} in the model")

    def header_of(self, name: str) -> Header:
        if name not in self.tensors:
            raise refusal(f"cannot resume from {self.place}", f"it lacks {name}", "the checkpoint as it was saved")
        return self.tensors[name]

    def parts(self, wanted: Iterable[tuple[str, Region | None]]) -> Iterator[torch.Tensor]:
        """Of the tensors that are stored under these names, in their dtypes and in the CPU's memory. Many are read
        at a time."""
        batch: list[tuple[str, Region, torch.Tensor]] = []
        size = 0
        for name, given in wanted:
            header = self.header_of(name)
            region = whole(header.shape) if given is None else given
            batch.append((name, region, torch.empty(shape_of(region), dtype=DTYPES[header.dtype], device="cpu")))
            size += batch[-1][2].nbytes
            if size >= _BATCH_BYTES:
                yield from self._filled(batch)
                batch, size = [], 0
        yield from self._filled(batch)

    def _filled(self, batch: list[tuple[str, Region, torch.Tensor]]) -> list[torch.Tensor]:
        self._fill_together([(name, region, one.data_ptr(), one.nbytes) for name, region, one in batch if one.numel()])
        return [one for _, _, one in batch]

    def weights(self, wanted: Mapping[str, Held]) -> Iterator[tuple[str, torch.Tensor]]:
        """The shards of the model's tensors of these names, in the model's dtypes."""
        parts = self.parts((stored, held.region) for name, held in wanted.items() for stored in self.names[name])
        for name, held in wanted.items():
            yield name, self._weight(name, parts, held.tensor.dtype)

    def _weight(self, name: str, parts: Iterator[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        first, *others = self.names[name]
        values = next(parts)
        for other in others:
            if not torch.equal(next(parts).to(values.dtype), values):
                raise self.misfit(f"{first} and {other} differ, and the model ties them")
        cast = values.to(dtype)
        if dtype == torch.float16 != values.dtype and (cast.isinf() & values.isfinite()).any():
            cause = "it has a value beyond 65,504, which would become infinite"
            raise refusal(f"cannot convert {name} to float16", cause, "a model in bfloat16")
        return cast
