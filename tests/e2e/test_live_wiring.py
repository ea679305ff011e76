"""Where a live model's collectives go, and what each rank runs with. The expected values are counted by hand."""

import pytest
import support  # noqa: F401  It says where the library is.
from shardwright import Error
from shardwright._live.description import Description
from shardwright._live.wiring import wire


def attention(heads, kv_heads, tp, *, model_type="llama", **options):
    """Of one block whose heads are 2 wide."""
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 2, "num_hidden_layers": 1}
    config = {"model_type": model_type, "hidden_size": 4, "intermediate_size": 6, "vocab_size": 9} | sizes
    block = {
        "self_attn.q_proj": [2 * heads, 4],
        "self_attn.k_proj": [2 * kv_heads, 4],
        "self_attn.v_proj": [2 * kv_heads, 4],
        "self_attn.o_proj": [4, 2 * heads],
        "mlp.gate_proj": [6, 4],
        "mlp.up_proj": [6, 4],
        "mlp.down_proj": [4, 6],
        "input_layernorm": [4],
        "post_attention_layernorm": [4],
    }
    shapes = {f"model.layers.0.{name}": shape for name, shape in block.items()}
    shapes |= {"model.embed_tokens": [9, 4], "model.norm": [4], "lm_head": [9, 4]}
    tensors = {f"{name}.weight": ("F32", shape) for name, shape in shapes.items()}
    layers = wire(Description("a model", config, tensors, {"tp": tp} | options), lambda path: True)
    return next(layer for layer in layers if layer.path.endswith("self_attn"))


def collectives(layer):
    steps = {path.rpartition(".")[2]: joint.before + joint.after for path, joint in layer.joints.items()}
    return {name: [step.collective for step in own] for name, own in steps.items()}


def test_a_rank_whose_groups_differ_runs_one_twice():
    layer = attention(8, 2, 3)
    assert [heads.runs for heads in layer.heads] == [[[0, 1, 2]], [[3], [4], [5]], [[6, 7]]]
    keys = layer.cuts_as_run["model.layers.0.self_attn.k_proj.weight"]
    assert keys.ranges == (((0, 2),), ((0, 4), (2, 4)), ((2, 4),))
    assert collectives(layer) == {"o_proj": ["all_reduce"]}


def test_each_projection_slices_its_own_input():
    layer = attention(4, 2, 2, patterns={"attention": "hidden"})
    assert [collectives(layer)[name][:2] for name in ("q_proj", "k_proj", "v_proj")] == [["slice", "all_reduce"]] * 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('size.width = "heads"', "no such key.*`sizes`"),
        ('sizes.width = "head"', "no measure `head`"),
        ('inputs.bias = ["heads", "groups"]', "no form"),
        ('reads = "q"', "no list"),
    ],
)
def test_a_fault_in_a_live_table_says_where(tmp_path, line, message):
    (tmp_path / "mine.toml").write_text(f'extends = "llama"\n[live.attention]\n{line}\n')
    with pytest.raises(Error, match=rf"(?s)mine.toml:3.*{message}"):
        attention(4, 2, 2, model_type="mine", plugin=[str(tmp_path / "mine.toml")])


def test_a_live_table_of_no_layer_is_refused(tmp_path):
    (tmp_path / "mine.toml").write_text('extends = "llama"\n[live.atention]\nsizes.width = "heads"\n')
    with pytest.raises(Error, match=r"(?s)atention.*mine.toml:2"):
        attention(4, 2, 2, model_type="mine", plugin=[str(tmp_path / "mine.toml")])
