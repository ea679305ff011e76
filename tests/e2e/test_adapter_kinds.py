"""DoRA, other vocabularies, tasks' heads, stacked experts and names in memory: each gives what PEFT does."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from adapters_by_peft import CASES, DECODER, ENCODER, IDS, KEPT, TIED, llama, outputs_of, shake, task, train
from support import DATA, all_raw, contents, load, logits, refused, same, save, shared, sw, sw_json, write

PREFIX = "base_model.model."
DESCRIBING = ["architectures", "vocab_size", "tie_word_embeddings", "id2label", "label2id"]


def read(path):
    return json.loads(Path(path).read_text())


def kept(name):
    shutil.copytree(DATA / "adapters" / name, ".", dirs_exist_ok=True)


def configure(**keys):
    write("adapter/adapter_config.json", json.dumps(read("adapter/adapter_config.json") | keys))


def fold(*flags, out="out"):
    return sw_json("merge", "base", "--adapter", "adapter", *flags, "-o", out, "--no-sync")["account"]


def require_close(ours, theirs):
    ours, theirs = load(ours), load(theirs)
    assert {name: one.shape for name, one in ours.items()} == {name: one.shape for name, one in theirs.items()}
    assert not [name for name in ours if np.abs(ours[name] - theirs[name]).max() > 1e-6]


def require_pefts_result(case):
    fold()
    require_close("out/model.safetensors", "merged/model.safetensors")
    ours, theirs = read("out/config.json"), read("merged/config.json")
    assert [ours.get(key) for key in DESCRIBING] == [theirs.get(key) for key in DESCRIBING]
    sw("check", "out", "--against", "base", "--adapter", "adapter")
    sw("check", "base", "--against", "base", "--adapter", "adapter", status=1)
    if not case.has_family:
        return
    sw("split", "adapter", "--tp", 2, "--pp", 2, "-o", "cut", "--no-sync")
    sw("merge", "cut", "-o", "back", "--no-sync")
    assert all_raw("back") == all_raw("adapter")
    assert read("back/adapter_config.json") == read("adapter/adapter_config.json")
    sw("verify", "cut", "--base", "base", "--against", "adapter")
    sw("split", "base", "--adapter", "cut", "--tp", 2, "-o", "ranks", "--no-sync")
    sw("verify", "ranks", "--against", "adapter", "--base", "base")
    sw("merge", "ranks", "-o", "joined", "--no-sync")
    assert all_raw("joined") == all_raw("out")
    if case.runs:
        assert np.abs(logits("base", IDS[:1], "--adapter", "adapter", "--tp", 2) - np.load("logits.npy")).max() < 1e-4


@pytest.mark.parametrize("name", KEPT)
def test_what_peft_wrote(name):
    kept(name)
    require_pefts_result(CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_what_peft_writes(peers, name):
    import transformers

    case = CASES[name]
    train(case, ".")
    require_pefts_result(case)
    kind = getattr(transformers, read("out/config.json")["architectures"][0])
    model, report = kind.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    assert np.abs(outputs_of(model) - np.load("logits.npy")).max() < 1e-4


@pytest.mark.parametrize("name", ["fused-experts", "grown-vocabulary", "own-tokenizer"])
def test_the_reported_cases(name):
    shutil.copytree(shared("cases/lora-" + name), ".", dirs_exist_ok=True)
    fold()
    require_close("out/model.safetensors", "expected.safetensors")
    reference = load("logits.safetensors")
    for model in (["out"], ["base", "--adapter", "adapter"]):
        assert np.abs(logits(model[0], reference["input_ids"], *model[1:]) - reference["logits"]).max() < 1e-4
    tokenizer = {name: text for name, text in contents("adapter").items() if not name.startswith("adapter_")}
    assert tokenizer.items() <= contents("out").items()


@pytest.mark.parametrize("name", ["dora", "dora-conv1d", "experts"])
def test_a_rank_reads_the_bytes_that_a_merge_writes(name):
    import shardwright

    kept(name)
    fold("--threads", 3)
    model = shardwright.Merged("base", adapter="adapter")
    for tensor, values in load("out/model.safetensors").items():
        ranges = [[(1, 2), (size // 2 + 1, size)] for size in values.shape]
        part = values[np.ix_(*([1, *range(size // 2 + 1, size)] for size in values.shape))]
        assert same(np.from_dlpack(model.read(tensor, ranges)), part)


def test_a_quantised_base_takes_dora_and_more_tokens(peers):
    import peft
    import transformers

    base = shared("quantised/ct_w4a16")
    sw("merge", base, "--dequantise", "--dtype", "f32", "-o", "plain", "--no-sync")
    model = transformers.AutoModelForCausalLM.from_pretrained("plain")
    model.resize_token_embeddings(model.config.vocab_size + 4, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", use_dora=True))
    shake([one for one in model.parameters() if one.requires_grad], 0.05)
    model.save_pretrained("adapter")
    assert np.abs(logits(base, IDS[:1], "--adapter", "adapter") - outputs_of(model)).max() < 1e-4
    model.merge_and_unload().save_pretrained("merged")
    flags = ["--adapter", "adapter", "--dequantise", "--dtype", "f32"]
    sw("merge", base, *flags, "-o", "out", "--no-sync")
    require_close("out/model.safetensors", "merged/model.safetensors")
    sw("check", "out", "--against", base, *flags)


def test_dora_over_many_bands():
    """Both ways round: the table's lengths are its columns', and the head's its rows'."""
    random, rows, width = np.random.default_rng(0), 9001, 37
    table, a, b = (random.normal(size=shape).astype("f4") for shape in [(rows, width), (3, rows), (width, 3)])
    lengths = random.uniform(1, 2, rows).astype("f4")
    save("base/model.safetensors", {"table.weight": table, "out.weight": table})
    tensors = {"table.lora_embedding_A": a, "table.lora_embedding_B": b, "table.lora_magnitude_vector": lengths[:width],
               "out.lora_A.weight": b.T, "out.lora_B.weight": a.T, "out.lora_magnitude_vector": lengths}  # fmt: skip
    save("adapter/adapter_model.safetensors", {PREFIX + name: one for name, one in tensors.items()})
    write("adapter/adapter_config.json", json.dumps({"peft_type": "LORA", "r": 3, "lora_alpha": 6, "use_dora": True}))
    fold("--threads", 1)
    fold("--threads", 4, out="again")
    assert all_raw("out") == all_raw("again")
    ours, summed = load("out/model.safetensors"), table + 2 * (b.astype("f8") @ a).T
    assert np.abs(ours["table.weight"] - summed * lengths[:width] / np.linalg.norm(summed, axis=0)).max() < 1e-6
    assert np.abs(ours["out.weight"] - summed * (lengths / np.linalg.norm(summed, axis=1))[:, None]).max() < 1e-6


def experts_as(change):
    """The kept adapter on stacked experts, with those factors as `change` gives them."""
    kept("experts")
    tensors = load("adapter/adapter_model.safetensors")
    for layer in range(2):
        for wrapper in ("experts.base_layer.", "experts."):
            path = f"{PREFIX}model.layers.{layer}.mlp.{wrapper}"
            a, b = tensors.pop(path + "lora_A.weight"), tensors.pop(path + "lora_B.weight")
            # [expert, rank, in] and [expert, out, rank]
            a, b = a.reshape(3, -1, a.shape[1]), b.reshape(len(b), -1, 3).transpose(2, 0, 1)
            for module, pair in change(path, a, b).items():
                tensors[module + "lora_A.weight"], tensors[module + "lora_B.weight"] = pair
    save("adapter/adapter_model.safetensors", tensors)


def test_stacks_as_peft_took_them_up_to_0_18():
    experts_as(lambda path, a, b: {path: (b.transpose(0, 2, 1).reshape(-1, b.shape[1]), a.T.reshape(a.shape[2], -1))})
    configure(peft_version="0.18.1")
    fold()
    require_close("out/model.safetensors", "merged/model.safetensors")


def one_by_one(path, a, b):
    experts = path.partition("mlp.")[0] + "block_sparse_moe.experts."
    parts = {"w1": np.s_[:12], "w3": np.s_[12:]} if "base_layer" in path else {"w2": np.s_[:]}
    return {f"{experts}{e}.{name}.": (a[e], b[e, rows]) for e in range(3) for name, rows in parts.items()}


def test_an_adapter_for_each_expert_fits_a_stacked_base(peers):
    import transformers

    experts_as(one_by_one)
    configure(target_parameters=["gate.weight"], rank_pattern={"w2": 3})
    fold(out="apart")
    require_close("apart/model.safetensors", "merged/model.safetensors")
    for folder in ("base", "merged"):
        model = transformers.AutoModelForCausalLM.from_pretrained(shutil.move(folder, "old-" + folder))
        model.save_pretrained(folder, save_original_format=False)
    require_pefts_result(CASES["experts"])


def test_a_trainers_config_names_experts_as_modules(peers):
    train(CASES["experts-by-module"], ".")
    configure(target_modules="all-linear", target_parameters=None, rank_pattern={}, alpha_pattern={})
    fold()
    require_close("out/model.safetensors", "merged/model.safetensors")


def test_an_adapter_with_the_names_of_transformers_4(peers):
    train(CASES["llava"], ".")
    older = {"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head.", "model.": ""}
    tensors = {}
    for name, values in load("adapter/adapter_model.safetensors").items():
        start = next(start for start in older if name.startswith(PREFIX + start))
        tensors[name.replace(PREFIX + start, PREFIX + older[start])] = values
    save("adapter/adapter_model.safetensors", tensors)
    fold()
    require_close("out/model.safetensors", "merged/model.safetensors")


@pytest.mark.parametrize(
    ("case", "says"),
    [
        (llama(rows=29, target_modules=["embed_tokens"]), ["29 rows", "new rows of lm_head.weight"]),
        (llama(TIED, rows=29, modules_to_save=["embed_tokens"], saving={"save_embedding_layers": False}),
         ["new rows of lm_head.weight"]),
        (llama(TIED, rows=29, trainable_token_indices=[28], saving={"save_embedding_layers": False}),
         ["new rows of model.embed_tokens.weight"]),
        (task("BertForMaskedLM", ENCODER, "BertForSequenceClassification", "SEQ_CLS"), ["pooler", "not saved"]),
    ],
)  # fmt: skip
def test_values_that_were_not_saved_are_not_made_up(peers, case, says):
    train(case, ".")
    refused("merge", "base", "--adapter", "adapter", "-o", "out", says=says)


def give_tokens(folder, count):
    write(f"{folder}/tokenizer.json", json.dumps({"model": {"vocab": {f"w{n}": n for n in range(count)}}}))


def test_added_tokens_need_rows():
    kept("dora")
    give_tokens("base", 25)
    give_tokens("adapter", 25)
    fold()
    give_tokens("adapter", 26)
    refused("merge", "base", "--adapter", "adapter", "-o", "bad", says=["26 tokens", "24 rows", "embeddings(26)"])
    give_tokens("out", 26)
    assert "26 tokens" in sw("check", "out", "--against", "base", "--adapter", "adapter", status=1).stdout
    kept("tokens-grown-alone")
    fold(out="grown")


def test_a_prediction_layer_has_no_rows_for_added_tokens():
    kept("tokens-grown-alone")
    tensors = load("base/model.safetensors")
    save("base/model.safetensors", tensors | {"mtp.embed_tokens.weight": tensors["model.embed_tokens.weight"]})
    refused("merge", "base", "--adapter", "adapter", "-o", "out", says=["prediction layer", "--drop mtp,"])
    fold("--drop", "mtp")
    require_close("out/model.safetensors", "merged/model.safetensors")


def test_a_reward_model_takes_its_labels_and_its_pad_token(peers):
    train(task("LlamaForCausalLM", DECODER, "LlamaForSequenceClassification", "SEQ_CLS", labels=1), ".")
    write("adapter/tokenizer_config.json", json.dumps({"pad_token": "_", "added_tokens_decoder": {"4": "_"}}))
    write("adapter/config.json", json.dumps(read("base/config.json") | {"id2label": {"0": "reward"}}))
    assert "lm_head.weight" in [entry["name"] for entry in fold()["left_out"]]
    config = read("out/config.json")
    assert (config["pad_token_id"], config["id2label"]) == (4, {"0": "reward"})
    write("out/config.json", json.dumps(config | {"architectures": ["LlamaForCausalLM"]}))
    assert "architectures" in sw("check", "out", "--against", "base", "--adapter", "adapter", status=1).stdout


def test_the_account_has_what_a_task_leaves_out():
    kept("bert-body")
    account = fold()
    assert {"pooler.dense.weight", "pooler.dense.bias"} <= {entry["name"] for entry in account["left_out"]}
    assert {"classifier.weight", "config.json: architectures"} <= {entry["name"] for entry in account["changed"]}


@pytest.mark.parametrize(
    ("name", "keys", "says"),
    [
        ("dora", {"use_dora": False}, ["lora_magnitude_vector", "lacks `use_dora`"]),
        ("experts", {"target_parameters": ["gate.weight"]}, ["2 pairs", "name nothing"]),
        ("experts", {"rank_pattern": {}}, ["has the rank 3", "says 2"]),
        ("tokens-grown-alone", {"trainable_token_indices": [24, 25]}, ["[3,16]", "[2,16]"]),
        ("tokens-grown-alone", {"trainable_token_indices": [-1, 2, 3]}, ["no row -1"]),
        ("tokens-grown-alone", {"trainable_token_indices": None}, ["names no rows"]),
    ],
)
def test_a_config_that_is_not_the_tensors_is_refused(name, keys, says):
    kept(name)
    configure(**keys)
    refused("merge", "base", "--adapter", "adapter", "-o", "out", says=says)
