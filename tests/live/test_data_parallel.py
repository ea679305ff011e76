"""dp and fsdp, alone and over tp, give the whole model's loss, gradients and clipped Adam steps."""

import copy
import functools

import peft
import pytest
import shardwright
import shardwright.torch as swt
import torch
import torch.distributed as dist
from mixtures import mixture
from processes import on_ranks
from shardwright.torch._parallel import parallel_of
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from training import batch, gathered, require_close, require_same_gradients, tiny


def uneven(**changes):
    """As SmolLM2: at tp 2 both ranks hold the second KV head, and the table is tied."""
    sizes = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 36}
    return tiny("llama", tie_word_embeddings=True, **sizes | changes)


def lm_loss(model, seed, _replica):
    return model(**batch(seed)).loss


def both_go_back(model, whole, step=0, loss_of=lm_loss):
    """The whole model has every replica's batch."""
    own, count = swt.replica(model)
    losses = [loss_of(whole, step * count + replica, replica) for replica in range(count)]
    (sum(losses) / count).backward()
    loss = loss_of(model, step * count + own, own)
    loss.backward()
    require_close(f"the loss of step {step}", loss, losses[own])


def trains(whole, steps=10, loss_of=lm_loss, **settings):
    whole = copy.deepcopy(whole)
    model = swt.parallelize(copy.deepcopy(whole), **settings)
    # Fused steps spare most runs DTensor's warming up.
    options = {"eps": 1e-5, "weight_decay": 1, "fused": dist.get_world_size() > 2}
    optimizers = [torch.optim.AdamW(one.parameters(), 1e-3, **options) for one in (whole, model)]
    for step in range(steps):
        both_go_back(model, whole, step, loss_of)
        if step == 0:
            require_same_gradients(model, whole)
        norms = [nn.utils.clip_grad_norm_(one.parameters(), 0.1) for one in (model, whole)]
        assert norms[1] > 0.1
        require_close("the norm", *norms)
        assert float(f"{copy.deepcopy(norms[0]):.3f}") > 0
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for (name, found), expected in zip(model.named_parameters(), whole.parameters(), strict=True):
        require_close(name, gathered(found), expected)
    return model, whole


def each(*cases):
    """One launch serves many, as DTensor takes a second to warm up in each process."""
    for case in cases:
        case()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 7), nn.Linear(7, 5)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Odd(nn.Module):
    """It has a scalar, a dim of one, two dtypes, a tensor in two blocks, and parts that are frozen or seldom used."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.idle, self.head = nn.Linear(3, 5), Block(), nn.Linear(5, 1)
        self.tower = nn.Sequential(Block(), Block())
        self.layers = nn.ModuleList(Block() for _ in range(4))
        self.layers[2].up.weight = self.layers[0].up.weight
        self.layers[1].down.requires_grad_(False)
        self.scale, self.idle_scale = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.tensor(2.0))
        self.left, self.right = nn.Parameter(torch.randn(5)), nn.Parameter(torch.randn(5))
        self.wide = nn.Parameter(torch.randn(5, dtype=torch.float64))

    def forward(self, x, has_image=False, skipped=()):
        x = self.first(x) * self.wide.float() + (self.left + self.right)
        if has_image:
            x = self.tower(x) * self.scale
        for number, layer in enumerate(self.layers):
            x = x if number in skipped else layer(x)
        return self.head(x).square().mean()


def odd_loss(model, seed, replica):
    x = torch.randn(4, 3, generator=torch.Generator().manual_seed(seed))
    return model(x, has_image=replica == 1 and seed < 4, skipped=[(1,), (0, 3), ()][replica % 3])


def uses_different_parts(**settings):
    """Weight decay would move a parameter that got zeros where the whole model's has no gradient."""
    trains(Odd(), 3, odd_loss, **settings)


def pair(whole, **settings):
    whole = copy.deepcopy(whole)
    return swt.parallelize(copy.deepcopy(whole), **settings), whole


def accumulates_with_checkpoints(**settings):
    model, whole = pair(uneven().train(), **settings)
    for step, is_reentrant in enumerate((False, True)):
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        both_go_back(model, whole, step)
    require_same_gradients(model, whole)
    with parallel_of(model).replicas.accumulating():
        both_go_back(model, whole, 2)
        both_go_back(model, whole, 3)
    require_same_gradients(model, whole)


