"""The newer model types, judged by Megatron-LM 0.21's own loader and saver, and by mbridge's maps.

transformers writes each model. Megatron loads our split of it at another layout, computes, and saves it again.
SHARDWRIGHT_KEEP=1 refreshes the archive of all that in tests/data."""

import json
import os
import shutil
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from archives import as_views, torch_load, torch_save
from judging import KEPT, SCRATCH, computes, judge, kept_and_fresh, merged, native_state, python_for
from megatron_models import IDS, MODELS, write_source
from support import all_raw, load, refused, same, save, shared, sw, sw_json

ARCHIVE = KEPT / "megatron-lm.tar.xz"
DIST = ("--format", "megatron", "--no-sync")
FSDP = ("--format", "megatron-dcp", "--no-sync")
LOCAL = (*FSDP, "--output-names", "megatron-fsdp-local")
# A run with a tokenizer of its own stores only the padded size.
UNPADDED = ("--trim-vocab", 37)
BOTH = ["torch_dist", "torch"]
GROUPED = {"moe_grouped_gemm": True}
# The model, how we write it, Megatron's layout on two ranks, its further arguments, and the formats that it saves.
JOBS = [
    ("deepseek_v3", (*DIST, "--ep", 2), {"tp": 2}, {}, BOTH),
    ("moonlight", (*DIST, "--tp", 2, "--pp", 2), {"ep": 2}, {}, ["torch_dist"]),
    ("deepseek_v2", (*DIST, "--tp", 4), {"tp": 2}, {}, ["torch"]),
    ("glm4_moe", (*DIST, "--tp", 2, "--pp", 2, "--ep", 2), {"ep": 2}, {}, ["torch_dist"]),
    ("glm4_moe", DIST, {"pp": 2}, {}, ["torch"]),
    ("gpt_oss", (*DIST, "--pp", 2, "--ep", 4), {"tp": 2, "ep": 2}, {}, BOTH),
    ("qwen2_moe", (*DIST, "--ep", 2), {"tp": 2}, {}, ["torch_dist"]),
    ("qwen3_next", (*DIST, "--pp", 2, "--ep", 2), {"tp": 2}, {}, BOTH),
    ("qwen3_5_text", (*DIST, "--pp", 2), {"tp": 2}, {}, ["torch"]),
    ("qwen3_5_moe", (*DIST, "--tp", 2), {"ep": 2}, {}, ["torch_dist"]),
    ("qwen3_5_text", (*FSDP, "--tp", 2), {"tp": 2}, {}, ["fsdp_dtensor"]),
    ("qwen3_next", (*FSDP, "--fsdp", 3), {"ep": 2}, GROUPED, ["fsdp_dtensor"]),
    ("deepseek_v3", (*FSDP, "--tp", 2), {}, GROUPED, ["fsdp_dtensor"]),
    ("gpt_oss", LOCAL, {"ep": 2}, {"transformer_impl": "local"}, ["fsdp_dtensor"]),
]
SAVES = [f"{model}/{kind}" for model, *_, kinds in JOBS for kind in kinds]


def write_all(root):
    jobs = []
    for model in MODELS:
        outputs = write_source(model, root / model / "source")
        save(root / model / "expected.safetensors", outputs | {"input_ids": np.array(IDS)})
    for number, (model, flags, layout, arguments, kinds) in enumerate(JOBS):
        sw("split", root / model / "source", *flags, "-o", f"ours{number}")
        job = {"load": f"ours{number}", "layout": layout, "saves": {kind: str(root / model / kind) for kind in kinds}}
        job["arguments"] = arguments | {"use_megatron_fsdp": "fsdp_dtensor" in kinds}
        jobs.append(job | ({} if "pp" in layout else {"outputs": str(root / model / f"outputs{number}")}))
    Path("jobs.json").write_text(json.dumps(jobs))
    judge("megatron_lm", "relay", "jobs.json")
    for path in [*root.glob("*/*_block")]:
        shutil.rmtree(path)


@cache
def folder_of(age="kept"):
    root = Path(SCRATCH.name) / f"megatron-lm-{age}"
    if age == "kept":
        with tarfile.open(ARCHIVE) as archive:
            archive.extractall(root)
        return root
    python_for("megatron_lm")
    write_all(root)
    if os.environ.get("SHARDWRIGHT_KEEP"):
        with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
            archive.add(root, ".", filter=lambda entry: None if entry.name.endswith(".yaml") else entry)
    return root


def source_of(model):
    return folder_of() / model / "source"


def changed_copy(model, change):
    tensors = load(source_of(model) / "model.safetensors")
    change(tensors)
    shutil.copytree(source_of(model), "model")
    save("model/model.safetensors", tensors, {"format": "pt"})


def with_arguments(model, **arguments):
    shutil.rmtree("copy", ignore_errors=True)
    for path in Path(shutil.copytree(folder_of() / model / "torch", "copy")).glob("iter_*/mp_rank_*/*.pt"):
        state = torch_load(path)
        plain = {key: value for key, value in vars(state["args"]).items() if isinstance(value, int | float | str)}
        vars(state["args"]).update({key: None for key in vars(state["args"]) if key not in plain and "freq" not in key})
        vars(state["args"]).update(arguments)
        state["model"] = {name: values for name, values in state["model"].items() if "_extra_state" not in name}
        torch_save(path, as_views(state))
    return "copy"


