"""torch as the judge: it writes checkpoints, and loads ours."""

import argparse
import json
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import IDS, main, on_ranks, save
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

HEADS, KV_HEADS, HEAD, HIDDEN = 4, 2, 4, 16


def llama(layers=1, **changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 38, "hidden_size": HIDDEN, "intermediate_size": 22, "num_hidden_layers": layers,
             "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "rms_norm_eps": 1e-5}  # fmt: skip
    model = LlamaForCausalLM(LlamaConfig(**sizes | changes))
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.4)
    return model


def sharded(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


class Run:
    """Every rank sees the same batch, so the losses do not depend on how many there are."""

    def __init__(self):
        self.model = sharded(llama())
        matrices, vectors = ([p for p in self.model.parameters() if p.ndim == ndim] for ndim in (2, 1))
        self.optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], lr=0.02)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, step_size=2, gamma=0.5)

    def train(self, steps):
        losses = []
        for step in steps:
            ids = (IDS + 5 * step) % 38
            loss = self.model(ids, labels=ids).loss
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            losses.append(loss.item())
        return losses

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "lr_scheduler": self.scheduler.state_dict()}


def whole(tensors):
    return {name: t.full_tensor() if isinstance(t, DTensor) else t.clone() for name, t in tensors.items()}


def save_by_rank(folder, **states):
    folder.mkdir(parents=True, exist_ok=True)
    for kind, state in states.items():
        torch.save(state, folder / f"{kind}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")


def write_run(folder):
    run = Run()
    run.train(range(3))
    actor = folder / "verl/global_step_3/actor"
    extra = {"lr_scheduler": run.scheduler.state_dict(), "rng": {"cpu": torch.get_rng_state()[:8].clone()}}
    save_by_rank(actor, model=run.model.state_dict(), optim=run.optimizer.state_dict(), extra_state=extra)
    state = run.state()
    dcp.save(state, checkpoint_id=folder / "dcp")
    writer = dcp.HuggingFaceStorageWriter(str(folder / "dcp_safetensors"), save_distributed=True)
    dcp.save(state["model"], storage_writer=writer)
    weights = whole(state["model"])
    moments = whole({f"optimizer.state.{name}.{kind}": value for name, of_one in state["optimizer"]["state"].items()
                     for kind, value in of_one.items()})  # fmt: skip
    losses = run.train(range(3, 7))
    if dist.get_rank() == 0:
        for place in (folder / "trained", actor / "huggingface"):
            run.model.config.save_pretrained(place)
        save(weights, folder / "trained/model.safetensors")
        save(moments, folder / "moments.safetensors")
        (folder / "verl/latest_checkpointed_iteration.txt").write_text("3")
        (folder / "losses.json").write_text(json.dumps(losses) + "\n")


