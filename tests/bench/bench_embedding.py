"""Loading one rank into memory against safetensors, and the command's start against importing torch."""

import argparse
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

from harness import BUILD, ROOT, SHARDWRIGHT, SHARED, interleaved, make_big, print_machine, report, run

THREADS = 2


def load_ours(model):
    sys.path.insert(0, str(ROOT / "core/api/python"))
    os.environ["SHARDWRIGHT_LIBRARY"] = str(BUILD / "libshardwright.so.2")
    import shardwright

    return lambda: sum(tensor.nbytes for tensor in shardwright.Shards(model, tp=8, threads=THREADS).load(0).values())


def load_theirs(model):
    import torch
    from safetensors import safe_open

    def load():
        tensors = []
        for path in sorted(Path(model).glob("*.safetensors")):
            file = safe_open(path, "pt")
            for name in file.offset_keys():
                view = file.get_slice(name)
                if "o_proj" in name or "down_proj" in name:
                    tensors.append(view[:, : view.get_shape()[1] // 8].clone())
                else:
                    tensors.append(view[: view.get_shape()[0] // (1 if "norm" in name else 8)].clone())
        return sum(tensor.nbytes for tensor in tensors)

    torch.set_num_threads(THREADS)
    return load


def child(whose, model):
    """Prints the seconds, the bytes loaded, and by how many bytes the peak memory grew. Imports are not counted."""
    load = {"ours": load_ours, "theirs": load_theirs}[whose](model)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    size = load()
    print(time.perf_counter() - start, size, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where to keep the 2 GB model")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments, _ = parser.parse_known_args()
    if arguments.child:
        return child(*arguments.child)
    print_machine()
    with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
        model = make_big((arguments.folder or Path(scratch)) / "2gb", 2)

        native = {tp: Path(scratch) / f"tp{tp}" for tp in (8, 2)}
        for tp, folder in native.items():
            run(SHARDWRIGHT, "split", model, "--tp", tp, "-o", folder, "--no-sync")

        def load(whose, source=model):
            return [float(word) for word in run(sys.executable, __file__, "--child", whose, source).output.split()]

        config = SHARED / "zoo/real/Llama-3.1-405B/config.json"
        jobs = {
            "ours": lambda: load("ours")[0],
            "theirs": lambda: load("theirs")[0],
            "plan": lambda: run(SHARDWRIGHT, "plan", config, "--tp", 8, "--pp", 16).seconds,
            "torch": lambda: run(sys.executable, "-c", "import torch").seconds,
        }
        jobs |= {tp: lambda folder=folder: load("ours", folder)[0] for tp, folder in native.items()}
        s = interleaved(jobs, arguments.rounds)
        _, size, grown = load("ours")
    report(
        "load rank 0 of 8 / safetensors", f"{s['ours']:.3f} s / {s['theirs']:.3f} s", s["ours"] / s["theirs"], at_most=1
    )
    for tp in native:
        # Verifying a shard takes all of it, so a rank reads 8 / tp times what it keeps.
        detail = f"{s[tp]:.3f} s / {s['theirs']:.3f} s"
        report(f"the same from tp {tp}, verified / safetensors", detail, s[tp] / s["theirs"], at_most=8 / tp)
    report(
        "memory for that",
        f"the rank has {size / 2**20:.0f} MiB",
        grown / 2**20,
        at_most=round(1.1 * size / 2**20 + 32),
        unit=" MiB",
    )
    report(
        "import torch / start and plan Llama 405B",
        f"{s['torch']:.2f} s / {s['plan']:.3f} s",
        s["torch"] / s["plan"],
        at_least=20,
    )


if __name__ == "__main__":
    main()
