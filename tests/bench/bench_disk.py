"""split, merge and reshard from a cold disk, synced, against a direct `dd` for each file: time, CPU, page cache."""

import argparse
import ctypes
import mmap
import os
import shutil
import statistics
import tempfile
from pathlib import Path

from harness import BUILD, SHARDWRIGHT, make_big, print_machine, report, run

DD = """
mkdir "$2"
for file in "$1"/*.safetensors; do
  copy="$2/${file##*/}"
  fallocate -l "$(stat -c %s "$file")" "$copy"
  dd if="$file" of="$copy" bs=4M iflag=direct oflag=direct conv=notrunc,fsync status=none &
  started+=($!)
done
for one in "${started[@]}"; do wait "$one"; done
"""


def weights(*folders):
    return [path for folder in folders for path in folder.glob("*.safetensors")]


def cached_bytes(*folders):
    pages = 0
    for path in weights(*folders):
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
            states = ctypes.create_string_buffer(-(-len(mapped) // mmap.PAGESIZE))
            if ctypes.CDLL(None).mincore(
                ctypes.byref(ctypes.c_char.from_buffer(mapped)), ctypes.c_size_t(len(mapped)), states
            ):
                raise OSError(f"mincore failed on {path}")
            pages += sum(state & 1 for state in states.raw)
    return pages * mmap.PAGESIZE


def cold(source, out, *command):
    """Seconds, CPU seconds, the share of the source's size that the cache has gained, and peak MiB."""
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    for path in weights(source):
        with path.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    done = run(*command)
    size = sum(path.stat().st_size for path in weights(source))
    return done.seconds, done.cpu_seconds, cached_bytes(source, out) / size, done.peak_mib


def compare(folder, gb, rounds):
    whole, tp8, out = make_big(folder / f"{gb:g}gb", gb), folder / "disk-tp8", folder / "out"
    run(SHARDWRIGHT, "split", whole, "--tp", 8, "-o", tp8, "--force")
    jobs = {
        "split to tp 8": ("split", whole, "--tp", 8),
        "merge from tp 8": ("merge", tp8),
        "reshard tp 8 to tp 4 × pp 2": ("reshard", tp8, "--tp", 4, "--pp", 2),
    }
    copies, ours = [], {name: [] for name in jobs}
    for _ in range(rounds):
        copies.append(cold(tp8, out, "bash", "-ec", DD, "-", tp8, out))
        for name, job in jobs.items():
            ours[name].append(cold(job[1], out, SHARDWRIGHT, *job, "-o", out))
    run(SHARDWRIGHT, "check", out, "--against", whole)
    for written in (out, tp8):
        shutil.rmtree(written)
    dd_seconds, dd_cpu, _, _ = map(statistics.median, zip(*copies, strict=True))
    for name, figures in ours.items():
        seconds, cpu, cached, peak = map(statistics.median, zip(*figures, strict=True))
        report(f"{name} / dd", f"{seconds:.1f} s / {dd_seconds:.1f} s", seconds / dd_seconds, at_most=1.1)
        report(f"{name}: CPU / dd's", f"{cpu:.2f} s / {dd_cpu:.2f} s", cpu / dd_cpu, at_most=4)
        report(f"{name}: page cache", "of the source's size", 100 * cached, at_most=5, unit="%")
        report(f"{name}: peak memory", "", peak, at_most=64, unit=" MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where to work (three times the size); the model is kept there")
    parser.add_argument("--gb", type=float, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, _ = parser.parse_known_args()
    print_machine()
    with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
        compare(arguments.folder or Path(scratch), arguments.gb, arguments.rounds)
