"""verify names each planted fault with its cause, and passes the same plan without it.

Each case runs on every rank. It gives a report that must be good, or a report with the name, the kind and the words
that its first difference must have.
"""

import copy
import functools
import gc
import random
import shutil
import tempfile
import traceback
import warnings

import peft
import plans
import pytest
import shardwright
import shardwright.torch as swt
import torch
import torch.distributed as dist
from plans import megatron, mesh, moved
from processes import on_ranks
from shardwright.torch._parallel import parallel_of
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import RowwiseParallel, SequenceParallel, parallelize_module
from training import batch, tiny
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

CASES = {2: {}, 4: {}}
FIRST, LAST = "model.layers.0", "model.layers.1"


def on(world):
    return lambda case: CASES[world].setdefault(case.__name__, case)


@functools.cache
def outcomes(world):
    def run():
        warnings.simplefilter("ignore")
        # A collection in a fork copies every page of the parent's.
        gc.freeze()
        found = {}
        for name, case in CASES[world].items():
            try:
                found[name] = list(case())
            except Exception:
                raise AssertionError(f"in {name}: {traceback.format_exc()}") from None
        return found

    return on_ranks(world, run)


def own_batch():
    return batch(dist.get_rank())


def llama(layers=1, **changes):
    return tiny("llama", num_hidden_layers=layers, **changes)


def qwen3(layers=1, **changes):
    return tiny("qwen3", head_dim=8, num_hidden_layers=layers, **changes)


def delta_net():
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
    kinds = ["full_attention", "linear_attention"]
    return tiny("qwen3_5_text", head_dim=8, linear_value_head_dim=8, layer_types=kinds, **sizes)


@on(2)
def norm_of_queries():
    whole = qwen3(2)
    yield swt.verify(megatron(whole), whole, batch())
    report = swt.verify(megatron(whole, unsummed=["q_norm"]), whole, batch())
    assert [one.name for one in report.differences] == [f"model.layers.{n}.self_attn.q_norm.weight" for n in (1, 0)]
    assert report.first.axis == "tp"
    yield report, f"{LAST}.self_attn.q_norm.weight", "gradient", "not summed over tp: the ranks' own add up"


@on(2)
def final_norm_under_sequence_parallelism():
    whole, inputs = llama(), batch(length=8)
    sound, faulty = (plans.with_norm_on_own_share(whole, "model.norm", 1, is_sound) for is_sound in (True, False))
    yield swt.verify(sound, whole, inputs)
    yield swt.verify(faulty, whole, inputs), "model.norm.weight", "gradient", "not summed over tp: the ranks' own add"
    # torch's own leaves a gradient that is marked as partial.
    model = copy.deepcopy(whole)
    model.model.norm.register_forward_pre_hook(lambda _, args: moved(args[0], Replicate(), Shard(1)))
    parallelize_module(model.model.norm, mesh("tp"), SequenceParallel(use_local_output=True))
    model.model.norm.register_forward_hook(lambda _, _args, y: moved(y, Shard(1), Replicate()))
    yield swt.verify(model, whole, inputs)


@on(2)
def output_norm_of_delta_net():
    whole, name = delta_net(), f"{LAST}.linear_attn.norm"
    sound, faulty = (plans.with_norm_on_own_share(whole, name, 0, is_sound) for is_sound in (True, False))
    yield swt.verify(sound, whole, batch())
    yield swt.verify(faulty, whole, batch()), f"{name}.weight", "gradient", "not summed over tp: the ranks' own add"
    model = swt.parallelize(copy.deepcopy(whole), tp=2)
    yield swt.verify(model, whole, batch())
    for layer in parallel_of(model).layers:
        if f"{name}.weight" in layer.weights:
            layer.weights[f"{name}.weight"].is_complete = True
    yield swt.verify(model, whole, batch()), f"{name}.weight", "gradient", "not summed over tp"


