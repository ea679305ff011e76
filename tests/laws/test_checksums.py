"""Whatever is read is verified, by every reader and however little of it is needed. Our zips have right CRCs."""

import io
import re
import shutil
import struct
import zipfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from archives import Storage, View, tensor, torch_save
from faulting import KILL, finish, start
from support import DATA, SANITIZED, all_raw, flip, llama, load, offset_of, refused, same, sw

if not SANITIZED:
    import shardwright

in_python = pytest.mark.skipif(SANITIZED, reason="Python is not built with sanitizers")
KEPT = DATA / "formats"
ROWS, COLUMNS = "model.layers.0.self_attn.q_proj.weight", "model.layers.1.mlp.down_proj.weight"
RUN = ("--input", DATA / "llama/expected/reference.safetensors", "-o", "result.safetensors")
VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)


def part_of(values, ranges):
    return values[np.ix_(*([i for begin, end in dim for i in range(begin, end)] for dim in ranges))]


def ranks_that_refuse(model, whole, **layout):
    """Every other rank must get the true values."""
    shards, refusing = shardwright.Shards(model, **layout), []
    for rank in range(shards.ranks):
        try:
            loaded = shards.load(rank)
        except shardwright.Error as problem:
            assert "the checksum fails in" in str(problem)
            refusing.append(rank)
            continue
        for name, shard in shards.of(rank).items():
            assert bytes(np.from_dlpack(loaded[name])) == part_of(whole[name], shard.ranges).tobytes()
    return refusing


def zips_in(path):
    """Where each zip starts, and the zip. A .distcp file is many, end to end."""
    data = Path(path).read_bytes()
    ends = [0] + [found.start() + 22 for found in re.finditer(b"PK\5\6\0\0\0\0", data)]
    assert ends[-1] == len(data)
    return [(begin, zipfile.ZipFile(io.BytesIO(data[begin:end]))) for begin, end in pairwise(ends)]


def records_in(path, pattern=r"/data/\d+$"):
    """The offset and the size of the data of each record that matches."""
    data, records = Path(path).read_bytes(), []
    for begin, archive in zips_in(path):
        for info in archive.infolist():
            header = begin + info.header_offset
            if re.search(pattern, info.filename) and info.file_size:
                records.append((header + 30 + sum(struct.unpack_from("<HH", data, header + 26)), info.file_size))
    return records


def save_as_torch(path, tensors):
    return torch_save(path, {name: tensor(values) for name, values in tensors.items()})


def flip_values(path, values):
    flip(path, Path(path).read_bytes().index(values.tobytes()))


@in_python
@pytest.mark.parametrize("name", [ROWS, COLUMNS])
@pytest.mark.parametrize(
    ("layout", "refusing"),
    [({"tp": 4}, [0, 1]), ({"tp": 2}, [0]), ({"tp": 1}, [0]), ({"tp": 4, "fsdp": 2}, [0, 1, 4, 5])],
    ids=str,
)
def test_every_rank_that_reads_any_of_a_damaged_shard_refuses(name, layout, refusing):
    whole = llama(hidden=128, head_dim=32, width=512)
    sw("split", "model", "--tp", 2, "-o", "out", "--no-sync")
    assert ranks_that_refuse("out", whole, **layout) == []
    flip("out/rank-00000.safetensors", offset_of("out/rank-00000.safetensors", name) + 3, 0x40)
    assert ranks_that_refuse("out", whole, **layout) == refusing


@in_python
def test_a_load_that_failed_fails_again():
    llama()
    sw("split", "model", "--tp", 2, "-o", "out", "--no-sync")
    flip("out/rank-00000.safetensors", offset_of("out/rank-00000.safetensors", ROWS))
    shards = shardwright.Shards("out", tp=4, dtype="bf16")
    for _ in range(2):
        with pytest.raises(shardwright.Error, match=f"{ROWS}: the checksum fails in out/rank-00000"):
            shards.load(1)


@in_python
def test_a_checkpoint_of_the_first_release_is_verified():
    shutil.copytree(DATA / "release-1/native/llama", "old")
    whole = load(DATA / "release-1/llama/model.safetensors")
    assert ranks_that_refuse("old", whole, fsdp=4) == []
    flip("old/rank-00000.safetensors", offset_of("old/rank-00000.safetensors", ROWS))
    assert {0, 1} <= set(ranks_that_refuse("old", whole, fsdp=4))


