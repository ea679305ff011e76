"""Reading any part of a merged model, and the lazy tensors that an engine's loader is given."""

import ctypes
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import DATA, ROOT, SANITIZED, all_raw, flip, llama, load, offset_of, same, save_raw, sw, write

if SANITIZED:
    pytest.skip("Python is not built with sanitizers", allow_module_level=True)
import shardwright
from shardwright._engine_folder import folder_for

DOWN = "model.layers.0.mlp.down_proj.weight"
PACKAGE = str(ROOT / "core/api/python")
TORCH = DATA / "formats/torch"


def read_bytes():
    return int(Path("/proc/self/io").read_text().split()[1])


def raw(merged):
    return {k: (v.dtype, tuple(v.shape), merged.read(k).bytes().tobytes()) for k, v in merged.tensors.items()}


@pytest.mark.parametrize("flags", [[], ["--tp", 3, "--pp", 2], ["--fsdp", 3, "--format", "dcp"]])
def test_any_region_from_any_layout(flags):
    tensors = llama()
    if flags:
        sw("split", "model", *flags, "-o", "ranks", "--no-sync")
    merged = shardwright.Merged("ranks" if flags else "model")
    assert raw(merged) == all_raw("model")
    part = np.from_dlpack(merged.read(DOWN, [[(1, 3), (3, 4), (20, 31)], [(5, 6), (30, 64)]]))
    assert same(part, tensors[DOWN][np.ix_(np.r_[1:4, 20:31], np.r_[5, 30:64])])
    assert merged.read(DOWN, [[], [(0, 4)]]).shape == (0, 4)


def test_a_region_of_several_bands():
    tensors = llama(layers=0, vocab=70_000, tied=True)
    table = "model.embed_tokens.weight"
    part = shardwright.Merged("model").read(table, [[(7, 30_000), (30_001, 70_000)], [(1, 31)]])
    assert same(np.from_dlpack(part), tensors[table][np.r_[7:30_000, 30_001:70_000], 1:31].copy())


def test_a_trainers_checkpoint_with_its_files_and_account():
    merged = shardwright.Merged(TORCH / "verl")
    assert raw(merged) == all_raw(TORCH / "trained")
    assert json.loads(merged.file("config.json"))["hidden_size"] == 16
    assert any("optim" in entry["name"] for entry in merged.account["left_out"])


def test_an_adapter_is_folded_in():
    sw("merge", DATA / "llama", "--adapter", DATA / "llama_lora", "-o", "folded", "--no-sync")
    merged = shardwright.Merged(DATA / "llama", adapter=DATA / "llama_lora")
    assert raw(merged) == all_raw("folded") != all_raw(DATA / "llama")
    whole = np.frombuffer(all_raw("folded")[DOWN][2], np.uint16).reshape(64, 96)
    assert merged.read(DOWN, [[(3, 9)], [(48, 96)]]).bytes().tobytes() == whole[3:9, 48:].tobytes()


@pytest.mark.parametrize(
    "ranges",
    [[[(0, 33)], [(0, 1)]], [[(-1, 2)], [(0, 1)]], [[(4, 6), (0, 2)], [(0, 1)]], [[(5, 2)], [(0, 1)]], [[(0, 1)]]],
)
def test_what_is_no_region(ranges):
    llama()
    with pytest.raises(shardwright.Error, match="no region of"):
        shardwright.Merged("model").read(DOWN, ranges)


def test_other_mistakes():
    llama()
    with pytest.raises(shardwright.Error, match="did you mean"):
        shardwright.Merged("model").read(DOWN + "s")
    with pytest.raises(shardwright.Error, match="no file"):
        shardwright.Merged("model").file("tokenizer.json")
    with pytest.raises(shardwright.Error, match="takes no `mesh`"):
        shardwright.Merged("model", tp=2)


def damaged_split():
    llama()
    sw("split", "model", "--tp", 2, "-o", "ranks", "--no-sync")
    flip("ranks/rank-00000.safetensors", offset_of("ranks/rank-00000.safetensors", DOWN))
    return shardwright.Merged("ranks")


def test_damage_beside_the_region_is_found():
    merged = damaged_split()
    merged.read(DOWN, [[(0, 32)], [(32, 64)]])
    for _ in range(2):
        with pytest.raises(shardwright.Error, match="checksum fails"):
            merged.read(DOWN, [[(31, 32)], [(0, 4)]])


