"""All of a save that is no tensor of the model or of an optimizer."""

import ctypes
import json

from ..._live.description import refusal
from .optimizers import Record, dotted
from .stored import Stored

RECORD = ("train_state", "record")
"""The tensor whose bytes are JSON: `version`, `step`, `optimizers`, `schedulers`, `modules`, `active` and `draws`."""
VERSION = 1


def record_in(stored: Stored) -> Record:
    if dotted(RECORD) not in stored.tensors:
        return {"step": 0, "optimizers": [], "schedulers": [], "modules": {}, "active": {}}
    (raw,) = stored.parts([(dotted(RECORD), None)])
    stored.verify()
    record: Record = json.loads(ctypes.string_at(raw.data_ptr(), len(raw)))
    if record["version"] > VERSION:
        raise refusal(f"cannot resume from {stored.place}", "a newer Shardwright saved it", "that version")
    return record
