"""hf://, against a stand-in Hub: addresses, listings, tokens, and what is fetched."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hub_server import MODEL, as_json, header, is_read_as, serving, status
from support import ROOT, contents, flip, header_of, llama, refused, same, sw, sw_json, write


def other_model(folder):
    llama(folder, layers=1)
    return folder


def test_a_split_has_the_bytes_of_a_local_one_and_fetches_each_once(hub):
    llama(hidden=256, width=4096)
    write("model/tokenizer_config.json", "{}")
    hub.add("org/name", "model")
    hub.page_size = 1
    sw("split", MODEL, "--tp", 2, "-o", "distant", "--no-sync")
    sw("split", "model", "--tp", 2, "-o", "local", "--no-sync")
    assert contents("distant") == contents("local")
    assert hub.sent() <= 1.01 * sum(map(len, contents("model").values()))
    assert [len(hub.requests(kind)) for kind in ("info", "tree", "resolve")] == [1, 3, 3]
    assert len(hub.requests("small", "/config.json")) == 1
    assert len(hub.requests("cdn")) < 20
    assert len({request.port for request in hub.requests("tree")}) == 1


def test_a_plan_fetches_only_headers(hub):
    assert sw_json("plan", MODEL, "--tp", 2)["tensors"] == sw_json("plan", "model", "--tp", 2)["tensors"]
    assert hub.sent("cdn") <= header_of("model/model.safetensors")[1] + 4096
    assert len(hub.requests("cdn")) <= 2


def test_many_requests_are_in_flight(hub, slow):
    llama(hidden=256, width=4096)
    hub.add("org/name", "model")
    hub.delay = 0.05
    assert is_read_as(MODEL)
    assert hub.most_in_flight >= 4


@pytest.mark.parametrize(("ref", "typed"), [("v1.0", "v1.0"), ("refs/pr/1", "refs/pr/1"), ("a/b", "a%2Fb"), ("x", "")])
def test_a_revision_and_a_subfolder(hub, slow, ref, typed):
    hub.add("org/name", Path(other_model("top/a folder #1")).parent, ref)
    commit = hub.repositories["org/name"].refs[ref]
    assert is_read_as(f"{MODEL}@{typed or commit}/a folder #1/", "top/a folder #1")


@pytest.mark.parametrize("address", ["models/org/name", "datasets/org/set", "org/name/model.safetensors", "org/old"])
def test_other_forms_of_address(hub, slow, address):
    hub.add("datasets/org/set", "model")
    hub.renamed["org/old"] = "org/name"
    assert is_read_as(f"hf://{address}")


@pytest.mark.parametrize("address", ["gpt2", "org/name@", "org/na?me", "buckets/org/name", ""])
def test_a_malformed_address_is_refused_unasked(hub, address):
    refused("inspect", f"hf://{address}", says=["hf://ORG/NAME"])
    assert not hub.log


def test_an_output_is_refused_unasked(hub):
    refused("split", MODEL, "--tp", 2, "-o", "hf://org/new", says=["hf://org/new", "read but not written"])
    assert not hub.log


def test_a_bare_name_stays_in_the_cache(hub):
    refused("inspect", "org/name@a/b", env={"HF_HUB_CACHE": "cache"}, says=["hf://org/name@a%2Fb"])
    assert not hub.log


def test_offline(hub):
    refused("inspect", MODEL, env={"HF_HUB_OFFLINE": "1"}, says=["HF_HUB_OFFLINE", "without hf://"])
    assert not hub.log


def test_a_local_job_does_not_load_libcurl(hub):
    assert "libcurl" not in sw("inspect", "model", env={"LD_DEBUG": "files"}).stderr
    assert "libcurl" in sw("inspect", MODEL, env={"LD_DEBUG": "files"}).stderr


def test_a_branch_that_moves_is_read_at_its_first_commit(hub):
    hub.rule(lambda *_: hub.add("org/name", other_model("newer")) and None, "info", times=1)
    assert is_read_as(MODEL)


@pytest.mark.parametrize("name", ["X-Repo-Commit", "X-Linked-Etag", "X-Linked-Size"])
def test_a_file_that_is_not_the_listed_one_is_refused(hub, slow, name):
    hub.rule(header(name, "1" * 64), "resolve", "safetensors")
    refused("merge", MODEL, "-o", "merged", says=["model.safetensors changed while"])


def test_an_expired_address_is_resolved_again(hub):
    hub.rule(lambda *_: hub.expire(), "cdn", times=1)
    assert is_read_as(MODEL)
    assert len(hub.requests("resolve", "safetensors")) == 2


def test_addresses_that_never_work_are_given_up(hub, slow):
    hub.rule(status(403), "cdn")
    refused("inspect", MODEL, env={"SHARDWRIGHT_HTTP_ATTEMPTS": "3"}, says=["403", "3 attempts"])
    assert len(hub.requests("resolve", "safetensors")) == 2 + 3


def test_damage_is_found_in_a_distant_checkpoint(hub, slow):
    sw("split", "model", "--tp", 2, "-o", "cut", "--no-sync")
    sw("check", hub.add("org/cut", "cut"), "--against", MODEL)
    flip(next(Path("cut").glob("rank-*")), -1)
    refused("merge", hub.add("org/cut", "cut"), "-o", "merged", says=["damaged"])


def test_the_token_goes_only_to_the_hub(hub):
    assert is_read_as(hub.add("org/private", "model", private=True), env={"HF_TOKEN": f" {hub.token}\n"})
    assert hub.requests("cdn") and all(hub.token not in str(request) for request in hub.requests("cdn"))
    assert all(hub.token.encode() not in data for data in contents("merged").values())


@pytest.mark.parametrize(
    ("variable", "value", "file"),
    [
        ("HF_TOKEN_PATH", "$PLACE/secret", "secret"),
        ("HF_HOME", "~/hf", "hf/token"),
        ("XDG_CACHE_HOME", "caches", "caches/huggingface/token"),
        ("XDG_CACHE_HOME", "", ".cache/huggingface/token"),
        ("HUGGING_FACE_HUB_TOKEN", None, "unused"),
    ],
)
def test_where_a_token_is_found(hub, slow, variable, value, file):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    write(file, hub.token + "\n")
    env = {"HF_TOKEN_PATH": "", "HF_HOME": "", "HOME": os.getcwd(), "PLACE": os.getcwd()}
    env[variable] = hub.token if value is None else value
    address = hub.add("org/private", "model", private=True)
    sw("inspect", address, env=env)
    refused("inspect", address, env=env | {"HF_TOKEN": hub.other_token}, says=["came from HF_TOKEN"])
    refused("inspect", address, env=env | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "true"}, says=["DISABLE_IMPLICIT"])


@pytest.mark.parametrize(
    ("address", "token", "says"),
    [
        ("org/gated", "", ["is gated", "no token", "ask for access at http://127.0.0.1", "/org/gated", "HF_TOKEN"]),
        ("org/gated", "other", ["is gated", "came from HF_TOKEN"]),
        ("org/private", "", ["does not exist, or it is private", "hf auth login"]),
        ("org/missing", "other", ["does not exist", "check the name"]),
        ("org/name", "hf_stale", ["token is wrong or has expired", "hf auth login"]),
        ("org/name@v9", "", ["no such revision: v9", "branch, tag or commit"]),
        ("org/name/nothing", "", ["hf://org/name/nothing", "no such folder or file"]),
    ],
)
def test_a_refusal_says_what_to_do(hub, address, token, says):
    hub.add("org/gated", "model", gated=True)
    hub.add("org/private", "model", private=True)
    token = hub.other_token if token == "other" else token
    message = refused("inspect", f"hf://{address}", env={"HF_TOKEN": token}, says=says)
    assert not token or token not in message
    assert len(hub.log) <= 5


def test_a_bare_404_may_mean_the_revision(hub, slow):
    hub.rule(status(404))
    refused("inspect", f"{MODEL}@v9", says=["does not exist", "no such revision: v9"])


@pytest.mark.parametrize("name", ["../up.json", "/etc/x.json", "a/../../b", "a\0b", "a//b"])
def test_a_listed_name_cannot_lead_out(hub, slow, name):
    hub.rule(lambda _, reply: as_json([*json.loads(reply.body), {"type": "file", "path": name, "size": 1}]), "tree")
    refused("merge", MODEL, "-o", "merged", says=["could lead out"])


@pytest.mark.parametrize(("kind", "body"), [("info", b"<html>"), ("info", b"[]"), ("tree", b"{}")])
def test_a_server_that_is_no_hub(hub, slow, kind, body):
    hub.rule(status(200, body=body), kind)
    refused("inspect", MODEL, says=["HF_ENDPOINT is a Hub"])


def test_pages_are_asked_only_of_the_hub(hub, slow):
    hub.page_size = 1
    with serving() as other:
        hub.rule(header("Link", f'<{other.origin}/elsewhere?recursive=true&cursor=1>; rel="next"'), "tree", times=1)
        assert is_read_as(MODEL)
        assert not other.log


def test_a_listing_that_never_ends(hub, slow):
    hub.rule(header("Link", '<?cursor=0>; rel="next"'), "tree")
    refused("inspect", MODEL, says=["does not end"])


def test_a_mirror_below_a_path_that_lists_one_folder_at_a_time(slow):
    with serving("/mirror") as mirror:
        mirror.add("org/name", Path(other_model("top/a/b")).parents[1])
        mirror.is_recursive = False
        assert is_read_as(f"{MODEL}/a/b", "top/a/b", env=mirror.environment | {"HF_ENDPOINT": mirror.endpoint + "/"})


FORKING = """
import os, shardwright
shards = shardwright.Shards("hf://org/name", tp=2)
def read():
    return {name: bytes(tensor.bytes()) for name, tensor in shards.load(1).items()}
