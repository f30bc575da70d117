"""Fills the tables of the docs from the stored results. A table stands between two comments that carry its name."""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial

from benchmarks.batches import default_batches, update_sizes
from benchmarks.harness import ROOT
from benchmarks.limits import limits
from benchmarks.long_tail import long_tail
from benchmarks.markdown import stored, table
from benchmarks.pairs import pairs
from benchmarks.reading import reading
from benchmarks.speed_tables import chart, evaluation, evaluation_memory, headlines, overheads, techniques, training
from benchmarks.templates import templates
from benchmarks.workloads import WORKLOADS
from hf_pack.core.text import GIB

DOCS = ROOT / "docs"


def machine() -> str:
    environment = stored("dolly")["environment"]
    versions = ", ".join(f"{name} {version}" for name, version in environment["versions"].items())
    return f"{environment['cpu']}; {environment['ram_gib']} GiB of RAM; fp32; {versions}."


def with_its_processor(name: str, build: Callable[[], str]) -> str:
    """A table of times, which names its processor if that is not the page's."""
    own, usual = (stored(part)["environment"]["cpu"] for part in (name, "dolly"))
    return build() + f"\n\nMeasured on {own}." * (own != usual)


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


def host() -> str:
    rows = [
        [run["contender"], "yes" if run["checkpointing"] else "no", f"{run['before_ms']:.1f}", f"{run['pass_ms']:.0f}"]
        for run in stored("host")["results"]
    ]
    return table(["", "checkpointing", "ms before the first operator", "ms forward and backward"], rows)


def adapters() -> str:
    rows = [
        [
            "4-bit" if run["quantised"] else "fp32",
            run["dropout"],
            *(f"{run[name] / 2**20:,.0f}" for name in ("stock", "hf_pack")),
            f"{1 - run['hf_pack'] / run['stock']:.0%}",
            f"{run['gradient_error']:.0e}",
        ]
        for run in stored("adapters")["results"]
    ]
    return table(["weights", "dropout", "PEFT, MiB", "hf_pack, MiB", "saved", "relative error of the gradients"], rows)


def objectives() -> str:
    rows = [
        [
            run["loss"],
            *(f"{run[name] / 2**20:,.0f}" for name in ("plain", "hf_pack")),
            f"{run['hf_pack'] / run['plain']:.2f}",
            f"{run['gradient_error']:.0e}",
        ]
        for run in stored("objectives")["results"]
    ]
    return table(["", "plain, MiB", "hf_pack, MiB", "ratio", "relative error of the gradients"], rows)


def one_line() -> str:
    rows = []
    for name, pair in stored("one_line")["results"].items():
        without, with_it = (run["tokens_per_second"] / run["matmul_rate"] for run in pair)
        timed = " / ".join(f"{run['tokens_per_second']:.0f}" for run in pair)
        peaks = " / ".join(f"{run['peak_gib']:.1f}" for run in pair)
        rows.append([name, f"{pair[0]['tokens']:,}", f"{with_it / without:.2f}x", timed, peaks])
    return table(["", "tokens", "speed with the line", "tokens/s as timed, without / with", "peak GiB"], rows)


def estimate() -> str:
    rows = [
        [
            run["model"].partition("/")[2],
            run["method"],
            run["level"],
            f"{(run['held'] + run['measured']) / GIB:.2f}",
            *(f"{(run['estimated'] - run['measured']) / (held + run['measured']):+.1%}" for held in (run["held"], 0)),
        ]
        for run in stored("estimate")["results"]
    ]
    return table(["model", "method", "the pass", "measured GiB", "error", "without weights and gradients"], rows)


def fits() -> str:
    def count(tokens: int) -> str:
        return f"{tokens:,}" if tokens else "no"

    rows = [
        [
            name,
            {"lora": "LoRA", "qlora": "QLoRA"}.get(own["method"], own["method"]),
            *(count(row["max_tokens_per_forward"]) for row in fit["rows"] if row["method"] == own["method"]),
            count(own["tokens"]) + " (context)" * (own["tokens"] == fit["context"]),
            f"{own['host_memory'] / GIB:.1f}",
            f"{own['added_work']:.0%}",
            "estimated",
        ]
        for name, fit in stored("fits")["results"].items()
        for own in fit["longest"]
        if own["tokens"]
    ]
    passes = ["pass, nothing recomputed", "pass, all layers recomputed"]
    return table(["model", "method", *passes, "longest example", "its host GiB", "its added work", "source"], rows)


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


def filled(text: str) -> str:
    timed: dict[str, Callable[[], str]] = {name: partial(training, name) for name in WORKLOADS}
    timed |= {
        build.__name__: build
        for build in (techniques, overheads, host, one_line, evaluation, planning, reading, limits, long_tail, pairs)
    }
    tables: dict[str, Callable[[], str]] = {
        build.__name__: build
        for build in (machine, headlines, adapters, objectives, evaluation_memory, estimate, fits, support, templates)
    }
    tables |= {build.__name__: build for build in (default_batches, update_sizes)}
    tables |= {name: partial(with_its_processor, name, build) for name, build in timed.items()}
    return re.sub(
        r"(<!-- (\w+) -->\n).*?(<!-- end -->)", lambda at: f"{at[1]}{tables[at[2]]()}\n{at[3]}", text, flags=re.S
    )


def write() -> None:
    for page in (ROOT / "README.md", *DOCS.glob("*.md")):
        page.write_text(filled(page.read_text()))
    chart(DOCS / "speed.png")
