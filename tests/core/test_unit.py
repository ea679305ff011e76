"""Runs each doctest case as a test of its own, so that one runner counts them all."""

import os
import re
import subprocess

import pytest
from support import BUILD

UNIT = BUILD / "tests/unit"
LISTING = subprocess.run([UNIT, "--list-test-cases"], capture_output=True, text=True, check=True).stdout
CASES = [line for line in LISTING.splitlines() if not line.startswith(("[doctest]", "====="))]


@pytest.mark.parametrize("number", range(1, len(CASES) + 1), ids=CASES)
def test_unit(number, request):
    if CASES[number - 1].startswith(("any flipped byte", "law: every op's kernel", "law: a job file and")):
        request.getfixturevalue("slow")
    environment = {"RC_PARAMS": "seed=1 max_success=40", **os.environ}
    done = subprocess.run(
        [UNIT, f"--first={number}", f"--last={number}"], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stdout + done.stderr
    if skipped := re.search(r"SKIPPED: (.*)", done.stdout):
        pytest.skip(skipped[1])
    assert re.search(r"assertions: +[1-9]", done.stdout)
