"""What users do with parameters and gradients gives what it gives on the whole model, however they are cut."""

import copy
import functools
import io
import math

import pytest
import shardwright
import shardwright.torch as swt
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from processes import on_ranks
from safetensors.torch import load_file
from shardwright.torch._tensors.layout import layout_of, part_of
from test_data_parallel import Odd, both_go_back, each, odd_loss, pair, uneven
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from training import batch, gathered, require_close, require_same_gradients, tiny

KEYS = "model.layers.0.self_attn.k_proj.weight"


def require_same_weights(model, whole):
    for (name, found), expected in zip(model.named_parameters(), whole.parameters(), strict=True):
        assert found.dtype == expected.dtype
        require_close(name, gathered(found), expected)


def require_layout(tensor, whole):
    assert torch.equal(part_of(whole, layout_of(tensor).regions[dist.get_rank()]), tensor.to_local())


def knows_torchs_layouts():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    whole = torch.arange(36.0).view(12, 3)
    strided = _StridedShard(0, split_factor=3)
    for placements in [(Shard(0), Shard(0)), (Shard(1), Shard(1)), (Shard(1), Replicate()), (Shard(1), strided)]:
        require_layout(distribute_tensor(whole, mesh, placements, src_data_rank=None), whole)
    holder = nn.Linear(3, 11, bias=False)
    holder.weight = nn.Parameter(distribute_tensor(whole[:11], mesh["b"], [Shard(0)], src_data_rank=None))
    require_layout(fully_shard(holder, mesh=mesh["a"]).weight, whole[:11])
    with pytest.raises(shardwright.Error, match="no rank then holds its elements"):
        layout_of(DTensor.from_local(whole, mesh["a"], [Partial()]))
    with pytest.raises(shardwright.Error, match=r"holds \[12, 3\]"):
        layout_of(DTensor.from_local(whole, mesh["a"], [Shard(0)], shape=whole.shape, stride=whole.stride()))


def has_torchs_placements_where_it_can(model, whole):
    own = dict(model.named_parameters())
    assert all(isinstance(one, DTensor) for one in own.values())
    assert all(("Ranged" in str(one.placements)) == ("self_attn" in name) for name, one in own.items())
    for name, expected in whole.named_parameters():
        require_layout(own[name], expected)
        assert layout_of(own[name].grad) == layout_of(torch.zeros_like(own[name])) == layout_of(own[name])
    assert "ranges=" in repr(own[KEYS].grad)


def steps(model, whole):
    for kind, options in [(torch.optim.AdamW, {"amsgrad": True, "eps": 1e-4}), (torch.optim.SGD, {"momentum": 0.9})]:
        for way in ({"foreach": False}, {"foreach": True}, {"fused": True}):
            for one in (model, whole):
                optimizer = kind(one.parameters(), lr=0.01, weight_decay=0.1, **options, **way)
                optimizer.step()
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
                optimizer.step()
    require_same_weights(model, whole)


def clips(model, whole):
    gradients = [[p.grad for p in one.parameters() if p.grad is not None] for one in (model, whole)]
    for order in (2, 1, 3, math.inf):
        for foreach in (None, False):
            require_close("the norm", *(nn.utils.get_total_norm(one, order, True, foreach) for one in gradients))
    require_close("the norm", swt.clip_grad_norm_(model, 0.5), nn.utils.clip_grad_norm_(whole.parameters(), 0.5))
    for foreach, limit in [(True, 0.02), (False, 0.01)]:
        for one in (model, whole):
            nn.utils.clip_grad_value_(one.parameters(), limit, foreach)
    require_same_gradients(model, whole)


def skips_a_step_everywhere(model, whole):
    scaler, optimizer = torch.amp.GradScaler("cpu", 4), torch.optim.SGD(model.parameters(), 1)
    scaler.scale(torch.ones(()))
    if dist.get_rank() == 0:
        [p.grad for p in model.parameters() if p.grad is not None][-1].to_local().view(-1)[0] = math.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    require_same_weights(model, whole)