first = read()
child = os.fork()
if child == 0:
    os._exit(int(read() != first))
assert os.waitpid(child, 0)[1] == 0 and read() == first
"""


def test_a_forked_process_reads_on_connections_of_its_own(hub, slow):
    llama(hidden=256, width=4096)
    hub.add("org/name", "model")
    env = os.environ | {"PYTHONPATH": str(ROOT / "core/api/python")}
    subprocess.run([sys.executable, "-c", FORKING], env=env, check=True, timeout=120)
    assert len(hub.requests("resolve", "safetensors")) == 2


CLIENT = """
import sys
from huggingface_hub import HfApi, HfFileSystem, errors, snapshot_download
snapshot_download("org/old", revision="refs/pr/1", local_dir="copy", token=sys.argv[1])
assert HfFileSystem().cat_file("org/name/model.safetensors", 3, 9) == open("model/model.safetensors", "rb").read(9)[3:]
assert len(list(HfApi().list_repo_tree("org/name", recursive=True))) == 2
for name, revision, error in [
    ("org/gated", None, errors.GatedRepoError),
    ("org/missing", None, errors.RepositoryNotFoundError),
    ("org/name", "v9", errors.RevisionNotFoundError),
]:
    try:
        HfApi().hf_hub_download(name, "config.json", revision=revision, token=sys.argv[2])
    except error:
        continue
    sys.exit(f"{name} was not refused")
