"""Examples to batches: masks, shared prefixes, dummy batches, and the passes of a batch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from math import inf

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from hf_pack.core.example import Example, TokenSequence
from hf_pack.core.pack import Batch, Pack, PackedIds, RunOptions, column_of, row_tensors
from hf_pack.data.overlong import Overlong
from hf_pack.data.schemas import Masker, MaskingRates, Schema
from hf_pack.planning.passes import split_into_passes
from hf_pack.planning.prefixes import common_length, distinct_tokens, find_sharing

DUMMY_TOKENS = 8


@dataclass
class Packer:
    schema: Schema
    masker: Masker | None = None
    rates: MaskingRates = field(default_factory=MaskingRates)
    frame_ids: tuple[int, ...] = ()
    pad_to_multiple_of: int | None = None
    chunk_tokens: int | None = None
    share_prefixes: bool = False  # asked for
    inputs_vary: bool = (
        False  # equal ids may reach the layers as different vectors: edited, or with a noise of their own
    )
    model_shares: bool = True  # until verification says otherwise
    with_columns: bool = False  # other columns become keys of the batch
    seed: int | None = None  # of the masks; None takes them from torch's generator
    training: bool = True

    def __post_init__(self) -> None:
        if self.pad_to_multiple_of and self.schema.traits.has_decoder:
            raise ValueError("pad_to_multiple_of is not supported for encoder-decoder models. Leave it unset.")

    @property
    def shares(self) -> bool:
        """The one decision on shared prefixes. A model that has not been verified to share ignores them."""
        exact = self.schema.shares_prompts and self.model_shares and not self.inputs_vary
        return self.share_prefixes and exact and not self.pad_to_multiple_of

    def masked(self, example: Example, epoch: int = 0) -> Example:
        if not self.schema.masks or example.labels is not None:
            return example
        if self.masker is None:
            raise ValueError("A masked LM needs labels, or a tokenizer with a mask token to make them. Pass either.")
        if self.seed is None:
            return self.masker(example, self.rates, (int(torch.randint(2**62, ())),))
        return self.masker(
            example, self.rates, (self.seed, 1 + epoch, example.index) if self.training else (self.seed, 0, 0)
        )

    def batch(self, examples: Sequence[Example], epoch: int = 0, dummy: bool = False, limit: float = inf) -> Batch:
        examples, traits = [self.masked(example, epoch) for example in examples], self.schema.traits
        sequences = [sequence for example in examples for sequence in example.input_sequences.values()]
        decode_in_a_worker(examples)
        pack = Pack(
            examples,
            filler=0 if dummy else -sum(map(len, sequences)) % (self.pad_to_multiple_of or 1),
            sharing=find_sharing([sequence.inputs for sequence in sequences], limit) if self.shares else None,
            dummy=dummy,
            options=RunOptions(self.chunk_tokens),
        )
        batch = Batch(row_tensors(pack, traits), pack=pack)
        batch["input_ids"] = PackedIds.wrap(batch["input_ids"], pack, guarded=not traits.arguments)
        if traits.arguments:  # a module of the user's gets what its forward names
            batch.update(default_collate([_named(example, traits.arguments) for example in examples]))
            batch = Batch({name: value for name, value in batch.items() if name in traits.arguments})
        for name in pack.column_names if self.with_columns else ():
            values = column_of(pack, name)
            if isinstance(values, torch.Tensor) and name in pack.sequences[0].columns:  # as a row, like the labels
                values = torch.cat([values, values.new_zeros((pack.filler, *values.shape[1:]))])[None]
            batch.setdefault(name, values)
        return batch

    def dummy(self, like: Example) -> Batch:
        """A few tokens that count for nothing, for a rank that has to stay in step."""
        like = like.with_each(TokenSequence.without_pictures)
        return self.batch([Overlong("truncate", DUMMY_TOKENS, self.frame_ids).truncated(like)], dummy=True)

    def needed(self, example: Example) -> Example:
        """Without the tokens that cannot change its loss. Verified sharing shows that none looks ahead."""
        causal = self.schema.traits.causal and self.model_shares and not self.inputs_vary
        return example.up_to_last_target() if causal and not self._rescales(example) else example

    def passes(self, batch: Batch, limit: int, by_weight: bool = False, divides: bool = False) -> list[Batch]:
        """With `by_weight`, the examples of a pass all have the same weight. A batch may be a bare pack.

        If the loss `divides`, as a sum over tokens does, the turns of one chat may take several passes.
        """
        if (pack := batch["pack"]).dummy:
            return [batch]
        examples = [part for whole in pack.examples for part in self.parts(whole, limit)] if divides else pack.examples
        passes = self.plan(examples, limit, by_weight)
        if len(passes) == 1 and len(batch) > 1 and (pack.computed_tokens <= limit or len(pack.sequences) == 1):
            return [batch]
        return [self.batch(members, limit=limit) for members in passes]

    def parts(self, example: Example, limit: int) -> list[Example]:
        """Runs of a chat's turns that each compute at most `limit` tokens, or are one turn."""
        if not example.has_turns or self.tokens(example) <= limit:
            return [example]
        runs: list[dict[str, TokenSequence]] = []
        tokens, before = limit, np.zeros(0, np.int64)
        for name, turn in example.sequences.items():
            tokens += len(turn) - (common_length(before, turn.inputs[:-1]) if self.shares else 0)
            if tokens > limit:
                runs.append({})
                tokens = len(turn)
            runs[-1][name], before = turn, turn.inputs
        return [replace(example, sequences=run, whole=example.whole or example) for run in runs]

    def plan(self, examples: Sequence[Example], limit: int, by_weight: bool = False) -> list[list[Example]]:
        def kind(example: Example) -> tuple[int, float]:
            return self._rescales(example), by_weight * example.weight

        passes: list[list[Example]] = []
        for _, group in groupby(sorted(examples, key=kind), key=kind):
            # The examples on one picture share a pass, or else have passes that follow each other.
            bundles: list[list[Example]] = []
            for bundle in _by_first_picture(group):
                parts = self._passes_of([[example] for example in bundle], limit) if bundle[1:] else [bundle]
                (passes if parts[1:] else bundles).extend(parts)
            passes += self._passes_of(bundles, limit) if bundles else []
        return passes

    def _passes_of(self, bundles: list[list[Example]], limit: int) -> list[list[Example]]:
        openings = [bundle[0].opening for bundle in bundles] if self.shares else None
        planned = split_into_passes(np.array([self.tokens(*bundle) for bundle in bundles]), limit, openings)
        return [[example for position in positions for example in bundles[position]] for positions in planned]

    def tokens(self, *examples: Example) -> int:
        """Those that are computed when they run by themselves."""
        sequences = [sequence for example in examples for sequence in example.sequences.values()]
        if not self.shares or len(sequences) == 1:
            return sum(map(len, sequences))
        return distinct_tokens([sequence.inputs for sequence in sequences])

    def _rescales(self, example: Example) -> int:
        """Its length, if that decides its rotary frequencies."""
        return example.longest * (example.longest > (self.schema.traits.rescales_above or inf))


def examples_of(batches: Sequence[Batch]) -> list[Example]:
    return [example for batch in batches if not batch["pack"].dummy for example in batch["pack"].examples]


def joined(examples: Sequence[Example]) -> Batch:
    """A batch without tensors, which only has to be divided into passes."""
    return Batch(pack=Pack(examples))


def decode_in_a_worker(examples: Iterable[Example]) -> None:
    """In the main process, an image waits until the tower needs it."""
    done: dict[object, object] = {}
    for picture in (picture for example in examples for picture in example.pictures) if get_worker_info() else ():
        picture.image.decode(done)


def _by_first_picture(examples: Iterable[Example]) -> Iterable[list[Example]]:
    bundles: dict[object, list[Example]] = {}
    for number, example in enumerate(examples):
        bundles.setdefault(next((picture.key for picture in example.pictures), number), []).append(example)
    return bundles.values()


def _named(example: Example, names: tuple[str, ...]) -> dict[str, object]:
    return {name: value for name, value in example.columns.items() if name in names}
