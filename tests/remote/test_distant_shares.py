"""`--only-ranks` from the Hub and from S3: what is fetched, and which jobs count as one."""

import json
import os
import shutil
from pathlib import Path

import hub_server
import numpy as np
import pytest
from archives import Storage, View, tensor, torch_save
from faulting import KILL, calls_of, finish, start
from quantise import quantise, resized
from support import DATA, all_raw, contents, flip, llama, load, load_raw, merges_to, refused, sw, sw_json, write


def negated(tensors):
    tensors["model.norm.weight"] *= -1


def job_in(folder):
    return json.loads(Path(folder, "shardwright.json").read_text())["job"]


def cut(source, ranks, *flags, out="out"):
    return ("split", source, *flags, "--only-ranks", ranks, "-o", out, "--no-sync")


@pytest.fixture
def stand_in(monkeypatch):
    with hub_server.serving() as hub:
        for name, value in hub.environment.items():
            monkeypatch.setenv(name, value)
        yield hub


@pytest.fixture(params=["hub", "s3"])
def storage(request):
    """How to publish a folder, at the same address each time, and how many bytes have been fetched."""
    if request.param == "hub":
        hub = request.getfixturevalue("stand_in")
        return (lambda folder: hub.add("org/name", folder)), hub.sent
    s3 = request.getfixturevalue("s3")
    return (lambda folder: s3.upload(folder, "model")), lambda: s3.proxy.bytes_down


def test_one_stage_of_four_fetches_only_that_stage(storage):
    publish, fetched = storage
    llama(layers=8, hidden=128, head_dim=32, width=512, vocab=1024)
    source = publish("model")
    sw("split", "model", "--pp", 4, "-o", "whole", "--no-sync")
    for stage in (2, 0):
        before, name = fetched(), f"rank-0000{stage}.safetensors"
        sw(*cut(source, stage, "--pp", 4))
        assert fetched() - before <= 1.05 * os.path.getsize(f"out/{name}")
        assert load_raw(f"out/{name}") == load_raw(f"whole/{name}")


def test_other_weights_at_the_same_address_are_another_job(storage):
    publish, _ = storage
    llama()
    llama("later", change=negated)
    sw(*cut(publish("model"), 0, "--tp", 2))
    refused(*cut(publish("later"), 1, "--tp", 2), says=["another job's files"])
    sw(*cut(publish("model"), 1, "--tp", 2))
    assert merges_to("out")


def test_a_lost_rank_of_a_job_from_a_local_copy_is_written_again(storage):
    llama()
    sw("split", "model", "--tp", 2, "-o", "out", "--no-sync")
    whole = contents("out")
    os.remove("out/rank-00001.safetensors")
    sw(*cut(storage[0]("model"), 1, "--tp", 2, "--force"))
    assert contents("out") == whole


def test_a_branch_and_its_commit_are_one_job_and_a_local_adapter_counts_by_its_contents(stand_in):
    source, lora = stand_in.add("org/name", DATA / "llama"), DATA / "llama_lora"
    (commit,) = stand_in.repositories["org/name"].commits
    sw(*cut(source, 0, "--tp", 2, "--adapter", lora))
    copy = Path(shutil.copytree(lora, "copy"))
    sw(*cut(f"{source}@{commit}", 1, "--tp", 2, "--adapter", copy, out="other"))
    assert job_in("other") == job_in("out")
    weights = copy / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    refused(*cut(source, 1, "--tp", 2, "--adapter", copy), says=["another job's files"])


def test_a_native_checkpoint_is_one_source_in_a_folder_and_in_a_bucket(s3):
    llama()
    sw("split", "model", "--pp", 2, "-o", "native", "--no-sync")
    for rank, source in enumerate(("native", s3.upload("native", "run"))):
        assert "whole source" not in sw(*cut(source, rank, "--tp", 2, out=s3.url("out"))).stderr
    sw("merge", s3.url("out"), "-o", "merged", "--no-sync")
    assert all_raw("merged") == all_raw("model")


def test_a_lost_rank_in_a_bucket_is_written_again(s3):
    llama()
    source = s3.upload("model", "model")
    sw("split", source, "--tp", 2, "-o", s3.url("out"))
    whole = s3.contents("out")
    s3.delete("out/rank-00001.safetensors")
    sw(*cut(source, 1, "--tp", 2, "--force", out=s3.url("out")))
    assert s3.contents("out") == whole


