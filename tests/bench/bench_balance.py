"""`balance` on the reference instances, against SAPP's recorded plans and CPU times, and the best plans known."""

import json
import runpy
import statistics
import sys

from harness import SHARDWRIGHT, SHARED, interleaved, print_machine, report, run

FOLDER = SHARED / "pipeline"
ROUNDS = 3


def balance(path, *flags):
    # With nothing that fits the exit status is 1, which is an answer here and no failure.
    return run("sh", "-c", '"$@" || [ $? = 1 ]', "-", SHARDWRIGHT, "balance", path, "--json", "--threads", 1, *flags)


def percent_above(ours, theirs):
    return 100 * (ours / theirs - 1)


def report_quality(instances):
    evaluate = runpy.run_path(str(FOLDER / "evaluate.py"))["evaluate"]
    right, over_peer, over_best, over_optimum, gaps = 0, [], [], [], []
    for path, known in instances.items():
        plan = json.loads(balance(path).output)
        scored = evaluate(known, plan)
        right += scored["valid"] and scored["fits"] == known["feasible"]
        if not scored["fits"]:
            continue
        gaps.append(100 * plan["gap"])
        over_best.append(percent_above(scored["step_time"], known["best_known"]["step_time"]))
        if known["best_known"]["proven_optimal"]:
            over_optimum.append(over_best[-1])
        if known["peer_best_step_time"]:
            over_peer.append(percent_above(scored["step_time"], known["peer_best_step_time"]))
    report("valid, and fits if any plan does", f"{right} of {len(instances)}", 100 * right / len(instances),
           at_least=100, unit="%")  # fmt: skip
    for what, excess, target in (
        ("SAPP's better plan", over_peer, 0),
        ("the best known", over_best, 0.5),
        ("a proven optimum", over_optimum, 0),
    ):
        detail = f"mean {statistics.mean(excess):+.2f}% of {len(excess)}"
        report(f"step time over {what}, worst", detail, max(excess), at_most=target, unit="%")
    print(f"gap to the lower bound: mean {statistics.mean(gaps):.1f}%, worst {max(gaps):.1f}%")


def report_speed(instances):
    ours, growth = 0, []
    for path, known in instances.items():
        more = ["--micro-batches", 10 * known["run"]["micro_batches"]]
        jobs = {name: lambda path=path, flags=flags: balance(path, *flags).cpu_seconds
                for name, flags in (("usual", []), ("more", more))}  # fmt: skip
        seconds = interleaved(jobs, ROUNDS)
        ours += seconds["usual"]
        growth.append(seconds["more"] / seconds["usual"])
    theirs = sum(known["peer"]["solver_cpu_seconds"] for known in instances.values())
    report("SAPP's recorded CPU time over ours", f"{theirs:.1f} s / {ours:.2f} s", theirs / ours, at_least=50)
    report("CPU time at 10× the micro-batches, worst", f"median {statistics.median(growth):.2f}×", max(growth),
           at_most=12)  # fmt: skip


def main():
    instances = {path: json.loads(path.read_text()) for path in sorted(FOLDER.glob("instances/*.json"))}
    if not instances:
        sys.exit(f"this benchmark needs {FOLDER}")
    print_machine()
    report_quality(instances)
    report_speed(instances)


if __name__ == "__main__":
    main()
