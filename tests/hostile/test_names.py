"""Names, in files and on the command line, that could mislead or that a careless program would trip over."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from formats.archives import tensor, torch_save
from hostile.excesses import with_manifest
from support import DATA, SHARDWRIGHT, all_raw, contents, llama, refused, save, sw, sw_json, write

ESCAPES = ["../secret", "/etc/passwd", "a/../../secret", "link/secret", "a\0b", "", "./a", "a//b", "a/" * 3000 + "b"]


@pytest.fixture
def beside_a_secret():
    save("elsewhere/secret", {"w": np.zeros(1)})
    shutil.copy("elsewhere/secret", "secret")
    return lambda folder: os.symlink("../elsewhere", f"{folder}/link")


@pytest.mark.parametrize("name", ESCAPES, ids=range(len(ESCAPES)))
@pytest.mark.parametrize("index", ["model.safetensors.index.json", "pytorch_model.bin.index.json"])
def test_an_index_cannot_lead_out(index, name, beside_a_secret):
    os.mkdir("model")
    beside_a_secret("model")
    write(f"model/{index}", json.dumps({"weight_map": {"w": name}}))
    refused("merge", "model", "-o", "whole", says=["could lead out", index])


@pytest.mark.parametrize("name", ESCAPES, ids=range(len(ESCAPES)))
def test_a_manifest_cannot_lead_out(name, beside_a_secret):
    with_manifest('"config.json"', json.dumps(name))
    beside_a_secret("out")
    refused("merge", "out", "-o", "whole", says=["could lead out", "shardwright.json"])


def test_dcp_metadata_cannot_lead_out():
    sw("split", DATA / "llama", "--format", "dcp", "-o", "out")
    os.rename("out/__0_0.distcp", "_0.distcp")
    Path("out/.metadata").write_bytes(Path("out/.metadata").read_bytes().replace(b"__0_0.distcp", b"../_0.distcp"))
    refused("merge", "out", "-o", "whole", says=["could lead out"])


def test_a_manifest_cannot_put_a_file_in_the_place_of_the_weights():
    with_manifest('"config.json"', '"model.safetensors"')
    os.rename("out/config.json", "out/model.safetensors")
    refused("merge", "out", "-o", "whole", says=["has a file named model.safetensors"])


@pytest.mark.parametrize("character", ["\x1b[2J", "\r", "\x07", "\x9b", "\x7f", "\u202e", "\u2066", "\nerror: forged"])
def test_control_characters_reach_the_terminal_from_no_command(character):
    name = f"a{character}b"
    llama(change=lambda tensors: tensors.update({name: np.zeros(2, np.float32)}))
    write(f"model/{name}.pt", "")
    llama("other")
    for command in (
        ("inspect", "model"),
        ("plan", "model", "--tp", "2"),
        ("split", "model", "--tp", "2", "-o", "out"),
        ("check", "out", "--against", "other"),
    ):
        done = subprocess.run([SHARDWRIGHT, *command], capture_output=True)
        shown = (done.stdout + done.stderr).decode()
        assert "a\\" in shown and character not in shown, shown
    assert name in (entry["name"] for entry in sw_json("inspect", "out")["tensors"])


@pytest.mark.parametrize("name", ["my model", "модель 模型 نموذج", "a'b\"c$(d);*", "-x", "n" * 250])
def test_paths_of_any_kind(name):
    llama(f"in/{name}")
    sw("split", f"in/{name}", "--tp", 2, "-o", f"out/{name}/{name}")
    sw("merge", f"out/{name}/{name}", "-o", f"./{name}")
    assert all_raw(name) == all_raw(f"in/{name}")


def test_a_tilde_is_the_home_folder_wherever_a_shell_leaves_it():
    llama("home/model")
    shutil.copy(DATA.parents[1] / "docs/examples/families/olmo2.toml", "home")
    write("home/job.toml", 'model = "~/model"\nsteps = ["split"]\nmesh.tp = 2\noutput.path = "~/out"')
    env = {"HOME": str(Path("home").resolve()), "SHARDWRIGHT_PLUGIN_PATH": "~/olmo2.toml"}
    sw("run", "~/job.toml", env=env)
    sw("merge", "~/out", "--config=~/job.toml", "--output=~/whole", env=env)
    assert "olmo2" in sw("plugins", env=env).stdout
    assert all_raw("home/whole") == all_raw("home/model")
    assert os.listdir() == ["home"]


def test_a_side_file_whose_name_is_not_utf8_travels():
    llama()
    name = os.fsdecode(b"caf\xe9.txt")
    write(f"model/{name}", "text")
    sw("split", "model", "--tp", 2, "-o", "out")
    sw("merge", "out", "-o", "whole")
    assert contents("whole")[name] == b"text"


@pytest.mark.parametrize(("name", "words"), [("__metadata__", "cannot hold"), ("a\ud800", "not UTF-8")])
def test_a_tensor_name_that_would_make_an_unreadable_file_is_refused(name, words):
    torch_save("model.pt", {name: tensor(np.zeros(2))})
    for command in ("merge", "split"):
        refused(command, "model.pt", "-o", "out", says=[words])


def test_a_file_that_a_format_writes_itself_is_not_mixed_with_the_sources():
    shutil.copytree(DATA / "llama", "model")
    tracker = write("model/latest_checkpointed_iteration.txt", "1234567890" * 9).name
    assert f"left out: {tracker}" in sw("split", "model", "--format", "megatron", "-o", "out").stderr
    assert Path("out", tracker).read_text().strip() == "release"
    sw("check", "out", "--against", "model")
