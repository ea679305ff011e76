"""Folding a rank-16 adapter on all linear layers into a bf16 model, against PEFT. It needs the peers' packages."""

import argparse
import gc
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
import transformers
from harness import SHARDWRIGHT, interleaved, make_big, report, run, run_parts

sizes = argparse.ArgumentParser(add_help=False)
sizes.add_argument("--gb", type=float, default=2)
GB = sizes.parse_known_args()[0].gb


@dataclass
class Bench:
    folder: Path
    rounds: int

    def __post_init__(self):
        self.out = self.folder / "out"
        self.base = make_big(self.folder / f"big-{GB:g}", GB)

    def load(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.base, dtype=torch.bfloat16)

    def adapter(self, **options):
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False, **options)
        peft.get_peft_model(self.load(), config).save_pretrained(self.folder / "adapter")
        return self.folder / "adapter"


def compare(bench, what, adapter):
    peaks = []

    def ours(*flags):
        shutil.rmtree(bench.out, ignore_errors=True)
        done = run(SHARDWRIGHT, "merge", bench.base, *flags, "-o", bench.out, "--no-sync")
        peaks.append(done.peak_mib)
        return done.seconds

    def theirs():
        shutil.rmtree(bench.out, ignore_errors=True)
        gc.collect()
        start = time.perf_counter()
        peft.PeftModel.from_pretrained(bench.load(), adapter).merge_and_unload().save_pretrained(bench.out)
        return time.perf_counter() - start

    times = interleaved({"peft": theirs, "fold": lambda: ours("--adapter", adapter), "plain": ours}, bench.rounds)
    detail = f"{times['fold']:.2f} s, PEFT {times['peft']:.2f} s"
    report(f"folding {what}: faster than PEFT", detail, times["peft"] / times["fold"], at_least=3)
    report(f"folding {what}: peak memory", f"plain merge {times['plain']:.2f} s", max(peaks), at_most=128, unit=" MiB")


def lora(bench):
    compare(bench, "LoRA", bench.adapter())


def dora(bench):
    compare(bench, "DoRA", bench.adapter(use_dora=True))


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    run_parts(__doc__ + " --gb sets the model's size.", Bench, [lora, dora], rounds=3, gb=2 * GB)
