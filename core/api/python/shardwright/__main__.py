"""Hands over to the shardwright command inside the package."""

import os
import signal
import sys
from pathlib import Path


def _command() -> Path:
    """The package's own; else the one that goes with the library, in a build folder or an installation."""
    own = Path(__file__).parent / "bin/shardwright"
    library = Path(os.environ.get("SHARDWRIGHT_LIBRARY", "")).resolve()
    others = [library.parent / "shardwright", *(folder / "bin/shardwright" for folder in list(library.parents)[1:3])]
    return own if own.exists() else next((path for path in others if path.is_file()), own)


def main() -> None:
    # The command's tokenizer runs in Python, and this one has the packages that were installed beside it.
    os.environ.setdefault("SHARDWRIGHT_PYTHON", sys.executable)
    # Python ignores this signal, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(_command(), ["shardwright", *sys.argv[1:]])


if __name__ == "__main__":
    main()
