"""How soon input past each limit is refused, and what ten times the usual size costs below the limits."""

import json
import os
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from harness import ROOT, SHARDWRIGHT, interleaved, report, run, run_parts

sys.path.insert(0, str(ROOT / "tests"))
from formats.archives import Storage, View, torch_save
from hostile.excesses import CASES, measured
from support import DATA, save_raw


def start_afresh(bench):
    os.chdir(bench.out.parent)
    shutil.rmtree(bench.out, ignore_errors=True)
    bench.out.mkdir()
    os.chdir(bench.out)


def refusals(bench):
    results = {}
    for name, case in CASES.items():
        start_afresh(bench)
        command, words = case()
        start = time.perf_counter()
        status, message, peak_mib = measured(*command)
        results[name] = (time.perf_counter() - start, peak_mib)
        assert status == 2 and words in message, message
    for place, (what, limit, unit) in enumerate((("slowest", 1, " s"), ("largest", 256, " MiB"))):
        for name in sorted(results, key=lambda name: -results[name][place])[:3]:
            report(f"{what} of {len(results)} refusals", name, results[name][place], at_most=limit, unit=unit)


def names(count):
    return (f"model.layers.{i // 768}.mlp.experts.{i % 768}.weight" for i in range(count))


def header(count):
    model = save_raw(f"{count}.safetensors", dict.fromkeys(names(count), ("F32", (2, 2), bytes(16))))
    return "merge", model, "-o", "out"


def pickled(count):
    storage = Storage(np.zeros(4))
    return (
        "merge",
        torch_save(f"{count}.pt", {name: View(storage, 0, (2, 2), (2, 1)) for name in names(count)}),
        "-o",
        "out",
    )


def ranks(count):
    run(SHARDWRIGHT, "split", DATA / "llama", "--fsdp", count, "-o", count, "--no-sync")
    return "merge", count, "-o", "out"


def blocks(count):
    config = json.loads((DATA / "llama/config.json").read_text()) | {"num_hidden_layers": count}
    Path(f"{count}.json").write_text(json.dumps(config))
    return "plan", f"{count}.json", "--tp", 8


def tenfold(bench):
    """The usual sizes are those of large published models and runs. Ten times as much should cost ten times as much."""
    for make, usual in ((header, 50_000), (pickled, 50_000), (ranks, 2048), (blocks, 126)):
        start_afresh(bench)
        peaks = {}

        def timed(count, command, peaks=peaks):
            done = run(SHARDWRIGHT, *command, *(("--force", "--no-sync") if "-o" in command else ()))
            peaks[count] = done.peak_mib
            return done.seconds

        jobs = {n: lambda n=n, command=make(n): timed(n, command) for n in (usual, 10 * usual)}  # noqa: B008
        small, large = interleaved(jobs, bench.rounds).values()
        detail = f"{large:.2f} s, {peaks[10 * usual]:.0f} MiB / {small:.2f} s, {peaks[usual]:.0f} MiB"
        report(f"{make.__name__}: {10 * usual:,} / {usual:,}", detail, large / small, at_most=15)


if __name__ == "__main__":
    run_parts(
        __doc__,
        lambda folder, rounds: SimpleNamespace(out=folder.resolve() / "out", rounds=rounds),
        [refusals, tenfold],
        rounds=1,
        gb=1,
    )
