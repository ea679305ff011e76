"""Damaged and unusual input gets an error that names the file and the cause."""

import json
import os
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import (
    DATA,
    SHARDWRIGHT,
    all_raw,
    flip,
    header_of,
    llama,
    offset_of,
    one_in,
    refused,
    save,
    sw,
    sw_json,
    write,
)

NORM = "model.norm.weight"


@pytest.fixture
def out():
    llama()
    sw("split", "model", "--tp", 2, "-o", "out", "--no-sync")
    return Path("out")


def test_a_model_that_is_not_in_the_cache_gets_the_command_that_downloads_it():
    refused("inspect", "some-org/some-model", env={"HF_HUB_CACHE": "cache"}, says=["hf download some-org/some-model"])


def test_a_model_is_found_in_the_cache_through_its_links():
    llama()
    repository = Path("home/hub/models--org--name")
    for folder in ("blobs", "refs", "snapshots/abc123"):
        (repository / folder).mkdir(parents=True)
    write(repository / "refs/main", "abc123")
    for number, path in enumerate(Path("model").iterdir()):
        shutil.copy(path, repository / f"blobs/{number}")
        (repository / "snapshots/abc123" / path.name).symlink_to(f"../../blobs/{number}")
    env = {"HF_HOME": "home", "HF_HUB_CACHE": ""}
    sw("merge", "org/name", "-o", "copy", env=env)
    assert all_raw("copy") == all_raw("model")
    assert not Path("copy/config.json").is_symlink()
    refused("inspect", "name", env=env, says=["org/name, which is in the cache"])
    refused("merge", "org/name", "-o", repository / "blobs", "--force", env=env, says=["links to"])


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_cut_off_file(keep):
    llama()
    path = Path("model/model.safetensors")
    path.write_bytes(path.read_bytes()[:keep])
    refused("split", "model", "-o", "out", says=["model.safetensors", "cut off"])


def test_a_git_lfs_pointer():
    llama()
    write("model/model.safetensors", "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 548105171\n")
    refused("split", "model", "-o", "out", says=["model.safetensors", "Git LFS pointer", "git lfs pull"])


@pytest.mark.parametrize("with_index", [True, False])
def test_a_missing_file_of_several(with_index):
    shutil.copytree(DATA / "llama", "model")
    os.remove("model/model-00002-of-00003.safetensors")
    if not with_index:
        os.remove("model/model.safetensors.index.json")
    refused("merge", "model", "-o", "out", says=["model-00002-of-00003.safetensors is missing"])


def entry(dtype="U8", shape=(4,), offsets=(0, 4)):
    return json.dumps({"dtype": dtype, "shape": shape, "data_offsets": offsets})


@pytest.mark.parametrize(
    ("header", "size", "cause"),
    [
        (f'{{"a": {entry()}, "a": {entry(offsets=(4, 8))}}}', 8, "appears twice"),
        (f'{{"a": {entry()}, "b": {entry(offsets=(2, 6))}}}', 6, "overlaps"),
        (f'{{"a": {entry(offsets=(4, 8))}}}', 8, "gap"),
        (f'{{"a": {entry()}}}', 5, "stray byte"),
        (f'{{"a": {entry(shape=(5,))}}}', 4, "do not span"),
        (f'{{"a": {entry(shape=(-4,))}}}', 4, "0 or more"),
        (f'{{"a": {entry(shape=(2**40, 2**40))}}}', 4, "overflows"),
        (f'{{"a": {entry(dtype="F12")}}}', 4, "not a safetensors dtype"),
        ("[]", 0, "not a JSON object"),
        ("{", 0, "not valid JSON"),
    ],
)
def test_a_malformed_header(header, size, cause):
    Path("bad.safetensors").write_bytes(struct.pack("<Q", len(header)) + header.encode() + bytes(size))
    refused("inspect", "bad.safetensors", says=["bad.safetensors", cause])


def test_a_missing_rank(out):
    os.remove(out / "rank-00001.safetensors")
    refused("merge", out, "-o", "whole", says=["rank-00001.safetensors is missing"])
    assert "rank-00001.safetensors is missing" in sw("check", out, status=1).stdout
    refused("merge", out / "rank-00000.safetensors", "-o", "whole", says=["one rank's shards"])


def test_a_missing_manifest(out):
    os.remove(out / "shardwright.json")
    refused("merge", out, "-o", "whole", says=["shardwright.json is missing"])


