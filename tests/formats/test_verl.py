"""verl's own saves, against what its merger makes of them."""

import json
import shutil
from pathlib import Path

import pytest
from folds import require_adapter, require_fold
from judging import KEPT, computes, copy_of, kept_and_fresh, merged, written_by
from support import all_raw, load_raw, refused, sw, sw_json

STEP = "global_step_4"


def left_out(*arguments):
    account = sw_json("merge", *arguments, "-o", "out", "--no-sync", "--force")["account"]
    return {entry["name"] for entry in account["left_out"]}


@pytest.mark.parametrize(
    ("age", "name"),
    [(age, name) for age in ("kept", "fresh") for name in ("dense", "fsdp1", "moe", "critic")] + [("fresh", "tied")],
)
def test_the_merge_is_its_mergers(age, name):
    saves = written_by("verl", age)
    step = saves / "dense" / STEP / "critic" if name == "critic" else saves / name / STEP
    # Its merger always rounds.
    assert merged(step, "--dtype", "bf16")[0] == all_raw(saves / "merged" / name)
    assert Path("merged/tokenizer.json").exists()
    sw("check", "merged", "--against", step, "--dtype", "bf16")


def test_a_run_and_a_step_stand_for_the_actor():
    run = KEPT / "verl/dense"
    assert {"critic/", "data.pt"} <= left_out(run / STEP)
    assert all_raw("out") == merged(run / STEP / "actor")[0] == merged(run)[0]


@kept_and_fresh
@pytest.mark.parametrize("name", ["lora", "lora_moe"])
def test_an_adapter_is_folded_by_the_runs_own_record(age, name):
    run = written_by("verl", age) / name
    merged(run / STEP)
    require_fold("merged", run)
    assert not Path("merged/lora_train_meta.json").exists()
    sw("check", "merged", "--against", run / STEP)
    sw("merge", run / STEP, "--adapter-only", "-o", "adapter", "--no-sync")
    require_adapter("adapter", run)


@kept_and_fresh
def test_the_adapter_alone_is_its_mergers(age):
    saves = written_by("verl", age)
    sw("merge", saves / "lora" / STEP, "--adapter-only", "--dtype", "bf16", "-o", "ours", "--no-sync")
    folders = Path("ours"), saves / "merged/lora/lora_adapter"
    assert all_raw(folders[0]) == all_raw(folders[1])
    ours, theirs = (json.loads((folder / "adapter_config.json").read_text()) for folder in folders)
    assert ours == {key: theirs[key] for key in ours} | {
        "target_modules": sorted(theirs["target_modules"]),
        "inference_mode": True,
    }
    assert {"r", "lora_alpha", "task_type"} < ours.keys()
    assert Path("ours/tokenizer.json").exists() and not Path("ours/config.json").exists()


@kept_and_fresh
def test_a_save_of_only_the_adapter(age):
    saves = written_by("verl", age)
    run, base = saves / "lora_only", saves / "bases/llama"
    merged(base, "--adapter", run / STEP)
    require_fold("merged", run)
    assert computes(run / STEP, f"{run}.safetensors", "--base", base)
    sw("merge", run / STEP, "-o", "adapter", "--no-sync")
    require_adapter("adapter", run)


def test_an_alpha_of_zero_is_no_alpha():
    run = KEPT / "verl/lora"
    step = copy_of(run / STEP / "actor")
    (step / "lora_train_meta.json").write_text('{"r": 2, "lora_alpha": 0, "task_type": "CAUSAL_LM"}')
    refused("merge", step, "-o", "out", says=["alpha", "lora_train_meta.json", "--adapter-alpha N"])
    merged(step, "--adapter-alpha", 6)
    require_fold("merged", run)

    sw("merge", step, "--adapter-alpha", 6, "--adapter-only", "-o", "adapter", "--no-sync")
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 0}))
    fold = [KEPT / "verl/bases/llama", "--adapter", "adapter"]
    refused("merge", *fold, "-o", "out", says=["alpha of 0", "--adapter-alpha N"])
    merged(*fold, "--adapter-alpha", 6)
    require_fold("merged", run)


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("has_export", [False, True])
def test_the_folders_of_its_megatron_backend(is_old, has_export):
    """They are laid out after its source, around files that megatron-core wrote."""
    shards = next((KEPT / "megatron/llama/dist").glob("iter_*"))
    weights = merged(shards)[0]
    actor = Path(STEP, "actor")
    model = actor if is_old else actor / "model"
    shutil.copytree(shards, model / "dist_ckpt")
    shutil.copytree("merged", model / "huggingface")
    shutil.copy(KEPT / "verl/bases/llama/tokenizer.json", model / "huggingface")
    if not has_export:
        (model / "huggingface/model.safetensors").unlink()
    if not is_old:
        shutil.copytree(shards, actor / "optimizer/dist_ckpt")
        (actor / "ckpt_contents.json").write_text("{}")
    (actor / "transformer_config.json").write_text("{}")
    left_out(STEP)
    assert load_raw("out/model.safetensors") == weights
    assert sorted(path.name for path in Path("out").iterdir()) == ["config.json", "model.safetensors", "tokenizer.json"]
