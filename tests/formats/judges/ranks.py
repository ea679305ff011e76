"""What the judges share: ranks that are forks of one process, joined over gloo."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

IDS = torch.tensor([[3, 17, 5, 30, 11, 2, 36, 8]])


def on_ranks(world, work, *arguments):
    def rank_main(rank, meeting):
        # The fork has lost the pool, and autograd's threads would race to make it again.
        torch.set_num_threads(1)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=world)
        work(*arguments)
        dist.barrier()

    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=rank_main, args=(rank, f"{folder}/meeting")) for rank in range(world)]
        for rank in ranks:
            rank.start()
        while any(rank.is_alive() for rank in ranks) and not any(rank.exitcode for rank in ranks):
            ranks[0].join(0.05)
        for rank in ranks:
            if rank.is_alive():
                rank.kill()
        if any(rank.exitcode != 0 for rank in ranks):
            sys.exit(f"{work.__name__} failed")


def run_uncompiled():
    """The trainers decorate small functions for speed, with a compiler or with what torch no longer has."""
    torch.jit.script = torch.compile = lambda function=None, **_: function or (lambda later: later)


def save(tensors, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}, path)


def main(*commands):
    """Runs the function that the first argument names."""
    torch.set_num_threads(1)
    {command.__name__: command for command in commands}[sys.argv[1]](*sys.argv[2:])
