"""The tables and the chart of speeds. Paced runs are compared at one speed of the machine: the mean of their table."""

import statistics
from pathlib import Path
from typing import Any

from benchmarks.markdown import stored, table
from benchmarks.workloads import HEADLINES, WORKLOADS

Run = dict[str, Any]


def levelled(runs: list[Run]) -> tuple[list[Run], float]:
    """The runs with a `speed` in tokens per second, and the matmul rate at which they would have had it."""
    rate = statistics.mean(run["matmul_rate"] for run in runs if "failed" not in run)
    return [run | {"speed": _speed(run, rate)} for run in runs], rate


def _speed(run: Run, rate: float) -> float:
    return 0.0 if "failed" in run else run["tokens_per_second"] * rate / run["matmul_rate"]


def _as_timed(run: Run) -> str:
    return f"{run['tokens_per_second']:,.0f} at {run['matmul_rate'] / 1e9:.0f}"


def lead(name: str) -> tuple[Run, Run]:
    """hf_pack's run, and the fastest other."""
    ours, *others = stored(name)["results"]
    return ours, max(others, key=lambda run: run["speed"])


def headlines() -> str:
    rows = [
        [
            WORKLOADS[name].title,
            f"**{ours['speed'] / rival['speed']:.2f}x**",
            f"{rival['name']}, batch {rival['batch_size']}",
            " / ".join(f"{run['flops_over_least']:.2f}" for run in (ours, rival)),
            " / ".join(f"{run['peak_gib']:.1f}" for run in (ours, rival)),
        ]
        for name in HEADLINES
        for ours, rival in [lead(name)]
    ]
    return table(["", "speed", "against", "FLOPs over the least, ours / theirs", "peak GiB"], rows)


def training(name: str) -> str:
    workload, rival = WORKLOADS[name], lead(name)[1]
    rows = [
        [
            run["name"],
            run["batch_size"],
            f"{run['speed']:,.0f}",
            f"{run['speed'] / rival['speed']:.2f}x",
            ", ".join(f"{own:,.0f}" for own in run["speeds"]),
            *(f"{run[count]:,}" for count in ("tokens", "computed", "passes")),
            f"{run['flops_over_least']:.2f}",
            f"{run['peak_gib']:.1f}",
        ]
        for run in stored(name)["results"]
    ]
    header = [
        "",
        "batch",
        "tokens/s",
        "vs best other",
        "runs",
        "tokens",
        "computed",
        "passes",
        "FLOPs over least",
        "peak GiB",
    ]
    return f"{workload.model}; {workload.per_update} examples per update.\n\n{table(header, rows)}"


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
    rows = [
        [
            WORKLOADS[name].title,
            f"{own['planning_seconds'] * 1000:.1f}",
            f"{own['planning_seconds'] / own['update_seconds']:.3%}",
        ]
        for name, own in result["planning"].items()
    ]
    grouping, layer = result["grouping"], result["last_layer"]
    return (
        f"{table(['', 'ms to collate an update and plan its passes', 'share of the update'], rows)}\n\n"
        f"`group_by_prefix` on {grouping['examples']:,} examples of {grouping['tokens']:,} tokens in all, in Arrow: "
        f"{grouping['start_seconds']:.0f} s more at start-up, {grouping['epoch_seconds']:.1f} s for each epoch, and "
        f"{grouping['hash_bytes'] / 2**20:.0f} MiB of hashes.\n\n"
        f"On a prompt of {layer['tokens']:,} tokens with a short answer, leaving out the last layer's MLP at positions "
        f"without a target saves {layer['mlp_share']:.1%} of the FLOPs, and {layer['time_saved']:.1%} of the time "
        f"(the median of {layer['rounds']} pairs of passes). Its queries and output projection are another "
        f"{layer['attention_share']:.1%}, which is not worth taking attention apart for."
    )


def evaluation() -> str:
    rows = [
        [run["contender"], run["wanted"], run["count"]]
        + ([run["failed"]] if "failed" in run else [f"{run['speed']:,.0f}", f"{run['peak_gib']:.2f}", _as_timed(run)])
        for run in levelled(stored("evaluation")["results"])[0]
    ]
    return table(["", "computes", "examples", "tokens/s", "peak anonymous GiB", "as timed"], rows)


def evaluation_memory() -> str:
    rows = [
        [run["wanted"], f"{run['count']:,}", *(f"{run[name]:.2f}" for name in ("logits_gib", "peak_gib", "added_gib"))]
        for run in stored("evaluation_memory")["results"]
    ]
    return table(["hf_pack", "examples", "GiB of logits", "peak anonymous GiB", "of that, added by the call"], rows)


def chart(path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.6), layout="constrained")
    axes = figure.subplots()
    ratios = {
        WORKLOADS[name].title: ours["speed"] / rival["speed"] for name in HEADLINES for ours, rival in [lead(name)]
    }
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color="#d95f02"), fmt="{:.2f}x", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("speed against the fastest stock set-up, on two CPU cores")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
