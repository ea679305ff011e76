"""Input that is past a limit. Each case writes its files, and returns a command and the words of its refusal."""

import json
import os
import pickle
import struct
import subprocess
from pathlib import Path

from formats.archives import write_zip
from support import BUILD, DATA, ROOT, SHARDWRIGHT, checksum, llama, sw, write

CASES = {}
MILLION = 1_000_000


def case(function):
    CASES[function.__name__] = function


def measured(*arguments):
    """The exit status, the messages, and the peak memory in MiB."""
    command = [BUILD / "tests/measure", SHARDWRIGHT, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=200)
    return done.returncode, done.stderr, int(done.stderr.split()[-2]) / 1024


def with_header(text):
    Path("m.safetensors").write_bytes(struct.pack("<Q", len(text)) + text.encode())
    return "inspect", "m.safetensors"


def sparse(name, size, start=b""):
    Path(name).write_bytes(start)
    os.truncate(name, size)
    return name


def with_config(source="llama", **changes):
    config = json.loads((DATA / source / "config.json").read_text()) | changes
    return "plan", write("config.json", json.dumps(config)), "--tp", 2


def with_family(text):
    return *with_config(), "--family", "mine", "--plugin", write("mine.toml", 'extends = "llama"\n' + text)


def with_manifest(old, new):
    llama()
    sw("split", "model", "--tp", 2, "-o", "out", "--no-sync")
    text = Path("out/shardwright.json").read_text()
    text = text.replace(json.loads(text)["checksum"], "0" * 16).replace(old, new, 1)
    write("out/shardwright.json", text.replace("0" * 16, checksum(text.encode()), 1))
    return "check", "out"


def with_pickle(opcodes):
    return "inspect", write_zip("m.pt", b"\x80\x02" + opcodes + b".")


@case
def header_bytes():
    return ("inspect", sparse("m.safetensors", 200 * MILLION, struct.pack("<Q", 100 * MILLION + 1))), "100,000,000"


@case
def tensors_in_a_header():
    entry = '"layers.%d.mlp.experts.weight":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
    return with_header("{" + ",".join(entry % i for i in range(MILLION + 2)) + "}"), "more than 1,000,000"


@case
def dims():
    return with_header('{"w":{"shape":[' + "1," * (49 * MILLION) + "1]}}"), "more than 32 dims"


@case
def nesting_in_a_header():
    return with_header("[" * (99 * MILLION)), "more than 64 levels"


@case
def keys_of_metadata():
    return with_header(json.dumps({"__metadata__": {str(i): "" for i in range(MILLION)}})), "more than 10,000"


@case
def a_shape_that_overflows():
    return with_header(json.dumps({"w": {"dtype": "F32", "shape": [2**31] * 3, "data_offsets": [0, 0]}})), "overflows"


@case
def a_petabyte_in_a_small_file():
    entry = {"dtype": "U8", "shape": [2**50], "data_offsets": [0, 2**50]}
    return with_header(json.dumps({"w": entry})), "cut off"


@case
def tensors_in_an_index():
    index = {"weight_map": {f"w{i}": "a.safetensors" for i in range(MILLION + 2)}}
    return ("inspect", write("model.safetensors.index.json", json.dumps(index))), "more than 1,000,000"


@case
def json_bytes():
    return ("plan", sparse("config.json", 100 * MILLION + 1)), "the limit is 100 MB"


@case
def json_values():
    return ("plan", write("config.json", '{"a":[' + "0," * (49 * MILLION) + "0]}")), "more than 2,000,000 values"


@case
def json_values_in_a_config():
    Path("config.json").write_text('{"a":[' + "0," * (24 * MILLION) + "0]}")
    return ("plan", "config.json"), "more than 2,000,000 values"


@case
def values_in_a_manifest():
    return with_manifest('"cells": [', '"cells": [' + "[]," * (32 * MILLION)), "more than 16,000,000 values"


@case
def ranks_in_a_manifest():
    return with_manifest('"tp": 2', f'"tp": {2**20}'), "more than 131,072 ranks"


@case
def ranks_to_write():
    return ("split", DATA / "llama", "--fsdp", 2**20, "-o", "out"), "at most 131,072 ranks"


