"""Job files and the command line."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import DATA, ROOT, contents, llama, ranks, refused, sw, sw_json, write

JOB = 'model = "model"\nsteps = ["plan", "split", "check"]\n[mesh]\ntp = 2\n[output]\npath = "out"\n'
COMMANDS = [
    "run",
    "inspect",
    "plan",
    "split",
    "reshard",
    "merge",
    "check",
    "forward",
    "verify",
    "propagate",
    "balance",
    "plugins",
]


@pytest.mark.parametrize("job", sorted(path.name for path in (ROOT / "configs").glob("*.toml")))
@pytest.mark.usefixtures("slow")
def test_every_shipped_job_runs(job):
    shutil.copytree(ROOT / "configs", "configs")
    os.mkdir("tests")
    os.symlink(DATA, "tests/data")
    result = sw_json("run", f"configs/{job}")
    assert result["ok"]
    assert result["steps"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command):
    assert f"\n  shardwright {command} " in sw(command, "--help").stdout.partition("Example:")[2]
    assert command in sw("--help").stdout


def test_paths_are_relative_to_the_job_file_and_flags_win():
    llama("a b/model")
    job = write("a b/job.toml", JOB)
    steps = sw_json("run", job)["steps"]
    assert [step["command"] for step in steps] == ["plan", "split", "check"]
    assert len(ranks("a b/out")) == 2
    sw("split", "--config", job, "--tp", 4, "-o", "~/here", env={"HOME": os.getcwd()})
    assert len(ranks("here")) == 4


def test_a_step_compares_the_last_output_with_the_model():
    llama()
    done = sw("run", write("job.toml", JOB))
    assert "out equals model" in done.stdout
    refused(
        "run",
        write("job.toml", JOB.replace('"check"', '"merge"')),
        "--force",
        says=["job.toml:2", "an output of its own"],
    )


def test_files_as_windows_saves_them():
    llama()
    sw("run", write("job.toml", JOB), "-o", "clean")
    for path in (Path("job.toml"), Path("model/config.json")):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    sw("run", "job.toml")
    assert [r.keys() for r in ranks("out")] == [r.keys() for r in ranks("clean")]
    assert contents("out")["config.json"] == contents("model")["config.json"]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("[mesh]\ntpp = 2", ["job.toml:3", "`tpp`", "did you mean `tp`?"]),
        ("[mesh]\ntp = 2.0", ["job.toml:3:6 (mesh.tp)", "whole number"]),
        ("[mesh]\ntp = 0", ["job.toml:3", "1 or more"]),
        ("tp = 2", ["put it under [mesh]"]),
        ("[output]\nsteps = []", ["before the first [table]"]),
        ("[ouput]\npath = 'x'", ["job.toml:2", "did you mean `output`?"]),
        ("[patterns]\nembeding = 'col'", ["job.toml:3", "did you mean `embedding`?"]),
        ("[patterns]\nlinear = 'column'", ["job.toml:3", "did you mean `col`?"]),
        ("[[rule]]\nmatch = 'model.layer.*.mlp'", ["matches nothing", "did you mean `model.layers.*.mlp`?"]),
        ("[[rule]]\nmatch = 'lm_head.weight'", ["is a tensor", "did you mean `lm_head`?"]),
        ("[[rule]]\nmatch = 'lm_head'\nkind = 'norm'", ["is of kind `linear`"]),
        ("[[rule]]\nmatch = 'lm_head'\nstrides = 2", ["job.toml:4", "did you mean `stride`?"]),
        ("[[rule]]\nmatch = 'lm_head'\nstride = 5", ["lm_head.weight", "64 is no multiple of 5"]),
        ("[[rule]]\nmatch = 'lm_head'\naxes = ['z']", ["no axis `z`"]),
        ("[[rule]]\nmatch = '**.mlp'\nstride = 2", ["do nothing"]),
        ("[patterns]\nlinear = ''", ["job.toml:3", "the mode is empty"]),
        ("[rule]\nmatch = 'lm_head'", ["[[rule]]"]),
        ("[[mutator]]\nname = 'cats'", ["did you mean `cast`?"]),
        ("family = 'lama'", ["job.toml:2", "did you mean `llama`?"]),
        ('family = "C:\\models"', ["job.toml:2", "single quotes"]),
        ("a" + ".a" * 100_000 + " = 1", ["more than 256 parts"]),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_mistake_in_a_job_file_is_named_with_its_line(text, says):
    llama()
    refused("plan", "--config", write("job.toml", "model = 'model'\n" + text), says=says)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["spilt"], "did you mean `split`?"),
        (["split", "model", "--forse"], "did you mean --force?"),
        (["split", "model", "--tp", "two"], "whole number"),
        (["split", "model", "--tp", "-1"], "1 or more"),
        (["split", "model"], "no output is given"),
        (["split"], "no model is given"),
        (["split", "model", "--tp", "2", "--format", "huggingface", "-o", "out"], "whole tensors"),
        (["run"], "no job file"),
        (["run", "model"], "is a folder"),
        ([], "no command"),
    ],
)
def test_a_mistake_on_the_command_line(arguments, says):
    llama()
    refused(*arguments, says=[says])


def test_results_go_to_standard_output_and_quiet_silences_the_rest():
    assert "uneven" in sw("plan", DATA / "llama", "--tp", 3).stderr
    done = sw("plan", DATA / "llama", "--tp", 3, "--quiet")
    assert done.stderr == ""
    assert done.stdout.count("q_proj") == 1
    assert "model.layers.{0-3}.self_attn.q_proj.weight" in done.stdout
    assert "imbalance" in done.stdout


def test_inspect_counts_a_tied_table_once_in_any_layout():
    whole = llama(tied=True)
    sw("split", "model", "--tp", 4, "--pp", 2, "-o", "out")
    for model in ("model", "model/config.json", "model/model.safetensors", "out"):
        assert sw_json("inspect", model)["parameters"] == sum(tensor.size for tensor in whole.values())
    assert sw_json("inspect", "out")["mesh"] == {"pp": 2, "tp": 4}


def test_version_and_completion():
    assert sw("--version").stdout.startswith("shardwright 0.")
    script = sw("completion", "bash").stdout

    def completed(*words):
        ask = f"COMP_WORDS=(shardwright {' '.join(words)}); COMP_CWORD={len(words)}; "
        ask += '_shardwright; echo "${COMPREPLY[@]}"'
        return subprocess.run(["bash", "-c", script + ask], capture_output=True, text=True, check=True).stdout.split()

    assert completed("re") == ["reshard"]
    assert completed("split", "model", "--on") == ["--only-ranks"]
    refused("completion", "csh", says=["bash, zsh or fish"])
