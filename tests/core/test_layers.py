"""The folders of core/ depend on each other one way only, by their includes and by their symbols."""

import re
import subprocess

from support import BUILD, ROOT


def documented_order():
    return re.findall(r"^\| `core/(\w+)` \|", (ROOT / "docs/architecture.md").read_text(), re.M)


def backward(uses):
    order = documented_order()
    assert len({(user, used) for user, used, _ in uses}) > 40
    return sorted(use for use in uses if order.index(use[1]) > order.index(use[0]))


def test_the_manual_lists_every_folder():
    assert sorted(documented_order()) == sorted(path.name for path in (ROOT / "core").iterdir() if path.is_dir())


def test_includes():
    uses = {
        (path.relative_to(ROOT / "core").parts[0], folder, path.name)
        for path in (ROOT / "core").rglob("*.[ch]pp")
        for folder in re.findall(r'#include "(\w+)/', path.read_text())
    }
    assert backward(uses) == []


def test_symbols():
    """A public header may declare what any folder defines, so includes alone would not show such a use."""
    defined, wanted = {}, []
    for folder in {source.relative_to(ROOT).parts[1] for source in (ROOT / "core").rglob("*.cpp")} - {"cli"}:
        listing = subprocess.check_output(["nm", "-PA", BUILD / f"core/lib{folder}.a"], text=True)
        for symbol, kind in re.findall(r": (\S+) ([TU])\b", listing):
            if kind == "T":
                defined[symbol] = folder
            else:
                wanted.append((folder, symbol))
    assert backward({(user, defined[symbol], symbol) for user, symbol in wanted if symbol in defined}) == []


def test_public_headers_and_plugins_use_nothing_else():
    for path in (ROOT / "include").rglob("*.h*"):
        assert set(re.findall(r'#include ["<]([^">]*[./][^">]*)', path.read_text())) <= {
            "stddef.h", "stdint.h", *(f"shardwright/{other.name}" for other in path.parent.iterdir())
        }, path  # fmt: skip
    for path in (ROOT / "plugins").rglob("*.[ch]pp"):
        for name in re.findall(r'#include "([^"]*)', path.read_text()):
            own = ROOT / "plugins" / path.relative_to(ROOT / "plugins").parts[0]
            found = [place.resolve() for place in (path.parent / name, own / name) if place.exists()]
            assert found, (path, name)
            assert found[0].is_relative_to(ROOT / "plugins"), path
