"""A trainer's stored arguments are judged against whichever config is used. The expected logits are Megatron's own."""

import json
import re
import shlex
from fnmatch import fnmatch
from pathlib import Path

import pytest
import tomllib
from archives import as_views, torch_load, torch_save
from judging import computes, judge, merged, written_by
from support import ROOT, load, refused, same, sw
from trained import LLAMA, LOGITS, base, converted, megatron, with_json


def flags_in(message, start):
    """The flags of the remedy that begins with `start`."""
    return shlex.split(re.search(f"({start} .*?), (which|if)", message.split("works:")[1])[1])


@pytest.mark.parametrize(
    ("argument", "value"),
    [("apply_layernorm_1p", True), ("layernorm_zero_centered_gamma", True), ("attn_logit_softcapping", 30.0),
     ("activation_func_tanh_clamp_scale", 7.0), ("squared_relu", True), ("swiglu", False), ("rotary_percent", 0.5),
     ("softmax_scale", 0.1), ("qk_l2_norm", True), ("apply_residual_connection_post_layernorm", True),
     ("normalization", "LayerNorm"), ("position_embedding_type", "none"), ("spec", ["my.layers", "spec"])],
)  # fmt: skip
def test_other_mathematics_is_refused_by_name_with_or_without_a_config(argument, value):
    folder = megatron("dist", **{argument: value})
    says = ["--" + argument.replace("_", "-"), "--names stored"]
    refused("merge", folder, "-o", "out", says=says)
    refused("merge", folder, "--base", base(), "-o", "out", says=says)
    base(folder=folder)
    refused("merge", folder, "-o", "out", says=says)


@pytest.mark.parametrize("arguments", [{"no_rope_freq": 2}, {"window_size": (3, 0)}, {"add_qkv_bias": True}])
def test_a_base_of_a_type_that_cannot_say_the_same_is_refused(arguments):
    flag = "--" + next(iter(arguments)).replace("_", "-")
    refused("merge", megatron(**arguments), "--base", base(), "-o", "out", says=[flag])


def test_a_base_with_mathematics_that_megatron_lacks_is_refused():
    granite = base(model_type="granite", residual_multiplier=0.22)
    refused("merge", megatron(), "--base", granite, "-o", "out", says=["residual_multiplier", "0.22"])


def test_the_ways_out_of_a_refusal_work():
    stored = merged(megatron(), "--names", "stored")[0]
    folder = megatron(apply_layernorm_1p=True, qk_l2_norm=True)
    message = refused("merge", folder, "-o", "out", says=["--apply-layernorm-1p", "--qk-l2-norm"])
    sw("check", folder)
    assert merged(folder, "--names", "stored")[0] == stored
    for flags in (flags_in(message, "--allow-key"), ["--allow-key", "apply_layernorm_1p", "--allow-key", "qk_l2_norm"]):
        assert "qk_l2_norm" in converted(folder, *flags)[1]["left_out"]
        assert computes("merged", LOGITS)


MODERN = {key: value for key, value in LLAMA.items() if not key.startswith("rope")}


@pytest.mark.parametrize(
    "config",
    [LLAMA | {"rope_theta": 1e4, "rope_scaling": None},
     MODERN | {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4}}],
)  # fmt: skip
def test_the_stored_arguments_win_over_a_base(config):
    other = base(config, rms_norm_eps=0.5, hidden_act="gelu", tie_word_embeddings=True, vocab_size=40, eos_token_id=9)
    written, account = converted(megatron(), "--base", other)
    assert account["changed"] >= {"rope_theta", "rope_scaling", "rms_norm_eps", "hidden_act", "tie_word_embeddings"}
    assert (written["vocab_size"], written["eos_token_id"]) == (37, 9)
    assert computes("merged", LOGITS)
    sw("check", "merged", "--against", "copy", "--base", other)


def test_a_base_loses_the_window_and_the_scaling_that_training_did_not_have():
    folder = megatron(window_size=None, use_rope_scaling=False)
    written = converted(folder, "--base", base(model_type="mistral", sliding_window=3))[0]
    assert written["sliding_window"] is None and written["rope_scaling"] is None


def test_a_clash_with_the_checkpoints_own_config_is_for_the_user_to_settle():
    folder = megatron()
    base(folder=folder, rope_theta=1e4, rms_norm_eps=0.5, rope_scaling=None)
    message = refused("merge", folder, "-o", "out", says=["rope_theta", "--rotary-base", "--norm-epsilon"])
    converted(folder, *flags_in(message, "--set"))
    assert computes("merged", LOGITS)


def test_the_user_wins_over_the_arguments():
    for flags in ([], ["--base", base()]):
        assert converted(megatron(), *flags, "--set", "rope_theta=7.0")[0]["rope_theta"] == 7


