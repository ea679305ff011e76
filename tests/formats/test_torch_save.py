"""torch.save files: views, nested states, names, and pickles that are only data."""

import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from archives import Storage, View, tensor, torch_save, write_zip
from judging import KEPT, copy_of, kept_and_fresh, merged, written_by
from support import all_raw, load, load_raw, refused, same, sw, sw_json, write

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.mark.parametrize("name", ["state_dict.pt", "training_state.pt", "dcp_classic", "dcp_nested", "dcp_safetensors"])
def test_views_shared_storage_and_odd_dtypes(name):
    assert merged(KEPT / "samples" / name)[0] == load_raw(KEPT / "samples/truth.safetensors")


@kept_and_fresh
def test_files_with_an_index(age):
    folder = written_by("torch", age)
    assert merged(folder / "bin")[0] == all_raw(folder / "trained")
    assert sorted(os.listdir("merged")) == ["config.json", "model.safetensors"]
    sw("verify", folder / "bin", "--tp", 2, "--against", folder / "trained")


def test_a_missing_file_of_an_index_is_named():
    (copy_of(written_by("torch") / "bin") / "pytorch_model-00002-of-00002.bin").unlink()
    refused("merge", "copy", "-o", "out", says=["model.layers.0.", "pytorch_model-00002-of-00002.bin", "missing"])


@kept_and_fresh
def test_wrappers_are_stripped_and_a_flag_chooses_the_state(age):
    folder = written_by("torch", age)
    tensors, notes = merged(folder / "nested.pt")
    assert tensors == all_raw(folder / "trained")
    for phrase in ("`module.`", "`_orig_mod.`", "`_checkpoint_wrapped_module.`", "training state", "ema"):
        assert phrase in notes
    merged(folder / "nested.pt", "--state", "ema")
    for name, values in load(folder / "trained/model.safetensors").items():
        assert same(load("merged/model.safetensors")[name], 2 * values)
    refused("inspect", folder / "nested.pt", "--state", "emma", says=["no state `emma`", "did you mean `ema`"])


def test_several_states_need_a_choice():
    torch_save("gan.pt", {"generator": {"a.weight": tensor(VALUES)}, "critic": {"a.weight": tensor(-VALUES)}})
    refused("merge", "gan.pt", "-o", "out", says=["several states", "--state", "critic, generator"])
    merged("gan.pt", "--state", "critic")
    assert same(load("merged/model.safetensors")["a.weight"], -VALUES)


def test_a_flat_name_that_starts_with_model_is_no_state():
    torch_save("flat.pt", {"model.a.weight": tensor(VALUES), "epoch": 3})
    assert list(merged("flat.pt")[0]) == ["model.a.weight"]


def test_wrappers_stay_if_names_would_meet():
    torch_save("x.pt", {"module.a.weight": tensor(VALUES), "a.weight": tensor(VALUES)})
    assert merged("x.pt")[0].keys() == {"module.a.weight", "a.weight"}


def test_a_job_renames_tensors_and_their_moments():
    state = {"model": {"net.block.0.w": tensor(VALUES), "net.head.w": tensor(VALUES)},
             "optimizer": {"state": {"net.block.0.w": {"exp_avg": tensor(-VALUES)}}}}  # fmt: skip
    torch_save("x.pt", state)
    job = 'model = "x.pt"\nsteps = ["split", "check"]\noutput.path = "out"\n'
    rules = '[[rename]]\nfrom = "net.**"\nto = "**"\n[[rename]]\nfrom = "block.*.w"\nto = "layers.*.weight"\n'
    sw("run", write("job.toml", job + rules))
    assert set(load("out/rank-00000.safetensors")) == {
        "layers.0.weight",
        "head.w",
        "optimizer.state.layers.0.weight.exp_avg",
    }
    idle = write("idle.toml", job + '[[rename]]\nfrom = "nett.**"\nto = "**"\n')
    refused("run", idle, "--force", says=["no tensor's name matches", "idle.toml:5", "net.head.w"])
    clash = write("clash.toml", job + '[[rename]]\nfrom = "**.w"\nto = "w"\n')
    refused("run", clash, "--force", says=["two tensors would have the name w"])


def test_the_latest_of_several_steps():
    for step in (9, 10):
        torch_save(f"run/checkpoint-{step}/pytorch_model.bin", {"a.weight": tensor(VALUES + step)})
        torch_save(f"files/step_{step}.pt", {"a.weight": tensor(VALUES + step)})
    for folder, latest in (("run", "checkpoint-10"), ("files", "step_10.pt")):
        assert f"{latest}, the latest step" in merged(folder)[1]
        assert same(load("merged/model.safetensors")["a.weight"], VALUES + 10)
    write("run/latest", "checkpoint-9\n")
    assert "checkpoint-9" in merged("run")[1]
    write("run/latest", "../files")
    refused("inspect", "run", says=["run/latest", "not there"])


