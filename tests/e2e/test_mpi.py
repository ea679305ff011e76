"""Jobs under mpirun, on this machine."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from faulting import KILL, finish, start
from support import BUILD, DATA, SANITIZED, SHARDWRIGHT, contents, flip, load, offset_of, sw, write

pytestmark = [
    pytest.mark.skipif(
        not (BUILD / "plugins/runtimes/mpi.so").exists() or not shutil.which("mpirun"), reason="needs Open MPI"
    ),
    pytest.mark.skipif(SANITIZED, reason="Open MPI is not built with sanitizers"),
]
REFERENCE = DATA / "gpt2/expected/reference.safetensors"


def mpirun(processes, *arguments, status=0, transport="vader", program=(SHARDWRIGHT,)):
    command = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", processes]
    command += ["--allow-run-as-root"] if os.geteuid() == 0 else []
    settings = {"mpi_yield_when_idle": 1, "pml": "ob1", "btl": f"self,{transport}", "oob_tcp_if_include": "lo",
                "btl_tcp_if_include": "lo", "btl_vader_single_copy_mechanism": "none",
                "odls_base_sigkill_timeout": 0}  # fmt: skip
    for key, value in settings.items():
        command += ["--mca", key, value]
    words = [*map(str, [*command, *program, *arguments])]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120, stdin=subprocess.DEVNULL)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture
def out():
    sw("split", DATA / "gpt2", "--tp", 4, "--pp", 2, "-o", "out", "--no-sync")
    return "out"


@pytest.mark.parametrize(("processes", "transport"), [(8, "vader"), (3, "tcp"), (9, "vader")])
@pytest.mark.usefixtures("slow")
def test_verify_on_any_number_of_processes(out, processes, transport):
    flags = ("--against", DATA / "gpt2", "--expect", REFERENCE, "--sequence-parallel", "--runtime", "mpi", "--json")
    assert json.loads(mpirun(processes, "verify", out, *flags, transport=transport).stdout)["ok"]


def test_decoding_is_verified_across_processes(out):
    decoding = json.loads(mpirun(3, "verify", out, "--seq", 4, "--generate", 2, "--json").stdout)["decoding"]
    assert decoding["ok"]
    assert len(decoding["modules"]) > 35


def test_tokens_reach_experts_in_other_processes():
    model = DATA / "glm4_moe"
    sw("split", model, "--ep", 3, "--tp", 2, "-o", "out", "--no-sync")
    mpirun(3, "verify", "out", "--against", model, "--expect", model / "expected/reference.safetensors")


def test_each_process_needs_only_its_own_ranks_files(out):
    for process in (0, 1):
        sw(
            "split",
            DATA / "gpt2",
            "--tp",
            4,
            "--pp",
            2,
            "--only-ranks",
            f"{4 * process}-{4 * process + 3}",
            "-o",
            process,
        )
    flags = ("--input", REFERENCE, "--generate", 5)
    own_folder = ("sh", "-c", 'exec "$0" forward "$OMPI_COMM_WORLD_RANK" "$@"', SHARDWRIGHT)
    mpirun(2, *flags, "-o", "mpi.safetensors", program=own_folder)
    sw("forward", out, *flags, "-o", "threads.safetensors")
    got = load("mpi.safetensors")
    assert np.abs(got["logits"] - load(REFERENCE)["logits"]).max() < 1e-4
    assert np.array_equal(got["output_ids"], load("threads.safetensors")["output_ids"])


def test_writing_is_shared_and_gives_the_same_bytes(out):
    jobs = [
        ("split", DATA / "gpt2", "--tp", 4, "--pp", 2),
        ("reshard", out, "--tp", 3, "--dtype", "bf16"),
        ("merge", out),
        ("merge", DATA / "llama", "--quantise", "fp8-channel"),
    ]
    for job in jobs:
        assert mpirun(3, *job, "-o", "together", "--force").stdout.count("wrote") == 1
        sw(*job, "-o", "alone", "--force")
        assert contents("together") == contents("alone")


@pytest.mark.parametrize("is_native", [False, True])
def test_processes_share_some_ranks_and_give_them_the_id_that_one_would(out, is_native):
    job = ("split", out if is_native else DATA / "gpt2", "--tp", 4, "--only-ranks", "1,3", "--no-sync")
    mpirun(2, *job, "-o", "together", "--runtime", "mpi")
    sw(*job, "-o", "alone")
    assert contents("together") == contents("alone")


def test_processes_whose_own_copies_differ_are_refused():
    for process in (0, 1):
        sw("split", DATA / "gpt2", "--set", f"layer_norm_epsilon=0.{process + 1}", "-o", process, "--no-sync")
    own_folder = ("sh", "-c", 'exec "$0" merge "$OMPI_COMM_WORLD_RANK" "$@"', SHARDWRIGHT)
    assert "do not see the same" in mpirun(2, "-o", "merged", program=own_folder, status=2).stderr
    assert sorted(os.listdir()) == ["0", "1"]


def test_a_rank_that_fails_ends_the_job_with_its_error(out):
    path = "out/rank-00006.safetensors"
    flip(path, offset_of(path, "transformer.h.3.mlp.c_fc.weight"))
    for job in (("forward", out, "--input", REFERENCE), ("merge", out)):
        message = mpirun(4, *job, "-o", "result", status=2).stderr
        assert message.count("error: ") == 1
        assert "rank-00006.safetensors" in message
    assert os.listdir() == ["out"]


def test_a_kernel_that_throws_on_one_rank():
    family = 'extends = "gpt2"\n[model]\nsteps = ["logits = fragile(head(embed(input_ids)))"]'
    flags = ("--family", "mine", "--plugin", write("mine.toml", family), "--plugin", BUILD / "tests/extras.so")
    job = ("verify", DATA / "gpt2", "--tp", 2, "--allow-key", "*", *flags)
    for done in (sw(*job, status=2), mpirun(2, *job, status=2)):
        assert "rank 1 failed in the model (op `fragile`, from extras.so): the device caught fire" in done.stderr


def test_real_gpt2(gpt2):
    sw("split", gpt2, "--tp", 4, "--pp", 2, "-o", "out", "--no-sync")
    assert "agrees with" in mpirun(8, "verify", "out", "--against", gpt2, "--runtime", "mpi").stdout
    shutil.rmtree("out")


def test_several_processes_go_on_from_a_killed_job(out):
    job = ("split", DATA / "gpt2", "--tp", 4, "--pp", 2, "-o", "again")
    assert finish(start(job, fault=f"sync:1:{KILL}"))[0] == KILL
    result = json.loads(mpirun(3, *job, "--json").stdout)
    assert result["resumed_bytes"] == sum(tensor.nbytes for tensor in load(DATA / "gpt2/model.safetensors").values())
    assert contents("again") == contents(out)


@pytest.mark.parametrize(
    ("command", "status"),
    [(("verify", "--expect", REFERENCE), 1), (("forward", "--input", REFERENCE, "-o", "r.safetensors"), 2)],
    ids=["verify", "forward"],
)
def test_a_damaged_shard_is_found_though_no_process_needs_all_of_it(command, status):
    sw("split", DATA / "gpt2", "-o", "one", "--no-sync")
    name = next(name for name in load("one/rank-00000.safetensors") if name.endswith("h.0.mlp.c_fc.weight"))
    flip("one/rank-00000.safetensors", offset_of("one/rank-00000.safetensors", name))
    done = mpirun(2, command[0], "one", "--tp", 2, *command[1:], "--runtime", "mpi", status=status)
    assert f"{name}: the checksum fails" in done.stdout + done.stderr


def test_processes_write_the_same_zips_as_one():
    job = ("split", DATA / "llama", "--tp", 2, "--format", "dcp", "--no-sync")
    sw(*job, "-o", "alone")
    mpirun(3, *job, "-o", "together", "--runtime", "mpi")
    assert contents("together") == contents("alone")


def test_verify_reports_damage_that_only_another_process_reads():
    sw("split", DATA / "gpt2", "--tp", 4, "-o", "four", "--no-sync")
    name = next(name for name in load("four/rank-00003.safetensors") if name.endswith("h.0.mlp.c_fc.weight"))
    flip("four/rank-00003.safetensors", offset_of("four/rank-00003.safetensors", name))
    done = mpirun(2, "verify", "four", "--tp", 2, "--expect", REFERENCE, "--runtime", "mpi", status=1)
    assert f"{name}: the checksum fails in four/rank-00003" in done.stdout
