"""Holds Shardwright to transformers on a tiny random model of each type. `./dev models` runs this."""

import argparse
import fnmatch
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1]))

import arranging
import cases
import cutting
import examining
import kept
import table
import torch
import transformers
from cutting import RECIPES
from recipe import Recipe, changed

LIVE_SIZES = (2, 3)


@dataclass
class Verdict:
    model_type: str
    is_listed: bool
    family: str = ""
    # Why it could not be judged, or is turned away whole.
    excuse: str = ""
    error: float = 0
    collectives: dict = field(default_factory=dict)
    right: int = 0
    # Change -> the message.
    refused: dict = field(default_factory=dict)
    invalid: dict = field(default_factory=dict)
    faults: list = field(default_factory=list)

    @property
    def passes(self):
        return not self.excuse and not self.faults


def judge_changes(verdict, base, config, recipe, pattern, scratch):
    for name, change in cases.all_changes(base, recipe).items():
        if not re.search(pattern, name) or any(fnmatch.fnmatchcase(name, one) for one in recipe.unjudged):
            continue
        case = cases.made(name, changed(config, change), recipe, base.name, tuple(change) or ("none",))
        try:
            if case.invalid and name in recipe.variants:
                raise examining.Fault(f"transformers cannot run this variant: {case.invalid}")
            if case.invalid:
                verdict.invalid[name] = case.invalid
            elif refusal := examining.examine_change(case, scratch):
                if name in recipe.variants:
                    raise examining.Fault(refusal)
                verdict.refused[name] = refusal
            else:
                verdict.right += 1
        except examining.Fault as fault:
            verdict.faults.append(f"{name} ({case.folder}): {fault}")


def be_quiet():
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")


def judge(model_type, changes=".", keep=False):
    """`changes` is a pattern for the names of those to try, or None."""
    be_quiet()
    recipe, verdict = RECIPES.get(model_type, Recipe()), Verdict(model_type, model_type in cases.CAUSAL)
    is_claimed = model_type in RECIPES
    try:
        config = cases.tiny_config(model_type, recipe)
        bases = cases.base_cases(config, recipe)
    except Exception:
        verdict.excuse = "no tiny model was built"
        verdict.faults += [traceback.format_exc(-3)] * is_claimed
        return verdict
    with tempfile.TemporaryDirectory() as scratch:
        try:
            verdict.error = max(examining.examine_layouts(base.folder, Path(scratch)) for base in bases)
            verdict.family = examining.run_json("inspect", bases[0].folder / "model")["family"]
            arranging.examine(bases[0].folder, recipe, Path(scratch))
            verdict.collectives = examining.collectives(bases[0].folder / "model")
        except examining.Fault as fault:
            if isinstance(fault, examining.Refusal) and not is_claimed:
                verdict.excuse = "no family describes it" if "no family" in str(fault) else "refused"
            else:
                verdict.faults.append(str(fault))
            return verdict
        if verdict.collectives != recipe.collectives:
            verdict.faults.append(f"it has the collectives {verdict.collectives}, not {recipe.collectives}")
        if changes is not None:
            judge_changes(verdict, bases[0], config, recipe, changes, Path(scratch))
    if keep:
        kept.keep(model_type, bases[0].folder)
    return verdict


def report(verdict, is_verbose):
    counts = f"{verdict.right} changes right, {len(verdict.refused)} refused, {len(verdict.invalid)} invalid"
    outcome = "FAILS" if verdict.faults else verdict.excuse or "passes"
    lines = [f"{verdict.model_type}: {outcome}" + (f"; error {verdict.error:.1e}; {counts}" if verdict.family else "")]
    lines += [f"  fault: {fault}" for fault in verdict.faults]
    lines += [f"  refused: {'; '.join(verdict.refused)}"] * bool(verdict.refused)
    if is_verbose:
        lines += [f"  {name}: {why}" for name, why in (verdict.refused | verdict.invalid).items()]
    print(*lines, sep="\n", flush=True)


def judge_all(types, options):
    verdicts = []
    with multiprocessing.get_context("fork").Pool(min(options.jobs, len(types))) as pool:
        for pending in [pool.apply_async(judge, (name, options.changes, options.keep)) for name in types]:
            verdicts.append(pending.get())
            report(verdicts[-1], options.verbose)
    return verdicts


def judge_live(types, jobs, is_verbose):
    """By type and then by tp, what `cutting.examine` gives."""
    be_quiet()
    found, workers = {name: {} for name in types}, max(jobs // max(LIVE_SIZES), 1)
    # The workers of a Pool could not start ranks.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        shares = [(tp, types[first::workers]) for tp in LIVE_SIZES for first in range(workers)]
        for tp, pending in [(tp, pool.submit(cutting.examine_types, tp, own)) for tp, own in shares]:
            for name, outcome in pending.result().items():
                found[name][tp] = outcome
    for name, outcomes in found.items():
        print(f"{name}, live: {table.live_cell(outcomes)}")
        for tp, outcome in outcomes.items():
            if isinstance(outcome, Exception) or (is_verbose and cutting.REFUSED in outcome):
                print(f"  at tp {tp}: {outcome if isinstance(outcome, Exception) else outcome[1]}")
    return found


def main():
    parser = argparse.ArgumentParser(prog="./dev models", description=__doc__)
    parser.add_argument("types", nargs="*", help="by default all, and the manual's table is then written")
    parser.add_argument("--changes", default=".", metavar="REGEX", help="try only these changes of the config")
    parser.add_argument("--no-changes", dest="changes", action="store_const", const=None)
    parser.add_argument("--only-live", action="store_true", help="judge only training, and write only those cells")
    parser.add_argument("--no-live", action="store_true", help="leave training out")
    parser.add_argument("--keep", action="store_true", help="store the results that the tests without torch read")
    parser.add_argument("--verbose", "-v", action="store_true", help="say why each change is refused or invalid")
    parser.add_argument("--jobs", "-j", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if options.only_live:
        verdicts, passing = [], options.types or table.types()
    else:
        verdicts = judge_all(options.types or sorted(cases.CAUSAL.keys() | RECIPES.keys()), options)
        passing = [verdict.model_type for verdict in verdicts if verdict.passes]
    live = {} if options.no_live else judge_live(passing, options.jobs, options.verbose)
    is_complete = verdicts and live and not options.types and options.changes == "."
    if is_complete:
        table.write(verdicts, transformers.__version__)
    if is_complete or options.only_live:
        table.write_live(live)
    failed = {verdict.model_type for verdict in verdicts if verdict.faults}
    failed |= {name for name in live if any(isinstance(one, Exception) for one in live[name].values())}
    print(f"{len(set(passing) - failed)} passed, {len(failed)} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
