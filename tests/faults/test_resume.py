"""A job that was killed or preempted goes on from where it was, if nothing has changed."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from faulting import KILL, NFS, TERM, calls_of, finish, leftovers, start
from quantise import quantise, resized
from support import DATA, ROOT, contents, flip, llama, load, refused, save, sw, sw_json, write

SPLIT = ("split", "model", "--tp", 2, "--pp", 2)
JOBS = {
    "split": SPLIT,
    "only ranks": (*SPLIT, "--only-ranks", "1,2"),
    "merge": ("merge", "model", "--max-file-size", "4MB"),
    "dcp": (*SPLIT, "--format", "dcp"),
    "megatron": (*SPLIT, "--format", "megatron"),
    "cast": (*SPLIT, "--dtype", "bf16"),
}


@pytest.fixture(autouse=True)
def model(in_empty_folder):
    """23 MB. The tables take several bands each."""
    llama(layers=6, hidden=256, head_dim=64, width=512, vocab=4500)


def written(calls):
    return sum(size for kind, size in calls if kind == "write")


def interrupt(job, how=KILL, share=0.8, **settings):
    """Leaves `expected`, and a run that was stopped after a share of its writes. Returns what the whole run writes."""
    calls = calls_of((*job, "-o", "expected", "--threads", 1, "--force"))
    at = int(share * sum(kind == "write" for kind, _ in calls))
    status, message = finish(start((*job, "-o", "out", "--threads", 1), fault=f"write:{at}:{how}", **settings))
    assert status == how
    assert ("the same command goes on" in message) == (how == TERM)
    return written(calls)


def staged():
    return sorted(path for path in Path().glob("**/job-*/files/**/*") if path.stat().st_size > 100_000)


def resumed_bytes(*job):
    result = sw_json(*job, "-o", "out")
    assert not leftovers()
    return result["resumed_bytes"]


@pytest.mark.parametrize("how", [KILL, TERM])
@pytest.mark.parametrize("name", JOBS)
def test_what_is_finished_is_not_written_again(name, how):
    habits = NFS if how == TERM else ""
    whole = interrupt(JOBS[name], how, habits=habits)
    inodes = {path.stat().st_ino for path in staged()}
    assert not list(Path("out").glob("[!.]*"))
    # The thread count is no part of the job.
    assert written(calls_of((*JOBS[name], "-o", "out", "--threads", 2), habits=habits)) < 0.6 * whole
    assert contents("out") == contents("expected")
    assert inodes and inodes <= {path.stat().st_ino for path in Path("out").rglob("*")}
    assert not leftovers()


def test_a_job_that_is_preempted_again_and_again_gets_there():
    sw(*SPLIT, "-o", "expected")
    statuses = []
    while 0 not in statuses and len(statuses) < 40:
        how = (KILL, TERM)[len(statuses) % 2]
        statuses.append(finish(start((*SPLIT, "-o", "out", "--threads", 1), fault=f"write:25:{how}"))[0])
    assert statuses[-1] == 0 and len(statuses) > 4
    assert contents("out") == contents("expected")


def newer_weights():
    tensors = {name: -values for name, values in load("model/model.safetensors").items()}
    return save("newer.safetensors", tensors).read_bytes()


@pytest.mark.parametrize("how", ["in place", "by a rename"])
def test_a_newer_checkpoint_with_the_same_shapes_and_date_is_another(how):
    interrupt(SPLIT)
    path = Path("model/model.safetensors")
    before, data = path.stat(), newer_weights()
    path.write_bytes(data) if how == "in place" else os.replace("newer.safetensors", path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert resumed_bytes(*SPLIT) == 0
    sw("check", "out", "--against", "model")


def within_f16(tensors):
    for values in tensors.values():
        values /= 1024


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (SPLIT, ("split", "model", "--tp", 4)),
        ((*SPLIT, "--dtype", "f16"), (*SPLIT, "--dtype", "bf16")),
        (SPLIT, (*SPLIT, "--config", "columns.toml")),
        ((*SPLIT, "--config", "mutator.toml"), (*SPLIT, "--config", "mutator.toml")),
    ],
    ids=["layout", "dtype", "modes", "mutator"],
)
def test_another_plan_starts_over(first, second):
    llama(layers=6, hidden=256, head_dim=64, width=512, vocab=4500, change=within_f16)
    write("columns.toml", '[patterns]\nembedding = "col"')
    write("mutator.toml", '[[mutator]]\nname = "cast"\ndtype = "bf16"')
    interrupt(first)
    sw(*second, "-o", "expected", "--force")
    assert resumed_bytes(*second) == 0
    assert contents("out") == contents("expected")


def test_a_changed_side_file_that_decides_the_values_starts_over():
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 16}
    quantise(*resized(DATA / "llama", {}), gptq, lambda name: name.endswith("proj.weight"))
    shutil.copy("plain/config.json", "packed")
    write("packed/quantize_config.json", json.dumps(gptq))
    job = ("merge", "packed", "--dequantise")
    interrupt(job)
    write("packed/quantize_config.json", json.dumps(gptq | {"checkpoint_format": "gptq_v2"}))
    assert resumed_bytes(*job) == 0


def test_a_changed_plugin_starts_over():
    job = (*SPLIT, "--plugin", shutil.copy(ROOT / "docs/examples/families/olmo2.toml", "."))
    interrupt(job)
    write("olmo2.toml", Path("olmo2.toml").read_text() + "\n")
    assert resumed_bytes(*job) == 0


@pytest.mark.parametrize("damage", ["flipped", "zeroed", "cut off", "removed", "linked", "journal", "stray file"])
@pytest.mark.parametrize("name", ["split", "merge"])
@pytest.mark.usefixtures("slow")
def test_leftovers_are_trusted_only_as_far_as_they_are_sound(name, damage):
    interrupt(JOBS[name])
    path = staged()[0]
    size = path.stat().st_size
    (journal,) = Path().glob(".out.partial/*/journal/0")
    if damage == "linked":
        path.rename("mine")
        os.truncate("mine", 0)
        os.truncate("mine", size)
    {
        "flipped": lambda: flip(path, size // 2),
        "zeroed": lambda: path.write_bytes(bytes(size)),
        "cut off": lambda: os.truncate(path, size // 2),
        "removed": path.unlink,
        "linked": lambda: path.symlink_to(Path("mine").resolve()),
        "journal": lambda: [flip(journal, at) for at in range(40, journal.stat().st_size, 300)],
        "stray file": lambda: write(path.parent / "model-00009-of-00009.safetensors", "stray"),
    }[damage]()
    assert resumed_bytes(*JOBS[name]) > 0
    assert contents("out") == contents("expected")
    assert damage != "linked" or Path("mine").read_bytes() == bytes(size)


def test_ctrl_c_keeps_nothing():
    interrupt(SPLIT, -int(signal.SIGINT))
    assert not leftovers()


def test_forgetting_force_does_not_lose_the_work():
    llama("out")
    interrupt((*SPLIT, "--force"))
    refused(*SPLIT, "-o", "out", says=["already exists"])
    assert resumed_bytes(*SPLIT, "--force") > 0
    assert contents("out") == contents("expected")


def test_the_folders_may_be_reached_by_other_paths():
    interrupt(SPLIT)
    os.rename("model", "moved")
    assert resumed_bytes("reshard", Path("moved").resolve(), *SPLIT[2:]) > 0
    assert contents("out") == contents("expected")
