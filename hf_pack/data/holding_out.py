"""Dividing a dataset so that no held-out record has the prompt, or the text, of one that is trained on."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from hf_pack.core.example import IGNORE
from hf_pack.core.pictures import key_of
from hf_pack.data import shapes
from hf_pack.data.chat.messages import as_turns, read_messages
from hf_pack.data.images import folders_of, sources_in
from hf_pack.data.images.files import key_of_file
from hf_pack.data.parse import TARGET_MASKS, is_tokenised, per_token_values
from hf_pack.data.records import Data, Record, as_written, reads_plainly
from hf_pack.data.shapes import ColumnMatcher, Columns
from hf_pack.planning.prefixes import common_length

MOST_HELD_OUT = 500
MOST_OF_A_STREAM = 100
LARGEST_GROUP = 2500  # of records with one prompt. Where all are larger, prompts are tasks rather than questions.
_AN_ID = re.compile(r"(.*_)?(u?u?id|idx|index|url|date|timestamp)|unnamed.*")
NOTHING = "No two examples differ, so none can be held out. To evaluate, pass --eval_dataset."

Halves = tuple[Data, "Data | None"]  # what to train on, and what to evaluate


def hold_out(datasets: Sequence[Data], named: Columns, amount: float | None = None) -> list[Halves]:
    """Divides each dataset. A prompt that one holds out, all do. `amount` is a count, or a share below 1."""
    keyed = [_Keyed.of(data, named, max(10 * MOST_OF_A_STREAM, 2 * int(amount or 0))) for data in datasets]
    held = frozenset(key for part in keyed for key in part.chosen(amount))
    return [part.divided(held) for part in keyed]


def digest_of_records(datasets: Iterable[Data]) -> str:
    return f"{_digest(_record_key(record) for data in datasets for record in data):014x}"


def hold_out_before_0_4(data: Data) -> Halves:
    """As the run of an earlier release's checkpoint did."""
    if not hasattr(data, "__len__"):
        found = len(list(data.take(MOST_OF_A_STREAM + 1)))
        size = MOST_OF_A_STREAM if found > MOST_OF_A_STREAM else max(1, found // 10)
        return data.skip(size), data.take(size)
    keyed = _Keyed(data, _whole_record, np.arange(len(data)), {})
    return keyed.divided(frozenset(keyed.chosen()))


@dataclass
class _Keyed:
    data: Data
    key: Callable[[Record], list[int]]  # records that have one in common stay together
    keys: np.ndarray  # that of its group, for every record or for a stream's head
    groups: dict[int, int]  # where a record has several keys: each one's group

    @classmethod
    def of(cls, data: Data, named: Columns, head: int) -> "_Keyed":
        """By the first key under which the held-out part need not be much of the data."""
        data = as_written(data, decodes_images=True)
        prompts = partial(_prompt_keys, named, folders_of(data))
        for key in (partial(prompts, 1), partial(prompts, None), partial(_whole_record)):
            keys, groups = _grouped(map(key, _rows(as_written(data), head)))
            smallest_group = np.unique(keys, return_counts=True)[1].min(initial=len(keys))
            if smallest_group <= max(1, min(len(keys) // 4, LARGEST_GROUP)):
                break
        return cls(data, key, keys, groups)

    def chosen(self, amount: float | None = None) -> list[int]:
        """The first keys whose records are no more than `amount`, or a tenth; or else the one that has the fewest."""
        keys = self.keys
        size = max(1, min(MOST_HELD_OUT, len(keys) // 10))
        if amount is not None and (size := int(amount) or max(1, round(amount * len(keys)))) >= len(keys):
            raise ValueError(
                f"--held_out {amount:g} would leave none of the {len(keys):,} examples to train on. Lower it."
            )
        if hasattr(self.data, "__len__"):
            keys = keys[np.random.default_rng(0).permutation(len(keys))]
        distinct, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
        if len(distinct) < 2:
            return []
        chosen = []
        for at in np.argsort(firsts):
            if counts[at] <= size:
                chosen.append(int(distinct[at]))
                if not (size := size - counts[at]):
                    break
        return self._whole_groups(chosen or [int(distinct[counts.argmin()])])

    def _whole_groups(self, keys: Iterable[int]) -> list[int]:
        groups = {self.groups.get(key, key) for key in keys}
        return [*groups, *(key for key, group in self.groups.items() if group in groups)]

    def divided(self, held: frozenset[int]) -> Halves:
        """Beyond a stream's head, records that have a held-out prompt are left out."""
        held = frozenset(self._whole_groups(held))
        data, is_held = self.data, np.isin(self.keys, list(held))
        train, evaluation = np.flatnonzero(~is_held), np.flatnonzero(is_held)
        if not len(evaluation):
            return data, None
        if not hasattr(data, "__len__"):
            on_side = partial(_is_on_side, self.key, held)
            head = data.take(int(evaluation[-1]) + 1)
            return data.filter(partial(on_side, False)), head.filter(partial(on_side, True))
        if isinstance(data, list):
            return [data[row] for row in train], [data[row] for row in evaluation]
        return data.select(train), data.select(evaluation)


def _is_on_side(key: Callable[[Record], list[int]], held: frozenset[int], side: bool, record: Record) -> bool:
    return held.isdisjoint(key(record)) != side


def _grouped(keys_of_records: Iterable[list[int]]) -> tuple[np.ndarray, dict[int, int]]:
    firsts, joined = [], dict[int, int]()

    def group_of(key: int) -> int:
        while (other := joined.get(key, key)) != key:
            joined[key] = key = joined.get(other, other)
        return key

    for first, *others in keys_of_records:
        firsts.append(first)
        for other in others:
            joined[group_of(other)] = group_of(first)
    return np.fromiter(map(group_of, firsts), np.int64), {key: group_of(key) for key in list(joined)}


def _rows(data: Data, head: int) -> Iterator[Record]:
    """Token ids are read as arrays, which is many times quicker."""
    if not hasattr(data, "__len__"):
        return iter(data.take(head))
    if reads_plainly(data):
        data = data.with_format("numpy" if "input_ids" in data.column_names else None)
    return iter(data)


def _record_key(record: Record) -> int:
    return _digest(value for name, value in record.items() if not is_an_id(name))


def _whole_record(record: Record) -> list[int]:
    return [_record_key(record)]


def _prompt_keys(named: Columns, folders: Sequence[Path], questions: int | None, record: Record) -> list[int]:
    """Of a chat, so many of the user's messages count. A system message does not.

    Questions on one image stay together, and the same question on another image is another prompt.
    """
    with suppress(ValueError):  # reading the data will say what is wrong, and where
        if images := [_content_of(image, folders) for image in sources_in(record, named)]:
            if questions:
                return [_digest([image]) for image in images]
            return [_digest([*images, _text_key(named, None, record)])]
    return [_text_key(named, questions, record)]


def _content_of(image: Any, folders: Sequence[Path]) -> object:
    if isinstance(image, Mapping):
        image = image.get("bytes") or image.get("path") or image.get("url")
    if isinstance(image, str | os.PathLike):
        return key_of_file(os.fspath(image), folders).hex()
    is_ragged = isinstance(image, np.ndarray) and image.dtype.hasobject
    return key_of(
        image if isinstance(image, bytes) else str(image).encode() if is_ragged else np.ascontiguousarray(image)
    ).hex()


def _text_key(named: Columns, questions: int | None, record: Record) -> int:
    if is_tokenised(record):
        return _digest([_prompt_ids(record)])
    names, are_sides = _prompt_columns(tuple(name for name, value in record.items() if value is not None), named)
    values = [_asked(record[name], questions) for name in names]
    return _digest([_common_prompt(str(values[0]), str(values[1]), questions)] if are_sides else values)


@lru_cache(maxsize=256)
def _prompt_columns(columns: tuple[str, ...], named: Columns) -> tuple[list[str], bool]:
    """And whether these are the sides of a pair, whose common start is the prompt. The model's task is not known."""
    found = ColumnMatcher(list(columns), Columns(unused=named.unused))
    sides = [name for name in map(found.spare, shapes.SIDES.values()) if name]
    pair = next((pair for pair in shapes.PAIRS if set(pair) <= set(found.by_name)), ())
    text = found.spare((*pair, *shapes.WORDS, *shapes.TEXT))
    is_source = not (sides or text) and found.has(shapes.COMPLETION)  # and no provenance
    prompt = found.spare(name for name in (*shapes.PROMPT, "ctx") if is_source or name not in ("source", "src"))
    is_answered = sides or (found.has(shapes.COMPLETION) and not found.has(set(shapes.LABEL[:2])))
    context = [found.spare([name]) for name in shapes.CONTEXT]
    if given := named.messages or named.prompt or named.text:
        names = [found.by_name.get(name) for name in map(shapes.normal_name, given.split(","))]
        names += context if given == named.prompt else []
    elif found.has(shapes.MESSAGES):
        names = [found.spare(shapes.MESSAGES)]
    else:
        names = [prompt, *context] if prompt and (is_answered or not text) else [text]
    if any(names):
        return [name for name in dict.fromkeys(names) if name], False
    others = [column for name, column in found.by_name.items() if name not in shapes.LABEL and not is_an_id(name)]
    return (sides, True) if len(sides) == 2 else (others[:1], False)


def is_an_id(column: str) -> bool:
    return bool(_AN_ID.fullmatch(shapes.normal_name(column)))


def _asked(value: object, questions: int | None) -> object:
    with suppress(ValueError):  # reading the data will say what is wrong, and where
        turns = as_turns(value, None)
        if isinstance(turns, list) and turns and isinstance(turns[0], Mapping):
            messages = (read_messages([turn])[0] for turn in turns)
            asked = (message["content"] for message in messages if message["role"] == "user")
            return " ".join(islice(asked, questions)) or value
    return value


def _common_prompt(chosen: str, rejected: str, questions: int | None) -> str:
    """Of whole texts: up to the first reply if that is marked, else to the last line that both have begun."""
    common = os.path.commonprefix([chosen, rejected])
    if questions and "Assistant:" in common:
        return common.partition("Assistant:")[0]
    return common if chosen == rejected else common.rpartition("\n")[0] or common.rpartition(" ")[0]


def _prompt_ids(record: Record) -> np.ndarray:
    """The tokens before the first target, or all if the targets start at once."""
    if (ids := record.get("prompt_ids", record.get("prompt_input_ids"))) is not None:
        return np.asarray(ids)
    name, *others = [name for name in record if is_tokenised([name]) or name == "rejected_ids"]
    ids, prefix = record[name], name.removesuffix("input_ids")
    ids = np.asarray(ids[0] if len(ids) and np.ndim(ids[0]) else ids)  # of several choices, the first

    def aligned(key: str) -> np.ndarray | None:
        return per_token_values(record.get(prefix + key), len(ids))

    real = np.ones(len(ids), bool) if (mask := aligned("attention_mask")) is None else mask != 0
    for key in (*TARGET_MASKS, "labels"):
        if (values := aligned(key)) is not None:
            first = int(np.argmax(values[real] != (IGNORE if key == "labels" else 0))) if real.any() else 0
            return ids[real][: first if first > 1 else None]
    is_pair = others and name.startswith(tuple(shapes.SIDES))
    return ids[: common_length(ids, np.asarray(record[others[0]]))] if is_pair else ids[real]


def _digest(values: Iterable[object]) -> int:
    """Case and spacing make no other text."""
    digest = hashlib.blake2b(digest_size=7)
    for value in values:
        if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
            digest.update(value.astype(np.int64).tobytes())
        elif words := str(value).casefold().split():
            digest.update(f"{' '.join(words)} ".encode(errors="replace"))
    return int.from_bytes(digest.digest())
