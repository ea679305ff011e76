"""--like: a run is stored as its release is, and takes from it only what a run lacks by design."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from finetunes import HEAD, TABLE, account, as_bf16, base, edit, read, tokenizer, trained
from support import DATA, all_raw, contents, llama, load, load_raw, refused, save, save_raw, shared, sw, sw_json, write

NORM, DOWN = "model.norm.weight", "model.layers.1.mlp.down_proj.weight"


def halved(tensors):
    """As bf16, but for the last norm, and with other values than a run's."""
    for name in tensors:
        tensors[name] = -tensors[name] if name == NORM else as_bf16(-tensors[name])


def release(more=None, **options):
    def change(tensors):
        halved(tensors)
        tensors |= more or {}

    return base("release", change=change, torch_dtype="bfloat16", **options)


def agrees(run, *flags, status=0):
    return sw_json("check", "served", "--against", run, "--like", "release", *flags, status=status)


def test_a_bare_run_takes_the_dtypes_the_config_and_the_files():
    release()
    run = trained()
    changed, _ = account("merge", "run", "--like", "release", "-o", "served")
    served = load("served/model.safetensors")
    assert served.keys() == run.keys()
    assert all(np.array_equal(served[k], run[k] if k == NORM else as_bf16(run[k])) for k in run)
    assert read("served/config.json") == read("release/config.json")
    assert Path("served/tokenizer.json").read_bytes() == Path("release/tokenizer.json").read_bytes()
    assert "bf16" in changed[DOWN] and NORM not in changed
    assert agrees("run")["ok"]
    sw("check", "served", "--against", "run", "--base", "release", status=1)


def test_the_runs_own_config_wins():
    release(rope_theta=1e4)
    llama("run", vocab=48, rope_theta=5e5)
    sw("merge", "run", "--like", "release", "-o", "served", "--no-sync")
    assert read("served/config.json") == read("run/config.json") | {"torch_dtype": "bfloat16"}
    assert agrees("run")["ok"]


@pytest.mark.parametrize("part", ["mtp.layers.0.norm.weight", "model.layers.2.eh_proj.weight"])
def test_a_prediction_layer_comes_from_the_release(part):
    values = np.arange(32 * 64, dtype="<u2").reshape(32, 64) if "proj" in part else np.arange(32, dtype="<u2")
    release({part: values}, num_nextn_predict_layers=1)
    llama("run", vocab=48, num_nextn_predict_layers=0)
    changed, _ = account("merge", "run", "--like", "release", "-o", "served")
    assert np.array_equal(load("served/model.safetensors")[part], values)
    assert "from the release" in changed[part] and read("served/config.json")["num_nextn_predict_layers"] == 1
    assert {"name": part, "why": changed[part]} in agrees("run")["accepted"]

    edit("served/config.json", num_nextn_predict_layers=0)
    assert "nextn" in agrees("run", status=1)["problems"][0]
    edit("served/config.json", num_nextn_predict_layers=1)
    save("served/model.safetensors", load("served/model.safetensors") | {part: values + 1})
    assert part in agrees("run", status=1)["problems"][0]
    save("served/model.safetensors", {k: v for k, v in load("served/model.safetensors").items() if k != part})
    assert part in agrees("run", status=1)["problems"][0]

    _, left_out = account("merge", "run", "--like", "release", "--drop", part, "-o", "served", "--force")
    assert part in left_out and part not in all_raw("served") and agrees("run", "--drop", part)["ok"]


def test_half_a_prediction_layer_and_any_other_lost_tensor_are_errors():
    one = np.ones(32, "<u2")
    release({"mtp.a_norm.weight": one, "mtp.b_norm.weight": one, "steering.weight": one})
    llama("run", vocab=48, change=lambda tensors: tensors.update({"mtp.a_norm.weight": np.ones(32, "<f4")}))
    refused(
        "merge", "run", "--like", "release", "-o", "served", says=["mtp.b_norm.weight", "steering.weight", "--drop"]
    )
    llama("short", vocab=48, change=lambda tensors: tensors.pop(DOWN))
    refused("merge", "short", "--like", "release", "-o", "served", says=[DOWN])
    refused("merge", "short", "--like", "release", "--family", "none", "-o", "served", says=[DOWN])
    assert not Path("served").exists()


