"""Tensors going out through DLPack, and the caller's coming in through that or the buffer protocol."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object
from dataclasses import dataclass
from typing import Any

from ._library import Error, Handle, call

# DLPack's type code and width for each safetensors dtype that fills whole bytes.
_DLPACK_TYPES = {
    **{f"I{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (2, bits) for bits in (16, 32, 64)},
    "BF16": (4, 16),
    "C64": (5, 64),
    "BOOL": (6, 8),
    "F8_E4M3": (10, 8),
    "F8_E4M3FNUZ": (11, 8),
    "F8_E5M2": (12, 8),
    "F8_E5M2FNUZ": (13, 8),
    "F8_E8M0": (14, 8),
}
_BUFFER_CODES = {**dict.fromkeys("bhilq", 0), **dict.fromkeys("BHILQ", 1), **dict.fromkeys("efd", 2), "Zf": 5, "?": 6}
_UNSIGNED = 1
_CPU = 1

_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_open_capsule = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
# A capsule borrows its name, so these must live for good.
_CAPSULE_NAMES = (b"dltensor", b"dltensor_versioned")


def bits_of(dtype: str) -> int:
    """Those that fill no whole byte are called F4, F6_E2M3 and so on."""
    return _DLPACK_TYPES[dtype][1] if dtype in _DLPACK_TYPES else int(dtype[1])


class Tensor:
    """Dense and row-major. `torch.from_dlpack` and `numpy.from_dlpack` share its memory, and keep it alive."""

    def __init__(self, dtype: str, shape: Sequence[int], nbytes: int) -> None:
        self.dtype, self.shape, self.nbytes = dtype, tuple(shape), nbytes
        self._address = c_void_p()
        self._memory = Handle("internal_memory", nbytes, after=(byref(self._address),))

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, {self.shape})"

    def bytes(self) -> memoryview:
        """The same memory, for types that NumPy lacks."""
        array = (c_uint8 * self.nbytes).from_address(self._address.value or 0)
        vars(array)["owner"] = self
        return memoryview(array).cast("B")

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU, 0

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if self.dtype not in _DLPACK_TYPES or copy or dl_device not in (None, (_CPU, 0)):
            raise BufferError(f"{self} cannot be lent in that way; bytes() gives its memory")
        versioned, lent = max_version is not None and max_version[0] >= 1, c_void_p()
        shape = (c_int64 * len(self.shape))(*self.shape)
        call(
            "internal_memory_lend", self._memory, *_DLPACK_TYPES[self.dtype], shape, len(shape), versioned, byref(lent)
        )
        return _new_capsule(lent, _CAPSULE_NAMES[versioned], None)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("dims", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


@dataclass
class Borrowed:
    """The caller's memory. It stays valid while this lives."""

    address: int
    nbytes: int
    shape: tuple[int, ...]
    element: tuple[int | None, int]
    keeper: object


def _through_dlpack(name: str, array: Any) -> Borrowed:
    capsule = array.__dlpack__()
    tensor = _DLTensor.from_address(_open_capsule(capsule, _CAPSULE_NAMES[0]))
    if tensor.device_type != _CPU:
        raise Error(f"{name} is not in the CPU's memory")
    shape, elements = tuple(tensor.shape[d] for d in range(tensor.dims)), 1
    for d in reversed(range(tensor.dims)):
        if tensor.strides and shape[d] > 1 and 0 not in shape and tensor.strides[d] != elements:
            raise Error(f"{name} is not contiguous")
        elements *= shape[d]
    return Borrowed(
        (tensor.data or 0) + tensor.byte_offset, elements * tensor.bits // 8, shape, (tensor.code, tensor.bits), capsule
    )


def _through_buffer(name: str, view: memoryview, writable: bool) -> Borrowed:
    if not view.c_contiguous or (writable and view.readonly):
        raise Error(f"{name} is not contiguous" if not view.c_contiguous else f"{name} is read-only")
    element = (_BUFFER_CODES.get(view.format.lstrip("<=@")), 8 * view.itemsize)
    # ctypes takes the address only of memory that can be written.
    memory = (c_uint8 * view.nbytes).from_buffer(bytearray(view) if view.readonly or not view.nbytes else view)
    return Borrowed(ctypes.addressof(memory), view.nbytes, tuple(view.shape or ()), element, memory)


def borrow(name: str, array: Any, dtype: str, shape: Sequence[int], *, writable: bool) -> Borrowed:
    """Plain bytes will do for any tensor, and unsigned integers for any type of their width."""
    if isinstance(array, Tensor):
        found = Borrowed(
            array._address.value or 0, array.nbytes, array.shape, _DLPACK_TYPES.get(array.dtype, (None, 0)), array
        )
    else:
        try:
            view = memoryview(array)
        except TypeError:
            if not hasattr(array, "__dlpack__"):
                raise Error(f"{name} is a {type(array).__name__}, which is neither a buffer nor a tensor") from None
            found = _through_dlpack(name, array)
        else:
            found = _through_buffer(name, view, writable)
    wanted = _DLPACK_TYPES.get(dtype, (None, 0))
    is_plain_bytes = found.element == (_UNSIGNED, 8) and len(found.shape) == 1
    if not is_plain_bytes and (found.shape != tuple(shape) or found.element not in (wanted, (_UNSIGNED, wanted[1]))):
        found_dtype = next((key for key, element in _DLPACK_TYPES.items() if element == found.element), "another dtype")
        raise Error(f"{name} must be {dtype} {list(shape)}, not {found_dtype} {list(found.shape)}")
    return found
