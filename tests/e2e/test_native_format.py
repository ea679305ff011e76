"""The native format as its page describes it, and as torch and transformers read it."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
from support import DATA, ROOT, all_raw, checksum, header_of, llama, load, load_raw, same, sw, write


def test_checksums_are_as_documented():
    sw("split", DATA / "gpt2", "--tp", 2, "-o", "out")
    text = Path("out/shardwright.json").read_bytes()
    manifest = json.loads(text)
    assert manifest["checksum"] == checksum(text.replace(manifest["checksum"].encode(), b"0" * 16, 1))
    assert manifest["side_files"]["config.json"]["checksum"] == checksum(Path("out/config.json").read_bytes())
    path = Path("out/rank-00001.safetensors")
    header, start = header_of(path)
    seal = header["__metadata__"]["checksum"]
    assert seal == checksum(path.read_bytes()[8:start].replace(seal.encode(), b"0" * 16, 1))
    shards = json.loads(header["__metadata__"]["shardwright"])["shards"]
    assert {name: checksum(raw) for name, (_, _, raw) in load_raw(path).items()} == {
        k: v["checksum"] for k, v in shards.items()
    }


def test_the_script_in_the_manual_merges_a_folder(monkeypatch):
    script = re.search(r"```python\n(.*?)```", (ROOT / "docs/native-format.md").read_text(), re.S)[1]
    sw("split", DATA / "gpt2", "--tp", 3, "--pp", 2, "--fsdp", 2, "-o", "out")
    monkeypatch.setattr(sys, "argv", ["merge.py", "out"])
    merged = runpy.run_path(str(write("merge.py", script)))["whole"]
    assert {k: v.tobytes() for k, v in merged.items()} == {k: raw for k, (_, _, raw) in all_raw(DATA / "gpt2").items()}


def test_only_boxes_get_dcp_offsets():
    assert "strided" in sw("split", DATA / "gpt2", "--tp", 2, "-o", "out").stderr
    boxes = json.loads(header_of("out/rank-00001.safetensors")[0]["__metadata__"]["DCP_SHARDING_INFO"])
    assert boxes["transformer.h.0.mlp.c_fc.weight"] == {"saved_offsets": [0, 128]}
    assert "transformer.h.0.attn.c_attn.weight" not in boxes


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torchs_dcp_reader_loads_a_folder_of_boxes(peers):
    import torch
    import torch.distributed.checkpoint as dcp

    whole = llama(vocab=5)
    sw("split", "model", "--tp", 4, "--pp", 2, "--fsdp", 3, "-o", "out")
    state = {name: torch.zeros(tensor.shape) for name, tensor in whole.items()}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader("out"), no_dist=True)
    assert all(same(state[name].numpy(), tensor) for name, tensor in whole.items())


def test_real_gpt2_round_trip(gpt2):
    import torch
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    sw("split", gpt2, "--tp", 4, "--pp", 2, "-o", "out/gpt2")
    sw("reshard", "out/gpt2", "--tp", 3, "-o", "out/gpt2-tp3")
    sw("merge", "out/gpt2-tp3", "-o", "out/whole")
    original = load(hf_hub_download(gpt2, "model.safetensors"))
    merged = load("out/whole/model.safetensors")
    assert merged.keys() == original.keys()
    assert all(same(merged[name], tensor) for name, tensor in original.items())
    ids = AutoTokenizer.from_pretrained("out/whole")("The capital of France is", return_tensors="pt").input_ids
    ours, theirs = (AutoModelForCausalLM.from_pretrained(name)(ids).logits for name in ("out/whole", gpt2))
    torch.testing.assert_close(ours, theirs)
