"""Quantised checkpoints of any model type and size. The values are random: the engines' loaders only move them."""

import re

# What no quantiser touches: tables, routers, norms and convolutions.
PLAIN = re.compile(r"embed|lm_head|visual|\.gate\.|_gate\.|router|norm|conv1d|conv\.conv|in_proj_(b|a|ba)\.")
ATTENTION = re.compile(r"attn\.")


def group(weights, inputs=None, targets=("Linear",), **more):
    kind = "float" if weights.get("type") == "float" else "int"
    form = "pack" if inputs is None and kind == "int" else kind
    usual = {"num_bits": 8, "type": kind, "symmetric": True}
    return {"targets": list(targets), "format": f"{form}-quantized", "weights": usual | weights | more,
            "input_activations": inputs and usual | inputs}  # fmt: skip


def compressed(*groups, **more):
    return {"quant_method": "compressed-tensors", "format": groups[0]["format"], "quantization_status": "compressed",
            "config_groups": {f"group_{number}": one for number, one in enumerate(groups)}, **more}  # fmt: skip


TOKEN = {"strategy": "token", "dynamic": True}
STATIC = {"strategy": "tensor", "dynamic": False}
CHANNEL = {"type": "float", "strategy": "channel"}
BLOCK = {"type": "float", "strategy": "block", "block_structure": [8, 8]}
BY_GROUP = {"strategy": "group", "group_size": 8, "dynamic": True}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 8}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 8, "zero_point": True, "version": "gemm"}
SCHEMES = {
    "fp8_block": FP8 | {"weight_block_size": [8, 8]},
    "fp8_128": FP8 | {"weight_block_size": [128, 128]},
    "fp8_tensor": FP8,
    "fp8_static": FP8 | {"activation_scheme": "static"},
    "ct_channel": compressed(group(CHANNEL, TOKEN)),
    "ct_block": compressed(group(BLOCK, BY_GROUP)),
    "ct_static": compressed(group({"type": "float", "strategy": "tensor"}, STATIC)),
    "ct_weights_only": compressed(group(CHANNEL)),
    "ct_cache": compressed(group(CHANNEL, TOKEN), kv_cache_scheme=group(CHANNEL)["weights"] | STATIC),
    "ct_mixed": compressed(group(CHANNEL, TOKEN, ["re:.*attn.*"]), group(BLOCK, BY_GROUP, ["re:.*mlp.*"])),
    "w8a8": compressed(group({"strategy": "channel"}, TOKEN)),
    "w8a8_static": compressed(group({"strategy": "tensor"}, STATIC)),
    "w4a16": compressed(group(INT4)),
    "w4a16_zeros": compressed(group(INT4, symmetric=False)),
    "w8a16_channel": compressed(group({"strategy": "channel"})),
    "gptq": GPTQ,
    "gptq_8_channel": GPTQ | {"bits": 8, "group_size": -1},
    "awq": AWQ,
    "awq_32": AWQ | {"group_size": 32},
}


def words(*shape):
    import torch

    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32)


def scales(like, *shape):
    import torch

    return (torch.rand(shape) + 0.5).to(like.dtype)


def in_words(weight, scheme):
    """As GPTQ and AWQ store it."""
    import torch

    rows, columns = weight.shape
    size, each = columns if scheme["group_size"] < 0 else scheme["group_size"], 32 // scheme["bits"]
    tensors = {"qzeros": words(columns // size, rows // each), "scales": scales(weight, columns // size, rows)}
    if scheme["quant_method"] == "awq":
        return tensors | {"qweight": words(columns, rows // each)}
    return tensors | {"qweight": words(columns // each, rows), "g_idx": (torch.arange(columns) // size).int()}


def as_fp8(weight, scheme):
    import torch

    tensors = {"weight": weight.to(torch.float8_e4m3fn)}
    if block := scheme.get("weight_block_size"):
        return tensors | {"weight_scale_inv": scales(weight, *(-(-size // block[0]) for size in weight.shape))}
    inputs = {"input_scale": torch.tensor(weight.shape[1] / 64)} if scheme["activation_scheme"] == "static" else {}
    return tensors | inputs | {"weight_scale": scales(weight.float())}


def as_compressed(weight, group):
    import torch

    (rows, columns), how = weight.shape, group["weights"]
    shape = {"tensor": (1,), "channel": (rows, 1), "group": (rows, columns // 8),
             "block": (-(-rows // 8), -(-columns // 8))}[how["strategy"]]  # fmt: skip
    tensors = {"weight_scale": scales(weight, *shape)}
    if group["format"] == "pack-quantized":
        each = 32 // how["num_bits"]
        zeros = {} if how["symmetric"] else {"weight_zero_point": words(rows // each, shape[1])}
        return (
            tensors
            | zeros
            | {"weight_packed": words(rows, columns // each), "weight_shape": torch.tensor([rows, columns])}
        )
    if not (group["input_activations"] or TOKEN)["dynamic"]:
        tensors["input_scale"] = torch.tensor([columns / 64], dtype=weight.dtype)
    return tensors | {"weight": weight.to(torch.float8_e4m3fn) if how["type"] == "float" else (weight * 20).char()}


def pack(tensors, scheme):
    """The tensors in that scheme, and the scheme with a list of the modules that stay plain."""
    packed, plain, method = {}, ["lm_head"], scheme["quant_method"]
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        if tensor.ndim != 2 or PLAIN.search(name):
            packed[name] = tensor
            plain += [module] * (tensor.ndim == 2 and "embed" not in name and module not in plain)
            continue
        if method == "compressed-tensors":
            parts = as_compressed(tensor, list(scheme["config_groups"].values())[0 if ATTENTION.search(name) else -1])
        else:
            parts = (as_fp8 if method == "fp8" else in_words)(tensor, scheme)
        packed |= {f"{module}.{kind}": part for kind, part in parts.items()}
        if scheme.get("kv_cache_scheme") and module.endswith(("k_proj", "v_proj")):
            packed[module.replace("_proj", "_scale")] = scales(tensor, 1)
    key = {"compressed-tensors": "ignore", "gptq": None}.get(method, "modules_to_not_convert" if plain[1:] else None)
    return packed, scheme | ({key: plain} if key else {})
