"""DeepSpeed as the judge: it trains and saves on the CPU, and its zero_to_fp32 says what the weights are."""

import os
import sys
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_optimizer_state
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from ranks import main, on_ranks, save

# Its shared-memory collectives would be compiled on first use. gloo does the same work.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None


class Model(torch.nn.Module):
    """No size divides by the ranks. It has a tie, a frozen layer, a buffer, and a tensor of three dims."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(11, 7)
        self.conv = torch.nn.Conv1d(7, 5, 3, padding=1)
        self.frozen = torch.nn.Linear(5, 7).requires_grad_(False)
        self.norm = torch.nn.LayerNorm(7)
        self.head = torch.nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("counts", torch.arange(4))

    def forward(self, ids):
        return self.head(self.norm(self.frozen(self.conv(self.embed(ids).mT).mT))).float().square().mean()


def engine_for(model, stage, bf16=False, **zero):
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if (p.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": bf16},
              "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000,
                                    "allgather_bucket_size": 1000, **zero}}  # fmt: skip
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)[0]


def train(folder, stage, options):
    torch.manual_seed(0)
    model = Model()
    engine = engine_for(model, stage, **options)
    for step in range(2):
        engine.backward(engine((torch.arange(5)[None] + step + dist.get_rank()) % 11))
        engine.step()
    engine.save_checkpoint(folder)
    if stage < 3:
        # It links parameters to their moments after the first group's first step, too soon for the second group.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    moments = {f"optimizer.state.{name}.{kind}": safe_get_full_optimizer_state(parameter, kind)
               for name, parameter in model.named_parameters() if parameter.requires_grad
               for kind in ("exp_avg", "exp_avg_sq")}  # fmt: skip
    dist.barrier()
    if dist.get_rank() == 0:
        save(moments, f"{folder}_moments.safetensors")
        save(get_fp32_state_dict_from_zero_checkpoint(folder), f"{folder}.safetensors")
        # Copies of DeepSpeed's own source.
        for script in folder.glob("*.py"):
            script.unlink()


def write(folder):
    for stage, world, options in ((1, 2, {"bf16": True}), (2, 3, {}), (3, 3, {"sub_group_size": 20})):
        on_ranks(world, train, Path(folder) / f"zero{stage}", stage, options)


if __name__ == "__main__":
    main(write)
