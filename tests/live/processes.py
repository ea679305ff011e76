"""Ranks that are forks of this process, joined over gloo on loopback."""

import contextlib
import datetime
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import support  # noqa: F401  It says where the library is.
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

# A fork could not use threads that its parent had started.
torch.set_num_threads(1)


class RankFailed(AssertionError):
    pass


def on_ranks(world, work, *arguments, seconds=300):
    """What `work` returns on each rank. The first that raises ends them all."""

    def main(rank, folder):
        try:
            # The fork has lost the pool, and autograd's threads would race to make it again.
            torch.set_num_threads(1)
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), GLOO_SOCKET_IFNAME="lo")
            limit = datetime.timedelta(seconds=seconds)
            dist.init_process_group("gloo", f"file://{folder}/meeting", limit, world, rank)
            (folder / f"result-{rank}").write_bytes(pickle.dumps(work(*arguments)))
            dist.barrier()
        except BaseException:
            (folder / f"error-{time.monotonic():020.6f}").write_text(f"on rank {rank}: {traceback.format_exc()}")
            os._exit(1)
        os._exit(0)

    with tempfile.TemporaryDirectory() as name:
        folder, fork = Path(name), multiprocessing.get_context("fork")
        ranks = [fork.Process(target=main, args=(rank, folder)) for rank in range(world)]
        for rank in ranks:
            rank.start()
        end = time.monotonic() + seconds
        while (alive := [one.sentinel for one in ranks if one.is_alive()]) and time.monotonic() < end:
            if any(one.exitcode for one in ranks):
                break
            multiprocessing.connection.wait(alive, 1)
        for rank in ranks:
            rank.kill()
            rank.join()
        if not all((folder / f"result-{rank}").exists() for rank in range(world)):
            errors = sorted(folder.glob("error-*"))
            raise RankFailed(errors[0].read_text() if errors else f"the ranks ended with {[r.exitcode for r in ranks]}")
        return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(world)]


class _Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.name().replace("_", "")
        for kind in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"):
            if "c10d" in name and kind.replace("_", "") in name:
                self.counts[kind] += 1
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def collectives_run():
    """Counts those that reach torch's dispatcher, by kind."""
    with _Counting() as mode:
        yield mode.counts
