"""llmcompressor and transformers write quantised checkpoints, and their own libraries decompress them."""

import json
import re
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from decompressed import IDS, MIXTURE, record, small_model, tokenizer
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize


def scheme(preset, targets=("Linear",), inputs=None, **weights):
    group = preset_name_to_scheme(preset, list(targets)).model_dump()
    group["weights"] |= weights
    return group | ({"input_activations": inputs} if inputs else {})


CHANNEL = {"strategy": "channel", "group_size": None}
STATIC = {"num_bits": 8, "type": "int", "strategy": "tensor", "symmetric": False}
# name: its groups, how the model differs, and the modifier's other options
CASES = {
    "int4_asym": ([scheme("W4A16_ASYM", group_size=32)], {}, {}),
    "int4_f16": ([scheme("W4A16", group_size=16)], {"dtype": torch.float16}, {}),
    "int8_packed_asym": ([scheme("W8A16", symmetric=False, **CHANNEL)], {"dtype": torch.float32}, {}),
    "int3_ragged": ([scheme("W4A16_ASYM", num_bits=3, **CHANNEL)], {"hidden_size": 44, "intermediate_size": 70}, {}),
    "int_by_tensor": ([scheme("W4A16_ASYM", strategy="tensor", group_size=None)], {}, {}),
    "int_by_block": ([scheme("W4A16_ASYM", strategy="block", group_size=None, block_structure=[16, 32])], {}, {}),
    "int8_static": ([scheme("W8A8", inputs=STATIC, symmetric=False)], {}, {}),
    "int4_in_bytes": ([scheme("W4A8", group_size=32)], {}, {}),
    "fp8_cache": ([scheme("FP8")], {}, {"kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor"}}),
    "fp8_ragged": ([scheme("FP8_BLOCK", block_structure=[32, 32])], {"intermediate_size": 80}, {}),
    "nvfp4": ([scheme("NVFP4")], {}, {}),
    "mxfp4": ([scheme("MXFP4")], {}, {}),
    "mxfp6": ([scheme("MXFP6A16")], {}, {}),
    "mxfp8": ([scheme("MXFP8")], {}, {}),
    "mixed": (
        [
            scheme("W4A16", group_size=32),
            scheme("W8A16", ["re:.*(k|v)_proj$"], group_size=16),
            scheme("NVFP4A16", ["re:.*mlp"]),
            scheme("FP8_DYNAMIC", ["model.layers.0.mlp.down_proj", "re:.*attn.k"]),
        ],
        {},
        {"ignore": ["lm_head", "re:^(?!.*mlp).*o_proj"]},
    ),
    "widths": (
        [scheme("W4A16_ASYM", [f"re:.*{name}_proj"], num_bits=bits, group_size=32)
         for name, bits in (("q", 2), ("k", 5), ("v", 6), ("up", 7), ("down", 3))],
        {},
        {},
    ),
    "table_and_head": ([scheme("W4A16", ["Linear", "Embedding"], group_size=32)], {}, {"ignore": []}),
    "experts_int4": ([scheme("W4A16_ASYM", group_size=32)], MIXTURE, {}),
    "experts_nvfp4": ([scheme("NVFP4")], MIXTURE, {}),
}  # fmt: skip


def by_llmcompressor(folder, groups, sizes, options):
    groups = {f"group_{number}": group for number, group in enumerate(groups)}
    recipe = QuantizationModifier(config_groups=groups, **{"ignore": ["lm_head"]} | options)
    data = Dataset.from_dict({"input_ids": IDS.tolist(), "attention_mask": torch.ones_like(IDS).tolist()})
    is_calibrated = recipe.resolve_quantization_config().requires_calibration_data()
    with tempfile.TemporaryDirectory() as plain:
        small_model(**sizes).save_pretrained(plain)
        model = transformers.AutoModelForCausalLM.from_pretrained(plain)
        calibration = {"dataset": data, "num_calibration_samples": 4, "pipeline": "basic"} if is_calibrated else {}
        oneshot(model=model, processor=tokenizer(), recipe=recipe, **calibration)
        model.save_pretrained(folder, save_compressed=True)
    stored, weights = load_file(folder / "model.safetensors"), {}
    for name, module in model.named_modules():
        own = {key.removeprefix(name + "."): tensor for key, tensor in stored.items() if key.startswith(name + ".")}
        if "weight_scale" in own:
            compressor = BaseCompressor.get_value_from_registry(module.quantization_scheme.format)
            weights[name + ".weight"] = compressor.decompress(own, module.quantization_scheme)["weight"]
    record(folder, weights)


