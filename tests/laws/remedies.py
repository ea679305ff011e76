"""Provoking an error, and doing what its `works:` line says."""

import re
import shlex
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
from folders import put
from support import flags_of, llama, refused, sw


@dataclass
class Remedy:
    """`says` is a pattern for the advice. Its groups fill each {} in `then`, which is a list of changes:

    --flag VALUE   set this flag            old=>new   replace a text, in the command or else in a file
    no--flag       leave this flag out      $ ...      run this command instead
    """

    says: str
    then: str = "{}"
    do: Callable | None = None
    is_list: bool = False

    def choices(self, advice):
        found = re.search(self.says, advice)
        assert found, f"no {self.says!r} in: {advice}"
        if not self.is_list:
            return [self.then.format(*found.groups() or [found[0]])]
        return [self.then.format(item) for listed in found.groups() if listed for item in items_of(listed)]


def items_of(listed):
    for item in re.split(r",? or |, ", listed):
        ends = re.fullmatch(r"(\d+)-(\d+)", item)
        yield from range(int(ends[1]), int(ends[2]) + 1) if ends else [item]


def each(says, then):
    """Every item of a printed list must work."""
    return Remedy(says, then, is_list=True)


def by(says, do, then=""):
    """Advice in words, which `do` carries out."""
    return Remedy(re.escape(says), then, do)


def told(says, then):
    """Advice in words, which a change of the command or of a text carries out."""
    return by(says, None, then)


def meant(typo):
    return Remedy(r"did you mean `?([^`?]+)`?\?", typo + "=>{}")


def case(says, command, *remedies, given=None, files=None, env=None):
    """A Llama lies in `model`; `given` and `files` add to it. A remedy that is a text is flags, printed as they are."""
    remedies = [Remedy(re.escape(one) + r"(?![\w-])") if isinstance(one, str) else one for one in remedies]
    return pytest.param((says, command, remedies, given, files or {}, env), id=f"{command.split()[0]}: {says}")


def replaced(words, old, new):
    if old in words:
        return [new if word == old else word for word in words]
    texts = (path for ending in ("toml", "yaml", "csv", "json") for path in sorted(Path().rglob(f"*.{ending}")))
    holder = next(path for path in texts if old in path.read_text())
    holder.write_text(holder.read_text().replace(old, new))
    return words


def without(words, flag):
    if flag not in words:
        return words
    at = words.index(flag)
    has_value = at + 1 < len(words) and not words[at + 1].startswith("-")
    return words[:at] + words[at + 1 + has_value :]


def changed(words, changes):
    changes = shlex.split(changes)
    if changes[:1] == ["$"]:
        return changes[1:]
    added = []
    for change in changes:
        if "=>" in change:
            words = replaced(words, *change.split("=>"))
        elif change.startswith("no-"):
            words = without(words, change.removeprefix("no"))
        else:
            words = without(words, change) if change.startswith("-") else words
            added.append(change)
    return words + added


def quickly(words):
    return [*words, "--no-sync"] if "-o" in words and "--no-sync" in flags_of(words[0]) else words


def follow(provoked):
    """Each remedy starts from the files as the error left them."""
    says, command, remedies, given, files, env = provoked
    here, kept = Path.cwd(), Path(f"{Path.cwd()}-kept")
    llama()
    if given:
        given()
    put(".", files)
    words = shlex.split(command)
    advice = refused(*quickly(words), says=[says, "works: "], env=env).partition("works: ")[2]
    attempts = [(remedy.do, changes) for remedy in remedies for changes in remedy.choices(advice)]
    assert attempts
    if len(attempts) > 1:
        shutil.copytree(here, kept, symlinks=True)
    for number, (do, changes) in enumerate(attempts):
        if number > 0:
            for path in here.iterdir():
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            shutil.copytree(kept, here, symlinks=True, dirs_exist_ok=True)
        print(f"works: {advice}trying: {changes or do}")
        if do:
            do()
        sw(*quickly(changed(words, changes)), env=env)
