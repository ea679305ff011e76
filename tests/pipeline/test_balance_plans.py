"""The plans that `balance` finds and the figures that it gives for them."""

import json
import random
import xml.etree.ElementTree as ET

import pytest
from balancing import INSTANCES, instance, layers, reference, saved
from support import refused, shared, sw, sw_json


@pytest.mark.parametrize("name", INSTANCES)
def test_reference_instance(name):
    known = json.loads(shared(f"pipeline/instances/{name}").read_text())
    given = saved({key: known[key] for key in ("layers_description", "run")})
    ours = sw_json("balance", given, status=0 if known["feasible"] else 1)
    scored = reference()(known, ours)
    assert scored["valid"]
    assert scored["fits"] == ours["fits"] == known["feasible"]
    assert ours["step_time"] == pytest.approx(scored["step_time"], abs=1e-6)
    assert ours["peak_memory"] == pytest.approx(scored["peak_memory"], abs=1e-6)
    if best := known["best_known"]:
        assert scored["step_time"] <= best["step_time"] * (1 if best["proven_optimal"] else 1.005)
        assert scored["step_time"] <= (known["peer_best_step_time"] or float("inf"))
        assert ours["lower_bound"] <= best["step_time"]


@pytest.mark.parametrize("seed", range(24))
def test_any_plan_scores_as_the_reference_does(seed):
    draw = random.Random(seed)
    p, v = draw.randint(1, 4), draw.randint(1, 3)
    schedule = "1f1b" if v == 1 else draw.choice(["interleaved", "interleaved_less_memory"])
    grids = {kind: [[draw.randint(kind == "none", 2) for _ in range(p)] for _ in range(v)]
             for kind in ("none", "select", "comm", "both", "full")}  # fmt: skip
    costs = {"forward_time": 5.5, "backward_time": 9, "select_rec_time": 11, "select_comm_coef": 0.3,
             "both_comm_select_time": 14, "recompute_time": 17.5, "backward_coef": 0.02}  # fmt: skip
    body = dict(draw.sample(sorted(costs.items()), 3), nb_layer=sum(sum(map(sum, grid)) for grid in grids.values()))
    problem = instance(body, stages=p, interleave=v, micro_batches=draw.randint(p, 3 * p), schedule=schedule,
                       memory_limit=1, constant_memory=7)  # fmt: skip
    plan = {"layers": {"block": grids}}
    expected = reference()(problem, plan)
    command = ["balance", saved(problem), "--score", saved(plan, "plan.json")]
    if "backward_time" in body or "backward_coef" in body:
        command.append("--twice-forward")
    if not expected["valid"]:
        refused(*command, says=["deadlocks"])
        return
    (ours,) = sw_json(*command, status=1)["scored"]
    assert ours["step_time"] == pytest.approx(expected["step_time"], abs=1e-6)
    assert ours["peak_memory"] == pytest.approx(expected["peak_memory"], abs=1e-6)


def test_a_stated_backward_time_counts():
    alone = {"stages": 1, "micro_batches": 1, "memory_limit": 1e6}
    file = layers({"backward_time": 7}, **alone)
    assert sw_json("balance", file)["step_time"] == 3 * (1 + 9) + 12 * (5 + 7)
    assert sw_json("balance", file, "--twice-forward")["step_time"] == 3 * (1 + 9) + 12 * (5 + 10)


def test_threads_change_nothing_and_effort_never_hurts():
    file = layers({"nb_layer": 41}, stages=5, interleave=3, micro_batches=5, schedule="interleaved", memory_limit=3900)
    first = sw_json("balance", file, "--threads", 1)
    assert sw_json("balance", file, "--threads", 3) == first
    assert sw_json("balance", file, "--effort", 2)["step_time"] <= first["step_time"]


def test_the_gain_is_over_the_fastest_even_split_that_fits():
    result = sw_json("balance", layers(memory_limit=1900))
    # Stage 0 has 1100 MB resident and 12 layer-batches in flight: 70 MB for each is too much, and 60 is not.
    assert result["even_split"]["layers"] == {"block": {"comm": [[4, 4, 4]]}}
    assert result["even_split"]["gain"] == pytest.approx(1 - result["step_time"] / result["even_split"]["step_time"])
    assert result["gap"] == pytest.approx(1 - result["lower_bound"] / result["step_time"])
    text = sw("balance", "layers.json").stdout
    for words in ("even split (comm)", "lower bound", "gap", "█▒"):
        assert words in text


def test_when_nothing_fits_it_says_where_and_what_would_do():
    # With full recomputation, a layer weighs 230, 220 and 210 MB on the stages. So they hold 4, 5 and 3.
    done = sw("balance", layers(), "--memory", 1219, "-o", "plan.json", status=1)
    assert "nothing fits in 1,219 MB: stage 0 overflows" in done.stdout
    assert "--memory 1220" in done.stdout
    assert sw_json("balance", "layers.json", "--memory", 1220, "-o", "plan.json")["peak_memory"][0] == 1220


@pytest.mark.parametrize(("pp", "vpp", "micro_batches", "least"), [(4, 4, 8, 35156), (8, 2, 16, 19716)])
def test_unlike_bodies_fit_in_the_least_memory_that_an_integer_program_finds(pp, vpp, micro_batches, least):
    # HiGHS proved these least, on the reference scorer's orders.
    file = shared("pipeline/instances/vlm_p4_v2lm_m4_tight.json")
    shape = ["--pp", pp, "--vpp", vpp, "--micro-batches", micro_batches, "--schedule", "interleaved"]
    assert max(sw_json("balance", file, *shape, "--memory", least)["peak_memory"]) == least


def test_a_cell_of_hundreds_of_layers_recomputes_no_more_than_it_must():
    sizes = {
        "memory_activation": 1010,
        "memory_select_rec": 733,
        "memory_both_comm_select": 481,
        "memory_recompute": 32,
    }
    file = layers(
        {"nb_layer": 300, "memory_select_comm": 760, **sizes}, stages=1, micro_batches=1, memory_limit=200_000
    )
    # 139,200 MB are left for activations: 288 layers of `both` and 12 of `full` would do.
    by_hand = 3 * (1 + 9) + 300 * 5 + 288 * 11.65 + 12 * 15
    assert sw_json("balance", file)["step_time"] <= by_hand * 1.005


def test_only_the_end_cells_may_be_empty():
    file = layers({"nb_layer": 4}, interleave=2, schedule="interleaved", memory_limit=1e6)
    assert sw_json("balance", file)["layers"] == {"block": {"none": [[0, 1, 1], [1, 1, 0]]}}
    refused("balance", file, "--vpp", 3, says=["fewer layers than cells", "up to 6"])


@pytest.mark.parametrize(("schedule", "tasks"), [("1f1b", 2 * 3 * 6), ("zb_v", 3 * 6 * 6)])
def test_the_picture_has_every_task_and_keeps_names_as_text(schedule, tasks):
    name = "</text><script>&\x01"
    sw("balance", saved(instance() | {"name": name}), "--schedule", schedule, "--svg", "step.svg")
    elements = list(ET.parse("step.svg").iter())
    assert {element.tag.partition("}")[2] for element in elements} == {"svg", "rect", "text", "path"}
    assert any((element.text or "").startswith(name[:-1]) for element in elements)
    assert sum(e.get("height") == "20" and e.get("fill") != "#ececec" for e in elements) == tasks
