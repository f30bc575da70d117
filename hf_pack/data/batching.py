"""Records taken so many at a time that a batch of long ones needs no more memory than a batch of short ones."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
BATCH_CHARACTERS = 2**19  # a tokenizer needs up to 400 bytes for each token that it returns


def size_of(value: Any) -> int:
    """The characters of the texts in a value. A number in a list counts as one."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, list | tuple) and value:
        return len(value) if isinstance(value[0], int | float) else sum(map(size_of, value))
    return 0


def in_batches(items: Iterable[T], count: int, characters: int = BATCH_CHARACTERS) -> Iterator[list[T]]:
    """A batch ends with its `count`th item, or with the one that brings it to so many `characters`."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) >= characters or len(batch) == count:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
