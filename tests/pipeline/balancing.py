"""Layer files for the tests of `balance`, and the reference scorer."""

import json
import runpy

import pytest
from support import ROOT, shared, write

HEAD = {"name": "head", "type": "HEAD", "nb_layer": 1, "time": 1, "memory_parameter": 300}
TAIL = {"name": "tail", "type": "TAIL", "nb_layer": 1, "time": 9, "memory_parameter": 500}
BODY = {
    "name": "block",
    "type": "BODY",
    "nb_layer": 12,
    "time": 5,
    "memory_parameter": 200,
    "memory_activation": 100,
    "memory_select_rec": 70,
    "memory_select_comm": 60,
    "memory_both_comm_select": 35,
    "memory_recompute": 10,
}
RUN = {"stages": 3, "interleave": 1, "micro_batches": 6, "memory_limit": 1800, "schedule": "1f1b"}

INSTANCES = sorted(path.name for path in (ROOT.parent / "shared/pipeline/instances").glob("*.json")) or [
    pytest.param("", marks=pytest.mark.skip("needs ../shared/pipeline/instances"))
]


def instance(*bodies, **run):
    """Each body is given by its changes to BODY; None removes a key."""
    entries = [{k: v for k, v in (BODY | body).items() if v is not None} for body in bodies or [{}]]
    return {
        "layers_description": [HEAD, *entries, TAIL],
        "run": {k: v for k, v in (RUN | run).items() if v is not None},
    }


def saved(data, name="layers.json"):
    return write(name, json.dumps(data))


def layers(*bodies, **run):
    return saved(instance(*bodies, **run))


def reference():
    """evaluate(instance, plan)"""
    return runpy.run_path(str(shared("pipeline/evaluate.py")))["evaluate"]
