"""Inputs that a model does not take, base models, and a multimodal config's tensor names. These need no torch."""

import json
from pathlib import Path

import numpy as np
import pytest
from kept import restore
from recipe import changed, recipes
from support import load, refused, save, sw, sw_json, write

RECIPES = recipes()
RUN = ("forward", "model", "--input", "given.safetensors", "-o", "result.safetensors", "--force", "--no-sync")
IDS = np.array([[5, 7, 9, 11, 13], [6, 8, 1, 12, 14]])
COUNTING = np.arange(5)[None]


def prepare(name, **changes):
    config = restore(name, RECIPES[name])["config"]
    write("model/config.json", json.dumps(changed(config, changes)))
    return load("inputs.safetensors")


def running(**inputs):
    save("given.safetensors", {name: np.ascontiguousarray(array) for name, array in inputs.items()})
    return RUN


def outputs(*flags, **inputs):
    sw(*running(**inputs), *flags)
    return load("result.safetensors")


@pytest.mark.parametrize("name", ["llama", "opt", "qwen3_vl"])
def test_positions_must_be_those_of_the_run(name):
    prepare(name)
    plain = outputs(input_ids=IDS)["logits"]
    for same in (COUNTING, np.tile(COUNTING, (2, 1)).astype(np.int32), np.tile(COUNTING, (3, 2, 1))):
        assert np.array_equal(outputs(input_ids=IDS, position_ids=same)["logits"], plain)
    packed = np.array([[0, 1, 2, 3, 4], [0, 1, 2, 0, 1]])
    refused(*running(input_ids=IDS, position_ids=packed), says=["position_ids", "0 for token 3"])
    for other in (COUNTING + 1, COUNTING[:, :1], np.array(0)):
        refused(*running(input_ids=IDS, position_ids=other), says=["position_ids"])


def test_roberta_counts_from_its_padding_id():
    prepare("roberta", pad_token_id=1)
    outputs(input_ids=IDS, position_ids=np.array([[2, 3, 4, 5, 6], [2, 3, 1, 4, 5]]))
    for other in (COUNTING, COUNTING + 2):
        refused(*running(input_ids=IDS, position_ids=other), says=["position_ids"])


def test_an_image_has_positions_of_its_own():
    inputs = prepare("qwen3_vl")
    counting = np.arange(inputs["input_ids"].shape[1])[None]
    refused(*running(**inputs, position_ids=counting), says=["position_ids", "image_grid_thw"])


@pytest.mark.parametrize("name", ["gemma4", "gemma4_unified"])
def test_marks_are_refused_where_they_would_change_the_mask(name):
    marks = (IDS < 9).astype(np.int64)
    prepare(name, **{"text_config.use_bidirectional_attention": None})
    outputs(input_ids=IDS, mm_token_type_ids=marks)
    prepare(name, **{"text_config.use_bidirectional_attention": "vision"})
    outputs(input_ids=IDS, mm_token_type_ids=marks * 0)
    refused(*running(input_ids=IDS, mm_token_type_ids=marks), says=["mm_token_type_ids"])


def test_a_decoders_padding_is_refused():
    prepare("bart+whole")
    outputs(input_ids=IDS, decoder_input_ids=IDS, decoder_attention_mask=IDS > 0)
    given = running(input_ids=IDS, decoder_input_ids=IDS, decoder_attention_mask=IDS > 5)
    refused(*given, says=["decoder_attention_mask"])


@pytest.mark.parametrize(("name", "kind"), [("gpt2", "GPT2Model"), ("opt", "OPTModel"), ("bloom", "BloomModel")])
def test_a_tied_base_model_gives_its_states_too(name, kind):
    prepare(name)
    (logits,) = outputs(input_ids=IDS).values()
    prepare(name, architectures=[kind])
    result = outputs("--tp", 2, "--pp", 2, "--generate", 2, input_ids=IDS)
    (table,) = (one for one in load("model/model.safetensors").values() if one.shape[0] == logits.shape[-1])
    assert np.abs(result["logits"] - logits).max() < 1e-4
    assert np.abs(result["last_hidden_state"] @ table.T - logits).max() < 1e-4


def test_steps_that_name_no_states_give_logits_alone():
    prepare("llama", architectures=["LlamaModel"], tie_word_embeddings=True)
    tensors = load("model/model.safetensors")
    save("model/model.safetensors", {name: one for name, one in tensors.items() if name != "lm_head.weight"})
    steps = 'model.steps = ["logits = head(norm(layers(embed(input_ids))))"]'
    write("own.toml", f'extends = "llama"\nmodel_types = ["llama"]\n{steps}')
    assert list(outputs("--plugin", "own.toml", input_ids=IDS)) == ["logits"]


def test_more_local_blocks_than_chosen_ones_are_refused():
    prepare("minimax_m3_vl_text", index_local_blocks=3, index_topk_blocks=2)
    refused(*running(input_ids=IDS), says=["index_local_blocks"])


def quantised(plain):
    """Qwen3.5's default sizes, in blocks that are larger than the count of its delta rule's heads."""
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": plain}
    text = {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    Path("config.json").write_text(
        json.dumps({"model_type": "qwen3_5", "text_config": text, "quantization_config": scheme})
    )
    return "config.json"


@pytest.mark.parametrize("body", ["model", "model.language_model", "language_model.model"])
def test_plain_modules_may_have_the_checkpoints_names(body):
    plain = [f"{body}.layers.0.linear_attn.in_proj_{name}" for name in "ab"]
    names = {tensor["name"] for tensor in sw_json("plan", quantised(plain), "--tp", 4)["tensors"]}
    scaled = {name.split(".")[-2] for name in names if name.endswith("scale_inv") and "linear_attn" in name}
    assert scaled == {"in_proj_qkv", "in_proj_z", "out_proj"}


def test_the_weights_whose_groups_prevent_a_cut_are_named():
    says = ["it is cut as", "in_proj_a.weight", "whose quantisation has no more groups"]
    refused("plan", quantised(["model.visual"]), "--tp", 4, says=says)
