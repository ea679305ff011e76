"""T5, Whisper, and BART and its kin: whole, and as decoders alone."""

import numpy as np
from recipe import ABSENT, Recipe

# One for the embedding, and two for each of four blocks. Attention to an encoder is stored, and is not run.
DECODER = {"all_reduce": 9}
# An encoder of two blocks has 1 + 2 × 2, and a decoder of three has 1 + 3 × 3.
WHOLE = {"all_reduce": 15}
# The convolutions that take the place of the encoder's embedding are not cut.
SPEECH = {"all_reduce": 14}

SIZES = {"encoder_layers": 2, "decoder_layers": 3, "encoder_attention_heads": 8, "encoder_ffn_dim": 48}
SOUND = {"num_mel_bins": 6, "max_source_positions": 10, "max_target_positions": 32}
MARIAN = {"two vocabularies": {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 139}}
T5 = {
    "flan": {"feed_forward_proj": "gated-gelu", "is_gated_act": ABSENT, "dense_act_fn": ABSENT},
    "relative_attention: few buckets": {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10},
}


def speech(config, random):
    shape = (2, config.get("num_mel_bins", 80), 2 * config.get("max_source_positions", 1500))
    features = random.standard_normal(shape).astype(np.float32)
    return {"input_features": features, "decoder_input_ids": random.randint(3, 100, (2, 9))}


def text(config, random):
    return {"input_ids": random.randint(3, 100, (2, 14))}


def pairs(config, random):
    """Each has two ends of a sentence, of which a classifier reads the second."""
    ids = random.randint(3, 100, (2, 14))
    ids[0, [3, 13]] = ids[1, [5, 9]] = 2
    return {"input_ids": ids}


def with_targets(config, random):
    return pairs(config, random) | {"decoder_input_ids": random.randint(3, 100, (2, 14))}


def sinusoids(values):
    """transformers does not save Marian's table, and computes it again on loading."""
    rows, width = values.shape
    angles = np.arange(rows)[:, None] / 10000 ** (np.arange(0, width, 2) / width)
    return np.concatenate([np.sin(angles), np.cos(angles)], 1)


def whole(architecture, **more):
    return Recipe(SIZES | {"scale_embedding": True}, architecture, collectives=WHOLE, **more)


def alone(config=None):
    return Recipe(config or {}, inputs={"text": text}, collectives=DECODER)


BARTS = "bart mbart marian pegasus blenderbot blenderbot-small plbart mvp trocr"

RECIPES = {name: alone() for name in BARTS.split()} | {
    "bart+whole": whole("BartForConditionalGeneration"),
    "bart+classifier": whole("BartForSequenceClassification", inputs={"pairs": pairs, "targets": with_targets}),
    "mbart+classifier": whole("MBartForSequenceClassification", inputs={"pairs": pairs}),
    "marian+whole": whole("MarianMTModel", tensors={"*.embed_positions.weight": sinusoids}, variants=MARIAN),
    "pegasus+whole": whole("PegasusForConditionalGeneration"),
    "blenderbot-small+whole": whole("BlenderbotSmallForConditionalGeneration"),
    "whisper": alone(SOUND),
    "whisper+whole": Recipe(
        SIZES | SOUND, "WhisperForConditionalGeneration", inputs={"speech": speech}, collectives=SPEECH
    ),
    "t5": Recipe(
        {"num_layers": 2, "num_decoder_layers": 3}, "T5ForConditionalGeneration", variants=T5, collectives=WHOLE
    ),
}
