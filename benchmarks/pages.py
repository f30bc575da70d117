"""Fills the tables of the docs from the stored results and the code.

A table stands between two comments that carry its name.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.chats import CONVERSATIONS
from benchmarks.harness import GIB, OURS, ROOT, Run, stored
from benchmarks.shapes import SHAPES
from benchmarks.training import MEMORY_LIMIT
from benchmarks.workloads import HEADLINES, WITH_ONEDNN, WORKLOADS
from hf_pack.arguments import PackingArguments
from hf_pack.core.options import PackingOptions
from hf_pack.data import shapes
from hf_pack.evaluation.metrics import CLASSIFICATION, OF_ENTITIES, REGRESSION
from hf_pack.finetuning.options import Flags
from hf_pack.help import ELSEWHERE

DOCS = ROOT / "docs"
SECTION = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", flags=re.S)
SPEEDS = ["tokens/s", "vs best other", "runs"]


def write() -> None:
    for page in (ROOT / "README.md", *DOCS.glob("*.md")):
        page.write_text(filled(page.read_text()))
    chart(DOCS / "speed.png")


def filled(text: str) -> str:
    return SECTION.sub(lambda at: f"{at[1]}{_section(at[2])}\n{at[3]}", text)


def _section(name: str) -> str:
    """A table of times names its processor, if that is not the page's."""
    if name in SUMMARIES:
        return SUMMARIES[name]()
    found = stored(name)
    text = (TIMED | UNTIMED)[name](found["results"])
    processor = found["environment"]["cpu"]
    if name in TIMED and processor != stored("dolly")["environment"]["cpu"]:
        text += f"\n\nMeasured on {processor}."
    return text


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A short row, such as that of a run that failed, is filled up with empty cells."""
    lines = [header, ["---"] * len(header), *([*row, *[""] * (len(header) - len(row))] for row in rows)]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(texts)


def _cells(run: Run, **formats: str) -> list[str]:
    return [format(run[name], spec) for name, spec in formats.items()]


def _best_rival(runs: list[Run]) -> Run:
    return max((run for run in runs if not run["name"].startswith(OURS)), key=lambda run: run["speed"])


def _speeds(run: Run, runs: list[Run]) -> list[str]:
    """The columns `SPEEDS`."""
    return [f"{run['speed']:,.0f}", f"{run['speed'] / _best_rival(runs)['speed']:.2f}x", _each_speed(run)]


def _each_speed(run: Run) -> str:
    return ", ".join(f"{speed:,.0f}" for speed in run["speeds"])


def _options(kind: type) -> str:
    def default(value: object) -> str:
        return "" if value is None else f"`{value}`"

    def meaning(metadata: Mapping[str, Any]) -> str:
        choices = ", ".join(f"`{choice}`" for choice in metadata.get("choices", ()))
        return f"{metadata['help']} One of {choices}." if choices else metadata["help"]

    rows = [[f"`{option.name}`", default(option.default), meaning(option.metadata)] for option in fields(kind)]
    return table(["Name", "Default", "Meaning"], rows)


def flags() -> str:
    return _options(Flags)


def arguments() -> str:
    return _options(PackingOptions)


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def columns() -> str:
    parts = {"Text": shapes.TEXT, "Prompt": shapes.PROMPT, "Added to a prompt": shapes.CONTEXT}
    parts |= {
        "Completion": shapes.COMPLETION,
        "A completion's reasoning": shapes.REASONING,
        "Messages": shapes.MESSAGES,
        "Images": shapes.IMAGES,
    }
    parts |= {part.replace("_", " ").capitalize(): names for part, names in shapes.BESIDE_TURNS.items()}
    parts |= {"Pair of texts": tuple(map("`/`".join, shapes.PAIRS)), "Label": shapes.LABEL}
    return table(
        ["Part", "Names"],
        [[part, _names(names)] for part, names in (parts | {"Words": shapes.WORDS, "Tags": shapes.TAGS}).items()],
    )


def metrics() -> str:
    kinds = {"Classes or tokens": CLASSIFICATION, "Scores": REGRESSION, "Tagged entities": OF_ENTITIES}
    return table(["For", "Metrics"], [[kind, _names(names)] for kind, names in kinds.items()])


def elsewhere() -> str:
    known = {option.name for kind in (Flags, PackingArguments) for option in fields(kind)}
    return table(
        ["Elsewhere", "Here"], [[_names(theirs), f"`{ours}`"] for ours, theirs in ELSEWHERE.items() if ours in known]
    )


def machine() -> str:
    environment = stored("dolly")["environment"]
    versions = ", ".join(f"{name} {version}" for name, version in environment["versions"].items())
    return f"{environment['cpu']}; {environment['ram_gib']} GiB of RAM; fp32; {versions}."


def _leads() -> list[tuple[str, Run, Run]]:
    """Each headline's title, hf_pack's run, and the fastest other."""
    titles = {name: WORKLOADS[name].title for name in HEADLINES}
    titles |= {"trl_grpo": "TRL's GRPO, with one line", "trl_dpo": "TRL's DPO, with one line"}
    results = {title: stored(name)["results"] for name, title in titles.items()}
    leads = [(title, runs[0], _best_rival(runs)) for title, runs in results.items()]
    return sorted(leads, key=lambda lead: _work(lead[1]) / _work(lead[2]))


def _work(run: Run) -> float:
    """Over the least: in FLOPs, or for TRL's trainers in tokens."""
    return run.get("flops_over_least") or run["computed"] / run["least"]


