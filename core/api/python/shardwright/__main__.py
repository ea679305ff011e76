"""Hands over to the shardwright command inside the package."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores this signal, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin/shardwright", ["shardwright", *sys.argv[1:]])


if __name__ == "__main__":
    main()
