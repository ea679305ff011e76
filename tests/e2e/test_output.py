"""An output appears whole or not at all, in little memory, and the source is never harmed."""

import contextlib
import json
import os
import pty
import signal
import struct
import subprocess
import time
from pathlib import Path

import pytest
from support import BUILD, SANITIZED, SHARDWRIGHT, all_raw, contents, llama, merges_to, refused, sw, write


def sparse_model(shapes):
    """Zeros that take no room on disk."""
    header, end = {}, 0
    for name, (rows, columns) in shapes.items():
        header[name] = {"dtype": "F32", "shape": [rows, columns], "data_offsets": [end, end + 4 * rows * columns]}
        end += 4 * rows * columns
    text = json.dumps(header).encode()
    Path("big.safetensors").write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate("big.safetensors", 8 + len(text) + end)
    return "big.safetensors"


@contextlib.contextmanager
def paused_split(*flags, stderr=subprocess.PIPE):
    """A long split, frozen while it writes."""
    command = [SHARDWRIGHT, "split", sparse_model({"w": (16384, 16384)}), "--fsdp", "2", "--threads", "1", "-o", "out"]
    with subprocess.Popen([*command, *flags], stderr=stderr, stdout=subprocess.DEVNULL) as process:
        while not list(Path().glob(".out.partial/*/files/rank-00001.safetensors")):
            assert process.poll() is None
            time.sleep(0.001)
        process.send_signal(signal.SIGSTOP)
        try:
            yield process
        finally:
            process.kill()


def test_an_existing_output_is_kept_unless_forced():
    llama()
    os.mkdir("out")
    sw("split", "model", "--tp", 4, "-o", "out")
    before = contents("out")
    refused("split", "model", "--tp", 2, "-o", "out", says=["out already exists", "--force"])
    refused("split", "model", "--tp", 99, "-o", "out", "--force", says=["tp = 99"])
    assert contents("out") == before
    sw("split", "model", "--tp", 2, "-o", "out/", "--force")
    assert contents("out").keys() == {
        "config.json",
        "shardwright.json",
        "rank-00000.safetensors",
        "rank-00001.safetensors",
    }
    assert sorted(os.listdir()) == ["model", "out"]


@pytest.mark.parametrize(
    ("output", "relation"),
    [
        ("a/model", "is"),
        ("a/model/x/y", "lies inside"),
        ("a", "contains"),
        ("link", "is"),
        ("a/../link/z", "lies inside"),
    ],
)
def test_an_output_that_overlaps_the_source_is_refused(output, relation):
    llama("a/model")
    os.symlink("a/model", "link")
    before = contents("a")
    refused("split", "a/model", "-o", output, "--force", says=[f"it {relation} the source"])
    assert contents("a") == before


def test_no_later_step_replaces_the_jobs_own_model():
    llama()
    before = contents("model")
    job = 'model = "model"\noutput.path = "out"\nsteps = ["split", { command = "merge", output.path = "model" }]'
    refused("run", write("job.toml", job), "--force", "--dtype", "f16", says=["it is the source"])
    assert contents("model") == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_job_leaves_the_old_output_and_runs_again(stop):
    llama()
    sw("split", "model", "--tp", 2, "-o", "out")
    before = contents("out")
    with paused_split("--force") as process:
        refused("split", "model", "-o", "out", "--force", says=["another job is writing"])
        process.send_signal(stop)
        process.send_signal(signal.SIGCONT)
        assert process.wait() == -stop
    assert contents("out") == before
    assert Path(".out.partial").exists() == (stop == signal.SIGKILL)
    sw("split", "model", "--tp", 4, "-o", "out", "--force")
    assert sorted(os.listdir()) == ["big.safetensors", "model", "out"]


def test_a_write_that_fails_leaves_the_old_output():
    llama()
    sw("split", "model", "--tp", 2, "-o", "out")
    before = contents("out")
    refused(
        "split", "model", "-o", "out", "--force", before="ulimit -f 16", says=["rank-00000.safetensors", "too large"]
    )
    assert contents("out") == before
    assert sorted(os.listdir()) == ["model", "out"]


def test_free_space_is_checked_first():
    model = sparse_model({"w": (2**20, 2**18)})
    job = write("job.toml", '[[rule]]\nmatch = "w"\nkind = "linear"')
    refused("split", model, "--config", job, "-o", "out", says=["w is a tensor"])
    os.rename(sparse_model({"fc.weight": (2**20, 2**18)}), "big.safetensors")
    write(job, '[[rule]]\nmatch = "fc"\nkind = "linear"\nmode = "replicate"')
    refused("split", model, "--config", job, "--tp", 1000, "-o", "out", says=["not enough free space", "1.10 PB"])