def headlines() -> str:
    rows = [
        [
            title,
            f"**{_work(rival) / _work(ours):.2f}x**",
            f"{ours['speed'] / rival['speed']:.2f}x",
            f"{rival['name']}, batch {rival['batch_size']}",
            f"{ours['peak_gib']:.1f} / {rival['peak_gib']:.1f}",
        ]
        for title, ours, rival in _leads()
    ]
    dolly = {run["name"]: run["speed"] for run in stored("dolly")["results"]}
    rows.append(["What oneDNN adds on an AMD CPU (Dolly)", "", f"{dolly[WITH_ONEDNN] / dolly[OURS]:.2f}x", OURS])
    return table(["", "less work", "speed", "against", "peak GiB, ours / theirs"], rows)


def chart(path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    ratios = {title: ours["speed"] / rival["speed"] for title, ours, rival in _leads()}
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color="#d95f02"), fmt="{:.2f}x", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("speed against the fastest stock set-up, on two CPU cores and equal kernels")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _contest(runs: list[Run], header: list[str], **formats: str) -> str:
    rows = []
    for run in runs:
        figures = [run["failed"]] if "failed" in run else _speeds(run, runs) + _cells(run, **formats)
        rows.append([run["name"], run["batch_size"], *figures])
    return table(["", "batch", *SPEEDS, *header], rows)


def training(name: str, runs: list[Run]) -> str:
    header = ["tokens", "computed", "passes", "FLOPs over least", "peak GiB"]
    return _paragraphs(
        f"{WORKLOADS[name].model}; {WORKLOADS[name].per_update} examples per update.",
        _contest(runs, header, tokens=",", computed=",", passes=",", flops_over_least=".2f", peak_gib=".1f"),
    )


def tools(results: dict[str, list[Run]]) -> str:
    rows = []
    versions: dict[str, None] = {}
    for name, runs in results.items():
        for run in runs:
            figures = [(run.get("failed") or run.get("skipped", "")).partition("\n")[0]]
            if run["speed"] and _best_rival(runs)["speed"]:
                figures = [*_speeds(run, runs), f"{run['tokens']:,}", f"{run.get('logged_loss', run['loss']):.4f}"]
            rows.append([WORKLOADS[name].title if run is runs[0] else "", run["name"], run["batch_size"], *figures])
            versions[", ".join(map(" ".join, run.get("versions", {}).items()))] = None
    return _paragraphs(
        table(["", "", "batch", *SPEEDS, "tokens", "loss as logged"], rows),
        "\n".join(f"- {line}" for line in versions if line),
    )


