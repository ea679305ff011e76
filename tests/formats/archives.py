"""Writing torch.save archives with Python's own pickle and zipfile, for cases that no trainer would write."""

import argparse
import io
import pickle
import sys
import types
import zipfile
from collections import OrderedDict
from pathlib import Path
from unittest.mock import patch

import numpy as np


def _rebuild_tensor_v2():
    pass


class FloatStorage:
    pass


_rebuild_tensor_v2.__module__ = "torch._utils"
FloatStorage.__module__ = "torch"
FAKE_TORCH = {
    "torch": types.SimpleNamespace(FloatStorage=FloatStorage),
    "torch._utils": types.SimpleNamespace(_rebuild_tensor_v2=_rebuild_tensor_v2),
}


class Storage:
    def __init__(self, values):
        self.values = np.ascontiguousarray(values, np.float32).ravel()


class View:
    def __init__(self, storage, offset, shape, strides):
        self.arguments = (storage, offset, tuple(shape), tuple(strides), False, OrderedDict())

    def __reduce__(self):
        return _rebuild_tensor_v2, self.arguments


def tensor(values):
    return View(Storage(values), 0, values.shape, np.cumprod((1, *values.shape[:0:-1]))[::-1].tolist())


def write_zip(path, pickled, storages=(), compression=zipfile.ZIP_STORED):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("x/data.pkl", pickled)
        for key, storage in enumerate(storages):
            archive.writestr(f"x/data/{key}", storage.values.tobytes())
        archive.writestr("x/version", "3\n")
    return path


def torch_save(path, value, protocol=2, **options):
    storages = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, item):
            if not isinstance(item, Storage):
                return None
            if item not in storages:
                storages.append(item)
            return ("storage", FloatStorage, str(storages.index(item)), "cpu", item.values.size)

    with patch.dict(sys.modules, FAKE_TORCH):
        Pickler(pickled := io.BytesIO(), protocol).dump(value)
    return write_zip(path, pickled.getvalue(), storages, **options)


class Inert:
    def __init__(self, *arguments):
        self.arguments = arguments

    def __setstate__(self, state):
        self.state = state


def torch_load(path):
    """f32 tensors as arrays, and objects of torch's as Inert."""
    archive = zipfile.ZipFile(path)

    def record(name):
        return archive.read(next(info for info in archive.infolist() if info.filename.partition("/")[2] == name))

    def rebuild(storage, offset, shape, strides, *_):
        return np.lib.stride_tricks.as_strided(storage[offset:], shape, [4 * stride for stride in strides])

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return {"_rebuild_tensor_v2": rebuild, "OrderedDict": OrderedDict, "Namespace": argparse.Namespace}.get(
                name, Inert
            )

        def persistent_load(self, key):
            return np.frombuffer(record(f"data/{key[2]}"), np.float32)

    return Unpickler(io.BytesIO(record("data.pkl"))).load()


def as_views(value):
    """What torch_load() returned, ready for torch_save()."""
    if isinstance(value, dict):
        return {key: as_views(item) for key, item in value.items()}
    return tensor(value) if isinstance(value, np.ndarray) else value
