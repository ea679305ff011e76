"""Cuts a neural network's checkpoint across devices, and puts it back together.

Each command is a function that returns what `--json` prints. Its flags are keywords (`--only-ranks` is
`only_ranks=`, and `--no-sync` is `sync=False`), and so are a job file's other keys (`patterns=`, `rule=`).
`config=` names a job file, and `progress=` and `note=` take callbacks.
"""

from ._commands import (
    balance,
    check,
    estimate,
    forward,
    inspect,
    merge,
    plan,
    plugins,
    propagate,
    reshard,
    run,
    search,
    split,
    verify,
)
from ._library import Error, version
from ._shards import Shard, Shards
from ._tensor import Tensor

__version__ = version()
__all__ = [
    "Error",
    "Shard",
    "Shards",
    "Tensor",
    "balance",
    "check",
    "estimate",
    "forward",
    "inspect",
    "merge",
    "plan",
    "plugins",
    "propagate",
    "reshard",
    "run",
    "search",
    "split",
    "verify",
]
