"""Past a limit comes a refusal that names it, in little memory. `./dev bench limits` times the same cases."""

import json
import shutil

import pytest
from hostile.excesses import CASES, measured, with_config
from support import DATA, SANITIZED

MOST_MIB = float("inf") if SANITIZED else 256


@pytest.mark.parametrize("name", CASES)
def test_past_a_limit(name, tmp_path):
    command, words = CASES[name]()
    status, message, peak_mib = measured(*command)
    shutil.rmtree(tmp_path)
    assert (status, words in message) == (2, True), message[:2000]
    assert len(message) < 2000
    assert peak_mib < MOST_MIB


@pytest.mark.parametrize("model", ["gemma3_text", "glm4_moe", "gpt2", "gpt_oss", "llama", "roberta"])
@pytest.mark.usefixtures("slow")
def test_no_size_that_a_config_claims_takes_memory(model):
    config = json.loads((DATA / model / "config.json").read_text())
    for key in (key for key, value in config.items() if type(value) is int and not key.endswith("_id")):
        for claim in (0, -1, 2**31, 2**45):
            status, message, peak_mib = measured(*with_config(model, **{key: claim}))
            assert status in (0, 2) and "out of memory" not in message, (key, claim, message)
            assert peak_mib < MOST_MIB, (key, claim)