def test_added_tokens_and_an_untied_head_are_kept():
    release(tied=True)
    run = llama("run", vocab=52)
    tokenizer("run", 48, added=["a", "b", "c", "d"])
    changed, _ = account("merge", "run", "--like", "release", "-o", "served")
    served, config = load("served/model.safetensors"), read("served/config.json")
    assert all(np.array_equal(served[name], as_bf16(run[name])) for name in (TABLE, HEAD))
    assert (config["vocab_size"], config["tie_word_embeddings"]) == (52, False) and HEAD in changed
    assert agrees("run")["ok"]


def test_a_tied_head_is_stored_if_the_release_stores_it():
    release(tied=True)
    tensors = load("release/model.safetensors")
    save("release/model.safetensors", tensors | {HEAD: tensors[TABLE]})
    run = llama("run", vocab=48, tied=True)
    sw("merge", "run", "--like", "release", "-o", "served", "--no-sync")
    assert np.array_equal(load("served/model.safetensors")[HEAD], as_bf16(run[TABLE]))
    assert agrees("run")["ok"]


def test_stacked_experts_go_back_one_by_one_and_the_other_way():
    apart = load(DATA / "glm4_moe/model.safetensors")
    stacked = {name: values for name, values in apart.items() if ".experts." not in name}
    for path in {name.partition(".experts.")[0] + ".experts" for name in apart if ".experts." in name}:
        count = sum(name.startswith(path) for name in apart) // 3
        gate, up, down = (
            np.stack([apart[f"{path}.{e}.{part}_proj.weight"] for e in range(count)]) for part in ("gate", "up", "down")
        )
        stacked |= {f"{path}.gate_up_proj": np.concatenate([gate, up], 1), f"{path}.down_proj": down}
    save("stacked/model.safetensors", stacked)
    shutil.copy(DATA / "glm4_moe/config.json", "stacked")
    for run, like in (("stacked", DATA / "glm4_moe"), (DATA / "glm4_moe", "stacked")):
        sw("merge", run, "--like", like, "-o", "served", "--force", "--no-sync")
        assert all_raw("served") == all_raw(like)
        sw("check", "served", "--against", run, "--like", like)
        assert "the release has it" in sw("check", run, "--against", run, "--like", like, status=1).stdout


def test_a_split_like_a_release_merges_to_the_same():
    release()
    trained()
    sw("merge", "run", "--like", "release", "-o", "served", "--no-sync")
    sw("split", "run", "--like", "release", "--tp", 2, "-o", "ranks", "--no-sync")
    sw("merge", "ranks", "-o", "again", "--no-sync")
    assert all_raw("again") == all_raw("served")


def test_the_steps_of_a_job_allow_for_it():
    release()
    trained()
    steps = '[{ command = "split", like = "release", output.path = "ranks" }, "check", "verify"]'
    sw("run", write("job.toml", f'model = "run"\nsteps = {steps}\nmesh.tp = 2\noutput.sync = false'))


def test_check_finds_a_dtype_that_is_not_the_releases():
    release()
    llama("run", vocab=48)
    shutil.copytree("run", "served")
    assert any(f"{DOWN}: it is F32, and in the release BF16" in one for one in agrees("run", status=1)["problems"])


def test_what_cannot_be_meant_is_refused():
    release()
    llama("run", vocab=48)
    command = ["merge", "run", "--like", "release", "-o", "served"]
    refused(*command, "--dtype", "f16", says=["do not go together"])
    refused("merge", DATA / "gpt2", *command[2:], says=['"gpt2"', '"llama"'])
    refused("merge", DATA / "llama_lora", *command[2:], says=["is an adapter", "--adapter"])
    llama("wide", vocab=48, width=96)
    refused("merge", "wide", *command[2:], says=["does not fit release", "[32, 96]", "[32, 64]"])
    before = contents("release")
    refused(*command[:-1], "release", "--force", says=["release"])
    assert contents("release") == before


