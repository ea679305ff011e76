"""Building models' folders, and seeing what becomes of their files."""

import json
import os
from pathlib import Path

import numpy as np
from formats.archives import tensor, torch_save
from support import contents, sw_json

HEAD = {"linear.weight": np.arange(6, dtype="f4").reshape(2, 3)}


def put(folder, files):
    """files: name -> text, or a value to write as JSON; or only names."""
    for name, value in (files if isinstance(files, dict) else {name: name for name in files}).items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(value if isinstance(value, str) else json.dumps(value))


def link(path, target):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    os.symlink(target, path)


def pickled(path, tensors):
    torch_save(path, {name: tensor(values) for name, values in tensors.items()})


def halved(tensors):
    return {name: values.astype("f2") for name, values in tensors.items()}


def convert(*arguments, out="out", command="merge", **options):
    """The output's files with their bytes, and what was left out with the reasons."""
    result = sw_json(command, *arguments, "-o", out, "--no-sync", **options)
    return contents(out), {entry["name"]: entry["why"] for entry in result["account"]["left_out"]}


def is_accounted_for(folder, carried, left_out):
    """Whether each file is either in the output or in the account, alone or by its folder."""
    return all(
        (name in carried) != any(name == gone or (gone.endswith("/") and name.startswith(gone)) for gone in left_out)
        for name in contents(folder)
    )
