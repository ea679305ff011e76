"""For a drawn model, chain of formats and flags: the job is refused, or its input is in the output or the account.

SHARDWRIGHT_TEST_SEEDS sets how many are drawn.
"""

import json
import os
import random
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from finetunes import HEAD, TABLE, as_bf16, base, read, tokenizer
from formats.archives import as_views, torch_save
from support import SHARDWRIGHT, contents, llama, load, same, sw, write

LAYOUTS = {
    "native": [{"tp": 2}, {"tp": 3}, {"tp": 4, "pp": 2}, {"fsdp": 3}],
    "huggingface": [{}],
    "dcp": [{"fsdp": 2}, {"tp": 2}],
    "dcp-safetensors": [{"fsdp": 3}],
    "megatron": [{"tp": 2}, {"pp": 2}],
    "sglang": [{"tp": 2}],
    "vllm": [{"tp": 4}, {}],
}
HAS_PLACE_FOR_ALL = ("native", "huggingface", "dcp", "dcp-safetensors")
BUFFER = "model.layers.0.self_attn.rotary_emb.inv_freq"
EXTRAS = {"v_head.weight": (1, 32), "mtp.0.eh_proj.weight": (32, 64), "tower.module.weight": (5,)}
FILES = {
    "LICENSE": "terms",
    "chat_template.jinja": "{{ x }}",
    ".env": "KEY=1",
    "data/train.jsonl": "{}",
    "notes.md": "a",
}


def draw_input(rng):
    """Writes the input. Returns the arguments that name it, its tensors, and the config that is true of it."""
    rows, head = 48 + rng.choice([0, 0, 1, 4, 17]), rng.choice(["untied", "tied", "copy", "differs"])
    extras = {name: shape for name, shape in EXTRAS.items() if rng.random() < 0.15}
    numbers = np.random.default_rng(rng.getrandbits(32))

    def change(tensors):
        shapes = {name: values.shape for name, values in tensors.items()} | extras
        tensors |= {name: numbers.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        if head == "copy":
            tensors[HEAD] = tensors[TABLE]
        if rng.random() < 0.3:
            tensors[BUFFER] = (5e5 ** -np.arange(0, 1, 0.25)).astype(np.float32)

    says = {"tie_word_embeddings": head != "untied", "rope_theta": 5e5, "eos_token_id": 1}
    tensors = llama("input", vocab=rows, tied=head == "tied", change=change, **says)
    config = read("input/config.json")
    tokenizer("input", 48, [f"<{i}>" for i in range(rows - 48)])
    for name, text in FILES.items():
        if rng.random() < 0.3:
            Path("input", name).parent.mkdir(exist_ok=True)
            write(f"input/{name}", text)
    kind = rng.choice(["folder", "folder and base", "trainer and base", "bare trainer and base"])
    if "trainer" in kind:
        Path("input/model.safetensors").unlink()
        wrapper = rng.choice(["", "module.", "_orig_mod."])
        torch_save("input/state.pt", as_views({"model": {wrapper + k: v for k, v in tensors.items()}, "epoch": 3}))
    if "bare" in kind:
        Path("input/config.json").unlink()
    if "base" not in kind:
        return ["input"], tensors, config
    base(**says | {"torch_dtype": "bfloat16"} | ({} if "bare" in kind else {"rope_theta": 1e4}))
    return ["input", "--base", "base"], tensors, config


def draw_flags(rng):
    choices = [
        ["--dtype", "bf16"],
        ["--trim-vocab", "40"],
        ["--drop", "tokenizer_config.json"],
        ["--set", "pad_token_id=3"],
    ]
    return [word for flags in choices if rng.random() < 0.2 for word in flags]


def convert(arguments, format, layout, output):
    """The account, or None if the job is refused."""
    mesh = [word for axis, size in layout.items() for word in (f"--{axis}", str(size))]
    command = [
        SHARDWRIGHT,
        "split",
        *arguments,
        "--format",
        format,
        *mesh,
        "-o",
        output,
        "--no-sync",
        "--json",
        "--quiet",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 0:
        return json.loads(done.stdout)["account"]
    assert done.returncode == 2 and "works:" in done.stderr and not Path(output).exists(), done.stderr
    assert format not in HAS_PLACE_FOR_ALL and any(name.split(".")[-2] in done.stderr for name in EXTRAS), done.stderr
    return None


def judge_tensors(given, flags, changed, left_out):
    written = {name: values for file in Path("out").glob("*.safetensors") for name, values in load(file).items()}
    assert written.keys() <= given.keys()
    for name, values in given.items():
        if name not in written:
            assert name in left_out
            # No flag drops a tensor, so it must be one that the model has without it.
            assert name == BUFFER or (same(values, given[TABLE]) and read("out/config.json")["tie_word_embeddings"])
            continue
        if "--trim-vocab" in flags and name in (TABLE, HEAD):
            assert f"{name}[40:{len(values)}]" in left_out
            values = values[:40]
        if "--dtype" in flags and name != BUFFER:
            assert any(entry.endswith(name) for entry in changed)
            values = as_bf16(values)
        assert same(written[name], values), name
    return written


def judge_files(left_out):
    written = contents("out")
    for name, data in contents("input").items():
        if re.fullmatch(r"config\.json|model\.safetensors|state\.pt", name):
            continue
        is_listed = any(name == entry or (entry.endswith("/") and name.startswith(entry)) for entry in left_out)
        assert (written.get(name) == data) != is_listed, name
        assert name not in written or not name.startswith((".", "data/"))


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHARDWRIGHT_TEST_SEEDS", "60"))))
def test_all_of_the_input_is_in_the_output_or_the_account(seed):
    rng = random.Random(seed)
    source, tensors, config = draw_input(rng)
    flags, changed, left_out = draw_flags(rng), set(), set()
    formats = [*rng.choices(list(LAYOUTS), k=rng.randint(0, 3)), "huggingface"]
    arguments = [*source, *flags]
    for step, format in enumerate(formats, 1):
        output = "out" if step == len(formats) else f"step-{step}"
        account = convert(arguments, format, rng.choice(LAYOUTS[format]), output)
        if account is None:
            return
        changed |= {entry["name"] for entry in account["changed"]}
        left_out |= {entry["name"] for entry in account["left_out"]}
        arguments = [output]

    written = judge_tensors(tensors, flags, changed, left_out)
    judge_files(left_out)
    config |= {"vocab_size": len(written[TABLE]), "torch_dtype": "bfloat16" if "--dtype" in flags else "float32"}
    config["tie_word_embeddings"] &= HEAD not in tensors or same(
        tensors[HEAD][: len(written[TABLE])], tensors[TABLE][: len(written[TABLE])]
    )
    assert read("out/config.json") == config | ({"pad_token_id": 3} if "--set" in flags else {})
    sw("check", "out", "--against", *source, *flags, *(["--drop", BUFFER] if BUFFER in left_out else []))