def long_tail(result: Run) -> str:
    rows = []
    for run in result["runs"]:
        figures = [*_speeds(run, result["runs"]), f"{run['forwards']:.2f}"] if run["speed"] else ["over the limit"]
        rows.append([run["name"], f"{run['tensors_gib']:.2f}", *figures])
    lengths = result["lengths"]
    return _paragraphs(
        f"{len(lengths)} conversations of {lengths[0]:,} to {lengths[-1]:,} tokens, {sum(lengths):,} in all; "
        f"the limit is {MEMORY_LIMIT / GIB:.0f} GiB.",
        table(["", "peak GiB of tensors", *SPEEDS, "layers run forward, per token"], rows),
    )


def one_line(results: dict[str, list[Run]]) -> str:
    rows = []
    for name, (ours, stock) in results.items():
        peaks = f"{stock['peak_gib']:.1f} / {ours['peak_gib']:.1f}"
        rows.append([name, f"{ours['tokens']:,}", *_speeds(ours, [stock]), _each_speed(stock), peaks])
    return table(["", "tokens", "tokens/s", "vs without", "runs", "runs without", "peak GiB, without / with"], rows)


def in_trl(runs: list[Run]) -> str:
    runs = [run | {"over": run["computed"] / runs[0]["least"]} if "computed" in run else run for run in runs]
    header = ["tokens", "computed", "over the least", "peak GiB"]
    return _contest(runs, header, tokens=",", computed=",", over=".2f", peak_gib=".1f")


def images(results: dict[str, list[Run]]) -> str:
    rows = []
    for questions, runs in results.items():
        for run in runs:
            figures = [run.get("failed")]
            if "failed" not in run:
                figures = [*_speeds(run, runs), *_cells(run, computed=",", tiles=","), f"{run['flops'] / 1e12:.2f}"]
                figures += _cells(run, loss=".4f")
            rows.append([questions if run is runs[0] else "", run["name"], run["batch_size"], *figures])
    return table(["questions per image", "", "batch", *SPEEDS, "computed", "tiles", "TFLOPs", "loss"], rows)


def image_records(runs: list[Run]) -> str:
    rows = [_cells(run, records=",", peak_gib=".2f", seconds=".0f") for run in runs]
    return table(["records", "peak anonymous GiB", "seconds"], rows)


def techniques(result: Run) -> str:
    rows = []
    for name, row in result["rows"].items():
        figures = (f"{summarise(run['speed'] for run in row['runs']):.0f}" for summarise in (median, min, max))
        rows.append([name, *figures, *_cells(row, peak_gib=".2f", operators=",")])
    header = ["", "median tokens/s", "slowest", "fastest", "peak GiB of tensors, without weights", "operators"]
    sample = f"{result['examples']} examples, {result['tokens']:,} tokens, {result['rounds']} rounds."
    return _paragraphs(sample, table(header, rows))


def update_sizes(sweeps: list[Run]) -> str:
    rows = []
    for sweep in sweeps:
        first, *others = sweep["runs"]
        cells = [f"{run['updates']:,}: {run['loss'] / first['loss'] - 1:+.1%}" for run in others]
        method = "all weights" if "--no_lora" in sweep["flags"] else "LoRA"
        epochs = sweep["flags"].partition("--num_train_epochs ")[2] or 1
        model = sweep["model"].rpartition("/")[2]
        rows.append([f"{model}, {method}", sweep["data"], epochs, f"{first['updates']:,}: {first['loss']:.3f}", *cells])
    return table(["model", "data", "epochs", "2 examples", "4", "8", "16", "32"], rows)


def default_batches(runs: list[Run]) -> str:
    columns = {
        "stock": "stock `Trainer`",
        "trainer": "`PackingTrainer`",
        "ratio 1": "`hf-pack train --packing_ratio 1`",
        "command": "`hf-pack train`",
    }
    rows = []
    for run in runs:
        data = f"{run['data']}, and a long record" if run["long"] else run["data"]
        rows.append([data, *(f"{run[name]['updates']:,}: {run[name]['loss']:.5f}" for name in columns)])
    return table(["", *columns.values()], rows)