@on(2)
def router():
    whole = plans.mixture()
    yield swt.verify(plans.with_cut_experts(whole, is_sound=True), whole, batch())
    report = swt.verify(plans.with_cut_experts(whole, is_sound=False), whole, batch())
    assert len(report.differences) > 10
    yield report, f"{LAST}.mlp.router.weight", "gradient", "not summed over tp: the ranks' own add up"


@on(2)
def shared_key_of_latent_attention():
    whole = plans.latent_attention()
    yield swt.verify(plans.with_shared_key(whole, is_sound=True), whole, batch())
    report = swt.verify(plans.with_shared_key(whole, is_sound=False), whole, batch())
    words = "not summed over tp: the ranks' own add up to the right one (only in 16:20 of dim 0)"
    yield report, f"{LAST}.self_attn.kv_a_proj_with_mqa.weight", "gradient", words


@on(2)
def doubled_experts():
    whole = plans.mixture(num_hidden_layers=1)
    yield swt.verify(plans.with_dealt_experts(whole, is_sound=True), whole, own_batch())
    report = swt.verify(plans.with_dealt_experts(whole, is_sound=False), whole, own_batch())
    assert (len(report.differences), report.first.axis) == (2, "ep")
    yield report, f"{FIRST}.mlp.experts.down", "gradient", "counted 2 times"


@on(2)
def stages():
    whole, ids = plans.Chain(), batch(sequences=4)["input_ids"]

    def verified(**faults):
        model, step = plans.staged(whole, **faults)
        return swt.verify(model, whole, ids, loss=lambda logits: plans.entropy(logits, ids), step=step)

    yield verified()
    yield verified(sums_table=False), "table.weight", "gradient", "a tied table, not summed over pp"
    yield verified(keeps_gradients=False), "second.0.bias", "gradient", "only the last micro-batch of 2 is kept"
    model, step = plans.staged(whole)
    if model.first:
        model.first[1] = nn.Softsign()
    report = swt.verify(model, whole, ids, loss=lambda logits: plans.entropy(logits, ids), step=step)
    yield report, "first.1", "output", "something else"


@on(2)
def our_pipeline():
    whole, inputs = llama(2, tie_word_embeddings=True), batch(sequences=4)
    model = swt.parallelize(copy.deepcopy(whole), pp=2)
    yield swt.verify(model, whole, inputs)
    yield swt.verify(model, whole, (inputs["input_ids"],))

    def step(model, inputs):
        for ids in inputs["input_ids"].split(1):
            model.zero_grad()
            swt.step(model, input_ids=ids, labels=ids)

    yield swt.verify(model, whole, inputs, step=step), "model.norm.weight", "gradient", "only the last micro-batch of 4"
    parallel_of(model).pipeline.ties.groups = []
    yield swt.verify(model, whole, inputs), "model.embed_tokens.weight", "gradient", "a tied table, not summed over pp"
    model.model.layers[1].mlp.act_fn = nn.GELU()
    yield swt.verify(model, whole, inputs), f"{LAST}.mlp.act_fn", "output", "computes something else"


@on(2)
def broken_tie():
    whole = llama(tie_word_embeddings=True)
    model = copy.deepcopy(whole)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    yield swt.verify(model, whole, batch()), "model.embed_tokens.weight", "gradient", "are no longer one parameter"


@on(2)
def weights():
    whole = qwen3()
    model = swt.parallelize(copy.deepcopy(whole), tp=2)
    with torch.no_grad():
        model.model.norm.weight.to_local()[3] += 2e-7 * dist.get_rank()
        yield swt.verify(model, whole, batch()), "model.norm.weight", "weight", "replicas have drifted over tp"
        model.model.layers[0].mlp.up_proj.weight.to_local()[0, 0] += 1e-3 * dist.get_rank()
        yield swt.verify(model, whole, batch()), "model.layers.0.mlp.up_proj.weight", "weight", "on rank 1"
    model = copy.deepcopy(whole)
    model.model.norm = nn.Identity()
    yield swt.verify(model, whole, batch()), "model.norm.weight", "weight", "no rank holds it"


