"""What was compiled against other headers never runs: a plugin is refused by its tag, and a program does not link."""

import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

from support import BUILD, ROOT, refused, sw, write

HEADERS = ROOT / "include/shardwright"


def fingerprint_header(folder):
    command = [sys.executable, ROOT / ".ci/fingerprint.py", folder]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def number_in(header):
    return int(re.search(r"plugin_abi = (\w+);", header)[1], 16)


def test_the_fingerprint_is_that_of_todays_headers():
    assert (HEADERS / "fingerprint.hpp").read_text() == fingerprint_header(HEADERS), "run ./dev format"


def test_a_plugin_from_before_an_interface_gained_a_method_is_refused_until_it_is_rebuilt():
    shutil.copytree(HEADERS, "other")
    header = Path("other/extension.hpp")
    write(header, header.read_text().replace("virtual ~Extension();", "virtual ~Extension(); virtual void more() {}"))
    other = number_in(fingerprint_header("other"))
    assert other != number_in(fingerprint_header(HEADERS))

    rebuilt = BUILD / "tests/extras.so"
    ours = number_in((HEADERS / "fingerprint.hpp").read_text())
    tags = [struct.pack("<12sI", b"shardwright", number) for number in (ours, other)]
    Path("old.so").write_bytes(rebuilt.read_bytes().replace(*tags))
    refused("plugins", "--plugin", "old.so", says=["old.so", "other headers", "rebuild it"])
    assert "extras" in sw("plugins", "--plugin", rebuilt).stdout


def test_a_program_of_the_first_release_does_not_find_the_library():
    listing = subprocess.run(["readelf", "-d", BUILD / "libshardwright.so"], capture_output=True, text=True).stdout
    assert int(re.search(r"soname: \[libshardwright\.so\.(\d+)\]", listing)[1]) > 1
