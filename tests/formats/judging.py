"""Files that a judge wrote: those kept in tests/data, and with --peers, fresh ones."""

import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from support import DATA, all_raw, load, sw

JUDGES = Path(__file__).parent / "judges"
KEPT = DATA / "formats"
SCRATCH = tempfile.TemporaryDirectory()
QUANTISERS = ("llmcompressor", "compressed_tensors", "auto_round", "modelopt")

kept_and_fresh = pytest.mark.parametrize("age", ["kept", "fresh"])


def python_for(name):
    """The interpreter that has a judge's program. Skips the test if there is none."""
    if not os.environ.get("SHARDWRIGHT_TEST_PEERS"):
        pytest.skip(f"needs {name} itself: ./dev test --peers")
    kind = "QUANTISERS" if name in QUANTISERS else "ENGINES" if name in ("vllm", "sglang") else "TRAINERS"
    variable = name.upper() if kind == "ENGINES" else kind
    python = sys.executable if name == "torch" else os.environ.get(f"SHARDWRIGHT_TEST_{variable}")
    if not python:
        pytest.skip(f"needs {name} itself: ./dev test --peers, without SHARDWRIGHT_NO_{kind}")
    return python


def judge(name, *arguments):
    command = [python_for(name), JUDGES / f"by_{name}.py", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]


@cache
def written_by(name, age="kept"):
    if age == "kept":
        return KEPT / name
    judge(name, "write", Path(SCRATCH.name) / name)
    return Path(SCRATCH.name) / name


def copy_of(folder):
    return Path(shutil.copytree(folder, "copy"))


def merged(model, *flags):
    """The tensors of the merged model, and the notes."""
    done = sw("merge", model, *flags, "-o", "merged", "--force", "--no-sync")
    return all_raw("merged"), done.stderr


def native_state(model, *flags):
    """Every tensor of a checkpoint, the training state's too, as one rank holds them."""
    sw("split", model, *flags, "-o", "one", "--force", "--no-sync")
    return load("one/rank-00000.safetensors")


def computes(model, reference, *flags):
    """Whether the model's logits are within 1e-4 of those in the file `reference`."""
    sw("forward", model, *flags, "--input", reference, "-o", "result.safetensors", "--no-sync", "--force")
    return np.abs(load("result.safetensors")["logits"] - load(reference)["logits"]).max() < 1e-4