@case
def ranks_to_plan():
    return ("plan", DATA / "llama", "--fsdp", 2**20, "--tp", 2), "more than 1,048,576 ranks"


@case
def shards():
    llama(layers=100, hidden=8, heads=2, head_dim=4, width=8, vocab=8)
    return ("split", "model", "--fsdp", 2**17, "-o", "out"), "100,000,000 shards"


@case
def ranks_in_a_file_name():
    os.mkdir("m")
    Path("m/model-rank-999999-part-999999.safetensors").write_bytes(b"\2\0\0\0\0\0\0\0{}")
    return ("inspect", "m"), "lacks more than 65536"


@case
def blocks_in_a_config():
    return with_config(num_hidden_layers=10**9), "more than 4,096 blocks"


@case
def blocks_times_experts():
    return with_config("glm4_moe", num_hidden_layers=4000, n_routed_experts=60_000), "more than 1,000,000 layers"


@case
def heads_in_a_config():
    return with_config(num_attention_heads=2**30, head_dim=2), "limit of 65,536"


@case
def sizes_in_a_config():
    return with_config(vocab_size=2**62), "overflows"


@case
def a_family_that_doubles_a_list():
    names = "".join(f'a{i} = "[a{i + 1}, a{i + 1}]"\n' for i in range(50))
    return with_family(f'[config]\n{names}a50 = 1\n[unsupported]\nx = "a0"'), "more than 1 MiB"


@case
def a_family_of_endless_names():
    names = "".join(f'a{i} = "a{i + 1}"\n' for i in range(1900))
    return with_family(f'[config]\n{names}[unsupported]\nx = "a0"'), "more than 64 levels"


@case
def a_family_of_blocks_in_blocks():
    text = '[model.modules.extra]\nkind = "b0"\n'
    for level in range(7):
        text += f'[blocks.b{level}]\ninputs = ["x"]\noutputs = ["x"]\nsteps = []\n'
        text += "".join(f'modules.m{i}.kind = "b{level + 1}"\n' for i in range(20 * (level < 6)))
    return with_family(text), "more than 4,096 blocks"


@case
def toml_bytes():
    return ("run", sparse("job.toml", MILLION + 1)), "the limit is 1.00 MB"


@case
def keys_in_toml():
    return ("run", write("job.toml", "".join(f"a{i}=1\n" for i in range(100_000)))), "more than 2,000 keys"


@case
def nesting_in_toml():
    return ("run", write("job.toml", "a = " + "[" * 900_000)), "nested value depth"


@case
def aliases_in_yaml():
    lines = ["a0: &a0 [1, 1]", *(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]" for i in range(40))]
    layout = ("--pp", 4, "--micro-batches", 8, "--memory", "80GB")
    layers = ROOT / "configs/balance-layers.json"
    return ("balance", layers, *layout, "--score", write("s.yaml", "\n".join(lines))), "200,000 values"


@case
def cells_in_a_table():
    columns = "gpu,gpus,seq,global_batch,layers,hidden,ffn,heads,vocab" + "," * 1000
    return ("estimate", "--table", write("runs.csv", columns + "\nx" * (7 * MILLION))), "more than 2,000,000 cells"


@case
def pickle_bytes():
    os.mkdir("dcp")
    sparse("dcp/.metadata", 1000 * MILLION + 1)
    return ("inspect", "dcp"), "more than 1000000000 bytes"


@case
def opcodes_in_a_pickle():
    return with_pickle(b"N0" * (51 * MILLION)), "more than 100000000 opcodes"


@case
def tensors_in_a_pickle():
    return with_pickle(b"]" + b"NQa" * (MILLION + 1)), "more than 1000000 tensors"


@case
def nesting_in_a_pickle():
    return with_pickle(b"N" + b"\x85" * (50 * MILLION)), "nests too deep"


@case
def a_pickle_that_unfolds():
    state = {"k" * 10: 1}
    for _ in range(50):
        state = {"a": state, "b": state}
    return ("inspect", write_zip("m.pt", pickle.dumps(state, 2))), "parts that only repeat"
