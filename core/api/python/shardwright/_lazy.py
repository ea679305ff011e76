"""torch tensors that read their values only when they are used, and then only the part that they show.

A tensor on the meta device follows every slice, transpose and reshape. Its strides say which elements are wanted.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from ._library import Error

Runs = list[tuple[int, int]]
Fill = Callable[[list[Runs], int, int], None]

_aten = torch.ops.aten
_DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}


def _strides(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for dim in reversed(range(1, len(shape))):
        strides[dim - 1] = strides[dim] * shape[dim]
    return strides


def _walked_dims(view: torch.Tensor) -> list[int]:
    """Those along which it moves through the elements, innermost first."""
    return sorted((dim for dim in range(view.ndim) if view.size(dim) > 1 and view.stride(dim)), key=view.stride)


def _repeated(runs: Runs, step: int, times: int) -> Runs:
    if len(runs) == 1 and runs[0][1] - runs[0][0] == step:
        return [(runs[0][0], runs[0][0] + step * times)]
    return [(begin + i * step, end + i * step) for i in range(times) for begin, end in runs]


def _exact_region(view: torch.Tensor, shape: Sequence[int]) -> list[Runs] | None:
    """The indices of each dim of a dense tensor that a view of it shows. None unless it shows just their product."""
    strides = _strides(shape)
    firsts = [int(view.storage_offset()) // stride % size for size, stride in zip(shape, strides, strict=True)]
    region = [[(first, first + 1)] for first in firsts]
    for dim in _walked_dims(view):
        left, stride = view.size(dim), view.stride(dim)
        # A flattened dim runs through several of the tensor's.
        while left > 1:
            own = next(d for d in range(len(shape)) if strides[d] <= stride)
            step, rest = divmod(stride, strides[own])
            times = min(left, -(-shape[own] // step))
            runs = region[own]
            if rest or left % times or step < runs[-1][1] - runs[0][0] or (times < left and shape[own] % step):
                return None
            region[own] = _repeated(runs, step, times)
            left, stride = left // times, stride * times
    return region if all(runs[-1][1] <= size for runs, size in zip(region, shape, strict=True)) else None


@dataclass
class _Values:
    """What a tensor and its views share. `held` has all of them, once anything may have written to them."""

    shape: list[int]
    device: torch.device
    fetch: Callable[[list[Runs]], torch.Tensor]
    held: torch.Tensor | None = None

    def hold(self) -> None:
        if self.held is None:
            with torch.inference_mode(False):
                self.held = self.fetch([[(0, size)] for size in self.shape])

    def shown_by(self, view: torch.Tensor) -> torch.Tensor:
        if view.numel() == 0:
            return torch.empty(view.shape, dtype=view.dtype, device=self.device)
        strides, offset = list(view.stride()), int(view.storage_offset())
        if self.held is not None:
            dense = self.held
        elif (region := _exact_region(view, self.shape)) is not None:
            dense, offset, stride = self.fetch(region), 0, 1
            for dim in _walked_dims(view):
                strides[dim], stride = stride, stride * view.size(dim)
        else:
            row = _strides(self.shape)[0]
            last = offset + sum((size - 1) * stride for size, stride in zip(view.shape, strides, strict=True))
            dense = self.fetch([[(offset // row, last // row + 1)], *([(0, size)] for size in self.shape[1:])])
            offset %= row
        return dense.view(view.dtype).as_strided(view.shape, strides, dense.storage_offset() + offset)


def _on_memory(name: str) -> Callable[..., Any]:
    """For the methods that reach a tensor's memory without going through torch's dispatcher."""

    def method(self: "LazyTensor", *arguments: Any, **keywords: Any) -> Any:
        self._shared.hold()
        return getattr(self.read(), name)(*arguments, **keywords)

    return method


class LazyTensor(torch.Tensor):
    _shared: _Values
    _view: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl
    numpy, data_ptr, untyped_storage = map(_on_memory, ("numpy", "data_ptr", "untyped_storage"))
    __array__, __dlpack__, __reduce_ex__ = map(_on_memory, ("__array__", "__dlpack__", "__reduce_ex__"))

    def __new__(cls, shared: _Values, view: torch.Tensor) -> "LazyTensor":
        self: LazyTensor = torch.Tensor._make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device=shared.device
        )
        self._shared, self._view = shared, view
        return self

    def read(self) -> torch.Tensor:
        """An ordinary tensor with its values."""
        return self._shared.shown_by(self._view)

    def tolist(self) -> Any:
        return self.read().tolist()

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.read().clone()

    def __repr__(self) -> str:
        return f"LazyTensor({list(self.shape)}, dtype={self.dtype})"

    def __format__(self, how: str) -> str:
        return format(self.read(), how)

    def _viewed(self, view: torch.Tensor) -> "LazyTensor":
        # A view shares its base's version counter, so it is an inference tensor only if that is.
        with torch.inference_mode(self.is_inference()):
            return LazyTensor(self._shared, view)

    def _copied(self, copy: Callable[[torch.Tensor], torch.Tensor]) -> "LazyTensor":
        """A copy that treats each element alone, as a cast does, can wait for the slices that follow it."""
        shared, view = replace(self._shared), self._view

        def fetch(region: list[Runs]) -> torch.Tensor:
            part = shared.shown_by(view[tuple(slice(runs[0][0], runs[-1][1]) for runs in region)])
            for dim, runs in enumerate(region):
                if len(runs) > 1:
                    part = torch.cat([part.narrow(dim, begin - runs[0][0], end - begin) for begin, end in runs], dim)
            return copy(part).contiguous()

        like = copy(torch.empty([0] * self.ndim, dtype=self.dtype, device=self.device))
        return _lazy(list(self.shape), like.dtype, like.device, fetch)

    def _recorded(self, op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """The result of an op that need read nothing yet; None for any other."""
        if torch.Tag.inplace_view in op.tags:
            self._view = op(self._view.detach(), *arguments, **keywords)
            return return_and_correct_aliasing(op, (self, *arguments), keywords, self._viewed(self._view))
        if op.is_view or op is _aten._unsafe_view.default:
            views = op(self._view, *arguments, **keywords)
            if isinstance(views, list):
                return [self._viewed(view) for view in views]
            return self._viewed(views) if views.element_size() == self.element_size() else None
        if op in (_aten._to_copy.default, _aten.clone.default) and self._shared.held is None:
            return self._copied(lambda part: op(part, *arguments, **keywords))
        if op is _aten.index.Tensor and len(arguments[0]) == 1 and _is_list_of_rows(rows := arguments[0][0]):
            return torch.stack([self._shared.shown_by(self._view[row]) for row in rows.tolist()])
        return None

    @classmethod
    def __torch_dispatch__(
        cls, op: Any, _types: object, arguments: Sequence[Any] = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        keywords = keywords or {}
        # In inference mode, ops such as `reshape` arrive before torch has chosen between a view and a copy.
        if (result := op.decompose(*arguments, **keywords)) is not NotImplemented:
            return result
        first = arguments[0] if arguments else None
        if isinstance(first, cls) and (result := first._recorded(op, arguments[1:], keywords)) is not None:
            return result
        for declared, given in itertools.zip_longest(op._schema.arguments, arguments):
            if declared.alias_info is not None and declared.alias_info.is_write:
                tree_map_only(cls, lambda tensor: tensor._shared.hold(), keywords.get(declared.name, given))
        arguments, keywords = tree_map_only(cls, cls.read, (arguments, keywords))
        return op(*arguments, **keywords)


def _is_list_of_rows(index: torch.Tensor) -> bool:
    return bool(index.ndim == 1 and index.numel() > 0 and index.dtype in (torch.int32, torch.int64))


def _lazy(
    shape: list[int], dtype: torch.dtype, device: torch.device, fetch: Callable[[list[Runs]], torch.Tensor]
) -> LazyTensor:
    return LazyTensor(_Values(shape, device, fetch), torch.empty(shape, dtype=dtype, device="meta"))


def _fetch(fill: Fill, dtype: torch.dtype, packed: int, region: list[Runs]) -> torch.Tensor:
    part = torch.empty([sum(end - begin for begin, end in runs) for runs in region], dtype=dtype, device="cpu")
    stored = region[:-1] + [[(begin * packed, end * packed) for begin, end in runs] for runs in region[-1:]]
    fill(stored, part.data_ptr(), part.nbytes)
    return part


def lazy_tensor(dtype: str, shape: list[int], fill: Fill) -> LazyTensor:
    """`fill(region, address, bytes)` reads a part of it."""
    if dtype not in _DTYPES:
        raise Error(f"torch has no dtype for {dtype}")
    # torch counts two of these as one element.
    packed = 2 if dtype == "F4" else 1
    own = getattr(torch, _DTYPES[dtype])
    shape = shape[:-1] + [size // packed for size in shape[-1:]]
    return _lazy(shape, own, torch.device("cpu"), functools.partial(_fetch, fill, own, packed))


class ReadingOnAssignment(TorchFunctionMode):
    """`parameter.data = tensor` takes over the tensor's memory without asking it, and a lazy one has none."""

    def __torch_function__(
        self, function: Any, _types: object, arguments: Sequence[Any] = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        if function == torch.Tensor.data.__set__ and isinstance(arguments[1], LazyTensor):
            arguments = (arguments[0], arguments[1].read())
        return function(*arguments, **(keywords or {}))


def read_kept_tensors(model: torch.nn.Module) -> None:
    """Makes ordinary tensors of the lazy ones that a model's modules kept, instead of copying them."""
    for module in model.modules():
        for table in (vars(module), module._buffers, module._parameters):
            for name, kept in table.items():
                if isinstance(kept, LazyTensor):
                    is_parameter = table is module._parameters
                    table[name] = torch.nn.Parameter(kept.read(), kept.requires_grad) if is_parameter else kept.read()
