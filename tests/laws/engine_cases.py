"""Small models for the inference engines to judge. Run this with an engine's name to renew its kept saves."""

import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from formats.judging import KEPT, SCRATCH, judge, python_for
from laws.engine_models import FROM_QUANTISERS, KEPT_MODELS, models_for
from support import SHARDWRIGHT, distinct, save, write

CLASSES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "phi3": "Phi3",
    "gemma2": "Gemma2",
}
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
ATTENTION = (*QKV, "self_attn.o_proj")
MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
HIDDEN, HEAD, WIDTH, VOCAB = 12, 4, 12, 65


@dataclass
class Case:
    type: str
    tp: int = 2
    pp: int = 1
    tied: bool = False
    heads: tuple = (4, 2)
    biases: tuple = ()
    config: dict = field(default_factory=dict)
    # Shapes by name, of which None takes a tensor away.
    changes: dict = field(default_factory=dict)
    # For each engine that cannot hold this model, what the refusal must say.
    refusals: dict = field(default_factory=dict)

    def flags(self, engine):
        return ["--tp", self.tp, "--pp", self.pp, "--format", engine]

    def options(self):
        return {"dtype": "float32"}

    def layer(self):
        q, kv = (count * HEAD for count in self.heads)
        rows = dict(zip(ATTENTION + MLP, (q, kv, kv, HIDDEN, WIDTH, WIDTH, HIDDEN), strict=True))
        if self.type == "phi3":
            rows["self_attn.qkv_proj"] = sum(rows.pop(name) for name in QKV)
            rows["mlp.gate_up_proj"] = sum(rows.pop(name) for name in MLP[:2])
        columns = {"self_attn.o_proj": q, "mlp.down_proj": WIDTH}
        shapes = {f"{name}.weight": (size, columns.get(name, HIDDEN)) for name, size in rows.items()}
        shapes |= {f"{name}.bias": (rows[name],) for name in self.biases}
        norms = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] if self.type == "gemma2" else [])]
        shapes |= {f"{name}_layernorm.weight": (HIDDEN,) for name in norms}
        return shapes | {f"self_attn.{name}_norm.weight": (HEAD,) for name in "qk" if self.type == "qwen3"}

    def write(self, folder):
        """Writes a Hugging Face folder in which no value occurs twice."""
        shapes = {"model.embed_tokens.weight": (VOCAB, HIDDEN), "model.norm.weight": (HIDDEN,)}
        shapes["lm_head.weight"] = None if self.tied else (VOCAB, HIDDEN)
        shapes |= {f"model.layers.{i}.{name}": shape for i in range(self.pp) for name, shape in self.layer().items()}
        tensors = distinct({name: shape for name, shape in (shapes | self.changes).items() if shape})
        # Zeros and ones are what the engines pad and scale with.
        save(Path(folder) / "model.safetensors", {name: values + 2 for name, values in tensors.items()})
        config = {"model_type": self.type, "architectures": [CLASSES[self.type] + "ForCausalLM"], "dtype": "float32",
                  "num_hidden_layers": self.pp, "hidden_size": HIDDEN, "head_dim": HEAD, "intermediate_size": WIDTH,
                  "num_attention_heads": self.heads[0], "num_key_value_heads": self.heads[1], "vocab_size": VOCAB,
                  "tie_word_embeddings": self.tied, "max_position_embeddings": 16, "pad_token_id": 0,
                  "bos_token_id": 1, "eos_token_id": 2}  # fmt: skip
        write(Path(folder) / "config.json", json.dumps(config | self.config))
        return folder


def both(words):
    return {"vllm": words, "sglang": words}


GEMMA = {"hidden_act": "gelu_pytorch_tanh"}
BIASED = {"attention_bias": True}
# Scaled rotations bring buffers of their own.
LLAMA3 = {"rope_scaling": {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                           "original_max_position_embeddings": 8}}  # fmt: skip
LONGROPE = {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 8, "sliding_window": 4,
            "rope_scaling": {"type": "longrope", "short_factor": [1.0], "long_factor": [2.0]}}  # fmt: skip
