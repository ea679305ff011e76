"""llmcompressor as the judge: it quantises what we do, and transformers loads ours."""

import hashlib
import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

sys.path.append(str(Path(__file__).parents[2]))

import torch
import transformers
from awkward import write_model
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from llmcompressor import model_free_ptq, oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from ranks import main, save
from safetensors.torch import load_file
from support import all_raw
from transformers.integrations.finegrained_fp8 import Fp8Quantize

USUAL = ["FP8_BLOCK", "FP8_DYNAMIC", "fp8-tensor", "W4A16", "W4A16_ASYM", "W8A8", "MXFP4", "MXFP8", "NVFP4A16"]
CASES = {
    "bf16": [*USUAL, "W8A16", "W3A16", "W4A8", "W4AFP8", "MXFP4A16", "MXFP8A16", "int4-channel", "int4-asym-channel",
             "int4-g32", "w8a16-asym"],
    "f16": USUAL,
    "f32": USUAL,
    "large": ["FP8_BLOCK", "fp8-tensor", "W4A16_ASYM", "NVFP4A16"],
}  # fmt: skip
BY_CHANNEL = {"strategy": "channel", "group_size": None}
# Ours that are no preset: the nearest one, and what differs in its weights and its activations.
VARIANTS = {
    "fp8-tensor": ("FP8_DYNAMIC", {"strategy": "tensor"}, {"strategy": "tensor"}),
    "int4-channel": ("W4A16", BY_CHANNEL, {}),
    "int4-asym-channel": ("W4A16_ASYM", BY_CHANNEL, {}),
    "int4-g32": ("W4A16", {"group_size": 32}, {}),
    "w8a16-asym": ("W8A16", {"symmetric": False}, {}),
}

TEXT = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32,
        "num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1,
        "eos_token_id": 2}  # fmt: skip
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 32, "linear_value_head_dim": 32,
         "linear_num_key_heads": 2, "linear_num_value_heads": 4}  # fmt: skip
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
         "image_size": 8, "patch_size": 4}  # fmt: skip
# type: its sizes, a scheme, and the modules that llmcompressor's own examples leave plain
KINDS = {
    "phi3": (TEXT, "NVFP4A16", []),
    "qwen3": (TEXT | {"tie_word_embeddings": True}, "W4A16_ASYM", []),
    "deepseek_v3": (
        TEXT | EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
                          "q_lora_rank": 64, "kv_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 16,
                          "v_head_dim": 32, "num_key_value_heads": 4},
        "NVFP4A16", [],
    ),
    "mixtral": (TEXT | {"num_local_experts": 2}, "W4A16", []),
    "qwen3_moe": (TEXT | EXPERTS | {"num_experts": 2}, "FP8_DYNAMIC", []),
    "gpt_oss": (TEXT | {"num_local_experts": 2, "num_experts_per_tok": 2}, "MXFP4A16", []),
    "llama4_text": (TEXT | {"num_local_experts": 2, "intermediate_size_mlp": 128}, "NVFP4A16", ["re:.*router"]),
    "qwen3_next": (
        TEXT | EXPERTS | DELTA | {"num_experts": 2, "shared_expert_intermediate_size": 128},
        "FP8_BLOCK", ["re:.*shared_expert_gate", "re:.*in_proj_ba"],
    ),
    "gemma3": (
        {"text_config": TEXT, "vision_config": TOWER, "mm_tokens_per_image": 4}, "FP8_DYNAMIC", ["re:.*vision_tower"],
    ),
    "llava": (
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER},
        "W4A16", ["re:.*vision_tower", "re:.*multi_modal_projector"],
    ),
}  # fmt: skip
# oneshot widens DeepSeek's routers, and gives Mixtral's experts names that no loader knows.
WITHOUT_MODEL = ("deepseek_v3", "mixtral")


def scheme_for(name):
    preset, weights, activations = VARIANTS.get(name, (name, {}, {}))
    scheme = preset_name_to_scheme(preset, ["Linear"])
    for side, changes in (("weights", weights), ("input_activations", activations)):
        if changes:
            setattr(scheme, side, QuantizationArgs(**getattr(scheme, side).model_dump() | changes))
    return scheme


def model_class(config):
    return getattr(transformers, config.architectures[0])


def loaded(folder, **options):
    return model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)


def quantise(source, name, ignore, out):
    model = loaded(source)
    recipe = QuantizationModifier(config_groups={"group_0": scheme_for(name)}, ignore=["lm_head", *ignore])
    oneshot(model=model, recipe=recipe, pipeline="datafree")
    model.save_pretrained(out, save_compressed=True)


def uneven(name):
    """No group divides the awkward models' widths, which llmcompressor must be told."""
    return ["re:.*down_proj"] if scheme_for(name).weights.group_size else []


def digests(folder):
    """One for each kind of tensor, over their names, dtypes, shapes and bytes."""
    sums = {}
    for name, entry in sorted(all_raw(folder).items()):
        sums.setdefault(name.rpartition(".")[2], hashlib.sha256()).update(repr((name, entry[:2])).encode() + entry[2])
    return {kind: digest.hexdigest()[:16] for kind, digest in sums.items()}


