"""SwissArmyTransformer as the judge: its layers partition and merge, and its model loads our files."""

import argparse
import json
import sys
import types
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from ranks import main, on_ranks, run_uncompiled, save

run_uncompiled()

# It imports these for data, logs and downloads, which are not used here.
for unused in ("boto3", "botocore", "botocore.config", "cpm_kernels", "datasets", "deepspeed", "requests",
               "sentencepiece", "tensorboardX", "wandb", "webdataset"):  # fmt: skip
    sys.modules[unused] = MagicMock()

# Importing this package would import every model that it has, and all that those need.
official = sys.modules["sat.model.official"] = types.ModuleType("sat.model.official")
official.__path__ = [str(Path(find_spec("sat").origin).parent / "model/official")]

from sat import mpu  # noqa: E402
from sat.arguments import add_model_config_args  # noqa: E402
from sat.model import BaseModel  # noqa: E402
from sat.model.official.llama_model import LLaMAModel  # noqa: E402
from sat.mpu.operation import mp_merge_model_rank0, mp_merge_model_send  # noqa: E402
from sat.training.model_io import extract_model_specific_args_to_dump, load_checkpoint  # noqa: E402
from sat.transformer_defaults import ARGS_DEFAULT  # noqa: E402

SIZES = {
    "num_layers": 1,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "max_sequence_length": 8,
    "inner_hidden_size": 12,
}
MODELS = {
    "llama": (
        LLaMAModel,
        SIZES | {"vocab_size": 40, "num_multi_query_heads": 2, "use_bias": False, "use_qkv_bias": True},
    ),
    "decoder": (
        BaseModel,
        SIZES | {"vocab_size": 1000, "hidden_size": 4, "num_attention_heads": 2, "is_decoder": True},
    ),
}


def build(kind, sizes, tp):
    mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(tp)
    args = kind.get_args(**sizes | {"model_parallel_size": tp, "skip_init": True})
    return kind(args), args


def write_model(folder, kind, sizes):
    model, args = build(kind, sizes, 1)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.4)
    save(model.state_dict(), f"{folder}.safetensors")
    ranks = [dict(model.state_dict()) for _ in range(2)]
    for name, module in model.named_modules():
        if hasattr(module, "partition"):
            for part, shards in zip(("weight", "bias"), module.partition(2), strict=True):
                for state, shard in zip(ranks, shards, strict=False):
                    state[f"{name}.{part}"] = shard
    (folder / "5").mkdir(parents=True)
    for rank, state in enumerate(ranks):
        torch.save({"module": state}, folder / f"5/mp_rank_{rank:02}_model_states.pt")
    args.model_parallel_size = 2
    (folder / "model_config.json").write_text(json.dumps(extract_model_specific_args_to_dump(args, model)) + "\n")
    (folder / "latest").write_text("5")


def write(folder):
    for name, (kind, sizes) in MODELS.items():
        on_ranks(1, write_model, Path(folder) / name, kind, sizes)


def merge(*folders):
    """Loads our ranks into the model that our arguments describe, merges them, and saves the whole beside them."""

    def merged(folder, sizes):
        kind = {"LLaMAModel": LLaMAModel, "BaseModel": BaseModel}[sizes["model_class"]]
        whole, _ = build(kind, sizes, 1)
        model, args = build(kind, sizes, dist.get_world_size())
        load_checkpoint(model, args, folder)
        if dist.get_rank() > 0:
            return mp_merge_model_send(model)
        mp_merge_model_rank0(model, whole)
        return save(whole.state_dict(), f"{folder}.safetensors")

    for folder in folders:
        sizes = json.loads((Path(folder) / "model_config.json").read_text())
        on_ranks(sizes["model_parallel_size"], merged, folder, sizes)


def fields(path):
    """Each argument that can reach model_config.json or shapes the model, with its default."""
    parser = LLaMAModel.add_model_specific_args(add_model_config_args(argparse.ArgumentParser()))
    Path(path).write_text(json.dumps(dict(ARGS_DEFAULT.values()) | vars(parser.parse_args([]))))


if __name__ == "__main__":
    main(write, merge, fields)
