"""Plans going out to other tools and to `split`, and coming in from MindFormers and from dry runs."""

import json
import re
import shlex
from itertools import chain
from pathlib import Path

import pytest
import yaml
from balancing import layers, saved
from support import llama, merges_to, ranks, refused, shared, sw, sw_json, write

TWO_BODIES = [{"name": "dense", "nb_layer": 5, "time": 3}, {"name": "moe", "nb_layer": 14, "memory_activation": 150}]
INTERLEAVED = {"interleave": 2, "schedule": "interleaved"}


def by_cell(plan, kind=None):
    grids = [grid for body in plan["layers"].values() for name, grid in body.items() if kind in (None, name)]
    return [sum(counts) for counts in zip(*(chain(*grid) for grid in grids), strict=True)]


def score(text, *flags):
    return sw_json("balance", "layers.json", "--score", write("mine.yaml", text), *flags)["scored"]


@pytest.mark.parametrize("memory", [2100, 2600, 3300])
def test_a_mindformers_export_is_the_plan_that_was_scored(memory):
    file = layers(*TWO_BODIES, **INTERLEAVED, memory_limit=memory)
    ours = sw_json("balance", file, "--export", "mindformers", "-o", "ours.yaml")
    config = yaml.safe_load(Path("ours.yaml").read_text())
    assert {"offset": config["model"]["model_config"]["offset"], **config["recompute_config"]} == ours["mindformers"]
    (again,) = score(Path("ours.yaml").read_text())
    assert (again["layers"], again["step_time"]) == (ours["layers"], ours["step_time"])


@pytest.mark.parametrize(("memory", "how"), [(1990, "uniform"), (3000, "block"), (4100, "selective"), (9000, None)])
def test_a_megatron_export_is_the_plan_that_was_scored(memory, how):
    file = layers({"nb_layer": 20}, **INTERLEAVED, memory_limit=memory)
    ours = sw_json("balance", file, "--export", "megatron", "-o", "flags.txt")
    words = shlex.split(Path("flags.txt").read_text())
    assert words == ours["megatron"]["flags"]
    flags = dict(zip(words[::2], words[1::2], strict=True))
    layout = re.sub(r"t\*(\d+)", lambda match: "t" * int(match[1]), flags["--pipeline-model-parallel-layout"])
    assert re.fullmatch(r"E[t|]+L", layout)
    sizes = [cell.count("t") for cell in layout.split("|")]
    assert sizes == by_cell(ours)
    assert flags.get("--recompute-method", flags.get("--recompute-granularity")) == how
    if how == "block":
        assert by_cell(ours, "full") == [min(size, int(flags["--recompute-num-layers"])) for size in sizes]
        assert set(ours["layers"]["block"]) == {"none", "full"}
    else:
        assert by_cell(ours, {"uniform": "full", "selective": "select", None: "none"}[how]) == sizes


@pytest.mark.parametrize(
    "text",
    [
        "offset: [0, 1, -1]\nrecompute: [2, 1, 0]\nselect_recompute: True\nselect_comm_recompute: 0",
        "\ufeffoffset:\r\n- [0, +1, -1]\r\nrecompute: [[2, 1, null]]\r\nselect_recompute: yes\r\n",
        "mine: {offset: [[0, 1, -1]], recompute: [2, 1, false], select_recompute: [4, 5, 3], show: true}",
        "base: &base {recompute: [2, 1, 0], select_recompute: false}\nparallel_config: {pipeline_stage: 3}\n"
        "model: {model_config: {num_layers: 12, offset: [0, 1, -1]}}\n"
        "recompute_config: {<<: *base, select_recompute: true}",
    ],
    ids=["alone", "windows", "named", "training"],
)
def test_a_users_yaml_is_scored_in_any_of_its_forms(text):
    layers()
    assert score(text)[0]["layers"] == {"block": {"select": [[2, 4, 3]], "full": [[2, 1, 0]]}}


def test_a_training_config_gives_the_shape_and_flat_lists_are_dealt_over_chunks():
    layers(stages=None, interleave=None, micro_batches=None, schedule=None, memory_limit=3000)
    text = (
        "parallel_config: {pipeline_stage: 2, micro_batch_num: 4}\nrecompute_config: {recompute: [3, 0]}\n"
        "model: {model_config: {pp_interleave_num: 2, offset: [1, -1]}}"
    )
    assert score(text)[0]["layers"] == {"block": {"none": [[2, 2], [3, 2]], "full": [[2, 0], [1, 0]]}}
    assert "yours" in sw("balance", "layers.json", "--score", "mine.yaml").stdout
    refused("balance", "layers.json", "--score", "mine.yaml", "--pp", 3, says=["mine.yaml:1", "stages = 2"])


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("offset: [1, 0, 0]", ["mine.yaml:1 (offset)", "13 of 12", "add up to 0"]),
        ("offset: [0, 0]", ["1 list of 3 numbers"]),
        ("offset: [4, -4, 0]", ["chunk 0 of stage 1 is empty"]),
        ("offset: 0\nrecompute: [5, 0, 0]", ["mine.yaml:2", "5 of 4 layers"]),
        ("offset: 0\nselect_recompute: [feed_forward]", ["no known cost"]),
        ("offset: 0\nselect_comm_recompute: true", ["`comm`, which `block` does not offer"]),
        ("recompute: true", ["`offset` is missing"]),
        ("", ["holds no plan"]),
        ("offset: [0, 0", ["not valid YAML"]),
        ("offset: &self [*self]", ["too large"]),
    ],
)
def test_a_bad_plan_to_score_is_refused(text, says):
    refused("balance", layers({"memory_select_comm": None}), "--score", write("mine.yaml", text), says=says)


