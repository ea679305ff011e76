"""Transfer plans, carried out with numpy. The engines' own saves and what `split` writes are the right answers."""

import json
from pathlib import Path

import numpy as np
import pytest
from formats.judging import KEPT
from laws.engine_cases import CASES
from laws.engine_models import models_for
from support import DATA, DTYPES, SANITIZED, llama, load_raw

if SANITIZED:
    pytest.skip("Python is not built with sanitizers", allow_module_level=True)
import shardwright
from shardwright import Shards, Side, plan_transfer

TABLE = "model.embed_tokens.weight"


def numbers(dtype, shape, raw):
    """As f64, which holds every float of these models and the bits of all else."""
    array = np.frombuffer(raw, DTYPES.get(dtype, "u1")).reshape(shape)
    return np.array((array.astype("u4") << 16).view("f4") if dtype == "BF16" else array, "f8")


def loaded(shards):
    ranks = (shards.load(rank) for rank in range(shards.ranks))
    return [{name: numbers(one.dtype, one.shape, one.bytes()) for name, one in rank.items()} for rank in ranks]


def saved(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return [{name: numbers(*tensor) for name, tensor in load_raw(file).items()} for file in files]


def require_fills(plan, source, expected):
    """Each element is written once, and with the expected value."""
    target = [{name: np.full(one.shape, np.nan) for name, one in rank.items()} for rank in expected]
    for copy in plan.copies:
        place = target[copy.target_rank][copy.tensor]
        values = source[copy.source_rank][copy.source_tensor][copy.source_box].transpose(copy.order)
        assert (
            np.isnan(place[copy.target_box]).all() and values.squeeze().shape == place[copy.target_box].squeeze().shape
        )
        if copy.values:
            values = np.array(copy.computed(values.flat))
        place[copy.target_box] = values.reshape(place[copy.target_box].shape)
    for zeros in plan.zeros:
        assert np.isnan(target[zeros.target_rank][zeros.tensor][zeros.target_box]).all()
        target[zeros.target_rank][zeros.tensor][zeros.target_box] = 0
    # Each library rounds an exponential in its own way.
    computed = {copy.tensor for copy in plan.copies if copy.values}
    for found, wanted in zip(target, expected, strict=True):
        for name in wanted.keys() - set(plan.kept):
            np.testing.assert_allclose(found[name], wanted[name], 2e-7 if name in computed else 0, err_msg=name)


@pytest.mark.parametrize(
    ("engine", "name"),
    [("vllm", "llama_few_kv_heads"), ("vllm", "qwen3_tied_stages"), ("sglang", "phi3_tied"), ("sglang", "gemma2")],
)
def test_to_an_engines_ranks_and_back(engine, name):
    case = CASES[name]
    trainers = Shards(case.write(Path("model")), fsdp=3)
    served = Side.split("model", tp=case.tp, pp=case.pp, format=engine)
    plan = plan_transfer(trainers, served)
    assert all(name.endswith(("_scale", "normalizer")) for name in plan.kept)
    require_fills(plan, loaded(trainers), saved(KEPT / engine / name))
    require_fills(plan_transfer(served, trainers), saved(KEPT / engine / name), loaded(trainers))


@pytest.mark.parametrize(
    ("engine", "name"),
    [("vllm", "deepseek_v3-tp2-pp2"), ("vllm", "gpt_oss-tp2"), ("vllm", "nemotron_h-tp4"),
     ("vllm", "qwen3_5_text-tied-pp2"), ("sglang", "mixtral-pp2")],
)  # fmt: skip
def test_mixtures_and_hybrids_to_an_engines_ranks(engine, name):
    case, folder = models_for(engine)[name], KEPT / engine / name
    trainers = Shards(folder / "model", fsdp=2)
    plan = plan_transfer(trainers, Side.split(folder / "model", tp=case.tp, pp=case.pp, format=engine))
    assert all(name.endswith("_scale") for name in plan.kept)
    require_fills(plan, loaded(trainers), saved(folder / "theirs"))


def test_between_experts_one_by_one_and_stacked():
    shardwright.split(DATA / "glm4_moe", "run", format="dcp", output_names="transformers", sync=False)
    apart, stacked = Shards(DATA / "glm4_moe", ep=2, tp=2), Shards("run", names="stored", fsdp=3)
    assert any(name.endswith("experts.gate_up_proj") for name in stacked.of(0))
    assert any(name.endswith("experts.0.up_proj.weight") for name in apart.of(0))
    require_fills(plan_transfer(stacked, apart), loaded(stacked), loaded(apart))
    require_fills(plan_transfer(apart, stacked), loaded(apart), loaded(stacked))


def test_a_stack_that_is_transposed_and_interleaved():
    config = json.loads((DATA / "gpt_oss/config.json").read_text())
    stack, path = np.arange(2 * 3 * 10.0).reshape(2, 3, 10), "model.layers.0.mlp.experts."
    cuts = [(0, 3), (3, 10)]
    held = {"dtype": "F64", "shape": stack.shape, "regions": [[[[0, 2]], [[0, 3]], [cut]] for cut in cuts]}
    parts = {
        f"{path}{e}.{name}_proj.weight": stack[e, :, i::2].T for e in range(2) for i, name in enumerate(["gate", "up"])
    }
    each = {"dtype": "F64", "shape": [5, 3], "regions": [[[[0, 5]], [[0, 3]]]]}
    one = (
        Side.held({path + "gate_up_proj": held}, model_config=config),
        [{path + "gate_up_proj": stack[..., slice(*cut)]} for cut in cuts],
    )
    other = Side.held(dict.fromkeys(parts, each), model_config=config), [parts]
    for (source, given), (target, expected) in ((one, other), (other, one)):
        require_fills(plan_transfer(source, target), given, expected)


@pytest.mark.parametrize("model", ["model", "model/config.json", None])
def test_a_job_takes_its_model_from_files_from_a_config_or_from_the_other_side(model):
    whole = llama(tied=True, vocab=50)
    shardwright.split("model", "served", tp=4, format="sglang", sync=False)
    # Rows and columns, as a DTensor on two axes has them.
    source, tensors = [{} for _ in range(4)], {}
    for name, values in whole.items():
        cuts = [[(0, 5), (5, size)] for size in values.shape]
        regions = [[[cuts[dim][rank >> dim & 1]] for dim in range(values.ndim)] for rank in range(4)]
        tensors[name] = {"dtype": "F32", "shape": values.shape, "regions": regions}
        for shards, region in zip(source, regions, strict=True):
            shards[name] = values[tuple(slice(*ranges[0]) for ranges in region)]
    held = Side.held(tensors, model_config=json.loads(Path("model/config.json").read_text()))
    target = Side.split(model or held, tp=4, format="sglang")
    assert target.shapes(3) == {name: one.shape for name, one in saved("served")[3].items()}
    require_fills(plan_transfer(held, target), source, saved("served"))


def test_ranks_that_share_a_process_and_one_ranks_part_of_the_plan():
    llama()
    replicas, halves = Shards("model", dp=2), Shards("model", tp=2)
    plan = plan_transfer(replicas, halves, colocated=[1, 0])
    assert {(copy.source_rank, copy.target_rank) for copy in plan.copies} == {(1, 0), (0, 1)}
    assert plan_transfer(replicas, halves, colocated=[1, 0], source_rank=1).copies == [
        copy for copy in plan.copies if copy.source_rank == 1
    ]


def side(**sizes):
    return Side({"tensors": {k: {"dtype": "F32", "shape": [n], "regions": [[[[0, n]]]]} for k, n in sizes.items()}})


def test_what_is_not_transferred_is_named():
    with pytest.raises(shardwright.Error, match=r"(?s)transfer of c.*no such tensor.*no place for b.*`keep`"):
        plan_transfer(side(a=2, b=2), side(a=2, c=2))
    with pytest.raises(shardwright.Error, match=r"(?s)transfer of b.*no place.*`drop`"):
        plan_transfer(side(a=2, b=2), side(a=2, c=2), keep="c")
    plan = plan_transfer(side(a=2, b=2), side(a=2, c=2), keep="c", drop="b")
    assert ([copy.tensor for copy in plan.copies], plan.dropped, plan.kept) == (["a"], ["b"], ["c"])
    with pytest.raises(shardwright.Error, match="no tensor of the source matches `z`"):
        plan_transfer(side(a=2), side(a=2), drop="z")
    with pytest.raises(shardwright.Error, match=r"\[2\] in the source and \[3\] in the target"):
        plan_transfer(side(a=2), side(a=3))


def test_a_tied_table_fills_a_head_but_a_head_of_its_own_is_not_lost():
    whole = llama("tied", tied=True)
    llama("untied")
    tied, untied = Shards("tied"), Shards("untied")
    require_fills(plan_transfer(tied, untied), [whole], [whole | {"lm_head.weight": whole[TABLE]}])
    with pytest.raises(shardwright.Error, match=r"(?s)lm_head.weight.*no place"):
        plan_transfer(untied, tied)


def test_scales_that_an_engine_computes_are_refused():
    model = KEPT / "vllm/qwen3_moe-fp8_static/model"
    with pytest.raises(shardwright.Error, match=r"(?s)_scale.*computes it"):
        plan_transfer(Shards(model), Side.split(model, tp=2, format="vllm"))


@pytest.mark.parametrize(
    "change",
    [{"regions": [[[[0, 3]]]]}, {"dtype": "F31"}, {"shape": [-2]}, {"content": "x"},
     *({"patches": [{"logical": "a", "logical_shape": [2], "dims": [dim]}]}
       for dim in ([0, 2, 2, 0, 0], [0, 2, 1, 1, 0], [0, 2, 0, 0, 0], [0, 2, 1, 0, 1], [0, 1, 1, -1, 0], [0, 2]))],
)  # fmt: skip
def test_a_side_that_is_misshapen(change):
    broken = side(a=2)
    broken.data["tensors"]["a"] |= change
    with pytest.raises(shardwright.Error, match="how a is held"):
        plan_transfer(broken, side(a=2))
