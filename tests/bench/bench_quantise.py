"""--quantise on bf16 in the page cache, against llmcompressor's data-free path and against a plain merge."""

import argparse
import os
from pathlib import Path

from bench_transfer import Bench as TransferBench
from harness import SHARDWRIGHT, interleaved, make_big, report, run_parts

PEER = Path(__file__).with_name("quantise_peer.py")
QUANTISERS_PYTHON = os.environ.get("SHARDWRIGHT_TEST_QUANTISERS")


class Bench:
    fresh = TransferBench.fresh

    def __init__(self, folder, rounds):
        parser = argparse.ArgumentParser(add_help=False)
        parser.add_argument("--gb", type=float, default=2)
        gb = parser.parse_known_args()[0].gb
        self.rounds, self.out = rounds, folder / "out"
        self.whole = make_big(folder / f"{gb:g}gb", gb)

    def merge(self, *flags):
        return self.fresh(SHARDWRIGHT, "merge", self.whole, *flags, "--no-sync", "-o", self.out)

    def race(self, scheme):
        peaks = []

        def ours():
            done = self.merge("--quantise", scheme)
            peaks.append(done.peak_mib)
            return done.seconds

        def theirs():
            return float(self.fresh(QUANTISERS_PYTHON, PEER, self.whole, scheme, self.out).output.split()[-1])

        jobs = {"ours": ours, "plain": lambda: self.merge().seconds}
        s = interleaved(jobs | ({"theirs": theirs} if QUANTISERS_PYTHON else {}), self.rounds)
        if "theirs" in s:
            detail = f"{s['theirs']:.2f} s / {s['ours']:.2f} s"
            report(f"llmcompressor / ours, {scheme}", detail, s["theirs"] / s["ours"], at_least=5)
        report(f"{scheme} / plain merge", f"{s['ours']:.2f} s / {s['plain']:.2f} s", s["ours"] / s["plain"], at_most=2)
        report(f"{scheme}, peak memory", "", max(peaks), at_most=128, unit=" MiB")

    def fp8_block(self):
        self.race("FP8_BLOCK")

    def int4(self):
        self.race("W4A16")


if __name__ == "__main__":
    run_parts(__doc__, Bench, [Bench.fp8_block, Bench.int4], rounds=3, gb=4)
