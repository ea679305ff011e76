"""Every key of a LoRA config is acted on, harmless, or refused by name; and a fold keeps to what PEFT computes."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import DATA, all_raw, distance, llama, load, logits, merges_to, refused, same, save, shared, sw, write

BASE, ADAPTER = DATA / "llama", DATA / "llama_lora"
IDS = np.arange(12).reshape(2, 6) * 5 % 61
TABLE, HEAD = "model.embed_tokens.", "lm_head."


def edited(**config):
    shutil.copytree(ADAPTER, "adapter")
    settings = json.loads((ADAPTER / "adapter_config.json").read_text()) | {"base_model_name_or_path": str(BASE)}
    write("adapter/adapter_config.json", json.dumps(settings | config))
    return "adapter"


def adapter_of(tensors, **config):
    save("adapter/adapter_model.safetensors", {"base_model.model." + name: one for name, one in tensors.items()})
    write("adapter/adapter_config.json", json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4} | config))
    return "adapter"


def small(*shape):
    """Eighths, whose sums and products are exact."""
    return (np.random.default_rng(shape).integers(-4, 5, shape) / 8).astype("f4")


def tied_llama(folder="model", **options):
    def shrink(tensors):
        tensors.update({name: small(*one.shape) for name, one in tensors.items()})

    return llama(folder, tied=True, change=shrink, architectures=["LlamaForCausalLM"], **options)[TABLE + "weight"]


def fold(*flags):
    sw("merge", "model", "--adapter", "adapter", *flags, "-o", "out", "--no-sync")
    return load("out/model.safetensors")


def is_tied(folder):
    return json.loads(Path(folder, "config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_4", "OLoRA", "corda", "astra", "loftq", "lora_ga", "newer"])
def test_a_start_that_changes_the_base_is_refused(start):
    says = ["`init_lora_weights`", start, "path_initial_model_for_weight_conversion"]
    refused("merge", BASE, "--adapter", edited(init_lora_weights=start), "-o", "out", says=says)


def test_every_use_of_such_an_adapter_is_refused_but_moving_it():
    adapter, says = edited(init_lora_weights="pissa"), ["`init_lora_weights`"]
    refused("split", adapter, "--tp", 2, "-o", "out", says=says)
    refused("forward", adapter, "--input", ADAPTER / "expected/reference.safetensors", "-o", "r.safetensors", says=says)
    refused("verify", BASE, "--adapter", adapter, "--tp", 2, says=says)
    refused("verify", BASE, "--against", adapter, says=says)
    assert merges_to(adapter, ADAPTER)


@pytest.mark.parametrize(
    ("key", "value"),
    [("lora_bias", True), ("use_qalora", True), ("layer_replication", [[0, 2]]), ("alora_invocation_tokens", [3]),
     ("trainable_token_indices", {"embed_tokens": [1]}), ("kasa_config", {"beta": 1}), ("bias", "some"), ("twist", 0)],
)  # fmt: skip
def test_other_mathematics_is_refused_by_name(key, value):
    refused("merge", BASE, "--adapter", edited(**{key: value}), "-o", "out", says=[f"`{key}`"])


@pytest.mark.parametrize(
    ("config", "allowed"),
    [
        ({"init_lora_weights": "gaussian", "unheard_of": None, "unused": False, "nothing": {}}, []),
        ({"corda_config": {"corda_method": "ipm"}, "enable_lora": None, "lorap_emb_lr": 1e-6}, []),
        ({"twist": 1, "init_lora_weights": "pissa"}, ["twist", "init_lora_weights", "use_rslora"]),
    ],
)
def test_harmless_and_allowed_keys_change_nothing(config, allowed):
    flags = [word for key in allowed for word in ("--allow-key", key)]
    sw("merge", BASE, "--adapter", edited(**config), *flags, "--dtype", "f32", "-o", "out", "--no-sync")
    assert distance("out", ADAPTER) < 1e-4


def test_a_rank_that_the_tensors_do_not_have_is_refused():
    refused("merge", BASE, "--adapter", edited(rank_pattern={}), "-o", "out", says=["k_proj", "rank 2", "says 4"])


def test_an_update_of_a_tied_head_leaves_the_table_alone():
    table, a, b = tied_llama(), small(2, 32), small(64, 2)
    adapter_of({HEAD + "lora_A.weight": a, HEAD + "lora_B.weight": b, HEAD + "base_layer.weight": table})
    folded = fold()
    assert same(folded[TABLE + "weight"], table) and same(folded[HEAD + "weight"], table + 2 * b @ a)
    assert not is_tied("out")
    assert np.abs(logits("out", IDS) - logits("model", IDS, "--adapter", "adapter", "--tp", 2)).max() < 1e-4
    sw("verify", "out", "--against", "adapter", "--base", "model")
    sw("check", "out", "--against", "model", "--adapter", "adapter")


def test_an_update_of_a_tied_table_leaves_the_head_alone():
    table, a, b = tied_llama(), small(2, 64), small(32, 2)
    adapter_of({TABLE + "lora_embedding_A": a, TABLE + "lora_embedding_B": b})
    folded = fold()
    assert same(folded[TABLE + "weight"], table + 2 * (b @ a).T) and same(folded[HEAD + "weight"], table)
    assert not is_tied("out")


def test_a_model_of_no_known_family_is_untied_too():
    table = tied_llama(model_type="unheard_of")
    adapter_of({TABLE + "weight": table + 1}, modules_to_save=["embed_tokens"])
    folded = fold()
    assert same(folded[TABLE + "weight"], table + 1) and same(folded[HEAD + "weight"], table)
    assert not is_tied("out")


def test_one_of_several_tied_tables_can_only_be_adapted_beside_its_base():
    base = shared("zoo/tiny/t5")
    rows, width = all_raw(base)["shared.weight"][1]
    adapter_of({HEAD + "lora_A.weight": small(2, width), HEAD + "lora_B.weight": small(rows, 2)})
    refused("merge", base, "--adapter", "adapter", "-o", "out", says=["is the same tensor", "with --base"])
    sw("split", "adapter", "--base", base, "--tp", 2, "-o", "out", "--no-sync")
    sw("verify", "out", "--base", base, "--against", "adapter")


@pytest.mark.parametrize("model_type", ["llama", "unheard_of"])
def test_an_untied_head_has_the_dtype_of_its_table(model_type):
    tied_llama("wide", model_type=model_type)
    sw("merge", "wide", "--dtype", "bf16", "-o", "model", "--no-sync")
    adapter_of({HEAD + "lora_A.weight": small(2, 32), HEAD + "lora_B.weight": small(64, 2)})
    fold()
    assert HEAD + "weight" in all_raw("out") and {dtype for dtype, _, _ in all_raw("out").values()} == {"BF16"}


@pytest.mark.parametrize(
    ("config", "stays_tied"),
    [({"modules_to_save": ["embed_tokens"]}, False), ({}, True),
     ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True)],
)  # fmt: skip
def test_a_whole_table_reaches_the_head_unless_it_is_a_copy(config, stays_tied):
    table = tied_llama()
    adapter_of({TABLE + "weight": table + 1}, **config)
    folded = fold()
    assert same(folded[TABLE + "weight"], table + 1) and is_tied("out") == stays_tied
    assert HEAD + "weight" not in folded if stays_tied else same(folded[HEAD + "weight"], table)
    assert np.abs(logits("out", IDS) - logits("model", IDS, "--adapter", "adapter")).max() < 1e-4


def test_a_tie_that_the_adapter_asks_for_and_lacks_is_refused():
    tied_llama()
    pair = {TABLE + "lora_embedding_A": small(2, 64), TABLE + "lora_embedding_B": small(32, 2)}
    adapter_of(pair, ensure_weight_tying=True)
    refused("merge", "model", "--adapter", "adapter", "-o", "out", says=["`ensure_weight_tying`", "lm_head"])


def test_the_frozen_original_beside_a_copy_is_carried_and_not_folded():
    table = tied_llama()
    names = {"weight": table + 1, "modules_to_save.weight": table + 1, "original_module.weight": table}
    adapter_of({HEAD + name: one for name, one in names.items()}, modules_to_save=["lm_head"])
    assert same(fold()[HEAD + "weight"], table + 1)
    sw("split", "adapter", "--base", "model", "--tp", 2, "-o", "cut", "--no-sync")
    assert merges_to("cut", "adapter")


def test_a_grown_copy_of_the_table_leaves_the_head_short():
    tied_llama()
    adapter_of({TABLE + "weight": small(68, 32)}, modules_to_save=["embed_tokens"])
    says = ["68 rows", "tokens are added", "resize_token_embeddings(68)"]
    refused("merge", "model", "--adapter", "adapter", "-o", "out", says=says)
    tied_llama(vocab=68)
    assert same(fold()[TABLE + "weight"], small(68, 32))


def test_a_tasks_head_is_added_or_replaced():
    adapter_of({"score.weight": small(2, 32)}, modules_to_save=["classifier", "score"], task_type="SEQ_CLS")
    for own in ({}, {"score.weight": np.zeros((2, 32), "f4")}, {"score.weight": np.zeros((5, 32), "f4")}):
        llama(tied=True, change=lambda tensors, own=own: tensors.update(own))
        assert same(fold("--force")["score.weight"], small(2, 32))


def test_what_peft_wrote_is_refused_for_its_true_cause():
    folder = shared("cases/lora-pissa")
    refused("merge", folder / "base", "--adapter", folder / "adapter", "-o", "out", says=["init_lora_weights"])


def test_every_field_of_peft_is_known(peers):
    import peft

    fields = {field.name: "odd" for field in dataclasses.fields(peft.LoraConfig)}
    for kept in ("peft_type", "base_model_name_or_path", "revision", "lora_alpha"):
        del fields[kept]
    message = refused("merge", BASE, "--adapter", edited(**fields, planted=1), "-o", "out", says=[])
    assert message.splitlines()[0].endswith("; unknown key `planted`")


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head", "q_proj"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        *({"target_modules": ["q_proj"], "init_lora_weights": start} for start in ("orthogonal", "mica", "nora")),
    ],
)
def test_transformers_loads_a_fold_as_peft_runs_the_adapter(peers, options):
    import references
    import torch
    import transformers

    tied_llama(vocab=67)
    reference = load(references.make_adapter("adapter", "model", r=2, **options) / "expected/reference.safetensors")
    assert distance("adapter", "adapter", "--base", "model", "--tp", 2) < 1e-4
    fold()
    with torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained("out")(torch.tensor(reference["input_ids"])).logits
    assert np.abs(theirs.numpy() - reference["logits"]).max() < 1e-4


def test_both_remedies_for_pissa_work(peers):
    import peft
    import references
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa")
    ).eval()
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained("start")
    model.peft_config["default"].init_lora_weights = "pissa"
    with torch.no_grad():
        for parameter in filter(lambda one: one.requires_grad, model.parameters()):
            parameter.add_(0.05)
    references.save_reference(model, "trained")
    model.save_pretrained("trained")
    model.save_pretrained("plain", path_initial_model_for_weight_conversion="start")
    model.unload().save_pretrained("changed")

    sw("merge", BASE, "--adapter", "plain", "--dtype", "f32", "-o", "first")
    sw("merge", "changed", "--adapter", "trained", "--allow-key", "init_lora_weights", "-o", "second")
    assert distance("first", "trained") < 1e-4 and distance("second", "trained") < 1e-4
