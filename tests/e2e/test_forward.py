"""The ranks compute what transformers does, in every layout."""

import collections
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import (
    BUILD,
    DATA,
    SHARDWRIGHT,
    load,
    logits,
    matches_reference,
    one_in,
    refused,
    save,
    shared,
    sw,
    sw_json,
    write,
)

MODELS = ["llama", "gpt2"]
IDS = np.array([[5, 130, 0, 77, 31], [9, 9, 64, 2, 100], [1, 2, 3, 4, 5]])


def edited(name, **changes):
    shutil.copytree(DATA / name, "model", dirs_exist_ok=True)
    write("model/config.json", json.dumps(json.loads((DATA / name / "config.json").read_text()) | changes))
    return "model"


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("pp", one_in(3, [2, 1, 4]))
def test_references_are_matched_at_every_tp(name, pp):
    for tp in range(1, 9):
        assert matches_reference(name, DATA / name, "--tp", tp, "--pp", pp), tp
        sw("split", DATA / name, "--tp", tp, "--pp", pp, "-o", "out", "--force", "--no-sync")
        assert matches_reference(name, "out"), tp


def random_job(choose):
    mesh = {axis: choose.choice([1, 1, 2, 3]) for axis in ("tp", "fsdp", "dp", "cp")}
    mesh |= choose.choice([{}, {"pp": 2}, {"pp": 2, "vpp": 2}, {"pp": 3}])
    grid = choose.random() < 0.5
    patterns = ["tp1d", "tp2d", "tp2p5d", "tp3d"] if grid else ["tp1d"]
    modes = {
        "linear": ["col", "row"],
        "embedding": ["row", "col"],
        "attention": ["heads", "hidden"],
        "mlp": ["width", "hidden"],
    }
    text = f"sequence_parallel = {choose.choice(['true', 'false'])}\n[patterns]\n"
    for kind, names in modes.items():
        if choose.random() < 0.4:
            pattern, mode = choose.choice(patterns), choose.choice([*names, "replicate"])
            text += f'{kind} = {{ pattern = "{pattern}", mode = "{mode}" }}\n'
    text += "".join(f'{kind} = "{choose.choice(["col", "replicate"])}"\n' for kind in ("norm", "positions"))
    for _ in range(choose.randrange(4)):
        text += f'[[rule]]\nmatch = "**.{choose.randrange(4)}.{choose.choice(["*attn", "mlp"])}.*"\nkind = "linear"\n'
        text += f'pattern = "{choose.choice(patterns)}"\nmode = "{choose.choice(["col", "row", "replicate"])}"\n'
        text += choose.choice(["", "", "stride = 2\n", "unit = 4\n"])
    if grid:
        mesh |= {"dp": 1, "x": 2, "y": choose.choice([2, 3]), "z": choose.choice([1, 2])}
        text += '[[rule]]\nmatch = "lm_head"\npattern = "tp3d"\nmode = "col"\n'
    return text + "[mesh]\n" + "".join(f"{axis} = {size}\n" for axis, size in mesh.items())


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.usefixtures("slow")
def test_any_mix_of_modes_runs_correctly_or_is_refused(name):
    choose, ran = random.Random(name), 0
    for _ in range(40):
        job = write("job.toml", random_job(choose))
        planned = subprocess.run([SHARDWRIGHT, "plan", DATA / name, "--config", job], capture_output=True, text=True)
        if planned.returncode:
            assert planned.stderr.startswith("error: cannot cut"), planned.stderr
            continue
        assert matches_reference(name, DATA / name, "--config", job), job.read_text()
        ran += 1
    assert ran > 25


def collectives(model, *flags, inside):
    listed = sw_json("plan", model, *flags)["collectives"]
    return [one for one in listed if one["module"] == inside or one["module"].startswith(inside + ".")]


@pytest.mark.parametrize(
    ("name", "block", "element_bytes"), [("llama", "model.layers", 2), ("gpt2", "transformer.h", 4)]
)
@pytest.mark.parametrize("tp", [2, 3, 8])
def test_a_tensor_parallel_block_needs_exactly_two_all_reduces(name, block, element_bytes, tp):
    for number in range(4):
        found = collectives(DATA / name, "--tp", tp, "--batch", 3, "--seq", 10, inside=f"{block}.{number}")
        assert [(one["kind"], one["axes"], one["bytes"]) for one in found] == [
            ("all_reduce", ["tp"], 3 * 10 * 64 * element_bytes)
        ] * 2