def adapters(runs: list[Run]) -> str:
    rows = [
        [
            "4-bit" if run["quantised"] else "fp32",
            run["dropout"],
            *(f"{run[name] / 2**20:,.0f}" for name in ("stock", "hf_pack")),
            f"{1 - run['hf_pack'] / run['stock']:.0%}",
            f"{run['gradient_error']:.0e}",
        ]
        for run in runs
    ]
    return table(["weights", "dropout", "PEFT, MiB", "hf_pack, MiB", "saved", "relative error of the gradients"], rows)


def objectives(runs: list[Run]) -> str:
    rows = []
    for run in runs:
        peaks = (f"{run[name] / 2**20:,.0f}" for name in ("plain", "hf_pack"))
        rows.append([run["loss"], *peaks, f"{run['hf_pack'] / run['plain']:.2f}", f"{run['gradient_error']:.0e}"])
    return table(["", "plain, MiB", "hf_pack, MiB", "ratio", "relative error of the gradients"], rows)


def evaluation(runs: list[Run]) -> str:
    def figures(run: Run) -> list[str]:
        return [run["failed"]] if "failed" in run else [*_cells(run, speed=",.0f", peak_gib=".2f"), _each_speed(run)]

    rows = [[run["contender"], run["wanted"], run["count"], *figures(run)] for run in runs]
    return table(["", "computes", "examples", "tokens/s", "peak anonymous GiB", "runs"], rows)


def evaluation_memory(runs: list[Run]) -> str:
    rows = [_cells(run, wanted="", count=",", logits_gib=".2f", peak_gib=".2f", added_gib=".2f") for run in runs]
    return table(["hf_pack", "examples", "GiB of logits", "peak anonymous GiB", "of that, added by the call"], rows)


def estimate(runs: list[Run]) -> str:
    rows = []
    for run in runs:
        total = run["held"] + run["measured"]
        errors = (f"{(run['estimated'] - run['measured']) / whole:+.1%}" for whole in (total, run["measured"]))
        rows.append([run["model"].partition("/")[2], run["method"], run["level"], f"{total / GIB:.2f}", *errors])
    return table(["model", "method", "the pass", "measured GiB", "error", "without weights and gradients"], rows)


def fits(results: dict[str, Run]) -> str:
    def cells(fit: Run, longest: Run) -> list[object]:
        method = longest["method"]
        sizes = [row["max_tokens_per_forward"] for row in fit["rows"] if row["method"] == method]
        return [
            {"lora": "LoRA", "qlora": "QLoRA"}.get(method, method),
            *(f"{tokens:,}" if tokens else "no" for tokens in sizes),
            f"{longest['tokens']:,}" + (" (context)" if longest["tokens"] == fit["context"] else ""),
            f"{longest['host_memory'] / GIB:.1f}",
            f"{longest['added_work']:.0%}",
            "estimated",
        ]

    rows = [[name, *cells(fit, row)] for name, fit in results.items() for row in fit["longest"] if row["tokens"]]
    passes = ["pass, nothing recomputed", "pass, all layers recomputed"]
    return table(["model", "method", *passes, "longest example", "its host GiB", "its added work", "source"], rows)


def host(runs: list[Run]) -> str:
    rows = [
        [run["contender"], run["setting"], *_cells(run, before_ms=".1f", pass_ms=".0f", operators=",")] for run in runs
    ]
    return table(["", "setting", "ms before the first operator", "ms forward and backward", "operators"], rows)


def overheads(result: Run) -> str:
    rows = []
    for name, run in result["planning"].items():
        seconds = run["planning_seconds"]
        rows.append([WORKLOADS[name].title, f"{seconds * 1000:.1f}", f"{seconds / run['update_seconds']:.3%}"])
    grouping, layer = result["grouping"], result["last_layer"]
    return _paragraphs(
        table(["", "ms to collate an update and plan its passes", "share of the update"], rows),
        f"`group_by_prefix` on {grouping['examples']:,} examples of {grouping['tokens']:,} tokens in all, in Arrow: "
        f"{grouping['start_seconds']:.0f} s more at start-up, {grouping['epoch_seconds']:.1f} s for each epoch, and "
        f"{grouping['hash_bytes'] / 2**20:.0f} MiB of hashes.",
        f"On a prompt of {layer['tokens']:,} tokens with a short answer, leaving out the last layer's MLP at positions "
        f"without a target saves {layer['mlp_share']:.1%} of the FLOPs, and {layer['time_saved']:.1%} of the time "
        f"(the median of {layer['rounds']} pairs of passes). Its queries and output projection are another "
        f"{layer['attention_share']:.1%}, which is not worth taking attention apart for.",
    )


