"""`hf-pack check` and `fit`: what can be said of a model before it is trained, and of a dataset on it."""

import json
import shlex
from argparse import Namespace
from dataclasses import asdict, replace
from inspect import signature

import torch

from hf_pack.cli.survey import corpus_for
from hf_pack.core.example import MAIN, Example
from hf_pack.core.progress import CHECKING, progress
from hf_pack.core.text import counted
from hf_pack.data.source import Corpus
from hf_pack.model.inspection import read_traits, unwrap
from hf_pack.model.loading import load_pretrained
from hf_pack.model.runner import runner_of, verify_packing
from hf_pack.training.fit import estimate_fit

COMPARED_EXAMPLES, COMPARED_TOKENS = 3, 2048


def check(flags: Namespace) -> tuple[str, int]:
    """What to print, and the exit status."""
    options = {"trainable": True, "sees": True, "dtype": flags.dtype}
    model = load_pretrained(flags.model, flags.task, flags.trust_remote_code, **options)
    try:
        model.to(flags.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"The model cannot be moved to {flags.device or 'the GPU'}: {error}") from error
    corpus = corpus_for(flags, read_traits(model)) if flags.dataset else None
    with progress(CHECKING):
        report = verify_packing(model)
        matches, gap = (True, 0.0) if corpus is None else runner_of(unwrap(model)).compare(_first_examples(corpus))
    names = ("exact", "packed", "kernel", "error", "tolerance", "reason", "compared", "untested")
    found = {"model": type(model).__name__} | {name: getattr(report, name) for name in names}
    text = (
        f"{found['model']} on {model.device} in {flags.dtype}: {'packed' if report.packed else 'not packed'}\n{report}"
    )
    if corpus is not None:
        shown = int((corpus.placeholders > 0).sum())
        found["dataset"] = {"examples": len(corpus), "with_images": shown, "exact": matches, "error": gap}
        text += (
            f"\n{flags.dataset} has {counted(len(corpus), 'example')}, {shown:,} with images, and all can be read. A "
            f"pack of the first {'matches' if matches else 'DIFFERS FROM'} them run alone (error {gap:.1e})."
        )
    return json.dumps(found, indent=2) if flags.json else text, int(not (report.exact and matches))


def _first_examples(corpus: Corpus) -> list[Example]:
    """From the first that has an image, with one sequence each and no more tokens than their logits have room for."""
    start = int((corpus.placeholders > 0).argmax())
    examples = [corpus[at] for at in range(start, min(len(corpus), start + COMPARED_EXAMPLES))]
    if corpus.spec.traits.has_decoder:
        return examples
    sequences = [one for example in examples for one in example.sequences.values()][:COMPARED_EXAMPLES]
    return [Example({MAIN: one.take(slice(max(COMPARED_TOKENS, one.shortest)))}) for one in sequences]


def fit(flags: Namespace) -> tuple[str, int]:
    arguments = {name: value for name, value in vars(flags).items() if name in signature(estimate_fit).parameters}
    if flags.dataset:
        corpus = corpus_for(flags)
        arguments["max_length"] = flags.max_length or int(corpus.lengths.max())
        if (pictured := corpus.most_pictured()) is not None:
            arguments["pictures"] = [picture.tokens for picture in pictured.pictures]
    result = estimate_fit(**arguments, progress=True)
    if flags.dataset and result.command:
        settings = f" --processor_kwargs {shlex.quote(flags.processor_kwargs)}" if flags.processor_kwargs else ""
        command = result.command.replace("--dataset FILE", f"--dataset {shlex.quote(flags.dataset)}{settings}")
        result = replace(result, command=command)
    return json.dumps(asdict(result), indent=2) if flags.json else str(result), 0
