"""Trains a model under any layout, and goes on from the last save if there is one.

torchrun --nproc-per-node 2 train.py MODEL JOB.toml RUN STEPS
"""

import sys
from pathlib import Path

import shardwright.torch as swt
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

path, job, run, steps = sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4])
model = swt.parallelize(AutoModelForCausalLM.from_pretrained(path), job)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
saves = sorted(run.glob("step-*"))
start = swt.load(model, optimizer, saves[-1]) if saves else 0

number, count = swt.replica(model)
ids = torch.arange(64).reshape(4, 16).chunk(count)[number].to(model.device)
for step in range(start, steps):
    loss = swt.step(model, input_ids=ids, labels=ids)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")
swt.save(model, optimizer, run / f"step-{steps:06}")
dist.destroy_process_group()
