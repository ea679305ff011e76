"""The ranks of two jobs never read as one model, in any format."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from faulting import KILL, NFS, calls_of, each_of, finish, start
from support import all_raw, contents, llama, merges_to, refused, save, sw, write

FORMATS = ["native", "vllm", "sglang", "dcp", "dcp-safetensors", "megatron"]


@pytest.fixture(autouse=True)
def models(in_empty_folder):
    llama()
    llama("other", change=lambda tensors: tensors.update({name: -values for name, values in tensors.items()}))


def split(model, name, ranks=None, *flags, out="out", tp=2):
    only = () if ranks is None else ("--only-ranks", ranks)
    return ("split", model, "--tp", tp, "--format", name, *only, "-o", out, "--no-sync", *flags)


@pytest.mark.parametrize("name", FORMATS)
def test_a_second_jobs_ranks_are_refused_and_a_second_machines_are_not(name):
    sw(*split("model", name, 0))
    before = contents("out")
    refused(*split("other", name, 1), says=["another job's files", "--force"])
    refused(*split("model", name, 1, "--dtype", "bf16"), says=["another job's files"])
    assert contents("out") == before
    sw(*split(shutil.copytree("model", "its own copy"), name, 1))
    sw(*split("model", name, out="whole"))
    assert contents("out") == contents("whole")


@pytest.mark.parametrize("name", [*FORMATS, "sat"])
def test_a_mix_that_was_copied_together_is_found(name):
    sw(*split("model", name))
    sw(*split("other", name, 1, out="second"))
    for path in Path("second").rglob("*"):
        if path.suffix in (".safetensors", ".distcp", ".pt") and path.name != "common.pt":
            shutil.copy(path, "out" / path.relative_to("second"))
    refused("check", "out", says=["another job wrote"])
    refused("merge", "out", "-o", "mixed", says=["another job wrote"])


def test_ranks_that_no_index_vouches_for_are_another_jobs():
    sw(*split("model", "vllm", 0))
    os.remove("out/.shardwright-job")
    refused(*split("other", "vllm", 1), says=["another job's files"])


@pytest.mark.parametrize("name", FORMATS)
def test_forcing_rank_by_rank_leaves_no_mix_and_keeps_the_old_until_the_new_is_whole(name):
    write("other/tokenizer.json", "{}")
    sw(*split("other", name, tp=4 if name == "native" else 2))
    old = contents("out")
    sw(*split("model", name, 1, "--force"))
    (aside,) = Path("out").glob(".replaced-*")
    assert contents(aside) == old
    sw("merge", "out", "-o", "mixed", status=2)
    sw(*split("model", name, 0, "--force"))
    sw(*split("model", name, out="whole"))
    assert contents("out") == contents("whole")


def test_forcing_one_rank_of_the_same_job_keeps_the_others_and_the_users_files():
    sw(*split("model", "vllm"))
    write("out/notes.txt", "mine")
    before = contents("out")
    sw(*split("model", "vllm", 1, "--force"))
    assert contents("out") == before
    write("out/optimizer.pt", "the trainer's")
    sw(*split("other", "vllm", "0-1", "--force"))
    assert contents("out").keys() == {*before, "optimizer.pt"}


@pytest.mark.parametrize("name", [*FORMATS, "sat"])
def test_the_users_files_and_folders_make_no_training_run(name):
    sw(*split("model", name))
    for file in ("mine.safetensors", "expected/reference.safetensors"):
        save(f"out/{file}", {"mine": np.ones(2, np.float32)})
    os.mkdir("out/2024")
    write("out/2024/notes.txt", "mine")
    before = contents("out")
    sw(*split("model", name, 1, "--force"))
    assert contents("out") == before
    sw(*split("other", name, "0-1", "--force"))
    assert contents("out").keys() == before.keys() and contents("out") != before


def test_forcing_rank_by_rank_does_not_replace_a_runs_final_model():
    llama("out")
    llama("out/checkpoint-5")
    before = contents("out")
    refused(*split("model", "native", "0-1", "--force"), says=["training run", "checkpoint-5/"])
    assert contents("out") == before


@pytest.mark.parametrize("extra", ["adapter_model.safetensors", "model-mtp.safetensors", "consolidated.safetensors"])
def test_no_weights_of_the_old_model_stay_beside_the_new(extra):
    llama("out")
    save(f"out/{extra}", {"further.weight": np.ones(2, np.float32)})
    before = contents("out")
    refused(*split("other", "vllm", "0-1", "--force"), says=[extra, "move those out"])
    assert contents("out") == before
    os.rename(f"out/{extra}", extra)
    sw(*split("other", "vllm", "0-1", "--force"))
    assert merges_to("out", "other")


def test_a_machine_that_keeps_its_own_ranks_keeps_no_old_ones():
    sw(*split("other", "vllm", 1))
    sw(*split("model", "vllm", 1, "--force"))
    sw(*split("model", "vllm", 1, out="fresh"))
    assert contents("out") == contents("fresh")


@pytest.mark.parametrize("habits", ["slow", f"slow,{NFS},no_locks"])
def test_machines_force_one_folder_at_once(habits):
    sw(*split("other", "dcp", tp=4, out="old"))
    sw(*split("model", "dcp", tp=4, out="whole"))
    for _ in each_of(3):
        shutil.copytree("old", "out")
        machines = [start(split("model", "dcp", rank, "--force", tp=4), habits=habits) for rank in range(4)]
        results = [finish(machine) for machine in machines]
        assert all(status == 0 for status, _ in results), results
        assert contents("out") == contents("whole")
        shutil.rmtree("out")


def test_a_kill_while_forcing_leaves_no_mix():
    sw(*split("other", "vllm", out="old"))
    command = split("model", "vllm", "0-1", "--force")
    shutil.copytree("old", "out")
    renames = sum(kind == "rename" for kind, _ in calls_of(command))
    for number in each_of(renames):
        shutil.rmtree("out")
        shutil.copytree("old", "out")
        assert finish(start(command, fault=f"rename:{number}:{KILL}"))[0] == KILL
        is_old = {path.read_bytes() == Path("old", path.name).read_bytes() for path in Path("out").glob("model-*")}
        assert len(is_old) < 2
        assert set(contents("old").values()) <= set(contents("out").values())
        sw(*command)
        assert sorted(os.listdir("out")) == sorted(os.listdir("old"))
    assert merges_to("out") and all_raw("merged") != all_raw("other")
