"""What multimodal classes do around the body of a language model, where that is not what its own class does."""

from recipe import Recipe

# One for the embedding, and two for each of four blocks, or of two.
FOUR_BLOCKS, TWO_BLOCKS = {"all_reduce": 9}, {"all_reduce": 5}
TEXT = {"vocab_size": 131, "hidden_size": 64, "intermediate_size": 40, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TOWER = {"vision_config.hidden_size": 32, "vision_config.num_hidden_layers": 1}
TOWER |= {"vision_config.patch_size": 4, "vision_config.image_size": 8}
GRANITE = TEXT | {"model_type": "granite", "logits_scaling": 1.7, "embedding_multiplier": 3.0}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 6, "mamba_chunk_size": 8}
GEMMA = {"head_dim": 16, "global_head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 2.0}
SPEECH = {"audio_token_index": 120, "encoder_config.num_layers": 2, "encoder_config.dim_head": 8}
SPEECH |= {"projector_config.num_hidden_layers": 1, "text_config": GRANITE}


def placeholders(config, random):
    ids = random.randint(3, 100, (2, 14))
    ids[:, 2:6] = 120
    return {"input_ids": ids}


def an_image_each(config, random):
    ids = random.randint(3, 100, (2, 14))
    ids[:, 2:6] = 120
    return {"input_ids": ids, "pixel_values": random.standard_normal((2, 3, 8, 8)).astype("float32")}


def llava(model_type, collectives=TWO_BLOCKS, **keys):
    config = {"image_token_index": 120, "vision_feature_layer": -1, "text_config": TEXT | keys}
    config["text_config"]["model_type"] = model_type
    return Recipe(TOWER | config, inputs={"images": an_image_each}, collectives=collectives)


RECIPES = {
    # Of these two around Cohere's model, only the first scales its logits.
    "aya_vision": Recipe(TOWER | {"text_config.logit_scale": 1.7}, collectives=FOUR_BLOCKS),
    "cohere2_vision": Recipe(TOWER | {"text_config.logit_scale": 1.7}, collectives=FOUR_BLOCKS),
    "llava_next": Recipe(TOWER | {"text_config": GRANITE}, collectives=TWO_BLOCKS),
    "hyperclovax_vision_v2": Recipe({"text_config.logits_scaling": 1.7}, collectives=FOUR_BLOCKS),
    **{
        name: Recipe(SPEECH, kind, inputs={"text": placeholders}, collectives=TWO_BLOCKS)
        for name, kind in (
            ("granite_speech", "GraniteSpeechForConditionalGeneration"),
            ("granite_speech_plus", "GraniteSpeechPlusForConditionalGeneration"),
        )
    },
    "gemma4_unified+placeholders": Recipe(
        {"image_token_id": 120, "text_config": TEXT | GEMMA}, inputs={"text": placeholders}, collectives=TWO_BLOCKS
    ),
    "llava+cohere": llava("cohere", logit_scale=0.3),
    "llava+phi": llava("phi"),
    "llava+muse_glimmer": llava("muse_glimmer_text", head_dim=16, qk_scale_factor=1.0),
    "llava+gemma4": llava("gemma4_text", **GEMMA, hidden_size_per_layer_input=0),
    # A block has three branches.
    "llava+falcon_h1": llava(
        "falcon_h1", {"all_reduce": 7}, **MAMBA, mamba_d_ssm=32, embedding_multiplier=3.0, lm_head_multiplier=0.3
    ),
    # Its table and the tower's first module have one name. Each of its four blocks has one branch.
    "llava+nemotron_h": llava("nemotron_h", head_dim=16, layers_block_type=["full_attention", "mlp"] * 2),
}
