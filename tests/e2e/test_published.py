"""Published encoders and encoder-decoders: split unevenly, run against transformers, verified and merged."""

import shutil

import numpy as np
import pytest
from conftest import download
from support import load, save, sw

pytestmark = pytest.mark.usefixtures("peers")

SENTENCE = "translate English to German: The ranks compute what the whole model does."


def tokenizer_of(name):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(name)


def sentence(name):
    return dict(tokenizer_of(name)(SENTENCE, return_tensors="np"))


def translation(name):
    target = tokenizer_of(name)("Die Ränge berechnen das Modell").input_ids
    return sentence(name) | {"decoder_input_ids": np.array([[0, *target]])}


def premise_and_hypothesis(name):
    return dict(tokenizer_of(name)("Every rank holds a shard.", "No rank holds anything.", return_tensors="np"))


def image(name):
    """Stripes of another slant in each channel."""
    y, x = np.mgrid[:224, :224]
    return {"pixel_values": np.stack([np.sin(x / 9 + y * slant) for slant in (0.02, 0.1, -0.2)])[None].astype("f4")}


def speech(name):
    """A rising tone, and the tokens that begin an English transcript."""
    import transformers

    time = np.arange(32000) / 16000
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(np.sin(2000 * time * (1 + time)), sampling_rate=16000, return_tensors="np").input_features
    return {"input_features": features, "decoder_input_ids": np.array([[50258, 50259, 50359, 50363, 440, 6181]])}


STATE, BOTH = ["last_hidden_state"], ["last_hidden_state", "logits"]
# The class that judges it, its inputs, and the outputs that a run gives.
PUBLISHED = {
    "google-bert/bert-base-uncased": ("BertModel", sentence, STATE),
    "FacebookAI/roberta-base": ("RobertaModel", sentence, STATE),
    "google-t5/t5-small": ("T5ForConditionalGeneration", translation, ["logits"]),
    "google/flan-t5-small": ("T5ForConditionalGeneration", translation, ["logits"]),
    "google/vit-base-patch16-224": ("ViTForImageClassification", image, BOTH),
    "facebook/dinov2-small": ("Dinov2Model", image, STATE),
    "openai/whisper-tiny": ("WhisperForConditionalGeneration", speech, BOTH),
    "distilbert/distilbert-base-uncased": ("DistilBertForMaskedLM", sentence, BOTH),
    "facebook/bart-large-mnli": ("BartForSequenceClassification", premise_and_hypothesis, BOTH),
}


def outputs_of(name, architecture, inputs):
    """The class's own, and those of the body below its head."""
    import torch
    import transformers

    # Whisper's features pass 200, and transformers' own f32 result is 2.6e-4 from its f64 one.
    dtype = torch.float64 if "whisper" in name else torch.float32
    model = getattr(transformers, architecture).from_pretrained(name, dtype=dtype)
    tensors = {
        key: torch.tensor(value, dtype=dtype if value.dtype.kind == "f" else None) for key, value in inputs.items()
    }
    outputs = {}
    model.base_model.register_forward_hook(lambda module, given, result: outputs.update(result))
    with torch.no_grad():
        outputs.update(model(**tensors))
    return outputs


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models(name):
    architecture, make_inputs, outputs = PUBLISHED[name]
    inputs = {key: np.ascontiguousarray(value) for key, value in make_inputs(download(name)).items()}
    expected = outputs_of(name, architecture, inputs)
    save("inputs.safetensors", inputs)
    sw("split", name, "--tp", 5, "--pp", 3, "-o", "out", "--no-sync")
    sw("forward", "out", "--input", "inputs.safetensors", "-o", "result.safetensors")
    result = load("result.safetensors")
    assert sorted(result) == outputs
    for output in outputs:
        assert result[output].shape == expected[output].shape
        assert np.abs(result[output] - expected[output].numpy()).max() < 1e-4
    sw("verify", "out", "--against", name)
    sw("merge", "out", "-o", "merged", "--no-sync")
    sw("check", "merged", "--against", name)
    # pytest would keep these gigabytes for three runs.
    for folder in ("out", "merged"):
        shutil.rmtree(folder)


def test_a_head_that_finds_answers():
    name = download("distilbert/distilbert-base-cased-distilled-squad")
    inputs = premise_and_hypothesis(name)
    expected = outputs_of(name, "DistilBertForQuestionAnswering", inputs)
    save("expected.safetensors", inputs | {key: expected[key].numpy() for key in ("start_logits", "end_logits")})
    assert "end_logits" in sw("verify", name, "--tp", 5, "--expect", "expected.safetensors").stdout
