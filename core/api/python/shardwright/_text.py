"""Between text and ids, by the `tokenizers` package, set up as transformers would set it up.

The command line has a copy of this file and runs it alone, so it imports nothing of Shardwright's.
"""

import json
import sys
from collections.abc import Iterator
from typing import Any

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _added_tokens(files: dict[str, str], settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The tokens that the files beside tokenizer.json list, in the order in which they would get their ids."""
    listed = settings.get("added_tokens_decoder")
    if listed is None:
        settings = settings | json.loads(files.get("special_tokens_map.json", "{}"))
        listed = {
            number: {"content": text} for text, number in json.loads(files.get("added_tokens.json", "{}")).items()
        }
    named = [value for key, value in settings.items() if key.endswith("_token") and isinstance(value, (str, dict))]
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named += extra.values() if isinstance(extra, dict) else extra
    special = [{"content": token} if isinstance(token, str) else token for token in named]
    for token in [listed[number] for number in sorted(listed, key=int)] + special:
        yield token | {"special": True} if any(token["content"] == one["content"] for one in special) else token


def _has_old_prefix(description: dict[str, Any], settings: dict[str, Any]) -> bool:
    """Early conversions of Llama's tokenizer put a space after each special token, which transformers does not."""
    steps = (description.get("normalizer") or {}).get("normalizers", [])
    is_llama = str(settings.get("tokenizer_class")).startswith("LlamaTokenizer")
    return is_llama and any(step["type"] == "Prepend" for step in steps)


def _load(files: dict[str, str]) -> Any:
    from tokenizers import AddedToken, Tokenizer, pre_tokenizers

    description = json.loads(files["tokenizer.json"])
    settings = json.loads(files.get("tokenizer_config.json", "{}"))
    tokenizer = Tokenizer.from_str(files["tokenizer.json"])
    # A trainer's last batch leaves these in the file.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    if _has_old_prefix(description, settings):
        scheme = (
            "never" if settings.get("add_prefix_space") is False else "always" if settings.get("legacy") else "first"
        )
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    elif settings.get("add_prefix_space") and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        tokenizer.pre_tokenizer.add_prefix_space = True
    known = {token["content"] for token in description.get("added_tokens", [])}
    for token in _added_tokens(files, settings):
        if token["content"] not in known:
            known.add(token["content"])
            tokenizer.add_tokens([AddedToken(token["content"], **{key: token[key] for key in _FLAGS if key in token})])
    return tokenizer


def _reply(request: bytes) -> dict[str, Any]:
    try:
        import tokenizers  # noqa: F401
    except ImportError as problem:
        return {
            "error": "--prompt needs the Python package `tokenizers`",
            "cause": f"{sys.executable} cannot import it: {problem}",
            "works": f"`{sys.executable} -m pip install tokenizers`; or SHARDWRIGHT_PYTHON=PATH, to give the command "
            "a Python that has it; or --input FILE, with ids",
        }
    asked = json.loads(request)
    if "tokenizer.json" not in asked["files"]:
        return {
            "error": "the model has no tokenizer.json",
            "works": "--base MODEL, if the model has no tokenizer at all; or save its tokenizer again with "
            "transformers, which writes that file; or --input FILE, with ids",
        }
    try:
        tokenizer = _load(asked["files"])
        if "encode" in asked:
            return {"answer": tokenizer.encode(asked["encode"]).ids}
        return {"answer": [tokenizer.decode(ids) for ids in asked["decode"]]}
    except Exception as problem:  # The package raises nothing more particular.
        return {"error": "cannot use the model's tokenizer", "cause": f"{type(problem).__name__}: {problem}"}


def answer(request: bytes) -> bytes:
    """Both are JSON. The request has `files`, and a text to `encode` or lists of ids to `decode`."""
    return json.dumps(_reply(request)).encode()


if __name__ == "__main__":
    sys.stdout.buffer.write(answer(sys.stdin.buffer.read()))
