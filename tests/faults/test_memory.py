"""Memory that runs out gives an error, and nothing is lost."""

import subprocess

import pytest
from faulting import STEP
from support import BUILD, llama


@pytest.mark.parametrize("name", ["split", "merge", "overwrite"])
@pytest.mark.usefixtures("slow")
def test_each_allocation_of_memory_failing_in_turn(name, record_property):
    llama(layers=1, hidden=8, heads=2, head_dim=4, width=8, vocab=8)
    done = subprocess.run([BUILD / "tests/allocations", name, str(STEP)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    allocations, crashes = map(int, done.stdout.split())
    assert allocations > 1000
    record_property("faults", allocations)
    record_property("crashes", crashes)
