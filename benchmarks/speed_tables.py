"""The tables and the chart of speeds. Runs are compared at one speed of the machine: the mean of their table."""

import statistics
from pathlib import Path
from typing import Any

from benchmarks.markdown import stored, table
from benchmarks.workloads import OURS, WORKLOADS

Run = dict[str, Any]


def levelled(runs: list[Run]) -> tuple[list[Run], float]:
    """The runs with a `speed` in tokens per second, and the matmul rate at which they would have had it."""
    rate = statistics.mean(run["matmul_rate"] for run in runs if "failed" not in run)
    return [run | {"speed": _speed(run, rate)} for run in runs], rate


def _speed(run: Run, rate: float) -> float:
    return 0.0 if "failed" in run else run["tokens_per_second"] * rate / run["matmul_rate"]


def _best(runs: list[Run]) -> dict[str, Run]:
    """Each contender's fastest batch size."""
    return {
        run["contender"]: max((own for own in runs if own["contender"] == run["contender"]), key=lambda r: r["speed"])
        for run in runs
    }


def _as_timed(run: Run) -> str:
    return f"{run['tokens_per_second']:,.0f} at {run['matmul_rate'] / 1e9:.0f}"


def training(name: str) -> str:
    result = stored(name)["results"]
    runs, rate = levelled(result["rows"])
    best, limit = _best(runs), rate / result["flops_per_token"] if "flops_per_token" in result else None
    rival = max(run["speed"] for contender, run in best.items() if contender not in OURS)

    def cells(run: Run) -> list[Any]:
        if "failed" in run:
            return [run["failed"]]
        others = [
            f"{other['batch_size']}: " + (other.get("failed") or f"{other['speed']:,.0f} ({other['peak_gib']:.1f} GiB)")
            for other in runs
            if other["contender"] == run["contender"] and other is not run
        ]
        share = [f"{run['speed'] / limit:.0%}"] if limit else []
        figures = [f"{run['speed']:,.0f}", f"{run['speed'] / rival:.2f}x", *share, f"{run['peak_gib']:.1f}"]
        return [*figures, _as_timed(run), ", ".join(others)]

    header = ["", "batch", "tokens/s", "vs best other", *["of matmul limit"] * bool(limit), "peak GiB", "as timed"]
    rows = [[contender, run["batch_size"], *cells(run)] for contender, run in best.items()]
    return (
        f"{WORKLOADS[name].model}; {result['examples']} examples, {result['tokens']:,} tokens; {rate / 1e9:.0f} GFLOP/s"
        + (f", for a matmul limit of {limit:.0f} tokens/s" if limit else "")
        + f".\n\n{table([*header, 'other batch sizes'], rows)}"
    )


def techniques() -> str:
    result = stored("techniques")["results"]
    rate = statistics.mean(run["matmul_rate"] for own in result["rows"].values() for run in own["runs"])
    rows = []
    for name, own in result["rows"].items():
        speeds = [_speed(run, rate) for run in own["runs"]]
        figures = (f"{summarise(speeds):.0f}" for summarise in (statistics.median, min, max))
        rows.append([name, *figures, f"{own['peak_gib']:.2f}", f"{own['operators']:,}"])
    header = ["", "median tokens/s", "slowest", "fastest", "peak GiB of tensors, without weights", "operators"]
    sample = f"{result['examples']} examples, {result['tokens']:,} tokens, {result['rounds']} rounds"
    return f"{sample}; {rate / 1e9:.0f} GFLOP/s.\n\n{table(header, rows)}"


def overheads() -> str:
    result = stored("overheads")["results"]
    runs, _ = levelled(list(result["pack_sizes"].values()))
    base = runs[0]["speed"]
    rows = [
        [name, run["failed"]]
        if "failed" in run
        else [name, f"{run['speed']:.0f}", f"{run['speed'] / base:.2f}x", f"{run['peak_gib']:.1f}", _as_timed(run)]
        for name, run in zip(result["pack_sizes"], runs, strict=True)
    ]
    return (
        f"{table(['', 'tokens/s', 'ratio', 'peak GiB', 'as timed'], rows)}\n\n"
        f"Where no prefix is shared, looking for one takes {result['search_seconds_per_token'] * base:.4%} of a step."
    )


def evaluation() -> str:
    rows = [
        [run["contender"], run["wanted"], run["count"]]
        + ([run["failed"]] if "failed" in run else [f"{run['speed']:,.0f}", f"{run['peak_gib']:.2f}", _as_timed(run)])
        for run in levelled(stored("evaluation")["results"])[0]
    ]
    return table(["", "computes", "examples", "tokens/s", "peak anonymous GiB", "as timed"], rows)


def chart(path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("dolly", "shared"), strict=True):
        best = _best(levelled(stored(name)["results"]["rows"])[0])
        speeds = {who: run["speed"] for who, run in best.items() if "failed" not in run}
        colours = ["#d95f02" if who in OURS else "#999999" for who in speeds]
        axes.bar_label(axes.barh(list(speeds), list(speeds.values()), color=colours), fmt="{:,.0f}", padding=3)
        axes.set_title(WORKLOADS[name].title, fontsize=10)
        axes.set_xlabel("real tokens per second, on two CPU cores")
        axes.margins(x=0.15)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
