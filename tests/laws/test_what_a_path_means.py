"""Which checkpoint a run's folder, or a name in the cache, stands for."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from formats.archives import tensor, torch_save
from laws.folders import HEAD, convert, link, pickled, put
from support import all_raw, llama, load, refused, save, sw

# Even root is then kept out by a file's mode.
AS_A_USER = 'set -- setpriv --bounding-set=-dac_override,-dac_read_search "$@"' if os.geteuid() == 0 else None


def step(path, number):
    values = {"a.weight": np.full(2, number, "f4")}
    pickled(path, values) if Path(path).suffix else save(f"{path}/model.safetensors", values)


def taken(model, **options):
    shutil.rmtree("out", ignore_errors=True)
    convert(model, **options)
    return load("out/model.safetensors")["a.weight"][0]


@pytest.mark.parametrize(
    ("earlier", "final"),
    [
        ("checkpoint-1000", "final"),
        ("checkpoint-1000", "final_model"),
        ("checkpoint-1000", "checkpoint-final"),
        ("checkpoint-1000", "."),
        ("step_1000.pt", "model_final.pt"),
        ("epoch=9-step=1000.ckpt", "last.ckpt"),
        ("last", "final"),
    ],
)
def test_the_final_model_wins_over_a_step(earlier, final):
    step(f"run/{earlier}", 1)
    step(f"run/{final}", 2)
    assert taken("run") == 2


def test_the_final_model_wins_over_the_tracked_step():
    step("run/global_step5", 1)
    step("run/final", 2)
    put("run", {"latest": "global_step5"})
    assert taken("run") == 2


@pytest.mark.parametrize("rival", ["best", "merged", "checkpoint-1000-merged", "step_5", "tuned.pt"])
def test_a_rival_of_the_latest_step_is_listed_with_it(rival):
    step("run/checkpoint-500", 0)
    step("run/checkpoint-1000", 1)
    step(f"run/{rival}", 2)
    message = refused("merge", "run", "-o", "out", says=["several checkpoints", "checkpoint-1000", rival])
    assert taken(re.search(r"such as (\S+)", message)[1]) == 1


def test_an_unfinished_final_model_is_not_replaced_by_a_step():
    step("run/checkpoint-1000", 1)
    put("run/final", {"config.json": {}})
    refused("merge", "run", "-o", "out", says=["run/final is the final model", "may not have finished"])


def test_a_trainers_output_gives_its_latest_step_and_accounts_for_the_rest():
    for name, number in (("checkpoint-900", 1), ("checkpoint-1000", 2), ("tmp-checkpoint-1100", 3)):
        step(f"run/{name}", number)
    link("run/best", "checkpoint-1000")
    put("run", {"checkpoint-1000/config.json": {"a": 1}, "config.json": {"a": 0}})
    put("run", ["checkpoint-1000/optimizer.pt", "runs/events", "last_run_prepared/x", "train.sh", "tokenizer.json"])
    carried, left_out = convert("run")
    assert load("out/model.safetensors")["a.weight"][0] == 2
    assert carried.keys() == {"config.json", "model.safetensors", "tokenizer.json"} and b"1" in carried["config.json"]
    assert left_out.keys() == {
        *("checkpoint-1000/optimizer.pt", "checkpoint-900/", "tmp-checkpoint-1100/", "best/", "runs/"),
        *("last_run_prepared/", "train.sh", "config.json"),
    }


def test_a_steps_tokenizer_is_not_mixed_with_the_runs():
    step("run/checkpoint-5", 1)
    put("run", ["checkpoint-5/tokenizer.model", "tokenizer.json", "added_tokens.json"])
    assert convert("run")[0].keys() == {"model.safetensors", "tokenizer.model"}


@pytest.mark.parametrize(
    ("own", "filled"),
    [
        ({"tokenizer.json": {}, "tokenizer_config.json": {}}, {"chat_template.jinja"}),
        ({"tokenizer.json": {}, "tokenizer_config.json": {"chat_template": "own"}}, set()),
        ({"tokenizer.json": {}, "chat_template.json": {}}, set()),
        ({"tokenizer_config.json": {}}, {"chat_template.jinja", "tokenizer.model"}),
    ],
)
def test_a_run_gives_the_sets_of_a_tokenizers_files_that_its_step_lacks(own, filled):
    step("run/checkpoint-5", 1)
    put("run/checkpoint-5", own)
    put("run", ["chat_template.jinja", "special_tokens_map.json", "tokenizer.model"])
    carried, left_out = convert("run")
    assert carried.keys() == {"model.safetensors", *own, *filled}
    assert left_out["special_tokens_map.json"] == "the step that is read has its own tokenizer"


def test_a_runs_card_and_licence_fill_gaps():
    llama("run/checkpoint-5")
    put("run", ["LICENSE", "NOTICE.txt", "README.md", "checkpoint-5/README.md", "LICENSE_KEY.txt", "plan.txt"])
    carried, left_out = convert("run")
    assert carried.keys() == {"config.json", "model.safetensors", "LICENSE", "NOTICE.txt", "README.md"}
    assert carried["README.md"] == b"checkpoint-5/README.md"
    assert "no loader reads it" in left_out["plan.txt"]


@pytest.mark.parametrize("name", ["final", "last", "latest", "checkpoint-1000", "model_final.pt", "model.pt"])
def test_a_link_to_a_lost_save_is_not_replaced_by_an_earlier_step(name):
    step("run/checkpoint-500", 1)
    link(f"run/{name}", "../gone")
    refused("merge", "run", "-o", "out", says=[f"run/{name}", "../gone, which is not there"])
    assert taken("run/checkpoint-500") == 1


def test_a_link_to_a_lost_earlier_step_is_no_obstacle():
    step("run/checkpoint-500", 1)
    link("run/checkpoint-100", "../gone")
    assert taken("run") == 1


def test_the_last_saves_of_two_runs_are_rivals():
    step("run/last.ckpt", 1)
    step("run/last-v1.ckpt", 2)
    refused("merge", "run", "-o", "out", says=["several checkpoints", "last.ckpt", "last-v1.ckpt"])
    assert taken("run/last-v1.ckpt") == 2


def test_steps_are_ordered_by_their_first_number():
    step("run/epoch=1-loss=0.90.ckpt", 1)
    step("run/epoch=2-loss=0.31.ckpt", 2)
    assert taken("run") == 2


def test_ranks_are_not_taken_for_steps():
    step("run/checkpoint_rank_0.pt", 1)
    step("run/checkpoint_rank_1.pt", 2)
    refused("merge", "run", "-o", "out", says=["checkpoint_rank_0.pt", "checkpoint_rank_1.pt"])


def test_further_weights_beside_the_steps_are_carried():
    step("run/global_step5", 1)
    save("run/value_head.safetensors", HEAD)
    put("run", {"latest": "global_step5"})
    assert taken("run") == 1 and Path("out/value_head.safetensors").exists()


@pytest.mark.parametrize("optimizer", ["optimizer_0", "state"])
@pytest.mark.parametrize("given", ["run", "run/checkpoint-20"])
def test_a_steps_optimizer_is_no_rival_of_its_model(optimizer, given):
    llama()
    sw("split", "model", "--format", "dcp", "-o", "run/checkpoint-20/pytorch_model_fsdp_0", "--no-sync")
    moments = save("moments/model.safetensors", {"optimizer.state.norm.weight.exp_avg": np.ones(2, "f4")})
    sw("split", moments, "--format", "dcp", "-o", f"run/checkpoint-20/{optimizer}", "--no-sync")
    torch_save("run/checkpoint-20/scheduler.pt", {"last_epoch": 20})
    left_out = convert(given)[1]
    assert all_raw("out") == all_raw("model")
    assert {Path(name).name for name in left_out} == {optimizer, "scheduler.pt"}


def test_a_lone_save_is_found_among_a_trainers_state():
    step("run/weights.pt", 1)
    torch_save("run/optimizer.pt", {"state": {0: {"exp_avg": tensor(np.ones(2))}}})
    assert taken("run") == 1


@pytest.mark.parametrize("model", ["run", "run/checkpoint-5"])
def test_an_unreadable_folder_that_is_not_needed_is_no_obstacle(model):
    step("run/checkpoint-5", 1)
    for folder in ("run", "run/checkpoint-5"):
        os.mkdir(f"{folder}/lost+found", 0)
    assert "lost+found/" in convert(model, before=AS_A_USER)[1]


def test_an_unreadable_file_stops_the_job_by_name():
    llama()
    put("model", ["notes.txt"])
    os.chmod("model/notes.txt", 0)
    refused("merge", "model", "-o", "out", before=AS_A_USER, says=["notes.txt", "may not read"])
    assert "notes.txt" not in convert("model", "--drop", "notes.txt", before=AS_A_USER)[0]


def in_cache(cache):
    for reference, commit, number in (("main", "abc", 1), ("refs/pr/1", "def", 2)):
        put(f"{cache}/models--org--name", {f"refs/{reference}": commit})
        step(f"{cache}/models--org--name/snapshots/{commit}", number)


UNSET = dict.fromkeys(["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"], "")


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("HF_HOME", "$HOME/huggingface"),
        ("HF_HOME", "${HOME}/$PLACE"),
        ("HF_HOME", "~/huggingface"),
        ("HF_HUB_CACHE", "$HOME/huggingface/hub"),
        ("XDG_CACHE_HOME", "$HOME"),
    ],
)
def test_the_caches_variables_are_expanded(variable, value):
    in_cache("home/huggingface/hub")
    env = UNSET | {"HOME": str(Path("home").resolve()), "PLACE": "huggingface", variable: value}
    assert taken("org/name", env=env) == 1


def test_a_revision_may_have_slashes():
    in_cache("hub")
    env = {"HF_HUB_CACHE": "hub"}
    assert taken("org/name@refs/pr/1", env=env) == 2
    refused("inspect", "org/name@refs/pr/2", env=env, says=["hf download org/name --revision refs/pr/2"])
    refused("inspect", "org/name@../refs/main", env=env, says=["no such folder"])


def test_a_missing_file_is_fetched_at_its_own_revision():
    in_cache("hub")
    put("hub/models--org--name/snapshots/def", {"config.json": {}})
    os.remove("hub/models--org--name/snapshots/def/model.safetensors")
    says = ["hf download org/name --revision def"]
    refused("merge", "org/name@refs/pr/1", "-o", "out", env={"HF_HUB_CACHE": "hub"}, says=says)


@pytest.mark.parametrize(
    "path", ["mine/absent", "runs/llama", "served", "exp/checkpoint-500", "model.pt", "./org/name", "a/b/c"]
)
def test_a_missing_path_is_not_sought_on_the_hub(path):
    os.mkdir("mine")
    assert "hf download" not in refused("inspect", path, env={"HF_HUB_CACHE": "hub"}, says=["no such folder or file"])


@pytest.mark.parametrize("typed", ["trianed/llama", "trained/lama"])
def test_a_mistyped_path_gets_the_one_that_is_there(typed):
    step("trained/llama", 1)
    message = refused("inspect", typed, env={"HF_HUB_CACHE": "hub"}, says=["which is there"])
    assert taken(re.search(r"works: (\S+),", message)[1]) == 1
