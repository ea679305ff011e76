"""The names that users' scripts and files rely on. Run it in a copy of a release's folder to print them."""

import ctypes
import json
from pathlib import Path

from support import BUILD, sw, sw_json

PLUGIN = BUILD / "tests/release_1.so"


def json_keys(value, path):
    """Each key's path, with the kind of its value. What is null today may be anything."""
    if isinstance(value, dict):
        return {f"{path}: table"}.union(*(json_keys(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        return {f"{path}: list"}.union(*(json_keys(item, f"{path}[]") for item in value))
    return set() if value is None else {f"{path}: {({bool: 'flag', str: 'text'}).get(type(value), 'number')}"}


def flags():
    text = ctypes.c_char_p()
    assert not ctypes.CDLL(BUILD / "libshardwright.so.1").sw_internal_commands(ctypes.byref(text))
    for command, description in json.loads(text.value).items():
        shown = sw(command, "--help").stdout
        for option in description["options"]:
            for flag in option["flag"].split(","):
                assert flag in shown
                yield f"flag {command} {flag}: {option['key']}, {option['type']}"


def registered():
    listing = sw_json("plugins")
    # Open MPI is optional.
    for plugin in (plugin for plugin in listing["plugins"] if plugin["name"] != "mpi"):
        yield f"plugin {plugin['name']}"
        yield from (f"{category} {name}" for category, names in plugin["registers"].items() for name in names)
    for kind, layer in listing["layers"].items():
        yield from (f"attribute {kind} {name}" for name in layer["attributes"])
        yield from (f"default {kind} {name} {table['default']}" for name, table in layer["patterns"].items())


def results():
    for job in ("convert", "extend", "estimate", "serve"):
        for step in sw_json("run", f"jobs/{job}.toml", "--plugin", PLUGIN)["steps"]:
            # What is registered is listed above.
            result = step["result"] | {"layers": {}} if step["command"] == "plugins" else step["result"]
            yield from json_keys(result, f"json {step['command']}")


def surface():
    shelves = (
        f"{path.parent.name} {path.stem}"
        for name in ("gpus", "stacks")
        for path in Path(BUILD, "configs", name).iterdir()
    )
    return {*flags(), *registered(), *results(), *shelves}


if __name__ == "__main__":
    print("\n".join(sorted(surface())))
