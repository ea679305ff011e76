"""What the judges of quantised checkpoints share: small models, and a record of the weights that a quantiser reads."""

import hashlib
import json
import shutil
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models

SIZES = {"vocab_size": 16, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "head_dim": 32,
         "num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
         "tie_word_embeddings": False}  # fmt: skip
MIXTURE = {"model_type": "qwen3_moe", "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
IDS = torch.arange(64).reshape(4, 16) * 7 % 16


def small_model(model_type="llama", dtype=torch.bfloat16, **sizes):
    """Its rows and columns differ in size, so that a misplaced scale shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        if weight.ndim > 1:
            uneven = (0.5 + torch.rand(*weight.shape[:-1], 1)) * (0.5 + torch.rand(weight.shape[-1]))
            weight.data = (torch.randn_like(weight) + 0.3) * 0.06 * uneven
    model.config.architectures, model.config.dtype = [type(model).__name__], dtype
    return model.to(dtype).eval()


def tokenizer():
    words = Tokenizer(models.WordLevel({f"t{i}": i for i in range(16)}, "t0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="t2", pad_token="t0")


def record(folder, weights):
    """Leaves the checkpoint and its configs, and adds the dtype and a digest of each weight. -0 counts as 0."""
    assert weights
    for path in Path(folder).iterdir():
        if path.name not in ("config.json", "model.safetensors", "hf_quant_config.json"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    (dtype,) = {str(weight.dtype).removeprefix("torch.") for weight in weights.values()}
    digests = {
        name: hashlib.sha256((weight.detach().float() + 0).contiguous().numpy().tobytes()).hexdigest()[:16]
        for name, weight in sorted(weights.items())
    }
    (Path(folder) / "expected").mkdir()
    (Path(folder) / "expected/weights.json").write_text(json.dumps({"dtype": dtype, "digests": digests}, indent=0))
