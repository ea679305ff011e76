"""`estimate` against the measured runs, each judged by a fit that left its (model, GPU count) group out.

With --refit, the fits to all runs are also written into configs/stacks.
"""

import csv
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from harness import ROOT, SHARDWRIGHT, SHARED, report, run

Row = dict[str, Any]

MEASURED = SHARED / "measured"
MARKER = "# Below: what `estimate --calibrate` gave."
# A stack comes after any that it extends.
SETS = {
    "megatron-core": ["simumax_b200"],
    "megatron-bridge": ["megatron_bridge"],
    "megatron-lm": ["selene_2021", "selene_2022"],
    "llm-foundry": ["mpt"],
    "nanotron": ["nanotron"],
    "torchtitan": ["torchtitan"],
}
STEP_TARGETS = {"simumax_b200": 5, "selene_2021": 4, "selene_2022": 5, "mpt": 4, "nanotron": 8, "megatron_bridge": 12,
                "torchtitan": 12}  # fmt: skip


def rows_of(name: str) -> list[Row]:
    with (MEASURED / f"{name}.csv").open() as file:
        return [row | {"set": name} for row in csv.DictReader(file)]


def held_out(stack: str, folder: Path, refit: bool) -> list[Row]:
    rows = [row for name in SETS[stack] for row in rows_of(name)]
    table, profile = folder / f"{stack}.csv", folder / f"{stack}.toml"
    with table.open("w") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    answer = json.loads(run(SHARDWRIGHT, "estimate", "--calibrate", table, "-o", profile, "--json").output)
    if refit:
        shipped = ROOT / f"configs/stacks/{stack}.toml"
        habits, marker, rest = shipped.read_text().partition(MARKER)
        fitted = profile.read_text().partition(f'extends = "{stack}"\n')[2]
        shipped.write_text(f"{habits}{marker}{rest.splitlines()[0]}\n{fitted}")
    return [row | estimated for row, estimated in zip(rows, answer["rows"], strict=True)]


def groups_of(rows: list[Row]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row["model"], row["gpus"]].append(row)
    return list(groups.values())


def report_error(what: str, rows: list[Row], column: str, target: float) -> None:
    errors = [100 * abs(row[f"est_{column}"] / float(row[column]) - 1) for row in rows]
    detail = f"{len(rows)} in {len(groups_of(rows))} groups, worst {max(errors):.0f}%"
    report(what, detail, statistics.mean(errors), at_most=target, unit="%")


def report_nanotron(rows: list[Row]) -> None:
    right = sum(row["fits"] == (row["status"] == "ok") for row in rows)
    wrongly = sum(row["fits"] and row["status"] == "oom" for row in rows)
    report("nanotron: right about fitting", f"{right} of {len(rows)}", 100 * right / len(rows), at_least=98, unit="%")
    report("nanotron: wrongly said to fit", f"{wrongly} of {len(rows)}", 100 * wrongly / len(rows), at_most=1, unit="%")
    groups = [group for group in groups_of([row for row in rows if "est_step_s" in row]) if len(group) >= 10]
    losses = []
    for group in groups:
        first = min(group, key=lambda row: (not row["fits"], row["est_step_s"] / int(row["global_batch"])))
        per_sequence = [float(row["step_s"]) / int(row["global_batch"]) for row in (first, *group)]
        losses.append(per_sequence[0] / min(per_sequence) - 1)
    detail = f"of {len(groups)} groups, worst {100 * max(losses):.0f}%"
    report("nanotron: our first within 5% of the best", detail, sum(x <= 0.05 for x in losses), at_least=10, unit="")


def main() -> None:
    if not MEASURED.exists():
        sys.exit(f"this benchmark needs {MEASURED}")
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for stack in SETS for row in held_out(stack, Path(folder), "--refit" in sys.argv)]
    for name, target in STEP_TARGETS.items():
        timed = [row for row in rows if row["set"] == name and "est_step_s" in row]
        report_error(f"{name}: step time, mean error", timed, "step_s", target)
    report_error("simumax_b200: peak memory, mean error", [row for row in rows if row["peak_gib"]], "peak_gib", 2)
    report_nanotron([row for row in rows if row["set"] == "nanotron"])
    unfitted = json.loads(run(SHARDWRIGHT, "estimate", "--table", MEASURED / "llama3.csv", "--json").output)["rows"]
    errors = [f"{100 * (ours['est_step_s'] / float(row['step_s']) - 1):+.1f}%"
              for row, ours in zip(rows_of("llama3"), unfitted, strict=True) if row["step_s"]]  # fmt: skip
    print(f"llama3, to which nothing is fitted: step time {', '.join(errors)}")


if __name__ == "__main__":
    main()
