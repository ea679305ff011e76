"""The author's side: a small Mamba-2 with random weights, and the logits that transformers gives."""

import torch
from safetensors.torch import save_file
from transformers import Mamba2Config, Mamba2ForCausalLM

torch.manual_seed(0)
torch.set_grad_enabled(False)
sizes = {"hidden_size": 32, "num_heads": 8, "head_dim": 8, "n_groups": 4, "state_size": 6, "num_hidden_layers": 2}
model = Mamba2ForCausalLM(Mamba2Config(**sizes, vocab_size=100, chunk_size=4)).eval()
for parameter in model.parameters():
    parameter.add_(0.2 * torch.randn_like(parameter))
model.save_pretrained("mamba")

ids = torch.randint(100, (2, 9))
save_file({"input_ids": ids, "logits": model(ids).logits}, "mamba.safetensors")
