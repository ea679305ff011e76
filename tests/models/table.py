"""The manual's table of model types."""

import re

from cutting import REFUSED
from support import ROOT

PAGE = ROOT / "docs/model-types.md"
MARK = "<!-- `./dev models` writes what follows. -->\n"
LIVE = "trains live at tp"
ROW = re.compile(r"^(\| `([^`]+)` \| `[^`]+` \|)([^|]*)\|", re.MULTILINE)


def key_of(change):
    return change.split(":")[0].split(" = ")[0].split(".")[-1]


def row(verdict):
    counts = ", ".join(f"{count} {kind}" for kind, count in sorted(verdict.collectives.items()))
    refused = ", ".join(f"`{key}`" for key in dict.fromkeys(map(key_of, verdict.refused)))
    return f"| `{verdict.model_type}` | `{verdict.family}` | | {counts} | {verdict.right} | {refused} |"


def rows(verdicts):
    head = (
        f"| type | family | {LIVE} | collectives at tp 2 | changes that are right | keys with a value that is refused |"
    )
    return [head, "|---|---|---|---|--:|---|", *map(row, verdicts), ""]


def write(verdicts, version):
    listed = [verdict for verdict in verdicts if verdict.is_listed]
    passing = [verdict for verdict in listed if verdict.passes]
    others = [verdict for verdict in verdicts if verdict.passes and not verdict.is_listed]
    worst = max(verdict.error for verdict in passing + others)
    lines = ["", "## Causal language models", ""]
    lines += [f"{len(passing)} of the {len(listed)} types in transformers {version} pass. The largest error in any"]
    lines += [f"layout, of these and the other models, is {worst:.0e}.", "", *rows(passing)]
    lines += ["## Other models", "", *rows(others), "## Types that do not pass", "", "| why | types |", "|---|---|"]
    excuses = {}
    for verdict in verdicts:
        if not verdict.passes:
            excuses.setdefault("a fault" if verdict.faults else verdict.excuse, []).append(f"`{verdict.model_type}`")
    lines += [f"| {excuse} | {', '.join(types)} |" for excuse, types in sorted(excuses.items())]
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n")


def types():
    return [name for _, name, _ in ROW.findall(PAGE.read_text())]


def live_cell(outcomes):
    """From the outcome at each tp, as in "2, 3 (`mlp` whole)"."""

    def said(tp, outcome):
        if isinstance(outcome, Exception):
            return f"{tp} FAILS"
        if REFUSED in outcome:
            return f"{tp} is refused"
        return f"{tp} ({', '.join(f'`{role}`' for role in outcome)} whole)" if outcome else str(tp)

    return ", ".join(said(tp, outcome) for tp, outcome in outcomes.items())


def write_live(live):
    """Fills in the cells of these types, and the counts above the tables."""
    head, _, tables = PAGE.read_text().partition(MARK)
    tables = tables[tables.index("\n## ") :]
    tables = ROW.sub(lambda row: f"{row[1]} {live_cell(live[row[2]])} |" if row[2] in live else row[0], tables)
    cells = [(name.partition("+")[0], cell) for _, name, cell in ROW.findall(tables)]
    counts = {
        tp: len({name for name, cell in cells if re.search(rf" {tp}(,| $| \()", cell)})
        for tp in next(iter(live.values()), ())
    }
    said = " and ".join(f"{count} train live at tp {tp}" for tp, count in counts.items())
    PAGE.write_text(f"{head}{MARK}\nOf the {len(dict(cells))} types that pass, {said}.\n{tables}")