def test_other_layouts_need_the_collectives_that_they_are_known_for():
    def kinds(name, block, *flags):
        return collections.Counter(one["kind"] for one in collectives(DATA / name, *flags, inside=block))

    for name, block in (("llama", "model.layers.0"), ("gpt2", "transformer.h.2")):
        assert kinds(name, block, "--tp", 2, "--sequence-parallel") == {"all_gather": 2, "reduce_scatter": 2}
        assert kinds(name, block, "--dp", 2) == {}
    assert kinds("llama", "model.layers.1", "--fsdp", 2) == {"all_gather": 9}
    assert kinds("llama", "model.layers", "--pp", 2, "--vpp", 2) == {"send": 3}
    assert "all_reduce" in sw("plan", DATA / "llama", "--tp", 2).stdout


def test_why_names_an_op_and_an_operand_for_each_kind_of_collective():
    flags = ("--tp", 2, "--fsdp", 2, "--pp", 2, "--sequence-parallel", "--why")
    found = collectives(DATA / "llama", *flags, inside="model.layers.2")
    reasons = [(one["kind"], *(one["why"][key] for key in ("op", "operand", "tensor"))) for one in found]
    assert reasons[0] == ("send", "rms_norm", 0, "the result of add")
    assert ("all_gather", "matmul", 1, "model.layers.2.self_attn.q_proj.weight") in reasons
    assert ("all_gather", "matmul", 0, "the result of rms_norm") in reasons
    assert reasons[-1] == ("reduce_scatter", "matmul", 1, "model.layers.2.mlp.down_proj.weight")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "flags", [[], ["--tp", 3, "--pp", 2], ["--tp", 4, "--sequence-parallel", "--fsdp", 2], ["--cp", 2, "--dp", 2]]
)
def test_generating_with_the_cache_equals_running_each_prefix_anew(name, flags):
    save("prompt.safetensors", {"input_ids": IDS.astype(np.int32)})
    done = sw(
        "forward", DATA / name, *flags, "--input", "prompt.safetensors", "--generate", 12, "-o", "out.safetensors"
    )
    assert "tokens per second" in done.stdout
    ids = load("out.safetensors")["output_ids"]
    assert ids.shape == (3, 17)
    assert np.array_equal(ids[:, :5], IDS)
    assert np.array_equal(logits(DATA / name, ids).argmax(-1)[:, 4:-1], ids[:, 5:])


@pytest.mark.parametrize(
    ("tensors", "flags", "says"),
    [
        ({"input_ids": np.array([[1, 131]])}, [], ["input_ids[0, 1] is 131", "vocabulary"]),
        ({"input_ids": np.array([[3], [-1]])}, ["--tp", 2], ["input_ids[1, 0] is -1"]),
        ({"input_ids": np.zeros((1, 33), int)}, [], ["33 tokens", "32 positions"]),
        ({"input_ids": np.zeros((1, 30), int)}, ["--generate", 4], ["30 tokens", "32 positions"]),
        ({"input_ids": np.zeros(4, int)}, [], ["input_ids has the shape [4]", "[batch, sequence]"]),
        ({"input_ids": np.zeros((1, 0), int)}, [], ["shape [1, 0]"]),
        ({"input_ids": np.zeros((1, 4))}, [], ["input_ids holds floats"]),
        ({"ids": IDS}, [], ["no tensor `input_ids`", "it has ids"]),
        ({"input_ids": IDS, "attention_mask": IDS > 0}, [], ["attention_mask"]),
    ],
)
def test_a_bad_input_is_named(tensors, flags, says):
    refused(
        "forward", DATA / "gpt2", *flags, "--input", save("in.safetensors", tensors), "-o", "out.safetensors", says=says
    )
    assert not Path("out.safetensors").exists()


