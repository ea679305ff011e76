"""Replays tests/data/fuzz. Files named seed-* are sound, and the others once made a reader crash or hang."""

import os
import subprocess

import pytest
from support import BUILD, DATA


@pytest.mark.parametrize("folder", sorted((DATA / "fuzz").glob("*/")), ids=lambda folder: folder.name)
def test_replay(folder):
    files = sorted(folder.iterdir())
    environment = os.environ | {"FUZZ_TARGET": folder.name}
    done = subprocess.run(
        [BUILD / "tests/fuzz/replay", *files], capture_output=True, errors="replace", env=environment, timeout=280
    )
    assert done.returncode == 0, done.stdout[-500:] + done.stderr
    verdicts = dict(line.rsplit(" ", 1) for line in done.stdout.splitlines())
    seeds = [str(path) for path in files if path.name.startswith("seed-")]
    assert len(verdicts) == len(files)
    assert seeds and [seed for seed in seeds if verdicts[seed] != "accepted"] == []
