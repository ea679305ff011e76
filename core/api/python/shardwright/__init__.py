"""Cuts a neural network's checkpoint across devices, and puts it back together.

Each command is a function that returns what `--json` prints. Its flags are keywords (`--only-ranks` is
`only_ranks=`, and `--no-sync` is `sync=False`), and so are a job file's other keys (`patterns=`, `rule=`).
`config=` names a job file, and `progress=` and `note=` take callbacks.
"""

import functools
from collections.abc import Callable
from typing import Any

from ._commands import (
    balance,
    check,
    command,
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
from ._job import Host as _Host
from ._library import Error, version
from ._merged import Merged
from ._shards import Shard, Shards
from ._tensor import Tensor
from ._transfer import Side, TransferPlan, plan_transfer

__version__ = version()
__all__ = [
    "Error",
    "Merged",
    "Shard",
    "Shards",
    "Side",
    "Tensor",
    "TransferPlan",
    "balance",
    "check",
    "command",
    "estimate",
    "forward",
    "inspect",
    "merge",
    "plan",
    "plan_transfer",
    "plugins",
    "propagate",
    "reshard",
    "run",
    "search",
    "split",
    "verify",
]


def __getattr__(name: str) -> Callable[..., dict[str, Any]]:
    """The commands of the plugins in SHARDWRIGHT_PLUGIN_PATH are functions too."""
    for known in [] if name.startswith("_") else _Host({}).commands:
        if known.replace("-", "_") == name:
            return functools.partial(command, known)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
