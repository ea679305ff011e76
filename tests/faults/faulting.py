"""Running a job on a disk that misbehaves (disk.cpp), and what must hold afterwards."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

from support import BUILD, SANITIZED, SHARDWRIGHT, all_raw, contents, llama, sw, write

NFS = "no_fallocate,no_exchange"
KILL, TERM, STOP = (-int(number) for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP))
LEAN = '[plugins]\nload = ["attention", "embedding", "linear", "mlp", "norm"]'


def disk(**settings):
    options = os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
    variables = {"LD_PRELOAD": str(BUILD / "tests/disk.so"), "ASAN_OPTIONS": options}
    return variables | {f"DISK_{key.upper()}": str(value) for key, value in settings.items()}


def start(command, **settings):
    words = [SHARDWRIGHT, *map(str, command)]
    pipe = subprocess.PIPE
    return subprocess.Popen(words, env=os.environ | disk(**settings), stdout=pipe, stderr=pipe, text=True)


def finish(process):
    _, message = process.communicate(timeout=120)
    return process.returncode, message


@contextlib.contextmanager
def paused(command, at, **settings):
    """The job, frozen before a call such as "write:5". Leaving the block lets it go on."""
    process = start(command, fault=f"{at}:{STOP}", **settings)
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
    try:
        yield process
    finally:
        process.send_signal(signal.SIGCONT)


def calls_of(command, **settings):
    """The kind and the bytes of each call that a run makes."""
    sw(*command, env=disk(log="calls.log", **settings))
    lines = Path("calls.log").read_text().splitlines()
    os.remove("calls.log")
    return [(kind, int(size)) for kind, size in map(str.split, lines)]


IS_THOROUGH = bool(os.environ.get("SHARDWRIGHT_TEST_THOROUGH"))
# The quick run faults a sample of the calls, and so does a sanitizer's slow one.
STEP = 1 if IS_THOROUGH and not SANITIZED else 7


def each_of(count, first=1):
    """The numbers of the calls to fault."""
    return range(first, count + 1, STEP)


def leftovers():
    return sorted(Path().rglob("*.partial"))


class Job:
    """A small job that writes `out`. `old` is what is there before, and `new` what a run without faults leaves."""

    def __init__(self, name, *flags, **sizes):
        llama(**sizes)
        write("model/tokenizer.json", "{}")
        common = ("--config", write("lean.toml", LEAN), *flags)
        sw("split", "model", "--tp", 4, "-o", "ranks", "--no-sync", *common)
        sw("split", "model", "--fsdp", 3, "-o", "old", "--no-sync", *common)
        self.command = {
            "split": ("split", "model", "--tp", 2, "--pp", 2),
            "merge": ("merge", "ranks", "--max-file-size", os.path.getsize("model/model.safetensors") // 2),
            "overwrite": ("reshard", "ranks", "--tp", 2, "--force"),
            "only ranks": ("split", "model", "--tp", 4, "--only-ranks", "1-2"),
        }[name] + ("-o", "out", *common)
        self.name = name
        self.sources = {folder: contents(folder) for folder in ("model", "ranks")}
        self.old = contents("old") if name == "overwrite" else {}
        sw(*self.command)
        self.new = contents("out")
        if name != "only ranks":
            sw("merge", "out", "-o", "merged", "--no-sync")
            assert all_raw("merged") == all_raw("model")
        self.reset()

    def reset(self):
        shutil.rmtree("out", ignore_errors=True)
        if self.old:
            shutil.copytree("old", "out")

    def output(self):
        return {name: data for name, data in contents("out").items() if ".partial" not in name}

    def require_no_harm(self, may_be_new=True):
        assert all(contents(folder) == files for folder, files in self.sources.items())
        now = self.output()
        if self.name == "only ranks":
            assert now.items() <= self.new.items()
        elif self.old and not now:
            # Without an exchange, there is a moment between two renames.
            (displaced,) = Path(".out.partial").glob("*/old")
            assert contents(displaced) == self.old
            assert str(displaced) in sw("check", "out", status=2).stderr
        else:
            assert now == self.old or (may_be_new and now == self.new)
        for folder in Path().glob(".out.partial/*/files"):
            if (
                subprocess.run([SHARDWRIGHT, "check", folder, "--config", "lean.toml"], capture_output=True).returncode
                == 0
            ):
                assert all_raw_of(folder) == all_raw("model")

    def require_recovery(self, **settings):
        """The same command succeeds and clears the leftovers, unless nothing at all was left to do."""
        had_finished = self.output() == self.new and not self.old and not list(Path().rglob("lock"))
        done = sw(*self.command, env=disk(**settings), status=2 if had_finished else 0)
        assert not had_finished or "already exists" in done.stderr
        assert contents("out") == self.new
        assert not leftovers()
        self.reset()


def all_raw_of(checkpoint):
    sw("merge", checkpoint, "-o", "merged", "--force", "--no-sync")
    return all_raw("merged")
