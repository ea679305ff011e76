"""The search against brute force, and its exports."""

import itertools
import shlex

import pytest
import tomllib
from estimating import MIXTURE, ROW, config, estimated, flags, table
from pytest import approx
from support import DATA, merges_to, refused, sw, sw_json, write

SMALL = {"num_hidden_layers": 6, "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16,
         "vocab_size": 32000}  # fmt: skip


def search(status=0, **options):
    usual = {"gpu": "H100-80GB", "gpus": 4, "seq": 4096, "global_batch": 8}
    return sw_json("search", "model", *flags(**usual | options), status=status)


def every_layout(gpus, batch, layers):
    sizes = (1, 2, 4, 8)
    for tp, pp, dp, cp, micro in itertools.product(sizes, repeat=5):
        if tp * pp * dp * cp != gpus or batch % (dp * micro):
            continue
        interleaves = pp > 1 and batch // (dp * micro) % pp == 0
        chunks = range(1, layers // pp + 1) if interleaves else [1]
        for vpp, sp, zero, kind in itertools.product(chunks, {0, int(tp > 1)}, range(4), ("none", "selective", "full")):
            yield {"tp": tp, "pp": pp, "dp": dp, "cp": cp, "vpp": vpp, "sp": sp, "zero": zero, "recompute": kind,
                   "micro_batch": micro}  # fmt: skip


@pytest.mark.parametrize("memory", [7.5, 80])
def test_it_equals_brute_force(memory):
    config(**SMALL)
    write("gpu.toml", f'extends = "H100-80GB"\nmemory_gb = {memory}')
    job = ROW | {"gpu": "gpu.toml", "gpus": 4, "layers": 6, "global_batch": 8}
    rows = estimated(table([job | layout for layout in every_layout(4, 8, 6)]))
    assert memory == 80 or 0 < sum(row["fits"] == "1" for row in rows) < len(rows) / 2
    best = {}
    for row in sorted(rows, key=lambda row: float(row["est_step_s"])):
        if row["fits"] == "1":
            best.setdefault(tuple(int(row[axis]) for axis in ("tp", "pp", "dp", "cp")), float(row["est_step_s"]))
    for top in (2, 100):
        found = {}
        for one in search(gpu="gpu.toml", top=top)["layouts"]:
            found.setdefault(tuple(one["layout"][axis] for axis in ("tp", "pp", "dp", "cp")), one["step_s"])
        assert found == approx(dict(list(best.items())[: len(found)]), rel=1e-5)
    assert found.keys() == best.keys()


def test_pins_hold_and_each_row_is_what_estimate_gives():
    config(**SMALL)
    pins = {"tp": 2, "zero": 0, "recompute": "full", "micro_batch": 2}
    layouts = search(**pins, no_sequence_parallel=True)["layouts"]
    assert len(layouts) == 3
    for one in layouts:
        assert one["layout"].items() >= (pins | {"sequence_parallel": False}).items()
        words = flags(**{key: value for key, value in one["layout"].items() if key != "sequence_parallel"})
        alone = sw_json("estimate", "model", *words, *flags(gpu="H100-80GB", seq=4096, global_batch=8))
        assert (one | {"notes": []}).items() >= alone.items()


def test_the_balancer_takes_blocks_off_the_stage_with_a_heavy_head():
    config(**SMALL | {"num_hidden_layers": 8, "vocab_size": 128000})
    answer = search(pp=4, vpp=1, micro_batch=1)
    blocks = [stage["blocks"] for stage in answer["balanced"]["stages"]]
    assert sum(blocks) == 8 and blocks[-1] < 2
    assert answer["balanced"]["step_s"] < 0.9 * answer["layouts"][0]["step_s"]


def test_a_pinned_layout_that_megatron_cannot_run_is_listed_without_flags():
    config(**SMALL)
    (only,) = search(gpus=2, pp=2, vpp=2, micro_batch=1, global_batch=9)["layouts"]
    assert "launch" not in only


def test_when_nothing_fits():
    config()
    answer = search(gpu="A100-40GB", gpus=2, global_batch=12, status=1)
    assert answer["layouts"] == [] and answer["nearest_miss"]["needed_gib"] > 8e9 * 18 / 2 / 2**30
    # 18 bytes for each of 8 billion parameters need more than three of them.
    assert answer["fewest_gpus"] in range(4, 7)
    assert search(gpu="A100-40GB", gpus=answer["fewest_gpus"], global_batch=12, recompute="full", top=1)["layouts"]
    assert not search(gpu="A100-40GB", gpus=3, global_batch=12, status=1)["layouts"]


def test_pins_that_leave_nothing():
    config(**SMALL)
    job = ("search", "model", "--gpu", "H200", "--global-batch", 8)
    refused(*job, "--gpus", 12, "--tp", 8, says=["8 or 16 GPUs"])
    refused(*job, "--gpus", 7, says=["no layout of 7 GPUs is valid", "multiple of 7"])
    refused(*job, "--gpus", 4, "--zero", 1, "--export", "torchtitan", says=["valid for torchtitan"])
    refused(*job, "--gpus", 4, "--export", "megatorn", says=["did you mean `megatron`"])


def test_megatron_flags():
    config(**SMALL | MIXTURE)
    pins = {"gpus": 8, "tp": 2, "pp": 2, "vpp": 1, "cp": 1, "ep": 4, "zero": 1, "micro_batch": 2, "recompute": "full"}
    words = shlex.split(search(**pins, export="megatron", precision="fp8")["layouts"][0]["launch"])
    expected = {
        "tensor-model-parallel-size": "2",
        "pipeline-model-parallel-size": "2",
        "expert-model-parallel-size": "4",
        "expert-tensor-parallel-size": "1",
        "pipeline-model-parallel-layout": "Ett|ttL",
        "seq-length": "4096",
        "micro-batch-size": "2",
        "global-batch-size": "8",
        "recompute-granularity": "full",
        "fp8-format": "hybrid",
    }
    assert {name: words[words.index(f"--{name}") + 1] for name in expected} == expected
    assert {"--sequence-parallel", "--use-distributed-optimizer"} <= set(words)


def test_an_export_keeps_to_what_the_target_runs():
    config(**SMALL, num_key_value_heads=2)
    assert {one["layout"]["tp"] for one in search(top=100)["layouts"]} == {1, 2, 4}
    assert {one["layout"]["tp"] for one in search(top=100, export="megatron")["layouts"]} == {1, 2}
    assert 1 not in {one["layout"]["zero"] for one in search(top=100, export="torchtitan")["layouts"]}
    assert {one["layout"]["zero"] for one in search(top=100, export="mindformers")["layouts"]} <= {0, 1}


def test_torchtitan_settings():
    config(**SMALL)
    search(export="torchtitan", pp=2, dp=2, vpp=1, micro_batch=2, zero=3, recompute="selective", output="train.toml")
    with open("train.toml", "rb") as file:
        settings = tomllib.load(file)
    assert settings["training"] == {"seq_len": 4096, "local_batch_size": 4, "global_batch_size": 8}
    assert settings["activation_checkpoint"] == {"mode": "selective", "selective_ac_option": "op"}
    first, second = settings["parallelism"]["module_fqns_per_model_part"]
    assert first + second == ["tok_embeddings", *(f"layers.{n}" for n in range(6)), "norm", "output"]
    wanted = {"data_parallel_shard_degree": 2, "pipeline_parallel_degree": 2, "pipeline_parallel_microbatch_size": 2}
    assert settings["parallelism"].items() >= wanted.items()


def test_mindformers_yaml_reads_back_as_a_plan():
    config(**SMALL)
    pins = {"pp": 2, "tp": 2, "vpp": 2, "micro_batch": 1, "recompute": "full"}
    search(export="mindformers", output="train.yaml", **pins)
    scored = sw_json("balance", "model", *flags(gpu="H100-80GB", global_batch=8, score="train.yaml", **pins))["scored"]
    assert sum(map(sum, scored[0]["layers"]["blocks_from_0"]["full"])) == 6
    with open("train.yaml") as file:
        assert "  data_parallel: 1\n  model_parallel: 2\n  pipeline_stage: 2\n" in file.read()


def test_split_accepts_the_job_file(tmp_path):
    odd = tmp_path / 'it\'s "a" \\ $model'
    odd.symlink_to(DATA / "llama")
    sw("search", odd, *flags(gpu="H200", gpus=4, tp=2, pp=2, seq=16, global_batch=4, export="toml", output="job.toml"))
    sw("run", "job.toml", "--no-sync")
    assert len(list((tmp_path / "shards").glob("rank-*"))) == 4 and merges_to("shards", DATA / "llama")
