"""Packs a plain model in each encoding, with numpy, and keeps the values that the packed tensors stand for."""

import json
from pathlib import Path

import numpy as np
from support import all_raw, save_raw

E4M3 = np.array(
    [(-1) ** (c >> 7) * ((c & 7) / 8 * 2.0**-6 if c & 0x78 == 0 else (1 + (c & 7) / 8) * 2.0 ** ((c >> 3 & 15) - 7))
     for c in range(256)]
)  # fmt: skip
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(fields, bits, axis):
    """One stream of bits along `axis`, lowest first, cut into 32-bit words."""
    fields = np.moveaxis(fields, axis, -1)
    stream = (fields[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(*fields.shape[:-1], -1)
    packed = np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little")).view("<i4")
    return "I32", np.moveaxis(packed, -1, axis)


def grouped(random, shape, config):
    (outputs, inputs), bits = shape, config["bits"]
    size = inputs if config["group_size"] == -1 else config["group_size"]
    groups = np.arange(inputs) // size
    if config.get("desc_act"):
        groups = random.permutation(groups)
    values = random.integers(0, 2**bits, (inputs, outputs))
    zeros = random.integers(max(1, 2 ** (bits - 1) - 1), 2 ** (bits - 1) + 1, (groups.max() + 1, outputs))
    scales = (random.uniform(0.2, 0.5, zeros.shape) / 2**bits).astype(np.float16)
    return values, zeros, scales, groups, ((values - zeros[groups]) * scales[groups].astype(np.float32)).T


def gptq(random, name, shape, config):
    values, zeros, scales, groups, weight = grouped(random, shape, config)
    stem, less = name.removesuffix("weight"), config.get("checkpoint_format") != "gptq_v2"
    return weight, {
        stem + "qweight": words(values, config["bits"], 0),
        stem + "qzeros": words(zeros - less, config["bits"], 1),
        stem + "scales": ("F16", scales),
        stem + "g_idx": ("I32", groups.astype(np.int32)),
    }


def awq(random, name, shape, config):
    values, zeros, scales, _, weight = grouped(random, shape, config)
    order = np.arange(shape[0]).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    stem = name.removesuffix("weight")
    return weight, {
        stem + "qweight": words(values[:, order], 4, 1),
        stem + "qzeros": words(zeros[:, order], 4, 1),
        stem + "scales": ("F16", scales),
    }


def fp8(random, name, shape, config):
    codes = (random.integers(0, 0x40, shape) | random.integers(0, 2, shape) << 7).astype(np.uint8)
    if block := config.get("weight_block_size"):
        scales = random.uniform(0.1, 0.4, (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])))
        spread = scales.repeat(block[0], -2).repeat(block[1], -1)[..., : shape[-2], : shape[-1]]
        others = {name + "_scale_inv": ("F32", scales.astype(np.float32))}
    else:
        spread = random.uniform(0.1, 0.4, () if config["quant_method"] == "fp8" else (shape[0], 1))
        others = {name + "_scale": ("F32", np.asarray(spread, np.float32))}
        others[name.removesuffix("weight") + "input_scale"] = ("F32", np.ones(1, np.float32))
    return E4M3[codes].astype(np.float32) * np.float32(spread), {name: ("F8_E4M3", codes), **others}


def mxfp4(random, name, shape, _config):
    experts, inputs, outputs = shape
    codes = random.integers(0, 16, (experts, outputs, inputs // 32, 32), dtype=np.uint8)
    scales = random.integers(121, 124, codes.shape[:-1], dtype=np.uint8)
    weight = (E2M1[codes] * 2.0 ** (scales[..., None] - 127.0)).reshape(experts, outputs, inputs).transpose(0, 2, 1)
    return weight, {name + "_blocks": ("U8", codes[..., ::2] | codes[..., 1::2] << 4), name + "_scales": ("U8", scales)}


PACKERS = {"gptq": gptq, "awq": awq, "fp8": fp8, "compressed-tensors": fp8, "fbgemm_fp8": fp8, "mxfp4": mxfp4}


def write_model(folder, tensors, config):
    save_raw(Path(folder) / "model.safetensors", {k: (t, v.shape, v.tobytes()) for k, (t, v) in tensors.items()})
    (Path(folder) / "config.json").write_text(json.dumps(config))


def quantise(shapes, config, quantization, packs, transposed=False):
    """Writes random weights as `packed`, and their values as `plain`. `packs` says which tensors are packed."""
    random, packed, plain = np.random.default_rng(0), {}, {}
    for name, shape in shapes.items():
        if packs(name):
            weight, parts = PACKERS[quantization["quant_method"]](
                random, name, shape[:: -1 if transposed else 1], quantization
            )
            weight = weight.T if transposed else weight
        else:
            weight = random.normal(len(shape) == 1 and "norm" in name, 0.2, shape).astype(np.float32)
            parts = {name: ("F32", weight)}
        packed |= parts
        plain[name] = ("F32", weight.astype(np.float32))
    config = {key: value for key, value in config.items() if key != "dtype"} | {"torch_dtype": "float32"}
    write_model("packed", packed, config | {"quantization_config": quantization})
    write_model("plain", plain, config)


def resized(model, sizes, **changes):
    """The shapes and the config of a small model, with some sizes changed to others."""
    shapes = {k: tuple(sizes.get(n, n) for n in shape) for k, (_, shape, _) in all_raw(model).items()}
    return shapes, json.loads((model / "config.json").read_text()) | changes
