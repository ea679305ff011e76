"""A disk that fails, fills up or lacks something gives an error, and nothing is lost."""

import errno
import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from faulting import NFS, Job, calls_of, disk, each_of, finish, leftovers, start
from support import DATA, SHARDWRIGHT, contents, refused, sw

JOBS = ["split", "merge", "overwrite", "only ranks"]
CODES = {"write": errno.EIO, "sync": errno.EIO, "rename": errno.EIO, "allocate": errno.ENOSPC, "mkdir": errno.EDQUOT}


@pytest.mark.parametrize("habits", ["", NFS])
@pytest.mark.parametrize("name", JOBS)
def test_each_call_failing_in_turn(name, habits, record_property):
    job = Job(name, "--threads", 1)
    counts = Counter(kind for kind, _ in calls_of(job.command, habits=habits))
    job.reset()
    for kind, code in CODES.items():
        assert counts[kind] > 0
        for number in each_of(counts[kind]):
            status, message = finish(start(job.command, habits=habits, fault=f"{kind}:{number}:{code}"))
            assert status == 2, (kind, number, message)
            assert os.strerror(code) in message
            job.require_no_harm(may_be_new=False)
            assert name == "only ranks" or (job.output() == job.old and not leftovers())
            job.require_recovery(habits=habits)
    record_property("faults", sum(counts[kind] for kind in CODES))


def test_each_read_failing_in_turn(record_property):
    job = Job("overwrite", "--threads", 1)
    sizes = [size for kind, size in calls_of(job.command) if kind == "read"]
    job.reset()
    # Those before are of the plugins' tags.
    first = sizes.index(os.path.getsize("ranks/shardwright.json"))
    for number in each_of(len(sizes), first + 1):
        status, message = finish(start(job.command, fault=f"read:{number}:{errno.EIO}"))
        assert (status, "Input/output error" in message) == (2, True), message
        assert job.output() == job.old
    job.require_no_harm()
    job.require_recovery()
    record_property("faults", len(sizes) - first)


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.usefixtures("slow")
def test_a_write_that_is_lost_until_its_file_is_closed(name, record_property):
    job = Job(name, "--threads", 1, "--no-sync")
    writes = sum(kind == "write" for kind, _ in calls_of(job.command))
    job.reset()
    noticed = 0
    for number in range(1, writes + 1):
        status, _ = finish(start(job.command, fault=f"write:{number}:0"))
        # The journal and the lock are no part of the output.
        assert (status, job.output()) in ((2, job.old), (0, job.new))
        noticed += status == 2
        job.reset()
    assert noticed >= len(job.new)
    record_property("faults", writes)


@pytest.mark.parametrize("name", ["split", "overwrite"])
def test_each_removal_failing_in_turn(name, record_property):
    job = Job(name, "--threads", 1)
    removals = sum(kind == "remove" for kind, _ in calls_of(job.command))
    job.reset()
    for number in each_of(removals):
        sw(*job.command, env=disk(fault=f"remove:{number}:{errno.EIO}"))
        assert job.output() == job.new
        job.require_recovery()
    record_property("faults", removals)


@pytest.mark.parametrize("habits", ["short", NFS, f"short,{NFS},no_link,no_locks"])
@pytest.mark.parametrize("name", JOBS)
def test_short_reads_and_writes_and_missing_features_change_no_byte(name, habits):
    job = Job(name)
    sw(*job.command, env=disk(habits=habits))
    assert contents("out") == job.new
    assert not leftovers()


@pytest.mark.parametrize("habits", ["", NFS])
@pytest.mark.parametrize("name", JOBS)
def test_a_disk_that_fills_up_meanwhile(name, habits):
    job = Job(name)
    size = sum(len(data) for file, data in job.new.items() if file.endswith("safetensors"))
    for room in (0, size // 3, size - 1):
        refused(*job.command, env=disk(habits=habits, room=room), says=["No space left on device"])
        assert job.output() == job.old
        job.require_no_harm()
        job.require_recovery(habits=habits)


def test_a_real_file_system_that_is_too_small():
    def on_small_disk(script):
        mounted = f"mount -t tmpfs -o size=200k none small && {script}"
        return subprocess.run(["unshare", "-rm", "sh", "-c", mounted], capture_output=True, text=True)

    os.mkdir("small")
    if on_small_disk("true").returncode:
        pytest.skip("needs the right to mount in a namespace")
    Job("split")
    command = f"'{SHARDWRIGHT}' split model --tp 2 -o small/out"
    done = on_small_disk(f"{command} && ! {command} --pp 2 --force && ls -A small && cp -r small/out kept")
    assert done.returncode == 0, done.stderr
    assert "not enough free space" in done.stderr
    assert done.stdout.splitlines()[-1] == "out" and "partial" not in done.stdout
    sw("check", "kept", "--against", "model")
    assert "a folder inside it" in on_small_disk(f"'{SHARDWRIGHT}' split model -o small").stderr


def as_ordinary_user(*arguments):
    """Root may write anywhere, unless it gives that right up."""
    drop = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    return subprocess.run([*drop, SHARDWRIGHT, *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize("name", JOBS)
def test_a_read_only_folder(name):
    job = Job(name)
    Path().chmod(0o555)
    done = as_ordinary_user(*job.command)
    Path().chmod(0o755)
    assert (done.returncode, "Permission denied" in done.stderr) == (2, True), done.stderr
    job.require_no_harm(may_be_new=False)
    job.require_recovery()


def test_a_read_only_source_and_an_old_output_with_read_only_parts():
    job = Job("overwrite")
    Path("out/__pycache__").mkdir()
    Path("out/__pycache__/modeling_llama.pyc").touch()
    for path in (*Path("ranks").iterdir(), Path("ranks"), Path("out/__pycache__")):
        path.chmod(0o555)
    assert as_ordinary_user(*job.command).returncode == 0
    assert contents("out") == job.new
    assert not leftovers()


def test_a_single_file_appears_whole_or_not_at_all():
    command = ("plan", DATA / "llama", "--tp", 2, "--report", "plan.html", "--force")
    Path("plan.html").write_text("old")
    for fault in (f"write:1:{errno.EIO}", "write:1:0", f"sync:1:{errno.EIO}", f"rename:1:{errno.EIO}"):
        refused(*command, env=disk(fault=fault), says=["Input/output error"])
        assert contents(".") == {"plan.html": b"old"}