def is_entered_anywhere(**settings):
    model, whole = pair(uneven(), **settings)
    kept = list(model.parameters())
    with torch.inference_mode():
        model(**batch())
    both_go_back(model, whole, 0, lambda one, seed, _: one.forward(**batch(seed)).loss)
    x = torch.linspace(-1, 1, 72).view(1, 2, 36)
    both_go_back(model, whole, 0, lambda one, seed, _: one.model.layers[1].mlp(x + seed).square().mean())
    require_same_gradients(model, whole)
    own = swt.replica(model)[0]
    # The replicas end at different times.
    options = {"inputs": batch(own)["input_ids"], "max_new_tokens": 2 + own, "do_sample": False}
    assert torch.equal(model.generate(**options), whole.generate(**options))
    assert all(now is before for now, before in zip(model.parameters(), kept, strict=True))
    # FSDP2 has seen the old dtype by now.
    for one in (model, whole):
        one.double()
    both_go_back(model, whole, 1)
    require_same_gradients(model, whole)


def trains_lora(**settings):
    """The adapters have a wider dtype than the model."""
    config = peft.LoraConfig(r=2, target_modules=["k_proj", "down_proj"], init_lora_weights=False)
    whole = peft.get_peft_model(uneven(), config)
    for parameter in whole.parameters():
        parameter.data = parameter.data.double() if parameter.requires_grad else parameter.data
    model, whole = trains(whole, 2, **settings)
    options = {"input_ids": batch()["input_ids"], "max_new_tokens": 2, "do_sample": False}
    assert torch.equal(model.generate(**options), whole.generate(**options))


def takes_options():
    policy = MixedPrecisionPolicy(param_dtype=torch.float32)
    options = {"mp_policy": policy, "reshard_after_forward": False, "offload_policy": CPUOffloadPolicy(False)}
    model, whole = swt.parallelize(uneven().double(), fsdp=2, fsdp_options=options), uneven()
    with torch.no_grad():
        assert model(**batch()).logits.dtype == torch.float32
    both_go_back(model, whole)
    require_same_gradients(model, whole)
    assert {one.grad.dtype for one in model.parameters()} == {torch.float64}


def refuses():
    for options, words in [({"mesh": 1}, "no such option"), ({"blocks": ["x.*"]}, "no module has such a path")]:
        with pytest.raises(shardwright.Error, match=words):
            swt.parallelize(Odd(), fsdp_options=options)
    model = Odd()
    early = torch.optim.SGD(model.parameters(), 1)
    swt.parallelize(model, fsdp=2, fsdp_options={"blocks": ["layers.*"]})
    with pytest.raises(shardwright.Error, match="making the optimizer after parallelize"):
        early.step()
    model.head.register_forward_pre_hook(lambda _head, args: args[0] + model.layers[3].down.bias)
    with pytest.raises(shardwright.Error, match=r"cannot compute with layers\.3\.down\.bias"):
        model(torch.ones(3))


def trains_on_some_ranks():
    rank = dist.get_rank()
    if rank > 0:
        is_entered_anywhere(ranks=[1, 2], fsdp=2)
    # These two have made different groups by now.
    if rank < 2:
        trains(uneven(num_hidden_layers=1), 1, ranks=[0, 1], tp=2)
        groups = [parallel_of(pair(uneven(), ranks=[0, 1], tp=2)[0]).grid.group("tp") for _ in range(2)]
        assert groups[0] is groups[1]
    else:
        with pytest.raises(shardwright.Error, match="this process is rank 2"):
            swt.parallelize(Odd(), ranks=[0, 1])
    # The user's own groups still meet.
    group = dist.new_group([0, 2])
    if rank != 1:
        dist.barrier(group)


def under(settings, *cases):
    return [functools.partial(case, **settings) for case in cases]


def takes_ten_steps(**settings):
    trains(uneven(num_hidden_layers=1), **settings)


def test_two_processes():
    cases = under({}, takes_ten_steps, accumulates_with_checkpoints, is_entered_anywhere, uses_different_parts)
    on_ranks(2, each, *cases, *under({"fsdp": 2}, trains_lora), takes_options, refuses)


def test_three_processes():
    on_ranks(3, each, *under({"fsdp": 3}, takes_ten_steps, uses_different_parts), trains_on_some_ranks)


def test_four_processes():
    cases = under({"tp": 2, "fsdp": 2}, takes_ten_steps, accumulates_with_checkpoints)
    with_experts = functools.partial(trains, mixture("qwen3_moe", num_hidden_layers=1), 1, ep=2, fsdp=2)
    on_ranks(4, each, *cases, *under({"fsdp": 2}, uses_different_parts), with_experts)
