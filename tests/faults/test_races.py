"""Other programs at work on the source, or on the output, while a job runs."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from faulting import NFS, Job, calls_of, each_of, finish, leftovers, paused, start
from support import DATA, contents, flip, llama, offset_of, refused, sw, write

WEIGHTS = "model/model.safetensors"


def rewrite_in_place():
    before = os.stat(WEIGHTS)
    with open(WEIGHTS, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\1\2\3\4")
    os.utime(WEIGHTS, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "shrinks": lambda: os.truncate(WEIGHTS, 20_000),
    "grows": lambda: os.truncate(WEIGHTS, 2_000_000),
    "is rewritten under its old date": rewrite_in_place,
    "is replaced": lambda: os.replace(shutil.copy2(WEIGHTS, "copy"), WEIGHTS),
    "is removed": lambda: os.remove(WEIGHTS),
    "gets another config": lambda: write("model/config.json", Path("model/config.json").read_text() + " "),
}


@pytest.mark.parametrize("at", ["mkdir:1", "write:3", "write:12"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_source_that_changes(change, at):
    job = Job("split", "--threads", 1, "--force")
    shutil.copytree("old", "out")
    with paused(job.command, at) as process:
        CHANGES[change]()
    status, message = finish(process)
    assert status == 2
    assert "model/" in message and any(words in message for words in ("changed while", "No such file")), message
    assert contents("out") == contents("old")
    assert not leftovers()
    for name, data in job.sources["model"].items():
        Path("model", name).write_bytes(data)
    sw(*job.command)
    assert contents("out") == job.new


@pytest.mark.parametrize("command", [("check", "model"), ("verify", "model", "--tp", 2)])
def test_no_verdict_is_given_on_a_source_that_changed(command):
    llama()
    command = (*command, "--threads", 1)
    with paused(command, f"read:{len(calls_of(command)) - 3}") as process:
        rewrite_in_place()
    status, message = finish(process)
    assert (status, "changed while it was being read" in message) == (2, True)


def test_an_adapter_that_changes():
    shutil.copytree(DATA / "llama_lora", "adapter")
    with paused(("merge", DATA / "llama", "--adapter", "adapter", "-o", "out"), "write:2") as process:
        flip("adapter/adapter_model.safetensors", -1)
    assert "adapter_model.safetensors changed" in finish(process)[1]
    assert not Path("out").exists()


def test_a_log_beside_the_weights_may_grow():
    job = Job("split")
    write("model/train.log", "step 1\n")
    with paused(job.command, "write:12") as process:
        write("model/train.log", "step 1\nstep 2\n")
    assert finish(process)[0] == 0
    sw("check", "out", "--against", "model")


@pytest.mark.parametrize("at", ["allocate:1", "write:9", "sync:1", "rename:1"])
def test_a_second_job_is_turned_away(at):
    job = Job("overwrite")
    with paused(job.command, at) as process:
        refused(*job.command, says=["another job is writing"])
        refused("split", "model", "-o", "out", "--force", says=["another job is writing"])
    assert finish(process)[0] == 0
    assert contents("out") == job.new


@pytest.mark.parametrize("second", ["the same job", "another"])
@pytest.mark.usefixtures("slow")
def test_without_locks_the_later_of_two_jobs_wins_and_the_earlier_fails(second):
    job = Job("overwrite", "--threads", 1)
    other = job.command if second == "the same job" else ("split", "model", "--tp", 4, "-o", "out", "--force")
    expected = job.new if second == "the same job" else job.sources["ranks"]
    kinds = [kind for kind, _ in calls_of(job.command, habits="no_locks") if kind != "read"]
    for number in each_of(kinds.index("rename") + 1, kinds.index("allocate") + 1):
        job.reset()
        with paused(job.command, f"any:{number}", habits="no_locks") as first:
            # The first goes on while the second is writing.
            with paused(other, "write:3", habits="no_locks") as later:
                first.send_signal(signal.SIGCONT)
                assert finish(first)[0] == 2
                assert contents("out") == job.old
            assert finish(later)[0] == 0
        assert contents("out") == expected
        assert not leftovers()


def test_an_output_that_appears_meanwhile_is_not_replaced():
    job = Job("split")
    with paused(job.command, "write:9") as process:
        shutil.copytree("old", "out")
    assert finish(process)[0] == 2
    assert contents("out") == contents("old")


def test_leftovers_that_are_removed_meanwhile():
    job = Job("split")
    with paused(job.command, "write:9") as process:
        shutil.rmtree(".out.partial")
    assert finish(process)[0] == 2
    assert not Path("out").exists()
    job.require_recovery()


@pytest.mark.parametrize("habits", ["slow", f"slow,{NFS}", f"slow,{NFS},no_locks,no_link"])
def test_eight_machines_fill_one_folder_at_once(habits):
    llama()
    command = ("split", "model", "--tp", 4, "--pp", 2, "--fsdp", 2)
    sw(*command, "-o", "whole")
    for _ in each_of(5):
        shares = [f"{rank},{15 - rank}" for rank in range(8)]
        machines = [start((*command, "-o", "out", "--only-ranks", share), habits=habits) for share in shares]
        results = [finish(machine) for machine in machines]
        assert all(status == 0 for status, _ in results), results
        assert contents("out") == contents("whole")
        assert not leftovers()
        shutil.rmtree("out")


@pytest.mark.parametrize("habits", ["", NFS])
def test_of_two_machines_with_other_weights_one_is_refused(habits):
    llama()
    shutil.copytree("model", "newer")
    flip("newer/model.safetensors", offset_of(WEIGHTS, "lm_head.weight"))
    with paused(("split", "newer", "--tp", 2, "-o", "out", "--only-ranks", 0), "rename:1", habits=habits) as process:
        sw("split", "model", "--tp", 2, "-o", "out", "--only-ranks", 1)
    status, message = finish(process)
    assert (status, "another job's files" in message) == (2, True)
    sw("split", "model", "--tp", 2, "-o", "out", "--only-ranks", 0)
    sw("check", "out", "--against", "model")


def test_only_ranks_replaces_no_file_of_the_users():
    llama()
    os.mkdir("out")
    write("out/config.json", "mine")
    refused("split", "model", "--tp", 2, "-o", "out", "--only-ranks", 0, says=["config.json differs"])
    assert contents("out") == {"config.json": b"mine"}


def test_the_hidden_folder_is_no_way_to_harm_other_files():
    llama(".out.partial/job-1/old")
    refused("split", ".out.partial/job-1/old", "-o", "out", says=["which writing clears"])
    os.rename(".out.partial", "elsewhere")
    os.symlink("elsewhere", ".out.partial")
    before = contents("elsewhere")
    refused("split", DATA / "llama", "-o", "out", says=["it is a link"])
    assert contents("elsewhere") == before
