"""Tables of runs: reading them, estimating them and fitting to them."""

import csv
import itertools
import statistics
from pathlib import Path

import pytest
import tomllib
from estimating import ROW, config, estimated, flags, table
from pytest import approx
from support import refused, shared, sw, sw_json, write

ADDED = ["fits", "est_step_s", "est_peak_gib"]
OUTCOMES = ("pre_pp_fix", "low_mfu", "last_stage_memory", "post_backward_gib=70", "oom_also_logged")


def answers(path):
    return sw_json("estimate", "--table", path)["rows"]


def test_a_row_is_estimated_as_its_model_is():
    config(num_hidden_layers=8, hidden_size=2048, intermediate_size=8192, num_attention_heads=16, vocab_size=32000)
    words = flags(gpu="H100-80GB", gpus=8, tp=2, pp=2, seq=4096, global_batch=16, sequence_parallel=True)
    alone = sw_json("estimate", "model", *words)
    row, huge = estimated(table([ROW, ROW | {"hidden": 32768, "ffn": 131072}]))
    assert list(row) == [*ROW, *ADDED] and (row["fits"], huge["fits"]) == ("1", "0")
    assert [float(row[name]) for name in ADDED[1:]] == approx([alone["step_s"], alone["peak_gib"]], rel=1e-5)
    assert estimated(table([row])) == [row]


def test_the_outcome_has_no_say():
    told = {"id": "x", "status": "oom", "step_s": 9, "peak_gib": 9, "rival_step_s": 9, "flags": ";".join(OUTCOMES)}
    row = ROW | {"stack": "nanotron"}
    assert answers(table([row | told | {"model": "other"}])) == answers(table([row]))


def test_an_empty_choice_is_the_fastest_that_fits():
    roomy, crowded = answers(table([ROW | {"recompute": "", "seq": seq} for seq in (4096, 2**19)]))
    assert (roomy["layout"]["recompute"], crowded["layout"]["recompute"], crowded["fits"]) == ("none", "full", True)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
        lambda text: text.replace(",", "\t").encode(),
        lambda text: text.replace(",", ";").replace("4096", "4.096").replace("1.5", "1,5").encode(),
        lambda text: f"Our runs, 2026\n,,\n{text}\n,,,\n".encode(),
        lambda text: text.upper().replace("_BATCH", " Batch").replace(",", " , ").encode(),
        lambda text: text.replace("4096", "4k").replace("32000", '"32,000"').replace("2048", "2048.0").encode(),
    ],
)
def test_a_table_as_people_save_it(saved):
    clean = table([ROW | {"step_s": 1.5}])
    Path("saved.csv").write_bytes(saved(Path(clean).read_text()))
    assert answers("saved.csv") == answers(clean)
    assert sw_json("estimate", "--calibrate", "saved.csv") == sw_json("estimate", "--calibrate", clean)


def test_names_stay_text():
    names = ['=HYPERLINK("x")', 'a,"b"\nc', "-1.5"]
    rows = estimated(table([ROW | {"model": name} for name in names]))
    assert [row["model"] for row in rows] == ["'" + names[0], *names[1:]]


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"hidden": "wide"}, ["runs.csv:3 (hidden)", "`wide` is not a number", "4096"]),
        ({"tp": 2.5}, ["runs.csv:3 (tp)", "2.5"]),
        ({"gpu": "H10"}, ["runs.csv:3 (gpu)", "H100-80GB"]),
        ({"global_batch": 15}, ["runs.csv:3 (global_batch)", "14 or 16"]),
        ({"dp": 4}, ["runs.csv:3 (gpus)", "16 GPUs"]),
        ({"vocab": ""}, ["runs.csv:3 (vocab)", "empty"]),
        ({"recompute": "ful"}, ["runs.csv:3 (recompute)", "did you mean `full`"]),
        ({"heads": 1, "kv_heads": 1}, ["runs.csv:3", "query heads"]),
        ({"layers": 10**9}, ["runs.csv:3 (layers)", "up to 4096"]),
    ],
)
def test_a_bad_cell(change, says):
    refused("estimate", "--table", table([ROW, ROW | change]), says=says)