def test_forward_replaces_a_file_only_if_forced():
    command = ("forward", DATA / "gpt2", "--input", save("in.safetensors", {"input_ids": IDS}), "-o")
    refused(*command, write("notes.txt", "mine"), says=["already exists"])
    refused(*command, "in.safetensors", "--force", says=["the input"])
    sw(*command, "out.safetensors")
    refused(*command, "out.safetensors", says=["already exists", "--force"])
    sw(*command, "out.safetensors", "--force")
    assert sorted(os.listdir()) == ["in.safetensors", "notes.txt", "out.safetensors"]


@pytest.mark.parametrize(
    ("name", "changes", "says"),
    [
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ("llama", {"hidden_act": "mish"}, "mish"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_mathematics_that_is_not_implemented_is_refused_but_still_splits(name, changes, says):
    refused("verify", edited(name, **changes), "--tp", 2, says=[says])
    sw("split", "model", "--tp", 2, "-o", "out")


def test_a_layer_with_no_forward_pass_still_splits_and_merges():
    shutil.copytree(DATA / "gpt2", "model")
    save("model/model.safetensors", load("model/model.safetensors") | {"mix.weight": np.ones((4, 2, 3), np.float32)})
    family = 'extends = "gpt2"\n[model]\nsteps = ["logits = mix(embed(input_ids))"]\nmodules.mix.kind = "convolution"'
    flags = (
        "--tp",
        2,
        "--family",
        "mine",
        "--plugin",
        write("mine.toml", family),
        "--plugin",
        BUILD / "tests/extras.so",
    )
    assert "no forward pass" in sw("plan", "model", *flags).stderr
    refused("verify", "model", *flags, says=["mix (layer `convolution`, from extras.so)", "no forward pass"])
    sw("split", "model", *flags, "-o", "out")
    sw("merge", "out", "-o", "whole")
    sw("check", "whole", "--against", "model")


def test_every_rule_case_passes():
    score = shared("spmd/score.py")
    done = subprocess.run(
        [sys.executable, score, score.parent / "cases", "--", SHARDWRIGHT, "propagate"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


def test_propagate_answers_each_line_and_survives_bad_ones():
    ids = {"shape": [4, 6], "dims_mapping": [0, -1]}
    table = {"shape": [10, 8], "dims_mapping": [1, 2]}
    request = {"rule": "embedding", "direction": "forward", "mesh": [2, 2, 2], "inputs": [ids, table]}
    lines = [
        "{",
        json.dumps(request | {"rule": "embeding"}),
        "",
        json.dumps(request | {"mesh": [2]}),
        json.dumps(request),
    ]
    answers = [json.loads(line) for line in sw("propagate", stdin="\r\n".join(lines)).stdout.splitlines()]
    assert ["error" in answer for answer in answers] == [True, True, True, False]
    assert answers[-1]["outputs"] == [{"dims_mapping": [0, -1, 2], "partial": [1]}]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}, "hidden_act": "gelu"}),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}}),
        ("llama", {"rope_scaling": None, "hidden_act": "quick_gelu"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "relu2"}),
    ],
)
def test_config_options_mean_what_they_do_in_transformers(peers, name, changes):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(
        edited(name, **changes), dtype=torch.float32, attn_implementation="eager"
    )
    assert np.abs(logits("model", IDS, "--tp", 3) - model(torch.tensor(IDS)).logits.detach().numpy()).max() < 1e-4


@pytest.mark.parametrize(("fixture", "layout"), [("gpt2", ["--tp", 4, "--pp", 2]), ("smollm", ["--tp", 4, "--pp", 3])])
def test_real_models_agree_with_transformers(request, fixture, layout):
    name = request.getfixturevalue(fixture)
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)(
        "The three longest rivers in the world are", return_tensors="pt"
    ).input_ids
    save_file({"input_ids": ids, "logits": model(ids).logits.detach()}, "reference.safetensors")
    sw("verify", name, *layout)
    sw("split", name, *layout, "-o", "out", "--no-sync")
    sw("verify", "out", "--against", name, "--expect", "reference.safetensors")
    sw("forward", "out", "--input", "reference.safetensors", "--generate", 20, "-o", "out.safetensors")
    theirs = model.generate(ids, max_new_tokens=20, do_sample=False, eos_token_id=None, pad_token_id=0)
    assert load("out.safetensors")["output_ids"].tolist() == theirs.tolist()
    shutil.rmtree("out")