@on(2)
def wrong_forward():
    whole = qwen3()
    model = swt.parallelize(copy.deepcopy(whole), tp=2)
    model.model.layers[0].mlp.act_fn = nn.GELU()
    yield swt.verify(model, whole, batch()), f"{FIRST}.mlp.act_fn", "output", "computes something else"
    model = megatron(whole)
    model.model.layers[0].self_attn.scaling *= 1.01
    report = swt.verify(model, whole, batch())
    yield report, "model.layers.0.self_attn.o_proj", "input", "model.layers.0.self_attn computes something else"
    model = megatron(whole)
    rows = copy.deepcopy(whole.model.layers[0].mlp.down_proj)
    model.model.layers[0].mlp.down_proj = parallelize_module(
        rows, mesh("tp"), RowwiseParallel(output_layouts=Partial())
    )
    yield swt.verify(model, whole, batch()), "model.layers.0.mlp.down_proj", "output", "not summed over tp"
    # The same partial sum is no fault where the block sums it, even when something else is wrong.
    model.model.layers[0].mlp.register_forward_hook(lambda _, _args, y: moved(y, Partial(), Replicate()))
    yield swt.verify(model, whole, batch())
    model.model.norm.variance_epsilon = 0.1
    yield swt.verify(model, whole, batch()), "model.norm", "output", ""


@on(2)
def wrong_backward():
    whole = qwen3()
    model = megatron(whole)
    mlp = model.model.layers[0].mlp
    for columns in (mlp.gate_proj, mlp.up_proj):
        columns._forward_pre_hooks.clear()
        columns._forward_hooks.clear()
        columns.forward = lambda x, own=columns: x @ own.weight.to_local().T
    yield swt.verify(model, whole, batch()), f"{FIRST}.mlp", "input gradient", "not summed over tp"
    mlp.register_forward_pre_hook(lambda _, args: plans.with_summed_gradient(args[0]))
    yield swt.verify(model, whole, batch())
    mlp.register_forward_pre_hook(lambda _, args: plans.with_summed_gradient(args[0]))
    yield swt.verify(model, whole, batch()), f"{FIRST}.mlp", "input gradient", "counted 2 times"


@on(2)
def scaled_and_missing_gradients():
    whole, name = qwen3(), "model.layers.0.mlp.up_proj.weight"
    model = swt.parallelize(copy.deepcopy(whole), tp=2)
    for factor, words in (
        (0.5, "divided by 2"),
        (1.0002, "scaled by 1.0002"),
        (0, "no gradient"),
        (torch.nan, "not finite"),
    ):
        with model.get_parameter(name).register_hook(lambda gradient, factor=factor: gradient * factor):
            yield swt.verify(model, whole, batch()), name, "gradient", words
    with model.get_parameter(name).register_hook(lambda gradient: gradient * 1.0002):
        yield swt.verify(model, whole, batch(), tolerance=1e-3)
    # In 16 bits rounding alone may allow as much.
    with model.get_parameter(name).register_hook(lambda gradient: gradient / 2):
        report = swt.verify(model, whole, batch(), tolerance=0.6)
        yield report, name, "gradient", "divided by 2"


@on(2)
def gradients_that_are_zero():
    torch.manual_seed(0)
    whole = peft.get_peft_model(llama(), peft.LoraConfig(r=4, target_modules=["up_proj"]))
    name = f"base_model.model.{FIRST}.mlp.up_proj.lora_A.default.weight"
    model = swt.parallelize(copy.deepcopy(whole), tp=2)
    yield swt.verify(model, whole, batch())
    with model.get_parameter(name).register_hook(lambda gradient: gradient * 2):
        yield swt.verify(model, whole, batch()), name, "gradient", "counted 2 times"
    for one in (model, whole):
        assert not one.get_parameter(name.replace("_A", "_B")).requires_grad_(False).any()
    report = swt.verify(model, whole, batch())
    assert report.unchecked == (name,) and "and 0 gradients" in str(report) and name in str(report), report
    whole = nn.Linear(4, 4)
    whole.spare, whole.stack = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3, 4, 4))
    whole.register_forward_hook(lambda own, _, y: y @ own.stack[1])
    report = swt.verify(copy.deepcopy(whole), whole, torch.ones(2, 4))
    assert set(report.unchecked) == {"spare", "stack[0]", "stack[2]"}, report


