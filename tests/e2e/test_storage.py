"""Checkpoints in a storage that a plugin serves. The same job on local files gives the expected bytes."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from e2e.test_mpi import mpirun
from e2e.test_mpi import pytestmark as needs_mpi
from support import (
    BUILD,
    DATA,
    SANITIZED,
    all_raw,
    contents,
    distinct,
    flip,
    llama,
    load,
    offset_of,
    refused,
    same,
    save,
    sw,
    sw_json,
    write,
)


@pytest.fixture(autouse=True)
def box(monkeypatch, in_empty_folder):
    Path("store").mkdir()
    monkeypatch.setenv("BOX", str(Path("store").resolve()))
    monkeypatch.setenv("SHARDWRIGHT_PLUGIN_PATH", str(BUILD / "tests/box.so"))


def upload(folder, place):
    for name, data in contents(folder).items():
        Path("store", f"{place}/{name}".replace("/", "%")).write_bytes(data)
    return f"box://{place}"


def objects(place):
    start = place.replace("/", "%") + "%"
    return {
        key[len(start) :].replace("%", "/"): data for key, data in contents("store").items() if key.startswith(start)
    }


def test_split_merge_and_check():
    llama()
    write("model/tokenizer.json", "{}")
    Path("model/tokenizer").mkdir()
    write("model/tokenizer/vocab.txt", "a")
    write("model/train.log", "loss")
    source = upload("model", "bucket/model")
    result = sw_json("split", source, "--tp", 2, "--pp", 2, "-o", "box://bucket/cut")
    assert result["account"] == sw_json("split", "model", "--tp", 2, "--pp", 2, "-o", "cut")["account"]
    assert [entry["name"] for entry in result["account"]["left_out"]] == ["train.log"]
    assert objects("bucket/cut") == contents("cut")

    sw("merge", "box://bucket/cut/", "-o", "box://other/whole")
    sw("merge", "box://other/whole", "-o", "back")
    assert all_raw("back") == all_raw("model")
    assert "equals" in sw("check", "box://other/whole", "--against", source).stdout
    assert "agrees" in sw("verify", "box://bucket/cut", "--against", "model").stdout
    assert sw_json("inspect", "box://bucket/cut")["path"] == "box://bucket/cut"
    assert objects("uploads") == {}
    assert sorted(os.listdir()) == ["back", "cut", "model", "store"]


@pytest.mark.parametrize(
    "sample",
    ["megatron/llama/dist", "megatron/llama/legacy", "deepspeed/zero3", "sat/llama", "samples/dcp_nested",
     "samples/dcp_safetensors", "torch/verl"],
)  # fmt: skip
def test_trainers_formats_are_read_there(sample):
    expected = sw_json("merge", DATA / "formats" / sample, "--assume-complete", "-o", "local")
    result = sw_json("merge", upload(DATA / "formats" / sample, "runs/a"), "--assume-complete", "-o", "remote")
    assert contents("remote") == contents("local")
    assert result["account"] == expected["account"]


@pytest.mark.parametrize("name", ["dcp", "dcp-safetensors", "megatron", "sat", "vllm"])
def test_trainers_formats_are_written_there(name):
    for output in ("local", "box://runs/a"):
        sw("split", DATA / "llama", "--tp", 2, "--format", name, "--no-sync", "-o", output)
    assert objects("runs/a") == contents("local")
    sw("check", "box://runs/a", "--against", DATA / "llama")


def test_an_adapter_finds_its_base_beside_it():
    base, adapter = upload(DATA / "llama", "m/llama"), upload(DATA / "llama_lora", "m/lora")
    sw("merge", base, "--adapter", adapter, "-o", "remote")
    sw("merge", DATA / "llama", "--adapter", DATA / "llama_lora", "-o", "local")
    assert contents("remote") == contents("local")
    assert "the adapter's base model is box://m/llama" in sw("plan", adapter, "--tp", 2).stderr
    refused("split", adapter, "-o", base, "--force", says=["box://m/llama"])


def test_the_guards_hold_there():
    llama()
    source = upload("model", "bucket/model")
    sw("split", source, "--tp", 2, "-o", "box://bucket/out")
    before = contents("store")
    refused("merge", source, "-o", source, "--force", says=["it is the source"])
    refused("merge", source, "-o", "box://bucket/x/../model/in", says=["it lies inside the source"])
    refused("merge", source, "-o", "box://bucket", "--force", says=["it contains the source"])
    refused("merge", source, "-o", "box://bucket/out", says=["box://bucket/out already exists", "--force"])
    assert contents("store") == before

    write("store/bucket%out%notes.txt", "mine")
    refused("merge", source, "-o", "box://bucket/out", "--force", says=["would delete notes.txt", "box://bucket/out-2"])
    os.remove("store/bucket%out%notes.txt")
    sw("merge", source, "-o", "box://bucket/out", "--force")
    assert sorted(objects("bucket/out")) == ["config.json", "model.safetensors"]


def test_a_damaged_or_changing_source_leaves_no_output():
    llama()
    sw("split", "model", "--tp", 2, "-o", "box://b/cut")
    rank = "store/b%cut%rank-00001.safetensors"
    touching = {"BOX_TOUCH": rank}
    refused(
        "merge", "box://b/cut", "-o", "box://b/out", env=touching, says=["box://b/cut/rank-00001.safetensors changed"]
    )
    flip(rank, offset_of(rank, "lm_head.weight"))
    refused("merge", "box://b/cut", "-o", "box://b/out", says=["checksum fails in box://b/cut/rank-00001.safetensors"])
    assert "lm_head.weight" in sw("check", "box://b/cut", status=1).stdout
    assert objects("b/out") == objects("uploads") == {}


def test_what_a_storage_cannot_do_is_refused():
    llama()
    upload("model", "b/model")
    sw("merge", "shelf://b/model", "-o", "out")
    refused("merge", "model", "-o", "shelf://b/out", says=["read but not written"])
    refused("inspect", "box://b/none", says=["cannot find the model box://b/none"])
    refused("inspect", "gs://b/model", says=["no plugin serves the scheme `gs`"])
    refused("plan", "model", "--report", "box://b/plan.html", says=["only checkpoints can lie in a storage"])


def test_a_job_knows_before_its_first_step_that_a_scheme_is_not_served():
    llama()
    steps = '{ command = "split", output.path = "first" }, { command = "merge", output.path = "gs://b/out" }'
    refused("run", write("job.toml", f'model = "model"\nsteps = [{steps}]'), says=["no plugin serves the scheme `gs`"])
    assert not Path("first").exists()
    sw("run", write("job.toml", f'model = "model"\nsteps = [{steps.replace("gs:", "box:")}, "check"]'))
    assert json.loads(objects("b/out")["config.json"])["model_type"] == "llama"


def test_machines_add_their_own_ranks():
    llama()
    sw("split", "model", "--tp", 2, "-o", "local")
    for rank in (1, 0):
        sw("split", "model", "--tp", 2, "--only-ranks", rank, "-o", "box://b/cut")
    assert objects("b/cut") == contents("local")


@needs_mpi[0]
@needs_mpi[1]
def test_several_processes_write_one_output():
    sw("split", DATA / "llama", "--tp", 2, "-o", "local")
    mpirun(2, "split", upload(DATA / "llama", "b/llama"), "--tp", 2, "-o", "box://b/cut")
    assert objects("b/cut") == contents("local")


@pytest.mark.skipif(SANITIZED, reason="Python is not built with sanitizers")
def test_a_ranks_columns_are_asked_for_at_once(monkeypatch):
    import shardwright

    name = "model.layers.0.mlp.down_proj.weight"
    whole = llama(layers=1, width=1024)[name]
    monkeypatch.setenv("BOX_LOG", "requests")
    shards = shardwright.Shards(upload("model", "b/model"), tp=4)
    tensors = shards.load(1)
    assert same(np.from_dlpack(tensors[name]), whole[:, 256:512])
    assert str(len(whole)) in Path("requests").read_text().split()

    shards.save(1, tensors, "box://b/saved", tag="1")
    assert same(load("store/b%saved%rank-00001.safetensors")[name], whole[:, 256:512])


def test_a_format_that_takes_paths_is_asked_only_about_local_files():
    save("model.safetensors", distinct({"a": (2, 3)}))
    plugin = ("--plugin", BUILD / "tests/every_interface.so")
    sw("merge", "model.safetensors", "--format", "raw", "-o", "raw", *plugin)
    assert sw_json("inspect", "raw", *plugin)["format"] == "raw"
    refused("inspect", upload("raw", "b/raw"), *plugin, says=["box://b/raw is no checkpoint"])


def test_load_cannot_take_away_local_files_or_hugging_faces_folders():
    llama()
    write("model/tokenizer.json", "{}")
    bare = ("--config", write("job.toml", "plugins.load = []"))
    sw("merge", "model", "-o", "out", *bare)
    assert all_raw("out") == all_raw("model") and Path("out/tokenizer.json").exists()
    sw("merge", DATA / "llama_lora", "-o", "adapter", *bare)
    refused("merge", DATA / "llama_lora", "-o", "out", "--force", *bare, says=["cannot write an adapter"])
    refused("merge", "model", "--adapter", "out", "--family", "none", "-o", "x", *bare, says=["out is no adapter"])
