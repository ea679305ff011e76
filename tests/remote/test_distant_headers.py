"""Each read of a distant file is a round trip, so no format makes them one after another, or fetches values to plan."""

import re
import shutil
import threading
from pathlib import Path

import pytest
from formats.archives import as_views, torch_save
from remote.proxy import before
from support import DATA, all_raw, llama, load, save, sw, sw_json

LARGE = {"layers": 2, "hidden": 256, "heads": 4, "kv_heads": 4, "head_dim": 64, "width": 512, "vocab": 512}


def meeting(s3, target, parties):
    """Holds back the first reads that match until so many are in flight. Returns who waited for the others in vain."""
    barrier, alone = threading.Barrier(parties, timeout=10), []

    def wait(exchange):
        try:
            barrier.wait()
        except threading.BrokenBarrierError:
            alone.append(exchange.path)

    return s3.proxy.rule(before(wait), method="GET", where=target, times=parties), alone


def first_read_of_each(pattern):
    seen = set()

    def is_first(exchange):
        is_new = re.search(pattern, exchange.path) and exchange.path not in seen
        seen.add(exchange.path)
        return is_new

    return is_first


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("folder", "files", "count"),
    [
        ("llama", r"of-00003\.safetensors", 3),
        ("formats/torch/bin", r"of-00002\.bin", 2),
        ("formats/torch/dcp", r"\.distcp", 2),
        ("formats/torch/dcp_safetensors", r"shard-", 2),
        ("formats/torch/meta3", r"\.pth", 4),
        ("formats/torch/verl", r"/model_world", 2),
        ("formats/deepspeed/zero3", r"rank_[12].*optim", 2),
        ("formats/megatron/llama/legacy", r"mp_rank_01", 2),
        ("formats/megatron/llama/dist", r"_0\.distcp", 4),
        ("formats/sat/llama", r"_states\.pt", 2),
    ],
)
def test_files_are_opened_side_by_side(s3, folder, files, count):
    url = s3.upload(DATA / folder, "model")
    rule, alone = meeting(s3, first_read_of_each(files), count)
    distant = sw_json("inspect", url, "--threads", 1)
    assert (rule.hits, alone) == (count, [])
    assert distant["tensors"] == sw_json("inspect", DATA / folder)["tensors"]


@pytest.mark.parametrize("format", ["native", "vllm"])
def test_ranks_of_safetensors_are_opened_side_by_side(s3, format):
    llama(kv_heads=4)
    sw("split", "model", "--tp", 4, "--format", format, "-o", "source", "--no-sync")
    url = s3.upload("source", "model")
    rule, alone = meeting(s3, first_read_of_each(r"rank-0*[123]"), 3)
    sw("inspect", url, "--threads", 1)
    assert (rule.hits, alone) == (3, [])


def test_small_chunks_and_items_of_bytes_share_their_requests(s3):
    folder = DATA / "formats/megatron/llama/dist"
    url = s3.upload(folder, "model")
    s3.proxy.clear()
    sw("inspect", url)
    assert sum(one.path.endswith(".distcp") for one in s3.proxy.log) <= 2 * len(list(folder.rglob("*.distcp")))


def written_as(format):
    tensors = llama(**LARGE)
    if format == "torch":
        torch_save("source/pytorch_model.bin", as_views(tensors))
        shutil.copy("model/config.json", "source")
    else:
        sw("split", "model", "--tp", 2, "--format", format, "-o", "source", "--no-sync")


@pytest.mark.parametrize("format", ["native", "dcp", "torch"])
def test_a_plan_fetches_headers_and_a_merge_each_byte_once(s3, format):
    written_as(format)
    url = s3.upload("source", "model")
    s3.proxy.clear()
    sw("plan", url, "--tp", 4)
    assert s3.proxy.bytes_down < 0.04 * size_of("source")
    s3.proxy.clear()
    sw("merge", url, "-o", "merged", "--no-sync")
    assert s3.proxy.bytes_down < 1.05 * size_of("source")
    assert all_raw("merged") == all_raw("model")


@pytest.mark.parametrize(("format", "file"), [("dcp", "__1_0.distcp"), ("torch", "pytorch_model.bin")])
def test_the_headers_in_one_file_are_asked_for_together(s3, format, file):
    written_as(format)
    url = s3.upload("source", "model")
    (path,) = Path("source").glob(file)

    def is_between_tensors(exchange):
        start = int(re.search(r"\d+", exchange.headers.get("range", "0"))[0])
        return exchange.path.endswith(file) and 0.2 < start / path.stat().st_size < 0.9

    rule, alone = meeting(s3, is_between_tensors, 6)
    sw("inspect", url, "--threads", 1)
    assert (rule.hits, alone) == (6, [])


def test_other_weights_beside_the_model_cost_only_their_headers(s3):
    tensors = llama(**LARGE)
    torch_save("model/pytorch_model.bin", as_views(tensors))
    save("model/smoothed.safetensors", {name: values + 1 for name, values in load("model/model.safetensors").items()})
    for name in ("tf_model.h5", "64.tflite", "onnx/decoder_model.onnx"):
        Path("model", name).parent.mkdir(exist_ok=True)
        Path("model", name).write_bytes(bytes(1 << 20))
    url = s3.upload("model", "model")
    s3.proxy.clear()
    sw("plan", url, "--tp", 2)
    assert s3.proxy.bytes_down < 0.02 * size_of("model")
    assert not [one.path for one in s3.proxy.log if one.bytes_down and re.search(r"\.(h5|tflite|onnx)$", one.path)]
