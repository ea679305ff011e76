"""kill -9 harms nothing, whenever it comes."""

import random
import signal
import time
from pathlib import Path

import pytest
from faulting import IS_THOROUGH, KILL, NFS, Job, calls_of, each_of, finish, start
from support import SANITIZED

KILLS = 200 if IS_THOROUGH and not SANITIZED else 10


def wait_for_writing(process):
    while not Path(".out.partial").exists() and process.poll() is None:
        time.sleep(0.0002)
    return time.monotonic()


@pytest.mark.parametrize("name", ["split", "merge", "overwrite"])
@pytest.mark.usefixtures("slow")
def test_at_random_moments(name):
    job = Job(name, width=256)
    process = start(job.command, habits="slow")
    begun = wait_for_writing(process)
    assert finish(process)[0] == 0
    seconds = time.monotonic() - begun
    job.reset()
    moments, kills = random.Random(name), 0
    while kills < KILLS:
        habits = f"slow,{NFS}" if kills % 2 else "slow"
        process = start(job.command, habits=habits)
        wait_for_writing(process)
        time.sleep(moments.uniform(0, seconds))
        process.kill()
        status, message = finish(process)
        assert status in (0, -signal.SIGKILL), message
        kills += status != 0
        # The machine may have been busier when the job was timed.
        seconds *= 0.97 if status == 0 else 1
        job.require_no_harm()
        job.require_recovery(habits=habits.removeprefix("slow"))


@pytest.mark.parametrize("habits", ["", NFS])
@pytest.mark.parametrize("name", ["split", "merge", "overwrite", "only ranks"])
def test_before_each_call_that_changes_the_disk(name, habits, record_property):
    job = Job(name, "--threads", 1)
    changes = sum(kind != "read" for kind, _ in calls_of(job.command, habits=habits))
    job.reset()
    for number in each_of(changes):
        assert finish(start(job.command, habits=habits, fault=f"any:{number}:{KILL}"))[0] == KILL
        job.require_no_harm()
        job.require_recovery(habits=habits)
    record_property("faults", changes)
