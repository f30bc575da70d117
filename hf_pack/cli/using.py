"""`hf-pack merge`, `evaluate` and `predict`. Each returns what it has to print."""

import json
import math
import re
import warnings
from argparse import Namespace
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hf_pack.cli.saved import Saved
from hf_pack.core.options import PackingOptions
from hf_pack.core.progress import is_first_process, progress, say
from hf_pack.core.text import counted, format_table, printable
from hf_pack.core.traits import Traits
from hf_pack.data import shapes
from hf_pack.data.files import load_examples, naming_lines
from hf_pack.data.files.export import PARQUET, TEXT_FORMATS, write_beside
from hf_pack.data.holding_out import digest_of_records
from hf_pack.data.labels import read_label
from hf_pack.data.options import named_columns
from hf_pack.data.pairs import holds_pairs
from hf_pack.data.parse import LABELS, is_tokenised
from hf_pack.data.records import Data, Record
from hf_pack.data.shapes import ColumnMatcher, Columns, normal_name
from hf_pack.evaluation.metrics import usual_metrics
from hf_pack.finetuning import Model, data, report
from hf_pack.finetuning.options import Flags
from hf_pack.finetuning.predictions import predictions
from hf_pack.model.inspection import read_traits
from hf_pack.model.merging import round_weights
from hf_pack.objectives.objective import Objective
from hf_pack.objectives.usual import schema_for
from hf_pack.scripts import load_held_out
from hf_pack.trainer.earlier import set_aside
from hf_pack.trainer.record import BESIDE_PROMPTS, COLUMNS, INHERITED, OF_A_TEACHER, OF_PAIRS, OF_READING, OF_SCORING

Options = dict[str, Any]  # arguments of the trainer
_WORD = re.compile(r"\w+(?:[.'\u2019-]\w+)*|[^\w\s]")


def merge(flags: Namespace) -> str:
    saved, target = Saved(flags), Path(flags.output_dir)
    if target.resolve() == Path(saved.name).resolve():
        raise ValueError(f"The merged model needs a folder of its own. Pass --output_dir {target / 'merged'}.")
    is_adapter, dtype = saved.stored.adapter is not None, flags.save_dtype and getattr(torch, flags.save_dtype)
    saved.dtype, saved.precision = (is_adapter and saved.record.dtype) or "auto", "no"
    if not saved.record.quantization:
        saved.device = torch.device("cpu")
    with saved.trainer(model := saved.load(), {}, objective=Objective()) as trainer:  # any head, or none, will do
        if is_adapter:
            trainer.save_merged_model(target, dtype)
        else:
            say(f"hf_pack: {saved.name} is a whole model already, so there is nothing to merge into it.")
            if dtype:
                round_weights(model, dtype)
            trainer.save_model(str(target))
    saved.hand_config_to(target)
    return f"Saved in {target}: a model that stands alone, for plain transformers and for servers."


def evaluate(flags: Namespace) -> str:
    saved = Saved(flags)
    with progress("Reading the data"):
        dataset = _evaluated(saved) if flags.dataset else _held_out(saved)
    saved.expect(data.listed(dataset))
    first: Record = next(iter(data.listed(dataset)[0]), {})
    options = saved.options((*OF_READING, *OF_SCORING, *INHERITED), first if flags.dataset else None)
    traits, others = read_traits(model := saved.load()), dict[str, Model]()
    if pairs := holds_pairs(first, _named(options)):
        if traits.causal and options.get("objective", "auto") in ("auto", "dpo", "ipo"):
            others["ref_model"] = _compared_with(saved, "ref_model", "model_name_or_path")
    else:
        options = _without(options, OF_PAIRS) | _as_in_training(saved, traits, first, options)
        if saved.record.has_teacher or flags.teacher:
            others["teacher"] = _compared_with(saved, "teacher")
    if "teacher" not in others:
        options = _without(options, OF_A_TEACHER)
    options["eval_metrics"] = _metrics(saved, options, [] if pairs else usual_metrics(traits))
    if saved.record.has_users_code:
        warnings.warn("hf_pack: a script had a say in the run's examples or its loss, and has none here.", stacklevel=2)
    with saved.trainer(model, options, eval_dataset=dataset, **others) as trainer:
        metrics = {name: value for name, value in trainer.evaluate().items() if not name.endswith("preparation_time")}
    if flags.json:  # which has no NaN
        plain = {name: None if isinstance(at, float) and not math.isfinite(at) else at for name, at in metrics.items()}
        return json.dumps(plain, indent=2)
    sizes = ", ".join(f"{value:,}" for name, value in metrics.items() if name.endswith("_examples"))
    names = [("data", ", ".join(dataset))] if isinstance(dataset, dict) else []
    return printable(format_table([*names, ("examples", sizes), *report.figures(metrics, datasets=dataset)], (0, 1)))


