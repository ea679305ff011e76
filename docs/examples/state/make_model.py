"""The author's side: a small recurrent model with random weights, and the logits that it gives."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

HIDDEN, CHANNELS, VOCAB, LAYERS = 32, 48, 100, 2
random = np.random.default_rng(0)
weights: dict[str, np.ndarray] = {}


def weight(name: str, *shape: int) -> np.ndarray:
    weights[name] = random.normal(scale=0.3, size=shape).astype(np.float32)
    return weights[name]


def mixer(path: str, x: np.ndarray) -> np.ndarray:
    candidates, gates = np.split(x @ weight(f"{path}.in_proj.weight", 2 * CHANNELS, HIDDEN).T, 2, -1)
    gates = 1 / (1 + np.exp(-gates - weight(f"{path}.gate_bias", CHANNELS)))
    memory, results = 0, []
    for token in range(x.shape[1]):
        memory = (1 - gates[:, token]) * memory + gates[:, token] * candidates[:, token]
        results.append(memory)
    return np.stack(results, 1) @ weight(f"{path}.out_proj.weight", HIDDEN, CHANNELS).T


ids = random.integers(VOCAB, size=(2, 9))
x = weight("embed.weight", VOCAB, HIDDEN)[ids]
for block in (f"layers.{layer}" for layer in range(LAYERS)):
    normalised = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight(f"{block}.norm.weight", HIDDEN)
    x = x + mixer(f"{block}.mixer", normalised)
save_file({"input_ids": ids, "logits": x @ weight("head.weight", VOCAB, HIDDEN).T}, "gru.safetensors")

sizes = {"hidden_size": HIDDEN, "channels": CHANNELS, "vocab_size": VOCAB, "num_hidden_layers": LAYERS}
Path("gru").mkdir(exist_ok=True)
Path("gru/config.json").write_text(json.dumps({"model_type": "min_gru"} | sizes))
save_file(weights, "gru/model.safetensors")
