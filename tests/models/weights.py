"""Random weights that follow from their names and shapes, so that a test without torch can make the same."""

import fnmatch
import functools
import zlib

import numpy as np


@functools.lru_cache(4096)
def normal(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)


def random_tensor(name, shape, recipe):
    """Every value matters: no bias is 0 and no gain is 1."""
    values = normal(name, tuple(shape))
    if len(shape) > 1:
        values = values / np.sqrt(np.prod(shape[1:]) if len(shape) > 3 else max(shape[-1], 4))
    else:
        values = 0.25 * values + 0.7 * name.endswith(("weight", "scale", "scalar"))
    for pattern, adjust in recipe.tensors.items():
        if fnmatch.fnmatchcase(name, pattern):
            values = adjust(values)
    values = np.asarray(values)
    return values.astype(np.float32 if values.dtype.kind == "f" else np.int64)