def _evaluated(saved: Saved) -> Data:
    """A file as it is; of a folder or a hub dataset, the split that the run would take for `--eval_dataset`."""
    flags, file = saved.flags, Path(saved.flags.dataset)
    if file.is_file() and file.resolve() in (Path(name).resolve() for name in _trained_on(saved)):
        say(f"hf_pack: the run has trained on {file}. Without --dataset, only what it held out is evaluated.")
    split = flags.dataset_split or ("train" if file.is_file() else None)
    reading = {"name": flags.dataset_config, "encoding": flags.encoding, "tokenizer": saved.tokenizer}
    return load_held_out(flags.dataset, split, **reading)


def _trained_on(saved: Saved) -> list[str]:
    names = saved.config.get("dataset") or []
    return [names] if isinstance(names, str) else names


def _held_out(saved: Saved) -> Data:
    config, digest = saved.config, saved.record.held_out
    if not (config.get("eval_dataset") or (config and digest)):
        raise ValueError(f"It is not known what the run of {saved.name} held out, if anything. Pass --dataset.")
    flags = Flags(**{part.name: config[part.name] for part in fields(Flags) if part.name in config})
    flags.dataset = _trained_on(saved)
    if flags.eval_dataset:
        return data.read_evaluation(flags, saved.tokenizer)
    datasets = data.read_datasets(flags, saved.tokenizer)
    named = _named({name: value for name, value in config.items() if name in (*COLUMNS, "unused_columns")})
    held_out = data.held_out_again(datasets, flags, named)
    if digest_of_records(data.listed(held_out)) != digest:
        raise ValueError(
            f"{', '.join(datasets)} has changed since the run, so its held-out part would now hold records that were "
            "trained on. Restore it, or pass other data as --dataset."
        )
    return held_out


def _compared_with(saved: Saved, flag: str, *otherwise: str) -> Model:
    """The reference or the teacher. `otherwise` is a key of the run's config that may name it too."""
    of_the_run = next(filter(None, map(saved.config.get, (flag, *otherwise))), None)
    if (name := getattr(saved.flags, flag) or of_the_run) is None or (
        not getattr(saved.flags, flag) and Path(name).resolve() == Path(saved.name).resolve()
    ):
        what = "its teacher" if flag == "teacher" else "the model that the run started from"
        raise ValueError(f"These figures compare {saved.name} with {what}, which is not known. Name it with --{flag}.")
    revision = saved.config.get("model_revision") if name == saved.config.get("model_name_or_path") else None
    return saved.load_other(name, saved.stored.task, revision)


def _metrics(saved: Saved, options: Options, usual: list[str]) -> list[str] | None:
    """A name with an owner or a path is somebody's code, which a downloaded folder must not be able to run."""
    asked = options.get("eval_metrics") or []
    if not (saved.flags.eval_metrics or saved.flags.trust_remote_code):
        for name in (foreign := [name for name in asked if not re.fullmatch(r"(evaluate:)?\w+", name)]):
            say(f"hf_pack: the run's metric {name} is code from elsewhere. To have it, pass --eval_metrics {name}.")
        asked = [name for name in asked if name not in foreign]
    return list(dict.fromkeys([*usual, *asked])) or None


def predict(flags: Namespace) -> str:
    if (output := Path(flags.output)).suffix.lower() not in (*TEXT_FORMATS, *PARQUET):
        raise ValueError(f"--output {output} names no format. End it in .csv, .jsonl or .parquet.")
    saved = Saved(flags)
    reading = {"name": flags.dataset_config, "encoding": flags.encoding, "tokenizer": saved.tokenizer}
    with progress("Reading the data"):
        dataset = records = load_examples(flags.dataset, split=flags.dataset_split or "train", **reading)
    if not len(dataset):
        raise ValueError(f"{flags.dataset} holds no records.")
    saved.expect([dataset])
    traits, options = read_traits(model := saved.load()), saved.options(OF_READING, dataset.column_names)
    if saved.record.options.get("objective") == "reward":  # whose texts end with EOS
        options["objective"] = "reward"
    added: dict[str, list[Any]] = {}
    if is_tokenised(dataset.column_names):
        records = dataset.remove_columns([name for name in LABELS if name in dataset[0] and traits.classifies])
    elif traits.classifies and not traits.pooled:
        words, column, is_split = _words_of(dataset, _named(options))
        records, added = [{"tokens": row} for row in words], {} if is_split else {"tokens": words}
        options = _without(options, (*COLUMNS, "unused_columns"))
        say(f"hf_pack: reading the column {column}.")
    elif not holds_pairs(dataset[0], _named(options)):
        options = _inputs_alone(saved, traits, dataset[0], options)
    with saved.trainer(model, options) as trainer, naming_lines(dataset):
        added |= predictions(trainer, records)
    names = write_beside(dataset, added, output, partial(set_aside, output.parent)) if is_first_process() else []
    return f"Saved {counted(len(dataset), 'row')} in {output}, with {' and '.join(names)} after your columns."


