"""`--only-ranks` from a source with an identity of its own: what it reads, and which job id it takes."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from faulting import KILL, calls_of, finish, start
from support import (
    DATA,
    SHARDWRIGHT,
    all_raw,
    contents,
    flip,
    llama,
    load,
    load_raw,
    offset_of,
    plant,
    refused,
    save,
    sw,
    sw_json,
    write,
)

NORM = "model.norm.weight"


def native(source="model", *layout, out="native"):
    sw("split", source, *layout, "-o", out, "--no-sync")
    return out


def cut(source, ranks, *flags, out="out"):
    return ("split", source, *flags, *(() if ranks is None else ("--only-ranks", ranks)), "-o", out, "--no-sync")


def job_in(folder):
    manifest = Path(folder, "shardwright.json")
    return (
        json.loads(manifest.read_text())["job"] if manifest.exists() else Path(folder, ".shardwright-job").read_text()
    )


def values_in(folder):
    return {path.name: load_raw(path) for path in Path(folder).glob("rank-*")}


def bytes_read(*job):
    """A shell is charged with what its children have read."""
    words = ["bash", "-c", '"$@" >/dev/null && cat /proc/$$/io', "-", SHARDWRIGHT, *map(str, job)]
    return int(re.search(r"rchar: (\d+)", subprocess.check_output(words, text=True))[1])


@pytest.mark.parametrize(
    ("model", "layout", "shares"),
    [
        ("gpt2", ("--tp", 4, "--fsdp", 2), ("0,3,6", "1-2,4-5,7")),
        ("gpt2", ("--tp", 3, "--pp", 2, "--dtype", "bf16"), ("0,2-3", "1,4-5")),
        ("glm4_moe", ("--ep", 3, "--tp", 2), ("0,3-4", "1-2,5")),
        ("gpt_oss", ("--ep", 2, "--tp", 2), ("0,3", "1-2")),
        ("llama", ("--tp", 4, "--adapter", DATA / "llama_lora"), ("0,3", "1-2")),
        ("llama", ("--tp", 2, "--quantise", "fp8-channel"), (0, 1)),
    ],
    ids=["strided", "cast", "experts", "stacked experts", "folded", "quantised"],
)
def test_the_shares_have_the_values_of_a_whole_job(slow, model, layout, shares):
    source = native(DATA / model)
    sw(*cut(source, None, *layout, out="whole"))
    for ranks in shares:
        sw(*cut(source, ranks, *layout))
    assert values_in("out") == values_in("whole")
    assert job_in("out") != job_in("whole")
    assert "intact" in sw("check", "out").stdout


@pytest.mark.parametrize("name", ["vllm", "sglang", "dcp", "dcp-safetensors", "megatron", "sat"])
def test_every_format_is_filled_rank_by_rank(slow, name):
    llama()
    for rank in (1, 0):
        sw(*cut(native(out=f"copy-{rank}"), rank, "--tp", 2, "--format", name))
    sw("merge", "out", "-o", "merged", "--no-sync")
    assert all_raw("merged") == all_raw("model")


def test_only_the_share_is_read_and_a_plain_folder_is_read_whole():
    llama(layers=4, hidden=256, head_dim=64, kv_heads=4, width=1024, vocab=4096)
    size = os.path.getsize("model/model.safetensors")
    native("model", "--tp", 4)
    for out, layout, ranks, share in [
        ("columns", ("--tp", 4), "2", 1 / 4),
        ("apart", ("--tp", 4), "0,3", 1 / 2),
        ("stage", ("--pp", 4), "1", 1 / 6),
    ]:
        assert bytes_read(*cut("native", ranks, *layout, out=out)) < (share + 0.05) * size
    assert bytes_read(*cut("model", 1, "--pp", 4)) > size


def test_parts_of_several_bands_that_overlap_are_written_once(slow):
    llama(layers=1, hidden=1024, head_dim=256, width=1536, vocab=2048)
    layout = ("--tp", 2, "--fsdp", 3)
    sw(*cut(native(), None, *layout, out="whole"))
    for ranks in ("0,3-4", "1-2,5"):
        sw(*cut("native", ranks, *layout))
    assert values_in("out") == values_in("whole")
    assert "intact" in sw("check", "out").stdout


def test_no_two_jobs_have_one_id():
    source, lora = native(DATA / "llama"), DATA / "llama_lora"
    norm = load("native/rank-00000.safetensors")[NORM]
    # Its job id stays, as if a program had saved other values under the same tag.
    plant(shutil.copytree(source, "planted") + "/rank-00000.safetensors", {NORM: norm[::-1]})
    tensors = load(lora / "adapter_model.safetensors")
    save(shutil.copytree(lora, "trained") + "/adapter_model.safetensors", {k: v * 2 for k, v in tensors.items()})
    config = json.loads((lora / "adapter_config.json").read_text())
    write(shutil.copytree(lora, "scaled") + "/adapter_config.json", json.dumps(config | {"lora_alpha": 99}))
    swaps = [
        ("**.gate_proj.weight", "**.x"),
        ("**.up_proj.weight", "**.gate_proj.weight"),
        ("**.x", "**.up_proj.weight"),
    ]
    write("swapped.toml", "".join(f'[[rename]]\nfrom = "{old}"\nto = "{new}"\n' for old, new in swaps))
    write("rule.toml", '[[rule]]\nmatch = "model.norm.weight"\ndim = 0')
    for folder, text in (("a", ""), ("b", "# edited")):
        os.mkdir(folder)
        write(f"{folder}/mine.toml", f'extends = "llama"\n{text}')
    jobs = [
        (source,),
        ("planted",),
        (source, "--adapter", lora),
        (source, "--adapter", "trained"),
        (source, "--adapter", "scaled"),
        (source, "--dtype", "bf16"),
        (source, "--dtype", "f16"),
        (source, "--like", DATA / "llama"),
        (source, "--set", "rope_theta=7"),
        (source, "--config", "swapped.toml"),
        (source, "--config", "rule.toml"),
        (source, "--plugin", "a/mine.toml", "--family", "mine"),
        (source, "--plugin", "b/mine.toml", "--family", "mine"),
    ]
    for number, (model, *flags) in enumerate(jobs):
        sw(*cut(model, 1, "--tp", 2, *flags, out=f"out-{number}"))
    assert len({job_in(f"out-{number}") for number in range(len(jobs))}) == len(jobs)


def test_machines_of_one_job_agree_wherever_their_files_lie(monkeypatch):
    native(DATA / "llama")
    write("mine.toml", 'extends = "llama"')
    flags = ("--tp", 2, "--pp", 2, "--dtype", "bf16", "--family", "mine")
    sw(*cut("native", "0-2", *flags, "--adapter", DATA / "llama_lora", "--plugin", "mine.toml"))
    shutil.copytree("native", "elsewhere/weights")
    shutil.copytree(DATA / "llama_lora", "elsewhere/lora")
    shutil.copy("mine.toml", "elsewhere")
    monkeypatch.chdir("elsewhere")
    job = 'family = "mine"\nadapter = "lora"\n[mesh]\npp = 2\ntp = 2\n[output]\nformat = "native"\ndtype = "bf16"'
    flags = ("--plugin", Path("mine.toml").absolute(), "--threads", 1, "--force", "--quiet", "--only-ranks", 3)
    sw("reshard", "weights", "--config", write("job.toml", job), *flags, "-o", "own")
    assert job_in("own") == job_in("../out")


def test_a_job_with_a_mutator_takes_its_id_from_the_values():
    llama()
    flags = ("--tp", 2, "--config", write("job.toml", '[[mutator]]\nname = "cast"\ndtype = "bf16"'))
    sw(*cut(native(), None, *flags, out="whole"))
    sw(*cut("native", "0-1", *flags))
    assert contents("out") == contents("whole")


@pytest.mark.parametrize("name", ["native", "vllm"])
@pytest.mark.parametrize("force", [(), ("--force",)])
def test_a_lost_rank_of_a_whole_job_is_written_again(name, force):
    llama()
    sw(*cut(native(), None, "--tp", 2, "--format", name))
    whole = contents("out")
    for file in whole:
        if re.search(r"rank-0*1\D|mp_rank_01|__1_", file):
            os.remove(f"out/{file}")
    assert contents("out") != whole
    assert "the whole source is read" in sw(*cut("native", 1, "--tp", 2, "--format", name, *force)).stderr
    assert contents("out") == whole


@pytest.mark.parametrize("name", ["native", "vllm"])
def test_another_jobs_ranks_of_the_same_layout_are_refused_or_replaced(name):
    llama()
    llama("other", change=lambda tensors: tensors.update({NORM: -tensors[NORM]}))
    flags = ("--tp", 2, "--format", name)
    sw(*cut("other", None, *flags))
    os.remove(max(Path("out").glob("*rank-*")))
    refused(*cut(native(), 1, *flags), says=["another job's files"])
    sw(*cut("native", 1, *flags, "--force"))
    assert "whole source" not in sw(*cut("native", 0, *flags, "--force")).stderr
    sw(*cut("native", "0-1", *flags, out="fresh"))
    assert contents("out") == contents("fresh")


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_killed_share_resumes_and_what_it_had_read_is_still_verified(slow, is_damaged):
    llama(layers=6, hidden=256, head_dim=64, width=512, vocab=4500)
    job = cut(native(), 0, "--tp", 2, "--threads", 1)
    writes = sum(kind == "write" for kind, _ in calls_of(job))
    os.rename("out", "expected")
    if is_damaged:
        # Rank 0 uses this value, and its checksum is judged only once the other half is read too.
        path = "native/rank-00000.safetensors"
        flip(path, offset_of(path, "model.layers.0.mlp.up_proj.weight"))
    assert finish(start(job, fault=f"write:{writes * 3 // 4}:{KILL}"))[0] == KILL
    if is_damaged:
        refused(*job, says=["model.layers.0.mlp.up_proj.weight", "the checksum fails"])
    else:
        assert sw_json(*job)["resumed_bytes"] > 0
        assert contents("out") == contents("expected")