@pytest.mark.parametrize("tensor", ["lm_head.weight", "model.layers.1.mlp.down_proj.weight", NORM])
def test_a_flipped_byte_in_the_weights(out, tensor):
    path = out / "rank-00001.safetensors"
    flip(path, offset_of(path, tensor) + 9)
    says = ["rank-00001.safetensors", tensor, "checksum"]
    assert all(word in sw("check", out, status=1).stdout for word in says)
    refused("merge", out, "-o", "whole", says=says)
    refused("reshard", out, "--tp", 4, "--only-ranks", 2, "-o", "part", says=says)
    assert not Path("whole").exists()


@pytest.mark.parametrize("name", one_in(3, ["rank-00000.safetensors", "shardwright.json", "config.json"]))
def test_a_flipped_byte_anywhere_else(out, name):
    size = header_of(out / name)[1] if name.startswith("rank") else (out / name).stat().st_size
    for offset in [*range(10), *range(10, size, size // 25), size - 1]:
        flip(out / name, offset)
        refused("merge", out, "-o", "whole", says=[name])
        flip(out / name, offset)


def test_replicas_that_disagree(out):
    path = out / "rank-00001.safetensors"
    data = bytearray(path.read_bytes())
    at = offset_of(path, NORM) + 12
    struct.pack_into("<f", data, at, struct.unpack_from("<f", data, at)[0] + 0.25)
    path.write_bytes(data)
    says = [NORM, "rank 0", "rank 1", "1 element differs", "largest difference is 0.25"]
    refused("merge", out, "-o", "whole", says=[*says, "--replicas first"])
    assert all(word in sw("check", out, status=1).stdout for word in says)
    sw("merge", out, "-o", "whole", "--replicas", "first")
    assert all_raw("whole") == all_raw("model")


def test_a_rank_from_another_job_is_told_apart_though_its_own_weights_are_the_same(out):
    llama("other", change=lambda tensors: tensors["lm_head.weight"].__setitem__((0, 0), -1))
    sw("split", "other", "--tp", 2, "-o", "other-out", "--no-sync")
    shutil.copy("other-out/rank-00001.safetensors", out)
    refused("merge", out, "-o", "whole", says=["rank-00001.safetensors", "another job"])


def test_a_newer_format_version(out):
    path = out / "shardwright.json"
    write(path, path.read_text().replace('"format_version": 1', '"format_version": 2'))
    refused("inspect", out, says=["format version 2", "newer Shardwright"])


def test_a_manifest_that_went_through_windows(out):
    path = out / "shardwright.json"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert "intact" in sw("check", out).stdout


def test_check_against_names_each_difference(out):
    def change(tensors):
        tensors[NORM][3] += 2
        tensors["extra"] = tensors.pop("lm_head.weight")
        tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][:60]

    llama("other", change=change)
    assert sw_json("check", out, "--against", "model")["ok"]
    assert set(sw_json("check", out, "--against", "other", status=1)["problems"]) == {
        "model.embed_tokens.weight: its shape is [64, 32], against [60, 32]",
        "lm_head.weight: it is missing from other",
        "extra: it is missing from out",
        f"{NORM}: 1 element differs, and the largest difference is 2",
    }


def test_a_bad_config_stops_only_what_needs_it():
    llama(hidden_size="32")
    refused("plan", "model", says=["config.json (hidden_size)", "whole number"])
    write("model/config.json", "{ not json")
    refused("plan", "model", says=["config.json", "line 1"])
    assert sw_json("inspect", "model")["family"] is None
    sw("merge", "model", "-o", "copy")
    sw("check", "copy", "--against", "model")


def test_control_characters_in_names_do_not_reach_the_terminal():
    save("model.safetensors", {"a\x1b[2J\x9b": np.zeros(1)})
    assert "a\\u001b[2J\\u009b" in sw("inspect", "model.safetensors").stdout
    assert sw_json("inspect", "model.safetensors")["tensors"][0]["name"] == "a\x1b[2J\x9b"


def test_file_endings_in_capitals_and_names_that_are_not_utf8():
    llama()
    shutil.copy("model/config.json", "CONFIG.JSON")
    shutil.copy("model/model.safetensors", "W.SAFETENSORS")
    assert sw_json("inspect", "CONFIG.JSON")["parameters"] == sw_json("inspect", "W.SAFETENSORS")["parameters"]
    raw = subprocess.run([SHARDWRIGHT, "inspect", b"./caf\xe9\x9b"], capture_output=True).stderr
    assert "caf\ufffd\n" in raw.decode()