@in_python
@pytest.mark.parametrize("stored_as", ["megatron", "sat", "dcp"])
def test_loading_through_views_verifies_the_records(stored_as):
    whole = llama()
    sw("split", "model", "--format", stored_as, "-o", "out", "--no-sync")
    assert ranks_that_refuse("out", whole, tp=2) == []
    path = max((path for path in Path("out").rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    flip_values(path, whole[ROWS][0])
    assert ranks_that_refuse("out", whole, tp=2) == [0, 1]


def test_commands_at_another_layout_refuse():
    llama(vocab=512)
    sw("split", "model", "--tp", 2, "-o", "out", "--no-sync")
    flip("out/rank-00000.safetensors", offset_of("out/rank-00000.safetensors", COLUMNS))
    says = [COLUMNS, "the checksum fails in out/rank-00000.safetensors"]
    refused("reshard", "out", "--tp", 4, "--only-ranks", 1, "-o", "new", says=says)
    refused("reshard", "out", "--tp", 4, "--only-ranks", 1, "--format", "dcp", "-o", "new", says=says)
    refused("forward", "out", "--tp", 4, *RUN, says=says)
    refused("verify", "model", "--tp", 4, "--against", "out", says=says)
    assert not list(Path().glob("new/[!.]*")) and not Path("result.safetensors").exists()


@pytest.mark.parametrize("damaged", ["adapter", "base"])
def test_an_adapter_and_its_base_are_verified(damaged):
    tensors = load(DATA / "llama_lora/adapter_model.safetensors")
    save_as_torch("adapter/adapter_model.bin", tensors)
    shutil.copy(DATA / "llama_lora/adapter_config.json", "adapter")
    sw("split", DATA / "llama", "-o", "base", "--no-sync")
    sw("merge", "base", "--adapter", "adapter", "-o", "sound", "--no-sync")
    if damaged == "adapter":
        flip_values("adapter/adapter_model.bin", next(v for name, v in tensors.items() if "q_proj.lora_B" in name))
    else:
        flip("base/rank-00000.safetensors", offset_of("base/rank-00000.safetensors", ROWS))
    says = ["the checksum fails in", f"{damaged} is damaged"]
    refused("merge", "base", "--adapter", "adapter", "-o", "out", says=says)
    refused("forward", "base", "--adapter", "adapter", "--tp", 2, *RUN, says=says)
    if not SANITIZED:
        with pytest.raises(shardwright.Error, match=f"{damaged} is damaged"):
            shardwright.Shards("base", adapter="adapter", tp=2).load(1)


@pytest.mark.parametrize("command", [("forward", *RUN), ("merge", "--dtype", "bf16", "-o", "new")])
def test_a_damaged_config_is_neither_used_nor_written_anew(command):
    llama(vocab=512, rope_theta=10000.0)
    sw("split", "model", "--tp", 2, "-o", "out", "--no-sync")
    flip("out/config.json", Path("out/config.json").read_text().index("10000.0"), 0x02)
    refused(command[0], "out", *command[1:], says=["config.json", "the checksum fails"])
    assert "config.json: the checksum fails" in sw("verify", "out", "--seq", 4, status=1).stdout


@pytest.mark.parametrize(
    ("model", "file"),
    [
        ("torch/bin", "pytorch_model-00002-of-00002.bin"),
        ("torch/meta2", "consolidated.01.pth"),
        ("torch/verl_grid", "model_world_size_4_rank_1.pt"),
        ("torch/dcp", "__1_0.distcp"),
        ("megatron/llama/legacy", "iter_0000007/mp_rank_01_001/model_optim_rng.pt"),
        ("megatron/gpt2/dist", "iter_0000007/__1_0.distcp"),
        ("deepspeed/zero2", "global_step2/zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("deepspeed/zero3", "global_step2/zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("sat/llama", "5/mp_rank_01_model_states.pt"),
    ],
)
def test_the_crcs_that_trainers_wrote_are_verified(model, file):
    path = shutil.copytree(KEPT / model, Path("copy")) / file
    assert "intact" in sw("check", "copy").stdout
    offset, size = max(records_in(path), key=lambda record: record[1])
    flip(path, offset + size - 1)
    assert f"the checksum fails in {path}" in sw("check", "copy", status=1).stdout.replace(f"{Path.cwd()}/", "")
    for offset, _ in records_in(path):
        flip(path, offset, 0x02)
    refused("merge", "copy", "-o", "out", says=["the checksum fails in", file])


@pytest.mark.parametrize(
    "view",
    [(0, (600, 700), (700, 1)), (700, (5, 700), (700, 1)), (9, (600, 200), (700, 1)), (0, (700, 599), (1, 700))],
    ids=["whole", "rows", "columns", "transposed"],
)
def test_a_storage_is_verified_however_it_is_viewed(view):
    storage = Storage(np.arange(600 * 700))
    torch_save("x.pt", {"a.w": View(storage, *view), "b.w": tensor(VALUES)})
    sw("merge", "x.pt", "-o", "sound", "--no-sync")
    ((offset, size), _) = records_in("x.pt")
    flip("x.pt", offset + size - 1)
    refused("merge", "x.pt", "-o", "out", says=["a.w: the checksum fails in", "x.pt"])
    assert "a.w: the checksum fails" in sw("check", "x.pt", status=1).stdout


def test_training_state_is_verified_when_it_is_read_and_only_then():
    moments = Storage(-np.arange(1, 100))
    state = {"model": {"a.w": tensor(VALUES)}, "optimizer": {"a.w": {"exp_avg": View(moments, 0, (4, 6), (6, 1))}}}
    flip_values(torch_save("x.pt", state), moments.values[50:])
    refused("split", "x.pt", "--format", "dcp", "-o", "out", says=["the checksum fails in"])
    sw("merge", "x.pt", "-o", "out", "--no-sync")
    assert same(load("out/model.safetensors")["a.w"], VALUES)


def test_check_verifies_records_that_no_tensor_leads_to():
    random_state = np.arange(100, 120, dtype=np.float32)
    flip_values(torch_save("x.pt", {"model": {"a.w": tensor(VALUES)}, "rng": (tensor(random_state),)}), random_state)
    assert "the checksum fails in" in sw("check", "x.pt", status=1).stdout


def test_a_value_that_is_carried_as_a_zip_is_verified():
    torch_save("x.pt", {"model": {"a.w": tensor(VALUES)}, "schedule": "cosine"})
    sw("split", "x.pt", "--format", "dcp", "-o", "dcp", "--no-sync")
    flip("dcp/__0_0.distcp", Path("dcp/__0_0.distcp").read_bytes().index(b"cosine"))
    refused("split", "dcp", "-o", "out", says=["schedule: the checksum fails in dcp/__0_0.distcp"])


def test_a_damaged_pickle_that_still_parses_is_refused():
    path = Path(torch_save("x.pt", {"a.weight": tensor(VALUES)}))
    flip(path, path.read_bytes().index(b"a.weight"), 0x02)
    refused("merge", "x.pt", "-o", "out", says=["x.pt", "the checksum of its data.pkl fails"])


def test_a_resumed_job_verifies_what_the_killed_one_left_open():
    shared = Storage(np.arange(1 << 18))
    others = {f"z{i}.w": tensor(np.full(1 << 16, i, np.float32)) for i in range(30)}
    flip_values(torch_save("x.pt", {"a.w": View(shared, 0, (1 << 17,), (1,))} | others), shared.values[-4:])
    job = ("merge", "x.pt", "-o", "out", "--threads", 1)
    assert finish(start(job, fault=f"write:40:{KILL}"))[0] == KILL
    refused(*job, says=["a.w: the checksum fails"])


def test_a_zip_without_crcs_opens_and_check_says_so():
    path = Path(torch_save("x.pt", {"a.w": tensor(VALUES)}))
    assert "intact" in sw("check", path).stdout
    data = path.read_bytes()
    for info in zipfile.ZipFile(path).infolist():
        data = data.replace(struct.pack("<I", info.CRC), bytes(4))
    path.write_bytes(data)
    assert "no checksums" in sw("check", path).stdout
    sw("merge", path, "-o", "out", "--no-sync")
    assert same(load("out/model.safetensors")["a.w"], VALUES)


def test_torch_s_own_files_without_crcs_and_the_remedy_for_an_edit_in_place(peers):
    import torch

    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"a.w": torch.from_numpy(VALUES)}, "bare.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    sw("merge", "bare.pt", "-o", "bare", "--no-sync")
    assert same(load("bare/model.safetensors")["a.w"], VALUES)

    torch.save({"a.w": torch.from_numpy(VALUES)}, "x.pt")
    Path("x.pt").write_bytes(Path("x.pt").read_bytes().replace(VALUES.tobytes(), (-VALUES).tobytes()))
    refused("merge", "x.pt", "-o", "out", says=["load it and save it with the program that wrote it"])
    torch.save(torch.load("x.pt"), "x.pt")
    sw("merge", "x.pt", "-o", "out", "--no-sync")
    assert same(load("out/model.safetensors")["a.w"], -VALUES)


@pytest.mark.parametrize("written_as", ["dcp", "megatron", "sat"])
@pytest.mark.parametrize("how", ["by threads", "rank by rank", "resumed"])
def test_the_zips_that_we_write_have_right_crcs(written_as, how):
    llama(layers=1, hidden=128, head_dim=32, vocab=6016)  # The tables take several bands each.
    job = ("split", "model", "--tp", 2, "--format", written_as, "-o", "out", "--no-sync")
    if how == "resumed":
        assert finish(start((*job, "--threads", 1), fault=f"write:12:{KILL}"))[0] == KILL
        assert "resumed" in sw(*job).stderr
    else:
        for flags in [("--threads", 4)] if how == "by threads" else [("--only-ranks", 1), ("--only-ranks", 0)]:
            sw(*job, *flags)
    archives = [one for path in Path("out").rglob("*") if path.suffix in (".pt", ".distcp") for _, one in zips_in(path)]
    assert len(archives) >= 2 and all(archive.testzip() is None for archive in archives)
    assert "intact" in sw("check", "out").stdout
    sw("merge", "out", "-o", "merged", "--no-sync")
    assert all_raw("merged") == all_raw("model")