class Trap:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_nothing_is_executed_and_the_unknown_is_stepped_over(protocol):
    loop = {}
    loop["self"] = loop
    odd = [Trap(), {1, 2}, frozenset("a"), b"\xff" * 300, bytearray(3), 2**90, -(2**40), 1.5j, np.ones(3), range(3)]
    torch_save(
        "x.pt", {"odd": odd, "loop": loop, "trap": Trap(), (1, 2): None, "model": {"a.w": tensor(VALUES)}}, protocol
    )
    assert list(merged("x.pt")[0]) == ["a.w"]
    sw("split", "x.pt", "--format", "dcp", "-o", "dcp")
    assert not Path("executed").exists()


def test_a_flood_of_values_does_not_stop_a_merge():
    torch_save("x.pt", {"vocabulary": {str(n): "x" * (1 << 20) for n in range(40)}, "model": {"a.w": tensor(VALUES)}})
    assert list(merged("x.pt")[0]) == ["a.w"]
    refused("split", "x.pt", "--format", "dcp", "-o", "out", says=["32 MiB", "--weights-only"])


def test_any_strides():
    storage = Storage(np.arange(60))
    views = {"permuted": (3, (2, 3, 4), (1, 8, 2)), "expanded": (5, (3, 4), (0, 2)), "empty": (60, (0, 4), (4, 1))}
    torch_save("x.pt", {name: View(storage, *view) for name, view in views.items()})
    merged("x.pt")
    for name, (offset, shape, strides) in views.items():
        expected = np.lib.stride_tricks.as_strided(storage.values[offset:], shape, [4 * s for s in strides])
        assert same(load("merged/model.safetensors")[name], expected)


def test_a_large_transposed_tensor():
    values = np.arange(1100 * 1300, dtype=np.float32).reshape(1100, 1300)
    torch_save("x.pt", {"t": View(Storage(values), 0, (1300, 1100), (1, 1300))})
    merged("x.pt")
    assert same(load("merged/model.safetensors")["t"], values.T)


def test_zip64_beyond_4_gib():
    """The records start after a hole of 5 GiB, so their offsets need the wide fields."""
    torch_save("small.pt", {"a": tensor(VALUES)})
    with open("large.pt", "wb") as file, zipfile.ZipFile("small.pt") as small:
        file.write(b"PK\3\4")
        file.seek(5 << 30)
        with zipfile.ZipFile(file, "w") as large:
            for name in small.namelist():
                with large.open(name, "w", force_zip64=True) as record:
                    record.write(small.read(name))
    merged("large.pt")
    assert same(load("merged/model.safetensors")["a"], VALUES)


def unfolding():
    value = {"x": 1}
    for _ in range(40):
        value = {"a": value, "b": value}
    return value


@pytest.mark.parametrize(
    ("pickled", "says"),
    [
        (b"\x80\x02}", "ends too soon"),
        (b"\x80\x02R.", "empty stack"),
        (b"\x80\x02h\x05.", "never made"),
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "memo slot"),
        (b"\x80\x04\x8d" + b"\xff" * 8, "ends too soon"),
        (b"\x80\x02" + b"(" * 2_000_000, "nests too deep"),
        (b"\x80\x02" + b"}X\x01\0\0\0a" * 100 + b"N" + b"s" * 100 + b".", "nests deeper than 64"),
        (b"(dp0\n.", "protocols 2 to 5"),
        (pickle.dumps([1], 2), "no state dict"),
        (pickle.dumps(unfolding(), 2), "more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_pickles_are_refused(pickled, says):
    refused("inspect", write_zip("x.pt", pickled), says=["x.pt", says])


@pytest.mark.parametrize(
    ("view", "says"),
    [((20, (2, 3), (3, 1)), "past the end of its storage"), ((0, (2**40, 2**40), (0, 0)), "overflows"),
     ((0, (2, 3), (-3, 1)), "negative"), ((0, (2, 3), (1,)), "bad strides")],
)  # fmt: skip
def test_views_must_stay_in_their_storage(view, says):
    torch_save("x.pt", {"a.w": View(Storage(VALUES), *view)})
    refused("merge", "x.pt", "-o", "out", says=["a.w", "x.pt", says])


def test_files_that_are_no_plain_zip():
    whole = Path(torch_save("whole.pt", {"a": tensor(VALUES)})).read_bytes()
    cases = {"truncated": whole[:-30],
             "before version 1.6": b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.",
             "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n", "not the zip": b""}  # fmt: skip
    for says, content in cases.items():
        Path("x.pt").write_bytes(content)
        refused("inspect", "x.pt", says=["x.pt", says])
    torch_save("x.pt", {"a": tensor(VALUES)}, compression=zipfile.ZIP_DEFLATED)
    refused("inspect", "x.pt", says=["compressed"])
    assert sw_json("inspect", "whole.pt")["parameters"] == 24
