"""What the judge must be told of a model type, beyond what it can guess. The files in recipes/ hold these."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

ABSENT = "<absent>"


@dataclass
class Recipe:
    # Keys of the config, after shrinking. Dots lead into nested configs.
    config: dict = field(default_factory=dict)
    # The class to build, if not the one that AutoModelForCausalLM or AutoModelForImageTextToText would.
    architecture: str = ""
    attention: str = "eager"
    # Pattern of names -> a function of a tensor's random values, for those that need a range or must be integers.
    tensors: dict[str, Callable] = field(default_factory=dict)
    # Name -> a function of the config.json and a RandomState that gives the model's inputs. Ids alone serve without.
    inputs: dict[str, Callable] = field(default_factory=dict)
    # Name -> keys of config.json to change together, which must not be refused. A value may be ABSENT.
    variants: dict[str, dict] = field(default_factory=dict)
    # Key -> further values to try.
    values: dict[str, list] = field(default_factory=dict)
    # Pattern of changes -> the fault of transformers that keeps it from judging them.
    unjudged: dict[str, str] = field(default_factory=dict)
    # The collectives of one forward pass at tp 2, counted from the architecture and not from a plan.
    collectives: dict[str, int] = field(default_factory=dict)


def recipes():
    """By model type. Where a type has several classes to judge, the others are `type+anything`."""
    found = {}
    for path in sorted(Path(__file__).with_name("recipes").glob("*.py")):
        own = runpy.run_path(str(path))["RECIPES"]
        assert not own.keys() & found.keys(), f"{path.name} repeats {own.keys() & found.keys()}"
        found |= own
    return found


def changed(config, changes):
    """A copy of a config with some keys set or removed. Dots lead into nested tables."""
    config = dict(config)
    for path, value in changes.items():
        key, _, rest = path.partition(".")
        if rest:
            config[key] = changed(config.get(key) or {}, {rest: value})
        elif isinstance(value, str) and value == ABSENT:
            config.pop(key, None)
        else:
            config[key] = value
    return config