def startup(result: dict[str, list[Run]]) -> str:
    rows = []
    for name, runs in result.items():
        medians = (f"{median(run[clock] for run in runs):.1f}" for clock in ("seconds", "cpu_seconds"))
        rows.append([name, *medians, ", ".join(f"{run['seconds']:.1f}" for run in runs)])
    return table(["", "seconds", "CPU seconds", "runs"], rows)


def planning(result: Run) -> str:
    fills = []
    for name, run in result["fill"].items():
        cells = _cells(run, sequences=",", fill=".2%", plan_seconds=".2f")
        fills.append([name, *cells, f"{run['plan_seconds'] / run['argsort_seconds']:.1f}x", f"{run['peak_gib']:.2f}"])
    for run in result["scaling"]:
        fills.append(["log-normal, capacity 131,072", *_cells(run, sequences=",", fill=".2%", seconds=".2f")])
    balance = [_cells(run, hidden_size="", rows="", mean_excess=".1%", worst_excess=".1%") for run in result["balance"]]
    start = result["start_up"]
    return _paragraphs(
        table(["lengths", "sequences", "fill", "seconds", "vs `numpy.argsort`", "peak GiB"], fills),
        f"A trainer on a shuffled Arrow dataset of {start['rows']:,} rows and {start['tokens']:,} tokens "
        f"checks it, plans and yields its first batch in {start['seconds']:.1f} s.",
        "The slowest of 64 simulated ranks, above the mean cost of a step, on lengths drawn from Dolly:",
        table(["hidden size", "rows per batch", "mean of 20 steps", "worst step"], balance),
    )


def ranks(result: Run) -> str:
    def sent(run: Run, kind: str = "") -> str:
        return f"{run.get(f'{kind}collectives', 0):,.0f}, with {run.get(f'{kind}bytes', 0) / 1e6:.2f} MB"

    traffic = [
        [engine, sent(runs["stock"]), sent(runs[OURS]), sent(runs[OURS], "host_")]
        for engine, runs in result["traffic"].items()
    ]
    balance = [
        [run["ranks"], run["examples"], *(f"{run[name]:.1%}" for name in ("stock", OURS, "least"))]
        for run in result["balance"]
    ]
    return _paragraphs(
        table(["collectives", "stock Trainer", OURS, f"{OURS}, host"], traffic),
        "The slowest rank's work over the mean, simulated on Dolly's lengths. No dealing beats the longest example:",
        table(["ranks", "examples each", "stock Trainer", OURS, "the longest example"], balance),
    )


def reading(result: Run) -> str:
    growth = []
    for name, run in result["growth"].items():
        few, many = run["seconds"]
        growth.append([f"{run['size']:,} {name}", f"{few:.3f}", f"{many:.3f}", f"{many / few:.1f}x"])
    loading = []
    for name, run in result["loading"].items():
        ratio = f"{run['hf_pack'] / run['datasets']:.2f}x"
        loading.append([name, *_cells(run, datasets=".2f", hf_pack=".2f"), ratio, f"{run['cached']:.3f}"])
    return _paragraphs(
        table(["", "seconds", "with ten times as many", "ratio"], growth),
        table(["200 MB of JSONL", "`load_dataset`, s", "`load_examples`, s", "ratio", "cached, s"], loading),
    )


def limits(result: Run) -> str:
    cases = [[name, *_cells(run, outcome="", seconds=".1f", gib=".2f")] for name, run in result["cases"].items()]
    groups = {
        "at most 15 times as long": [ratios for ratios in result["chats"].values() if ratios["template"] <= 15],
        "longer": [ratios for ratios in result["chats"].values() if ratios["template"] > 15],
    }
    chats = []
    for title, group in groups.items():
        if group:
            columns = ([ratios[what] for ratios in group] for what in ("time", "storage"))
            figures = (f"{summarise(column):.1f}x" for column in columns for summarise in (median, max))
            chats.append([f"{len(group)} that themselves take {title}", *figures])
    return _paragraphs(
        table(["under a cap of 3 GB", "result", "seconds", "peak GiB"], cases),
        table(["100 turns over 10, on templates", "time, median", "most", "storage, median", "most"], chats),
    )


