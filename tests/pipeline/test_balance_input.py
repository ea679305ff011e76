"""Layer files, flags and job files, good and bad."""

import json
from pathlib import Path

import pytest
from balancing import instance, layers, saved
from support import refused, sw, sw_json, write


def test_flags_win_over_the_job_file_which_wins_over_the_layer_file():
    layers()
    job = write("job.toml", '[mesh]\npp = 2\n[balance]\nlayers = "layers.json"\nmicro_batches = 4\nmemory = "3GiB"')
    run = sw_json("balance", "--config", job, "--micro-batches", 8, "--vpp", 2, "--constant-memory", "0.1 GB")["run"]
    assert run == {"stages": 2, "interleave": 2, "micro_batches": 8, "memory_limit": 3072, "constant_memory": 100,
                   "schedule": "interleaved"}  # fmt: skip


def test_a_file_as_windows_saves_it():
    clean = sw_json("balance", layers())
    text = json.dumps(instance({"nb_layer": 12.0, "type": "Body"}), indent=2)
    Path("saved.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert sw_json("balance", "saved.json") == clean


def test_a_misspelt_key_is_pointed_out():
    notes = sw("balance", layers({"memory_recompute": None, "memory_recompte": 10})).stderr
    assert "layers_description[1].memory_recompte) is not read; did you mean `memory_recompute`?" in notes


def test_profiles_are_averaged():
    mean = sw_json("balance", layers())
    saved(instance({"time": 4, "memory_activation": 90, "memory_select_rec": None}), "a.json")
    saved(instance({"time": 6, "memory_activation": 110, "select_rec_time": 10.4}), "b.json")
    done = sw("balance", "a.json", "--average", "b.json", "--json")
    assert json.loads(done.stdout)["step_time"] == mean["step_time"]
    assert "`select` is offered by only 1 of 2 profiles" in done.stderr
    refused("balance", "a.json", "--average", layers({"nb_layer": 13}), says=["different models"])


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ({"time": -1}, ["[1].time", "negative"]),
        ({"time": None}, ["[1]", "`time` is missing"]),
        ({"time": float("nan")}, ["[1].time", "not a usable figure"]),
        ({"time": "5"}, ["[1].time", "expected a number"]),
        ({"memory_parameter": None}, ["`memory_parameter` is missing"]),
        ({"memory_recompute": -3}, ["memory_recompute", "negative"]),
        ({"recompute_coef": -0.5}, ["recompute_coef", "negative"]),
        ({"nb_layer": 2.5}, ["nb_layer", "whole number"]),
        ({"nb_layer": -2}, ["nb_layer", "0 or more"]),
        ({"nb_layer": 10**9}, ["between 1 and 1024"]),
        ({"type": "MIDDLE"}, ["HEAD, BODY or TAIL"]),
        ({"type": "HEAD"}, ["no entry has the type BODY"]),
    ],
    ids=str,
)
def test_a_bad_figure_is_named(body, says):
    refused("balance", layers(body), says=says)


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--memory lots", ["--memory", "not a size"]),
        ("--constant-memory=-5", ["--constant-memory", "negative"]),
        ("--micro-batches 2", ["fewer micro-batches than stages", "--micro-batches 3"]),
        ("--micro-batches 9000000000", ["--micro-batches"]),
        ("--micro-batches 400000", ["1,048,576"]),
        ("--micro-batches 100000 --svg step.svg", ["too many tasks to draw"]),
        ("--schedule zb-v", ["did you mean `zb_v`?"]),
        ("--schedule 1f1b --vpp 2", ["has 1 chunk on each stage", "--vpp 1"]),
        ("--schedule interleaved", ["--vpp 2 or more"]),
        ("--schedule dualpipe_v --micro-batches 5", ["--micro-batches 6"]),
        ("--schedule interleaved_less_memory --vpp 3 --micro-batches 8", ["deadlocks", "--micro-batches 9"]),
        ("--effort 5000", ["up to 1000"]),
        ("--export megatorn", ["did you mean `megatron`?"]),
        ("--export mindformers --schedule zb_v", ["cannot be exported"]),
        ("--export megatron --vpp 2 --micro-batches 7", ["--micro-batches 6"]),
        ("-o layers.json --force", ["an input of this job"]),
        ("-o . --force", ["no plain file"]),
    ],
)
def test_a_bad_flag_is_named(flags, says):
    refused("balance", layers(), *flags.split(), says=says)


def test_what_is_missing_is_named():
    refused("balance", says=["no layer file"])
    refused("balance", layers(memory_limit=None), says=["`memory_limit` is missing", "--memory"])
    refused("balance", layers({}, {}), says=["two bodies are named `block`"])
    bare = {key: None for key in instance()["layers_description"][1] if key.startswith("memory_")}
    refused("balance", layers(bare | {"memory_parameter": 1}), says=["`memory_activation` is missing"])


def test_an_output_is_replaced_only_by_force():
    write("plan.json", "mine")
    refused("balance", layers(), "-o", "plan.json", says=["--force"])
    printed = sw_json("balance", "layers.json", "-o", "plan.json", "--force")
    assert json.loads(Path("plan.json").read_text()) | {"notes": ["wrote plan.json"]} == printed
