"""The terminal, --json, Python and Shards show one account."""

from pathlib import Path

import numpy as np
import pytest
from finetunes import account, base, trained
from support import SANITIZED, llama, load, refused, sw, sw_json, write

JOB = ["merge", "run", "--base", "base", "--dtype", "bf16", "-o", "out", "--force", "--no-sync"]


@pytest.fixture
def run():
    base()
    trained(vocab=52, beside={"optimizer": {"state": {"model.norm.weight": {"exp_avg": np.ones(32, np.float32)}}}})


def test_the_terminal_shows_what_json_has(run):
    result, shown = sw_json(*JOB), sw(*JOB).stderr
    for label, kind in (("changed", "changed"), ("left out", "left_out")):
        assert result["account"][kind]
        for entry in result["account"][kind]:
            assert any(line.startswith(label) and entry["why"] in line for line in shown.splitlines())
    assert result["notes"] == [line.removeprefix("note: ") for line in shown.splitlines() if line.startswith("note: ")]


def test_quiet_still_says_what_is_left_out(run):
    assert [line.split(" (")[0] for line in sw(*JOB, "--quiet").stderr.splitlines()] == ["left out: optimizer"]


@pytest.mark.skipif(SANITIZED, reason="Python cannot load an instrumented library")
def test_python_and_shards_get_the_same(run):
    import shardwright

    expected, heard = sw_json(*JOB), []
    result = shardwright.merge("run", "python", base="base", dtype="bf16", note=heard.append)
    assert (result["account"], result["notes"]) == (expected["account"], expected["notes"])
    assert any(text.startswith("left out: optimizer") for text in heard)
    shards = shardwright.Shards("run", base="base", dtype="bf16")
    for kind, entries in expected["account"].items():
        assert {entry["name"] for entry in shards.account[kind]} == {entry["name"] for entry in entries}
    shards.save(0, shards.load(0), "saved", tag="1")
    assert Path("saved/config.json").read_text() == Path("out/config.json").read_text()


@pytest.mark.parametrize("command", [["inspect"], ["plan", "--tp", 2], ["check"], ["verify", "--tp", 2]])
def test_every_result_has_notes(command):
    llama()
    assert sw_json(command[0], "model", *command[1:])["notes"] == []


def test_tensors_and_files_go_on_request():
    tensors = llama(change=lambda tensors: tensors.update({"mtp.0.weight": np.ones(2, np.float32)}))
    write("model/notes.txt", "text")
    refused("split", "model", "--format", "megatron", "-o", "out", says=["mtp.0.weight", "--drop"])
    refused("merge", "model", "--drop", "mpt", "-o", "out", says=["no tensor or file matches `mpt`"])
    flags = ["--drop", "mtp", "--drop", "*.txt"]
    assert account("merge", "model", *flags, "-o", "out")[1].keys() == {"mtp.0.weight", "notes.txt"}
    assert (
        load("out/model.safetensors").keys() == tensors.keys() - {"mtp.0.weight"} and not Path("out/notes.txt").exists()
    )
    sw("check", "out", "--against", "model", *flags)


def test_a_folders_name_drops_no_file_that_starts_like_it():
    base()
    Path("base/tokenizer").mkdir()
    write("base/tokenizer/vocab.txt", "a")
    assert account("merge", "base", "--drop", "tokenizer", "-o", "out")[1].keys() == {"tokenizer/vocab.txt"}


def test_a_steps_own_changes_are_made_and_allowed_for():
    base()
    write(
        "job.toml",
        """model = "base"
        steps = [{ command = "split", output.dtype = "bf16", output.path = "ranks", mesh.tp = 2 },
          { command = "merge", output.path = "out", output.dtype = "f32", trim_vocab = 40 },
          { command = "merge", output.path = "last", set.pad_token_id = 3, drop = "generation*" },
          "check"]""",
    )
    sw("run", "job.toml", "--no-sync")
    assert (
        len(load("last/model.safetensors")["lm_head.weight"]) == 40 and not Path("last/generation_config.json").exists()
    )
    assert '"pad_token_id": 3' in Path("last/config.json").read_text()
