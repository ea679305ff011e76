"""Limits, launchers and pipes around the command: it works or says why not, and never hangs."""

import csv
import io
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import BUILD, DATA, SANITIZED, SHARDWRIGHT, all_raw, llama, load, refused, save, sw, sw_json, write

REFERENCE = DATA / "llama/expected/reference.safetensors"
needs_mpi = pytest.mark.skipif(
    SANITIZED or not (BUILD / "plugins/runtimes/mpi.so").exists() or not shutil.which("mpirun"),
    reason="needs Open MPI, which is not built with sanitizers",
)
RUNS = """model,gpu,gpus,layers,hidden,ffn,heads,vocab,tp,recompute,seq,micro_batch,global_batch,step_s
a,H100-80GB,8,8,2048,8192,16,32000,2,none,4096,1,16,1.5
b,H100-80GB,8,8,2048,8192,16,32000,2,none,2048,1,16,0.8
"""


@pytest.mark.skipif(SANITIZED, reason="sanitizers need address space of their own")
@pytest.mark.parametrize("limit", ["-v 200000", "-v 300000", "-v 400000", "-v 1200000", "-d 100000", "-v unlimited"])
def test_a_limited_address_space_and_any_number_of_threads_give_the_right_logits(limit):
    flags = ("--tp", 4, "--threads", 1024, "--input", REFERENCE)
    sw("forward", DATA / "llama", *flags, "-o", "out.safetensors", "--no-sync", before=f"ulimit {limit}")
    assert np.abs(load("out.safetensors")["logits"] - load(REFERENCE)["logits"]).max() < 1e-4


@pytest.mark.skipif(SANITIZED, reason="sanitizers need address space of their own")
def test_too_little_address_space_is_an_error():
    flags = ("--tp", 2, "--batch", 65536, "--seq", 32)
    refused("verify", DATA / "llama", *flags, before="ulimit -v 200000", says=["memory"])


def in_two_processes(script):
    command = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", "2", "--mca", "oob_tcp_if_include", "lo"]
    command += ["--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca", "odls_base_sigkill_timeout", "0"]
    command += ["--allow-run-as-root"] if os.geteuid() == 0 else []
    words = [*command, "sh", "-c", script, SHARDWRIGHT]
    return subprocess.run(words, capture_output=True, text=True, timeout=120, stdin=subprocess.DEVNULL)


def only_the_first(command):
    wait = "while [ ! -e done ]; do sleep 0.05; done"
    return in_two_processes(f'if [ "$OMPI_COMM_WORLD_RANK" = 0 ]; then {command}; touch done; else {wait}; fi')


@needs_mpi
def test_a_child_of_one_mpi_process_works_alone():
    llama()
    assert only_the_first('"$0" merge model -o out --no-sync').returncode == 0
    assert all_raw("out") == all_raw("model")


@needs_mpi
def test_waiting_for_mpi_processes_that_never_come_ends():
    llama()
    message = only_the_first('SHARDWRIGHT_MPI_WAIT=1 "$0" merge model -o out --runtime mpi').stderr
    assert "did not join within 1 s" in message and "--runtime threads" in message


@needs_mpi
def test_children_of_all_mpi_processes_work_together_if_told_to():
    llama()
    done = in_two_processes('"$0" merge model -o out --runtime mpi --no-sync || exit 1')
    assert (done.returncode, done.stdout.count("wrote")) == (0, 1), done.stderr


@needs_mpi
def test_one_mpi_process_writes_a_report():
    llama()
    done = in_two_processes('exec "$0" plan model --tp 2 --report plan.html')
    assert done.returncode == 0 and Path("plan.html").exists(), done.stderr


def srun(task, tasks=2):
    return {
        "SLURM_PROCID": str(task),
        "SLURM_NTASKS": str(tasks),
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": str(tasks),
    }


def test_the_tasks_of_srun_do_not_each_run_the_whole_job():
    llama()
    for task in (0, 1):
        refused("merge", "model", "-o", "out", env=srun(task), says=["srun started 2 tasks", "--runtime threads"])
    assert os.listdir() == ["model"]
    sw("merge", "model", "-o", "one task", "--no-sync", env=srun(0, tasks=1))
    sw("merge", "model", "-o", "its own", "--no-sync", "--runtime", "threads", env=srun(1))


def test_slurm_refuses_no_job_that_runs_once():
    llama()
    sw("merge", "model", "-o", "in a batch script", "--no-sync", env={"SLURM_PROCID": "0", "SLURM_NTASKS": "4"})
    child = ["sh", "-c", '"$0" merge model -o child --no-sync || exit 1', SHARDWRIGHT]
    subprocess.run(child, env=os.environ | srun(0), check=True)
    for task in (0, 1):
        sw("split", "model", "--tp", 2, "--only-ranks", task, "-o", "out", "--no-sync", env=srun(task))
    sw("check", "out", "--against", "model", env=srun(1))


def test_a_table_with_tabs_comes_out_with_tabs():
    printed = sw("estimate", "--table", write("runs.tsv", RUNS.replace(",", "\t"))).stdout
    rows = list(csv.DictReader(io.StringIO(printed), delimiter="\t"))
    assert [(row["model"], row["fits"]) for row in rows] == [("a", "1"), ("b", "1")]


def test_rows_of_units_and_totals_are_no_runs():
    header, *runs = RUNS.splitlines()
    others = [
        ",,#,,,,,tokens,,,tokens,,sequences,(s)",
        "Total:,,16,16,4096,,,,,,6144,,,2.3",
        ",Mean,8,8,2048,,,,,,3072",
    ]
    messy = write("messy.csv", "\n".join([header, others[0], *runs, *others[1:], "measured in May"]))
    clean = write("clean.csv", RUNS)
    for flag in ("--table", "--calibrate"):
        assert sw_json("estimate", flag, messy)["rows"] == sw_json("estimate", flag, clean)["rows"]
    done = sw("estimate", "--table", messy)
    assert [row["fits"] for row in csv.DictReader(io.StringIO(done.stdout))] == ["", "1", "1", "", "", ""]
    assert "messy.csv:2, 5-7" in done.stderr
    refused(
        "estimate", "--table", write("slip.csv", RUNS.replace("b,H100-80GB", "Qwen-Max,")), says=["slip.csv:3 (gpu)"]
    )


def test_zeros_of_either_sign_are_equal():
    for name, values in {"plus": [0.0, 1], "minus": [-0.0, 1], "tiny": [1e-45, 1]}.items():
        save(f"{name}.safetensors", {"w": np.array(values, np.float32)})
    assert "equals" in sw("check", "plus.safetensors", "--against", "minus.safetensors").stdout
    assert "1 element differs" in sw("check", "minus.safetensors", "--against", "tiny.safetensors", status=1).stdout
