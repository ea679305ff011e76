"""Shardwright's side of a case. Each function raises Fault if a result is not transformers'."""

import json
import re
import subprocess
from collections import Counter

import numpy as np
from support import SHARDWRIGHT, all_raw, load

TOLERANCE = 1e-4


class Fault(Exception):
    pass


class Refusal(Fault):
    pass


def run(*arguments):
    done = subprocess.run([SHARDWRIGHT, *map(str, arguments)], capture_output=True, text=True, timeout=300)
    if done.returncode != 0:
        said = done.stderr.strip() if done.returncode == 2 else (done.stdout + done.stderr)[-1500:]
        raise (Refusal if done.returncode == 2 else Fault)(f"{arguments[0]} exits with {done.returncode}: {said}")
    return done.stdout


def run_json(*arguments):
    return json.loads(run(*arguments, "--json"))


def compare(model, case, scratch, *flags):
    """The largest error in the outputs, if they and the decoded tokens are right."""
    expected, inputs = load(case / "expected.safetensors"), case / "inputs.safetensors"
    if "output_ids" in expected:
        flags = (*flags, "--generate", expected["output_ids"].shape[1] - load(inputs)["input_ids"].shape[1])
    run("forward", model, *flags, "--input", inputs, "-o", scratch / "result.safetensors", "--force", "--no-sync")
    found, (name,) = load(scratch / "result.safetensors"), expected.keys() - {"output_ids"}
    if name not in found or found[name].shape != expected[name].shape:
        shapes = {key: value.shape for key, value in found.items()}
        raise Fault(f"the result has {shapes}, not {name} {expected[name].shape}")
    error = np.abs(found[name] - expected[name])
    if not error.max() < TOLERANCE:
        first = np.argwhere(~(error < TOLERANCE).all(axis=(0, -1))).ravel()[:1]
        raise Fault(f"{name} are off by {error.max():.2g} in {np.abs(expected[name]).max():.2g}, from position {first}")
    if "output_ids" in expected and not np.array_equal(found["output_ids"], expected["output_ids"]):
        raise Fault("the logits are right, but other tokens are decoded")
    return float(error.max())


def split_and_compare(model, case, scratch, *flags):
    out = scratch / "split"
    run("split", model, *flags, "-o", out, "--force", "--no-sync")
    error = compare(out, case, scratch)
    run("merge", out, "-o", scratch / "merged", "--force", "--no-sync")
    if all_raw(scratch / "merged") != all_raw(model):
        raise Fault("the merged tensors are not the original's")
    return error


def has_experts(config):
    return any(
        has_experts(value) if isinstance(value, dict) else value and re.search("experts|moe_", key)
        for key, value in config.items()
    )


def collectives(model):
    """How many of each kind one forward pass has at tp 2."""
    return dict(Counter(entry["kind"] for entry in run_json("plan", model, "--tp", 2)["collectives"]))


def examine_layouts(case, scratch):
    """The largest error in any layout."""
    model = case / "model"
    layouts = [(model, "--tp", 2), (case / "memory", "--tp", 4)]
    if has_experts(json.loads((model / "config.json").read_text())):
        layouts += [(model, "--tp", 2, "--ep", 3), (case / "memory", "--ep", 2, "--pp", 3)]
    errors = []
    for source, *flags in [*layouts, (model, "--tp", 3, "--pp", 2)]:
        try:
            errors.append(split_and_compare(source, case, scratch, *flags))
        except Fault as fault:
            raise type(fault)(f"{source} {' '.join(map(str, flags))}: {fault}") from None
    decoding = ("--generate", 4) if "output_ids" in load(case / "expected.safetensors") else ()
    run("verify", scratch / "split", "--against", model, *decoding)
    return max(*errors, compare(model, case, scratch, "--tp", 2, "--cp", 2, "--dp", 2, "--sequence-parallel"))


def examine_change(case, scratch):
    """The error that refuses it by name, or nothing if the result is right."""
    try:
        compare(case.folder / "model", case.folder, scratch, "--tp", 2)
    except Refusal as refusal:
        words = {word for key in case.keys for word in key.split(".")} - {"text_config", "vision_config"}
        # With too few experts in the chosen groups, transformers' choice is a tie among those that it has ruled out.
        if not any(word in str(refusal) for word in [*words, "fewer experts to choose from"]):
            raise Fault(f"refused, but not by the key's name: {refusal}") from None
        return str(refusal)
    return None