def test_progress_shows_on_a_terminal():
    controller, terminal = pty.openpty()
    with paused_split("--no-sync", stderr=terminal) as process:
        shown = ""
        os.set_blocking(controller, False)
        while "left" not in shown and process.poll() is None:
            time.sleep(0.15)
            process.send_signal(signal.SIGCONT)
            time.sleep(0.02)
            process.send_signal(signal.SIGSTOP)
            with contextlib.suppress(BlockingIOError):
                shown += os.read(controller, 4096).decode(errors="replace")
    assert all(word in shown for word in ("writing", "%", "of 1.07 GB", "B/s", "left")), shown


@pytest.mark.skipif(SANITIZED, reason="sanitizers need memory of their own")
def test_memory_does_not_depend_on_the_model():
    model = sparse_model({"big.weight": (8192, 16384), "small.weight": (64, 64)})
    job = write("job.toml", '[[rule]]\nmatch = "*"\nkind = "linear"\nmode = "row"')
    for command in (["split", model, "--config", job, "--tp", "2", "-o", "out"], ["merge", "out", "-o", "whole"]):
        measured = [BUILD / "tests/measure", SHARDWRIGHT, *command, "--no-sync", "--threads", "2"]
        _, peak_kib, read_bytes = subprocess.run(measured, capture_output=True, check=True).stderr.split()[-3:]
        assert int(peak_kib) < 32 * 1024
        assert int(read_bytes) < 1.02 * os.path.getsize(model)
    subprocess.run(["rm", "-r", "out", "whole"], check=True)


def test_512_ranks_under_a_small_limit_on_open_files():
    llama()
    limit = "ulimit -n 64"
    sw("split", "model", "--tp", 4, "--pp", 2, "--fsdp", 64, "-o", "out", "--no-sync", before=limit)
    sw("reshard", "out", "--tp", 2, "--fsdp", 256, "-o", "again", "--no-sync", before=limit)
    assert len(list(Path("again").glob("rank-*"))) == 512
    assert merges_to("again")


def test_only_ranks_fills_one_folder_with_the_bytes_of_a_whole_job():
    llama()
    layout = ("model", "--tp", 2, "--pp", 2)
    sw("split", *layout, "-o", "all")
    sw("split", *layout, "-o", "out", "--only-ranks", "0,3")
    refused("merge", "out", "-o", "whole", says=["rank-00001.safetensors, rank-00002.safetensors", "ranks 1-2"])
    refused("split", *layout, "-o", "out", "--only-ranks", "2-3", says=["rank-00003.safetensors already exists"])
    refused("split", "model", "--tp", 4, "-o", "out", "--only-ranks", "1", says=["another job's files"])
    refused("split", *layout, "-o", "out", "--only-ranks", "4", says=["within 0-3"])
    sw("split", *layout, "-o", "out", "--only-ranks", "1-2")
    assert contents("out") == contents("all")
    assert sorted(os.listdir("out")) == sorted(os.listdir("all"))


def test_outputs_follow_the_umask():
    llama()
    sw("split", "model", "-o", "out", before="umask 027")
    assert Path("out").stat().st_mode & 0o777 == 0o750
    assert {path.stat().st_mode & 0o777 for path in Path("out").iterdir()} == {0o640}


def test_side_files_travel_and_other_weights_do_not():
    llama()
    kept = ["tokenizer.json", "training_args.bin", "additional_chat_templates/chat.jinja", "read me ü.md"]
    left = [
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        "tf_model.h5",
        "onnx/model.onnx",
        "onnx/config.json",
        ".git/HEAD",
    ]
    for name in kept + left:
        (Path("model") / name).parent.mkdir(exist_ok=True)
        write(f"model/{name}", name)
    assert "pytorch_model.bin" in sw("split", "model", "--tp", 2, "-o", "out").stderr
    sw("merge", "out", "-o", "whole")
    merged, source = contents("whole"), contents("model")
    assert merged.keys() == {*kept, "config.json", "model.safetensors"}
    assert all(merged[name] == source[name] for name in [*kept, "config.json"])


def test_max_file_size_gives_numbered_files_and_an_index():
    whole = llama()
    sw("merge", "model", "-o", "out", "--max-file-size", "20kB")
    index = json.loads(Path("out/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in whole.values())
    files = sorted(set(index["weight_map"].values()))
    assert files == [f"model-{n + 1:05}-of-{len(files):05}.safetensors" for n in range(len(files))]
    assert all(sum(whole[t].nbytes for t, f in index["weight_map"].items() if f == name) <= 20_000 for name in files)
    assert all_raw("out") == all_raw("model")
