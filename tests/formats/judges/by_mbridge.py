"""mbridge as the judge: its maps of names, and its fusing. It builds no model."""

import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed.checkpoint as dcp
from ranks import main, run_uncompiled
from safetensors.torch import load_file
from transformers import AutoConfig

run_uncompiled()
# These two packages import every model, and some of those need Transformer Engine.
ROOT = Path(importlib.util.find_spec("mbridge").origin).parent
for package, folder in (("mbridge", ROOT), ("mbridge.models", ROOT / "models")):
    sys.modules[package] = ModuleType(package)
    sys.modules[package].__path__ = [str(folder)]
for module in ("llama", "qwen2", "qwen3", "qwen2moe", "qwen3moe", "mixtral", "deepseek_v3", "glm4moe"):
    names = vars(importlib.import_module(f"mbridge.models.{module}"))
    vars(sys.modules["mbridge.models"]).update({name: kind for name, kind in names.items() if name.endswith("Bridge")})
BRIDGES = importlib.import_module("mbridge.core.bridge")._MODEL_REGISTRY


def parameters_in(step):
    """By their names in Megatron's memory, where nothing is stacked."""
    items = dcp.FileSystemReader(step).read_metadata().state_dict_metadata
    tensors = {name: torch.empty(item.size, dtype=item.properties.dtype) for name, item in items.items()
               if isinstance(item, dcp.TensorStorageMetadata)}  # fmt: skip
    dcp.load(tensors, checkpoint_id=step)
    for stack, numbered in (
        (r"^(decoder\.layers\.)(\D.*)", r"\g<1>{}.\2"),
        (r"(.*\.experts\.)experts\.(.*)", r"\1\g<2>{}"),
    ):
        for name in [name for name in tensors if re.match(stack, name)]:
            tensors |= {re.sub(stack, numbered.format(n), name): item for n, item in enumerate(tensors.pop(name))}
    return tensors


def bridge_for(source):
    config = AutoConfig.from_pretrained(source)
    config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    bridge = object.__new__(BRIDGES[config.model_type])
    vars(bridge).update(hf_config=config, make_vocab_size_divisible_by=None, dtype=None)
    bridge.config = SimpleNamespace(num_layers=config.num_hidden_layers, mtp_num_layers=None)
    return bridge


def compare(*pairs):
    """Each pair is SOURCE=STEP."""
    for source, step in (pair.split("=") for pair in pairs):
        given = {
            name: values for file in Path(source).glob("*.safetensors") for name, values in load_file(file).items()
        }
        bridge, used = bridge_for(source), set()
        for name, ours in parameters_in(step).items():
            parts = bridge._weight_name_mapping_mcore_to_hf(name)
            bridge.dtype = ours.dtype
            theirs = bridge._weight_to_mcore_format(name, [given[part] for part in parts])
            is_padded = name.startswith(("embedding.", "output_layer."))
            assert torch.equal(ours[: len(theirs)] if is_padded else ours, theirs), (source, name)
            used.update(parts)
        # Megatron's prediction layers have no table or head of their own.
        assert all(re.search(r"\d\.(embed_tokens|shared_head\.head)\.", name) for name in given.keys() - used), source


if __name__ == "__main__":
    main(compare)
