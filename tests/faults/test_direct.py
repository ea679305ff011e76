"""Direct I/O gives the bytes that the page cache does, whatever fails or is refused.

The preloaded disk reports little memory, so a small job counts as large. Runs without it give the expected files.
"""

import ctypes
import errno
import mmap
import os
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from e2e.test_mpi import mpirun
from faulting import KILL, NFS, TERM, Job, calls_of, disk, each_of, finish, leftovers, start
from support import BUILD, SANITIZED, SHARDWRIGHT, contents, flip, header_of, llama, refused, sw, sw_json

SMALL = {"memory": 1 << 20}
COLD = SMALL | {"habits": "cold"}
JOBS = ["split", "merge", "overwrite", "only ranks"]
SPLIT = ("split", "model", "--tp", 2, "--pp", 2)
LIBC = ctypes.CDLL(None)
IO_URING_SETUP = 425


@pytest.fixture(autouse=True)
def direct_io(in_empty_folder):
    if b"liburing" not in (BUILD / "libshardwright.so").read_bytes():
        pytest.skip("built without liburing")
    ring = LIBC.syscall(IO_URING_SETUP, 1, ctypes.create_string_buffer(120))
    if ring < 0:
        pytest.skip("io_uring is refused here")
    os.close(ring)
    if subprocess.check_output(["stat", "-f", "-c", "%T", "."], text=True).strip() in ("tmpfs", "ramfs"):
        pytest.skip("needs a temporary folder on a disk")


def small_job(name, *flags):
    """1.6 MB, which is more than the writer then gathers. No piece starts at a multiple of a page."""
    return Job(name, *flags, width=2100)


def medium_model():
    """23 MB."""
    llama(layers=6, hidden=256, head_dim=64, width=512, vocab=4500)


