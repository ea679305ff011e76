"""Headers are scanned, streamed and sifted where they have their usual form. Any other form must mean the same."""

import io
import json
import pickle
import struct
import sys
import types
from pathlib import Path
from unittest.mock import patch

import pytest
from hostile.excesses import measured
from support import SANITIZED, all_raw, checksum, distinct, flip, header_of, llama, merges_to, refused, save, sw

TINY = {"hidden": 8, "heads": 4, "kv_heads": 4, "head_dim": 2, "width": 8, "vocab": 8}
ENTRY = '"%s":{"dtype":"U8","shape":[2],"data_offsets":[%s]}'


def with_header(text, data):
    text = text.encode()
    Path("other.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    return "other.safetensors"


@pytest.mark.parametrize(
    "style", [{"separators": (",", ":")}, {}, {"indent": 1}, {"sort_keys": True}, {"ensure_ascii": False}]
)
@pytest.mark.parametrize("odd_name", ["c", 'é"}[\\'])
def test_every_style_of_json_reads_the_same(style, odd_name):
    notes = {"note": 'a, "b"} \\', "{": "}"}
    path = save("model/model.safetensors", distinct({"b": (2, 3), odd_name: (), "a": (2, 3), "none": (0, 2)}), notes)
    header, start = header_of(path)
    backwards = dict(reversed(header.items()))
    assert merges_to(with_header(json.dumps(backwards, **style), path.read_bytes()[start:]))
    assert header_of("merged/model.safetensors")[0]["__metadata__"].items() >= notes.items()


@pytest.mark.parametrize(
    ("second", "says"),
    [
        (ENTRY % ("a", "2,4"), "appears twice"),
        (ENTRY % ("b", "02,4"), "not valid JSON"),
        (ENTRY % ("b", "2,4.0"), "b: "),
        (ENTRY % ("b", "-2,0"), "do not span"),
        (ENTRY % ("b", "2,5"), "do not span"),
        (ENTRY % ("b", "0,2,4"), "do not span"),
        (ENTRY % ("b", f"{2**63 - 3},{2**63 - 1}"), "overflows"),
        (ENTRY % ("b\n", "2,4"), "not valid JSON"),
        (ENTRY % ("b", "2,4") + ",", "not valid JSON"),
        (ENTRY % ("b", "2,4") + "}", "not valid JSON"),
        (ENTRY % ("b", "2,4") + ',"__metadata__":{"a":1}', "__metadata__: "),
    ],
)
def test_an_entry_that_is_nearly_like_the_one_before(second, says):
    refused("inspect", with_header("{" + ENTRY % ("a", "0,2") + "," + second + "}", b"1234"), says=[says])


def test_native_headers_of_several_megabytes():
    save("model/model.safetensors", distinct({f"{'long.' * 60}{i}": (2 + i % 3, 4) for i in range(2500)}))
    sw("split", "model", "--fsdp", 2, "-o", "out", "--no-sync")
    rank = Path("out/rank-00001.safetensors")
    header, start = header_of(rank)
    seal = header["__metadata__"]["checksum"]
    assert start > 2 << 20
    assert checksum(rank.read_bytes()[8:start].replace(seal.encode(), b"0" * 16, 1)) == seal
    assert merges_to("out")
    # Nothing but the seal covers the offsets that are there for torch.
    flip(rank, rank.read_bytes().index(b'offsets\\":[', 1 << 19) + len(b'offsets\\":['))
    refused("merge", "out", "-o", "never", says=["its header's checksum fails"])


def pickle_again(path, protocol, change):
    """As Python writes the same objects: with a memo, and with dicts in batches of a thousand."""
    modules = {}

    def find_class(module, name):
        def make(cls, *arguments):
            made = object.__new__(cls)
            made.arguments = arguments
            return made

        members = {
            "__module__": module,
            "__new__": make,
            "__setstate__": lambda self, state: setattr(self, "state", state),
            "__reduce__": lambda self: (type(self), self.arguments, getattr(self, "state", None)),
        }
        return vars(modules.setdefault(module, types.SimpleNamespace())).setdefault(name, type(name, (), members))

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return getattr(modules.get(module), name, None) or find_class(module, name)

    metadata = Unpickler(io.BytesIO(path.read_bytes())).load()
    change(metadata.state)
    with patch.dict(sys.modules, modules):
        path.write_bytes(pickle.dumps(metadata, protocol))


def share_objects(state):
    """Later entries then refer to the parts of earlier ones."""
    firsts = {}
    for item in state["state_dict_metadata"].values():
        for key in ("properties", "size", "chunks"):
            item.state[key] = firsts.setdefault((key, item.state["size"].arguments), item.state[key])
    for index in state["storage_data"]:
        index.state["fqn"] = sys.intern(index.state["fqn"])
        index.state["offset"] = firsts.setdefault(index.state["offset"].arguments, index.state["offset"])


def put_places_first(state):
    state["state_dict_metadata"] = state.pop("state_dict_metadata")


@pytest.mark.parametrize(("protocol", "change"), [(4, len), (2, share_objects), (4, put_places_first)])
def test_dcp_metadata_from_pythons_pickler(protocol, change):
    save("model/model.safetensors", distinct({f"w{i}": (2 + i % 3, 2) for i in range(1001)}))
    sw("split", "model", "--fsdp", 2, "--format", "dcp", "-o", "out", "--no-sync")
    pickle_again(Path("out/.metadata"), protocol, change)
    assert merges_to("out")


@pytest.mark.skipif(SANITIZED, reason="a sanitizer's memory is its own")
@pytest.mark.parametrize("format", ["native", "dcp"])
def test_memory_for_a_hundred_thousand_pieces(format, slow):
    llama(layers=1400, **TINY)
    for command in (
        ("split", "model", "--fsdp", 8, "--format", format, "-o", "out"),
        ("merge", "out", "-o", "merged"),
    ):
        status, message, peak_mib = measured(*command, "--no-sync", "--threads", 2)
        assert (status, peak_mib < 150) == (0, True), (peak_mib, message)
    assert all_raw("merged") == all_raw("model")
