"""`forward --prompt`. With the peers, transformers judges it; without, a stand-in for `tokenizers` has ids as words."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import BUILD, DATA, ROOT, SANITIZED, load, refused, save, sw, sw_json, write

STAND_IN = """
import json, types
AddedToken = pre_tokenizers = None
class Tokenizer:
    from_str = classmethod(lambda cls, text: cls(json.loads(text).get("first", [])))
    no_truncation = no_padding = lambda self: None
    def __init__(self, first): self.first = first
    def encode(self, text): return types.SimpleNamespace(ids=self.first + [int(word) for word in text.split()])
    def decode(self, ids): return " ".join(map(str, ids))
"""
PROMPTS = [
    "The ranks agree",
    'say "it\'s"\n\tso\\n',
    "--json",
    "-",
    "[a,b]",
    "{}",
    "Größe 世界 🙂",
    " 12345  ",
    "a</s>b",
]


@pytest.fixture(autouse=True)
def this_python(monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_PYTHON", sys.executable)


def package(text, monkeypatch):
    Path("packages").mkdir()
    write("packages/tokenizers.py", text)
    monkeypatch.setenv("PYTHONPATH", f"{Path('packages').resolve()}:{ROOT / 'core/api/python'}")


@pytest.fixture
def following(monkeypatch):
    """Makes `model`, and returns the six ids that follow 5, 17 and 3 when those come from a file."""
    package(STAND_IN, monkeypatch)
    shutil.copytree(DATA / "llama", "model", ignore=shutil.ignore_patterns("expected"))
    write("model/tokenizer.json", "{}")
    write("model/config.json", json.dumps(json.loads(Path("model/config.json").read_text()) | {"eos_token_id": 0}))
    save("ids.safetensors", {"input_ids": np.array([[5, 17, 3]])})
    sw("forward", "model", "--input", "ids.safetensors", "--generate", 6, "-o", "all.safetensors", "--no-sync")
    return load("all.safetensors")["output_ids"][0, 3:].tolist()


def generated(model, *flags, prompt="5 17 3"):
    return sw_json("forward", model, *flags, "--prompt", prompt, "--generate", 6)


def test_it_prints_the_text_and_stops_at_an_end_token(following):
    assert len(set(following[:4])) == 4
    printed = sw("forward", "model", "--prompt=5 17 3", "--generate", 6).stdout
    assert printed == " ".join(map(str, [5, 17, 3, *following])) + "\n"
    assert generated("model", "--set", f"eos_token_id={following[0]}")["generated_ids"] == following[:1]

    write("model/generation_config.json", json.dumps({"eos_token_id": [130, following[2]], "num_beams": 4}))
    sw("split", "model", "--tp", 2, "--pp", 2, "-o", "ranks", "--no-sync")
    result = generated("ranks", "--set", f"eos_token_id={following[0]}", "-o", "out.safetensors", "--no-sync")
    assert result["ended"] and result["completion"].split() == list(map(str, following[:3]))
    assert "num_beams" in result["notes"][-1]
    assert load("out.safetensors")["output_ids"].tolist() == [[5, 17, 3, *following[:3]]]
    # Ids from a file go on past it.
    sw("forward", "model", "--input", "ids.safetensors", "--generate", 6, "-o", "more.safetensors", "--no-sync")
    assert load("more.safetensors")["output_ids"][0, 3:].tolist() == following


def test_whose_tokenizer_it_takes(following):
    shutil.copytree(DATA / "llama_lora", "lora")
    assert generated(DATA / "llama", "--base", "model")["prompt_ids"] == [5, 17, 3]
    assert generated("model", "--adapter", "lora")["prompt_ids"] == [5, 17, 3]
    write("lora/tokenizer.json", '{"first": [9]}')
    assert generated("model", "--adapter", "lora")["prompt_ids"] == [9, 5, 17, 3]
    assert generated("lora", "--base", "model")["prompt_ids"] == [9, 5, 17, 3]


@pytest.mark.skipif(SANITIZED, reason="Python is not built with sanitizers")
def test_from_a_job_file_and_from_python(following, monkeypatch):
    write("job.toml", 'model = "model"\nprompt = "5 17 3"\ngenerate = 6\nsteps = ["forward"]\n')
    # Nothing is imported from the current folder.
    write("tokenizers.py", "raise SystemExit(1)")
    assert sw_json("run", "job.toml")["steps"][0]["result"]["generated_ids"] == following
    os.remove("tokenizers.py")
    monkeypatch.delenv("SHARDWRIGHT_PYTHON")
    script = "import shardwright; print(shardwright.forward('model', prompt='5 17 3', generate=6)['text'])"
    for words in (["-c", script], ["-m", "shardwright", "forward", "--config", "job.toml"]):
        printed = subprocess.check_output([sys.executable, *words], text=True)
        assert printed.split() == list(map(str, [5, 17, 3, *following]))


@pytest.mark.skipif(SANITIZED or not shutil.which("mpirun") or not (BUILD / "plugins/runtimes/mpi.so").exists(),
                    reason="needs Open MPI")  # fmt: skip
def test_all_processes_stop_at_the_end_token(following):
    from e2e.test_mpi import mpirun

    flags = ["--tp", 2, "--set", f"eos_token_id={following[1]}", "--prompt", "5 17 3", "--generate", 6]
    assert mpirun(2, "forward", "model", *flags).stdout.split() == list(map(str, [5, 17, 3, *following[:2]]))


def test_refusals(following):
    assert generated("model", prompt="")["prompt_ids"] == [1]
    run = ["forward", "model", "--generate", 2, "--prompt"]
    refused(*run, "", "--set", "bos_token_id=null", says=["has no tokens"])
    refused(*run, "131", says=["131", "outside the vocabulary"])
    refused(*run, "word", says=["cannot use the model's tokenizer"])
    refused(*run, os.fsdecode(b"\xff"), says=["not UTF-8"])
    refused(*run, "1", "--input", "ids.safetensors", says=["both"])
    refused(*run, "1", env={"SHARDWRIGHT_PYTHON": "./absent"}, says=["`tokenizers`", "cannot start ./absent"])
    refused("forward", "model", "--prompt", "1", says=["--generate N"])
    refused("forward", DATA / "llama", "--generate", 2, "--prompt", "1", says=["no tokenizer.json", "--base"])


def test_without_the_package(monkeypatch):
    package("raise ImportError('it is not there')", monkeypatch)
    refused("forward", DATA / "llama", "--prompt", "a", "--generate", 1, says=["pip install tokenizers", "--input"])


def by_transformers(model, tokenizer, prompt, tokens):
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    made = model.generate(ids if ids.numel() else None, max_new_tokens=tokens, do_sample=False)[0].tolist()
    return made, tokenizer.decode(made, skip_special_tokens=True)


def ours(model, prompt, tokens, *flags):
    result = sw_json("forward", model, *flags, "--prompt", prompt, "--generate", tokens)
    return result["prompt_ids"] + result["generated_ids"], result["text"]


def small_tokenizer(kind):
    """Writes the files of a byte-level tokenizer, or of one like Llama 2's as it was first converted."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    if kind == "bytes":
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(left=1)])
        settings |= {"tokenizer_class": "LlamaTokenizer", "legacy": False}
    trainer = trainers.BpeTrainer(vocab_size=90, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator(PROMPTS, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=40)
    tokenizer.save("model/tokenizer.json")
    write("model/tokenizer_config.json", json.dumps(settings))


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_small_model_gives_transformers_text(peers, kind):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    shutil.copytree(DATA / "llama", "model", ignore=shutil.ignore_patterns("expected"))
    small_tokenizer(kind)
    generation = {"eos_token_id": list(range(2, 131, 9)), "repetition_penalty": 1.3, "do_sample": True}
    write("model/generation_config.json", json.dumps(generation))
    model = AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained("model")
    for prompt in [*PROMPTS, "", "a<pad>"]:
        assert ours("model", prompt, 12, "--tp", 2) == by_transformers(model, tokenizer, prompt, 12), prompt


@pytest.mark.parametrize(
    "name, prompt", [("gpt2", ""), ("smollm", "<|im_start|>user\nWhat is 12 + 30?<|im_end|>\n<|im_start|>assistant\n")]
)
def test_a_published_model_gives_transformers_text(request, name, prompt):
    name = request.getfixturevalue(name)
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert ours(name, prompt, 20) == by_transformers(model, AutoTokenizer.from_pretrained(name), prompt, 20)
