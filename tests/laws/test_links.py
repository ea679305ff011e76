"""No way in copies a side file from outside the model's folder, or its repository in the cache, unasked."""

import os
import shutil
from pathlib import Path

import pytest
from laws.folders import convert, link, pickled, put
from support import DATA, all_raw, contents, llama, refused, sw, write

SECRET = b"a private key"


@pytest.fixture
def secret():
    put(".", {"home/id_rsa": SECRET.decode()})
    return Path("home/id_rsa").resolve()


def way_in(kind):
    """The folder that will get the link, and the command's arguments."""
    tensors = llama()
    if kind in ("native", "dcp", "megatron"):
        sw("split", "model", "--format", kind, "-o", "saved", "--no-sync")
        return "saved", ["saved"]
    if kind == "recorded":
        write("model/tokenizer.model", SECRET.decode())
        sw("split", "model", "-o", "saved", "--no-sync")
        os.remove("saved/tokenizer.model")
        return "saved", ["saved"]
    if kind == "step":
        shutil.copytree("model", "run/checkpoint-5")
        return "run/checkpoint-5", ["run"]
    if kind == "verl":
        shutil.copytree(DATA / "formats/torch/verl", "run")
        return "run/global_step_3/actor/huggingface", ["run"]
    if kind == "base":
        pickled("trained/weights.pt", tensors)
        return "model", ["trained", "--base", "model"]
    if kind == "adapter":
        shutil.copytree(DATA / "llama_lora", "adapter")
        return "adapter", [DATA / "llama", "--adapter", "adapter"]
    return "model", ["model/model.safetensors" if kind == "file" else "model"]


@pytest.mark.parametrize(
    "kind", ["folder", "file", "native", "recorded", "dcp", "megatron", "step", "verl", "base", "adapter"]
)
def test_a_link_out_of_the_folder_stops_the_job(kind, secret):
    folder, arguments = way_in(kind)
    link(f"{folder}/tokenizer.model", secret)
    refused("merge", *arguments, "-o", "out", says=["tokenizer.model", str(secret), "--follow-links", "--drop"])
    assert not Path("out").exists()
    assert SECRET not in convert(*arguments, "--drop", "tokenizer.model")[0].values()
    assert convert(*arguments, "--follow-links", out="trusted")[0]["tokenizer.model"] == SECRET


@pytest.mark.parametrize(("saved", "ending"), [("samples/dcp_nested", ".distcp"), ("sat/llama", ".json")])
def test_a_trainers_file_whose_bytes_are_carried_over_may_not_lead_out(saved, ending):
    shutil.copytree(DATA / "formats" / saved, "saved")
    for path in list(Path("saved").glob(f"*{ending}")):
        link(path, path.rename(path.name).resolve())
    refused("split", "saved", "-o", "out", says=[ending, "outside", "--follow-links"])
    sw("split", "saved", "--follow-links", "-o", "out", "--no-sync")


def test_weights_may_lie_on_another_disk():
    llama()
    link("model/model.safetensors", Path(shutil.move("model/model.safetensors", "big")).resolve())
    convert("model")
    assert all_raw("out") == all_raw("model")


def test_a_linked_config_is_read_and_not_copied():
    llama()
    link("model/config.json", Path(shutil.move("model/config.json", "private.json")).resolve())
    assert "llama" in sw("inspect", "model").stdout
    refused("merge", "model", "-o", "out", says=["config.json", "private.json"])
    assert "config.json" not in convert("model", "--drop", "config.json")[0]


def test_a_linked_tokenizer_folder_stops_the_job(secret):
    llama()
    link("model/tokenizer", secret.parent)
    link("model/data", secret.parent)
    refused("merge", "model", "-o", "out", says=["tokenizer/", "--follow-links"])
    carried, left_out = convert("model", "--follow-links")
    assert carried["tokenizer/id_rsa"] == SECRET and left_out.keys() == {"data/"}
    assert SECRET not in convert("model", "--drop", "tokenizer/", out="without")[0].values()


def test_a_linked_step_is_outside_the_run():
    llama("elsewhere")
    link("run/checkpoint-5", "../elsewhere")
    refused("merge", "run", "-o", "out", says=["config.json", "outside"])
    assert "config.json" in convert("run/checkpoint-5")[0]


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer", "LICENSE"])
@pytest.mark.parametrize("flags", [[], ["--follow-links"]])
def test_a_dangling_link_stops_the_job(name, flags):
    llama()
    link(f"model/{name}", "../gone")
    link("model/wandb", "../gone")
    refused("merge", "model", *flags, "-o", "out", says=[name, "../gone", "not there"])
    assert convert("model", *flags, "--drop", name)[0].keys() == {"config.json", "model.safetensors"}


def test_links_within_the_folder_are_followed_unless_they_lead_to_what_is_hidden():
    llama("run/checkpoint-5")
    put("run", {"shared/vocab.txt": "words", ".env": SECRET.decode()})
    link("run/checkpoint-5/tokenizer", "../shared")
    link("run/checkpoint-5/vocab.txt", "../shared/vocab.txt")
    carried = convert("run")[0]
    assert carried["vocab.txt"] == carried["tokenizer/vocab.txt"] == b"words"
    link("run/checkpoint-5/README.md", "../.env")
    refused("merge", "run", "-o", "again", says=["README.md", "hidden"])


def test_a_folder_that_holds_itself_ends():
    llama()
    link("model/tokenizer/again", ".")
    refused("merge", "model", "-o", "out", says=["tokenizer/again/", "holds itself"])


def cached(repository="hub/models--org--name"):
    """Lays a model out as huggingface_hub does."""
    llama()
    put("model", ["tokenizer/vocab.txt"])
    put(repository, {"refs/main": "abc"})
    os.mkdir(f"{repository}/blobs")
    for number, (name, data) in enumerate(contents("model").items()):
        Path(f"{repository}/blobs/{number}").write_bytes(data)
        link(f"{repository}/snapshots/abc/{name}", "../" * (2 + name.count("/")) + f"blobs/{number}")
    return Path(repository, "snapshots/abc")


def test_the_caches_own_links_are_followed_into_its_shared_store():
    snapshot = cached()
    put("hub/blobs", {".huggingface-shared-blobs": "1\n", f"ab/{'ab' * 32}": "pieces"})
    link("hub/models--org--name/blobs/shared", f"../../blobs/ab/{'ab' * 32}")
    link(snapshot / "tokenizer.model", "../../blobs/shared")
    carried = convert("org/name", env={"HF_HUB_CACHE": "hub"})[0]
    assert carried.keys() == {*contents("model"), "tokenizer.model"} and carried["tokenizer.model"] == b"pieces"


@pytest.mark.parametrize(
    "target", ["../../../models--org--private/blobs/1", "../../../blobs/ab/1", "../../blobs/relay", "../../../token"]
)
def test_a_snapshot_reaches_only_its_own_repository(target, secret):
    snapshot = cached()
    put("hub", ["models--org--private/blobs/1", "blobs/ab/1", "blobs/.huggingface-shared-blobs", "token"])
    link("hub/models--org--name/blobs/relay", secret)
    link(snapshot / "tokenizer.model", target)
    refused("merge", snapshot, "-o", "out", says=["tokenizer.model", "outside"])


def test_a_folder_called_blobs_is_not_the_cache():
    refused("merge", cached("upload"), "-o", "out", says=["outside the model's folder"])