def computes(model, whole):
    found, expected = (one.get_parameter(KEYS) for one in (model, whole))
    row = torch.arange(36.0)
    for work in [
        lambda x: (x * row).abs() + x.grad,
        lambda x: x - 2 * expected,
        lambda x: x.sum(),
        lambda x: x.norm(dim=1),
        lambda x: x.grad.flatten()[5:50],
        lambda x: x.T @ x,
        lambda x: torch.autograd.grad(x.square().sum() + x.norm(), x)[0],
    ]:
        require_close("the result", gathered(work(found)), work(expected))
    require_close("a copy", found.redistribute(placements=[Replicate()] * 2).to_local(), expected)
    assert torch.equal(found, found.clone())
    assert not torch.equal(found, found + 1)
    with torch.no_grad():
        for one in (found, expected):
            one[0].zero_()
            one.tril_()
    require_same_weights(model, whole)


def keeps_state(model, whole, folder):
    stream = io.BytesIO()
    torch.save(model.state_dict(), stream)
    dcp.save(model.state_dict(), checkpoint_id=folder / "dcp")
    if dist.get_rank() == 0:
        dcp_to_torch_save(folder / "dcp", folder / "whole.pt")
        for name, tensor in torch.load(folder / "whole.pt").items():
            require_close(name, tensor, whole.state_dict()[name])
    stream.seek(0)
    for load in [
        lambda: model.load_state_dict(torch.load(stream)),
        lambda: dcp.load(model.state_dict(), checkpoint_id=folder / "dcp"),
        lambda: model.load_state_dict(whole.state_dict()),
    ]:
        torch._foreach_zero_([one.detach() for one in model.parameters()])
        load()
        require_same_weights(model, whole)
    both_go_back(model, whole)
    require_same_weights(model.to(torch.float64), whole.to(torch.float64))


def is_used(whole, folder, **settings):
    model, whole = pair(whole, **settings)
    both_go_back(model, whole)
    has_torchs_placements_where_it_can(model, whole)
    for use in (clips, steps, computes, functools.partial(keeps_state, folder=folder), skips_a_step_everywhere):
        use(model, whole)


def test_repeated_heads(tmp_path):
    used = functools.partial(is_used, uneven(num_hidden_layers=1), tmp_path, tp=2, fsdp=2)
    on_ranks(4, each, knows_torchs_layouts, used)


def is_used_with_empty_shards():
    model, whole = pair(Odd(), fsdp=3)
    both_go_back(model, whole, loss_of=odd_loss)
    for use in (clips, skips_a_step_everywhere):
        use(model, whole)


def is_used_fused():
    model, whole = pair(tiny("gpt2", num_hidden_layers=1), tp=3)
    both_go_back(model, whole)
    clips(model, whole)
    assert not any(one.is_shard() for one in model.transformer.h[0].attn.c_attn.weight.placements)


def keeps_gradients_apart():
    """`left` and `right` are handed one gradient, and a parameter's attributes stay."""
    whole = Odd()
    model = copy.deepcopy(whole)
    model.left.decays = False
    swt.parallelize(model, tp=3, rule=[{"match": "first", "kind": "linear", "mode": "col"}])
    assert model.left.decays is False
    both_go_back(model, whole, loss_of=odd_loss)
    clips(model, whole)
    for one in (model, whole):
        torch.optim.Adafactor(one.first.parameters(), 0.5).step()
    require_same_weights(model, whole)


def test_empty_shards_and_fused_weights():
    on_ranks(3, each, is_used_with_empty_shards, is_used_fused, keeps_gradients_apart)


def reduces(model, whole):
    for (name, found), expected in zip(model.named_parameters(), whole.parameters(), strict=True):
        for work in (
            torch.norm,
            torch.sum,
            torch.std,
            torch.argmax,
            lambda x: x.abs().max(),
            lambda x: x.t()[1:].mean(),
        ):
            assert work(found).item() == pytest.approx(work(expected).item(), rel=1e-4, abs=1e-6), name
    for one in (model, whole):
        loss = one(**batch()).loss
        (loss + sum(0.1 * p.norm() + p.mean() + p[-1].square().sum() for p in one.parameters())).backward()
    require_same_gradients(model, whole)
    for one in (model, whole):
        one.zero_grad()
        sum(p.sum() for p in one.parameters()).backward()
    assert all(p.grad.placements == p.placements for p in model.parameters())
    require_same_gradients(model, whole)