def _as_in_training(saved: Saved, traits: Traits, record: Record, options: Options) -> Options:
    """Names the columns that a classifier was trained on, where the data has them and the flags name no others."""
    read, named = saved.record.columns, _named(options)
    if not traits.classifies or is_tokenised(record):
        return {}
    found, chosen = ColumnMatcher(list(record), named), {}
    inputs = [part for part in ("text", "text_pair") if part in read]
    if not (named.text or named.prompt or named.messages) and all(found.has([normal_name(read[at])]) for at in inputs):
        chosen = {f"{part}_column": read[part] for part in inputs}
    if "label" in read and not named.label and found.has([normal_name(read["label"])]):
        chosen["label_column"] = read["label"]
    if "text" not in read or not traits.pooled:
        return chosen
    columns = schema_for(traits).recognise(record, _named(options | chosen))
    if "text_pair" in read and not columns.text_pair:
        raise ValueError(
            f"The model was trained on pairs of texts, {read['text']} and {read['text_pair']}. Name yours with "
            "--text_column and --text_pair_column."
        )
    if "text_pair" not in read and columns.text_pair and not named.text_pair:
        raise ValueError(
            f"The model was trained on single texts, and the data has {columns.text} and {columns.text_pair}. Name "
            "the one to read with --text_column."
        )
    return chosen


def _inputs_alone(saved: Saved, traits: Traits, record: Record, options: Options) -> Options:
    """Options under which the model reads what it read in training. Labels, answers and notes only go along."""
    read, generates = saved.record.columns, traits.causal or traits.has_decoder
    options = _without(options, ["label_column", *(["completion_column"] if generates else [])])
    named = _named(options)
    answers = {*shapes.COMPLETION, *shapes.REASONING} if generates else set(shapes.LABEL)
    answers |= {normal_name(read.get("completion" if generates else "label", ""))}
    unread = [name for name in record if normal_name(name) in answers - set(map(normal_name, named.names()))]
    options["unused_columns"] = [*named.unused, *unread]
    options |= _as_in_training(saved, traits, record, options)
    found = ColumnMatcher(list(record), named)
    if generates and not (named.text or named.prompt or named.messages):
        if part := next(
            (part for part in ("messages", "prompt") if found.has([normal_name(read.get(part, ""))])), None
        ):
            options[f"{part}_column"] = read[part]
        elif "text" not in read and not found.has((*shapes.MESSAGES, *shapes.PROMPT)) and found.has(shapes.TEXT):
            options["prompt_column"] = found.one("text", shapes.TEXT)  # to be answered, and not continued
    parts = replace(schema_for(traits), generates=generates).recognise(record, _named(options))
    if (parts.prompt and "prompt" in read) or (parts.messages and "messages" in read):  # the run's kind of record
        asked = (saved.flags.prompt_column or "").split(",")
        unknown = [part for part in BESIDE_PROMPTS if part not in read and not asked[1:]]
        parts = replace(parts, **dict.fromkeys(unknown))  # type: ignore[arg-type]
    columns = parts.names()
    say(f"hf_pack: reading the column{'s' if columns[1:] else ''} {', '.join(columns)}.")
    return options | {"unused_columns": [name for name in record if name not in columns]}


def _words_of(dataset: Data, named: Columns) -> tuple[list[list[str]], str, bool]:
    """For a tagger: each record's words, their column, and whether that has them apart already."""
    found = ColumnMatcher(dataset.column_names, named)
    lists = [
        name
        for name in shapes.WORDS
        if found.has([name]) and isinstance(read_label(dataset[0][found.by_name[name]]), list)
    ]
    column = found.need("text", lists or shapes.TEXT)
    if isinstance(read_label(dataset[0][column]), list):
        return [read_label(value) for value in dataset[column]], column, True
    return [_WORD.findall("" if text is None else str(text)) for text in dataset[column]], column, False


def _named(options: Options) -> Columns:
    return named_columns(PackingOptions(**{name: options.get(name) for name in (*COLUMNS, "unused_columns")}))  # type: ignore[arg-type]


def _without(options: Options, names: Any) -> Options:
    return {name: value for name, value in options.items() if name not in names}
