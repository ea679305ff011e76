"""Llamas whose weights hold what a quantiser can get wrong. numpy alone makes them, the same each time."""

import json
from pathlib import Path

import numpy as np
from support import save_raw

# name: dtype, hidden, MLP width, layers. No block or word divides the widths, and `large` is written in several bands.
MODELS = {
    "bf16": ("BF16", 256, 650, 2),
    "f16": ("F16", 256, 330, 2),
    "f32": ("F32", 256, 330, 2),
    "large": ("BF16", 1280, 1100, 1),
}
HEAD, HEADS = 32, 4
TORCH_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def awkward(rng, shape, dtype):
    rows, columns = shape
    values = rng.standard_normal(shape) * rng.uniform(0.01, 0.1, (rows, 1))
    values[rng.random_sample(shape) < 0.01] = -0.0
    at = np.arange(columns)
    signs = rng.choice([-1, 1], columns)
    values[0], values[1] = 0.0, -0.0
    values[2], values[3] = np.abs(values[2]), -np.abs(values[3])
    # With these largest values the scale is a power of two, so the others lie on the grid or halfway between.
    values[4] = signs * np.where(at % 16, rng.randint(0, 16, columns) / 2, 7.5) / 32
    values[5] = signs * np.where(at % 16, rng.randint(0, 25, columns) / 4, 6) / 32
    values[6] = signs * np.where(at % 16, rng.randint(0, 32, columns) * 2.0 ** rng.randint(-11, 4, columns), 448) / 2048
    values[7] = np.where(at % 16, rng.randint(-14, 16, columns) / 2, np.where(at % 32, 8, -7)) / 32
    # Down to denormals, and to scales that vanish.
    least = -26 if dtype == "F16" else -135 if dtype == "BF16" else -150
    powers = np.concatenate([np.linspace(-3, -22, 12), np.linspace(least + 20, least + 3, 12)])
    values[8:32] *= 16 * 2.0 ** powers.round()[:, None]
    return values


def stored(values, dtype):
    if dtype == "BF16":
        return (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
    return values.astype("<f2" if dtype == "F16" else "<f4").tobytes()


def write_model(name, folder):
    dtype, hidden, width, layers = MODELS[name]
    rng = np.random.RandomState(0)
    shapes = {"self_attn.q_proj": (HEADS * HEAD, hidden), "self_attn.k_proj": (HEAD, hidden),
              "self_attn.v_proj": (HEAD, hidden), "self_attn.o_proj": (hidden, HEADS * HEAD),
              "mlp.gate_proj": (width, hidden), "mlp.up_proj": (width, hidden),
              "mlp.down_proj": (hidden, width)}  # fmt: skip
    # Whole tensors that are zero, tiny or large.
    factors = {"1.self_attn.o_proj": 0, "1.self_attn.k_proj": 8, "1.mlp.gate_proj": 2**-9, "1.mlp.up_proj": 2**-12,
               "1.mlp.down_proj": 2**14}  # fmt: skip
    tensors = {name: rng.standard_normal((16, hidden)) for name in ("model.embed_tokens.weight", "lm_head.weight")}
    tensors["model.norm.weight"] = np.ones(hidden)
    for layer in range(layers):
        for module, shape in shapes.items():
            factor = factors.get(f"{layer}.{module}", 1)
            tensors[f"model.layers.{layer}.{module}.weight"] = awkward(rng, shape, dtype) * factor
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{norm}.weight"] = np.ones(hidden)
    entries = {name: (dtype, values.shape, stored(values, dtype)) for name, values in tensors.items()}
    save_raw(Path(folder) / "model.safetensors", entries, {"format": "pt"})
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": TORCH_NAMES[dtype],
              "num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": HEADS,
              "num_key_value_heads": 1, "head_dim": HEAD, "vocab_size": 16, "intermediate_size": width,
              "tie_word_embeddings": False}  # fmt: skip
    (Path(folder) / "config.json").write_text(json.dumps(config))
    return Path(folder)