NEXT_LAYER = {f"model.layers.1.{name}": shape for name, shape in Case("llama").layer().items()}
CASES = {
    "llama": Case("llama", tp=1),
    "llama_tied": Case("llama", tied=True),
    "llama_few_kv_heads": Case("llama", tp=4, biases=ATTENTION, config=BIASED),
    "llama_odd_tp": Case("llama", tp=3, heads=(3, 1), refusals={"vllm": "even cuts"}),
    "llama_mlp_bias": Case("llama", biases=MLP, config={"mlp_bias": True}, refusals={"sglang": "down_proj.bias"}),
    "llama_gelu": Case("llama", config={"hidden_act": "gelu"}, refusals={"sglang": "hidden_act"}),
    "llama_relu": Case("llama", config={"hidden_act": "relu"}, refusals={"sglang": "hidden_act"}),
    "llama_gelu_new": Case("llama", biases=MLP, config={"hidden_act": "gelu_new", "mlp_bias": True},
                           refusals={"sglang": "hidden_act"}),
    "llama_long_context": Case("llama", heads=(2, 2), config=LLAMA3),
    "llama_stages": Case("llama", pp=2),
    "llama_undeclared_bias": Case("llama", biases=QKV, refusals=both("q_proj.bias")),
    "llama_absent_bias": Case("llama", biases=QKV, config=BIASED, refusals=both("o_proj.bias")),
    "llama_head_bias": Case("llama", changes={"lm_head.bias": (VOCAB,)}, refusals=both("lm_head.bias")),
    "llama_qk_norm": Case("llama", changes={"model.layers.0.self_attn.q_norm.weight": (HEAD,)},
                          refusals=both("q_norm")),
    "llama_prediction_layer": Case("llama", changes=NEXT_LAYER, config={"num_nextn_predict_layers": 1},
                                   refusals=both("model.layers.1")),
    "llama_value_head": Case("llama", changes={"v_head.weight": (1, HIDDEN)}, refusals=both("v_head.weight")),
    "mistral": Case("mistral", tp=4),
    "mistral_bias": Case("mistral", biases=ATTENTION, config=BIASED),
    "mistral_mlp_bias": Case("mistral", biases=MLP, config={"mlp_bias": True}, refusals={"sglang": "down_proj.bias"}),
    "mistral_gelu": Case("mistral", config={"hidden_act": "gelu"}, refusals=both("hidden_act")),
    "qwen2": Case("qwen2", tp=4, biases=QKV),
    "qwen2_tied": Case("qwen2", tied=True, biases=QKV),
    "qwen2_tied_stages": Case("qwen2", tp=1, pp=2, tied=True, biases=QKV),
    "qwen2_swish": Case("qwen2", biases=QKV, config={"hidden_act": "swish"}, refusals={"sglang": "hidden_act"}),
    "qwen2_output_bias": Case("qwen2", biases=ATTENTION, config=BIASED, refusals=both("o_proj.bias")),
    "qwen3": Case("qwen3", tp=4),
    "qwen3_tied_stages": Case("qwen3", pp=2, tied=True),
    "qwen3_tied": Case("qwen3", tied=True),
    "qwen3_bias": Case("qwen3", biases=ATTENTION, config=BIASED, refusals={"vllm": "o_proj.bias"}),
    "phi3": Case("phi3"),
    "phi3_tied": Case("phi3", tp=4, tied=True),
    "phi3_long_context": Case("phi3", heads=(2, 2), config=LONGROPE),
    "phi3_relu": Case("phi3", config={"hidden_act": "relu"}, refusals={"sglang": "hidden_act"}),
    "phi3_bias": Case("phi3", biases=("self_attn.qkv_proj", "self_attn.o_proj"), config=BIASED,
                      refusals={"vllm": "o_proj.bias"}),
    "gemma2": Case("gemma2", tp=4, tied=True, config=GEMMA),
    "gemma2_bias": Case("gemma2", tied=True, biases=ATTENTION, config=GEMMA | BIASED),
    "gemma2_untied": Case("gemma2", config=GEMMA, refusals=both("lm_head.weight")),
    "gemma2_no_hidden_act": Case("gemma2", tied=True, refusals={"sglang": "hidden_act"}),
}  # fmt: skip


def serve(engine, cases, folder):
    for name, case in cases.items():
        model = case.write(folder / name / "model")
        write(folder / name / "layout.json", json.dumps([case.tp, case.pp]))
        write(folder / name / "options.json", json.dumps(case.options()))
        command = [SHARDWRIGHT, "split", model, *case.flags(engine), "-o", folder / name / "ours", "--no-sync"]
        subprocess.run(list(map(str, command)), capture_output=True)
    judge(engine, "serve", folder)
    return folder


@cache
def served_by(engine):
    """A folder with each case's model, our split of it, and what the engine made of both."""
    python_for(engine)
    return serve(
        engine,
        CASES | models_for(engine) | (FROM_QUANTISERS if engine == "vllm" else {}),
        Path(tempfile.mkdtemp(dir=SCRATCH.name)),
    )


def saved_by(engine, name, age="kept"):
    """What the engine holds after its default loader has read a case's model."""
    return KEPT / engine / name if age == "kept" else served_by(engine) / name / "theirs"


if __name__ == "__main__":
    shutil.rmtree(KEPT / sys.argv[1], ignore_errors=True)
    for name in CASES:
        shutil.copytree(saved_by(sys.argv[1], name, "fresh"), saved_by(sys.argv[1], name))
    for name in KEPT_MODELS[sys.argv[1]]:
        for part in ("model", "theirs"):
            shutil.copytree(served_by(sys.argv[1]) / name / part, KEPT / sys.argv[1] / name / part)