def blocks_by_stage(folder):
    return [sorted({int(name.split(".")[2]) for name in rank if ".layers." in name}) for rank in ranks(folder)]


def test_split_follows_the_plan_that_balance_wrote():
    llama(layers=12)
    sizes = by_cell(sw_json("balance", layers(), "-o", "plan.json"))
    assert sizes != [4, 4, 4]
    sw("split", "model", "--stage-plan", "plan.json", "-o", "out")
    assert [len(blocks) for blocks in blocks_by_stage("out")] == sizes
    refused("plan", "model", "--stage-plan", "plan.json", "--pp", 2, says=["is for pp = 3, not 2"])
    refused("plan", "model", "--stage-plan", "plan.json", "--layers", "4,4,4", says=["only one of"])
    llama("other", layers=3)
    refused("plan", "other", "--stage-plan", "plan.json", says=["plan.json", "12 blocks"])


@pytest.mark.parametrize(
    ("run", "blocks", "tail"),
    [({}, [[0], [1, 2, 4], [3, 5, 6]], 2), ({"schedule": "zb_v"}, [[0], [1, 2, 6], [3, 4, 5]], 0)],
    ids=["looped", "v"],
)
def test_the_schedule_decides_the_stage_of_each_block(run, blocks, tail):
    llama(layers=7)
    grids = {"none": [[1, 1, 1], [0, 1, 2]], "full": [[0, 1, 0], [0, 0, 0]]}
    job = write("job.toml", 'model = "model"\npipeline.plan = "plan.json"')
    saved({"layers": {"block": grids}, "run": run}, "plan.json")
    sw("split", "--config", job, "-o", "out")
    assert blocks_by_stage("out") == blocks
    for name, stage in (("model.embed_tokens.weight", 0), ("model.norm.weight", tail), ("lm_head.weight", tail)):
        assert [name in rank for rank in ranks("out")] == [s == stage for s in range(3)]
    assert merges_to("out")


def dry_runs(offset, recompute, stage_ids):
    """The peaks of 6 stages, with 200 MB of parameters, 100 and 10 of activations, and a constant of 50."""
    peaks = [50 + (4 + o) * 200 + (6 - s) * ((4 + o - r) * 100 + r * 10)
             for s, (o, r) in enumerate(zip(offset, recompute, strict=True))]  # fmt: skip
    bodies = {"stage_id": stage_ids, "memories": [peaks[s] for s in stage_ids]}
    config = {
        "pipeline_config": {"pipeline_num": 6, "num_layer": 24, "offset": offset},
        "recompute_config": {"recompute": recompute},
        "time_config": {"head": 1, "body": 5, "tail": 9},
        "memory_usage": {"head_memory": peaks[0] + 300, "tail_memory": peaks[5] + 500, "body_memories": bodies},
    }
    return write("dry.yaml", yaml.safe_dump(config))


def test_calibration_recovers_the_sizes_and_its_layer_file_predicts_the_run():
    offset, recompute = [0, 1, -1, 2, -2, 0], [1, 2, 0, 3, 1, 0]
    fit = sw_json("balance", "--calibrate", dry_runs(offset, recompute, [1, 2, 3, 4]), "-o", "layers.json")
    assert fit["sizes"] == {"memory_parameter": 200, "memory_activation": 100, "memory_recompute": 10, "head": 300,
                            "tail": 500, "constant_memory": 50}  # fmt: skip
    usage = yaml.safe_load(Path("dry.yaml").read_text())["memory_usage"]
    (run,) = score(f"offset: {offset}\nrecompute: {recompute}", "--micro-batches", 6, "--memory", 9000)
    assert run["peak_memory"] == [usage["head_memory"], *usage["body_memories"]["memories"], usage["tail_memory"]]


def test_calibration_says_what_the_runs_do_not_determine():
    even = [0] * 6
    refused("balance", "--calibrate", dry_runs(even, [1, 2, 0, 3, 1, 0], [1, 2]), says=["do not determine"])
    refused("balance", "--calibrate", dry_runs(even, [1, 0, 0, 0, 0, 0], [1, 2, 3]), says=["activations with `full`"])
    refused("balance", "--calibrate", dry_runs(even, even, [0, 1]), says=["no inner stage"])
    assert "not determined" in sw("balance", "--calibrate", dry_runs(even, [4] * 6, [1, 2, 3])).stdout


@pytest.mark.parametrize("name", ["mem", "mem_lstsq", "mem_pp4", "init_demopp4"])
def test_calibration_matches_the_reference_and_names_negative_sizes(name):
    (case,) = [c for c in json.loads(shared("pipeline/calibration.json").read_text())["cases"] if c["name"] == name]
    expected = dict(case["peer_fit"])
    constant = expected["constant_memory"] = expected.pop("stage_const_mem")
    for end in ("head", "tail"):
        expected[end] -= constant or 0
    negative = {key for key, size in expected.items() if (size or 0) < 0}
    fit = sw_json(
        "balance", "--calibrate", write("dry.yaml", yaml.safe_dump(case["config"])), status=int(any(negative))
    )
    # The reference has four decimals, and head and tail are differences of two such figures.
    assert fit["sizes"] == pytest.approx(expected, abs=1.1e-4)
    assert set(fit["negative"]) == negative
