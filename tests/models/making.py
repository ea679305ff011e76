"""transformers' side of a case: it builds the model of a config.json, saves it, and says what it computes."""

import contextlib
import json

import numpy as np
import torch
import transformers
from safetensors.numpy import save_file
from transformers.initialization import no_init_weights
from weights import random_tensor

MOST_PARAMETERS = 8_000_000


def build(folder, recipe):
    config = transformers.AutoConfig.from_pretrained(folder, attn_implementation=recipe.attention)
    config._experts_implementation = "eager"
    kind = getattr(transformers, config.architectures[0])
    with torch.device("meta"), no_init_weights():
        if (size := sum(tensor.numel() for tensor in kind(config).parameters())) > MOST_PARAMETERS:
            raise ValueError(f"the model is not tiny: it has {size:,} parameters")
    with no_init_weights():
        model = kind(config)
    model.tie_weights()
    tensors = stored_tensors(model)
    with torch.no_grad():
        for name, tensor in tensors.items():
            values = torch.from_numpy(random_tensor(name, tuple(tensor.shape), recipe))
            if values.is_floating_point() == tensor.is_floating_point():
                tensor.copy_(values)
    return model.float().eval()


def stored_tensors(model):
    """By the first name of each."""
    first = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def save(model, folder, **options):
    """config.json stays as it was written, as it does when people edit one."""
    config = (folder / "config.json").read_bytes()
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder, **options)
    (folder / "config.json").write_bytes(config)


def text_inputs(config, random):
    ids = random.randint(3, 100, (2, 14))
    return {"input_ids": ids} | ({"decoder_input_ids": ids[:, 5:] + 1} if config.get("is_encoder_decoder") else {})


def results(model, inputs, steps):
    """The output, and the greedy tokens of a decoder. Each token comes from a full pass, which needs no cache."""

    def run(tensors):
        with torch.no_grad():
            outputs = model(**tensors, **({"use_cache": False} if model.can_generate() else {}))
        name = "logits" if "logits" in outputs else "last_hidden_state"
        return name, outputs[name]

    tensors = {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in inputs.items()}
    name, first = run(tensors)
    if not first.isfinite().all():
        raise ValueError("the output is not finite")
    expected = {name: first.contiguous().numpy()}
    if name != "logits" or "input_ids" not in inputs or "decoder_input_ids" in inputs or first.dim() != 3:
        return expected
    logits, shape = first, tensors["input_ids"].shape
    for _ in range(steps):
        token = logits[:, -1:].argmax(-1)
        for key, tensor in tensors.items():
            if tensor.shape == (shape[0], logits.shape[1]) and not tensor.is_floating_point():
                tensors[key] = torch.cat([tensor, token if key == "input_ids" else torch.zeros_like(token)], 1)
        logits = run(tensors)[1]
        if not torch.allclose(logits[:, : shape[1]], first, atol=1e-3):
            return expected  # Later tokens change earlier ones, so this is no decoder.
    return expected | {"output_ids": tensors["input_ids"].numpy()}


@contextlib.contextmanager
def keys_read(seen):
    """Adds the config's class and the key to `seen`, for each key that is asked for."""
    original = transformers.PreTrainedConfig.__getattribute__

    def noting(config, key):
        seen.add((type(config).__name__, key))
        return original(config, key)

    transformers.PreTrainedConfig.__getattribute__ = noting
    try:
        yield
    finally:
        transformers.PreTrainedConfig.__getattribute__ = original


def make(folder, recipe, inputs, is_base):
    """`folder` has model/config.json. The base case also gets the layout that transformers holds in memory."""
    config = json.loads((folder / "model/config.json").read_text())
    given = recipe.inputs.get(inputs, text_inputs)(config, np.random.RandomState(1))
    model = build(folder / "model", recipe)
    expected = results(model, given, 6 if is_base else 2)
    save_file({name: np.ascontiguousarray(array) for name, array in given.items()}, folder / "inputs.safetensors")
    save_file(expected, folder / "expected.safetensors")
    save(model, folder / "model")
    if not is_base:
        return
    (folder / "memory").mkdir()
    (folder / "memory/config.json").write_text(json.dumps(config))
    save(model, folder / "memory", save_original_format=False)
    shapes = {name: list(tensor.shape) for name, tensor in stored_tensors(model).items()}
    (folder / "shapes.json").write_text(json.dumps(shapes))
