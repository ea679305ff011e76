"""What a checkpoint says of itself wins over its base, and the config that is written describes the tensors."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from finetunes import HEAD, TABLE, account, base, dump, edit, read, tokenizer, trained
from formats.archives import as_views, torch_save
from support import DATA, all_raw, llama, load, load_raw, refused, same, save, shared, sw, write

PADDING = ["megatron", "vllm", "sglang", "sat"]


def merged(*arguments):
    sw("merge", *arguments, "-o", "out", "--no-sync", "--force")
    return load("out/model.safetensors"), read("out/config.json")


def all_same(a, b):
    return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)


def test_added_tokens_keep_their_rows_and_their_tokenizer(peers):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    case = shared("cases/added-tokens-trimmed")
    sw("merge", case / "checkpoint", "--base", case / "base", "-o", "out")
    sw("check", "out", "--against", case / "checkpoint", "--base", case / "base")
    reference = load(case / "logits.safetensors")
    logits = AutoModelForCausalLM.from_pretrained("out")(torch.tensor(reference["input_ids"])).logits
    assert np.abs(logits.detach().numpy() - reference["logits"]).max() < 1e-5
    assert len(AutoTokenizer.from_pretrained("out")) == 52


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_rows_are_no_padding_in_a_format_that_does_not_pad(has_tokenizer):
    base()
    tensors = trained(vocab=52)
    if has_tokenizer:
        tokenizer("run", 48, "abcd")
    written, config = merged("run", "--base", "base")
    assert all_same(written, tensors) and config["vocab_size"] == 52
    assert read("out/tokenizer.json") == read(f"{'run' if has_tokenizer else 'base'}/tokenizer.json")
    sw("check", "out", "--against", "run", "--base", "base")


def test_a_table_that_was_shrunk_to_its_tokenizer():
    base(vocab=64)
    tensors = trained(vocab=50)
    tokenizer("run", 48, "ab")
    written, config = merged("run", "--base", "base")
    assert all_same(written, tensors) and config["vocab_size"] == 50


@pytest.mark.parametrize("format", PADDING)
@pytest.mark.parametrize("kept", ["config.json", "tokenizer.json", None])
def test_padding_goes_and_added_rows_stay(format, kept):
    base()
    tensors = llama(vocab=53)
    tokenizer("model", 48, "abcde")
    sw("split", "model", "--format", format, "--tp", 2, "-o", "ranks", "--no-sync")
    for name in {"config.json", "tokenizer.json"} - {kept}:
        Path("ranks", name).unlink()
    written, config = merged("ranks", "--base", "base")
    # SwissArmyTransformer's own arguments count its padding as tokens.
    rows = config["vocab_size"]
    assert rows == 53 or (format, rows) == ("sat", 54)
    assert all_same({k: v[:53] if k in (TABLE, HEAD) else v for k, v in written.items()}, tensors)
    sw("check", "out", "--against", "ranks", "--base", "base")


def test_ids_that_never_had_rows_get_none():
    tensors = llama(vocab=48)
    tokenizer("model", 48, "a")
    sw("split", "model", "--format", "vllm", "-o", "ranks", "--no-sync")
    assert all_same(merged("ranks")[0], tensors)


def test_rows_go_on_request():
    tensors = llama(vocab=52)
    _, left_out = account("merge", "model", "--trim-vocab", 48, "-o", "out")
    assert left_out.keys() == {f"{TABLE}[48:52]", f"{HEAD}[48:52]"}
    assert same(load("out/model.safetensors")[HEAD], tensors[HEAD][:48]) and read("out/config.json")["vocab_size"] == 48
    sw("check", "out", "--against", "model", status=1)
    sw("check", "out", "--against", "model", "--trim-vocab", 48)
    refused("merge", "model", "--set", "vocab_size=48", "-o", "other", says=["--trim-vocab 48"])


@pytest.mark.parametrize("kind", ["torch", "huggingface"])
def test_its_own_config_and_tokenizer_win(kind):
    base(rope_theta=1e4, rope_scaling={"rope_type": "linear", "factor": 2.0})
    write("base/tokenizer.model", "the base's pieces")
    dump("base/special_tokens_map.json", {"eos_token": "w1"})
    write("base/chat_template.jinja", "the base's")
    write("base/LICENSE", "terms")
    llama("run", vocab=48, rope_theta=5e5, eos_token_id=7)
    if kind == "torch":
        torch_save("run/state.pt", as_views({"model": load("run/model.safetensors")}))
        Path("run/model.safetensors").unlink()
    tokenizer("run", 47, ["<end>"], eos_token="w7", chat_template="its own")
    assert merged("run", "--base", "base")[1] == read("run/config.json")
    names = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "LICENSE"}
    assert {path.name for path in Path("out").iterdir()} == names | {"model.safetensors"}
    assert read("out/tokenizer_config.json") == read("run/tokenizer_config.json")
    assert read("out/generation_config.json") == {"eos_token_id": 7, "temperature": 0.6}


def test_a_few_keys_are_filled_up_from_the_base():
    base()
    trained()
    dump("run/config.json", {"rope_theta": 5e5})
    assert merged("run", "--base", "base")[1] == read("base/config.json") | {"rope_theta": 5e5}


def test_a_key_is_overridden_by_name_where_the_library_reads_it():
    llama(rope_parameters={"rope_type": "default", "rope_theta": 1e4}, sliding_window=4)
    flags = ["--set", "rope_theta=5e5", "--set", "sliding_window=null", "--set", "hidden_act=gelu"]
    changed, _ = account("merge", "model", *flags, "-o", "out")
    wanted = {
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
        "sliding_window": None,
        "hidden_act": "gelu",
    }
    assert read("out/config.json") == read("model/config.json") | wanted
    assert changed.keys() == {
        f"config.json: {key}" for key in ("rope_parameters.rope_theta", "sliding_window", "hidden_act")
    }
    write("job.toml", "[set]\nrope_parameters.rope_theta = 5e5\n")
    assert merged("model", "--config", "job.toml")[1]["rope_parameters"] == wanted["rope_parameters"]


def test_a_quantised_bf16_base_does_not_describe_plain_f32_weights():
    base(torch_dtype="bfloat16", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    dump("base/quantize_config.json", {"bits": 8})
    trained()
    _, config = merged("run", "--base", "base")
    assert config["torch_dtype"] == "float32" and "quantization_config" not in config
    assert not Path("out/quantize_config.json").exists()


@pytest.mark.parametrize("format", ["native", "huggingface", "dcp", "dcp-safetensors", *PADDING])
@pytest.mark.parametrize("source", ["folder", "trainer"])
def test_a_head_of_its_own_unties_the_config(format, source):
    base(tied=True)
    tensors = trained()
    llama(vocab=48, tie_word_embeddings=True)
    given = ["model"] if source == "folder" else ["run", "--base", "base"]
    sw("split", *given, "--format", format, "-o", "ranks", "--no-sync")
    written, config = merged("ranks")
    assert all_same(written, tensors) and config["tie_word_embeddings"] is False
    sw("check", "ranks", "--against", *given)


def test_a_copy_of_a_tied_table_is_kept_once():
    base(tied=True)
    trained(change=lambda tensors: tensors.update({HEAD: tensors[TABLE]}))
    assert HEAD in account("merge", "run", "--base", "base", "-o", "out")[1]
    assert HEAD not in load("out/model.safetensors") and read("out/config.json")["tie_word_embeddings"] is True


def test_a_reward_model_says_that_it_is_one():
    base(architectures=["LlamaForCausalLM"])
    tensors = trained(change=lambda tensors: tensors.update({"score.weight": tensors.pop(HEAD)[:1]}))
    written, config = merged("run", "--base", "base")
    assert all_same(written, tensors)
    assert config["architectures"] == ["LlamaForSequenceClassification"] and len(config["id2label"]) == 1


@pytest.mark.parametrize("format", ["huggingface", "native", "dcp"])
def test_what_is_trained_beside_the_model_is_carried(format):
    base()
    projector, prompt = np.ones((3, 32), np.float32), np.full((2, 32), 2, np.float32)
    moments = {"state": {"model.norm.weight": {"exp_avg": prompt[0]}}, "param_groups": [{"lr": 0.1}]}
    beside = {"projector": {"weight": projector}, "soft_prompt": prompt, "ema": llama(vocab=48), "opt": moments}
    tensors = trained(beside=beside)
    _, left_out = account("split", "run", "--base", "base", "--format", format, "-o", "between")
    left_out |= account("merge", "between", "-o", "out")[1]
    assert all_same(load("out/model.safetensors"), tensors | {"projector.weight": projector, "soft_prompt": prompt})
    assert {"ema", "opt"} <= left_out.keys()
    sw("check", "out", "--against", "run", "--base", "base")


@pytest.mark.parametrize("prefix", ["pretrained_model.", "module.policy.", "model.", "base_model.model.", "_orig_mod."])
@pytest.mark.parametrize("model_type", ["llama", "unknown"])
def test_a_model_inside_a_wrapper_gets_its_own_names(prefix, model_type):
    base(model_type=model_type)
    tensors = trained(prefix=prefix)
    assert all_same(merged("run", "--base", "base")[0], tensors)


@pytest.mark.parametrize("name", ["value-head-wrapper", "added-tokens-trimmed"])
def test_what_the_real_trainers_wrote(name):
    case = shared("cases") / name
    sw("merge", next(case.glob("checkpoint*")), "--base", case / "base", "-o", "out")
    assert all_raw("out") == load_raw(case / "expected.safetensors")


@pytest.mark.parametrize("wrapper", ["module", "_orig_mod"])
def test_a_module_that_is_called_like_a_wrapper_keeps_its_name(wrapper):
    tensors = llama(change=lambda tensors: tensors.update({f"tower.{wrapper}.weight": np.ones(3, np.float32)}))
    sw("split", "model", "--tp", 2, "-o", "ranks", "--no-sync")
    assert all_same(merged("ranks")[0], tensors)
    save("out/model.safetensors", {name.replace(f"{wrapper}.", ""): values for name, values in tensors.items()})
    sw("check", "out", "--against", "model", status=1)


def test_an_adapters_tokenizer_is_the_outputs():
    shutil.copytree(DATA / "llama", "base", ignore=shutil.ignore_patterns("expected"))
    shutil.copytree(DATA / "llama_lora", "adapter", ignore=shutil.ignore_patterns("expected"))
    edit("base/config.json", eos_token_id=1)
    dump("base/generation_config.json", {"eos_token_id": 1})
    tokenizer("base", 40)
    dump("base/special_tokens_map.json", {"eos_token": "w1"})
    tokenizer("adapter", 40, ["<end>"], eos_token="<end>", model_max_length=float("inf"))
    write("adapter/chat_template.jinja", "{{ messages }}")
    _, left_out = account("merge", "base", "--adapter", "adapter", "-o", "out")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert Path("out", name).read_bytes() == Path("adapter", name).read_bytes()
    assert "special_tokens_map.json" in left_out and not Path("out/special_tokens_map.json").exists()
    assert read("out/config.json")["eos_token_id"] == 40 and read("out/generation_config.json")["eos_token_id"] == [
        40,
        1,
    ]
    sw("check", "out", "--against", "base", "--adapter", "adapter")
    Path("out/chat_template.jinja").unlink()
    assert "chat_template.jinja" in sw("check", "out", "--against", "base", "--adapter", "adapter", status=1).stdout


def test_an_adapter_gets_the_revision_that_it_was_trained_on():
    repository = Path("hub/models--org--base")
    for revision, commit in (("main", "a" * 40), ("v1", "b" * 40)):
        shutil.copytree(DATA / "llama", repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        write(repository / "refs" / revision, commit)
    shutil.copytree(DATA / "llama_lora", "adapter")
    edit("adapter/adapter_config.json", base_model_name_or_path="org/base", revision="v1")
    cache = {"HF_HUB_CACHE": str(Path("hub").resolve())}
    assert "b" * 40 in sw("verify", "adapter", "--tp", 2, env=cache).stderr
    refused("merge", "org/base", "--adapter", "adapter", "-o", "out", env=cache, says=["org/base@v1"])
    sw("merge", "org/base@v1", "--adapter", "adapter", "-o", "out", env=cache)


def test_weights_that_were_not_gathered_are_refused():
    shutil.copytree(DATA / "llama_lora", "adapter")
    file = "adapter/adapter_model.safetensors"
    save(file, dict.fromkeys(load_raw(file), np.zeros(0, np.float32)))
    refused("merge", "adapter", "-o", "out", says=["empty weights", "gathered"])
    refused("merge", DATA / "llama", "--adapter", "adapter", "-o", "out", says=["empty weights"])
    assert "empty weights" in sw("check", "adapter", status=1).stdout


def test_files_that_cannot_show_that_they_are_complete():
    model = DATA / "formats/torch/trained"
    Path("bare").mkdir()
    shards = sorted((DATA / "formats/torch/dcp_safetensors").glob("shard-*.safetensors"))
    shutil.copy(shards[0], "bare")
    refused("merge", "bare", "-o", "out", says=["complete", "--base MODEL", "--assume-complete"])
    refused("merge", "bare", "--base", model, "-o", "out", says=["missing"])
    sw("check", "bare", status=1)
    shutil.copy(shards[1], "bare")
    for remedy in (["--base", model], ["--assume-complete"]):
        sw("merge", "bare", *remedy, "-o", "out", "--force", "--no-sync")
        assert all_raw("out") == all_raw(model)


@pytest.mark.parametrize("prefix", ["", "model."])
def test_a_body_that_the_family_leaves_off_keeps_its_name(prefix):
    tensors = load(DATA / "roberta/model.safetensors")
    tensors = {
        ("" if name.startswith(("roberta.", "lm_head.")) else "roberta.") + name: v for name, v in tensors.items()
    }
    torch_save("run.pt", as_views({"state_dict": {prefix + name: values for name, values in tensors.items()}}))
    assert merged("run.pt", "--base", DATA / "roberta")[0].keys() == tensors.keys()


@pytest.mark.parametrize("model_type", ["llama", "unknown"])
@pytest.mark.parametrize(
    ("change", "keys"),
    [({"layers": 3}, ["num_hidden_layers=3"]), ({"layers": 1}, ["num_hidden_layers=1"]),
     ({"bias": True}, ["attention_bias=true", "mlp_bias=true"]), ({"width": 32}, ["intermediate_size=32"])],
)  # fmt: skip
def test_a_base_that_is_not_the_model_any_more(model_type, change, keys):
    base(model_type=model_type)
    tensors = trained(**change)
    refused("merge", "run", "--base", "base", "-o", "out", says=["config"])
    assert all_same(merged("run", "--base", "base", *(f"--set={key}" for key in keys))[0], tensors)


def test_a_save_of_only_what_was_trained():
    base(model_type="unknown")
    trained(change=lambda tensors: [tensors.pop(name) for name in list(tensors) if ".mlp." in name])
    refused("merge", "run", "--base", "base", "-o", "out", says=["layers.0.mlp", "--assume-complete"])
    merged("run", "--base", "base", "--assume-complete")


def test_a_tied_head_of_no_family():
    base(tied=True, model_type="unknown")
    trained(change=lambda tensors: tensors.update({HEAD: tensors[TABLE]}))
    assert HEAD not in merged("run", "--base", "base")[0]
    sw("check", "out", "--against", "run", "--base", "base")
    refused("merge", "out", "--set", "tie_word_embeddings=false", "-o", "other", says=["stores no head"])


def test_trimming_takes_a_bias_of_any_name():
    llama(vocab=52, change=lambda tensors: tensors.update({"final_logits_bias": np.ones((1, 52), np.float32)}))
    assert merged("model", "--trim-vocab", 48)[0]["final_logits_bias"].shape == (1, 48)


def test_a_classifier_gets_its_labels():
    base(tied=True, model_type="unknown", architectures=["UnknownForMaskedLM"])
    head = {"pooler.dense.weight": np.ones((32, 32), np.float32), "classifier.weight": np.ones((3, 32), np.float32)}
    trained(tied=True, change=lambda tensors: tensors.update(head))
    config = merged("run", "--base", "base")[1]
    assert config["architectures"] == ["UnknownForSequenceClassification"] and len(config["id2label"]) == 3


@pytest.mark.parametrize("key", ["step_embedding", "metric_head", "teacher", "noise_scheduler"])
def test_a_layer_is_no_bookkeeping_whatever_its_name(key):
    base()
    trained(beside={key: {"weight": np.ones((4, 32), np.float32)}, "losses": np.ones(9, np.float32)})
    written = merged("run", "--base", "base")[0]
    assert f"{key}.weight" in written and "losses" not in written


def test_an_update_of_a_table_whose_head_has_no_name():
    llama(tied=True, model_type="unknown", architectures=["UnknownForMaskedLM"])
    module = "base_model.model.model.embed_tokens.lora_embedding"
    save(
        "lora/adapter_model.safetensors", {f"{module}_A": np.ones((2, 64), "f4"), f"{module}_B": np.ones((32, 2), "f4")}
    )
    dump("lora/adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 2})
    refused("merge", "model", "--adapter", "lora", "-o", "out", says=["the head shares"])


def test_what_else_an_adapter_was_trained_with():
    shutil.copytree(DATA / "llama_lora", "adapter")
    dump(
        "adapter/config.json", read(DATA / "llama/config.json") | {"max_position_embeddings": 9999, "use_cache": False}
    )
    job = [DATA / "llama", "--adapter", "adapter"]
    refused("merge", *job, "-o", "out", says=["--set max_position_embeddings="])
    assert merged(*job, "--set", "max_position_embeddings=9999")[1]["max_position_embeddings"] == 9999
    torch_save("adapter/non_lora_trainables.bin", as_views({"model.norm.weight": np.ones(4, np.float32)}))
    refused("merge", *job, "--drop", "adapter/config.json", "-o", "other", says=["non_lora_trainables.bin"])


def test_trimming_keeps_the_tokens_that_the_config_names():
    llama(vocab=52, pad_token_id=51)
    refused("merge", "model", "--trim-vocab", 48, "-o", "out", says=["--set pad_token_id=null"])
    assert merged("model", "--trim-vocab", 48, "--set", "pad_token_id=null")[1]["pad_token_id"] is None


def test_a_trained_head_beside_a_table_of_another_name():
    tensors = {"transformer.wte.weight": np.ones((8, 4), np.float32), HEAD: np.zeros((8, 4), np.float32)}
    torch_save("run.pt", as_views(tensors))
    dump("base/config.json", {"model_type": "cpmant", "vocab_size": 8})
    written, config = merged("run.pt", "--base", "base")
    assert all_same(written, tensors) and config["tie_word_embeddings"] is False


@pytest.mark.parametrize("format", ["native", "dcp", "dcp-safetensors"])
@pytest.mark.parametrize("names", [["module.a.weight", "module.b.weight"], ["pretrained_model.a.weight", "v.weight"]])
def test_a_round_trip_keeps_the_names_of_a_model_of_no_family(format, names):
    save("model/model.safetensors", dict.fromkeys(names, np.ones(2, np.float32)))
    dump("model/config.json", {"model_type": "unknown"})
    sw("split", "model", "--format", format, "-o", "ranks", "--no-sync")
    assert sorted(merged("ranks")[0]) == names
