"""Planning DeepSeek-V3, and splitting checkpoints of very many tensors and of quantised ones."""

import argparse
import itertools
import json
import math
import shutil
import struct
import sys

import numpy as np
from bench_transfer import Bench
from harness import SHARDWRIGHT, SHARED, interleaved, report, run, run_parts

DEEPSEEK = SHARED / "zoo/real/DeepSeek-V3"
LAYOUT = ("--pp", 16, "--ep", 64, "--tp", 2)
WIDTHS = {"F32": 4, "I32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1}


def fill(folder, config, finite=False):
    """Writes random bytes for every tensor that a config calls for, in files of up to 500 MB. With `finite`, they are
    small numbers as bf16."""
    if folder.exists():
        return folder
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    files, used = [{}], 0
    for tensor in json.loads(run(SHARDWRIGHT, "inspect", folder, "--json").output)["tensors"]:
        size = WIDTHS[tensor["dtype"]] * math.prod(tensor["shape"])
        if used + size > 500e6:
            files, used = [*files, {}], 0
        files[-1][tensor.pop("name")] = tensor | {"data_offsets": [used, used + size]}
        used += size
    for number, header in enumerate(files):
        text = json.dumps(header).encode()
        with open(folder / f"model-{number + 1:05}-of-{len(files):05}.safetensors", "wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            data = np.random.default_rng(number).bytes(max(entry["data_offsets"][1] for entry in header.values()))
            file.write((np.frombuffer(data, "<u2") & 0x80FF | 0x3C00).tobytes() if finite else data)
    return folder


def planning(bench):
    jobs = {
        "torch": lambda: run(sys.executable, "-c", "import torch").seconds,
        "plan": lambda: run(SHARDWRIGHT, "plan", DEEPSEEK, *LAYOUT).seconds,
    }
    s = interleaved(jobs, bench.rounds)
    report(
        "plan DeepSeek-V3 / import torch", f"{s['plan']:.2f} s / {s['torch']:.2f} s", s["plan"] / s["torch"], at_most=1
    )
    peak = run(SHARDWRIGHT, "plan", DEEPSEEK, *LAYOUT, "--json").peak_mib
    report("plan DeepSeek-V3: peak memory", "", peak, at_most=256, unit=" MiB")


def manifest(bench):
    """A model with the same tensors, but narrow. The digits that its shapes lack are added back."""
    config = json.loads((DEEPSEEK / "config.json").read_text())
    narrow = config | {key: 4 for key in config if key.endswith(("_size", "_rank", "_dim", "_heads"))}
    narrow["quantization_config"] = config["quantization_config"] | {"weight_block_size": [2, 2]}
    model = fill(bench.folder / "narrow", narrow)
    bench.ours("split", model, *LAYOUT, "--no-sync")
    digits = [
        sum(
            len(str(tensor["shape"]))
            for tensor in json.loads(run(SHARDWRIGHT, "inspect", m, "--json").output)["tensors"]
        )
        for m in (DEEPSEEK, model)
    ]
    size = (bench.out / "shardwright.json").stat().st_size + digits[0] - digits[1]
    report("DeepSeek-V3's manifest", "", size / 1e6, at_most=20, unit=" MB")


def splitting(bench):
    dense = json.loads((bench.whole / "config.json").read_text())
    mixture = dense | {"model_type": "qwen3_moe", "hidden_size": 160, "head_dim": 16, "moe_intermediate_size": 128}
    mixture |= {"num_attention_heads": 8, "num_key_value_heads": 8, "vocab_size": 128, "num_hidden_layers": 65}
    deep = dense | {"num_hidden_layers": dense["num_hidden_layers"] * 4}
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    models = {
        "dense": bench.whole,
        "50,000 tensors": fill(bench.folder / "many", mixture | {"num_experts": 256, "num_experts_per_tok": 2}),
        "GPTQ": fill(bench.folder / "gptq", deep | {"quantization_config": gptq}),
    }
    sizes = {name: sum(path.stat().st_size for path in model.iterdir()) for name, model in models.items()}
    jobs = {
        name: lambda m=model: bench.ours("split", m, "--tp", 8, "--no-sync").seconds for name, model in models.items()
    }
    s = interleaved(jobs, bench.rounds)
    for name in list(models)[1:]:
        detail = f"{s[name]:.2f} s for {sizes[name] / 1e9:.1f} GB, {s['dense']:.2f} s"
        ratio = s[name] / sizes[name] / (s["dense"] / sizes["dense"])
        report(f"split {name} / dense, a byte", detail, ratio, at_most=2 if name == "GPTQ" else 3)


def memory(bench):
    """Mixtures with 256 experts in each block. Their tensors are tiny, since only their number counts."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--tensors", type=int, default=100_000)
    count = parser.parse_known_args()[0].tensors
    config = {"model_type": "qwen3_moe", "torch_dtype": "bfloat16", "vocab_size": 128, "head_dim": 4}
    config |= dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 16)
    config |= {"num_attention_heads": 8, "num_key_value_heads": 8, "num_experts": 256, "num_experts_per_tok": 2}
    fp8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [2, 2]}}
    cut = bench.folder / "cut"
    for kind, more, in_block in (("plain", {}, 768), ("FP8", fp8, 1536)):
        model = fill(bench.folder / f"{kind}-{count}", config | more | {"num_hidden_layers": max(1, count // in_block)})
        for stored, axis in itertools.product(("native", "dcp"), ("tp", "ep")):
            jobs = {
                "split": (model, f"--{axis}", 8, "--format", stored, "-o", cut),
                "merge": (cut, "-o", bench.out),
                "reshard": (cut, f"--{axis}", 4, "--pp", 2, "--format", stored, "-o", bench.out),
            }
            for command, arguments in jobs.items():
                shutil.rmtree(arguments[-1], ignore_errors=True)
                done = run(SHARDWRIGHT, command, *arguments, "--no-sync")
                what = f"{count:,} tensors: {command}, peak memory"
                report(
                    what, f"{kind}, {axis} 8, {stored}, {done.seconds:.1f} s", done.peak_mib, at_most=256, unit=" MiB"
                )
    shutil.rmtree(cut)


if __name__ == "__main__":
    run_parts(__doc__, Bench, [planning, manifest, splitting, memory], rounds=5, gb=12)
