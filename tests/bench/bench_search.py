"""`search` on real models: estimates for each CPU second, against simulating each layout from a table."""

import csv
import json
import sys
import tempfile
from pathlib import Path

from harness import SHARDWRIGHT, SHARED, interleaved, print_machine, report, run

ZOO = SHARED / "zoo/real"
ROUNDS = 3
# Model, GPUs, sequence length and global batch.
CASES = [("Llama-3.1-70B", 64, 8192, 128), ("Llama-3.1-405B", 16384, 8192, 2048), ("DeepSeek-V3", 2048, 4096, 4096)]


def search(model: str, gpus: int, seq: int, batch: int, *flags: object) -> list[object]:
    return [SHARDWRIGHT, "search", ZOO / model, "--gpu", "H100-80GB", "--gpus", gpus, "--seq", seq, "--global-batch",
            batch, "--threads", 1, "--json", *flags]  # fmt: skip


def table_of_first_case(path: Path) -> int:
    """The best layout of each mesh, as rows that are each traced, scheduled and simulated."""
    shape = {"gpu": "H100-80GB", "layers": 80, "hidden": 8192, "ffn": 28672, "heads": 64, "kv_heads": 8,
             "vocab": 128256, "seq": CASES[0][2], "global_batch": CASES[0][3]}  # fmt: skip
    rows = [shape | one["layout"] for one in json.loads(run(*search(*CASES[0], "--top", 1000)).output)["layouts"]]
    with path.open("w") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return len(rows)


def main() -> None:
    if not ZOO.exists():
        sys.exit(f"this benchmark needs {ZOO}")
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder) / "layouts.csv"
        rows = table_of_first_case(table)
        commands = {case[0]: search(*case) for case in CASES} | {"table": [SHARDWRIGHT, "estimate", "--table", table]}
        seconds = interleaved({name: lambda c=c: run(*c).cpu_seconds for name, c in commands.items()}, ROUNDS)
    baseline = rows / seconds["table"]
    print(f"baseline, each layout simulated: {rows} in {seconds['table']:.2f} CPU s, {baseline:,.0f} a second")
    for model, gpus, *_ in CASES:
        count = json.loads(run(*commands[model]).output)["estimated"]
        rate = count / seconds[model]
        detail = f"{count:,} in {seconds[model]:.2f} s, {rate / baseline:.0f}× base"
        report(f"{model} on {gpus:,}: estimates a CPU second", detail, rate / 1000, at_least=100, unit="k")
    report("Llama-3.1-405B on 16,384: CPU time", "balancer included", seconds["Llama-3.1-405B"], at_most=5, unit="s")


if __name__ == "__main__":
    main()
