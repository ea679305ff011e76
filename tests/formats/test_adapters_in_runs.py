"""LoRA adapters in the files that trainers save of PEFT's models. PEFT itself folded each, and ran it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from archives import as_views, torch_load, torch_save
from folds import recorded, require_adapter, require_fold
from judging import KEPT, computes, copy_of, judge, merged, native_state, written_by
from support import all_raw, flip, load, refused, save, shared, sw, sw_json

RUNS = KEPT / "peft_runs"
LLAMA = RUNS / "llama"
# By run, the model that it started from.
ON_LLAMA = ["plain", "patterns", "copies", "dora", "pissa", "grown", "classifier", "injected", "dcp", "shards"]
ON_LLAMA += ["zero1_whole", "zero3_whole"]
WHOLE = dict.fromkeys(ON_LLAMA, "llama") | {"biases": "tied", "untied": "tied", "stacks": "moe"}
ALONE = dict.fromkeys(["accelerate/pytorch_model_fsdp_0", "zero2_alone", "zero3_alone"], "llama")
NOT_KEPT = {"zero1_whole", "zero3_alone"}


def each_run(names):
    cases = [
        (age, name) for age in ("kept", "fresh") for name in sorted(names) if age == "fresh" or name not in NOT_KEPT
    ]
    return pytest.mark.parametrize(("age", "name"), cases)


def edit(path, **keys):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | keys))


def with_tensors(run, change):
    folder = copy_of(RUNS / run)
    state = torch_load(folder / "model.pt")
    torch_save(folder / "model.pt", as_views(change(dict(state))))
    return folder


@each_run(WHOLE)
def test_a_run_with_its_base_is_the_folded_model(age, name):
    runs = written_by("peft_runs", age)
    run, base = runs / name, ["--base", runs / WHOLE[name]]
    merged(run, *base)
    require_fold("merged", run)
    assert not list(Path("merged").glob("adapter_*"))
    sw("check", "merged", "--against", run, *base)
    if name != "classifier":
        assert computes("merged", f"{run}.safetensors") and computes(run, f"{run}.safetensors", *base, "--tp", 2)


@each_run((WHOLE | ALONE).keys() - {"pissa"})
def test_a_run_serves_as_an_adapter(age, name):
    runs = written_by("peft_runs", age)
    fold = [runs / (WHOLE | ALONE)[name], "--adapter", runs / name]
    merged(*fold)
    require_fold("merged", runs / name.split("/")[0])
    sw("check", "merged", "--against", *fold)


def taken_alone(runs, name, output):
    flags = ["--adapter-only"] if name in WHOLE else []
    sw("merge", runs / name, "--base", runs / (WHOLE | ALONE)[name], *flags, "-o", output, "--no-sync")
    return flags


@pytest.mark.parametrize("name", sorted((WHOLE | ALONE).keys() - {"grown"} - NOT_KEPT))
def test_the_adapter_alone_is_what_peft_saves(name):
    flags = taken_alone(RUNS, name, "adapter")
    require_adapter("adapter", RUNS / name.split("/")[0])
    sw("check", "adapter", "--against", RUNS / name, "--base", RUNS / (WHOLE | ALONE)[name], *flags)


def test_peft_loads_the_adapter_alone():
    runs, jobs = written_by("peft_runs", "fresh"), []
    for number, (name, base) in enumerate((WHOLE | ALONE).items()):
        taken_alone(runs, name, number)
        jobs.append((runs / name.split("/")[0], runs / base, number))
    # These have a config that was made from the tensors.
    for name, base in (("lora", "llama"), ("lora_only", "llama"), ("lora_moe", "moe")):
        sw("merge", KEPT / "verl" / name / "global_step_4", "--adapter-only", "-o", name, "--no-sync")
        jobs.append((KEPT / "verl" / name, runs / base, name))
    for name in ("copies", "dora", "untied"):
        alone = shutil.copy(runs / name / "model.pt", "model.pt")
        sw("merge", alone, "--adapter-only", "--adapter-alpha", 5, "-o", name, "--no-sync")
        jobs.append((runs / name, runs / WHOLE[name], name))
    judge("peft_runs", "load", json.dumps([[str(base), str(out), f"{out}.safetensors"] for _, base, out in jobs]))
    for run, _, out in jobs:
        assert np.abs(load(f"{out}.safetensors")["logits"] - load(f"{run}.safetensors")["logits"]).max() < 1e-4, run


@pytest.mark.parametrize(("case", "model", "base"), [("lora-in-fsdp", "global_step_4/actor", None),
                                                     ("zero3-lora", "checkpoint-1", "base")])  # fmt: skip
def test_the_reported_cases(case, model, base):
    folder = shared(f"cases/{case}")
    merged(folder / model, *(["--base", folder / base] if base else []))
    ours, theirs = load("merged/model.safetensors"), load(folder / "expected.safetensors")
    assert ours.keys() == theirs.keys() and all(np.abs(ours[name] - theirs[name]).max() < 1e-6 for name in ours)
    assert computes("merged", folder / "logits.safetensors")


def test_it_is_split_and_verified_as_the_folded_model():
    run, base = RUNS / "dcp", ["--base", LLAMA]
    done = sw("split", run, *base, "--tp", 2, "-o", "ranks", "--no-sync")
    assert "left out: optimizer" in done.stderr
    merged("ranks")
    require_fold("merged", run)
    sw("verify", run, *base, "--tp", 2)
    sw("verify", "ranks", "--against", run, *base)
    sw("check", "ranks", "--against", run, *base)
    sw("check", run, "--against", "ranks", *base)
    assert "q_proj.weight" in sw("check", LLAMA, "--against", run, *base, status=1).stdout


def test_it_is_read_through_the_library():
    import shardwright

    folded = recorded(RUNS / "plain", "folded")
    shards = shardwright.Shards(RUNS / "plain", base=LLAMA).load(0)
    assert shards.keys() == folded.keys()
    assert all(np.abs(np.from_dlpack(shards[name]) - folded[name]).max() < 2e-6 for name in folded)


def test_it_is_stored_like_a_release():
    sw("merge", LLAMA, "--dtype", "bf16", "-o", "release", "--no-sync")
    rounded = merged(RUNS / "dcp", "--base", LLAMA, "--dtype", "bf16")[0]
    assert merged(RUNS / "dcp", "--like", "release")[0] == rounded
    sw("check", "merged", "--against", RUNS / "dcp", "--like", "release")


def test_a_run_is_resumed_under_its_own_names():
    run, base = RUNS / "dcp", ["--base", LLAMA]
    sw("reshard", run / "step-1", *base, "--fsdp", 3, "--format", "dcp", "-o", "next/resumed", "--no-sync")
    before, after = ({k: v.tobytes() for k, v in native_state(one, "--names", "stored").items()}
                     for one in (run, "next/resumed"))  # fmt: skip
    assert before == after
    assert any(name.endswith("lora_B.default.weight.exp_avg") for name in after)
    assert any(name.endswith("q_proj.base_layer.weight") for name in after)
    assert "training state" not in sw("check", "next/resumed", "--against", run, *base).stderr
    # The config went along, also into the native folder.
    for output in ("next/resumed", "one"):
        merged(output, *base)
        require_fold("merged", run)
    sw("reshard", run, *base, "--weights-only", "--fsdp", 3, "--format", "dcp", "-o", "folded", "--no-sync")
    merged("folded")
    require_fold("merged", run)


def test_one_of_several_adapters_is_chosen_by_name():
    run, base = RUNS / "several", ["--base", LLAMA]
    refused("merge", run / "model.pt", *base, "-o", "out", says=["policy, reference", "--adapter-name policy"])
    refused("merge", run / "model.pt", *base, "--adapter-name", "polcy", "-o", "out", says=["did you mean `policy`"])
    notes = merged(run / "model.pt", *base, "--adapter-name", "policy")[1]
    require_fold("merged", run)
    assert "it is of the adapter `reference`" in notes
    # This one has not been trained.
    assert merged(run / "model.pt", *base, "--adapter-name", "reference")[0] == all_raw(LLAMA)


def test_the_alpha_is_never_guessed():
    run = copy_of(RUNS / "plain")
    config = shutil.move(run / "adapter_config.json", "kept.json")
    for command in (["merge", run, "-o", "out"], ["verify", run], ["check", LLAMA, "--against", run]):
        refused(*command, "--base", LLAMA, says=["alpha", "--adapter-alpha N", "--adapter-config FILE"])
    refused("merge", LLAMA, "--adapter", run, "-o", "out", says=["alpha"])
    for command in ("inspect", "check"):
        sw(command, run, "--base", LLAMA)
    for remedy in (["--adapter-alpha", 5], ["--adapter-config", config]):
        merged(run, "--base", LLAMA, *remedy)
        require_fold("merged", RUNS / "plain")
    refused("merge", LLAMA, "--adapter-alpha", 5, "-o", "out", says=["holds no adapter"])


def test_two_runs_that_differ_only_in_their_alpha_are_not_equal():
    run = copy_of(RUNS / "plain")
    sw("check", run, "--against", RUNS / "plain", "--base", LLAMA)
    edit(run / "adapter_config.json", lora_alpha=1000)
    assert "q_proj" in sw("check", run, "--against", RUNS / "plain", "--base", LLAMA, status=1).stdout


def test_sources_that_disagree_are_refused():
    run = copy_of(RUNS / "plain")
    command = ["merge", run, "--base", LLAMA, "-o", "out", "--no-sync"]
    refused(*command, "--adapter-alpha", 6, says=["--adapter-alpha is 6", "say 5"])
    (run / "lora_train_meta.json").write_text('{"r": 2, "lora_alpha": 16}')
    refused(*command, says=["disagree", "lora_alpha", "lora_train_meta.json says 16", "--adapter-config"])
    sw(*command, "--adapter-config", run / "adapter_config.json")
    require_fold("out", RUNS / "plain")


@pytest.mark.parametrize("keys", [{"r": 4}, {"target_modules": ["q_proj"]}])
def test_another_adapters_config_is_refused(keys):
    run = copy_of(RUNS / "plain")
    edit(run / "adapter_config.json", **keys)
    refused("merge", run, "--adapter-only", "-o", "out", says=["describes another adapter"])


def test_a_record_of_one_rank_does_not_serve_for_several():
    run = copy_of(RUNS / "patterns")
    (run / "adapter_config.json").unlink()
    (run / "lora_train_meta.json").write_text('{"r": 2, "lora_alpha": 5}')
    refused("merge", run, "--base", LLAMA, "-o", "out", says=["q_proj, whose rank is 3", "--adapter-config"])


def test_a_frozen_base_must_be_the_model():
    experts = shutil.copytree(RUNS / "moe", "experts") + "/model.safetensors"
    tensors, name = load(experts), "model.layers.0.mlp.experts.1.up_proj.weight"
    save(experts, tensors | {name: -tensors[name]})
    refused("merge", "experts", "--adapter", RUNS / "stacks", "-o", "out", says=[name])
    other = copy_of(LLAMA)
    tensors = load(other / "model.safetensors")
    save(other / "model.safetensors", tensors | {"model.norm.weight": tensors["model.norm.weight"] + 1})
    refused("merge", other, "--adapter", RUNS / "plain", "-o", "out", says=["model.norm.weight", "--adapter-only"])
    refused("merge", LLAMA, "--adapter", RUNS / "pissa", "-o", "out", says=["was not trained on"])
    refused("merge", RUNS / "plain", "--adapter", RUNS / "plain", "-o", "out", says=["cannot take another"])
    sw("merge", LLAMA, "--dtype", "bf16", "-o", "rounded", "--no-sync")
    merged("rounded", "--adapter", RUNS / "plain")


def test_a_value_head_is_carried_or_named():
    head = {"v_head.summary.weight": np.ones((1, 8), "f4")}
    run = with_tensors("plain", lambda state: {f"pretrained_model.{k}": v for k, v in state.items()} | head)
    assert merged(run, "--base", LLAMA)[0].keys() == recorded(RUNS / "plain", "folded").keys() | head.keys()
    refused("merge", LLAMA, "--adapter", run, "-o", "out", says=["v_head.summary.weight", "--drop"])
    merged(LLAMA, "--adapter", run, "--drop", "v_head")
    account = sw_json("merge", run, "--adapter-only", "-o", "adapter", "--no-sync")["account"]
    assert "v_head.summary.weight" in [entry["name"] for entry in account["left_out"]]


def test_another_kind_of_adapter_is_refused():
    scales = {"base_model.model.model.layers.0.self_attn.q_proj.ia3_l.default": np.ones((8, 1), "f4")}
    run = with_tensors("plain", lambda state: state | scales)
    refused("merge", run, "--base", LLAMA, "-o", "out", says=["ia3_l", "--names stored"])
    assert scales.keys() < merged(run, "--names", "stored")[0].keys()


def test_damage_to_the_adapter_is_found():
    run = copy_of(RUNS / "plain")
    values = next(v for k, v in recorded(RUNS / "plain", "adapter").items() if "lora_B" in k)
    flip(run / "model.pt", (run / "model.pt").read_bytes().index(values.tobytes()))
    refused("merge", run, "--base", LLAMA, "-o", "out", says=["checksum"])
    assert "checksum" in sw("check", run, status=1).stdout


def test_a_lost_rank_is_found():
    run = copy_of(RUNS / "shards")
    next(run.glob("shard-00002-*")).unlink()
    for command in ([run, "--base", LLAMA], [run, "--adapter-only"], [LLAMA, "--adapter", run]):
        refused("merge", *command, "-o", "out", says=["rank"])


def without_config(run, change=lambda state: state):
    shutil.rmtree("copy", ignore_errors=True)
    folder = with_tensors(run, change)
    (folder / "adapter_config.json").unlink()
    return folder


def doubled(state):
    """The same update with twice the rank for gate_up_proj, which is the inner wrapper."""
    for name, a in list(state.items()):
        if "experts.base_layer.lora_A" in name:
            b, experts = state[name.replace("lora_A", "lora_B")], len(a) // 2
            state[name] = np.pad(a.reshape(experts, 2, -1), [(0, 0), (0, 2), (0, 0)]).reshape(4 * experts, -1)
            state[name.replace("lora_A", "lora_B")] = np.pad(b, [(0, 0), (0, 2 * experts)])
    return state


def test_a_fused_stack_has_twice_the_alpha():
    run, base = without_config("stacks", doubled), ["--base", RUNS / "moe"]
    before = {"peft_type": "LORA", "r": 2, "lora_alpha": 5}
    Path("all.json").write_text(json.dumps(before | {"target_modules": "all-linear"}))
    targets = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    Path("named.json").write_text(json.dumps(before | {"target_modules": targets}))
    for flags in (["--adapter-alpha", 5], ["--adapter-config", "all.json"], ["--adapter-config", "named.json"], []):
        if not flags:
            (run / "lora_train_meta.json").write_text('{"r": 2, "lora_alpha": 5}')
        merged(run, *base, *flags)
        require_fold("merged", RUNS / "stacks")
    sw("merge", run, "--adapter-only", "-o", "adapter", "--no-sync")
    merged(RUNS / "moe", "--adapter", "adapter")
    require_fold("merged", RUNS / "stacks")


def test_a_fused_stack_alone_does_not_show_its_alpha():
    def only_inner(state):
        return {k: v for k, v in state.items() if "lora_" not in k or "experts.base_layer.lora_" in k}

    run = without_config("stacks", only_inner)
    refused("merge", run, "--base", RUNS / "moe", "--adapter-alpha", 5, "-o", "out", says=["whether PEFT doubled"])


def test_trained_biases_are_found_by_the_base():
    command = ["merge", without_config("biases"), "--adapter-alpha", 5, "--adapter-only", "--no-sync"]
    sw(*command, "--base", RUNS / "tied", "-o", "adapter")
    require_adapter("adapter", RUNS / "biases")
    notes = sw(*command, "-o", "blind").stderr
    assert "may have been trained" in notes and "frozen" not in notes


def test_an_unfrozen_norm_stays_with_the_adapter():
    norm = "base_model.model.model.norm.weight"
    run = with_tensors("plain", lambda state: state | {norm: state[norm] + 1})
    sw("merge", run, "--base", LLAMA, "--adapter-only", "-o", "adapter", "--no-sync")
    assert all_raw("adapter").keys() == recorded(RUNS / "plain", "adapter").keys() | {norm}
    assert merged(LLAMA, "--adapter", "adapter")[0] == merged(run, "--base", LLAMA)[0]
    changed = without_config("pissa")
    refused("merge", changed, "--base", LLAMA, "--adapter-alpha", 5, "--adapter-only", "-o", "out",
            says=["was not trained on"])  # fmt: skip


def test_a_tie_that_is_in_doubt_needs_the_config():
    def trained(state):
        table = {"base_model.model.model.embed_tokens.modules_to_save.default.weight": next(
            v for k, v in state.items() if "embed_tokens" in k)}  # fmt: skip
        return {k: v for k, v in state.items() if "lora_" in k} | table

    run = without_config("untied", trained)
    refused("merge", RUNS / "tied", "--adapter", run, "--adapter-alpha", 5, "-o", "out", says=["ensure_weight_tying"])
    merged(LLAMA, "--adapter", without_config("plain", trained), "--adapter-alpha", 5)


@pytest.mark.parametrize(("own", "written"), [("LlamaForCausalLM", "LlamaForSequenceClassification"),
                                              ("LlamaForRewardModel", "LlamaForRewardModel")])  # fmt: skip
def test_a_runs_own_config_follows_its_head(own, written):
    run = copy_of(RUNS / "classifier")
    shutil.copy(LLAMA / "config.json", run)
    edit(run / "config.json", architectures=[own])
    merged(run)
    assert json.loads(Path("merged/config.json").read_text())["architectures"] == [written]
    sw("check", "merged", "--against", run)


def test_the_second_name_of_a_copys_bias_is_passed_over():
    sw("merge", RUNS / "biases", "--adapter-only", "-o", "adapter", "--no-sync")
    edit("adapter/adapter_config.json", modules_to_save=["self_attn"])
    tensors = load("adapter/adapter_model.safetensors")
    name = next(k for k in tensors if "self_attn" in k and k.endswith("_proj.bias"))
    second = name.replace("self_attn.", "self_attn.modules_to_save.default.")
    save("adapter/adapter_model.safetensors", tensors | {second: tensors[name]})
    merged(RUNS / "tied", "--adapter", "adapter")
    require_fold("merged", RUNS / "biases")
