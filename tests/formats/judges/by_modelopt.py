"""NVIDIA's Model Optimizer exports checkpoints, and its own tensor classes dequantise them."""

import copy
import sys
from pathlib import Path

from ranks import run_uncompiled

run_uncompiled()

# ruff: noqa: E402
import modelopt.torch.quantization as mtq
import torch
from decompressed import IDS, MIXTURE, record, small_model
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import pack_int4_in_uint8
from modelopt.torch.quantization.qtensor import FP8QTensor, INT8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import load_file

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 8}
LLAMA4 = {"model_type": "llama4_text", "num_local_experts": 2, "intermediate_size_mlp": 96}
MLP_IN_FP8 = [{"quantizer_name": "*mlp*weight_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}},
              {"quantizer_name": "*mlp*input_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}]  # fmt: skip
# name: its preset, more rules, and how the model differs
CASES = {
    "fp8_cache": ("FP8_DEFAULT_CFG", mtq.FP8_KV_CFG["quant_cfg"], {}),
    "fp8_channel": ("FP8_PER_CHANNEL_PER_TOKEN_CFG", [], {}),
    "fp8_block": ("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", [], WIDE),
    "int8_smoothed": ("INT8_SMOOTHQUANT_CFG", [], {}),
    "int4": ("INT4_AWQ_CFG", [], WIDE),
    "nvfp4": ("NVFP4_DEFAULT_CFG", [], {}),
    "mxfp4": ("MXFP4_DEFAULT_CFG", [], {}),
    "mxfp8": ("MXFP8_DEFAULT_CFG", [], {}),
    "mixed": ("NVFP4_DEFAULT_CFG", MLP_IN_FP8, {}),
    "experts_nvfp4": ("NVFP4_EXPERTS_ONLY_CFG", [], MIXTURE),
    "stacked_nvfp4": ("NVFP4_DEFAULT_CFG", [], LLAMA4),
    "stacked_fp8": ("FP8_DEFAULT_CFG", [], LLAMA4),
    "stacked_channel": ("FP8_PER_CHANNEL_PER_TOKEN_CFG", [], LLAMA4),
}


def int4(values, scales):
    """It has no reader for these, so the result is packed again."""
    fields = torch.stack([values << 4, values], 1).view(torch.int8).flatten(0, 1) >> 4
    group = fields.shape[1] // scales.shape[1]
    weight = fields * scales.float().repeat_interleave(group, 1)
    assert torch.equal(pack_int4_in_uint8(weight, scales, group), values)
    return weight


def dequantised(values, scales, second):
    def read(kind, shape=values.shape, **arguments):
        return kind(torch.Size(shape), torch.float32, values).dequantize(**arguments)

    if second is not None:
        shape = (*values.shape[:-1], 2 * values.shape[-1])
        return read(NVFP4QTensor, shape, scale=scales, double_scale=second, block_sizes={-1: 16})
    if scales.dtype == torch.uint8:
        return read(MXFP4QTensor if values.dtype == torch.uint8 else MXFP8QTensor, scale=scales, block_sizes={-1: 32})
    if values.dtype == torch.uint8:
        return int4(values, scales)
    if scales.ndim == 4:
        return read(FP8QTensor, scale=scales[:, 0, :, 0], block_sizes={0: 128, 1: 128})
    return read(INT8QTensor if values.dtype == torch.int8 else FP8QTensor, scale=scales[..., None])


def write(folder, preset, rules, sizes):
    config = copy.deepcopy(getattr(mtq, preset))
    config["quant_cfg"] += rules
    model = small_model(**sizes)
    plain = {name: weight.float() for name, weight in model.state_dict().items()}
    export_hf_checkpoint(mtq.quantize(model, config, lambda model: model(IDS)), export_dir=folder)
    stored, weights = load_file(folder / "model.safetensors"), {}
    for name, values in stored.items():
        stem = name.removesuffix("weight") if name.endswith("weight") else name + "_"
        if (scales := stored.get(stem + "weight_scale")) is None:
            continue
        second = stored.get(stem + "weight_scale_2")
        if values.ndim == 3:  # [experts, in, out]
            turned = scales.reshape(-1, 1) if second is None else scales.mT
            weight = dequantised(values.mT.contiguous(), turned, second).mT
            assert (weight - plain[name]).norm() < 0.15 * weight.norm()
        else:
            weight = dequantised(values, scales, second)
        weights[name] = weight * stored.get(stem + "pre_quant_scale", torch.ones(())).float()
    record(folder, weights)


if __name__ == "__main__":
    _, out, *wanted = sys.argv[1:]
    for case in wanted or CASES:
        write(Path(out, case), *CASES[case])
