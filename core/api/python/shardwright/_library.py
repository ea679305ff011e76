"""The C API, through ctypes, which releases the GIL for the length of each call."""

import ctypes
import json
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

Progress = Callable[[str, int, int], object]
Note = Callable[[str], object]


class Error(Exception):
    """Bad input or a failed job. The message says where, why, and what would work."""


class Buffer(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("bytes", c_size_t))


class Range(ctypes.Structure):
    _fields_ = (("dim", c_size_t), ("begin", c_int64), ("end", c_int64))


_PROGRESS = ctypes.CFUNCTYPE(None, c_void_p, c_char_p, c_int64, c_int64)
_NOTE = ctypes.CFUNCTYPE(None, c_void_p, c_char_p)
_OUT = POINTER(c_void_p)
_OUT_OF_MEMORY = 3

# The functions that return an error, and their arguments.
_FALLIBLE: dict[str, list[Any]] = {
    "internal_commands": [c_void_p, _OUT],
    "internal_tokenizer": [c_void_p, c_void_p],
    "internal_files_among": [c_void_p, c_char_p, c_char_p, _OUT],
    "internal_stoppable": [c_void_p, c_void_p],
    "job_create": [c_char_p, c_char_p, _OUT],
    "host_create": [c_void_p, _OUT],
    "monitor_create": [c_void_p, c_void_p, c_void_p, _OUT],
    "run": [c_void_p, c_void_p, c_char_p, c_void_p, _OUT],
    "shards_create": [c_void_p, c_void_p, _OUT],
    "shards_ranks": [c_void_p, POINTER(c_int64)],
    "shards_account": [c_void_p, _OUT],
    "shards_list": [c_void_p, c_int64, _OUT],
    "shards_bytes": [c_void_p, c_char_p, c_int64, POINTER(c_size_t)],
    "shards_load": [c_void_p, c_int64, POINTER(Buffer), c_size_t, c_void_p],
    "shards_save": [c_void_p, c_int64, POINTER(Buffer), c_size_t, c_char_p, c_char_p, c_void_p],
    "shards_cut": [c_void_p, c_int64, c_void_p, c_size_t, POINTER(Buffer)],
    "shards_join": [c_void_p, c_int64, POINTER(Buffer), c_void_p, c_size_t],
    "shards_side": [c_void_p, _OUT],
    "side_of_job": [c_void_p, c_void_p, c_char_p, _OUT],
    "side_arranged": [c_void_p, c_char_p, _OUT],
    "transfer_plan": [c_char_p, c_char_p, c_char_p, _OUT],
    "transfer_values": [c_char_p, POINTER(ctypes.c_double), c_size_t],
    "merged_create": [c_void_p, c_void_p, _OUT],
    "merged_list": [c_void_p, _OUT],
    "merged_read": [c_void_p, POINTER(Buffer), POINTER(Range), c_size_t, c_int],
    "internal_merged_read_parts": [c_void_p, POINTER(Buffer), c_size_t, POINTER(Range), POINTER(c_size_t)],
    "merged_verify": [c_void_p],
    "merged_file": [c_void_p, POINTER(Buffer)],
    "internal_live_create": [c_void_p, c_void_p, c_char_p, _OUT],
    "internal_live_describe": [c_void_p, _OUT],
    "internal_live_trace": [c_void_p, c_char_p, _OUT],
    "internal_live_save": [c_void_p, c_void_p, c_char_p, c_size_t, c_size_t, c_void_p, c_void_p],
    "internal_held_create": [c_void_p, c_void_p, _OUT],
    "internal_regions": [c_char_p, _OUT],
    "internal_memory_create": [c_size_t, _OUT, _OUT],
    "internal_memory_lend": [c_void_p, c_int, c_int, POINTER(c_int64), c_size_t, c_int, _OUT],
}

_core = ctypes.CDLL(os.environ.get("SHARDWRIGHT_LIBRARY") or str(Path(__file__).parent / "lib/libshardwright.so.2"))
_core.sw_version.restype = _core.sw_error_message.restype = c_char_p
for _name, _arguments in _FALLIBLE.items():
    getattr(_core, "sw_" + _name).argtypes = _arguments
    getattr(_core, "sw_" + _name).restype = c_void_p


def version() -> str:
    return str(_core.sw_version().decode())


def call(name: str, *arguments: object) -> None:
    error = c_void_p(getattr(_core, "sw_" + name)(*arguments))
    if error:
        code, message = _core.sw_error_code(error), _core.sw_error_message(error).decode(errors="replace")
        _core.sw_error_destroy(error)
        raise MemoryError(message) if code == _OUT_OF_MEMORY else Error(message)


def call_for_json(name: str, *arguments: object) -> Any:
    text = c_void_p()
    call(name, *arguments, byref(text))
    try:
        return json.loads(os.fsdecode(ctypes.string_at(text)))
    finally:
        _core.sw_text_destroy(text)


class Handle:
    """An object of the C API, destroyed with this one. `after` is what its create takes after the out-parameter."""

    def __init__(self, kind: str, *arguments: object, after: tuple[object, ...] = ()) -> None:
        self._as_parameter_ = c_void_p()
        call(kind + "_create", *arguments, byref(self._as_parameter_), *after)
        weakref.finalize(self, getattr(_core, f"sw_{kind}_destroy"), self._as_parameter_).atexit = False


def watched(work: Callable[[Handle], Any], progress: Progress | None, note: Note | None) -> Any:
    """Runs `work` on a thread of its own, so that this one can take Ctrl-C, stop the work and wait for its clean-up."""
    failures: list[BaseException] = []
    results: list[Any] = []
    done = threading.Event()

    def forward_to(callback: Callable[..., object]) -> Callable[..., None]:
        def forwarded(_user: int, text: bytes, *numbers: int) -> None:
            try:
                callback(text.decode(errors="replace"), *numbers)
            except BaseException as failure:
                failures.append(failure)
                _core.sw_monitor_cancel(monitor)

        return forwarded

    def run() -> None:
        try:
            results.append(work(monitor))
        except BaseException as failure:
            failures.append(failure)
        done.set()

    callbacks = (_PROGRESS(forward_to(progress)) if progress else None, _NOTE(forward_to(note)) if note else None)
    monitor = Handle("monitor", *callbacks, None)
    threading.Thread(target=run).start()
    # The work uses the caller's buffers, so nothing may return before it has ended.
    while not done.is_set():
        try:
            done.wait(0.1)
        except BaseException as interruption:
            failures.insert(0, interruption)
            _core.sw_monitor_cancel(monitor)
    if failures:
        raise failures[0]
    return results[0]


def stoppable(work: Callable[[], Any]) -> Any:
    """For calls that take no monitor and may wait for a distant storage, so that Ctrl-C ends the wait."""

    def under(monitor: Handle) -> Any:
        outcome: Future[Any] = Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as failure:
                outcome.set_exception(failure)

        call("internal_stoppable", monitor, ctypes.CFUNCTYPE(None)(run))
        return outcome.result()

    return watched(under, None, None)
