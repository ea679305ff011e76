"""Dequantising to bf16, against the plain merge of the bf16 model. `--gb` gives that model's size."""

import argparse
import json
import math
import mmap
import os
import shutil
import struct

import numpy as np
from harness import SHARDWRIGHT, interleaved, make_big, report, run, run_parts

INT4 = {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4, "group_size": 128}}
NVFP4 = {
    "targets": ["Linear"],
    "weights": {"type": "float", "num_bits": 4, "group_size": 16, "strategy": "tensor_group"},
}
SCHEMES = {
    "block FP8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "packed INT4": {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"all": INT4}},
    "NVFP4": {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "config_groups": {"all": NVFP4}},
}


def contents_of(tensor, shapes, random):
    """Any finite values will do."""
    size, dtype = math.prod(tensor["shape"]), tensor["dtype"]
    if dtype == "I64":
        return np.array(shapes[tensor["name"].removesuffix("_shape")], "<i8").tobytes()
    if dtype in ("F32", "BF16"):
        return (struct.pack("<f", 0.01)[0 if dtype == "F32" else 2 :]) * size
    data = random.bytes(size * (4 if dtype == "I32" else 1))
    return (np.frombuffer(data, "u1") & 0xF7).tobytes() if dtype == "F8_E4M3" else data


def tensors_of(model):
    return json.loads(run(SHARDWRIGHT, "inspect", model, "--json").output)["tensors"]


class Bench:
    def __init__(self, folder, rounds):
        parser = argparse.ArgumentParser(add_help=False)
        parser.add_argument("--gb", type=float, default=2)
        self.gb = parser.parse_known_args()[0].gb
        self.folder, self.rounds, self.out = folder, rounds, folder / "out"
        self.whole = make_big(folder / f"{self.gb:g}gb", self.gb)

    def quantised(self, name):
        folder = self.folder / f"{self.gb:g}gb-{name.replace(' ', '-')}"
        if (folder / "model.safetensors").exists():
            return folder
        folder.mkdir(exist_ok=True)
        config = json.loads((self.whole / "config.json").read_text()) | {"quantization_config": SCHEMES[name]}
        (folder / "config.json").write_text(json.dumps(config))
        shapes, random = {one["name"]: one["shape"] for one in tensors_of(self.whole)}, np.random.default_rng(0)
        header, parts, used = {}, [], 0
        for tensor in tensors_of(folder):
            parts.append(contents_of(tensor, shapes, random))
            header[tensor.pop("name")] = tensor | {"data_offsets": [used, used := used + len(parts[-1])]}
        text = json.dumps(header).encode()
        with open(folder / "model.safetensors", "wb") as file:
            file.writelines([struct.pack("<Q", len(text)), text, *parts])
        return folder

    def merge(self, model, *flags):
        shutil.rmtree(self.out, ignore_errors=True)
        os.sync()
        # As in bench_transfer.py, this spares both sides a virtual machine's first touch of its memory.
        with mmap.mmap(-1, int(self.gb * 384) << 22, flags=mmap.MAP_PRIVATE) as memory:
            memory[::4096] = bytes(len(memory) // 4096)
        return run(SHARDWRIGHT, "merge", model, *flags, "-o", self.out, "--no-sync")


def dequantising(bench):
    models = {name: bench.quantised(name) for name in SCHEMES}
    jobs = {name: lambda model=model: bench.merge(model, "--dequantise").seconds for name, model in models.items()}
    s = interleaved(jobs | {"plain": lambda: bench.merge(bench.whole).seconds}, bench.rounds)
    for name in models:
        detail = f"{s[name]:.2f} s / {s['plain']:.2f} s"
        report(f"dequantise {name} / plain merge", detail, s[name] / s["plain"], at_most=1.5)
    peak = bench.merge(models["block FP8"], "--dequantise").peak_mib
    report("dequantise block FP8: peak memory", "", peak, at_most=128, unit=" MiB")


if __name__ == "__main__":
    run_parts(__doc__, Bench, [dequantising], rounds=5, gb=7)