@on(2)
def loss_that_is_not_divided():
    def step(model, inputs):
        for ids in inputs["input_ids"].split(1):
            model(input_ids=ids, labels=ids).loss.backward()

    whole = llama()
    report = swt.verify(swt.parallelize(copy.deepcopy(whole), tp=2), whole, batch(), step=step)
    assert report.first.cause.index("micro-batches") < report.first.cause.index("size of tp"), report
    yield report, "lm_head.weight", "gradient", "not divided by 2"


@on(2)
def replicas():
    whole = llama()
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(whole))
    yield swt.verify(model, whole, own_batch())
    yield swt.verify(copy.deepcopy(whole), whole, own_batch()), "lm_head.weight", "gradient", "not summed over dp"

    def step(model, inputs):
        model(**inputs).loss.backward()
        for parameter in model.parameters():
            dist.broadcast(parameter.grad, 1)

    report = swt.verify(copy.deepcopy(whole), whole, own_batch(), step=step)
    yield report, "lm_head.weight", "gradient", "only one replica's batch counts: rank 1's"


@on(2)
def sixteen_bits():
    whole = qwen3(3).bfloat16()
    yield swt.verify(megatron(whole), whole, batch())
    report = swt.verify(megatron(whole, unsummed=["1.self_attn.k_norm"]), whole, batch())
    yield report, "model.layers.1.self_attn.k_norm.weight", "gradient", "not summed over tp"
    whole = nn.Linear(4, 4).bfloat16()
    assert "rounding could hide a fault" in str(swt.verify(copy.deepcopy(whole), whole, whole.bias, tolerance=0.5))
    whole = qwen3()
    model = fully_shard(copy.deepcopy(whole), mesh=mesh("dp"), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    yield swt.verify(model, whole, own_batch())
    with torch.autocast("cpu"):
        yield swt.verify(swt.parallelize(copy.deepcopy(whole), tp=2), whole, batch())


@on(2)
def routers_that_rounding_sways():
    whole, inputs, chosen = plans.mixture(16).bfloat16(), batch(length=48), []
    model = plans.with_cut_experts(whole, is_sound=True)
    for one in (whole, model):
        with one.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, args: chosen.append(args[1] > 0)):
            one(**inputs)
    assert not torch.equal(*chosen)
    report = swt.verify(model, whole, inputs)
    assert "could hide" not in str(report), report
    yield report


@on(2)
def both_models_are_left_as_they_were():
    torch.manual_seed(0)
    layers = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 3)
    whole, x = nn.Sequential(*layers), torch.randn(6, 8, requires_grad=True)
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(whole), gradient_as_bucket_view=True)
    for _ in range(2):
        model(x.detach()).square().sum().backward()
    whole.load_state_dict(model.module.state_dict())
    whole.eval()
    torch.manual_seed(dist.get_rank())

    def state():
        modules = [*whole.modules(), *model.modules()]
        tensors = [one.grad for m in (whole, model) for one in m.parameters()] + [x.grad, torch.get_rng_state()]
        tensors += [*whole.buffers(), *model.buffers()]
        kept = [(one.training, len(one._forward_hooks), len(one._forward_pre_hooks)) for one in modules]
        return kept, [None if one is None else one.tolist() for one in tensors], random.getstate()

    before = state()
    yield swt.verify(model, whole, x)
    assert state() == before
    with pytest.raises(ZeroDivisionError):
        swt.verify(model, whole, (x,), loss=torch.sum, step=lambda *_: 1 / 0)
    assert state() == before


