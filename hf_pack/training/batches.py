"""What a training batch holds: the stock Trainer's examples, unless the arguments ask for more or leave it to us."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from transformers import TrainingArguments

from hf_pack.core.machine import gather
from hf_pack.core.options import PackingOptions
from hf_pack.data.source import Corpus, Source, Stream
from hf_pack.planning.profile import examples_per_update, row_length

PROFILED_IN_A_STREAM = 256  # examples at its head
LEAST_BATCH = "_least_batch_size"  # on arguments from a command line that gave no batch size: the script's default


class BatchSize(NamedTuple):
    tokens: int  # what its rows hold
    examples: int | None  # None: as many as fit in `tokens`
    basis: str  # "stock", "given", "auto" or "chosen"


def batch_size(
    source: Source, args: TrainingArguments, options: PackingOptions, resumed: Mapping[str, Any]
) -> BatchSize:
    """`resumed` is the data order of a checkpoint. What the arguments leave open is taken from there."""
    rows, ratio = args.per_device_train_batch_size, options.packing_ratio
    longest, tokens_before = source.row_length * rows, resumed.get("tokens per batch")
    if ratio == "auto" or (ratio is None and tokens_before):
        tokens = longest if options.max_length else rows * row_length(_lengths(source, options), rows)
        # Up to release 0.2.0, "auto" was the default, and the longest example set the length of a row.
        return BatchSize(tokens if tokens_before in (None, tokens) else longest, None, "auto")
    if ratio is None and getattr(args, LEAST_BATCH, None) == rows:
        if examples_before := resumed.get("examples per batch"):
            update = examples_before * resumed["processes x gradient_accumulation_steps"]
        elif isinstance(source, Corpus):
            update = examples_per_update(source.lengths, rows, args.num_train_epochs, args.max_steps)
        else:
            update = rows
        examples = max(1, update // (args.world_size * args.gradient_accumulation_steps))
        return BatchSize(source.row_length * examples, examples, "chosen")
    if not (examples := round(float(ratio or 1) * rows)):
        raise ValueError(f"packing_ratio={ratio} leaves no example in a batch. Raise it, or the batch size.")
    return BatchSize(longest, examples, "stock" if ratio is None else "given")


def _lengths(source: Source, options: PackingOptions) -> np.ndarray:
    if isinstance(source, Corpus):
        return source.lengths
    assert isinstance(source, Stream)
    head = source.head(min(PROFILED_IN_A_STREAM, options.stream_buffer_size)) or [source.first]
    return np.array(gather([source.reading.schema.size(example) for example in head])[0])
