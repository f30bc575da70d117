"""Dividing a dataset so that no held-out record has the prompt, or the text, of one that is trained on."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from hf_pack.core.example import IGNORE
from hf_pack.data import shapes
from hf_pack.data.chat.messages import as_turns, read_messages
from hf_pack.data.parse import TARGET_MASKS, Record
from hf_pack.data.scan import is_arrow
from hf_pack.data.shapes import Columns, Found

MOST_HELD_OUT = 500
MOST_OF_A_STREAM = 100


class NothingToHoldOut(ValueError):
    def __init__(self) -> None:
        super().__init__("No two examples differ, so none can be held out. To evaluate, pass --eval_dataset.")


def hold_out(data: Any, named: Columns, by_prompt: bool = True) -> tuple[Any, Any]:
    """What to train on and what to evaluate. Records with one prompt stay together, unless all have the same."""
    if not hasattr(data, "__len__"):
        return _of_a_stream(data, named) if by_prompt else _head_of(data)
    keys = _keys(partial(_rows, data), named)[1] if by_prompt else np.arange(len(data))
    size = max(1, min(MOST_HELD_OUT, len(data) // 10))
    is_held = np.isin(keys, _choose(keys[np.random.default_rng(0).permutation(len(data))], size))
    train, evaluation = (np.flatnonzero(is_held == side) for side in (False, True))
    if isinstance(data, list):
        return [data[row] for row in train], [data[row] for row in evaluation]
    return data.select(train), data.select(evaluation)


def _of_a_stream(data: Any, named: Columns) -> tuple[Any, Any]:
    """The prompts are chosen from its head. Beyond that, records that have one of them are left out."""
    head = data.take(10 * MOST_OF_A_STREAM)
    key, keys = _keys(lambda: iter(head), named)
    held = frozenset(_choose(keys, max(1, len(keys) // 10)))
    last = int(np.flatnonzero(np.isin(keys, list(held)))[-1])
    return data.filter(partial(_is_on_side, key, held, False)), data.take(last + 1).filter(
        partial(_is_on_side, key, held, True)
    )


def _head_of(data: Any) -> tuple[Any, Any]:
    found = len(list(data.take(MOST_OF_A_STREAM + 1)))
    size = MOST_OF_A_STREAM if found > MOST_OF_A_STREAM else max(1, found // 10)
    return data.skip(size), data.take(size)


def _is_on_side(key: Any, held: frozenset[int], side: bool, record: Record) -> bool:
    return (key(record) in held) == side


def _choose(keys: np.ndarray, size: int) -> list[int]:
    """The first keys whose records are together no more than `size`; or else the one that has the fewest."""
    distinct, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    chosen = []
    for at in np.argsort(firsts):
        if counts[at] <= size:
            chosen.append(int(distinct[at]))
            if not (size := size - counts[at]):
                break
    return chosen or [int(distinct[counts.argmin()])]


def _rows(data: Any) -> Iterator[Record]:
    """Token ids are read as arrays, which is many times quicker."""
    if is_arrow(data) and data.format["type"] != "custom":
        data = data.with_format("numpy" if "input_ids" in data.column_names else None)
    return iter(data)


def _keys(read: Any, named: Columns) -> tuple[Any, np.ndarray]:
    """The function that tells records apart, and its value for each."""
    for key in (partial(_prompt_key, named), _record_key):
        keys = np.fromiter(map(key, read()), np.int64)
        if len(keys) and (keys != keys[0]).any():
            return key, keys
    raise NothingToHoldOut


def _record_key(record: Record) -> int:
    return _digest(record.values())


def _prompt_key(named: Columns, record: Record) -> int:
    """A system message does not make a question another, and nor does a later turn."""
    if (ids := record.get("input_ids")) is not None:
        return _digest([np.asarray(ids)[: _prompt_length(record)]])
    found = Found([name for name, value in record.items() if value is not None], Columns(unused=named.unused))
    given = [named.messages, named.prompt, named.text]
    if chosen := next(filter(None, given), None):
        names = [found.by_name.get(shapes.normal_name(name)) for name in chosen.split(",")]
        names += [] if named.text else [found.spare([name]) for name in shapes.CONTEXT]
    else:
        names = _prompt_columns(found)
    if values := [record[name] for name in dict.fromkeys(names) if name]:
        return _digest(map(_first_question, values))
    sides = [record[name] for name in map(found.spare, shapes.SIDES.values()) if name]
    if len(sides) == 2:
        return _digest([_common_prompt(*map(_first_question, sides))])
    labels = {*map(found.by_name.get, (*shapes.LABEL, "id", "idx", "index"))}
    return _digest(
        islice((value for name, value in record.items() if name not in labels and isinstance(value, str | list)), 1)
    )


def _prompt_columns(found: Found) -> list[str | None]:
    if turns := found.spare(shapes.MESSAGES):
        return [turns]
    pair = next((pair for pair in shapes.PAIRS if set(pair) <= set(found.by_name)), ())
    answer = found.spare((*shapes.COMPLETION, *shapes.SIDES["chosen"]))
    if not (answer and answer != found.spare(["target"])) and (
        text := found.spare((*pair, *shapes.WORDS, *shapes.TEXT))
    ):
        return [text]
    prompt = found.spare(shapes.PROMPT)
    is_provenance = prompt == found.spare(["source"]) and answer == found.spare(shapes.SIDES["chosen"])
    return [] if is_provenance else [prompt, *(found.spare([name]) for name in shapes.CONTEXT if prompt)]


def _first_question(value: Any) -> Any:
    with suppress(ValueError):  # reading the data will say what is wrong, and where
        turns = as_turns(value, None)
        if isinstance(turns, list) and turns and isinstance(turns[0], Mapping):
            return next((turn["content"] for turn in read_messages(turns) if turn["role"] == "user"), value)
    return value


def _common_prompt(chosen: Any, rejected: Any) -> Any:
    """Of whole texts, up to the last line that both have begun."""
    common = os.path.commonprefix([str(chosen), str(rejected)])
    return common if chosen == rejected else common.rpartition("\n")[0] or common.rpartition(" ")[0]


def _prompt_length(record: Record) -> int | None:
    """Of tokens that begin without targets. None where there is no such part."""
    labels, masks = record.get("labels", ()), [record[name] for name in TARGET_MASKS if record.get(name) is not None]
    if not masks and np.shape(labels) != np.shape(record["input_ids"]):
        return None
    first = int(np.argmax(np.asarray(masks[0]) != 0 if masks else np.asarray(labels) != IGNORE))
    return first if first > 1 else None


def _digest(values: Iterable[Any]) -> int:
    """Case and spacing make no other text."""
    digest = hashlib.blake2b(digest_size=7)
    for value in values:
        if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
            digest.update(value.astype(np.int64).tobytes())
        elif words := str(value).casefold().split():
            digest.update(f"{' '.join(words)} ".encode(errors="replace"))
    return int.from_bytes(digest.digest())
