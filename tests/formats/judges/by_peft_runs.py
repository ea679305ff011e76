"""PEFT as the judge of adapters in trainers' files: torch, DCP and DeepSpeed save its models, and it folds them."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from ranks import main, on_ranks, save
from safetensors.torch import load_file
from tiny_runs import IDS, base, nudge, record_fold, write_bases
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

PLAIN = {"r": 2, "lora_alpha": 5, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
# By name: the base, and what the config has besides PLAIN.
KINDS = {
    "plain": ("llama", {}),
    "patterns": ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {"down_proj": 11}}),
    "copies": (
        "llama",
        {"target_modules": ["v_proj", "embed_tokens"], "modules_to_save": ["lm_head", "input_layernorm"]},
    ),
    "biases": ("tied", {"bias": "all"}),
    "untied": ("tied", {"modules_to_save": ["lm_head"]}),
    "dora": ("llama", {"use_dora": True}),
    "pissa": ("llama", {"init_lora_weights": "pissa"}),
    "stacks": ("moe", {"target_modules": ["q_proj"], "target_parameters": STACKS}),
    "grown": ("llama", {}),
    "classifier": ("llama", {"task_type": "SEQ_CLS"}),
}


def adapted(folder, kind="plain", name="default"):
    start, keys = KINDS[kind]
    task = (
        transformers.AutoModelForSequenceClassification if kind == "classifier" else transformers.AutoModelForCausalLM
    )
    model = base(folder, start, task)
    if kind == "grown":
        model.resize_token_embeddings(16, mean_resizing=False)
    return nudge(get_peft_model(model, LoraConfig(**PLAIN | keys), adapter_name=name))


def describe(model, run):
    model.peft_config[model.active_adapter].save_pretrained(run)
    record_fold(model, run)


def in_one_file(folder):
    for kind in KINDS:
        model = adapted(folder, kind)
        describe(model, folder / kind)
        torch.save(model.state_dict(), folder / kind / "model.pt")

    model = adapted(folder, name="policy")
    model.add_adapter("reference", LoraConfig(**PLAIN | {"r": 3, "modules_to_save": ["lm_head"]}))
    record_fold(model, folder / "several")
    for name, config in model.peft_config.items():
        config.save_pretrained(folder / "several" / name)
    torch.save(model.state_dict(), folder / "several/model.pt")

    # transformers' own way wraps the modules, and not the model.
    model, inner = adapted(folder), base(folder, "llama")
    inner.add_adapter(LoraConfig(**PLAIN))
    inner.load_state_dict(model.base_model.model.state_dict())
    describe(model, folder / "injected")
    torch.save({"model": inner.state_dict(), "epoch": 3}, folder / "injected/model.pt")


def by_dcp(folder):
    model, whole = adapted(folder), adapted(folder)
    layers = model.base_model.model.model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    for part in (layers[0], model):
        fully_shard(part, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    # No step is to change the weights, but it gives the optimizer its moments.
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0)
    model(IDS, labels=IDS, use_cache=False).loss.backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / "dcp/step-1")
    compiled = {f"_orig_mod.{name}": values for name, values in weights.items()}
    dcp.save(compiled, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "shards"), save_distributed=True))
    # As accelerate saves for Trainer.
    dcp.save({"model": get_peft_model_state_dict(whole)}, checkpoint_id=folder / "accelerate/pytorch_model_fsdp_0")
    if dist.get_rank() == 0:
        for run in ("dcp", "shards", "accelerate"):
            describe(whole, folder / run)


def by_zero(folder, stage, is_whole):
    from by_deepspeed import engine_for

    run = folder / f"zero{stage}_{'whole' if is_whole else 'alone'}"
    if dist.get_rank() == 0:
        describe(adapted(folder, "copies"), run)
    model = adapted(folder, "copies")
    # Small tensors would otherwise stay whole on every rank.
    engine = engine_for(model, stage, stage3_param_persistence_threshold=0)
    engine.save_checkpoint(run, exclude_frozen_parameters=not is_whole)
    if dist.get_rank() == 0:
        for script in run.glob("zero_to_*.py"):
            script.unlink()
        if stage == 3:
            model.save_pretrained(run, save_embedding_layers=False)
            (run / "README.md").unlink()


def write(folder):
    folder = Path(folder)
    write_bases(folder)
    in_one_file(folder)
    on_ranks(2, by_dcp, folder)
    import by_deepspeed  # noqa: F401  Each rank would import it again.

    for stage, is_whole in ((1, True), (2, False), (3, True), (3, False)):
        on_ranks(2, by_zero, folder, stage, is_whole)


def load(jobs):
    """Each job has a base, an adapter's folder, and the file for the logits that PEFT gives with them."""
    for start, adapter, result in json.loads(jobs):
        is_classifier = json.loads(Path(adapter, "adapter_config.json").read_text()).get("task_type") == "SEQ_CLS"
        task = transformers.AutoModelForSequenceClassification if is_classifier else transformers.AutoModelForCausalLM
        model = base(Path(start).parent, Path(start).name, task)
        table = load_file(Path(adapter, "adapter_model.safetensors")).get("base_model.model.model.embed_tokens.weight")
        if table is not None:
            model.resize_token_embeddings(len(table), mean_resizing=False)
        with torch.no_grad():
            save({"logits": PeftModel.from_pretrained(model, adapter)(IDS).logits}, result)


if __name__ == "__main__":
    main(write, load)