QUANTISED = ["ct_fp8_block", "ct_fp8_dynamic", "ct_fp8_mixed", "ct_w4a16", "ct_w8a8", "ct_nvfp4", "ct_mxfp4",
             "ct_mxfp8", "modelopt_fp8"]  # fmt: skip


def headers(folder):
    return {name: entry[:2] for name, entry in all_raw(folder).items()}


@pytest.mark.parametrize("name", QUANTISED)
def test_a_run_goes_back_to_a_quantisers_form(name):
    shutil.copytree(shared(f"quantised/{name}"), "release", ignore=shutil.ignore_patterns("expected"))
    sw("merge", "release", "--dequantise", "--dtype", "f32", "-o", "run", "--no-sync")
    random = np.random.RandomState(0)
    tensors = load("run/model.safetensors")
    save(
        "run/model.safetensors", {k: v + random.randn(*v.shape).astype("<f4") * v.std() / 4 for k, v in tensors.items()}
    )
    changed, _ = account("merge", "run", "--like", "release", "-o", "served")
    assert headers("served") == headers("release") and "quantised" in changed[DOWN]
    assert read("served/config.json") == read("release/config.json")
    served, released = all_raw("served"), all_raw("release")
    for scale in (key for key in released if ".input_" in key and key.endswith("scale")):
        assert served[scale] == released[scale] and "from the release" in changed[scale]
    assert agrees("run")["ok"]

    # The release's own codes are those of the model before it was trained.
    stale = {key: entry for key, entry in released.items() if key.startswith(DOWN)}
    save_raw("served/model.safetensors", load_raw("served/model.safetensors") | stale)
    assert [one.partition(":")[0] for one in agrees("run", status=1)["problems"]] == [DOWN]


@pytest.mark.parametrize("name", ["ct_w4a16", "autoround_gptq4", "modelopt_fp8"])
def test_weights_that_no_step_touches_keep_their_codes(name):
    shutil.copytree(shared(f"quantised/{name}"), "release", ignore=shutil.ignore_patterns("expected"))
    sw("split", "release", "--tp", 2, "-o", "run", "--no-sync")
    changed, left_out = account("merge", "run", "--like", "release", "-o", "served")
    assert all_raw("served") == all_raw("release") and read("served/config.json") == read("release/config.json")
    assert not [key for key in [*changed, *left_out] if key.startswith("model.")]
    edit("served/config.json", rms_norm_eps=0.1)
    assert "rms_norm_eps" in agrees("run", status=1)["problems"][0]


def test_check_holds_a_quantisation_to_what_was_asked_for():
    sw("merge", DATA / "llama", "--quantise", "fp8-channel", "-o", "release", "--no-sync")
    command = ["check", "release", "--against", DATA / "llama", "--quantise"]
    sw(*command, "fp8-channel")
    assert "weights.type" in sw(*command, "int8", status=1).stdout
    refused(*command, "nonsense", says=["nonsense"])

    sw("merge", DATA / "llama", "--like", "release", "-o", "served", "--no-sync")
    assert agrees(DATA / "llama")["ok"]
    config = read("served/config.json")
    config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = None
    edit("served/config.json", **config)
    assert "input_activations" in agrees(DATA / "llama", status=1)["problems"][0]


def test_a_plain_release_and_a_scheme_go_together():
    release()
    trained()
    sw("merge", "run", "--like", "release", "--quantise", "fp8-channel", "-o", "served", "--no-sync")
    assert (headers("served")[DOWN][0], headers("served")[TABLE][0]) == ("F8_E4M3", "BF16")
    assert agrees("run", "--quantise", "fp8-channel")["ok"]


def test_a_quantised_run_has_the_names_that_a_plain_merge_has():
    run = DATA / "formats/verl/moe"
    sw("merge", run, "-o", "plain", "--no-sync")
    sw("merge", run, "--quantise", "fp8-channel", "--keep-plain", "experts", "-o", "served", "--no-sync")
    assert {name for name in all_raw("served") if not name.endswith("_scale")} == set(all_raw("plain"))
    assert any(".experts.0." in name for name in all_raw("served"))
    sw("check", "served", "--against", run, "--quantise", "fp8-channel")