def test_an_engine_gets_a_folder_only_if_there_is_none():
    llama()
    sw("split", "model", "--tp", 2, "-o", "ranks", "--no-sync")
    for model, folder in [("model", "model"), ("ranks", "ranks"), (TORCH / "trained", TORCH / "trained")]:
        assert folder_for(shardwright.Merged(model), Path("cache")) == Path(folder).absolute()
    assert not Path("cache").exists()

    write("model/tokenizer.json", "{}")
    made = [folder_for(shardwright.Merged("model", set={"rope_theta": theta}), Path("cache")) for theta in (7, 7, 8)]
    assert made[0] == made[1] != made[2] and len(list(Path("cache").iterdir())) == 2
    assert sorted(path.name for path in made[0].iterdir()) == ["config.json", "tokenizer.json"]
    assert json.loads((made[0] / "config.json").read_text())["rope_theta"] == 7


def test_the_package_and_its_entry_point_import_no_large_library():
    script = (
        "import sys, shardwright._vllm; shardwright._vllm.register();"
        "assert not {'torch', 'vllm', 'numpy', 'tokenizers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=PACKAGE)


def test_the_entry_point_acts_when_vllm_imports_its_modules():
    Path("vllm/engine").mkdir(parents=True)
    write("vllm/engine/arg_utils.py", "class EngineArgs: create_engine_config = create_model_config = print")
    script = (
        "import shardwright._vllm; shardwright._vllm.register(); from vllm.engine.arg_utils import EngineArgs;"
        "assert EngineArgs.create_engine_config.__wrapped__ is print"
    )
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": PACKAGE})


SHAPE = (4, 6, 8)
# What a loader may do to a tensor of that shape, and how many elements that needs.
USES = {
    "t": 192,
    "t.narrow(1, 2, 3)": 96,
    "t[2].T[1:5]": 24,
    "t[1, 2, 3]": 1,
    "t[..., 1::2]": 96,
    "t[:, 3:3]": 0,
    "t.chunk(2, dim=1)[1].unbind()[3].narrow(1, 4, 4)": 12,
    "t.split([2, 6], -1)[0].unsqueeze(0)": 48,
    "t.permute(2, 0, 1)[3:5].contiguous()": 48,
    "t.view(24, 8)[:, 4:]": 96,
    "t.view(24, 8)[5:8]": 96,
    "t.view(4, 48)[:, 16:32]": 64,
    "t.view(4, 3, 2, 8)[:, :, 1]": 96,
    "t.view(4, 3, 2, 8).transpose(1, 2).reshape(4, 6, 8)[1]": 48,
    "t.transpose(1, 2).contiguous().view(4, 4, 2, 6)[2:, :, 0]": 84,
    "t.to(torch.float64).transpose(0, 2).contiguous()[:2]": 48,
    "t.to('cpu').bfloat16().clone().detach().data[3]": 48,
    "t[0, 0].expand(5, 8)": 8,
    "t[0, 0].unfold(0, 3, 1)": 48,
    "t.view(torch.int32)[1]": 48,
    "t[1].view(torch.uint8)[:, 3:9]": 48,
    "t[[3, 0]]": 96,
    "t[torch.tensor([True, False, False, True])]": 192,
    "t[1].clone().t_()[2:4]": 12,
    "torch.cat([t[0], t[3]]) + 1": 96,
    "-torch.exp(t[2].float() / 200)": 48,
    "t[0].repeat_interleave(2, 0)": 48,
    "torch.tensor(t[1, 1].tolist())": 8,
    "torch.tensor(t[1, 1, 1].item())": 1,
    "torch.from_numpy(t[1].numpy())": 192,
    "(t[1].mul_(2), t[:, 0])[1]": 192,
    "(t.__setitem__(0, 7), t[:2])[1]": 192,
    "(kept := t[1].clone(), t.zero_(), kept)[2]": 240,
    "(torch.add(t[0], 1, out=t[1]), t)[1]": 192,
}


def lazy_and_plain():
    import torch
    from shardwright._lazy import lazy_tensor

    plain, counts = torch.arange(192.0).reshape(SHAPE), []

    def fill(region, address, size):
        values = plain.numpy()[np.ix_(*(np.r_[tuple(slice(*run) for run in runs)] for runs in region))]
        assert values.nbytes == size
        counts.append(values.size)
        ctypes.memmove(address, values.tobytes(), size)

    return lazy_tensor("F32", list(SHAPE), fill), plain.clone(), counts


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize("use", USES)
def test_a_lazy_tensor_acts_as_torchs_and_reads_what_it_shows(peers, use, is_inference):
    import torch

    lazy, plain, counts = lazy_and_plain()
    with torch.inference_mode(is_inference):
        ours, expected = (eval(use, {"t": t, "torch": torch}) for t in (lazy, plain))
        assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
        assert torch.equal(torch.empty_like(expected).copy_(ours), expected)
    assert sum(counts) == USES[use]


def test_random_views_of_a_lazy_tensor(peers):
    import torch

    random = np.random.default_rng(0)
    for _ in range(300):
        lazy, plain, _ = lazy_and_plain()
        for _ in range(5):
            dim, other = map(int, random.integers(plain.ndim, size=2))
            start, step = int(random.integers(plain.shape[dim])), int(random.integers(1, 3))
            rows = int(random.choice([n for n in range(1, 13) if plain.numel() % n == 0]))
            name, arguments = [
                ("__getitem__", [(slice(None),) * dim + (slice(start // 2, None, step),)]),
                ("transpose", [dim, other]),
                ("reshape", [rows, -1]),
                ("unsqueeze", [dim]),
                ("contiguous", []),
            ][random.integers(5)]
            lazy, plain = (getattr(t, name)(*arguments) for t in (lazy, plain))
        assert torch.equal(lazy, plain)


def test_a_model_that_keeps_lazy_tensors_ends_with_plain_ones(peers):
    import torch
    from shardwright._lazy import ReadingOnAssignment, read_kept_tensors

    lazy, plain, _ = lazy_and_plain()
    model = torch.nn.Linear(8, 6)
    with ReadingOnAssignment():
        model.weight.data = lazy[1]
        model.bias = torch.nn.Parameter(lazy[0, :, 0], requires_grad=False)
        model.register_buffer("table", lazy[2])
        model.other = lazy[3]
    read_kept_tensors(model)
    kept = [model.weight, model.bias, model.table, model.other]
    assert [type(t) for t in kept] == [torch.nn.Parameter] * 2 + [torch.Tensor] * 2
    assert all(map(torch.equal, kept, [plain[1], plain[0, :, 0], plain[2], plain[3]]))


def test_lazy_tensors_have_the_dtypes_that_safetensors_gives(peers):
    import torch
    from safetensors.torch import load_file

    sizes = {"F4": 4, "F8_E4M3": 8, "F8_E8M0": 8, "BF16": 16, "I32": 32, "U8": 8}
    entries = {name: (name, (2, 8), bytes(range(2 * bits))) for name, bits in sizes.items()}
    expected = load_file(save_raw("model/model.safetensors", entries | {"scalar": ("F32", (), b"\0\0\x80?")}))
    lazy = dict(shardwright.Merged("model").lazy_tensors())
    assert lazy.pop("scalar").item() == 1
    for name, tensor in lazy.items():
        assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape)
        assert torch.equal(tensor[:, 1:3].view(torch.uint8), expected[name][:, 1:3].view(torch.uint8))


@pytest.mark.parametrize("flags", [[], ["--tp", 2]])
def test_half_of_each_matrix_costs_half_the_bytes(peers, flags):
    import torch

    llama(hidden=256, heads=8, head_dim=32, width=512, vocab=256)
    if flags:
        sw("split", "model", *flags, "-o", "ranks", "--no-sync")
    tensors = shardwright.Merged("ranks" if flags else "model").lazy_tensors()
    importlib.import_module("shardwright._lazy")
    before, halves = read_bytes(), {}
    for name, tensor in tensors:
        dim = int("o_proj" in name or "down_proj" in name)
        halves[name] = dim, torch.empty(tensor.chunk(2, dim)[1].shape).copy_(tensor.chunk(2, dim)[1])
    assert read_bytes() - before < 1.02 * sum(half.nbytes for _, half in halves.values())
    expected = load("model/model.safetensors")
    assert all(np.array_equal(half, np.split(expected[name], 2, dim)[1]) for name, (dim, half) in halves.items())


def test_damage_ends_the_iteration_over_lazy_tensors(peers):
    with pytest.raises(shardwright.Error, match="checksum fails"):
        for _, tensor in damaged_split().lazy_tensors():
            tensor[-1].sum()
