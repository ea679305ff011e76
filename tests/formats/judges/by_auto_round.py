"""auto-round writes checkpoints in its own format, and keeps the rounded weights that they stand for."""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
from auto_round import AutoRound
from auto_round.experimental.qmodules import NVFP4QuantLinear, WeightFP8ActFP8StaticQuantLinear
from auto_round.export.export_to_awq.export import pack_layer as pack_awq
from auto_round.schemes import preset_name_to_scheme
from decompressed import IDS, record, small_model, tokenizer
from safetensors.torch import load_file

INT = {"bits": 4, "group_size": 32}
BY_MODULE = {
    "model.layers.0.mlp.down_proj": {"bits": 8},
    "k_proj": {"bits": 2, "group_size": 64},
    "o_proj": {"bits": 16},
}
CASES = {
    "asym4": INT | {"sym": False},
    "asym3": INT | {"bits": 3, "sym": False},
    "asym5": INT | {"bits": 5, "sym": False},
    "gptqmodel": INT | {"format": "auto_round:gptqmodel", "sym": False},
    "by_module": INT | {"layer_config": BY_MODULE},
    "mxfp4": {"scheme": "MXFP4"},
    "mxfp8": {"scheme": "MXFP8"},
    "nvfp4": {"scheme": "NVFP4"},
    "fp8": {"scheme": "FPW8A16"},
    "fp8_static": {"scheme": "FP8_STATIC"},
}


def as_loaded(stored, module, rounded):
    """Two formats keep less of their scales than the rounding used, so there its loader is asked."""
    own = {name.removeprefix(module): tensor for name, tensor in stored.items() if name.startswith(module)}
    if "weight_global_scale" in own:
        scheme = preset_name_to_scheme("NVFP4")
        layer = NVFP4QuantLinear(*rounded.shape[::-1], scheme, own["weight_packed"], own["weight_scale"])
        layer.weight_global_scale = own["weight_global_scale"]
        # It multiplies in another order than compressed-tensors does, which shows only before this rounding.
        return layer.dequant_weight_online().to(layer.dtype)
    if "weight_scale" in own and own["weight_scale"].is_floating_point():
        scales = own["weight_scale"]
        layer = WeightFP8ActFP8StaticQuantLinear(*rounded.shape[::-1], own["weight"], scales, dtype=scales.dtype)
        return layer.dequant_weight_online().to(rounded.dtype)
    return rounded


def write(folder, format="auto_round", **options):
    model = small_model(dtype=torch.bfloat16 if "scheme" in options else torch.float16, intermediate_size=128)
    rounding = AutoRound(model, tokenizer(), iters=0, disable_opt_rtn=True, nsamples=4, seqlen=16, batch_size=4,
                         dataset=[row[None] for row in IDS], device_map="cpu", low_cpu_mem_usage=False,
                         enable_torch_compile=False, **options)  # fmt: skip
    rounded = rounding.quantize()[0].state_dict()
    weights = {
        name.replace(".orig_layer", ""): weight.clone()
        for name, weight in rounded.items()
        if "proj." in name and name.endswith(".weight")
    }
    with tempfile.TemporaryDirectory() as scratch:
        # Only this step can pack AWQ's words for the native format. Saving then passes over those layers.
        for name in weights if format == "auto_round" and options == CASES["asym4"] else ():
            pack_awq(name.removesuffix(".weight"), model, "auto_round:auto_awq")
        rounding.save_quantized(scratch, format=format)
        (config,) = Path(scratch).rglob("config.json")
        shutil.copytree(config.parent, folder)
    stored = load_file(folder / "model.safetensors")
    record(folder, {name: as_loaded(stored, name.removesuffix("weight"), weight) for name, weight in weights.items()})


if __name__ == "__main__":
    _, out, *wanted = sys.argv[1:]
    for case in wanted or CASES:
        write(Path(out, case), **CASES[case])
