"""Loading plugins, refusing bad ones, and using a stranger's."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import BUILD, distinct, llama, ranks, refused, same, save, sw, sw_json, write

LINEAR = BUILD / "plugins/linear.so"
EXTRAS = BUILD / "tests/extras.so"


def test_plugins_lists_what_each_registers():
    listing = sw_json("plugins", "--plugin", EXTRAS)
    by_name = {plugin["name"]: plugin for plugin in listing["plugins"]}
    assert Path(by_name["linear"]["path"]) == LINEAR
    assert by_name["extras"]["registers"]["mutator"] == ["scale"]
    assert "linear/tp1d/col_whole_bias" in by_name["extras"]["registers"]["mode"]
    assert listing["layers"]["linear"]["patterns"]["tp1d"]["modes"]["row"] == {"weight": {"in": ["tp"]}, "bias": {}}


@pytest.mark.parametrize(("name", "cause"), [("stale", "other headers"), ("untagged", "has no tag")])
def test_a_stale_or_foreign_library_is_refused_before_its_code_runs(name, cause):
    done = sw("plugins", "--plugin", BUILD / f"tests/{name}.so", status=2)
    assert f"{name}.so" in done.stderr
    assert cause in done.stderr
    assert "code ran" not in done.stdout


def test_a_damaged_library_is_refused():
    good = LINEAR.read_bytes()
    other_processor = good[:18] + b"\x15\x00" + good[20:]
    damaged = [(b"", "empty"), (b"hello", "not a shared library"), (other_processor, "another processor")]
    damaged += [(good[:size], "cut off") for size in (20, 100, 5000, len(good) // 2, len(good) - 1)]
    for data, cause in damaged:
        Path("bad.so").write_bytes(data)
        refused("plugins", "--plugin", "bad.so", says=["bad.so", cause])


def test_two_plugins_that_claim_one_name_are_both_named():
    copies = [word for name in ("copy.so", "again.so") for word in ("--plugin", shutil.copy(LINEAR, name))]
    refused("plugins", *copies, says=["copy.so", "again.so", "layer `linear`"])
    sw("plugins", "--plugin", LINEAR)


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ("same_mode", ["linear.so", "linear/tp1d/col"]),
        ("omits", ["omits the parameter `b`"]),
        ("unknown", ["unknown parameter `c`"]),
        ("throws", ["no licence for this"]),
    ],
)
def test_a_plugin_that_fails_to_register_is_named(fault, says):
    refused("plugins", "--plugin", BUILD / "tests/faulty.so", env={"FAULT": fault}, says=["faulty.so", *says])


def test_a_users_mode_wins_over_a_shipped_one_that_no_layer_relies_on():
    llama()
    plan = ("plan", "model", "--tp", 2, "--config", write("job.toml", 'patterns.attention = "hidden"'))
    own = ("--plugin", BUILD / "tests/faulty.so")
    fault = {"FAULT": "own_mode"}
    whole = sw_json("plan", "model", "--tp", 2, "--config", write("whole.toml", 'patterns.attention = "replicate"'))
    assert sw_json(*plan, *own, env=fault)["tensors"] == whole["tensors"] != sw_json(*plan)["tensors"]
    again = ("--plugin", shutil.copy(own[1], "again.so"))
    refused(*plan, *own, *again, env=fault, says=["faulty.so", "again.so", "attention/tp1d/hidden"])


def test_load_picks_among_the_shipped_plugins():
    llama()
    job = write("job.toml", '[plugins]\nload = ["linear", "embedding", "norm", "mlp"]')
    assert "attention" not in sw_json("plugins", "--config", job)["layers"]
    refused("plan", "model", "--config", job, says=["no loaded plugin has the layer `attention`"])
    refused("plugins", "--config", write(job, 'plugins.load = ["liner"]'), says=["did you mean `linear`?"])


def test_a_strangers_layer_mode_and_mutator_are_chosen_in_toml():
    whole = distinct({"conv.weight": (2, 3, 4), "fc.weight": (4, 2), "fc.bias": (4,)})
    save("model/model.safetensors", whole)
    job = f"""
        plugins.paths = ["{EXTRAS}"]
        rule = [{{ match = "conv", kind = "convolution", mode = "width" }},
                {{ match = "fc", kind = "linear", mode = "col_whole_bias" }}]
        mutator = [{{ name = "scale", match = "fc.*", factor = 3 }}, {{ name = "cast", dtype = "f16", match = "conv" }}]
    """
    sw("split", "model", "--tp", 2, "--config", write("job.toml", job), "-o", "out")
    shard = ranks("out")[1]
    assert same(shard["conv.weight"], whole["conv.weight"][:, :, 2:].astype(np.float16))
    assert same(shard["fc.weight"], 3 * whole["fc.weight"][2:])
    assert same(shard["fc.bias"], 3 * whole["fc.bias"])


def test_a_family_that_differs_in_names_takes_a_few_lines():
    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("self_attn.q_proj", "mix.wq").replace("self_attn", "mix")] = tensors.pop(name)

    whole = llama(change=rename, model_type="mine")
    family = 'extends = "llama"\n[blocks.decoder.modules.attention]\npath = "mix"\nnames.q = "wq"\n'
    sw("split", "model", "--tp", 2, "--plugin", write("mine.toml", family), "-o", "out")
    name = "model.layers.1.mix.wq.weight"
    assert same(ranks("out")[1][name], whole[name][16:])
    refused(
        "plan",
        "model",
        "--plugin",
        write("mine.toml", family + 'head = "4"'),
        says=["mine.toml:5", "did you mean `heads`?"],
    )
    refused(
        "plan",
        "model",
        "--plugin",
        write("mine.toml", family + 'heads = "n_head"'),
        says=["mine.toml:5", "no `n_head`"],
    )


def test_the_shipped_plugins_pass_their_own_tests():
    tests = sw_json("plugins", "--test")["tests"]
    assert len(tests) > 50
    assert not any(test["failed"] for test in tests)
    # These count along all the images, and have no dim to cut.
    assert all(test["cut"] > 5 or "grid_positions" in str(test) or "patch_places" in str(test) for test in tests)


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ("wrong_rule", ["op `row_sum`, from faulty.so fails", "not that part of the whole result", "on a 2,"]),
        ("wrong_kernel", ["op `add_index`, from faulty.so fails", "input  [2]"]),
        ("wrong_dim", ["tp1d mine of layer `linear`", "did you mean `out`?"]),
    ],
)
@pytest.mark.usefixtures("slow")
def test_a_planted_fault_fails_with_its_smallest_case(fault, says):
    text = sw("plugins", "--test", "--plugin", BUILD / "tests/faulty.so", env={"FAULT": fault}, status=1).stdout
    assert all(phrase in text for phrase in [*says, "1 failed"]), text


def test_whatever_a_plugin_throws_names_it():
    llama()
    job = write("job.toml", f'plugins.paths = ["{BUILD}/tests/faulty.so"]\n[[mutator]]\nname = "thrower"')
    refused("plan", "model", "--config", job, env={"FAULT": "mutator"}, says=["mutator `thrower`, from faulty.so"])


def test_plugins_are_found_on_the_path_but_never_in_the_current_or_the_models_folder():
    llama()
    Path("mine").mkdir()
    shutil.copy(EXTRAS, "mine")
    for folder in (".", "model"):
        shutil.copy(BUILD / "tests/stale.so", folder)
    env = {"SHARDWRIGHT_PLUGIN_PATH": ":absent:mine:"}
    assert "convolution" in sw_json("plugins", env=env)["layers"]
    sw("plan", "model", env=env)


FORMATS = ("--plugin", BUILD / "tests/formats.so")
BAD_PIECES = {
    "file": "in no file",
    "dims": "no region",
    "range": "no region",
    "strides": "strides",
    "literal": "literal",
}
BAD_OUTPUTS = {"columns": "not dense", "gap": "in no piece", "overlap": "another piece", "end": "past the end",
               "dtype": "as planned", "order": "as planned", "omit": "it arranged"}  # fmt: skip


def test_a_format_is_held_to_its_interface():
    whole = llama()
    write_raw = ("merge", "model", "--format", "raw", *FORMATS, "-o", "raw")
    for fault, words in (BAD_PIECES | BAD_OUTPUTS).items():
        refused(*write_raw, env={"FORMAT_FAULT": fault}, says=["formats.so", words])
        assert not Path("raw").exists()
    sw(*write_raw)
    assert Path("raw/raw.data").stat().st_size == sum(tensor.nbytes for tensor in whole.values())
    sw("check", "raw", *FORMATS)
    for fault, words in BAD_PIECES.items():
        refused("merge", "raw", *FORMATS, "-o", "out", env={"FORMAT_FAULT": fault}, says=["formats.so", words])
