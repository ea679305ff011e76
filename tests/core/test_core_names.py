"""The core names no trainer, engine, model or adapter library. Those are for plugins to know."""

import re
import subprocess

from support import BUILD, ROOT

LIBRARIES = "huggingface, hugging face, transformers, diffusers, peft, lora, timm"
TRAINERS = "megatron, deepspeed, mindformers, torchtitan, nanotron, nemo, verl, lightning, swissarmy, unsloth"
ENGINES = "vllm, sglang, tensorrt, onnx, gguf"
# A family's name without its version, such as `qwen` for qwen3_moe. Shorter ones turn up by chance.
MODELS = {re.match("[a-z]*", path.stem)[0] for path in (ROOT / "plugins/families").glob("*.toml")} | {"gpt2"}
WORDS = {*f"{LIBRARIES}, {TRAINERS}, {ENGINES}".split(", "), *(name for name in MODELS if len(name) > 3)}
NAMED = re.compile(rf"(?<![a-z])({'|'.join(sorted(WORDS))})(?![a-z])", re.I)
# Comments and characters are matched only to be passed over.
TOKENS = re.compile(r"""//.*|/\*(?s:.*?)\*/|(?<!\w)'(?:\\.|[^'\\])+'|(R"(\w*)\((?s:.*?)\)\2"|"(?:\\.|[^"\\])*")""")


def strings_in(source):
    return [text for text, _ in TOKENS.findall(source) if text]


def test_the_search_finds_names_in_strings_only():
    source = """f('"', 1'000, "a Llama3"); // as "Megatron" does\nx = R"(say "vllm")"; y = "exploration";"""
    assert [name for text in strings_in(source) for name in NAMED.findall(text)] == ["Llama", "vllm"]


def test_the_sources_strings():
    found = [
        (str(path.relative_to(ROOT)), text)
        for folder in ("core", "include")
        for path in sorted((ROOT / folder).rglob("*.[ch]pp"))
        for text in strings_in(path.read_text())
        if NAMED.search(text)
    ]
    assert found == []


def test_the_keys_that_the_host_reads_come_from_the_conventions():
    keys = re.compile(r"\b(model_type|torch_dtype|quantization_config|quant_method|peft_type|vocab_size)\b")
    sources = [path for folder in ("model", "plan") for path in sorted((ROOT / "core" / folder).glob("*.[ch]pp"))]
    assert len(sources) > 20
    assert [(path.name, text) for path in sources for text in strings_in(path.read_text()) if keys.search(text)] == []


def test_the_built_librarys_strings_and_symbols():
    library = BUILD / "libshardwright.so.2"
    text = subprocess.check_output(["readelf", "-p", ".rodata", library], text=True, errors="replace")
    text += subprocess.check_output(["nm", "-C", library], text=True)
    assert "no loaded plugin has" in text and "shardwright::Registry" in text
    assert [line for line in text.replace(str(ROOT), "").splitlines() if NAMED.search(line)] == []
