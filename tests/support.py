"""Running the command, and reading and writing checkpoints with numpy alone, independently of the product."""

import functools
import json
import os
import re
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import xxhash

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / os.environ.get("SHARDWRIGHT_TEST_BUILD", "build")
SHARDWRIGHT = BUILD / "shardwright"
DATA = ROOT / "tests/data"
os.environ["SHARDWRIGHT_LIBRARY"] = str(BUILD / "libshardwright.so.2")
SANITIZED = bool(os.environ.get("SHARDWRIGHT_TEST_SANITIZER"))

# No test may reach AWS, or use the developer's keys. An endpoint that is no address is refused before any request.
# A process that a test starts keeps what the test gave it.
if os.environ.get("SHARDWRIGHT_TEST_WITHOUT_AWS") is None:
    for variable in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[variable]
    os.environ.update(
        SHARDWRIGHT_TEST_WITHOUT_AWS="1",
        AWS_ENDPOINT_URL="none in tests",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
    )

# numpy has no bf16, so its bits travel as uint16.
DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4", "U8": "u1", "BOOL": "?"}


IS_QUICK = not (os.environ.get("SHARDWRIGHT_TEST_PEERS") or SANITIZED)


def one_in(step, cases):
    """As parameters. The others wait for `./dev test --peers`, which keeps the quick run under five minutes."""
    later = pytest.mark.skipif(IS_QUICK, reason="slow: ./dev test --peers")
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=[later] * (number % step > 0)) for number, row in enumerate(rows)]


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}")
    return path


def sw(*arguments, status=0, env=None, before=None, stdin=None):
    """Runs shardwright and insists on the exit status. `before` is shell text to run first, such as a ulimit."""
    command = [str(SHARDWRIGHT), *map(str, arguments)]
    if before:
        command = ["bash", "-c", f'{before} && exec "$@"', "-", *command]
    environment = {**os.environ, **(env or {})}
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", env=environment, input=stdin, timeout=300
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def sw_json(*arguments, **options):
    return json.loads(sw(*arguments, "--json", **options).stdout)


def refused(*arguments, says, **options):
    """The command must fail with an error that holds each of the phrases."""
    message = sw(*arguments, status=2, **options).stderr
    for phrase in says:
        assert phrase in message, message
    if arguments:
        require_usable_advice(arguments[0], message)
    return message


@functools.cache
def flags_of(command):
    return frozenset(re.findall(r"--[a-z-]+", sw(command, "--help").stdout))


def require_usable_advice(command, message):
    """A remedy may name a flag for reading or writing models only if this command takes it, or with another command."""
    advice = re.sub(r"`[a-z]+ [^`]*`|`?shardwright [^;\n]*", "", message.partition("works:")[2])
    named = set(re.findall(r"(?<![\w-])--[a-z-]+", advice)) & (flags_of("split") | flags_of("verify"))
    assert not named or named <= flags_of(command), f"`{command}` cannot follow this advice: {message}"


def write(path, text):
    Path(path).write_text(text)
    return Path(path)


def save_raw(path, entries, metadata=None):
    """entries: name -> (dtype, shape, bytes)"""
    header, data = ({"__metadata__": metadata} if metadata else {}), bytearray()
    for name, (dtype, shape, raw) in entries.items():
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)
    return Path(path)


def save(path, tensors, metadata=None):
    names = {np.dtype(code): name for name, code in DTYPES.items()}
    return save_raw(path, {k: (names[v.dtype], v.shape, v.tobytes()) for k, v in tensors.items()}, metadata)