def support() -> str:
    found = stored("support")
    counts = Counter(row["status"] for row in found["results"])
    built = len(found["results"]) - counts["not built"]
    rows = [
        [row["model"], row["status"], "" if row["status"] == "not built" else row["detail"]]
        for row in sorted(found["results"], key=lambda row: row["model"].lower())
    ]
    return _paragraphs(
        f"With transformers {found['environment']['versions']['transformers']}: {built} built, of which "
        f"{counts['packed']} packed ({counts['packed'] / built:.0%}), {counts['fallback']} fallback, "
        f"{counts['refused']} refused with an error and {counts['WRONG']} wrong. "
        f"{counts['not built']} could not be built tiny.",
        table(["model", "status", "how"], rows),
    )


def support_jobs(results: list[Run]) -> str:
    rows = []
    for row in results:
        shape, pack, lora, qlora = SHAPES[row["family"]], row["pack"], row["lora"], row["qlora"]
        source = {"hub": "published", "copy": f"published, as copied in {shape.get('at')}"}.get(shape["source"])
        loaded_as = lora.get("loaded_as", shape["class"])
        rows.append(
            [
                shape["checkpoint"].partition("/")[2],
                loaded_as + (", without its tower" if loaded_as != shape["class"] else ""),
                {"packed": "yes", "fallback": "no"}.get(pack["status"], pack["status"]),
                "yes" if pack.get("shares") else "no",
                f"{qlora['in_4_bits']:.1%}" if "in_4_bits" in qlora else "",
                lora["status"],
                qlora["status"],
                source or f"not published: {shape['source']}",
            ]
        )
    jobs = [row[job] for row in results for job in ("lora", "qlora")]
    ran = [job["error"] for job in jobs if job["status"] == "ran"]
    return _paragraphs(
        f"{len(ran)} of {len(jobs)} jobs ran. Reloaded logits were off by at most {max(ran):.0e} of what training had "
        f"changed, and a pack's logits, loss and gradients by at most "
        f"{max(row['pack'].get('difference', 0) for row in results):.0e} of their largest value.",
        table(["checkpoint", "loaded as", "packs", "shares prefixes", "in 4 bits", "LoRA", "QLoRA", "config"], rows),
    )


def templates(rows: list[Run]) -> str:
    alike = defaultdict(list)
    for row in rows:
        stops = " ".join(f"`{stop}`".replace("|", "\\|") for stop in row["stops"])
        alike[stops, *(", ".join(row[name]) for name in ("rewritten", "separated", "refused"))].append(row["template"])
    refusals = sum(len(row["refused"]) for row in rows)
    header = ["templates", "stop tokens", "rewritten", "a sequence for each reply", "refused"]
    return _paragraphs(
        f"{len(rows)} templates and {len(CONVERSATIONS)} kinds of conversation: {refusals} refusals.",
        table(header, [[", ".join(names), *cells] for cells, names in alike.items()]),
    )


def _by_name(*functions: Callable[..., str]) -> dict[str, Callable[..., str]]:
    return {function.__name__: function for function in functions}


# Each of these is given the results that are stored under its name.
TIMED = _by_name(long_tail, one_line, techniques, evaluation, host, overheads, planning, reading, limits)
TIMED |= _by_name(tools, startup, images, image_records) | dict.fromkeys(["trl_dpo", "trl_grpo"], in_trl)
TIMED |= {name: partial(training, name) for name in WORKLOADS}
UNTIMED = _by_name(update_sizes, default_batches, adapters, objectives, evaluation_memory, estimate, fits, templates)
UNTIMED |= _by_name(support_jobs, ranks)
# These read what they need themselves.
SUMMARIES = _by_name(machine, headlines, support, flags, arguments, columns, metrics, elsewhere)


if __name__ == "__main__":
    write()
