"""What many families cost at start-up, and the memory that verifying a mixture of experts takes."""

import os
import random
import shutil
import statistics

from bench_models import fill
from harness import BUILD, ROOT, SHARDWRIGHT, SHARED, report, run, run_parts


class Bench:
    def __init__(self, folder, rounds):
        self.folder, self.rounds, self.out = folder, rounds, folder / "out"


def with_llama_alone(folder):
    """A copy of the build that has no other family."""
    shutil.copytree(BUILD / "plugins", folder / "plugins", ignore=shutil.ignore_patterns("families", "*.p", "*.a"))
    for path in [SHARDWRIGHT, *BUILD.glob("libshardwright.so.?")]:
        shutil.copy(path, folder)
    shutil.copy(ROOT / "plugins/families/llama.toml", folder / "plugins")
    return folder / "shardwright"


def starting(bench):
    """SHARDWRIGHT_BEFORE may name an earlier build's command, to compare with that too."""
    programs = {"all": SHARDWRIGHT, "Llama's alone": with_llama_alone(bench.out)}
    if before := os.environ.get("SHARDWRIGHT_BEFORE"):
        programs["the earlier build"] = before
    job = ("plan", SHARED / "zoo/real/Llama-3.1-405B", "--tp", 8, "--pp", 16)
    # Whichever runs after another program is slower, so the order changes.
    times = {name: [] for name in programs}
    for _ in range(12 * bench.rounds):
        for name in random.sample(list(programs), len(programs)):
            times[name].append(run(programs[name], *job).seconds)
    s = {name: statistics.median(values) for name, values in times.items()}
    for name in list(programs)[1:]:
        detail = f"{1000 * s['all']:.1f} ms / {1000 * s[name]:.1f} ms"
        report(
            f"plan Llama 405B: all families / {name}",
            detail,
            s["all"] / s[name],
            at_most=1.05 if "alone" in name else 1,
        )


def mixture(bench):
    """Each expert is 24 MiB as f32. Sixteen times as many should need no more memory."""
    config = {"model_type": "qwen3_moe", "dtype": "bfloat16", "hidden_size": 1024, "moe_intermediate_size": 2048}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 8, "vocab_size": 128}
    peaks = {}
    for experts in (4, 64):
        model = fill(
            bench.folder / f"{experts}-experts",
            config | {"num_experts": experts, "num_experts_per_tok": 2},
            finite=True,
        )
        for layout in ("--tp", "--ep"):
            peaks[experts, layout] = run(SHARDWRIGHT, "verify", model, layout, 2).peak_mib
    for layout in ("--tp", "--ep"):
        detail = f"{peaks[64, layout]:.0f} MiB / {peaks[4, layout]:.0f} MiB"
        report(f"verify {layout} 2: 64 experts / 4", detail, peaks[64, layout] / peaks[4, layout], at_most=1.5)


if __name__ == "__main__":
    run_parts(__doc__, Bench, [starting, mixture], rounds=5, gb=1)
