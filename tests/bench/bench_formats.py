"""Conversions of a 2 GB checkpoint in the page cache, against torch's and DeepSpeed's own tools and against cp."""

import os
import re
import shutil
import sys
from pathlib import Path

from bench_transfer import Bench as TransferBench
from harness import SHARDWRIGHT, interleaved, make_big, report, run, run_parts

PEERS = Path(__file__).with_name("format_peers.py")
TRAINERS_PYTHON = os.environ.get("SHARDWRIGHT_TEST_TRAINERS")
WRITABLE = ["dcp", "dcp-safetensors", "megatron", "sat", "vllm"]


class Bench:
    fresh = TransferBench.fresh

    def __init__(self, folder, rounds):
        self.folder, self.rounds, self.out = folder, rounds, folder / "out"
        self.whole = make_big(folder / "2gb", 2)

    def convert(self, source, name, *flags):
        layout = () if name == "huggingface" else ("--tp", 8)
        command = "merge" if name == "huggingface" else "reshard"
        return self.fresh(SHARDWRIGHT, command, source, *layout, *flags, "--format", name, "--no-sync", "-o", self.out)

    def race(self, what, source, python, peer, target):
        def theirs():
            return float(
                re.search(r"([\d.]+) s after imports", self.fresh(python, PEERS, peer, source, self.out).output)[1]
            )

        s = interleaved({"theirs": theirs, "ours": lambda: self.convert(source, "huggingface").seconds}, self.rounds)
        report(what, f"{s['theirs']:.2f} s / {s['ours']:.2f} s", s["theirs"] / s["ours"], at_least=target)

    def consolidate(self):
        source = self.folder / "source"
        for cut, axis, target in (("row", "--fsdp", 2.5), ("tp", "--tp", 6)):
            run(SHARDWRIGHT, "split", self.whole, axis, 8, "--format", "dcp-safetensors", "--no-sync", "-o", source)
            self.race(f"torch's consolidation / ours, {cut} cuts", source, sys.executable, "consolidate", target)
            run(SHARDWRIGHT, "check", self.out, "--against", self.whole)
            shutil.rmtree(source)

    def zero(self):
        if not TRAINERS_PYTHON:
            print("zero_to_fp32 is not timed: it needs DeepSpeed, which ./dev bench formats installs")
            return
        # The masters are f32, so a model of 1 GB in bf16 has 2 GB of them.
        source, half = self.folder / "source", make_big(self.folder / "1gb", 1)
        run(sys.executable, PEERS, "write_zero3", half, source)
        self.race("zero_to_fp32 / ours, ZeRO-3 on 8 ranks", source, TRAINERS_PYTHON, "zero_to_fp32", 4)
        run(SHARDWRIGHT, "check", self.out, "--against", half)
        self.against_cp("deepspeed", source, ["huggingface", "megatron"], "--base", half)
        shutil.rmtree(source)

    def against_cp(self, name, source, targets, *flags):
        peaks = []

        def ours(target):
            done = self.convert(source, target, *flags)
            peaks.append(done.peak_mib)
            return done.seconds

        jobs = {target: lambda target=target: ours(target) for target in targets}
        s = interleaved(
            jobs | {"cp": lambda: self.fresh("cp", "-r", "--reflink=never", source, self.out).seconds}, self.rounds
        )
        for target in targets:
            report(f"{name} to {target} / cp", f"{s[target]:.2f} s / {s['cp']:.2f} s", s[target] / s["cp"], at_most=1)
        report(f"from {name}: peak memory", "", max(peaks), at_most=128, unit=" MiB")

    def pairs(self):
        """Every writer from Hugging Face, every reader to Hugging Face, and one pair with views on both sides."""
        self.against_cp("huggingface", self.whole, WRITABLE)
        source = self.folder / "source"
        for name in WRITABLE:
            self.convert(self.whole, name)
            self.against_cp(name, self.out.rename(source), ["huggingface", *(["vllm"] if name == "megatron" else [])])
            shutil.rmtree(source)
        for name in ("torch", "fsdp", "meta"):
            run(sys.executable, PEERS, f"write_{name}", self.whole, source)
            shutil.copy(self.whole / "config.json", source)
            self.against_cp(name, source, ["huggingface"])
            shutil.rmtree(source)


if __name__ == "__main__":
    run_parts(__doc__, Bench, [Bench.consolidate, Bench.zero, Bench.pairs], rounds=3, gb=10)
