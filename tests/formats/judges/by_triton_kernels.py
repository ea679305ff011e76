"""Packs a gpt-oss's experts with the kernels' own reference, of which vLLM has a copy: SOURCE OUT."""

import importlib.util
import json
import sys
from pathlib import Path

import torch
from ranks import save
from safetensors.torch import load_file

sys.path.append(str(Path(importlib.util.find_spec("vllm").origin).parent / "third_party"))

from triton_kernels.numerics_details.mxfp import downcast_to_mxfp_torch

source, out = map(Path, sys.argv[1:])
tensors = load_file(source / "model.safetensors")
for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
    values, scales = downcast_to_mxfp_torch(tensors.pop(name).transpose(1, 2).contiguous(), torch.uint8, axis=2)
    tensors |= {f"{name}_blocks": values.unflatten(2, (-1, 16)), f"{name}_scales": scales}
save(tensors, out / "model.safetensors")
config = json.loads((source / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
(out / "config.json").write_text(json.dumps(config))
