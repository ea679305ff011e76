"""Prints include/shardwright/fingerprint.hpp as it should be for today's public headers."""

import hashlib
import sys
from pathlib import Path

TEXT = """\
// Which headers these are. `./dev format` writes this file, and a test fails when it is stale.
#pragma once

#include <cstdint>

namespace shardwright {{

/// A hash of the other headers in this folder. A host loads only the plugins that carry its own.
inline constexpr std::uint32_t plugin_abi = 0x{};

}}  // namespace shardwright
"""


def fingerprint(folder: Path) -> str:
    digest = hashlib.sha256()
    for header in sorted(folder.rglob("*.hpp")):
        if header.name != "fingerprint.hpp":
            digest.update(header.read_text(encoding="utf-8").encode())
    return digest.hexdigest()[:8]


if __name__ == "__main__":
    print(TEXT.format(fingerprint(Path(sys.argv[1]))), end="")