def moved(calls):
    total = Counter()
    for kind, size in calls:
        total[kind] += size
    return total


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def cached_bytes(folder):
    pages = 0
    for path in Path(folder).rglob("*.safetensors"):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
            states = ctypes.create_string_buffer(-(-len(mapped) // mmap.PAGESIZE))
            assert LIBC.mincore(ctypes.byref(ctypes.c_char.from_buffer(mapped)), len(mapped), states) == 0
            pages += sum(state & 1 for state in states.raw)
    return pages * mmap.PAGESIZE


def evict(folder):
    for path in Path(folder).rglob("*.safetensors"):
        with path.open() as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert cached_bytes(folder) == 0


def test_a_large_job_leaves_the_page_cache_as_it_was():
    medium_model()
    sw(*SPLIT, "-o", "expected", "--no-sync")
    evict("model")
    sw(*SPLIT, "-o", "out", env=disk(**SMALL))
    sw("merge", "out", "-o", "merged", env=disk(**SMALL))
    sw("check", "merged", "--against", "model", env=disk(**SMALL))
    assert max(map(cached_bytes, ("model", "out", "merged"))) < 0.05 * size_of("model")
    assert contents("out") == contents("expected")


@pytest.mark.parametrize(
    ("memory", "flags", "is_cold", "kinds"),
    [
        (16, (), True, set()),
        (6, (), True, {"direct_read", "direct_write"}),
        (6, (), False, {"direct_write"}),
        (6, ("--no-sync",), True, set()),
        (3, ("--no-sync",), True, {"direct_read", "direct_write"}),
    ],
    ids=["small", "synced", "cached", "fits", "does not fit"],
)
def test_size_syncing_and_the_cache_choose_the_path(memory, flags, is_cold, kinds):
    llama(width=2100)
    if is_cold:
        evict("model")
    calls = calls_of((*SPLIT, "-o", "out", *flags), memory=memory * size_of("model"))
    assert {kind for kind, _ in calls if kind.startswith("direct")} == kinds


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to give a file to another user")
@pytest.mark.parametrize("is_cold", [True, False])
def test_a_source_of_another_user_whose_pages_the_kernel_will_not_list(is_cold):
    medium_model()
    os.chown("model/model.safetensors", 12345, 12345)
    os.chmod("model/model.safetensors", 0o644)
    if is_cold:
        evict("model")
    command = ["setpriv", "--bounding-set=-dac_override,-fowner", SHARDWRIGHT, *map(str, SPLIT), "-o", "out"]
    subprocess.run(command, env=os.environ | disk(log="calls.log", **SMALL), check=True, capture_output=True)
    assert ("direct_read" in Path("calls.log").read_text()) == is_cold


def test_headers_bring_little_else_into_the_cache():
    llama(layers=200, width=256)
    evict("model")
    sw("inspect", "model")
    cached = cached_bytes("model")
    _, header_bytes = header_of("model/model.safetensors")
    assert header_bytes <= cached < header_bytes + (128 << 10)


@pytest.mark.parametrize("habit", ["no_ring", "no_enter", "no_open", "no_alignment", "no_request"])
def test_where_it_is_refused_the_page_cache_serves(habit):
    llama(width=2100)
    sw(*SPLIT, "-o", "expected", "--no-sync")
    total = moved(calls_of((*SPLIT, "-o", "out"), habits=f"cold,{habit}", **SMALL))
    assert contents("out") == contents("expected")
    assert total["direct_read"] == total["direct_write"] == 0


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.usefixtures("slow")
def test_short_requests_and_missing_features_change_no_byte(name):
    job = small_job(name, "--threads", 3)
    for habits in ("", "short", NFS, "few_rings"):
        total = moved(calls_of(job.command, habits=f"cold,{habits}", **SMALL))
        assert contents("out") == job.new
        assert total["direct_write"] > size_of("out") / 2 and (total["direct_read"] > 0 or habits == "few_rings")
        job.reset()


@pytest.mark.parametrize("format", ["dcp", "megatron", "vllm"])
@pytest.mark.usefixtures("slow")
def test_formats_with_holes_between_their_tensors(format):
    llama(layers=24, width=2100)
    job = ("split", "model", "--tp", 2, "--format", format)
    sw(*job, "-o", "expected", "--no-sync")
    assert moved(calls_of((*job, "-o", "out"), **COLD))["direct_write"] > size_of("out") / 2
    assert contents("out") == contents("expected")
    assert moved(calls_of(("check", "out", "--against", "model"), **COLD))["direct_read"] > size_of("out")


@pytest.mark.usefixtures("slow")
def test_many_files_and_small_pieces_with_few_descriptors():
    llama(layers=2, hidden=256, head_dim=32, heads=8, kv_heads=8, width=2048, vocab=16000)
    job = ("split", "model", "--tp", 8, "--fsdp", 32, "--threads", 16)
    sw(*job, "-o", "expected", "--no-sync")
    limited = {"before": "ulimit -n 128", "env": disk(log="calls.log", memory=128 << 20, habits="cold")}
    sw(*job, "-o", "out", **limited)
    assert contents("out") == contents("expected")
    sw("merge", "out", "-o", "merged", "--threads", 16, **limited)
    sw("check", "merged", "--against", "model")
    assert {"direct_read", "direct_write"} <= set(Path("calls.log").read_text().split())


@pytest.mark.skipif(SANITIZED or not (BUILD / "plugins/runtimes/mpi.so").exists(), reason="needs Open MPI")
@pytest.mark.usefixtures("slow")
def test_processes_that_write_neighbouring_ranges(monkeypatch):
    medium_model()
    sw(*SPLIT, "-o", "expected", "--no-sync")
    with monkeypatch.context() as patch:
        for name, value in disk(log="calls.log", **COLD).items():
            patch.setenv(name, value)
        mpirun(3, *SPLIT, "-o", "out")
    assert contents("out") == contents("expected")
    assert "direct_write" in Path("calls.log").read_text()


@pytest.fixture(params=JOBS)
def counted(request):
    """A job, and how many calls of each kind it makes. Only the thorough run has them all."""
    if request.param != "overwrite":
        request.getfixturevalue("thorough")
    job = small_job(request.param, "--threads", 1)
    counts = Counter(kind for kind, _ in calls_of(job.command, **COLD))
    assert counts["direct_read"] > 0 and counts["direct_write"] > 2
    job.reset()
    return job, counts


def test_each_request_failing_in_turn(counted, record_property):
    job, counts = counted
    codes = {"direct_read": errno.EIO, "direct_write": errno.ENOSPC, "write": errno.EIO}
    for kind, code in codes.items():
        for number in each_of(counts[kind]):
            status, message = finish(start(job.command, fault=f"{kind}:{number}:{code}", **COLD))
            assert (status, os.strerror(code) in message) == (2, True), (kind, number, message)
            assert job.output() == job.old and (job.name == "only ranks" or not leftovers())
    job.require_no_harm(may_be_new=False)
    job.require_recovery(**COLD)
    record_property("faults", sum(counts[kind] for kind in codes))


@pytest.mark.usefixtures("slow")
def test_each_request_refused_cancelled_or_empty_in_turn(counted, record_property):
    job, counts = counted
    faults = [("submit", errno.EAGAIN), ("direct_read", 0)]
    faults += [(kind, code) for kind in ("direct_read", "direct_write") for code in (errno.EINVAL, errno.ECANCELED)]
    for kind, code in faults:
        for number in each_of(counts[kind]):
            job.require_recovery(fault=f"{kind}:{number}:{code}", **COLD)
    record_property("faults", sum(counts[kind] for kind, _ in faults))


@pytest.mark.usefixtures("slow")
def test_each_write_lost_until_its_file_is_closed(counted, record_property):
    job, counts = counted
    for number in each_of(counts["direct_write"]):
        refused(*job.command, "--no-sync", env=disk(fault=f"direct_write:{number}:0", **COLD), says=["Input/output"])
        assert job.output() == job.old
    record_property("faults", counts["direct_write"])


@pytest.mark.usefixtures("slow")
def test_a_disk_that_fills_up_meanwhile(counted):
    job, _ = counted
    size = sum(len(data) for file, data in job.new.items() if file.endswith("safetensors"))
    for room in (0, size // 3, size - 1):
        refused(*job.command, env=disk(habits=f"cold,{NFS}", room=room, **SMALL), says=["No space left on device"])
        assert job.output() == job.old
    job.require_no_harm()
    job.require_recovery(**COLD)


@pytest.mark.usefixtures("slow")
def test_a_kill_before_each_write(counted, record_property):
    job, counts = counted
    for kind in ("direct_write", "write"):
        for number in each_of(counts[kind]):
            assert finish(start(job.command, fault=f"{kind}:{number}:{KILL}", **COLD))[0] == KILL
            job.require_no_harm()
            job.require_recovery(**COLD)
    record_property("faults", counts["direct_write"] + counts["write"])


def test_a_source_that_shrinks_meanwhile():
    medium_model()
    process = start((*SPLIT, "-o", "out", "--threads", 1), fault=f"direct_read:1:{-int(signal.SIGSTOP)}", **COLD)
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
    os.truncate("model/model.safetensors", 10_000_001)
    process.send_signal(signal.SIGCONT)
    status, message = finish(process)
    assert (status, "model.safetensors" in message, "changed" in message) == (2, True, True), message
    assert not os.path.exists("out") and not leftovers()


@pytest.mark.parametrize("how", [KILL, TERM])
def test_resuming_reads_back_directly_and_trusts_only_what_is_sound(how):
    medium_model()
    job = (*SPLIT, "--threads", 1)
    writes = sum(kind == "direct_write" for kind, _ in calls_of((*job, "-o", "counted"), **COLD))
    sw(*job, "-o", "expected", "--no-sync")
    assert finish(start((*job, "-o", "out"), fault=f"direct_write:{writes * 4 // 5}:{how}", **COLD))[0] == how
    flip(sorted(Path().glob(".out.partial/*/files/*.safetensors"))[0], 300_000)
    evict(".out.partial")
    resumed = sw_json(*job, "-o", "out", env=disk(**SMALL))["resumed_bytes"]
    assert size_of("out") / 3 < resumed < size_of("out")
    assert cached_bytes("out") < 0.05 * size_of("out")
    assert contents("out") == contents("expected")
    assert not leftovers()
