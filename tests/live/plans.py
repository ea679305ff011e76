"""Parallel plans written by hand with torch's own tools, each with a switch for a fault that a public trainer had."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training import tiny

COLUMNS = ("q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj")
ROWS = ("o_proj", "down_proj")
MESHES = {}


def mesh(name):
    if name not in MESHES:
        MESHES[name] = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=(name,))
    return MESHES[name]


def moved(x, source, target, gradient=None, axis="tp"):
    x = DTensor.from_local(x, mesh(axis), [source]).redistribute(placements=[target])
    return x.to_local(grad_placements=[gradient or target])


def with_summed_gradient(x):
    return moved(x, Replicate(), Replicate(), Partial())


def summed(gradient):
    gradient = gradient.clone()
    dist.all_reduce(gradient)
    return gradient


def megatron(whole, over=None, unsummed=()):
    """Columns, then rows. A norm over each head's features sees only this rank's heads."""
    model, over = copy.deepcopy(whole), over or mesh("tp")
    for name, module in list(model.named_modules()):
        if name.endswith(COLUMNS + ROWS):
            parallelize_module(module, over, ColwiseParallel() if name.endswith(COLUMNS) else RowwiseParallel())
        elif name.endswith(("q_norm", "k_norm")) and not name.endswith(tuple(unsummed)):
            module.weight.register_hook(summed)
    return model


def with_norm_on_own_share(whole, name, dim, is_sound):
    """Each rank normalises its own tokens, or its own heads."""
    model = megatron(whole) if name == "model.norm" else copy.deepcopy(whole)
    norm = model.get_submodule(name)
    parallelize_module(model.lm_head, mesh("tp"), ColwiseParallel(output_layouts=Replicate()))
    norm.register_forward_pre_hook(lambda _, args: tuple(moved(x, Replicate(), Shard(dim)) for x in args))
    norm.register_forward_hook(lambda _, _args, y: moved(y, Shard(dim), Replicate()))
    if is_sound:
        norm.weight.register_hook(summed)
    return model


def latent_attention():
    sizes = {"q_lora_rank": 12, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 8}
    return tiny("deepseek_v3", num_key_value_heads=6, first_k_dense_replace=2, **sizes)


def with_shared_key(whole, is_sound):
    """The latent's gradient is summed as it leaves the cut kv_b_proj. The rotary key passes that by."""
    model = megatron(whole)
    for block in model.model.layers if is_sound else ():
        block.self_attn.kv_a_proj_with_mqa.register_forward_hook(
            lambda _, _args, y: torch.cat([y[..., :16], with_summed_gradient(y[..., 16:])], -1)
        )
    return model


class Experts(nn.Module):
    def __init__(self, count, hidden, width):
        super().__init__()
        self.up = nn.Parameter(torch.randn(count, hidden, width) / hidden**0.5)
        self.down = nn.Parameter(torch.randn(count, width, hidden) / width**0.5)

    def forward(self, x, scores):
        return mixed(x, scores, self.up, self.down)


def mixed(x, scores, up, down):
    return torch.einsum("btew,ewh,bte->bth", torch.einsum("bth,ehw->btew", x, up).tanh(), down, scores)


class Mixture(nn.Module):
    def __init__(self, hidden, count):
        super().__init__()
        self.router, self.experts = nn.Linear(hidden, count, bias=False), Experts(count, hidden, 16)

    def forward(self, x):
        scores = self.router(x).softmax(-1)
        best, chosen = scores.topk(2)
        return self.experts(x, torch.zeros_like(scores).scatter(-1, chosen, best / best.sum(-1, keepdim=True)))


def mixture(count=4, **changes):
    model = tiny("llama", **changes)
    for block in model.model.layers:
        block.mlp = Mixture(model.config.hidden_size, count)
    return model


def with_cut_experts(whole, is_sound):
    """The scores multiply partial sums, so their gradient is one too."""
    model = megatron(whole)
    for experts in (block.mlp.experts for block in model.model.layers):
        experts.up = nn.Parameter(distribute_tensor(experts.up.detach(), mesh("tp"), [Shard(2)]))
        experts.down = nn.Parameter(distribute_tensor(experts.down.detach(), mesh("tp"), [Shard(1)]))

        def forward(x, scores, own=experts):
            scores = with_summed_gradient(scores) if is_sound else scores
            y = mixed(with_summed_gradient(x), scores, own.up.to_local(), own.down.to_local())
            return moved(y, Partial(), Replicate())

        experts.forward = forward
    return model


def with_dealt_experts(whole, is_sound):
    """An expert sees every replica's tokens, so its gradient is their sum where the others' is their mean."""
    model, dealt = copy.deepcopy(whole), set()
    for experts in (block.mlp.experts for block in model.model.layers):
        for key, weight in list(experts.named_parameters()):
            setattr(experts, key, nn.Parameter(distribute_tensor(weight.detach(), mesh("ep"), [Shard(0)])))
        for weight in experts.parameters():
            dealt.add(weight)
            if is_sound:
                weight.register_hook(lambda gradient: gradient / dist.get_world_size())

        def forward(x, scores, own=experts):
            x, scores = moved(x, Shard(0), Replicate(), Partial(), "ep"), moved(scores, Shard(0), Shard(2), None, "ep")
            return _Scattered.apply(mixed(x, scores, own.up.to_local(), own.down.to_local()))

        experts.forward = forward
    return fully_shard(model, mesh=mesh("dp"), ignored_params=dealt)


class _Scattered(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return summed(x).chunk(dist.get_world_size())[dist.get_rank()].clone()

    @staticmethod
    def backward(_context, gradient):
        return moved(gradient.contiguous(), Shard(0), Replicate(), axis="ep") + 0


class Chain(nn.Module):
    """A language model whose modules may be missing, as on a stage."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(100, 16), nn.Linear(16, 100, bias=False)
        self.first, self.second = (nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(2))
        self.head.weight = self.table.weight

    def forward(self, x):
        for module in (self.table, self.first, self.second, self.head):
            x = x if module is None else module(x)
        return x


def entropy(logits, ids):
    return nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())


def staged(whole, sums_table=True, keeps_gradients=True):
    """This rank's stage, and a step that accumulates over two runs of torch's schedule."""
    model, rank = copy.deepcopy(whole), dist.get_rank()
    for name in ("second", "head") if rank == 0 else ("table", "first"):
        setattr(model, name, None)
    shapes = [torch.zeros(2, 9, dtype=torch.int64), *(torch.zeros(2, 9, n, requires_grad=True) for n in (16, 100))]
    stage = PipelineStage(model, rank, 2, torch.device("cpu"), input_args=shapes[rank], output_args=shapes[rank + 1])
    schedule = ScheduleGPipe(stage, 1, loss_fn=lambda logits, ids: entropy(logits, ids) / 2)

    def step(_model, ids):
        for part in ids.chunk(2):
            if not keeps_gradients:
                model.zero_grad()
            schedule.step(part) if rank == 0 else schedule.step(target=part)
        if sums_table:
            dist.all_reduce((model.table or model.head).weight.grad)

    return model, step