def write_grid(folder):
    """FSDP2 over tensor parallelism, where neither divides 22 rows evenly into four."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = llama()
    model.load_state_dict(load_file(folder / "trained/model.safetensors"))
    styles = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    parallelize_module(model.model.layers[0].mlp, mesh["tp"], styles)
    save_by_rank(folder / "verl_grid", model=sharded(model, mesh["dp"]).state_dict())


def write_single_files(folder):
    model = llama()
    model.load_state_dict(load_file(folder / "trained/model.safetensors"))
    state = model.state_dict()
    model.config.save_pretrained(folder / "bin")
    files = {name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, folder / "bin" / file)
    (folder / "bin/pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))

    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    wrapped = {"module._orig_mod." + name: tensor for name, tensor in model.named_parameters()}
    ema = {name: 2 * tensor for name, tensor in state.items()}
    torch.save({"ema": ema, "model": wrapped, "args": argparse.Namespace(lr=0.1), "epoch": 3}, folder / "nested.pt")


def meta_logits(w, base):
    """The forward pass of Meta's reference code, which turns neighbours as complex numbers."""
    length = IDS.shape[1]
    angles = torch.outer(torch.arange(length), base ** (-torch.arange(0, HEAD, 2) / HEAD))
    turn = torch.polar(torch.ones_like(angles), angles)[:, None]

    def norm(x, name):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * w[name + ".weight"]

    def linear(x, name):
        return x @ w[f"layers.0.{name}.weight"].T

    def turned(x):
        return torch.view_as_real(torch.view_as_complex(x.reshape(length, -1, HEAD // 2, 2)) * turn).flatten(2)

    x = w["tok_embeddings.weight"][IDS[0]]
    q, k, v = (linear(norm(x, "layers.0.attention_norm"), "attention.w" + part) for part in "qkv")
    heads = [part.transpose(0, 1)[None] for part in (turned(q), turned(k), v.view(length, -1, HEAD))]
    mixed = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    x = x + linear(mixed[0].transpose(0, 1).flatten(1), "attention.wo")
    h = norm(x, "layers.0.ffn_norm")
    x = x + linear(
        torch.nn.functional.silu(linear(h, "feed_forward.w1")) * linear(h, "feed_forward.w3"), "feed_forward.w2"
    )
    return (norm(x, "norm") @ w["output.weight"].T)[None]


def meta_weights():
    """Each tensor, with the dim that Meta cuts."""
    torch.manual_seed(1)
    shapes = {"tok_embeddings": ((40, 16), 0), "output": ((40, 16), 0), "norm": ((16,), None),
              "attention_norm": ((16,), None), "ffn_norm": ((16,), None), "attention.wq": ((16, 16), 0),
              "attention.wk": ((8, 16), 0), "attention.wv": ((8, 16), 0), "attention.wo": ((16, 16), 1),
              "feed_forward.w1": ((24, 16), 0), "feed_forward.w3": ((24, 16), 0),
              "feed_forward.w2": ((16, 24), 1)}  # fmt: skip
    top = ("tok_embeddings", "output", "norm")
    return {f"{'' if name in top else 'layers.0.'}{name}.weight": (0.4 * torch.randn(shape), dim)
            for name, (shape, dim) in shapes.items()}  # fmt: skip


def write_meta(folder):
    weights = meta_weights()
    logits = meta_logits({name: tensor for name, (tensor, _) in weights.items()}, 500.0)
    save({"input_ids": IDS, "logits": logits}, folder / "meta_logits.safetensors")
    # Llama 2 cuts the table's columns. Llama 3 cuts its rows, and on many ranks repeats KV heads.
    for name, tp, table_dim, vocab in (("meta2", 2, 1, -1), ("meta3", 4, 0, 40)):
        (folder / name).mkdir()
        for rank in range(tp):
            shards = {"rope.freqs": torch.ones(2)}
            for key, (tensor, dim) in weights.items():
                if ".wk." in key or ".wv." in key:
                    shards[key] = tensor.chunk(KV_HEADS)[rank * KV_HEADS // tp].clone()
                else:
                    dim = table_dim if key.startswith("tok") else dim
                    shards[key] = tensor if dim is None else tensor.chunk(tp, dim)[rank].clone()
            torch.save(shards, folder / name / f"consolidated.{rank:02}.pth")
        params = {"dim": 16, "n_layers": 1, "n_heads": HEADS, "n_kv_heads": KV_HEADS, "vocab_size": vocab,
                  "norm_eps": 1e-5, "rope_theta": 500.0, "multiple_of": 8}  # fmt: skip
        (folder / name / "params.json").write_text(json.dumps(params) + "\n")


def write_titan(folder):
    """Meta's model as torchtitan 0.2 and 0.4 name and fuse it, beside flattened optimizer state."""
    mesh = init_device_mesh("cpu", (2,))
    plain = {name: tensor for name, (tensor, _) in meta_weights().items()}
    fused = dict(plain)
    fused["lm_head.weight"] = fused.pop("output.weight")
    groups = [fused.pop(f"layers.0.attention.w{part}.weight").view(KV_HEADS, -1, HIDDEN) for part in "qkv"]
    fused["layers.0.attention.qkv_linear.wqkv.weight"] = torch.cat(groups, 1).flatten(0, 1)
    fused["layers.0.feed_forward.w13.weight"] = torch.stack(
        [fused.pop(f"layers.0.feed_forward.w{n}.weight") for n in "13"]
    )
    for name, weights in (("titan_plain", plain), ("titan_fused", fused)):
        state = {key: distribute_tensor(tensor, mesh, [Shard(0)]) for key, tensor in weights.items()}
        optimizer = {
            f"state.{key}.exp_avg": -tensor for key, tensor in state.items() if "attention.q" in key or "wq" in key
        }
        dcp.save(state | {"optimizer": optimizer, "train_state": {"step": 20}}, checkpoint_id=folder / name / "step-20")


def write(folder):
    folder = Path(folder)
    on_ranks(2, write_run, folder)
    on_ranks(4, write_grid, folder)
    on_ranks(2, write_titan, folder)
    write_single_files(folder)
    write_meta(folder)


def resume(checkpoint, world, result):
    def resumed():
        run = Run()
        state = run.state()
        dcp.load(state, checkpoint_id=checkpoint)
        set_state_dict(run.model, run.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        run.scheduler.load_state_dict(state["lr_scheduler"])
        losses = run.train(range(3, 7))
        if dist.get_rank() == 0:
            Path(result).write_text(json.dumps(losses))

    on_ranks(int(world), resumed)


def load(world, *jobs):
    """Loads each checkpoint into DTensors cut by columns (gloo cannot gather fp8), and saves them beside it."""

    def loaded():
        mesh = init_device_mesh("cpu", (int(world),))
        for checkpoint in jobs:
            classic = (Path(checkpoint) / ".metadata").exists()
            reader = dcp.FileSystemReader(checkpoint) if classic else dcp.HuggingFaceStorageReader(checkpoint)
            state = {
                name: distribute_tensor(
                    torch.zeros(item.size, dtype=item.properties.dtype),
                    mesh,
                    [Shard(len(item.size) - 1) if item.size and item.properties.dtype.itemsize > 1 else Replicate()],
                    src_data_rank=None,
                )
                for name, item in reader.read_metadata().state_dict_metadata.items()
            }
            dcp.load(state, storage_reader=reader)
            tensors = whole(state)
            if dist.get_rank() == 0:
                save(tensors, f"{checkpoint}.safetensors")

    on_ranks(int(world), loaded)


if __name__ == "__main__":
    main(write, resume, load)
