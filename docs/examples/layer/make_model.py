"""The author's side: a small gpt2 with adapters in torch, and what it and one adapter compute."""

import torch
from safetensors.torch import save_file
from transformers import GPT2Config, GPT2LMHeadModel


def adapt(adapter: torch.nn.ModuleDict, x: torch.Tensor) -> torch.Tensor:
    return x + adapter["up"](torch.nn.functional.gelu(adapter["down"](x)))


torch.manual_seed(0)
torch.set_grad_enabled(False)
sizes = {"n_embd": 48, "n_head": 6, "n_layer": 2, "vocab_size": 100, "n_positions": 64, "adapter_width": 10}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
for block in model.transformer.h:
    block.adapter = torch.nn.ModuleDict({"down": torch.nn.Linear(48, 10), "up": torch.nn.Linear(10, 48)})
    block.mlp.register_forward_hook(lambda _module, _inputs, y, adapter=block.adapter: adapt(adapter, y))
model.save_pretrained("model")

ids, x = torch.randint(100, (2, 9)), torch.randn(2, 9, 48)
save_file({"input_ids": ids, "logits": model(ids).logits}, "model.safetensors")
save_file({"input": x, "output": adapt(model.transformer.h[1].adapter, x)}, "adapter.safetensors")
