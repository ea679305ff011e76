"""The manual's table of model types."""

from support import ROOT

PAGE = ROOT / "docs/model-types.md"
MARK = "<!-- `./dev models` writes what follows. -->\n"


def key_of(change):
    return change.split(":")[0].split(" = ")[0].split(".")[-1]


def row(verdict):
    counts = ", ".join(f"{count} {kind}" for kind, count in sorted(verdict.collectives.items()))
    refused = ", ".join(f"`{key}`" for key in dict.fromkeys(map(key_of, verdict.refused)))
    return f"| `{verdict.model_type}` | `{verdict.family}` | {counts} | {verdict.right} | {refused} |"


def rows(verdicts):
    head = "| type | family | collectives at tp 2 | changes that are right | keys with a value that is refused |"
    return [head, "|---|---|---|--:|---|", *map(row, verdicts), ""]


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