PROJECTION = r"((?<!weights)_proj|\.w[123]|\.w[qo]_[ab]|attn\.wkv)(\.weight)?$"


def by_transformers(folder, sizes, *, stacked=False, fp4=False, as_bytes=False, **settings):
    """transformers cannot write FP4, but any bytes will do for it to read. Those come under DeepSeek-V4's names."""
    small_model(**sizes).save_pretrained(folder, save_original_format=not stacked)
    config = transformers.FineGrainedFP8Config(**settings)
    quantiser = SimpleNamespace(quantization_config=config)
    stored, weights = load_file(folder / "model.safetensors"), {}
    for name in [name for name in stored if re.search(PROJECTION, name)]:
        values, scales = Fp8Quantize(quantiser).convert({name: stored[name]}).values()
        if fp4 and ".experts." in name:
            *rows, columns = values.shape
            values = torch.randint(-128, 128, (*rows, columns // 2), dtype=torch.int8)
            scales = torch.randint(119, 123, (*rows, columns // 32), dtype=torch.uint8).view(torch.float8_e8m0fnu)
        scales = scales.view(torch.uint8) if as_bytes else scales
        stored |= {
            name: values,
            name.replace(".weight", ".scale") if fp4 and not stacked else name + "_scale_inv": scales,
        }
        read = Fp8Dequantize(quantiser).convert({"weight": values, "weight_scale_inv": scales}, full_layer_name=name)
        weights[name] = read[name].to(torch.bfloat16)
    save_file(stored, folder / "model.safetensors")
    whole = json.loads((folder / "config.json").read_text()) | {"quantization_config": config.to_dict()}
    (folder / "config.json").write_text(json.dumps(whole, indent=1))
    record(folder, weights)


POWERS = {"weight_block_size": (32, 32), "scale_fmt": "ue8m0"}
DEEPSEEK_V4 = {"model_type": "deepseek_v4", "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 1,
               "q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2, "n_routed_experts": 2, "num_experts_per_tok": 2,
               "moe_intermediate_size": 64, "intermediate_size": 64, "index_n_heads": 2, "index_head_dim": 32,
               "index_topk": 2, "partial_rotary_factor": 0.25, "mlp_layer_types": ["moe", "moe"],
               "layer_types": ["sliding_attention", "compressed_sparse_attention"]}  # fmt: skip
OF_TRANSFORMERS = {
    "fp4_experts_deepseek": (DEEPSEEK_V4, POWERS | {"fp4": True, "expert_dtype": "fp4"}),
    "fp8_exponents": ({}, POWERS),
    "fp8_stacked": (MIXTURE, {"stacked": True, "weight_block_size": (16, 32)}),
    "fp4_experts": (MIXTURE, POWERS | {"fp4": True, "expert_dtype": "fp4"}),
    "fp4_stacked": (MIXTURE, POWERS | {"fp4": True, "stacked": True, "expert_dtype": "fp4"}),
    "mxfp8_method": ({}, POWERS | {"weight_block_size": (1, 32), "quant_method": "mxfp8", "as_bytes": True}),
}

if __name__ == "__main__":
    _, out, *wanted = sys.argv[1:]
    for case in wanted or [*CASES, *OF_TRANSFORMERS]:
        if case in CASES:
            by_llmcompressor(Path(out, case), *CASES[case])
        else:
            by_transformers(Path(out, case), OF_TRANSFORMERS[case][0], **OF_TRANSFORMERS[case][1])