def test_a_forks_argument_is_listed_and_megatrons_own_are_not():
    left_out = converted(megatron(use_my_router=True, lr=0.1, log_interval=5, fp8="hybrid"))[1]["left_out"]
    assert left_out & {"use_my_router", "lr", "log_interval", "fp8", "swiglu"} == {"use_my_router"}


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [({"tokenizer_type": "NullTokenizer"}, 38),
     ({"tokenizer_type": "NullTokenizer", "null_tokenizer_eod_id": None}, 37),
     ({"tokenizer_type": "NullTokenizer", "vocab_size": 48}, 48),
     ({"tokenizer_type": "GPT2BPETokenizer", "vocab_extra_ids": 5}, 42)],
)  # fmt: skip
def test_the_rows_of_a_tokenizers_own_tokens_are_kept(arguments, rows):
    folder = megatron("dist", **arguments)
    merged(folder, "--names", "stored")
    table = load("merged/model.safetensors")["embedding.word_embeddings.weight"]
    for flags in ([], ["--base", base()]):
        assert converted(folder, *flags)[0]["vocab_size"] == rows
        assert same(load("merged/model.safetensors")["model.embed_tokens.weight"], table[:rows])
    sw("reshard", folder, "--tp", 2, "--format", "megatron", "-o", "again")
    assert converted("again/release")[0]["vocab_size"] == rows


def test_rows_that_no_padding_of_the_bases_vocabulary_explains_are_kept():
    # The judge filled 40 rows. Megatron added zeros when it cut them.
    assert converted(megatron(vocab_size=None), "--base", base(vocab_size=32))[0]["vocab_size"] == 40


def test_a_last_stages_head_that_left_its_table_is_kept():
    folder = megatron(model="qwen2")
    for path in folder.glob("iter_*/mp_rank_*_001/*.pt"):
        state = torch_load(path)
        state["model"]["output_layer.weight"] = state["model"]["output_layer.weight"] + 1
        torch_save(path, as_views(state))
    assert converted(folder)[0]["tie_word_embeddings"] is False
    tensors = load("merged/model.safetensors")
    assert same(tensors["lm_head.weight"], tensors["model.embed_tokens.weight"] + 1)


def test_arguments_from_an_earlier_shardwright_yield_to_the_config_beside_them():
    folder = megatron(needs_config_json=False)
    base(folder=folder, hidden_act="gelu")
    assert converted(folder)[0]["hidden_act"] == "gelu"


def test_metas_params_are_judged_under_a_base():
    source = written_by("torch") / "meta3"
    other = base(converted(source)[0], rope_theta=1e4, rms_norm_eps=0.5)
    assert converted(source, "--base", other)[1]["changed"] >= {"rope_theta", "rms_norm_eps"}
    assert computes("merged", written_by("torch") / "meta_logits.safetensors")
    refused("merge", with_json(source, "params.json", use_qk_norm=True), "--base", other, "-o", "out", says=["qk_norm"])
    assert "my_key" in converted(with_json(source, "params.json", my_key=1))[1]["left_out"]


def test_metas_scaling_takes_its_factor_from_a_base():
    folder = with_json(written_by("torch") / "meta3", "params.json", use_scaled_rope=True)
    config = converted(folder)[0]
    assert config["rope_scaling"]["factor"] == 8
    config["rope_scaling"]["factor"] = 32
    assert converted(folder, "--base", base(config))[0]["rope_scaling"]["factor"] == 32


@pytest.mark.parametrize("arguments", [{"layernorm_order": "post"}, {"use_final_layernorm": False}, {"use_bias": True}])
def test_sats_arguments_are_judged_under_a_base(arguments):
    source = written_by("sat") / "llama"
    other = base(converted(source)[0], rms_norm_eps=0.5)
    assert converted(source, "--base", other)[0]["rms_norm_eps"] == 1e-5
    folder = with_json(source, "model_config.json", **arguments)
    for flags in ([], ["--base", other]):
        refused("merge", folder, *flags, "-o", "out", says=list(arguments))


def test_frequencies_that_the_config_does_not_give_stop_a_merge():
    source = written_by("sat") / "llama"
    config, account = converted(source)
    name = "mixins.rotary.rotary_emb.inv_freq"
    assert name in account["left_out"]
    other = base(config, rope_theta=100.0)
    refused("merge", source, "--base", other, "-o", "out", says=[name, "other values"])
    converted(source, "--base", other, "--drop", name)


def test_every_field_of_megatrons_configs_is_known(peers):
    judge("megatron", "fields", "fields.json")
    fields = json.loads(Path("fields.json").read_text())
    assert len(fields) > 200
    stored = vars(torch_load(next(megatron("dist").glob("*/common.pt")))["args"])
    defaults = {key: value for key, value in fields.items() if key not in stored}
    assert not converted(megatron("dist", **defaults))[1]["left_out"] & fields.keys()
    assert computes("merged", LOGITS)
    # A null is never listed, so those fields are looked for in the naming.
    naming, harmless = ((ROOT / f"plugins/formats/namings/megatron-{part}.naming.toml").read_text()
                        for part in ("arguments", "harmless"))  # fmt: skip
    known = [*tomllib.loads(harmless)["harmless"], *re.findall(r"args\.(\w+)", naming), "expert_tensor_parallel_size"]
    assert [key for key in fields if fields[key] is None and not any(fnmatch(key, one) for one in known)] == []


def test_every_argument_of_sats_models_is_known(peers):
    judge("sat", "fields", "fields.json")
    fields = {
        key: False if value is None else value for key, value in json.loads(Path("fields.json").read_text()).items()
    }
    source = written_by("sat") / "llama"
    stored = json.loads((source / "model_config.json").read_text())
    folder = with_json(source, "model_config.json", **fields | stored | {"hidden_size_per_attention_head": 4})
    assert len(fields) > 25 and not converted(folder)[1]["left_out"] & fields.keys()