"""


def test_the_real_client_takes_the_stand_in_for_the_hub(hub, peers):
    hub.add("org/private", Path(other_model("top/below")).parent, "refs/pr/1", private=True)
    hub.add("org/gated", "model", gated=True)
    hub.renamed["org/old"], hub.page_size = "org/private", 1
    env = os.environ | {"HF_HOME": "home", "HF_HUB_CACHE": "home/hub", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([sys.executable, "-c", CLIENT, hub.token, hub.other_token], env=env, check=True, timeout=120)
    assert contents("copy/below") == contents("top/below")


def test_published_gpt2(gpt2):
    import shardwright
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    address = f"hf://{gpt2}"
    assert sw_json("plan", address, "--tp", 4)["tensors"] == sw_json("plan", gpt2, "--tp", 4)["tensors"]
    with safe_open(hf_hub_download(gpt2, "model.safetensors"), "numpy") as file:
        expected = file.get_tensor("h.3.mlp.c_proj.weight")[768:1536]
    shards = shardwright.Shards(address, tp=4)
    (name,) = (name for name in shards.of(1) if name.endswith("h.3.mlp.c_proj.weight"))
    found = np.zeros_like(expected)
    shards.load_into(1, {name: found})
    assert same(found, expected)


def test_a_token_in_the_address_is_not_shown(hub):
    done = sw("inspect", "hf://me:hf_password@org/name", status=2)
    assert "HF_TOKEN" in done.stderr and "hf_password" not in done.stderr