@on(2)
def dropout_and_recomputation():
    whole = tiny("gpt2", n_inner=64, num_hidden_layers=1).train()
    model = swt.parallelize(copy.deepcopy(whole), tp=2)
    model.gradient_checkpointing_enable()
    calls = []
    model.transformer.h[0].ln_1.register_forward_hook(lambda *_: calls.append(1))
    report = swt.verify(model, whole, {"input_ids": batch()["input_ids"]})
    assert len(calls) == 2, "it did not recompute"
    assert "draw random numbers" in str(report)
    yield report


@on(2)
def what_cannot_be_compared():
    whole = llama()
    model, narrow = megatron(whole), copy.deepcopy(whole)
    if dist.get_rank() == 1:
        narrow.lm_head = nn.Linear(48, 50, bias=False)
    for words, *arguments in [
        ("the whole model is cut too", whole, model, batch()),
        ("the two models are not separate", whole, whole, batch()),
        (r"lm_head.weight\n  cause: its shape is \[50, 48\]", narrow, whole, batch()),
        ("cannot run these inputs\n  cause: on rank 1, ValueError", model, whole, {} if dist.get_rank() else batch()),
    ]:
        with pytest.raises(shardwright.Error, match=words):
            swt.verify(*arguments)
    model.lm_head.weight.requires_grad_(False)
    with pytest.warns(RuntimeWarning, match="the gradient of lm_head.weight is the first that differs"):
        yield swt.verify(model, whole, batch()), "lm_head.weight", "gradient", "frozen"


@on(2)
def plan_of_transformers():
    whole, folder = qwen3(vocab_size=102), [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folder)
    whole.save_pretrained(folder[0])
    dist.barrier()
    model = AutoModelForCausalLM.from_pretrained(folder[0], distributed_config=DistributedConfig(tp_size=2))
    yield swt.verify(model, whole, batch())
    if dist.get_rank() == 0:
        shutil.rmtree(folder[0])

    def step(model, inputs):
        for ids in inputs["input_ids"].split(1):
            (model(input_ids=ids, labels=ids).loss / 2).backward()

    # Nothing is planted. It sums the norms' accumulated gradient after each pass, so the first counts twice.
    report = swt.verify(model, whole, batch(), step=step)
    yield report, f"{FIRST}.self_attn.k_norm.weight", "gradient", "micro-batches count unequally"


@on(4)
def wrapped_on_two_axes():
    whole, grid = qwen3(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = megatron(whole, grid["tp"], unsummed=["q_norm", "k_norm"])
    model.model.layers[0] = fully_shard(checkpoint_wrapper(model.model.layers[0]), mesh=grid["dp"])
    model = torch.compile(fully_shard(model, mesh=grid["dp"]), backend="eager")
    report = swt.verify(model, whole, batch(dist.get_rank() // 2))
    assert [one.axis for one in report.differences] == ["tp", "tp"], report
    yield report, f"{FIRST}.self_attn.k_norm.weight", "gradient", "not summed over tp: the ranks' own add up"


@on(4)
def ours_on_some_of_the_processes():
    whole, ranks = llama(), [0, 1] if dist.get_rank() < 2 else [2, 3]
    model = swt.parallelize(copy.deepcopy(whole), fsdp=2, ranks=ranks)
    yield swt.verify(model, whole, batch(dist.get_rank() % 2))


@pytest.mark.parametrize(("world", "name"), [(world, name) for world, cases in CASES.items() for name in cases])
def test_verify(world, name):
    first, *others = (one[name] for one in outcomes(world))
    assert all(other == first for other in others)
    for outcome in first:
        if not isinstance(outcome, tuple):
            assert outcome and outcome.ok and outcome.first is None, outcome
            continue
        report, where, what, words = outcome
        assert not report and not report.ok, where
        assert (report.first.name, report.first.what) == (where, what), report
        assert words in report.first.cause, report
        assert where in str(report).splitlines()[0] and words in str(report).splitlines()[1]
