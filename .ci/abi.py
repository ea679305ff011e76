"""Compares the library with the stored description of each release, or with --freeze FOLDER stores today's."""

import lzma
import subprocess
import sys
import tempfile
from pathlib import Path

STORED = "library.abi.xz"
# What serves only the front ends that are installed with the library, and the state that public classes hide.
UNPROMISED = """
[suppress_function]
  symbol_name_regexp = ^(sw_internal_|_ZN11shardwright8internal)
  drop = yes

[suppress_type]
  name_regexp = (::(State|Walk)|^(shardwright::)?(Ledger|Encoded)|^sw_(error|job|host|monitor|shards|memory))$
  drop = yes
"""


def describe(library: str, scratch: Path) -> Path:
    (scratch / "unpromised").write_text(UNPROMISED)
    flags = ["--exported-interfaces-only", "--no-corpus-path", "--no-comp-dir-path", "--no-show-locs"]
    flags += ["--no-elf-needed", "--no-architecture", "--no-parameter-names", "--suppressions", f"{scratch}/unpromised"]
    subprocess.run(["abidw", *flags, "--out-file", scratch / "today.abi", library], check=True)
    return scratch / "today.abi"


def main(library: str, flag: str = "", folder: str = "") -> int:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        today = describe(library, scratch)
        if flag == "--freeze":
            Path(folder, STORED).write_bytes(lzma.compress(today.read_bytes()))
            return 0
        releases = sorted(Path("tests/data").glob("release-*"))
        for release in releases:
            (scratch / "stored.abi").write_bytes(lzma.decompress((release / STORED).read_bytes()))
            # Any status but 0 is a change: a new virtual function does not set the bit for "incompatible".
            flags = ["--no-added-syms", "--suppressions", f"{scratch}/unpromised"]
            if subprocess.run(["abidiff", *flags, scratch / "stored.abi", today]).returncode:
                return 1
            print(f"the library keeps the ABI of {release.name}")
    return 0 if releases else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
