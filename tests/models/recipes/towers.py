"""Language models inside multimodal ones, and the vision towers that feed them."""

import numpy as np
from recipe import ABSENT, Recipe

# Collectives are counted for text, which runs no tower: one for the embedding, and two for each of four blocks.
USUAL = {"all_reduce": 9}


def with_images(random, image_id, runs):
    """Ids of two sequences, and their marks. `runs` has each sequence's images, as counts of tokens."""
    ids = random.randint(3, 100, (2, max(sum(own) + 2 * len(own) for own in runs) + 6))
    ids[ids == image_id] += 1
    for row, own in zip(ids, runs, strict=True):
        start = 1
        for tokens in own:
            row[start : start + tokens] = image_id
            start += tokens + 2
    return ids, (ids == image_id).astype(np.int64)


def pixels(random, *shape):
    return random.standard_normal(shape).astype(np.float32)


def text(config, random):
    return {"input_ids": random.randint(3, 100, (2, 14))}


def packed_images(config, random):
    """Three images of different sizes, one of them with two frames."""
    vision, is_third = config["vision_config"], config["model_type"].startswith("qwen3")
    merge, side = vision.get("spatial_merge_size", 2), vision.get("patch_size", 16 if is_third else 14)
    squares = np.array([[1, 2, 3], [2, 1, 2], [1, 4, 1]])
    usual_id = 248056 if config["model_type"].startswith("qwen3_5") else 151655
    ids, marks = with_images(random, config.get("image_token_id", usual_id), [[6, 4], [4]])
    width = vision.get("in_channels", 3) * vision.get("temporal_patch_size", 2) * side * side
    return {
        "input_ids": ids,
        "mm_token_type_ids": marks,
        "pixel_values": pixels(random, 14 * merge * merge, width),
        "image_grid_thw": squares * [1, merge, merge],
    }


