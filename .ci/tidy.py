"""Runs clang-tidy on every source of a build folder, passing over those that passed before with the same inputs."""

import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TIDY = "clang-tidy-16"


def fingerprint(build: Path, entry: dict[str, str]) -> str:
    """Of the settings, the command, and every project file that the source includes."""
    listing = subprocess.run(
        ["ninja", "-C", build, "-t", "deps", entry["output"]], capture_output=True, text=True, check=True
    )
    inputs = {(build / line.strip()).resolve() for line in listing.stdout.splitlines()[1:] if line.strip()}
    digest = hashlib.sha256(Path(".clang-tidy").read_bytes() + entry["command"].encode())
    for path in sorted(path for path in inputs if path.is_relative_to(Path.cwd())):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def passes(build: Path, entry: dict[str, str]) -> bool:
    stamp = build / "tidy" / fingerprint(build, entry)
    if stamp.exists():
        return True
    command = [TIDY, "--quiet", "-p", str(build), "--extra-arg=-w", str((build / entry["file"]).resolve())]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(done.stdout or done.stderr, flush=True)
        return False
    stamp.touch()
    return True


def main(build: Path) -> int:
    (build / "tidy").mkdir(exist_ok=True)
    entries = {entry["file"]: entry for entry in json.loads((build / "compile_commands.json").read_text())}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda entry: passes(build, entry), entries.values()))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
