"""Running gpt2 against transformers and bare OpenBLAS, rule inference against DTensor, and verify's memory."""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from harness import BUILD, ROOT, SHARDWRIGHT, interleaved, make_big, print_machine, report, run

GPT2 = "openai-community/gpt2"
TOKENS, DECODED = 256, 32
CORES = min(2, len(os.sched_getaffinity(0)))


def start(*arguments, **variables):
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", **variables}
    return subprocess.Popen(
        [BUILD / "tests/spmd", *map(str, arguments)], stdout=subprocess.PIPE, text=True, env=environment
    )


def words(process):
    output = process.communicate()[0]
    assert process.returncode == 0
    return output.split()


def median_seconds(task, rounds):
    def timed():
        begin = time.perf_counter()
        task()
        return time.perf_counter() - begin

    return interleaved({"task": timed}, rounds)["task"]


def medians(rounds, measure):
    return [statistics.median(column) for column in zip(*(measure() for _ in range(rounds)), strict=True)]


def load_gpt2():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32).eval()


@torch.inference_mode()
def forward(rounds, _):
    model, ids = load_gpt2(), torch.randint(50257, (1, TOKENS))
    for threads in sorted({1, CORES}):
        torch.set_num_threads(threads)

        def measure(threads=threads):
            ours, bare, forward.kernel = words(start("forward", GPT2, TOKENS, 1, threads))
            return float(ours), float(bare), median_seconds(lambda: model(ids, use_cache=False), 3)

        ours, bare, theirs = medians(rounds, measure)
        what = f"gpt2, {TOKENS} tokens, {threads} core{'s' * (threads > 1)}"
        report(f"{what} / transformers", f"{ours:.3f} s / {theirs:.3f} s", ours / theirs, at_most=0.9)
        report(f"{what} / bare sgemm", f"{ours:.3f} s / {bare:.3f} s ({forward.kernel})", ours / bare, at_most=1.25)


@torch.inference_mode()
def decode(rounds, _):
    model = load_gpt2()
    torch.set_num_threads(1)
    options = {"max_new_tokens": DECODED, "min_new_tokens": DECODED, "do_sample": False, "pad_token_id": 0}

    def measure():
        ours, bare, _ = words(start("decode", GPT2, DECODED))
        return (
            float(ours),
            float(bare),
            median_seconds(lambda: model.generate(torch.tensor([[464]]), **options), 1) / DECODED,
        )

    ours, bare, theirs = medians(rounds, measure)
    report(
        "decoding, tokens a second / transformers'", f"{1 / ours:.1f} / {1 / theirs:.1f}", theirs / ours, at_least=1.3
    )
    report("decoding, time / bare sgemv", f"{ours * 1e3:.1f} ms / {bare * 1e3:.1f} ms", ours / bare, at_most=1.15)


def scaling(rounds, _):
    def seconds(tp, copies):
        processes = [start("forward", GPT2, TOKENS, tp, tp, WITHOUT_BARE="1") for _ in range(copies)]
        return statistics.mean(float(words(process)[0]) for process in processes)

    s = interleaved({"one": lambda: seconds(1, 1), "two": lambda: seconds(1, 2), "tp": lambda: seconds(2, 1)}, rounds)
    ours, ideal = s["one"] / s["tp"], 2 * s["one"] / s["two"]
    report("speed-up of tp 2 / of two separate runs", f"{ours:.2f} / {ideal:.2f}", ours / ideal, at_least=0.85)


def dtensor_seconds():
    """Uncached propagation, for the same ops, shapes and meshes in the same order as `spmd rules`."""
    import torch.distributed as dist
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard, _redistribute
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
    from torch.distributed.tensor._op_schema import OpSchema
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.set_num_threads(1)
    aten, propagator = torch.ops.aten, DTensor._op_dispatcher.sharding_propagator
    for sizes in [(4,), (2, 4), (2, 2, 2)]:
        world = torch.Size(sizes).numel()
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
        mesh = DeviceMesh("cpu", torch.arange(world).reshape(sizes))

        def spec(shape, batch, last, dtype=torch.float32, mesh=mesh):
            meta = TensorMeta(torch.Size(shape), torch.empty(shape, device="meta").stride(), dtype)
            return DTensorSpec(mesh, (*[batch] * (mesh.ndim - 1), last), meta)

        cases = {
            aten.mm.default: lambda: (
                spec((512, 1024), Shard(0), Replicate()),
                spec((1024, 4096), Replicate(), Shard(1)),
            ),
            aten.embedding.default: lambda: (
                spec((32000, 1024), Replicate(), Shard(0)),
                spec((8, 512), Shard(0), Replicate(), torch.int64),
            ),
            aten._scaled_dot_product_flash_attention.default: lambda: tuple(
                spec((8, 16, 512, 64), Shard(0), Shard(1)) for _ in "qkv"
            ),
        }
        for op, operands in cases.items():
            times = []
            for _ in range(13):
                for value in vars(_redistribute).values():
                    getattr(value, "cache_clear", lambda: None)()
                _redistribute.clear_redistribute_planner_cache()
                schema = OpSchema(op, operands(), {})
                begin = time.process_time()
                propagator.propagate_op_sharding_non_cached(schema)
                times.append(time.process_time() - begin)
            yield statistics.median(times[3:])
        dist.destroy_process_group()


def rules(*_):
    theirs = statistics.geometric_mean(dtensor_seconds())
    ours = statistics.geometric_mean(map(float, words(start("rules"))))
    report(
        "DTensor's uncached inference / ours",
        f"{theirs * 1e3:.2f} ms / {ours * 1e6:.2f} µs",
        theirs / ours,
        at_least=500,
    )


def verify_memory(_, folder):
    def peak(model):
        return run(SHARDWRIGHT, "verify", model, "--tp", 8, "--seq", 64, "--threads", 2).peak_mib

    usual = peak(make_big(folder / "2gb", 2))
    report("verify, 2 GB at tp 8: peak memory", "14 layers", usual, at_most=400, unit=" MiB")
    deep = peak(make_big(folder / "deep", 17.29))
    shutil.rmtree(folder / "deep")
    report("with ten times the layers / that", f"{deep:.0f} MiB / {usual:.0f} MiB", deep / usual, at_most=1.05)


def main():
    parts = {part.__name__: part for part in (forward, decode, scaling, rules, verify_memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where to work (20 GB); the 2 GB model is kept there")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments, _ = parser.parse_known_args()
    print_machine()
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as scratch:
        for name in arguments.only:
            parts[name](arguments.rounds, arguments.folder or Path(scratch))


if __name__ == "__main__":
    main()
