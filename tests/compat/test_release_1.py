"""What was written against the first release, or stored with it, still works. `./dev abi` compares the library too."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from compat.surface import PLUGIN, surface
from support import BUILD, DATA, ROOT, SANITIZED, all_raw, contents, llama, load, refused, save, sw, sw_json, write

RELEASE = DATA / "release-1"
NORM = "model.norm.weight"
unsanitized = pytest.mark.skipif(SANITIZED, reason="a sanitized library links only into sanitized programs")


@pytest.fixture(autouse=True)
def in_a_copy(in_empty_folder):
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)


def output_of(*command, **variables):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@unsanitized
def test_no_flag_key_or_registered_name_is_gone():
    assert set(Path("surface.txt").read_text().splitlines()) - surface() == set()


@pytest.mark.parametrize("name", ["llama", "experts", "trained"])
def test_a_stored_checkpoint_opens_whole(name):
    stored = f"native/{name}"
    assert "intact" in sw("check", stored).stdout
    sw("merge", stored, "-o", "whole")
    assert all_raw("whole") == all_raw(name)
    sw("reshard", stored, "--fsdp", 5, "-o", "again")
    sw("check", "again", "--against", stored)


def test_stored_checkpoints_keep_their_cuts_files_and_training_state():
    for name in ("llama", "experts"):
        sw("verify", f"native/{name}", "--against", name, "--seq", 4)
        sw("merge", f"native/{name}", "-o", "whole", "--force")
        assert contents("whole")["config.json"] == contents(name)["config.json"]
    sw("reshard", "native/trained", "--format", "dcp", "-o", "dcp")
    sw("merge", "dcp", "--state", "optimizer.state", "-o", "moments")
    assert load("moments/model.safetensors")["fc.weight.exp_avg"].ravel().tolist() == list(range(100, 124))


def test_a_newer_format_is_refused():
    write("native/llama/shardwright.json", '{"format_version": 2, "all else": "has changed"}')
    refused("merge", "native/llama", "-o", "whole", says=["format version 2", "up to version 1", "newer Shardwright"])


def test_the_jobs_run_with_the_plugin():
    sw("run", "jobs/convert.toml")
    assert {dtype for dtype, _, _ in all_raw("out/whole").values()} == {"BF16"}
    steps = sw_json("run", "jobs/extend.toml", "--plugin", PLUGIN)["steps"]
    whole = load("llama/model.safetensors")
    # Nothing overlaps: four times all the layers, forward and back.
    assert steps[2]["result"]["step_time"] == 4 * 3 * (1 + 6 * 10 + 2)
    assert (load("out/renamed/model.safetensors")["table"] == whole["model.embed_tokens.weight"]).all()
    assert Path("out/raw/weights.raw").stat().st_size == sum(tensor.nbytes for tensor in whole.values())
    assert (load("out/negated/model.safetensors")[NORM] == -whole[NORM]).all()
    assert sw_json("run", "jobs/estimate.toml")["steps"][0]["result"]["memory_gib"] == 40


def test_the_plugins_layer_op_adapter_and_encoding():
    tested = sw("plugins", "--test", "--plugin", PLUGIN).stdout
    assert re.search(r"ok +op `twice`", tested) and re.search(r"ok .*`gain`", tested)

    save("adapter/adapter_model.safetensors", {"base_model.unused": np.zeros(1, np.float32)})
    write("adapter/adapter_config.json", json.dumps({"peft_type": "NEGATION", "match": NORM}))
    sw("merge", "llama", "--adapter", "adapter", "-o", "folded", "--plugin", PLUGIN)
    assert (load("folded/model.safetensors")[NORM] == -load("llama/model.safetensors")[NORM]).all()

    name, halves = "model.layers.0.mlp.up_proj.weight", (np.arange(64 * 32) % 256).astype(np.uint8).reshape(64, 32)

    def pack(tensors):
        del tensors[name]
        tensors[name + "_halves"] = halves

    llama("packed", change=pack, quantization_config={"quant_method": "halves"})
    sw("merge", "packed", "--dequantise", "-o", "plain", "--plugin", PLUGIN)
    assert (load("plain/model.safetensors")[name] == halves / 2).all()


def table_value():
    return f"{load('llama/model.safetensors')['model.embed_tokens.weight'][3, 0]:g}"


def model_bytes():
    return sum(tensor.nbytes for tensor in load("llama/model.safetensors").values())


def test_the_cpp_caller():
    assert (
        output_of(BUILD / "tests/release_1_caller")
        == f"1 2 {model_bytes()}\ncancelled\n3 {table_value()} tp 2\n8 full\n"
    )


@unsanitized
@pytest.mark.parametrize("headers", [RELEASE, ROOT], ids=["its headers", "today's"])
def test_the_c_caller(headers):
    library = (f"-L{BUILD}", "-lshardwright", f"-Wl,-rpath,{BUILD}")
    output_of("cc", "-std=c99", "-Wall", "-Werror", f"-I{headers}/include", "caller.c", *library, "-o", "caller")
    assert output_of("./caller") == f"1 1 {model_bytes()}\n2 1 {table_value()} -1\n1 2\n"


@unsanitized
def test_the_python_caller():
    assert output_of(sys.executable, "caller.py", PYTHONPATH=str(ROOT / "core/python")) == "done\n"


def test_its_sources_compile_against_todays_headers():
    output_of("c++", "-std=c++20", "-fsyntax-only", f"-I{ROOT}/include", "plugin.cpp", "caller.cpp")


def layouts(headers):
    """The size, the bases and the virtual functions of each class, as g++ lays them out."""
    source = write("all.cpp", "".join(f"#include <shardwright/{path.name}>\n" for path in RELEASE.glob("include/*/*")))
    output_of("g++", "-std=c++20", "-fsyntax-only", "-fdump-lang-class=dump", f"-I{headers}", source)
    blocks = re.sub(r" \(0x\w+\)", "", Path("dump").read_text()).split("\n\n")
    return {block for block in map(str.strip, blocks) if re.match(r"(Class|Vtable for) shardwright::[\w:]+\n", block)}


def test_no_class_has_another_layout():
    """abidiff passes over a struct that no exported function takes."""
    released = layouts(RELEASE / "include")
    assert len(released) > 80
    assert released - layouts(ROOT / "include") == set()

    shutil.copytree(ROOT / "include", "grown")
    header = Path("grown/shardwright/schedule.hpp")
    write(header, header.read_text().replace("struct Task {", "struct Task { long more;"))
    assert [block.split("\n")[0] for block in released - layouts("grown")] == ["Class shardwright::Task"]
