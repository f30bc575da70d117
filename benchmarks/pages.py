"""Fills the tables of the docs from the stored results. A table stands between two comments that carry its name."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from benchmarks.harness import GIB, RESULTS, ROOT
from benchmarks.workloads import TECHNIQUES, WORKLOADS

DOCS = ROOT / "docs"


def stored(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text())


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def machine() -> str:
    environment = stored("dolly")["environment"]
    versions = ", ".join(f"{name} {version}" for name, version in environment["versions"].items())
    return f"{environment['cpu']}; {environment['ram_gib']} GiB of RAM; fp32; {versions}."


def _best(rows: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Each contender's fastest batch size."""
    best: dict[str, dict[str, Any]] = {}
    for row in rows:
        if row.get("tokens_per_second", 0) >= best.get(row["contender"], {}).get("tokens_per_second", 0):
            best[row["contender"]] = row
    return best


def training(name: str) -> str:
    result = stored(name)["results"]
    best, limit = _best(result["rows"]), result.get("limit")
    rival = max(row.get("tokens_per_second", 0) for contender, row in best.items() if contender not in TECHNIQUES)
    rows = []
    for contender, row in best.items():
        if "failed" in row:
            rows.append([contender, row["batch_size"], row["failed"], *[""] * (3 + bool(limit))])
            continue
        speed = row["tokens_per_second"]
        others = [other for other in result["rows"] if other["contender"] == contender and other is not row]
        tried = ", ".join(
            f"{other['batch_size']}: "
            + (other.get("failed") or f"{other['tokens_per_second']:,.0f} ({other['peak_gib']:.1f} GiB)")
            for other in others
        )
        share = [f"{speed / limit['best' if contender in TECHNIQUES[4:] else 'default']:.0%}"] if limit else []
        rows.append(
            [
                contender,
                row["batch_size"],
                f"{speed:,.0f}",
                f"{speed / rival:.2f}x",
                *share,
                f"{row['peak_gib']:.1f}",
                tried,
            ]
        )
    header = [
        "",
        "batch",
        "tokens/s",
        "vs best other",
        *["of its matmul limit"] * bool(limit),
        "peak GiB",
        "other batch sizes",
    ]
    limits = (
        f" Matmul limit: {limit['default']:.0f} tokens/s with MKL, {limit['best']:.0f} with oneDNN." if limit else ""
    )
    return (
        f"{WORKLOADS[name].model}; {result['examples']} examples, {result['tokens']:,} "
        f"tokens.{limits}\n\n{table(header, rows)}"
    )


def techniques() -> str:
    rows = [[name, *(f"{speed:.0f}" for speed in own)] for name, own in stored("techniques")["results"].items()]
    return table(["", "median tokens/s", "slowest", "fastest"], rows)


def overheads() -> str:
    result = stored("overheads")["results"]
    runs = result["pack_sizes"]
    base = next(iter(runs.values()))["tokens_per_second"]
    rows = [
        [name, run["failed"], "", ""]
        if "failed" in run
        else [
            name,
            f"{run['tokens_per_second']:.0f}",
            f"{run['tokens_per_second'] / base:.2f}x",
            f"{run['peak_gib']:.1f}",
        ]
        for name, run in runs.items()
    ]
    search = (
        f"Where no prefix is shared, looking for one takes {result['search_seconds_per_token'] * base:.4%} of a step."
    )
    return f"{table(['', 'tokens/s', 'ratio', 'peak GiB'], rows)}\n\n{search}"


def evaluation() -> str:
    def figures(run: dict[str, Any]) -> list[str]:
        return (
            [run["failed"], "", ""]
            if "failed" in run
            else [f"{run['seconds']:.1f}", f"{run['tokens'] / run['seconds']:,.0f}", f"{run['peak_gib']:.2f}"]
        )

    rows = [[run["contender"], run["wanted"], run["count"], *figures(run)] for run in stored("evaluation")["results"]]
    return table(["", "computes", "examples", "seconds", "tokens/s", "peak anonymous GiB"], rows)


