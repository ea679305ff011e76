"""From keywords to a job."""

import functools
import json
import operator
import os
from typing import Any

from ._library import Handle, call_for_json

StrPath = str | os.PathLike[str]


@functools.cache
def _keys_by_keyword(own: str) -> dict[str, list[str]]:
    """Where commands share a flag, it means what it does to the command `own`."""
    keys = {}
    commands = call_for_json("internal_commands")
    for command in [*commands.values(), commands[own]]:
        for option in command["options"]:
            for flag in option["flag"].split(","):
                if flag.startswith("--"):
                    keys[flag.removeprefix("--").removeprefix("no-").replace("-", "_")] = option["key"].split(".")
    return keys


@functools.cache
def positional_key(command: str) -> str:
    options = call_for_json("internal_commands")[command]["options"]
    return str(next(option["key"] for option in options if option["flag"].isupper()))


def _plain(value: Any) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else operator.index(value)


def make_job(options: dict[str, Any], command: str = "run") -> Handle:
    config = options.pop("config", None)
    settings: dict[str, Any] = {}
    for keyword, value in options.items():
        *tables, key = _keys_by_keyword(command).get(keyword, keyword.split("."))
        table = settings
        for name in tables:
            table = table.setdefault(name, {})
        if value is not None:
            table[key] = table.get(key, {}) | value if isinstance(value, dict) else value
    return Handle("job", config and os.fsencode(config), json.dumps(settings, default=_plain).encode())