def is_written_to(model, whole):
    for one in (model, whole):
        vector = nn.utils.parameters_to_vector(one.parameters())
        nn.utils.vector_to_parameters(vector.detach() * 0.9, one.parameters())
        for p in one.parameters():
            kept, p.data = p.data, torch.zeros(p.shape)
            p.data = kept
            view = p.data.view(-1)[2:]
            p.data.mul_(1.1)
            view[:3] += 0.1
    require_same_weights(model, whole)
    require_close("the loss", model(**batch()).loss, whole(**batch()).loss)


def takes_other_optimizers(model, whole):
    def step(one, kind):
        def closure():
            one.zero_grad()
            (loss := one(**batch()).loss).backward()
            return loss

        with torch.enable_grad():
            closure()
        kind(list(one.parameters())).step(None if kind is transformers.Adafactor else closure)

    for kind in (torch.optim.Adafactor, transformers.Adafactor, functools.partial(torch.optim.LBFGS, max_iter=2)):
        for one in (model, whole):
            step(one, kind)
        require_same_weights(model, whole)
    # Muon rounds to 16 bits, so its gradients must be the same to the last bit.
    for found, expected in zip(model.parameters(), whole.parameters(), strict=True):
        expected.grad = gathered(found.grad).clone()
    for one in (model, whole):
        torch.optim.Muon([one.get_parameter(KEYS), one.lm_head.weight], 0.02).step()
    require_same_weights(model, whole)


def is_as_the_whole_tensor(**settings):
    whole = tiny("llama", num_hidden_layers=1, num_attention_heads=3, num_key_value_heads=3)
    average, expected = (torch.optim.swa_utils.AveragedModel(whole) for _ in range(2))
    model = swt.parallelize(copy.deepcopy(whole), **settings)
    for use in (reduces, is_written_to, takes_other_optimizers):
        use(model, whole)
        average.update_parameters(model)
        expected.update_parameters(whole)
    require_same_weights(average, expected)
    if "fsdp" in settings:
        with pytest.raises(shardwright.Error, match="each replica has its own loss"):
            torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe").step(lambda: 0)
        with pytest.raises(shardwright.Error, match="not be averaged over the replicas"):
            model.model(batch()["input_ids"])[0] @ model.lm_head.weight.T


def test_a_parameter_acts_as_the_whole_tensor():
    on_ranks(2, each, *(functools.partial(is_as_the_whole_tensor, **{axis: 2}) for axis in ("tp", "fsdp")))


def goes_through_shards(folder):
    whole, rank = uneven(), dist.get_rank()
    shards = shardwright.Shards(folder / "model", tp=2, fsdp=2)
    model = swt.parallelize(uneven().apply(lambda one: [p.data.zero_() for p in one.parameters()]), tp=2, fsdp=2)
    own = dict(model.named_parameters())
    shards.load_into(rank, own)
    require_same_weights(model, whole)
    shards.save(rank, own, folder / "saved", tag="1")
    torch.save(own[KEYS].detach(), folder / f"{rank}.pt")
    # Rank 1 has as many rows as rank 0.
    with pytest.raises(shardwright.Error, match=f"why: rank {rank ^ 1}'s shard is"):
        shards.load_into(rank ^ 1, {KEYS: own[KEYS]})


def test_shards_takes_dtensors(tmp_path):
    whole = uneven()
    whole.save_pretrained(tmp_path / "model")
    on_ranks(4, goes_through_shards, tmp_path)
    shardwright.merge(tmp_path / "saved", tmp_path / "merged")
    merged = load_file(tmp_path / "merged/model.safetensors")
    assert all(torch.equal(merged[name], one) for name, one in whole.named_parameters())
    pieces = [torch.load(tmp_path / f"{rank}.pt") for rank in range(4)]
    joined = shardwright.Shards(tmp_path / "model", tp=2, fsdp=2).join(KEYS, pieces)
    assert torch.equal(torch.from_dlpack(joined), whole.get_parameter(KEYS))
