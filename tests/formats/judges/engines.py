"""What the inference engines' judges share: loading many models in each layout, and saving what the ranks hold."""

import json
import os
import shutil
from collections import defaultdict
from pathlib import Path

# The engines read these as they are imported. Nothing may leave the machine.
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_HOST_IP="127.0.0.1", SGLANG_HOST_IP="127.0.0.1", OMP_NUM_THREADS="1")

import torch.distributed as dist
from ranks import on_ranks


def attempt(load, save, source, load_format, output):
    """Saves what the engine holds after loading `source`, or why it could not."""
    output.mkdir(exist_ok=True)
    try:
        model = load(source, load_format)
    except Exception as problem:
        (output / "error.txt").write_text(f"{type(problem).__name__}: {problem}"[:200] + "\n")
        return
    save(model, str(output))
    if dist.get_rank() == 0:
        shutil.copy(source / "config.json", output)


def serve_all(folder, engine, save):
    """Each case in `folder` has a `model`, a layout, options and perhaps `ours`. It gains `theirs` and `reloaded`.

    engine(models, tp, pp) joins the ranks, and returns a function that loads a folder.
    """

    def serve(tp, pp, cases):
        load = engine([case / "model" for case in cases], tp, pp)
        for case in cases:
            attempt(load, save, case / "model", "auto", case / "theirs")
            if (case / "ours").exists():
                attempt(load, save, case / "ours", "sharded_state", case / "reloaded")

    layouts = defaultdict(list)
    for case in sorted(Path(folder).iterdir()):
        layouts[tuple(json.loads((case / "layout.json").read_text()))].append(case)
    for (tp, pp), cases in layouts.items():
        on_ranks(tp * pp, serve, tp, pp, cases)
