"""The work of the host, which a GPU would wait for: starting a pass, planning packs and updates, and reading data."""

import copy
import json
import random
import resource
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import datasets
import numpy as np
import pyarrow as pa
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel

from benchmarks import chats, workloads
from benchmarks.harness import (
    OURS,
    Operators,
    Run,
    isolated,
    peak_gib,
    quiet_folder,
    seconds,
    stored,
    take_turns,
    time_in_turns,
)
from benchmarks.workloads import DOLLY, WORKLOADS, Record, length, read, tokenise
from hf_pack import DataCollatorForPacking, PackingArguments, PackingTrainer, load_examples, plan_packs
from hf_pack.core.pack import RunOptions
from hf_pack.objectives.usual import schema_for
from hf_pack.planning.passes import compute_cost, deal
from hf_pack.planning.sampler import BY_PREFIX, Batching, PackSampler
from hf_pack.training.budget import CPU_PASS
from hf_pack.training.packer import Packer, examples_of, joined

HISTOGRAMS = {"Wikipedia": "hist_wikipedia_512.json", "SQuAD": "hist_squad_384.json"}
RANKS = 64
FILE_BYTES = 200_000_000
DATA_CAP = 3 * 10**9  # bytes
LONGEST_RECORD = 2**24  # characters, as the manual states
LONGEST_PROMPT = 2**20
ENGLISH = ["tide ", "harbour ", "at ", "six. ", "The ", "moon\n"]
CHINESE = [chr(code) for code in range(0x4E00, 0x9FA0)]  # nearly three tokens each
AT_THE_LIMITS: dict[str, Callable[[], Iterable[Record]]] = {
    "One English text at the limit": lambda: [{"text": _text(LONGEST_RECORD * 15 // 16)}],
    "One Chinese text at the limit": lambda: [{"text": _text(LONGEST_RECORD - 20, CHINESE)}],
    "One text over the limit": lambda: [{"text": _text(LONGEST_RECORD + 1)}],
    "1,000 texts of 100,000 characters": lambda: [{"text": _text(10**5)}] * 1000,
    "Three Chinese prompts at the limit": lambda: [{"question": _text(LONGEST_PROMPT - 1, CHINESE), "answer": "a"}] * 3,
    "One prompt over the limit": lambda: [{"question": _text(LONGEST_PROMPT, CHINESE), "answer": "a"}],
    "100,000 records with a key each": lambda: ({"text": "a", f"k{at}": 1} for at in range(10**5)),
}


def passes() -> list[Run]:
    """What a pass costs the host, on a model so narrow that its arithmetic costs next to nothing."""
    return [run for setting in ("fp32", "bf16", "bf16, checkpointing") for run in _passes(setting)]


def _passes(setting: str, rounds: int = 60) -> list[Run]:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=128, num_hidden_layers=32, use_cache=False, **sizes))
    if half := "bf16" in setting:
        base.to(torch.bfloat16)
    if "checkpointing" in setting:
        base.activation_checkpointing_enable()
    stock = get_peft_model(base, LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")).train()
    ours = copy.deepcopy(stock)
    ids = torch.arange(5, 13)[None]
    reached: list[float] = []

    def one_pass(model: PreTrainedModel, batch: Record) -> np.ndarray:
        started = time.perf_counter()
        with torch.autocast("cpu", enabled=half):
            loss = model(**batch).loss
        loss.backward()
        return 1000 * (np.array([reached[-1], time.perf_counter()]) - started)

    works = {
        "stock": partial(one_pass, stock, {"input_ids": ids, "labels": ids}),
        OURS: partial(one_pass, ours, DataCollatorForPacking(model=ours)([{"input_ids": ids[0].tolist()}])),
    }
    for model in (stock, ours):
        model.get_input_embeddings().register_forward_pre_hook(lambda *_: reached.append(time.perf_counter()))
    rows = []
    for name, times in take_turns(works, 1 + rounds).items():
        before, whole = np.median(times[1:], axis=0)  # the first verifies
        with Operators() as operators:
            works[name]()
        figures = {"before_ms": before, "pass_ms": whole, "operators": operators.count}
        rows.append({"contender": name, "setting": setting} | figures)
    return rows


def overheads(folder: Path) -> Run:
    """What planning an update costs, and what skipping the last layer's untargeted positions gains."""
    data = {name: tokenise(name, folder / WORKLOADS[name].file) for name in ("shared", "passages", "dolly")}
    updates = {name: _plan_an_update(name, examples) for name, examples in data.items()}
    return {"planning": updates, "grouping": _group_by_prefix(), "last_layer": _last_layer(data["shared"][0])}


def _plan_an_update(name: str, everything: list[Record]) -> Run:
    """At a batch size of 1, against the update's time in the stored training table."""
    workload = WORKLOADS[name]
    records = workloads.spread_sample(everything, workload.examples)[: workload.per_update]
    packer = Packer(schema_for(workloads.CAUSAL), share_prefixes=True)

    def plan() -> None:
        examples = examples_of([packer.batch([packer.schema.parse(record, 0)]) for record in records])
        packer.passes(joined(list(map(packer.needed, examples))), CPU_PASS)

    ours = stored(name)["results"][0]
    update = ours["tokens"] / ours["speed"] * workload.per_update / ours["examples"]
    return {"planning_seconds": median(seconds(plan) for _ in range(5)), "update_seconds": update}


def _group_by_prefix(count: int = 1_000_000, passage: int = 112, question: int = 16) -> Run:
    rng = np.random.default_rng(0)
    passages = rng.integers(49_152, size=(count // 5, passage), dtype=np.uint16)[rng.permutation(count) // 5]
    tokens = np.hstack([passages, rng.integers(49_152, size=(count, question), dtype=np.uint16)])
    column = pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * tokens.shape[1], tokens.ravel())
    corpus = read(datasets.Dataset(pa.table({"input_ids": column}), fingerprint="grouping"))
    started = time.perf_counter()
    sampler = PackSampler(corpus.lengths, Batching(128, 1, BY_PREFIX, accumulation=16), corpus.hashes)
    return {
        "examples": count,
        "tokens": tokens.size,
        "start_seconds": time.perf_counter() - started,
        "epoch_seconds": seconds(lambda: sampler.plan(1)),
        "hash_bytes": sum(level.nbytes for level in corpus.hashes.levels),
    }


def _last_layer(example: Record, rounds: int = 9) -> Run:
    """A long prompt with a short answer, with and without the last layer's MLP at the other positions."""
    model = workloads.load_model().train()
    batch = DataCollatorForPacking(model=model)([example])

    def one_pass(targets_only: bool) -> None:
        model(**batch.replace(options=RunOptions(targets_only=targets_only))).loss.backward()

    times = time_in_turns({targets_only: partial(one_pass, targets_only) for targets_only in (False, True)}, 1 + rounds)
    ratios = np.divide(times[True], times[False])[1:]  # the first verifies
    layers = model.get_decoder().layers
    sizes = {name: weight.numel() for name, weight in layers[-1].named_parameters() if "base_layer" in name}
    tokens = length(example)
    targets = sum(label != -100 for label in example["labels"])
    total = len(layers) * sum(sizes.values()) * tokens + model.get_output_embeddings().weight.numel() * targets

    def share(*names: str) -> float:
        return sum(size for name, size in sizes.items() if name.startswith(names)) * (tokens - targets) / total

    shares = {"mlp_share": share("mlp"), "attention_share": share("self_attn.q", "self_attn.o")}
    return shares | {"tokens": tokens, "time_saved": 1 - median(ratios), "rounds": rounds}


def planning(folder: Path) -> Run:
    """How full, how fast and how evenly packs are planned."""
    dolly = np.array(list(map(length, tokenise("dolly", folder / DOLLY.file, 2048))))
    return {
        "fill": {name: isolated(partial(_fill, folder / file)) for name, file in HISTOGRAMS.items()},
        "scaling": [_scaling(count) for count in (100_000, 1_000_000, 10_000_000)],
        "balance": [_balance(dolly, rows, hidden_size) for hidden_size in (576, 4096) for rows in (1, 2, 8)],
        "start_up": isolated(_start_up),
    }


def _fill(histogram: Path) -> Run:
    """The file holds a JSON list whose element i counts the sequences of length i + 1."""
    libraries = peak_gib()
    counts = json.loads(histogram.read_text())
    capacity = len(counts)
    lengths = np.random.default_rng(0).permutation(np.repeat(np.arange(1, capacity + 1), counts))
    times = time_in_turns({"argsort": lambda: np.argsort(lengths), "plan": lambda: plan_packs(lengths, capacity)})
    fill = lengths.sum() / len(plan_packs(lengths, capacity)) / capacity
    medians = {f"{name}_seconds": median(values) for name, values in times.items()}
    return {"sequences": len(lengths), "fill": fill, "peak_gib": peak_gib() - libraries} | medians


def _scaling(count: int, capacity: int = 131_072) -> Run:
    lengths = np.clip(np.random.default_rng(0).lognormal(7.5, 1.3, count).astype(np.int64), 1, capacity)
    started = time.perf_counter()
    packs = len(plan_packs(lengths, capacity))
    return {"sequences": count, "seconds": time.perf_counter() - started, "fill": lengths.sum() / packs / capacity}


def _balance(sample: np.ndarray, rows: int, hidden_size: int, steps: int = 20) -> Run:
    """The slowest rank's cost over the mean, per step, on lengths drawn from `sample`."""
    capacity = rows * int(sample.max())
    lengths = np.random.default_rng(0).choice(sample, int((steps + 1) * RANKS * capacity / sample.mean()))
    plan = plan_packs(lengths, capacity)
    costs = compute_cost(lengths, hidden_size)
    excess = []
    for step in range(steps):
        update = costs[[index for pack in plan[step * RANKS : (step + 1) * RANKS] for index in pack]]
        work = np.array([update[hand].sum() for hand in deal(update, RANKS)])
        excess.append(work.max() / work.mean() - 1)
    return {"rows": rows, "hidden_size": hidden_size, "mean_excess": np.mean(excess), "worst_excess": max(excess)}


def _start_up(rows: int = 1_000_000) -> Run:
    """Constructing a trainer, and drawing its first batch, on a shuffled Arrow dataset."""
    offsets = np.r_[0, np.cumsum(np.random.default_rng(0).integers(20, 200, rows))]
    ids = pa.LargeListArray.from_arrays(offsets, np.full(offsets[-1], 7, dtype=np.int32))
    dataset = datasets.Dataset(pa.table({"input_ids": ids, "labels": ids}), fingerprint="start-up").shuffle(seed=0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=16, hidden_size=32, intermediate_size=32, num_hidden_layers=1))
    with quiet_folder() as folder:
        started = time.perf_counter()
        args = PackingArguments(folder, use_cpu=True, packing_ratio="auto")
        next(iter(PackingTrainer(model, args, train_dataset=dataset).get_train_dataloader()))
        return {"rows": rows, "tokens": int(offsets[-1]), "seconds": time.perf_counter() - started}


def reading(folder: Path) -> Run:
    """How the time to read data grows with a conversation or a document, and how long a large file takes to load."""
    datasets.disable_progress_bars()
    tokenizer = chats.tokenizer_for(chats.trl_templates()["qwen3"])
    question = chats.say("user", "When is the tide?")

    def replies(count: int) -> None:
        chats.corpus_of([{"messages": [question, chats.say("assistant", "At six.")] * count}], tokenizer)

    def calls(count: int) -> None:
        chain = [chats.call(1), chats.result(1)] * count
        chats.corpus_of([{"messages": [question, *chain], "tools": chats.TOOLS}], tokenizer)

    def pieces(tokens: int) -> None:
        list(read(datasets.Dataset.from_dict({"input_ids": [list(range(tokens))]}), max_length=128))

    growth = {
        "replies in a chat": _growth(replies, 250),
        "calls in a chain": _growth(calls, 250),
        "tokens of a document, in pieces of 128": _growth(pieces, 64_000),
    }
    pairs = list(load_examples(folder / DOLLY.file))
    turns = [[chats.say("user", pair["prompt"]), chats.say("assistant", pair["response"])] for pair in pairs]
    loading = {
        "Dolly, as pairs": _loading(pairs),
        "Dolly, as messages": _loading([{"messages": messages} for messages in turns]),
        "Glaive, as ShareGPT with tools": _loading(list(load_examples(folder / workloads.GLAIVE_FILE))),
    }
    return {"growth": growth, "loading": loading}


def _growth(work: Callable[[int], None], size: int) -> Run:
    times = time_in_turns({count: partial(work, count) for count in (size, 10 * size)})
    return {"size": size, "seconds": list(map(median, times.values()))}


def _loading(records: list[Record]) -> Run:
    text = "".join(json.dumps(record) + "\n" for record in records)
    usual_cache = datasets.config.HF_DATASETS_CACHE
    runs = []
    for _ in range(3):
        with quiet_folder() as scratch:
            path = Path(scratch, "data.jsonl")
            path.write_text(text * round(FILE_BYTES / len(text)))
            datasets.config.HF_DATASETS_CACHE = scratch
            theirs = partial(datasets.load_dataset, "json", data_files=str(path), cache_dir=scratch)
            ours = partial(load_examples, path)
            runs.append({"datasets": seconds(theirs), OURS: seconds(ours), "cached": seconds(ours)})
    datasets.config.HF_DATASETS_CACHE = usual_cache
    return {name: median(run[name] for run in runs) for name in runs[0]}


def limits() -> Run:
    """The limits that the manual states, tried on both sides under a cap on memory, and the cost of a long chat."""
    cases = {}
    for name, records in AT_THE_LIMITS.items():
        with quiet_folder() as folder:
            path = Path(folder, "data.jsonl")
            with path.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records())
            cases[name] = isolated(partial(_read_under_the_cap, path))
    return {
        "cases": cases,
        "chats": {name: _long_chat(name, source) for name, source in chats.inference_templates().items()},
    }


def _text(characters: int, words: Sequence[str] = ENGLISH) -> str:
    block = "".join(random.Random(0).choices(words, k=min(characters, 10**5)))
    return (block * (1 + characters // len(block)))[:characters]


def _read_under_the_cap(path: Path) -> Run:
    resource.setrlimit(resource.RLIMIT_DATA, (DATA_CAP, DATA_CAP))
    datasets.config.HF_DATASETS_CACHE = path.parent
    tokenizer = workloads.load_tokenizer()
    started = time.perf_counter()
    try:
        corpus = read(load_examples(path), tokenizer=tokenizer, max_length=512, overlong="split")
        outcome = f"{corpus.lengths.sum():,} tokens"
    except ValueError:
        outcome = "refused"
    return {"outcome": outcome, "seconds": time.perf_counter() - started, "gib": peak_gib()}


def _long_chat(name: str, template: str) -> Run:
    """The costs of 100 turns over those of 10."""
    tokenizer = chats.tokenizer_for(template)

    def least_seconds(work: Callable[[], object]) -> float:
        return min(seconds(work, time.process_time) for _ in range(3))

    def costs(record: Record) -> dict[str, float]:
        messages = record["messages"]
        if name.startswith(("idefics", "llava", "smolvlm")):  # these take nothing but lists of parts
            messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
        return {
            "storage": length(chats.corpus_of([record], tokenizer)._dataset[0]),
            "time": least_seconds(lambda: chats.corpus_of([record], tokenizer)),
            "template": least_seconds(lambda: tokenizer.apply_chat_template(messages, tokenize=False)),
        }

    short, long = (costs(chats.reasoning_chat(turns)) for turns in (10, 100))
    return {what: long[what] / short[what] for what in short}