def test_columns_under_a_checksum_are_fetched_once_and_leave_no_slivers(s3):
    llama(layers=1, width=65536)
    sw("split", "model", "-o", "native", "--no-sync")
    sw(*cut(s3.upload("native", "run"), 1, "--tp", 4))
    sizes = [one.bytes_down for one in s3.proxy.log if one.path.endswith(".safetensors")]
    assert sum(sizes) < 1.05 * os.path.getsize("native/rank-00000.safetensors")
    assert not [size for size in sizes if size == 65536 * 3]


def test_a_side_file_that_decides_the_values_and_is_left_out_is_part_of_the_job(s3):
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 16}
    quantise(*resized(DATA / "llama", {}), gptq, lambda name: name.endswith("proj.weight"))
    shutil.copy("plain/config.json", "packed")
    for form in ("gptq", "gptq_v2"):
        write("packed/quantize_config.json", json.dumps(gptq | {"checkpoint_format": form}))
        sw(*cut(s3.upload("packed", "model"), 0, "--tp", 2, "--dequantise", out=form))
    assert load_raw("gptq/rank-00000.safetensors") != load_raw("gptq_v2/rank-00000.safetensors")
    assert job_in("gptq") != job_in("gptq_v2")


def writes_of(job):
    """Leaves the output as `expected`."""
    writes = sum(kind == "write" for kind, _ in calls_of(job))
    os.rename("out", "expected")
    return writes


def kill(job, at):
    assert finish(start(job, fault=f"write:{at}:{KILL}"))[0] == KILL


def test_a_resumed_share_verifies_the_stack_that_its_experts_are_slices_of(stand_in):
    sw("merge", DATA / "glm4_moe", "--dtype", "f32", "-o", "model", "--no-sync")
    apart = load("model/model.safetensors")
    state = {name: values for name, values in apart.items() if ".experts." not in name}
    for prefix in sorted({name.split(".experts.")[0] + ".experts" for name in apart.keys() - state.keys()}):
        gate, up, down = (
            np.stack([apart[f"{prefix}.{e}.{kind}_proj.weight"] for e in range(8)]) for kind in ("gate", "up", "down")
        )
        state |= {f"{prefix}.gate_up_proj": np.concatenate([gate, up], 1), f"{prefix}.down_proj": down}
    os.remove("model/model.safetensors")
    path = Path(torch_save("model/pytorch_model.bin", {name: tensor(values) for name, values in state.items()}))
    job = cut(stand_in.add("org/name", "model"), 0, "--ep", 2, "--threads", 1)
    writes = writes_of(job)
    expert = "model.layers.1.mlp.experts.0.down_proj.weight"
    assert expert in load_raw("expected/rank-00000.safetensors")
    flip(path, path.read_bytes().index(apart[expert].tobytes()))
    stand_in.add("org/name", "model")
    kill(job, writes * 3 // 4)
    refused(*job, says=["layers.1", "the checksum fails"])


@pytest.mark.parametrize(("is_flat", "most"), [(True, 1.1), (False, 0.6)])
def test_a_resumed_share_fetches_only_the_records_that_it_left_open(stand_in, is_flat, most):
    llama(layers=8, hidden=128, head_dim=32, width=512, vocab=128)
    state = {}
    for name, values in load("model/model.safetensors").items():
        strides = [step // values.itemsize for step in values.strides]
        # As in a flat buffer, the record has more than the tensor.
        state[name] = View(Storage(np.append(values, 0)), 0, values.shape, strides) if is_flat else tensor(values)
    os.remove("model/model.safetensors")
    torch_save("model/pytorch_model.bin", state)
    job = cut(stand_in.add("org/name", "model"), 1, "--pp", 4, "--threads", 1)
    writes = writes_of(job)
    share = stand_in.sent()
    kill(job, writes * 3 // 4)
    before = stand_in.sent()
    assert sw_json(*job)["resumed_bytes"] > 0
    assert stand_in.sent() - before < most * share
    assert contents("out") == contents("expected")
