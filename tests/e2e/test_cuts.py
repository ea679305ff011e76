"""What each rank's file holds. A round trip would hide most of these faults, so the tests look inside the shards."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import DATA, distinct, llama, load, merges_to, ranks, refused, same, save, shared, sw, sw_json, write

LAYER = "model.layers.0."
FUSED_FAMILY = """
extends = "llama"
[blocks.decoder.modules]
attention.fused = true
mlp.fused = true
"""


def split(*flags, job=None):
    config = ["--config", write("job.toml", job)] if job else []
    done = sw("split", "model", *flags, *config, "-o", "out", "--no-sync", "--force")
    return ranks("out"), done.stderr


def rule(match, **keys):
    return f'[[rule]]\nmatch = "{match}"\n' + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def rows(*ranges):
    return [i for begin, end in ranges for i in range(begin, end)]


def fuse(tensors):
    for name in [n for n in tensors if "q_proj" in n or "gate_proj" in n]:
        first, parts, fused = ("q_", "qkv", "qkv_") if "q_proj" in name else ("gate_", ("gate", "up"), "gate_up_")
        tensors[name.replace(first, fused)] = np.concatenate([tensors.pop(name.replace(first, f"{p}_")) for p in parts])


def test_defaults_are_megatrons():
    whole = llama(bias=True)
    shards, _ = split("--tp", 2)
    for rank, shard in enumerate(shards):
        assert shard.keys() == whole.keys()
        for name, tensor in whole.items():
            by_input = "o_proj" in name or "down_proj" in name
            replicated = "norm" in name or (by_input and name.endswith("bias"))
            assert same(shard[name], tensor if replicated else np.split(tensor, 2, axis=int(by_input))[rank]), name


def test_gpt2_is_cut_by_the_mathematics_not_by_the_storage():
    whole = load(DATA / "gpt2/model.safetensors")
    sw("split", DATA / "gpt2", "--tp", 3, "-o", "out", "--no-sync")
    for shard, (begin, end) in zip(ranks("out"), [(0, 24), (24, 48), (48, 64)], strict=True):
        name = "transformer.h.2.attn.c_{}".format
        qkv = rows(*((part + begin, part + end) for part in (0, 64, 128)))
        assert same(shard[name("attn.weight")], whole[name("attn.weight")][:, qkv])
        assert same(shard[name("attn.bias")], whole[name("attn.bias")][qkv])
        assert same(shard[name("proj.weight")], whole[name("proj.weight")][begin:end])
        assert same(shard["transformer.wpe.weight"], whole["transformer.wpe.weight"])


@pytest.mark.parametrize("by", ["family", "rule"])
def test_fused_qkv_is_cut_part_by_part(by):
    whole = llama(change=fuse, model_type="fused")
    job = f'plugins.paths = ["{write("fused.toml", FUSED_FAMILY)}"]'
    shards, _ = split("--tp", 2, job=job if by == "family" else rule("**.qkv_proj", kind="linear", stride=[4, 2, 2]))
    name = LAYER + "self_attn.qkv_proj.weight"
    assert same(shards[0][name], whole[name][rows((0, 16), (32, 40), (48, 56))])
    assert same(shards[1][name], whole[name][rows((16, 32), (40, 48), (56, 64))])
    assert merges_to("out")


def test_gate_and_up_bias_moves_with_its_rows():
    whole = llama(width=4, bias=True, change=fuse, model_type="fused")
    shards, _ = split("--tp", 2, "--plugin", write("fused.toml", FUSED_FAMILY))
    for name in (LAYER + "mlp.gate_up_proj.bias", LAYER + "mlp.gate_up_proj.weight"):
        assert same(shards[0][name], whole[name][[0, 1, 4, 5]])
        assert same(shards[1][name], whole[name][[2, 3, 6, 7]])
    assert merges_to("out")


def test_a_tied_table_goes_to_the_first_and_last_stage_and_merges_back_once():
    whole = llama(layers=3, tied=True)
    shards, _ = split("--pp", 3)
    table = "model.embed_tokens.weight"
    assert [table in shard for shard in shards] == [True, False, True]
    assert same(shards[2][table], whole[table])
    assert sw_json("plan", "model", "--pp", 3)["bytes_per_rank"] == [sum(t.nbytes for t in s.values()) for s in shards]
    assert merges_to("out")


def test_a_tied_model_keeps_whichever_tables_it_stores():
    llama(tie_word_embeddings=True)
    shards, _ = split("--pp", 2)
    assert "lm_head.weight" in shards[1]
    assert merges_to("out")
    llama(tie_word_embeddings=True, change=lambda tensors: tensors.pop("model.embed_tokens.weight"))
    shards, _ = split("--pp", 2)
    assert all("lm_head.weight" in shard for shard in shards)
    assert merges_to("out")


def test_a_lost_head_is_not_taken_to_mean_tying():
    llama(change=lambda tensors: tensors.pop("lm_head.weight"))
    refused("split", "model", "--tp", 2, "-o", "out", says=["missing", "lm_head.weight"])
    assert not Path("out").exists()


def test_a_shape_that_disagrees_with_the_config_is_an_error():
    llama(intermediate_size=48)
    refused("split", "model", "--tp", 2, "-o", "out", says=["gate_proj.weight has the shape [64, 32], not [48, 32]"])


@pytest.mark.parametrize(
    ("flags", "stages"), [(["--layers", "2,1,2,1"], [{0, 1, 3, 4}, {2, 5}]), ([], [{0, 1, 4}, {2, 3, 5}])]
)
def test_virtual_stages_keep_global_layer_numbers(flags, stages):
    whole = llama(layers=6)
    shards, _ = split("--pp", 2, "--vpp", 2, *flags)
    assert [{int(n.split(".")[2]) for n in shard if ".layers." in n} for shard in shards] == stages
    assert all(same(tensor, whole[name]) for shard in shards for name, tensor in shard.items())
    assert "model.embed_tokens.weight" in shards[0]
    assert {"lm_head.weight", "model.norm.weight"} <= shards[1].keys() - shards[0].keys()
    cells = json.loads(Path("out/shardwright.json").read_text())["cells"]
    assert [{int(path.split(".")[2]) for path in cells[s] + cells[s + 2]} for s in (0, 1)] == stages


def test_stages_that_cannot_be_filled_are_refused():
    llama(layers=3)
    refused("plan", "model", "--pp", 2, "--vpp", 2, says=["3 blocks", "pp × vpp up to 3"])
    refused("plan", "model", "--pp", 2, "--layers", "1,1", says=["--layers", "the model has 3 blocks"])


def test_twelve_ranks_are_joined_by_number_not_by_name():
    save("model/model.safetensors", distinct({"flat": (24,)}))
    shards, _ = split("--fsdp", 12)
    assert [shard["flat"].tolist() for shard in shards] == [[2 * r, 2 * r + 1] for r in range(12)]
    assert merges_to("out")
    Path("out/rank-00009.safetensors").write_bytes(Path("out/rank-00010.safetensors").read_bytes())
    refused("merge", "out", "-o", "again", says=["rank-00009.safetensors", "holds rank 10, not rank 9"])


@pytest.mark.parametrize(("heads", "tp", "kv_of_rank"), [(4, 4, [[0], [0], [1], [1]]), (14, 3, [[0], [0, 1], [1]])])
def test_ranks_get_the_kv_heads_that_their_queries_use(heads, tp, kv_of_rank):
    whole = llama(heads=heads)
    shards, _ = split("--tp", tp)
    for shard, kv_heads in zip(shards, kv_of_rank, strict=True):
        for name in (LAYER + "self_attn.k_proj.weight", LAYER + "self_attn.v_proj.weight"):
            assert same(shard[name], whole[name][rows(*((8 * h, 8 * h + 8) for h in kv_heads))])
    assert sw_json("plan", "out")["bytes_per_rank"] == [sum(t.nbytes for t in s.values()) for s in shards]
    assert merges_to("out")


def test_heads_that_do_not_divide_are_dealt_whole():
    whole = llama(kv_heads=4)
    shards, notes = split("--tp", 3)
    for shard, held in zip(shards, [slice(0, 16), slice(16, 24), slice(24, 32)], strict=True):
        name = (LAYER + "self_attn.{}_proj.weight").format
        assert all(same(shard[name(p)], whole[name(p)][held]) for p in "qkv")
        assert same(shard[name("o")], whole[name("o")][:, held])
    assert "uneven" in notes
    assert "imbalance" in notes


def test_more_ranks_than_heads_is_refused_and_each_remedy_works():
    llama()
    says = ["q_proj.weight", "4 query heads", "tp = 1, 2, 4 (even), or tp = 3 (uneven)", "tp = 4 and pp = 2"]
    refused("split", "model", "--tp", 8, "-o", "out", says=says)
    for flags in (["--tp", 1], ["--tp", 2], ["--tp", 3], ["--tp", 4, "--pp", 2]):
        sw("plan", "model", *flags)


def test_an_odd_vocabulary_is_never_padded():
    whole = llama(vocab=65)
    split("--tp", 2)
    sw("reshard", "out", "--tp", 4, "-o", "four", "--no-sync")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert [len(shard[name]) for shard in ranks("out")] == [33, 32]
        assert all(same(shard[name], whole[name][17 * r : 17 * r + 17]) for r, shard in enumerate(ranks("four")))
    assert merges_to("four")


def test_fsdp_cuts_dim_0_of_what_tp_left_ignoring_units():
    whole = llama()
    shards, _ = split("--tp", 2, "--fsdp", 3, "--dp", 2)
    assert len(shards) == 6
    q, o = LAYER + "self_attn.q_proj.weight", LAYER + "self_attn.o_proj.weight"
    for rank, shard in enumerate(shards):
        fsdp, tp = divmod(rank, 2)
        assert same(shard[q], whole[q][16 * tp : 16 * tp + 16][6 * fsdp : 6 * fsdp + 6])
        assert same(shard[o], whole[o][11 * fsdp : 11 * fsdp + 11, 16 * tp : 16 * tp + 16])
    assert merges_to("out")


def test_several_axes_on_one_dim_nest_in_the_order_given():
    save("model/model.safetensors", distinct({"fc.weight": (5, 1)}))
    for axes, expected in ((["y", "x"], [[0, 1], [2], [3], [4]]), (["x", "y"], [[0, 1], [3], [2], [4]])):
        shards, _ = split(job="[mesh]\ny = 2\nx = 2\n" + rule("fc", kind="linear", axes=axes))
        assert [shard["fc.weight"].ravel().tolist() for shard in shards] == expected


def test_unknown_tensors_are_kept_replicated_and_noted():
    extras = {"score.weight": np.ones((2, 32), np.float32), "model.layers.1.self_attn.inv_freq": np.arange(4.0)}
    llama(change=lambda tensors: tensors.update(extras))
    shards, notes = split("--tp", 2, "--pp", 2, "--fsdp", 2)
    assert all(same(shard["score.weight"], extras["score.weight"]) for shard in shards)
    assert ["model.layers.1.self_attn.inv_freq" in shard for shard in shards] == [False] * 4 + [True] * 4
    assert "score.weight" in notes
    assert "inv_freq" in notes
    assert merges_to("out")


def test_strides_agree_with_the_recorded_partitions():
    cases = json.loads(shared("checkpoints/strided.json").read_text())["cases"]
    for case in cases:
        tensors = distinct({"fc.weight": (case["rows"], case["cols"])})
        if case["bias"]:
            tensors["fc.bias"] = 1000 + np.arange(case["rows"], dtype=np.float32)
        save("model/model.safetensors", tensors)
        known = {"unit": case.get("head_dim"), "out": case.get("declared_rows")}
        job = rule("fc", kind="linear", mode="col", stride=case["stride"], **{k: v for k, v in known.items() if v})
        if not case["valid"] and "head_dim" not in case:
            refused(
                "split",
                "model",
                "--tp",
                case["ranks"],
                "--config",
                write("job.toml", job),
                "-o",
                "no",
                says=["fc.weight"],
            )
            continue
        shards, _ = split("--tp", case["ranks"], job=job)
        # The original cuts the one KV head in half. It must be repeated instead.
        expected = case["rank_rows"] if case["valid"] else [rows((8 * r, 8 * r + 8), (16, 24)) for r in (0, 1)]
        for shard, held in zip(shards, expected, strict=True):
            assert all(same(shard[name], tensor[held]) for name, tensor in tensors.items()), case["name"]
        assert merges_to("out")


def test_modes_are_chosen_by_rule_then_parent_then_kind():
    llama()
    job = '[patterns]\nlinear = "row"\nmlp = "width"\nembedding = "col"\n'
    job += rule("model.layers.1", mode="replicate") + rule("**.1.mlp.up_proj", mode="row")
    job += rule("**.0.self_attn.k_proj", mode="replicate") + rule("**.0.self_attn.k_proj", mode="col")
    shard = split("--tp", 2, job=job)[0][0]
    expected = {"model.embed_tokens": (64, 16), "lm_head": (64, 16), "model.layers.0.self_attn.q_proj": (32, 16),
                "model.layers.0.self_attn.k_proj": (8, 32), "model.layers.0.mlp.up_proj": (32, 32),
                "model.layers.1.self_attn.q_proj": (32, 32), "model.layers.1.mlp.gate_proj": (64, 32),
                "model.layers.1.mlp.up_proj": (64, 16)}  # fmt: skip
    assert {name: shard[name + ".weight"].shape for name in expected} == expected


def test_a_tied_table_has_one_cut():
    llama(tied=True)
    table = "model.embed_tokens.weight"
    assert split("--tp", 2, job='patterns.embedding = "col"')[0][0][table].shape == (64, 16)
    assert split("--tp", 2, job=rule("lm_head", mode="row"))[0][0][table].shape == (64, 16)
    both = write("job.toml", rule("lm_head", mode="row") + rule("model.embed_tokens", mode="row"))
    refused("plan", "model", "--tp", 2, "--config", both, says=["tied to model.embed_tokens.weight", "job.toml:3"])


def test_a_cut_by_rules_survives_a_reshard_without_them():
    whole = distinct({"blocks.0.qkv.weight": (18, 2), "blocks.1.qkv.weight": (18, 2), "top": (3,)})
    save("model/model.safetensors", whole)
    refused("split", "model", "--tp", 2, "-o", "out", says=["no known family", "[[rule]]"])
    split("--tp", 2, job=rule("blocks.*.qkv", kind="linear", stride=3))
    sw("reshard", "out", "--tp", 3, "--pp", 2, "-o", "again", "--no-sync")
    last = ranks("again")[5]
    assert last.keys() == {"blocks.1.qkv.weight", "top"}
    assert same(last["blocks.1.qkv.weight"], whole["blocks.1.qkv.weight"][[4, 5, 10, 11, 16, 17]])


@pytest.mark.parametrize("name", ["Llama-3.1-8B", "Llama-3.1-70B", "Llama-3.1-405B", "gpt2"])
def test_parameter_counts_from_a_config_alone(name):
    published = json.loads(shared("zoo/real/parameters.json").read_text())
    assert sw_json("inspect", shared(f"zoo/real/{name}/config.json"))["parameters"] == published[name]["parameters"]
