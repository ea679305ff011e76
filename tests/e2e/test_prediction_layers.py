"""Multi-token prediction layers are cut like blocks, and lie on the last stage."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import DATA, distance, load, merges_to, ranks, refused, same, save, sw, sw_json, write

SOURCE = DATA / "glm4_moe"
CONFIG = json.loads((SOURCE / "config.json").read_text())
BLOCKS, HIDDEN = CONFIG["num_hidden_layers"], CONFIG["hidden_size"]
LAST = f"model.layers.{BLOCKS - 1}."
LAYOUT = ("--tp", 2, "--ep", 2, "--pp", 2)


def with_layer(block, beside, source=SOURCE, change=lambda tensors: None):
    """A copy of the last block at `block`, and the tensors that go with it below `beside`."""
    sw("merge", source, "--dtype", "f32", "-o", "model", "--no-sync")
    tensors = load("model/model.safetensors")
    tensors |= {block + name.removeprefix(LAST): -value for name, value in tensors.items() if name.startswith(LAST)}
    table = tensors["model.embed_tokens.weight"]
    tensors[beside + "eh_proj.weight"] = np.arange(2 * table.shape[1] ** 2, dtype="f4").reshape(table.shape[1], -1)
    tensors[beside + "enorm.weight"] = table[0]
    tensors[beside + "embed_tokens.weight"], tensors[beside + "shared_head.head.weight"] = table * 2, table * 3
    change(tensors)
    save("model/model.safetensors", tensors)
    return tensors


@pytest.mark.parametrize(
    ("block", "beside"),
    [
        (f"model.layers.{BLOCKS}.", f"model.layers.{BLOCKS}."),
        ("mtp.layers.0.", "mtp."),
        ("model.mtp_layers.0.", "model.mtp_layers.0."),
        ("model.mtp.layers.0.transformer_block.", "model.mtp.layers.0."),
    ],
)
def test_it_is_cut_as_the_last_block_is(block, beside):
    tensors = with_layer(block, beside)
    assert "does not know" not in sw("split", "model", *LAYOUT, "-o", "out", "--no-sync").stderr
    shards = ranks("out")
    assert not [name for shard in shards[:4] for name in shard if name.startswith(beside)]
    for number, shard in enumerate(shards[4:]):
        twins = {name.removeprefix(LAST): -value for name, value in shard.items() if name.startswith(LAST)}
        assert all(same(shard[block + name], value) for name, value in twins.items())
        assert sum(name.startswith(beside) for name in shard) == len(twins) + 4
        assert same(
            shard[beside + "shared_head.head.weight"],
            tensors[beside + "shared_head.head.weight"][number % 2 * 34 :][:34],
        )
        assert shard[beside + "eh_proj.weight"].shape == (HIDDEN // 2, 2 * HIDDEN)
    assert merges_to("out")
    assert distance("out", SOURCE) < 1e-4
    assert beside.startswith(sw_json("verify", "out", "--against", "model")["not_run"][0])
    tensors[block + "self_attn.o_proj.weight"] = tensors[block + "self_attn.o_proj.weight"][::-1]
    save("model/model.safetensors", tensors)
    assert block + "self_attn.o_proj.weight" in sw("verify", "out", "--against", "model", status=1).stdout


def test_its_experts_may_be_stored_otherwise_than_the_models():
    def stack(tensors):
        def of(part):
            names = [f"mtp.layers.0.mlp.experts.{e}.{part}_proj.weight" for e in range(CONFIG["n_routed_experts"])]
            return np.stack([tensors.pop(name) for name in names])

        tensors["mtp.layers.0.mlp.experts.gate_up_proj"] = np.concatenate([of("gate"), of("up")], axis=1)
        tensors["mtp.layers.0.mlp.experts.down_proj"] = of("down")

    down = with_layer("mtp.layers.0.", "mtp.", change=stack)["mtp.layers.0.mlp.experts.down_proj"]
    sw("split", "model", *LAYOUT, "-o", "out", "--no-sync")
    assert same(ranks("out")[7]["mtp.layers.0.mlp.experts.down_proj"], down[4:, :, 6:])


def test_a_part_that_fits_no_block_is_kept_whole_on_the_last_stage():
    name = "mtp.layers.0.self_attn.k_proj.weight"
    tensors = with_layer("mtp.layers.0.", "mtp.", change=lambda all: all.update({name: np.ones((6, HIDDEN), "f4")}))
    assert "mtp.layers.0.self_attn" in sw("split", "model", *LAYOUT, "-o", "out", "--no-sync").stderr
    assert [name in shard and same(shard[name], tensors[name]) for shard in ranks("out")] == [False] * 4 + [True] * 4
    assert merges_to("out")


def test_only_a_marked_block_past_the_count_is_one():
    config = json.loads((DATA / "llama/config.json").read_text())
    extra = f"model.layers.{config['num_hidden_layers']}."
    with_layer(extra, extra, DATA / "llama")
    sw("verify", "model", "--tp", 2)
    write(Path("model/config.json"), json.dumps(config | {"num_hidden_layers": config["num_hidden_layers"] - 1}))
    refused("verify", "model", "--tp", 2, says=["no step", "model.layers.{3-4}"])
