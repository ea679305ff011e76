"""The changes to try on a config: other values for each key that transformers reads."""

import dataclasses
import inspect
import re
import sys

import transformers
from recipe import ABSENT
from shrinking import layer_count
from transformers.activations import ACT2CLS

# These change nothing in a model that is only run.
INERT = re.compile(
    r"_.*|.*(drop|initializer|init_std|loss|jitter).*|output_(attentions|hidden_states|router_logits)|return_dict"
    r"|use_cache|(torch_)?dtype|architectures|model_type|transformers_version|id2label|label2id|num_labels|problem_type"
    r"|chunk_size_feed_forward|[be]os_token_id|summary_.*|quantization_config|is_encoder_decoder|tokenizer_class"
    r"|decoder|generator|text_encoder"
)
ROPES = {
    "another base": {"rope_theta": 50.0},
    "half a head": {"partial_rotary_factor": 0.5},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
    "yarn with mscale": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "mscale": 0.7,
                         "mscale_all_dim": 1.3},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16, "low_freq_factor": 1.0,
               "high_freq_factor": 4.0},
}  # fmt: skip


def texts_for(key, value, source):
    """Another activation, or the texts that the code compares the key with."""
    if value in ACT2CLS:
        return ["relu" if value != "relu" else "silu"]
    lines = " ".join(re.findall(rf"\b{re.escape(key)}\b(?: *(?:[=!]=|in|not in)|: Literal)(.*)", source))
    return sorted(set(re.findall(r'"([\w-]+)"', lines)) - {value})[:5]


def values_for(key, value, annotation, source):
    if key == "is_causal":
        return [value is False]
    if value is None:
        guesses = {"list": [1], "bool": True, "float": 0.8, "int": 8 if re.search("dim|size|rank", key) else 2}
        if "str" in annotation and "list" not in annotation:
            return texts_for(key, "", source)
        return (
            [guess for name, guess in guesses.items() if name in annotation][:1]
            if annotation
            else [8]
            if "dim" in key
            else [False, 3]
        )
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        if re.search("(key_value|kv|key)_heads", key):
            return [1, 2 * value]
        if re.search("heads?$|groups?$|experts$", key):
            return [2 * value if value > 0 else 2] + [0] * ("shared" in key) + [1] * ("group" in key and value > 1)
        return [value + 8] if value > 8 else [value + 1] + [value - 1] * (0 < value < 3)
    if isinstance(value, float):
        return [
            0.05
            if 0 < value < 1e-3
            else 50.0
            if value > 1000
            else 0.4
            if re.search("cap|limit|clip", key)
            else value * 0.5 or 0.5
        ]
    if isinstance(value, str):
        return texts_for(key, value, source)
    if isinstance(value, list) and value:
        kinds = list({repr(item): item for item in value}.values())[:3]
        return [value[1:] + value[:1], *([kind] * len(value) for kind in kinds)]
    return [[1]] if value == [] else []


def rope_changes(rope):
    """Each as transformers 5 writes it, and some as published configs do."""
    by_layer = [key for key, value in rope.items() if isinstance(value, dict)]
    for name, keys in ROPES.items():
        yield (
            f"rope_parameters: {name}",
            {"rope_parameters": rope | ({kind: rope[kind] | keys for kind in by_layer} or keys)},
        )
    for kind in by_layer[:1]:
        yield f"rope_parameters: only {kind}", {f"rope_parameters.{kind}.rope_theta": 50.0}
    for key, value in rope.items():
        if key not in ("rope_type", "rope_theta", "type") and not by_layer:
            yield f"rope_parameters: no {key}", {f"rope_parameters.{key}": ABSENT}
            for other in values_for(key, value, "any", "")[:1]:
                yield f"rope_parameters: {key} = {other}", {f"rope_parameters.{key}": other}
    older = {"rope_parameters": ABSENT, "rope_theta": 50.0}
    yield "rope_parameters: absent", {"rope_parameters": ABSENT}
    yield "rope_theta: at the top", older
    yield "rope_scaling: yarn", older | {"rope_scaling": ROPES["yarn"]}
    yield "partial_rotary_factor: at the top", older | {"partial_rotary_factor": 0.5}


def changes_of(config, written, read, prefix=""):
    """Yields a name, which starts with the key, and what to change in `written`, the JSON of `config`."""
    kind = type(config)
    module = sys.modules[kind.__module__]
    modeling = sys.modules.get(kind.__module__.replace("configuration_", "modeling_"))
    source = inspect.getsource(module) + (inspect.getsource(modeling) if modeling else "")
    inherited = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    fields = {field.name: field for field in dataclasses.fields(config) if field.name not in inherited}
    popped = set(re.findall(r'kwargs\.(?:pop|get|setdefault)\(\s*"(\w+)"', inspect.getsource(kind)))
    asked = {key for name, key in read if name == kind.__name__ and not hasattr(kind, key)} - set(kind.attribute_map)
    per_layer = [
        key for key, value in written.items() if isinstance(value, list) and len(value) == layer_count(written)
    ]

    def named(name, changes):
        return prefix + name, {prefix + key: value for key, value in changes.items()}

    # Published configs often have a key under its other name.
    for alias, key in kind.attribute_map.items():
        if key in written and alias not in written and alias in fields:
            yield named(f"{key}: as {alias}", {key: ABSENT, alias: written[key]})
    for key in sorted(fields.keys() | popped | asked):
        alias, key = key, kind.attribute_map.get(key, key)
        if key not in written and alias in written:
            key = alias
        value = written.get(key)
        if INERT.fullmatch(key) or (key.endswith(("_config", "_strategy")) and key not in written):
            continue
        if isinstance(inner := vars(config).get(key), transformers.PreTrainedConfig):
            yield from changes_of(inner, value, read, f"{prefix}{key}.")
        elif key == "rope_parameters":
            yield from (named(*change) for change in rope_changes(value or {}))
        elif key not in ("rope_scaling", "rope_theta") or "rope_parameters" not in fields:
            # The lists with an item for each layer may follow from this key, if they are left out.
            derived = (
                dict.fromkeys(per_layer, ABSENT)
                if re.search("layer|interval|pattern|window", key) and key not in per_layer
                else {}
            )
            annotation = str(fields[alias].type) if alias in fields else ""
            others = (
                [13]
                if value == layer_count(written) and re.fullmatch(r"num_hidden_layers|n_layers?|num_layers", key)
                else values_for(key, value, annotation, source)
            )
            for other in others:
                if other != value:
                    yield named(f"{key} = {other}", derived | {key: other})
            default = fields[alias].default if alias in fields else None
            if key in written and not (type(default) is int and default > 256):
                yield named(f"{key}: absent", {key: ABSENT})
            if value is not None and "None" in annotation and default is not None:
                yield named(f"{key} = null", derived | {key: None})


def merged_absences(changes, config, written):
    """Keys that have their defaults are left out in one case. That is as telling, and much quicker."""
    usual = {}
    for name, change in changes:
        *outer, key = next(iter(change)).split(".")
        owner, table = config, written
        for part in outer if name.endswith(": absent") else ():
            owner, table = getattr(owner, part), table[part]
        if (
            name.endswith(": absent")
            and table.get(key) is not None
            and getattr(type(owner), key, None) == table.get(key)
        ):
            usual |= change
        elif not name.endswith(": absent") or table.get(key) is not None:
            yield name, change
        else:
            usual |= change
    yield "defaults: absent", usual