def header_of(path):
    """The header, and where the data starts."""
    with open(path, "rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        return json.loads(file.read(length)), 8 + length


def load_raw(path):
    header, start = header_of(path)
    header.pop("__metadata__", None)
    data = Path(path).read_bytes()[start:]
    assert sum(e["data_offsets"][1] - e["data_offsets"][0] for e in header.values()) == len(data)
    return {k: (e["dtype"], tuple(e["shape"]), data[slice(*e["data_offsets"])]) for k, e in header.items()}


def load(path):
    return {k: np.frombuffer(raw, DTYPES[dtype]).reshape(shape) for k, (dtype, shape, raw) in load_raw(path).items()}


def all_raw(folder):
    tensors = {}
    for path in Path(folder).glob("*.safetensors"):
        assert not tensors.keys() & load_raw(path).keys()
        tensors |= load_raw(path)
    return tensors


def ranks(folder):
    return [load(path) for path in sorted(Path(folder).glob("rank-*.safetensors"))]


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def flip(path, offset, mask=0x01):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= mask
    Path(path).write_bytes(data)


def offset_of(path, tensor):
    header, start = header_of(path)
    return start + header[tensor]["data_offsets"][0]


def same(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()


def distinct(shapes):
    """f32 tensors in which no value occurs twice."""
    tensors, start = {}, 0
    for name, shape in shapes.items():
        size = int(np.prod(shape))
        tensors[name] = np.arange(start, start + size, dtype=np.float32).reshape(shape)
        start += size
    return tensors


def llama(folder="model", *, layers=2, hidden=32, heads=4, kv_heads=2, head_dim=8, width=64, vocab=64, tied=False,
          bias=False, change=None, **config):  # fmt: skip
    """Writes a Llama with a distinct value in every element, and returns its tensors. `change` may edit them first."""
    shapes = {"model.embed_tokens.weight": (vocab, hidden), "model.norm.weight": (hidden,)}
    if not tied:
        shapes["lm_head.weight"] = (vocab, hidden)
    q, kv = heads * head_dim, kv_heads * head_dim
    linears = {"self_attn.q_proj": (q, hidden), "self_attn.k_proj": (kv, hidden), "self_attn.v_proj": (kv, hidden),
               "self_attn.o_proj": (hidden, q), "mlp.gate_proj": (width, hidden), "mlp.up_proj": (width, hidden),
               "mlp.down_proj": (hidden, width)}  # fmt: skip
    for layer in range(layers):
        for name, shape in linears.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
            if bias:
                shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
        for name in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"model.layers.{layer}.{name}.weight"] = (hidden,)
    tensors = distinct(shapes)
    if change:
        change(tensors)
    save(Path(folder) / "model.safetensors", tensors)
    sizes = {"model_type": "llama", "torch_dtype": "float32", "num_hidden_layers": layers, "hidden_size": hidden,
             "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim, "vocab_size": vocab,
             "intermediate_size": width, "tie_word_embeddings": tied,
             "attention_bias": bias, "mlp_bias": bias}  # fmt: skip
    write(Path(folder) / "config.json", json.dumps(sizes | config))
    return tensors


def merges_to(folder, source="model"):
    sw("merge", folder, "-o", "merged", "--force", "--no-sync")
    return all_raw("merged") == all_raw(source)


def checksum(data):
    """As docs/native-format.md defines it."""
    blocks = (xxhash.xxh3_64_intdigest(data[at : at + 4096], seed=at // 4096) for at in range(0, len(data), 4096))
    return f"{sum(blocks) % 2**64:016x}"


def plant(path, changes):
    """Replaces shards in a rank file and makes its checksums valid again, as a faulty writer would have."""
    header, start = header_of(path)
    data = Path(path).read_bytes()
    text, body = data[8:start], bytearray(data[start:])
    shards = json.loads(header["__metadata__"]["shardwright"])["shards"]
    for name, values in changes.items():
        raw = values.tobytes()
        body[slice(*header[name]["data_offsets"])] = raw
        at = text.index(shards[name]["checksum"].encode(), text.index(f'\\"{name}\\":{{\\"ranges'.encode()))
        text = text[:at] + checksum(raw).encode() + text[at + 16 :]
    text = text.replace(header["__metadata__"]["checksum"].encode(), b"0" * 16, 1)
    Path(path).write_bytes(data[:8] + text.replace(b"0" * 16, checksum(text).encode(), 1) + body)


def logits(model, ids, *flags):
    save("ids.safetensors", {"input_ids": ids})
    sw("forward", model, *flags, "--input", "ids.safetensors", "-o", "result.safetensors", "--force", "--no-sync")
    return load("result.safetensors")["logits"]


def matches_reference(name, model, *flags):
    """Whether the logits are within 1e-4 of those that transformers gave for the small model `name`."""
    reference = load(DATA / name / "expected/reference.safetensors")
    return np.abs(logits(model, reference["input_ids"], *flags) - reference["logits"]).max() < 1e-4


def distance(model, original, *flags):
    """The largest difference between what `model` computes and the reference that lies with `original`."""
    file = Path(original) / "expected/reference.safetensors"
    sw("forward", model, *flags, "--input", file, "-o", "result.safetensors", "--force", "--no-sync")
    ((name, result),) = load("result.safetensors").items()
    return np.abs(result - load(file)[name]).max()