def test_megatron_loads_ours_and_computes_what_transformers_does(peers):
    outputs = list(folder_of("fresh").glob("*/outputs*"))
    assert len(outputs) == len(JOBS) - 1
    for path in outputs:
        expected, computed = load(path.parent / "expected.safetensors"), load(path)
        assert np.abs(computed["logits"] - expected["logits"]).max() < 1e-4, path
        if "predicted" in expected:
            # The last place has no next token.
            assert np.abs(computed["predicted"][:-1, 0] - expected["predicted"][0, :-1]).max() < 1e-4, path


@kept_and_fresh
@pytest.mark.parametrize("save", SAVES)
def test_megatrons_saves_merge_to_what_transformers_saved(age, save):
    folder = folder_of(age) / save
    source = folder.parent / "source"
    if save.startswith("qwen3_5_moe"):
        # GPTModel has no tower.
        refused("merge", folder, "--base", source, "-o", "out", says=["no tensors for visual", "--like"])
        assert "no vision tower" in merged(folder, "--base", source, "--assume-complete")[1]
        sw("merge", folder, "--like", source, "-o", "merged", "--no-sync", "--force")
    else:
        assert "as forks add" not in merged(folder, "--base", source)[1]
    assert all_raw("merged") == all_raw(source)


@pytest.mark.parametrize("model", MODELS)
def test_the_arguments_alone_give_the_model(model):
    folder = folder_of() / next(save for save in SAVES if save.startswith(model))
    assert computes(folder, folder.parent / "expected.safetensors", *UNPADDED)


