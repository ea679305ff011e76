"""What the benchmarks share: interleaved rounds, and a table of ratios against their targets."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("SHARDWRIGHT_TEST_BUILD", "build")
SHARDWRIGHT = BUILD / "shardwright"
SHARED = ROOT.parent / "shared"


@dataclass
class Run:
    seconds: float
    cpu_seconds: float
    peak_mib: float
    read_bytes: int
    output: str


def run(*command, env=None):
    """Runs a command under a tiny parent, so that the peak memory is its own and not this interpreter's."""
    start = time.perf_counter()
    done = subprocess.run([BUILD / "tests/measure", *map(str, command)], capture_output=True, text=True, env=env)
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    cpu_seconds, peak_kib, read_bytes = done.stderr.splitlines()[-1].split()
    return Run(seconds, float(cpu_seconds), int(peak_kib) / 1024, int(read_bytes), done.stdout)


def interleaved(jobs, rounds):
    """Each job returns a figure. One round warms up; the medians of the others are returned."""
    figures = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            figures[name].append(job())
    return {name: statistics.median(values[1:]) for name, values in figures.items()}


def make_big(folder, gb, *flags):
    script = SHARED / "checkpoints/baseline/make_big.py"
    if not script.exists():
        sys.exit(f"this benchmark needs {script}")
    if not (folder / "config.json").exists():
        subprocess.run([sys.executable, script, folder, "--gb", str(gb), *flags], check=True, capture_output=True)
    return folder


def print_machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), "unknown CPU")
    print(f"{cpu}, {len(os.sched_getaffinity(0))} cores, Linux {os.uname().release}")


def report(what, detail, value, *, at_most=None, at_least=None, unit="×"):
    met = value <= at_most if at_most is not None else value >= at_least
    target = f"≤ {at_most:g}" if at_most is not None else f"≥ {at_least:g}"
    print(f"{what:<46} {detail:<30} {value:>8.2f}{unit:<4} target {target:<7} {'met' if met else 'MISSED'}", flush=True)


def run_parts(description, make_bench, parts, rounds, gb):
    """The command line of a benchmark that works in a folder. Each part is called with the bench."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--folder", type=Path, help=f"where to work ({gb} GB); the smaller models are kept there")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--only", nargs="+", choices=by_name, default=list(by_name))
    arguments, _ = parser.parse_known_args()
    print_machine()
    with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
        bench = make_bench(arguments.folder or Path(scratch), arguments.rounds)
        for part in arguments.only:
            by_name[part](bench)
        shutil.rmtree(bench.out, ignore_errors=True)