def quantised_release(ignore=None, more=None):
    """llmcompressor's INT8 with calibrated inputs, and a plain run with its weights."""
    shutil.copytree(
        DATA / "formats/compressed_tensors/int8_static", "release", ignore=shutil.ignore_patterns("expected")
    )
    sw("merge", "release", "--dequantise", "-o", "run", "--no-sync")
    save_raw("release/model.safetensors", all_raw("release") | (more or {}))
    if ignore is not None:
        with_ignored("release", ignore)


def with_ignored(folder, modules):
    scheme = read(f"{folder}/config.json")["quantization_config"]
    edit(f"{folder}/config.json", quantization_config=scheme | {"ignore": modules})


def test_check_finds_a_lost_scale_of_the_cache_and_lists_that_are_untrue():
    scale = "model.layers.0.self_attn.k_scale"
    quantised_release(more={scale: ("BF16", (1,), b"\x80\x3f")})
    sw("merge", "run", "--like", "release", "-o", "served", "--no-sync")
    assert all_raw("served")[scale] == all_raw("release")[scale] and agrees("run")["ok"]
    with_ignored("served", ["lm_head", "re:.*q_proj"])
    assert "calls it plain" in agrees("run", status=1)["problems"][0]
    with_ignored("served", ["lm_head"])
    save_raw("served/model.safetensors", {name: one for name, one in all_raw("served").items() if name != scale})
    assert scale in agrees("run", status=1)["problems"][0]

    sw("merge", "run", "--quantise", "fp8-channel", "-o", "own", "--no-sync")
    with_ignored("own", [])
    said = sw("check", "own", "--against", "run", "--quantise", "fp8-channel", status=1).stdout
    assert f"{HEAD}: it is plain" in said


def test_a_tied_run_is_untied_if_the_release_has_a_quantised_head():
    head = {HEAD: ("I8", (16, 64), bytes(16 * 64)), "lm_head.weight_scale": ("BF16", (16, 1), b"\x80\x3f" * 16),
            "lm_head.weight_zero_point": ("I8", (16, 1), bytes(16))}  # fmt: skip
    quantised_release(ignore=[], more=head)
    save_raw("run/model.safetensors", {name: one for name, one in all_raw("run").items() if name != HEAD})
    edit("run/config.json", tie_word_embeddings=True)
    _, left_out = account("merge", "run", "--like", "release", "-o", "served")
    assert headers("served") == headers("release") and HEAD not in left_out
    assert read("served/config.json")["tie_word_embeddings"] is False and agrees("run")["ok"]
    edit("served/config.json", tie_word_embeddings=True)
    assert "ties" in agrees("run", status=1)["problems"][0]


def test_a_reward_model_goes_without_the_head_and_its_own_stays_plain():
    quantised_release()
    tensors = {name: one for name, one in all_raw("run").items() if name != HEAD}
    save_raw("run/model.safetensors", tensors | {"score.weight": ("BF16", (1, 64), b"\x80\x3f" * 64)})
    edit("run/config.json", architectures=["LlamaForSequenceClassification"], id2label={"0": "reward"})
    _, left_out = account("merge", "run", "--like", "release", "-o", "served")
    assert HEAD in left_out and HEAD not in all_raw("served")
    assert all_raw("served")["score.weight"] == all_raw("run")["score.weight"]
    assert read("served/config.json")["quantization_config"]["ignore"] == ["lm_head", "score"]
    assert agrees("run")["ok"]


def test_a_job_that_quantises_and_dequantises_checks_what_it_can():
    steps = """[{ command = "merge", output = { quantise = "fp8-channel", path = "packed" } }, "check",
                { command = "merge", output = { dequantise = true, path = "plain" } }, "check"]"""
    said = sw("run", write("job.toml", f'model = "{DATA}/llama"\nsteps = {steps}\noutput.sync = false')).stdout
    assert "packed equals" in said and "plain is complete" in said