def planning() -> str:
    result = stored("planning")["results"]
    fills = [
        [
            name,
            f"{run['sequences']:,}",
            f"{run['fill']:.2%}",
            f"{run['plan_seconds']:.2f}",
            f"{run['plan_seconds'] / run['argsort_seconds']:.1f}x",
            f"{run['peak_gib']:.2f}",
        ]
        for name, run in result["fill"].items()
    ]
    fills += [
        ["log-normal, capacity 131,072", f"{run['sequences']:,}", f"{run['fill']:.2%}", f"{run['seconds']:.2f}", "", ""]
        for run in result["scaling"]
    ]
    balance = [
        [run["hidden_size"], run["rows"], f"{run['mean_excess']:.1%}", f"{run['worst_excess']:.1%}"]
        for run in result["balance"]
    ]
    start = result["start_up"]
    return "\n\n".join(
        [
            table(["lengths", "sequences", "fill", "seconds", "vs `numpy.argsort`", "peak GiB"], fills),
            f"A trainer on a shuffled Arrow dataset of {start['rows']:,} rows and {start['tokens']:,} tokens "
            f"checks it, plans and yields its first batch in {start['seconds']:.1f} s.",
            "The slowest of 64 simulated ranks, above the mean cost of a step, on lengths drawn from Dolly:",
            table(["hidden size", "rows per batch", "mean of 20 steps", "worst step"], balance),
        ]
    )


def estimate() -> str:
    groups: dict[tuple[str, str, bool], list[dict[str, Any]]] = {}
    for run in stored("estimate")["results"]:
        groups.setdefault((run["model"], run["method"], run["checkpointing"]), []).append(run)
    rows = [
        [
            model.partition("/")[2],
            method,
            "yes" if checkpointing else "no",
            " / ".join(f"{run['measured'] / GIB:.2f}" for run in runs),
            *(
                f"{max((run[f'estimated{part}'] / run[f'measured{part}'] - 1 for run in runs), key=abs):+.1%}"
                for part in ("", "_pass")
            ),
        ]
        for (model, method, checkpointing), runs in groups.items()
    ]
    return table(
        [
            "model",
            "method",
            "checkpointing",
            "measured GiB",
            "largest error",
            "the same, without weights and gradients",
        ],
        rows,
    )


def fits() -> str:
    rows = []
    for name, fit in stored("fits")["results"].items():
        tokens = [
            f"{row['max_tokens_per_forward']:,}" if row["max_tokens_per_forward"] else "no" for row in fit["rows"]
        ]
        rows.append([name, f"{fit['rows'][2]['weights'] / GIB:.1f}", *tokens, "estimated"])
    methods = [f"{method}{suffix}" for method in ("full", "LoRA", "QLoRA") for suffix in ("", " + ckpt")]
    return table(["model", "bf16 weights, GiB", *methods, "source"], rows)


def support() -> str:
    found = stored("support")
    counts = Counter(row["status"] for row in found["results"])
    built = len(found["results"]) - counts["not built"]
    summary = (
        f"With transformers {found['environment']['versions']['transformers']}: {built} built, of which "
        f"{counts['packed']} "
        f"packed ({counts['packed'] / built:.0%}), {counts['fallback']} fallback, {counts['refused']} refused with an "
        f"error and {counts['WRONG']} wrong. {counts['not built']} could not be built tiny."
    )
    rows = [
        [row["model"], row["status"], "" if row["status"] == "not built" else row["detail"]]
        for row in sorted(found["results"], key=lambda row: row["model"].lower())
    ]
    return f"{summary}\n\n{table(['model', 'status', 'how'], rows)}"


def chart() -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("dolly", "shared"), strict=True):
        best = _best(stored(name)["results"]["rows"])
        speeds = {
            who: row["tokens_per_second"]
            for who, row in best.items()
            if who not in TECHNIQUES[:4] and "failed" not in row
        }
        bars = axes.barh(
            list(speeds), list(speeds.values()), color=["#d95f02" if who in TECHNIQUES else "#999999" for who in speeds]
        )
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set_title(WORKLOADS[name].title.replace(" with its labels listed", ""), fontsize=10)
        axes.set_xlabel("real tokens per second, on two CPU cores")
        axes.margins(x=0.15)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=110)


def write() -> None:
    tables: dict[str, Callable[[], str]] = {name: partial(training, name) for name in WORKLOADS}
    tables |= {
        build.__name__: build
        for build in (machine, techniques, overheads, evaluation, planning, estimate, fits, support)
    }

    def refilled(match: re.Match[str]) -> str:
        try:
            return f"<!-- {match[1]} -->\n{tables[match[1]]()}\n<!-- end -->"
        except FileNotFoundError:  # not measured yet
            return match[0]

    for page in DOCS.glob("*.md"):
        page.write_text(re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", refilled, page.read_text(), flags=re.S))
    if all((RESULTS / f"{name}.json").exists() for name in ("dolly", "shared")):
        chart()