def save_release(source, tensors, config, out):
    save(tensors, out / "model.safetensors")
    described = json.loads((source / "config.json").read_text()) | {"quantization_config": config}
    (out / "config.json").write_text(json.dumps(described))


def as_transformers_fp8(source, config, out):
    """As its FP8 quantiser stores the model. That leaves a weight plain if the blocks do not divide it."""
    quantiser = Fp8Quantize(SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(**config)))
    tensors = load_file(source / "model.safetensors")
    tensors |= quantiser.convert({name: value for name, value in tensors.items() if name.endswith("_proj.weight")})
    save_release(source, tensors, config, out)


def as_modelopt(source, algorithm, out):
    """As its exporter stores the attention's weights, which share one global scale where they are fused."""
    torch.jit.script = lambda function: function
    from modelopt.torch.export.quant_utils import to_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    tensors = load_file(source / "model.safetensors")
    names = [f"model.layers.0.self_attn.{part}_proj.weight" for part in "qkv"]
    second = NVFP4QTensor.get_weights_scaling_factor_2(torch.cat([tensors[name] for name in names]))
    for name in names:
        if algorithm == "NVFP4":
            scales, _ = NVFP4QTensor.get_weights_scaling_factor(tensors[name], 16, second)
            tensors[f"{name}_scale_2"] = second
        else:
            scales = tensors[name].abs().max().float() / 448
        tensors[name] = to_quantized_weight(tensors[name], scales, algorithm.lower(), second, 16)
        tensors[f"{name}_scale"] = scales
    save_release(source, tensors, {"quant_method": "modelopt", "quant_algo": algorithm}, out)


def write(folder):
    """What it makes of the awkward models, as digests."""
    results = {"configs": {}, "digests": {}}
    with tempfile.TemporaryDirectory() as scratch:
        for model, names in CASES.items():
            source = write_model(model, Path(scratch) / model)
            for name in names:
                out = Path(scratch) / f"{model}-{name}"
                quantise(source, name, uneven(name), out)
                results["digests"][f"{model} {name}"] = digests(out)
                results["configs"][name] = json.loads((out / "config.json").read_text())["quantization_config"]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for part, entries in results.items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        (Path(folder) / f"{part}.json").write_text("{\n" + lines + "\n}\n")


def write_kinds(folder):
    """For each kind of model, a plain one and a quantised one. Also releases of an awkward model."""
    folder = Path(folder)
    for kind, (sizes, name, ignore) in KINDS.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **sizes)
        auto = transformers.AutoModelForImageTextToText if "text_config" in sizes else transformers.AutoModelForCausalLM
        model = auto.from_config(config)
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.data.normal_(0, 0.02 + 0.05 * torch.rand(()).item())
        plain, out = folder / kind / "plain", folder / kind / "quantised"
        model.to(torch.bfloat16).save_pretrained(plain)
        if kind in WITHOUT_MODEL:
            ignore = ["lm_head", "re:.*embed_tokens", "re:.*gate$"]
            model_free_ptq(plain, out, scheme=name, ignore=ignore, max_workers=1, device="cpu")
        else:
            quantise(plain, name, ignore, out)
        (folder / kind / "scheme").write_text(name)
    source = write_model("bf16", folder / "awkward")
    for name in ("FP8_BLOCK", "W4A16_ASYM", "NVFP4A16"):
        ignore = ["lm_head", "re:.*embed_tokens", *uneven(name)]
        model_free_ptq(source, folder / f"model-free-{name}", scheme=name, ignore=ignore, max_workers=1, device="cpu")
    # Its reciprocals overflow for denormals, so no block may hold only those.
    for name, more in {"block": {}, "ue8m0": {"scale_fmt": "ue8m0"}, "narrow": {"weight_block_size": [32, 8]}}.items():
        config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]} | more
        as_transformers_fp8(source, config, folder / f"transformers-{name}")
    for algorithm in ("FP8", "NVFP4"):
        as_modelopt(source, algorithm, folder / f"modelopt-{algorithm}")


def load(*folders):
    """transformers must find each tensor that it expects, and no other. Each folder gains the logits."""
    ids = torch.arange(3, 15).reshape(2, 6)
    for folder in folders:
        # It expects zero points unpacked, in llmcompressor's own output too, unless it dequantises.
        plainly = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}
        options = plainly if "asym" in folder else {}
        model, report = loaded(folder, dtype=torch.float32, output_loading_info=True, **options)
        assert not any(report.values()), (folder, report)
        for module in model.modules():
            if scheme := getattr(module, "quantization_scheme", None):
                scheme.input_activations = None
        with torch.no_grad():
            save({"input_ids": ids, "logits": model(input_ids=ids).logits}, f"{folder}-logits.safetensors")


if __name__ == "__main__":
    main(write, write_kinds, load)