def test_a_bad_table():
    refused("estimate", "--table", write("x.csv", "a,b\n1,2\n"), says=["no header", "gpu"])
    refused("estimate", "--table", write("x.csv", 'gpu,hidden,seq\n"H200,1,2\n'), says=["x.csv:2", "never closed"])
    refused("estimate", "--calibrate", table([ROW]), says=["no measurement", "step_s"])
    refused("estimate", "--calibrate", table([ROW | {"step_s": "1,234"}]), says=["either of two numbers"])
    refused("estimate", "--table", table([ROW]), "-o", "runs.csv", "--force", says=["an input of this job"])


def runs_under(profile):
    layouts = itertools.product((2048, 4096), (8, 32), (1, 4), (2048, 8192))
    rows = [ROW | {"model": f"h{hidden}", "hidden": hidden, "gpus": gpus, "tp": tp, "dp": "", "seq": seq}
            for hidden, gpus, tp, seq in layouts]  # fmt: skip
    made = estimated(table(rows), "--stack", write("true.toml", profile))
    return [
        row | {"step_s": own["est_step_s"], "peak_gib": own["est_peak_gib"]}
        for row, own in zip(rows, made, strict=True)
    ]


def test_a_calibrated_profile_foretells_other_runs_of_its_stack():
    rows = runs_under("matmul_efficiency = 0.7\nattention_efficiency = 0.35\nactivation_scale = 1.3")
    sw("estimate", "--calibrate", table(rows), "-o", "ours.toml")
    profile = tomllib.loads(Path("ours.toml").read_text())
    assert profile["activation_scale"] == approx(1.3, rel=0.01) and profile["checked"]["time"]["groups"] == 4
    unseen = table([ROW | {"hidden": 3072, "layers": 16, "seq": 6144, "micro_batch": 2}])
    true, ours, usual = (estimated(unseen, "--stack", stack)[0] for stack in ("true.toml", "ours.toml", "megatron"))
    for name, error in (("est_step_s", 0.03), ("est_peak_gib", 0.01)):
        assert float(ours[name]) == approx(float(true[name]), rel=error)
        assert float(usual[name]) != approx(float(true[name]), rel=0.1)


def test_a_group_has_no_say_in_its_own_estimate():
    rows = runs_under("")
    before = sw_json("estimate", "--calibrate", table(rows))
    slowed = [row | {"step_s": 2 * float(row["step_s"])} for row in rows[:4]]
    after = sw_json("estimate", "--calibrate", table(slowed + rows[4:]))
    assert after["rows"][:4] == before["rows"][:4] and after["rows"][4:] != before["rows"][4:]
    assert after["profile"]["checked"]["time"]["error"] > 0.5 / 4


@pytest.mark.parametrize(
    ("name", "column", "most"),
    [
        ("simumax_b200", "peak_gib", 0.02),
        ("simumax_b200", "step_s", 0.05),
        ("selene_2021", "step_s", 0.04),
        ("selene_2022", "step_s", 0.05),
        ("mpt", "step_s", 0.04),
        ("nanotron", "step_s", 0.08),
        ("megatron_bridge", "step_s", 0.12),
        ("torchtitan", "step_s", 0.12),
    ],
)
def test_the_shipped_profiles_still_match_the_runs_that_they_were_fitted_to(name, column, most):
    """The errors on runs left out of the fit are for `./dev bench estimate` to show."""
    path = shared(f"measured/{name}.csv")
    rows = estimated(path)
    with open(path) as file:
        assert [row["id"] for row in csv.DictReader(file)] == [row["id"] for row in rows]
    doubted = {"pre_pp_fix", "low_mfu", "figure_unchecked"}
    trusted = [row for row in rows if row[column] and not doubted & set(row["flags"].split(";"))]
    assert statistics.mean(abs(float(row[f"est_{column}"]) / float(row[column]) - 1) for row in trusted) <= most
    if name == "nanotron":
        assert statistics.mean((row["fits"] == "1") == (row["status"] == "ok") for row in rows) >= 0.98
        assert statistics.mean(row["fits"] == "1" and row["status"] == "oom" for row in rows) <= 0.01
