"""Configs and tables for the tests of estimate and search."""

import csv
import io
import json
from pathlib import Path

from support import sw, sw_json, write

GIB = 2**30

# Llama 3.1 8B, from its published config.
EIGHT_B = {"model_type": "llama", "torch_dtype": "bfloat16", "num_hidden_layers": 32, "hidden_size": 4096,
           "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
           "vocab_size": 128256}  # fmt: skip
EIGHT_B_PARAMETERS = 8_030_261_248
MIXTURE = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 4}

# Every fitted constant that the tests' own arithmetic would have to know is set here.
PLAIN_STACK = """
activation_scale = 1
logit_bytes = 4
scratch_bytes = 0
fragmentation = 0
context_gib = 2
matmul_efficiency = 1
attention_efficiency = 1
fp8_efficiency = 1
expert_efficiency = 1
matmul_passes = 0
cast_passes = 0
pointwise_passes = 0
loss_passes = 0
optimizer_passes = 0
launch_us = 0
routing_us = 0
nvlink_efficiency = 1
network_efficiency = 1
card_pooling = 1
all_to_all_efficiency = 1
latency_us = 0
send_us = 0
tp_hidden = 0
cp_hidden = 0
ep_hidden = 0
dp_hidden = 0
gather_hidden = 0
jitter = 0
"""
PLAIN_GPU = """
memory_gb = 1000
memory_gb_per_s = 1000
bf16_tflops = 100
fp8_tflops = 200
sustained = 1
nvlink_gb_per_s = 100
network_gb_per_s = 10
"""

ROW = {"model": "ours", "gpu": "H100-80GB", "gpus": 8, "layers": 8, "hidden": 2048, "ffn": 8192, "heads": 16,
       "kv_heads": 8, "head_dim": 128, "vocab": 32000, "gated": 1, "tied": 0, "tp": 2, "pp": 2, "dp": 2, "sp": 1,
       "zero": 1, "recompute": "none", "seq": 4096, "micro_batch": 1, "global_batch": 16}  # fmt: skip


def config(folder="model", **changes):
    Path(folder).mkdir(exist_ok=True)
    write(Path(folder) / "config.json", json.dumps(EIGHT_B | changes))
    return folder


def flags(**options):
    words = []
    for name, value in options.items():
        words += [f"--{name.replace('_', '-')}"] + ([] if value is True else [value])
    return words


def plain(status=0, command="estimate", **options):
    """On a GPU and a stack with round numbers and no losses."""
    files = {"gpu": write("gpu.toml", PLAIN_GPU), "stack": write("stack.toml", PLAIN_STACK)}
    return sw_json(command, "model", *flags(**files | {"seq": 4096} | options), status=status)


def table(rows, path="runs.csv"):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def estimated(path, *more):
    return list(csv.DictReader(io.StringIO(sw("estimate", "--table", path, *more).stdout)))
