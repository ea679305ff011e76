"""From keywords to a job, and to the host that it asks for."""

import ctypes
import json
import operator
import os
import threading
from collections.abc import Sequence
from typing import Any

from ._library import Handle, call, call_for_json
from ._text import answer

StrPath = str | os.PathLike[str]

_latest = threading.local()


def _answer(request: bytes) -> int:
    _latest.answer = ctypes.create_string_buffer(answer(request))
    return ctypes.addressof(_latest.answer)


_tokenizer = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(_answer)


def _plain(value: Any) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else operator.index(value)


def _job(options: dict[str, Any], keys: dict[str, str]) -> Handle:
    settings: dict[str, Any] = {}
    for keyword, value in options.items():
        path = keys.get(keyword, keyword).split(".")
        # `strategy=` or `training=` is a flag's value, or the whole table of that name.
        is_table = isinstance(value, dict) and any(key.split(".")[0] == keyword for key in keys.values())
        *tables, key = [keyword] if is_table else path
        table = settings
        for name in tables:
            table = table.setdefault(name, {})
        if value is not None:
            table[key] = table.get(key, {}) | value if isinstance(value, dict) else value
    config = settings.pop("config", None)
    return Handle("job", config and os.fsencode(config), json.dumps(settings, default=_plain).encode())


class Host:
    """The plugins that the keywords ask for. They come first, since they bring commands and keywords of their own."""

    def __init__(self, options: dict[str, Any]) -> None:
        asked = {
            name: value for name, value in options.items() if name.split(".")[0] in ("config", "plugin", "plugins")
        }
        self.handle = Handle("host", _job(asked, {"plugin": "plugins.paths"}))
        call("internal_tokenizer", self.handle, _tokenizer)
        self.commands: dict[str, Any] = call_for_json("internal_commands", self.handle)

    def _options_of(self, command: str) -> list[dict[str, str]]:
        return list(self.commands[command]["options"]) if command in self.commands else []

    def job(self, options: dict[str, Any], command: str = "run", positional: Sequence[object] = ()) -> Handle:
        """Where commands share a flag, it means what it does to `command`."""
        keys = {}
        for name in [*self.commands, command]:
            for option in self._options_of(name):
                for flag in option["flag"].split(","):
                    if flag.startswith("--"):
                        keys[flag.removeprefix("--").removeprefix("no-").replace("-", "_")] = option["key"]
        places = [option["key"] for option in self._options_of(command) if not option["flag"].startswith("-")]
        if command in self.commands and len(positional) > len(places):
            raise TypeError(f"{command} takes {len(places)} positional arguments, but {len(positional)} were given")
        return _job(options | dict(zip(places, positional, strict=False)), keys)
