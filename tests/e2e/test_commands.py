"""Commands and exporters that plugins bring, and the libraries that a job loads."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tomllib
from support import BUILD, DATA, ROOT, SANITIZED, refused, sw, sw_json, write

PLUGIN = BUILD / "tests/commands.so"
ECHO = ("echo", "--plugin", PLUGIN)
ON_PATH = {"SHARDWRIGHT_PLUGIN_PATH": str(PLUGIN)}
LAYERS = (ROOT / "configs/balance-layers.json", "--pp", 4, "--micro-batches", 8, "--memory", "58GiB")


def test_flags_reach_a_command_with_their_types():
    result = sw_json(*ECHO, "hello", "--share", "0.25", "--times", "2k", "--tp", 3)
    assert result["echo"] == {"word": "hello", "share": 0.25, "times": 2048}
    assert (result["mesh"], result["notes"]) == ({"tp": 3}, ["echoing"])
    assert sw(*ECHO, "no", status=1).stdout == "echoed\n"
    refused(*ECHO, "--share", "half", says=["expected a number", "--share"])
    refused(*ECHO, "--shar", 1, says=["did you mean --share"])
    refused("echo", says=["unknown command `echo`"])


def test_it_is_listed_and_completed():
    assert re.search(r"echo +Say what was asked", sw("--help", "--plugin", PLUGIN).stdout)
    assert "Say what was asked" in sw("--help", env=ON_PATH).stdout
    assert "a share of something" in sw(*ECHO, "--help").stdout
    assert re.search(r"echo\) choices='.*--share", sw("completion", "bash", "--plugin", PLUGIN).stdout)
    listed = sw_json("plugins", "--plugin", PLUGIN)
    assert {"echo", "split", "balance", "estimate", "search"} <= set(listed["commands"])
    assert listed["exporters"] == ["megatron", "mindformers", "toml", "torchtitan"]


def test_it_is_a_step_of_a_job():
    Path("jobs").mkdir()
    head = f'steps = ["echo", {{ command = "echo", echo.times = 2 }}]\nplugins.paths = ["{PLUGIN}"]\n'
    steps = sw_json("run", "--tp", 2, write("jobs/job.toml", head + '[echo]\nshare = 1\nlist = "a.txt"'))["steps"]
    assert [step["result"]["echo"].get("times") for step in steps] == [None, 2]
    assert steps[0]["result"]["echo"] == {"share": 1.0, "list": "jobs/a.txt"}
    assert sw_json("echo", "--config", "jobs/job.toml", "--share", 2)["echo"]["share"] == 2
    refused("run", write("job.toml", head + "[echo]\nshar = 1"), says=["job.toml:4", "did you mean `share`"])
    refused("run", write("job.toml", head + "[echo]\ntimes = 0.5"), says=["job.toml:4"])
    refused("run", write("job.toml", head + "[ecko]\ntimes = 1"), says=["did you mean `echo`"])
    refused("run", write("job.toml", head + "share = 1"), says=["put it under [echo]"])


def test_each_command_has_its_own_meaning_of_a_shared_key():
    assert sw_json(*ECHO, "--gpus", "a few")["gpus"] == "a few"
    estimate = ("estimate", DATA / "llama", "--gpu", "H200", "--gpus", 2, "--seq", 32)
    assert sw_json(*estimate, "--plugin", PLUGIN) == sw_json(*estimate)


def test_its_output_is_guarded_like_any_other(monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_PLUGIN_PATH", str(PLUGIN))
    sw(*ECHO, "-o", "said.txt")
    refused(*ECHO, "-o", "said.txt", says=["--force"])
    refused(*ECHO, "--list", write("list.txt", "mine"), "-o", "list.txt", "--force", says=["list.txt"])
    assert Path("list.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("fault", "words"),
    [("key", "`mesh.mine` is not in a table of the plugin's own"), ("flag", "`--tp` is taken"),
     ("shell", "no plain word"), ("takes", "no setting `mesh.tq`"), ("throw", "past the end"),
     ("name run", "cannot have this name"), ("name a;b", "cannot have this name")],
)  # fmt: skip
def test_a_mistake_names_the_plugin(fault, words):
    message = sw(*ECHO, status=2, env={"COMMAND_FAULT": fault}).stderr
    assert words in message
    assert "commands.so" in message


def test_a_users_command_wins_over_a_shipped_one_but_not_over_another_users():
    assert sw("search", "--plugin", PLUGIN, env={"COMMAND_FAULT": "name search"}).stdout == "echoed\n"
    refused(*ECHO, "--plugin", shutil.copy(PLUGIN, "again.so"), says=["two plugins claim the command `echo`"])


@pytest.mark.skipif(SANITIZED, reason="a sanitized library loads only into sanitized programs")
def test_python_has_it(monkeypatch):
    import shardwright

    result = shardwright.command("echo", "hello", plugin=PLUGIN, share=0.5, tp=2)
    assert (result["echo"], result["mesh"]) == ({"word": "hello", "share": 0.5}, {"tp": 2})
    assert not hasattr(shardwright, "echo")
    with pytest.raises(shardwright.Error, match="unknown command"):
        shardwright.command("echo")
    with pytest.raises(TypeError):
        shardwright.command("echo", "a", "b", plugin=PLUGIN)
    monkeypatch.setenv("SHARDWRIGHT_PLUGIN_PATH", str(PLUGIN))
    assert shardwright.echo("no")["ok"] is False


def test_load_takes_away_no_command_and_no_exporter():
    job = write("job.toml", 'plugins.load = ["one_f_one_b"]')
    assert sw_json("balance", *LAYERS, "--export", "megatron", "--config", job)["megatron"]["layout"]


def test_every_exporter_serves_balance():
    for target in ("toml", "torchtitan"):
        layers = sw_json("balance", *LAYERS, "--export", target, "-o", f"{target}.toml")["layers"]
        sizes = [sum(kinds[kind][0][stage] for kinds in layers.values() for kind in kinds) for stage in range(4)]
        saved = tomllib.loads(Path(f"{target}.toml").read_text())
        if target == "toml":
            assert saved == {"mesh": {"pp": 4, "vpp": 1}, "pipeline": {"layers": sizes}}
        else:
            parts = saved["parallelism"]["module_fqns_per_model_part"]
            assert [sum(name.startswith("layers.") for name in part) for part in parts] == sizes
            kinds = {kind for body in layers.values() for kind in body}
            assert kinds == {saved["activation_checkpoint"]["mode"].removesuffix("ive")}
        refused("balance", *LAYERS, "--export", target, "--schedule", "zb_v", says=["zb_v"])


def test_search_keeps_to_what_a_plugins_exporter_can_run():
    search = ("search", DATA / "llama", "--gpu", "H200", "--gpus", 4, "--global-batch", 8, "--seq", 32)
    result = sw_json(*search, "--export", "deepspeed", "--plugin", BUILD / "tests/deepspeed.so", "-o", "ds.json")
    assert {one["layout"]["dp"] for one in result["layouts"]} == {4}
    assert {one["layout"]["dp"] for one in sw_json(*search)["layouts"]} != {4}
    saved = json.loads(Path("ds.json").read_text())
    assert saved["train_micro_batch_size_per_gpu"] * saved["gradient_accumulation_steps"] * 4 == 8


def test_heavy_libraries_are_loaded_only_by_jobs_that_use_them():
    def loaded(*command):
        return set(re.findall(r"file=\S*lib(openblas|mpi)", sw(*command, env={"LD_DEBUG": "files"}).stderr))

    assert loaded("plugins") == loaded("split", DATA / "llama", "--tp", 2, "-o", "out") == set()
    assert loaded("verify", "out") == {"openblas"}


def test_an_exported_job_keeps_its_strategy():
    job = write("job.toml", f'plugins.paths = ["{BUILD}/tests/by_size.so"]\nstrategy = {{ name = "by_size" }}')
    search = ("search", DATA / "llama", "--gpu", "H200", "--gpus", 2, "--tp", 2, "--global-batch", 8, "--seq", 32)
    sw(*search, "--config", job, "--export", "toml", "-o", "found.toml")
    assert tomllib.loads(Path("found.toml").read_text())["strategy"] == {"name": "by_size"}
