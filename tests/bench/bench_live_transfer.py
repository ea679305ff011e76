"""Moves a Llama from two ranks under FSDP2 to two others under tp, against full_tensor() and a broadcast.

It needs torch, transformers and the package: run it with the peers' Python.
"""

import argparse
import sys
import time
from pathlib import Path

from harness import ROOT, interleaved, print_machine, report

sys.path += [str(ROOT / folder) for folder in ("tests", "tests/live", "core/api/python")]
from processes import on_ranks  # isort: skip  It says where the library is.

import shardwright.torch as swt
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

HIDDEN, WIDTH, VOCABULARY = 1024, 2816, 16000
MB = 10**6


def llama(megabytes):
    """In f32, with a table and a head that take an eighth, and no values yet."""
    block_bytes = 4 * (HIDDEN * HIDDEN * 5 // 2 + 3 * HIDDEN * WIDTH)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY * megabytes // 1000 // 2 * 2,
        hidden_size=HIDDEN,
        intermediate_size=WIDTH,
        num_hidden_layers=max(round(megabytes * MB * 7 / 8 / block_bytes), 1),
        num_attention_heads=16,
        num_key_value_heads=4,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    return model.to_empty(device="cpu")


def figure(file, key):
    """Of this process, by the kernel."""
    return int(Path("/proc/self", file).read_text().partition(key + ":")[2].split()[0])


def gather_and_broadcast(model, room, group):
    rank = dist.get_rank()
    for parameter in model.parameters():
        whole = parameter.full_tensor() if rank < 2 else room[: parameter.numel()].view(parameter.shape)
        if rank != 1:
            dist.broadcast(whole, 0, group)
        if rank >= 2:
            cuts = [one.dim for one in parameter.placements if isinstance(one, Shard)]
            parameter.to_local().copy_(whole.chunk(2, cuts[0])[rank - 2] if cuts else whole)


@torch.no_grad()
def measure(megabytes, rounds):
    rank, mesh, group = dist.get_rank(), DeviceMesh("cpu", [0, 1]), dist.new_group([0, 2, 3])
    model = llama(megabytes)
    for parameter in model.parameters():
        parameter.zero_()
    if rank < 2:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    else:
        swt.parallelize(model, tp=2, ranks=[2, 3])
    shards = [parameter.to_local() for parameter in model.parameters()]
    torch.manual_seed(rank)
    for shard in shards if rank < 2 else ():
        shard.uniform_()
    room = torch.zeros(max(parameter.numel() for parameter in model.parameters()))
    jobs = {
        "ours": swt.Transfer(model, None) if rank < 2 else swt.Transfer(None, model),
        "theirs": lambda: gather_and_broadcast(model, room, group),
    }

    # The first call plans too, and counts.
    Path("/proc/self/clear_refs").write_text("5")
    resident, written, start = figure("status", "VmRSS"), figure("io", "wchar"), time.perf_counter()
    jobs["ours"]()
    found = {
        "first_seconds": time.perf_counter() - start,
        "extra_mib": (figure("status", "VmHWM") - resident) / 1024,
        "sent": figure("io", "wchar") - written,
        "needed": sum(shard.nbytes for shard in shards) if rank >= 2 else 0,
        "whole": sum(parameter.numel() * parameter.itemsize for parameter in model.parameters()),
    }
    ours = [shard.clone() for shard in shards] if rank >= 2 else []
    jobs["theirs"]()
    assert all(map(torch.equal, ours, shards)), "the two ways give different weights"
    del ours

    def timed(job, cpu_seconds):
        dist.barrier()
        start, used = time.perf_counter(), time.process_time()
        job()
        dist.barrier()
        cpu_seconds.append(time.process_time() - used)
        return time.perf_counter() - start

    used = {name: [] for name in jobs}
    seconds = interleaved({name: lambda name=name: timed(jobs[name], used[name]) for name in jobs}, rounds)
    return found | {"seconds": seconds, "cpu_seconds": {name: sum(one[1:]) / rounds for name, one in used.items()}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=int, default=1000, help="the size of the model")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print_machine()
    ranks = on_ranks(4, measure, arguments.mb, arguments.rounds, seconds=1800)
    print(f"{ranks[0]['whole'] / MB:.0f} MB; the first call, which plans, takes {ranks[2]['first_seconds']:.2f} s")
    cpu = {name: sum(rank["cpu_seconds"][name] for rank in ranks) for name in ("ours", "theirs")}
    for what, times in (("speed", ranks[0]["seconds"]), ("the same by the CPU time of all ranks", cpu)):
        detail = f"{times['ours']:.2f} s against {times['theirs']:.2f} s"
        report(what, detail, times["theirs"] / times["ours"], at_least=2)
    sent, needed = (sum(rank[key] for rank in ranks) for key in ("sent", "needed"))
    assert sent >= needed, "the kernel has not counted what was sent"
    detail = f"{sent / MB:.1f} MB for {needed / MB:.1f} MB"
    report("bytes sent beyond what the targets hold", detail, 100 * (sent / needed - 1), at_most=1, unit="%")
    report("extra memory", "the most on any rank", max(rank["extra_mib"] for rank in ranks), at_most=128, unit=" MiB")


if __name__ == "__main__":
    main()