@pytest.mark.parametrize("model", MODELS)
def test_transformers_agrees_with_the_derived_config(peers, model):
    import torch
    from transformers import AutoModelForCausalLM

    merged(folder_of() / next(save for save in SAVES if save.startswith(model)), *UNPADDED)
    loaded, report = AutoModelForCausalLM.from_pretrained("merged", output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    expected = load(folder_of() / model / "expected.safetensors")["logits"]
    assert np.abs(loaded(torch.tensor(IDS)).logits.detach().numpy() - expected).max() < 1e-4


@pytest.mark.parametrize(
    ("save", "flags"),
    [("deepseek_v3/torch_dist", DIST), ("gpt_oss/torch_dist", DIST), ("qwen3_next/torch_dist", DIST),
     ("qwen3_next/fsdp_dtensor", FSDP), ("gpt_oss/fsdp_dtensor", LOCAL)],
)  # fmt: skip
def test_we_store_what_megatron_stores(save, flags):
    folder = folder_of() / save
    names = ("--output-names", "megatron-te") if flags == DIST else ()
    sw("split", folder.parent / "source", *flags, *names, "-o", "out")
    assert merged("out", "--names", "stored")[0] == merged(folder, "--names", "stored")[0]


def test_moments_of_a_projection_in_parts_are_joined_and_parted_again(peers):
    import torch
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import load_file

    sw("split", source_of("qwen3_next"), *DIST, "-o", "out")
    merged("out", "--names", "stored")
    weights = load_file("merged/model.safetensors")
    moments = {f"optimizer.state.exp_avg.{name}": torch.neg(values) for name, values in weights.items()}
    dcp.save(weights | moments, checkpoint_id="run")
    shutil.copy("out/release/common.pt", "run")
    state = native_state("run")
    for name in ("0.linear_attn.in_proj_qkvz", "0.linear_attn.conv1d", "1.self_attn.q_proj"):
        weight = f"model.layers.{name}.weight"
        assert same(state[f"optimizer.state.exp_avg.{weight}"], -state[weight])
    sw("reshard", "run", *DIST, "--tp", 2, "-o", "again")
    sw("check", "again", "--against", "run")


def test_stacked_experts_are_written_as_those_stored_one_by_one_are():
    def stack(tensors):
        for prefix in (f"model.language_model.layers.{layer}.mlp.experts." for layer in range(2)):
            gate, up, down = (np.stack([tensors.pop(f"{prefix}{expert}.{part}_proj.weight") for expert in range(4)])
                              for part in ("gate", "up", "down"))  # fmt: skip
            tensors |= {prefix + "gate_up_proj": np.concatenate([gate, up], 1), prefix + "down_proj": down}

    changed_copy("qwen3_5_moe", stack)
    sw("split", "model", *DIST, "--ep", 2, "-o", "out")
    assert merged("out")[0] == all_raw(source_of("qwen3_5_moe"))
    sw("check", "out", "--against", "model")


def test_a_tower_goes_there_and_back():
    sw("split", source_of("qwen3_5_moe"), *DIST, "--tp", 2, "--pp", 2, "-o", "out")
    assert merged("out")[0] == all_raw(source_of("qwen3_5_moe"))
    sw("check", "out", "--against", source_of("qwen3_5_moe"))


def test_the_published_layout_of_a_prediction_layer_goes_there_and_back():
    case = shared("cases/mtp-to-megatron")
    sw("split", case / "model", *DIST, "--ep", 2, "-o", "out")
    assert merged("out")[0] == all_raw(case / "model")
    assert "mtp.layers.0.eh_proj.weight" in merged("out", "--names", "stored")[0]


def test_a_prediction_layers_own_head_is_not_lost_unasked():
    head = "model.layers.2.shared_head.head.weight"
    changed_copy("glm4_moe", lambda tensors: tensors.update({head: tensors[head] + 1}))
    refused("split", "model", *DIST, "-o", "out", says=[head, "differs from lm_head.weight", "--drop"])
    account = sw_json("split", "model", *DIST, "--drop", head, "-o", "out")["account"]
    assert {head, "model.layers.2.embed_tokens.weight"} <= {entry["name"] for entry in account["left_out"]}
    assert merged("out")[0].keys() == all_raw("model").keys() - {head}
    sw("check", "out", "--against", "model", "--drop", head)


@pytest.mark.parametrize(("model", "layer"), [("deepseek_v3", "model.layers.2"), ("qwen3_next", "mtp")])
def test_a_run_without_the_prediction_layer_of_its_release(model, layer):
    source = source_of(model)
    sw("split", source, *DIST, "--drop", layer, "-o", "out")
    assert not hasattr(torch_load("out/release/common.pt")["args"], "mtp_num_layers")
    without = {name: raw for name, raw in all_raw(source).items() if not name.startswith(layer)}
    assert merged("out/release", "--base", source)[0] == without
    assert merged("out/release", "--like", source)[0] == all_raw(source)


def test_a_norm_that_its_dtype_cannot_hold_less_one_comes_back_whole():
    norm = "model.layers.0.linear_attn.norm.weight"
    values = np.array([1e-3, 0.3, 0.1, 1, 2, -0.7], np.float32)
    changed_copy("qwen3_5_text", lambda tensors: tensors.update({norm: values}))
    for flags in ([], ["--dtype", "bf16"]):
        expected = merged("model", *flags)[0]
        sw("split", "model", *DIST, *flags, "-o", "out", "--force")
        assert merged("out")[0] == expected
    sw("split", "model", *DIST, "-o", "out", "--force")
    merged("out", "--names", "stored")
    stored = load("merged/model.safetensors")["decoder.layers.0.self_attention.out_norm.weight"]
    assert same(stored, values.astype(np.float64) - 1)


@pytest.mark.parametrize(
    ("model", "argument", "value"),
    [("qwen3_next", "layernorm_zero_centered_gamma", False), ("qwen3_next", "experimental_attention_variant", "gdn2"),
     ("qwen3_next", "moe_shared_expert_gate", False), ("qwen3_5_text", "attention_output_gate", False),
     ("gpt_oss", "softmax_type", "off-by-one"), ("gpt_oss", "glu_linear_offset", 0.0),
     ("deepseek_v2", "moe_router_pre_softmax", False)],
)  # fmt: skip
def test_other_mathematics_is_refused_by_name(model, argument, value):
    folder = with_arguments(model, **{argument: value})
    refused("merge", folder, "--base", source_of(model), "-o", "out", says=["--" + argument.replace("_", "-")])


def test_the_stored_arguments_win_inside_a_wrappers_config():
    sw("split", source_of("qwen3_5_moe"), *DIST, "--set", "rms_norm_eps=0.25", "-o", "out")
    merged("out/release", "--base", source_of("qwen3_5_moe"))
    config = json.loads(Path("merged/config.json").read_text())
    assert config["text_config"]["rms_norm_eps"] == 0.25 and "rms_norm_eps" not in config


def test_what_megatron_cannot_compute_or_lay_out_is_refused():
    groups = ("--set", "topk_method=group_limited_greedy", "--set", "n_group=2")
    refused("split", source_of("deepseek_v2"), *DIST, *groups, "-o", "out", says=["another model", "n_group"])
    refused("split", source_of("gpt_oss"), *DIST, "--set", "swiglu_alpha=1.0", "-o", "out", says=["swiglu_alpha"])
    refused("split", source_of("qwen3_next"), *DIST, "--tp", 4, "-o", "out", says=["tp = 1, 2"])
    refused("split", source_of("qwen3_next"), *FSDP, "--pp", 2, "-o", "out", says=["over pp"])


def test_mbridge_maps_every_tensor_that_we_write_to_the_same_values(peers):
    sources = [source_of(model) for model in ("glm4_moe", "moonlight", "qwen2_moe")]
    sources += [
        shared(f"zoo/tiny/{model}") for model in ("llama", "qwen2", "qwen3", "qwen3_moe", "mixtral", "deepseek_v3")
    ]
    for number, source in enumerate(sources):
        sw("split", source, *DIST, "--output-names", "megatron-te", "--tp", 2, "-o", f"out{number}")
    judge("mbridge", "compare", *(f"{source}=out{number}/release" for number, source in enumerate(sources)))