def llava_images(config, random):
    vision = config["vision_config"]
    is_clip = vision.get("model_type", "clip_vision_model") == "clip_vision_model"
    size = vision.get("image_size", 224)
    tokens = (size // vision.get("patch_size", 32 if is_clip else 16)) ** 2 + is_clip
    tokens -= config.get("vision_feature_select_strategy", "default") == "default"
    ids, _ = with_images(random, config.get("image_token_index", 32000), [[tokens, tokens], [tokens]])
    return {"input_ids": ids, "pixel_values": pixels(random, 3, vision.get("num_channels", 3), size, size)}


def gemma_images(config, random):
    vision = config["vision_config"]
    size = vision.get("image_size", 224)
    side = size // vision.get("patch_size", 16)
    tokens = (side // max(side // int(config.get("mm_tokens_per_image", 256) ** 0.5), 1)) ** 2
    ids, marks = with_images(random, config.get("image_token_index", 262144), [[tokens, tokens], [tokens]])
    images = pixels(random, 3, vision.get("num_channels", 3), size, size)
    return {"input_ids": ids, "token_type_ids": marks, "pixel_values": images}


def images_alone(config, random):
    size = config.get("image_size", 224)
    return {"pixel_values": pixels(random, 2, config.get("num_channels", 3), size, size)}


def placeholders_alone(config, random):
    return {"input_ids": with_images(random, config.get("image_token_id", 163605), [[2], [1]])[0]}


def within(table, **keys):
    return {f"{table}.{key}": value for key, value in keys.items()}


def qwen(sections, vision, text_keys=None, **more):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    config = within("vision_config", **{"depth": 3, "patch_size": 2} | vision)
    config |= within("text_config", rope_parameters=rope, **text_keys or {})
    published = within("text_config", rope_parameters=ABSENT, rope_theta=50.0)
    published["text_config.rope_scaling"] = {
        "rope_type": "default",
        "mrope_section": sections,
        "mrope_interleaved": True,
    }
    variants = {"published rope": published | {"vision_config.rope_parameters": ABSENT}} | more.pop("variants", {})
    inputs = {"images": packed_images, "text": text}
    return Recipe(config | {"image_token_id": 120}, inputs=inputs, variants=variants, collectives=USUAL, **more)


# As published: the language model's keys lie among the others.
FLAT = {
    "text_config": ABSENT,
    "vocab_size": 131,
    "hidden_size": 64,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 50.0,
    "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
}
FLAT_VARIANTS = {
    "flat": FLAT,
    "flat and tied": FLAT | {"tie_word_embeddings": True},
    "windows": within(
        "text_config", use_sliding_window=True, sliding_window=5, max_window_layers=2, layer_types=ABSENT
    ),
}
QWEN3_TOWER = {"hidden_size": 32, "out_hidden_size": 64, "num_position_embeddings": 25}
DEEPSTACK = {
    "values": {"vision_config.deepstack_visual_indexes": [[], [2, 0, 1], [1, 7], [1, 1, 0]]},
}
# A head of the delta rule may give nearly nothing, and with a small epsilon its norm then magnifies rounding.
QWEN3_5_TEXT = {"head_dim": 48, "rms_norm_eps": 1e-3, "layer_types": ["linear_attention", "full_attention"] * 2}
# Qwen3.5's norms add 1 to their weights. With larger gains, rounding alone moves either side's logits by nearly 1e-4.
CALM = {
    "*A_log": lambda values: values - 2,
    "*layernorm.weight": lambda values: values - 0.9,
    "*_norm.weight": lambda values: values - 0.9,
    "*language_model.norm.weight": lambda values: values - 0.9,
}
ENCODER = {"hidden_size": 32, "num_hidden_layers": 3, "patch_size": 4}
LLAMA = {
    "vocab_size": 131,
    "hidden_size": 64,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
LLAMA |= {"num_key_value_heads": 2}
SIGLIP = ENCODER | {
    "model_type": "siglip_vision_model",
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "image_size": 10,
}

RECIPES = {
    "qwen2_vl": qwen([2, 3, 3], {"embed_dim": 32, "mlp_ratio": 2}, variants=FLAT_VARIANTS),
    "qwen2_5_vl": qwen(
        [2, 3, 3],
        {"hidden_size": 32, "out_hidden_size": 64, "window_size": 8, "fullatt_block_indexes": [1]},
        variants=FLAT_VARIANTS,
    ),
    "qwen3_vl": qwen([5, 4, 3], QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}, **DEEPSTACK),
    # Three features, so that one crosses to the second of two stages.
    "qwen3_vl_moe": qwen([3, 3, 2], QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1, 2]}),
    "qwen3_5": qwen([2, 2, 2], QWEN3_TOWER, QWEN3_5_TEXT, tensors=CALM),
    "qwen3_5_moe": qwen([2, 2, 2], QWEN3_TOWER, QWEN3_5_TEXT, tensors=CALM),
    "llava": Recipe(
        within("vision_config", **ENCODER, image_size=12) | {"image_token_index": 120},
        inputs={"images": llava_images, "text": text},
        values={"vision_feature_layer": [1, -1, [-1, 0, 2], [1]]},
        variants={
            "SigLIP and Qwen2": {
                "vision_config": SIGLIP,
                "text_config": LLAMA | {"model_type": "qwen2"},
                "vision_feature_select_strategy": "full",
            },
            "SigLIP less its first patch": {"vision_config": SIGLIP | {"vision_use_head": False}},
            "Gemma 2, whose table is scaled": {"text_config": LLAMA | {"model_type": "gemma2"}},
            "Granite, which scales images too": {
                "text_config": LLAMA | {"model_type": "granite", "embedding_multiplier": 3.0}
            },
            "Mixtral": {"text_config": LLAMA | {"model_type": "mixtral"}},
            "types left out": {"text_config": LLAMA, "vision_config.model_type": ABSENT},
        },
        collectives=USUAL,
    ),
    "gemma3": Recipe(
        within("vision_config", **ENCODER, image_size=24)
        | {"image_token_index": 120, "mm_tokens_per_image": 9}
        | within("text_config", layer_types=["sliding_attention", "full_attention"] * 2),
        inputs={"images": gemma_images, "text": text},
        values={"image_token_index": [131], "vision_config.image_size": [29]},
        collectives=USUAL,
    ),
    "mistral3": Recipe(
        within("vision_config", **ENCODER, image_size=16, head_dim=8),
        variants={
            "Ministral 3": {"text_config": LLAMA | {"model_type": "ministral3"}},
            "no type": {"text_config": LLAMA},
        },
        collectives=USUAL,
    ),
    "kimi_k25": Recipe(
        within("vision_config", **ENCODER, pos_emb_height=4, pos_emb_width=4)
        | {"projection_hidden_size": 32, "image_token_id": 120},
        inputs={"text": placeholders_alone},
        unjudged={
            "text_config.q_lora_rank = null": "when it saves, it takes `q_proj` for a part of the tower's `wqkv`"
        },
        variants={"as published": {"text_config.model_type": "kimi_k2"}, "no type": {"text_config.model_type": ABSENT}},
        collectives=USUAL,
    ),
    # These run on text alone.
    "got_ocr2": Recipe(
        within("vision_config", num_hidden_layers=1, mlp_dim=16, output_channels=8, image_size=32), collectives=USUAL
    ),
    "moss_transcribe_diarize": Recipe(collectives=USUAL),
    "fuyu": Recipe({"patch_size": 2}, collectives=USUAL),
    "emu3": Recipe(
        within(
            "vq_config",
            base_channels=32,
            channel_multiplier=[1],
            num_res_blocks=1,
            codebook_size=16,
            attn_resolutions=[],
        )
        | {"vocabulary_map": {"<image>": 120, "<|extra_200|>": 121}},
        collectives=USUAL,
    ),
    "phi4_multimodal": Recipe(
        within("vision_config", **ENCODER, image_size=16, crop_size=16)
        | within(
            "audio_config",
            num_blocks=1,
            ext_pw_out_channel=64,
            depthwise_separable_out_channel=64,
            nemo_conv_channels=8,
        ),
        collectives=USUAL,
    ),
    "aria_text": Recipe(collectives=USUAL),
    # Two for each of three blocks.
    **{
        name: Recipe(ENCODER | {"image_size": 14}, kind, inputs={"images": images_alone}, collectives={"all_reduce": 6})
        for name, kind in (("clip_vision_model", "CLIPVisionModel"), ("siglip_vision_model", "SiglipVisionModel"))
    },
}
