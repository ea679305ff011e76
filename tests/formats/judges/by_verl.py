"""verl as the judge: its FSDPCheckpointManager saves a step on CPU ranks, and its merger says what the model is."""

# ruff: noqa: E402
import copy
import os
import shutil
import sys
from pathlib import Path

os.environ.update(RAY_USAGE_STATS_ENABLED="0", WANDB_MODE="disabled", HF_HUB_OFFLINE="1")
# It imports every trainer that is installed, and only its FSDP one is wanted.
sys.modules.update(megatron=None, torchtitan=None)

import torch
import torch.distributed as dist
import transformers
from omegaconf import OmegaConf
from peft import LoraConfig, get_peft_model
from ranks import main, on_ranks
from tiny_runs import IDS, base, nudge, record_fold, tokenizer, write_bases
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from verl.model_merger.__main__ import main as merge
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

STEP = "global_step_4"
MERGED = {"dense": "actor", "tied": "actor", "fsdp1": "actor", "moe": "actor", "critic": "critic", "lora": "actor"}


def save_step(model, place, version=2, mesh=(2,), contents=("model",), **options):
    mesh = init_device_mesh("cpu", mesh, mesh_dim_names=("ddp", "fsdp")[-len(mesh) :])
    if version == 1:
        model = FullyShardedDataParallel(model, device_mesh=mesh, device_id=torch.device("cpu"))
    else:
        for part in [*(m for m in model.modules() if type(m).__name__.endswith("DecoderLayer")), model]:
            fully_shard(part, mesh=mesh)
    # The step only gives the optimizer its moments.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    model(IDS, use_cache=False).logits.sum().backward()
    optimizer.step()
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    config = OmegaConf.create({"save_contents": list(contents), "load_contents": list(contents), **options})
    FSDPCheckpointManager(model, optimizer, schedule, tokenizer(), config).save_checkpoint(str(place), global_step=4)


def with_lora(bases, run, start="llama", **keys):
    config = LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=6, **{"target_modules": "all-linear"} | keys)
    model = nudge(get_peft_model(base(bases, start), config))
    if dist.get_rank() == 0:
        record_fold(copy.deepcopy(model), run)
    return model


def train(folder):
    bases = folder / "bases"
    save_step(nudge(base(bases, "llama")), folder / "dense" / STEP / "actor")
    critic = base(bases, "llama", transformers.AutoModelForTokenClassification, num_labels=1)
    save_step(nudge(critic), folder / "dense" / STEP / "critic")
    save_step(nudge(base(bases, "tied")), folder / "tied" / STEP / "actor", mesh=(1, 2), contents=("model", "hf_model"))
    save_step(nudge(base(bases, "llama")), folder / "fsdp1" / STEP / "actor", version=1)
    save_step(nudge(base(bases, "moe")), folder / "moe" / STEP / "actor")
    save_step(with_lora(bases, folder / "lora"), folder / "lora" / STEP / "actor", contents=("model", "optimizer"))
    save_step(with_lora(bases, folder / "lora_only"), folder / "lora_only" / STEP / "actor", save_lora_only=True)
    stacks = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    save_step(with_lora(bases, folder / "lora_moe", "moe", **stacks), folder / "lora_moe" / STEP / "actor")


def write(folder):
    folder = Path(folder)
    write_bases(folder / "bases")
    on_ranks(2, train, folder)
    # What its trainer puts around the workers' folders.
    torch.save({"_num_yielded": 4}, folder / "dense" / STEP / "data.pt")
    (folder / "dense/latest_checkpointed_iteration.txt").write_text("4")
    for name, role in MERGED.items():
        step = folder / ("dense" if role == "critic" else name) / STEP / role
        target = folder / "merged" / name
        sys.argv = ["merger", "merge", "--backend", "fsdp", "--local_dir", str(step), "--target_dir", str(target)]
        merge()
        for file in target.glob("*" if name == "lora" else "*.json"):
            if file.is_file():
                file.unlink()
    for name in ("tied", "moe"):
        shutil.rmtree(folder / "bases" / name)


if __name__ == "__main__":
    main(write)
