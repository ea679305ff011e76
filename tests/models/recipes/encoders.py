"""BERT and its kin, as encoders and as decoders, and the encoders of images."""

import numpy as np
from recipe import ABSENT, Recipe

# Attention and the MLP of each of the four blocks. Patches are embedded whole, and small heads are not cut.
BLOCKS = {"all_reduce": 8}
# One more for the embedding, whose vocabulary is cut.
USUAL = {"all_reduce": 9}


def with_types(config, random):
    return {"input_ids": random.randint(3, 100, (2, 14)), "token_type_ids": random.randint(0, 2, (2, 14))}


def with_padding(config, random):
    """RoBERTa does not count padding among the positions, even when it decodes."""
    ids = random.randint(3, 100, (2, 14))
    ids[0, 4:6] = config["pad_token_id"]
    return {"input_ids": ids}


def text(config, random):
    return {"input_ids": random.randint(3, 100, (2, 14))}


def pixels(config, random):
    size = np.broadcast_to(config.get("image_size", 224), 2)
    return {"pixel_values": random.standard_normal((2, config.get("num_channels", 3), *size)).astype(np.float32)}


def other_pixels(config, random):
    """Fewer patches than the table has one way, more the other, and some pixels left over."""
    return {"pixel_values": random.standard_normal((2, config.get("num_channels", 3), 13, 30)).astype(np.float32)}


def decoder(config=None, **inputs):
    return Recipe({"is_decoder": True} | (config or {}), inputs=inputs, collectives=USUAL)


def encoder(architecture, **inputs):
    return Recipe(architecture=architecture, inputs=inputs, collectives=USUAL)


def vision(architecture, variants=None, **inputs):
    config = {"image_size": 20, "patch_size": 4, "num_labels": 5}
    return Recipe(config, architecture, inputs=inputs, variants=variants or {}, collectives=BLOCKS)


OBLONG = {"oblong": {"image_size": [12, 20], "patch_size": [4, 5]}}
GIANT = {"giant": {"use_swiglu_ffn": True, "mlp_ratio": 2, "use_mask_token": ABSENT}}

ROBERTAS = "roberta data2vec-text roberta-prelayernorm xlm-roberta-xl"

RECIPES = {name: decoder(padded=with_padding) for name in ROBERTAS.split()} | {
    # Tied, these would be kept with the table under the head's name alone, which is not how transformers saves them.
    "xlm-roberta": decoder({"tie_word_embeddings": False}, padded=with_padding),
    "camembert": decoder({"tie_word_embeddings": False}, padded=with_padding),
    "bert": decoder(text=text, types=with_types),
    "bert+encoder": encoder("BertModel", types=with_types),
    "roberta+encoder": encoder("RobertaModel", padded=with_padding),
    "bert-generation": decoder(),
    "megatron-bert": decoder(),
    "electra": decoder({"embedding_size": 24}),
    "ernie": decoder({"use_task_id": True}),
    "rembert": decoder({"input_embedding_size": 24, "output_embedding_size": 28}),
    "roformer": decoder({"embedding_size": 24}),
    "distilbert": encoder("DistilBertForMaskedLM"),
    "distilbert+classifier": encoder("DistilBertForSequenceClassification"),
    "distilbert+tagger": encoder("DistilBertForTokenClassification"),
    "vit": vision("ViTForImageClassification", OBLONG, pixels=pixels),
    "vit+encoder": vision("ViTModel", pixels=pixels),
    "dinov2": vision("Dinov2Model", GIANT, resized=other_pixels, pixels=pixels),
    "dinov2+classifier": Recipe(
        {"image_size": 20, "patch_size": 4, "num_labels": 5, "use_swiglu_ffn": True},
        "Dinov2ForImageClassification",
        inputs={"resized": other_pixels},
        collectives=BLOCKS,
    ),
}
