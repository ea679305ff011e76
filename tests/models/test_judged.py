"""The chief model types, against transformers itself: tiny and in every way, and at full size by their counts."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
from kept import FOLDER
from required import REQUIRED
from support import sw_json

pytestmark = pytest.mark.usefixtures("peers")

# transformers has no defaults for these.
INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
UNSET = {"deepseek_v2": {"num_experts_per_tok": 6}, "qwen4_exp": {"text_config": INDEXER}}


@pytest.fixture(scope="module")
def verdicts(peers):
    command = [sys.executable, Path(__file__).with_name("judge.py"), "--no-live", *REQUIRED]
    done = subprocess.run(command, capture_output=True, text=True)
    assert re.search(r"^\d+ passed, \d+ failed$", done.stdout, re.MULTILINE), done.stdout + done.stderr
    return {text.partition(":")[0]: text for text in re.split(r"\n(?=\S)", done.stdout)}


@pytest.mark.parametrize("model_type", REQUIRED)
def test_the_judge_passes_it(verdicts, model_type):
    assert verdicts[model_type].startswith(f"{model_type}: passes"), verdicts[model_type]


@pytest.mark.parametrize("model_type", REQUIRED)
def test_its_default_size_is_counted_and_priced(model_type):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **UNSET.get(model_type, {}))
    config.architectures = json.loads((FOLDER / f"{model_type}.json").read_text())["config"]["architectures"]
    config.save_pretrained("model")
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    tensors = {
        id(tensor): (name, tensor.numel()) for name, tensor in reversed(model.state_dict(keep_vars=True).items())
    }
    is_tower = re.compile(r"visual|vision|audio|projector").search
    theirs = sum(size for name, size in tensors.values() if not is_tower(name))
    listed = sw_json("inspect", "model")["tensors"]
    assert sum(math.prod(tensor["shape"]) for tensor in listed if not is_tower(tensor["name"])) == theirs

    cluster = ("--gpu", "B200", "--gpus", 256, "--seq", 2048, "--global-batch", 256)
    assert sw_json("search", "model", *cluster)["layouts"]
