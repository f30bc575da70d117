"""Records and datasets as users give them, and what users are told about a record: an error, or a count of notes.

`datasets` takes a second to import, so its classes are recognised without it.
"""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntFlag, auto
from itertools import chain, islice
from typing import Any, TypeAlias, TypeVar

import numpy as np
from torch.utils.data import IterableDataset

from hf_pack.core.text import printable
from hf_pack.data.shapes import splits_named_by

T = TypeVar("T")
Record = Mapping[str, Any]
# Rows by number: of `datasets`, a list, or anything with __len__ and __getitem__. Or a stream: an iterable of records,
# or a function that returns one. These share no base class, so `is_stream` and `reads_plainly` tell them apart.
Data: TypeAlias = Any

BATCH_CHARACTERS = 2**19  # a tokenizer needs up to 400 bytes for each token that it returns
# Stored beside the tokens, so that a cached dataset keeps them.
NOTES, CHECKSUM = "hf_pack_notes", "hf_pack_checksum"


def is_stream(dataset: Data) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def is_of_datasets(dataset: Data) -> bool:
    """Sized or streamed."""
    return any(kind.__module__.startswith("datasets.") for kind in type(dataset).__mro__)


def is_arrow(dataset: Data) -> bool:
    """A `datasets.Dataset`."""
    return hasattr(dataset, "_indices") and hasattr(dataset, "data") and hasattr(dataset, "with_format")


def reads_plainly(dataset: Data) -> bool:
    """An Arrow dataset whose rows are what its table holds, with no transform in between."""
    return is_arrow(dataset) and dataset.format["type"] != "custom"


def as_written(dataset: Data, decodes_images: bool = False) -> Data:
    """`datasets` changes some values unless they are read with care. To decode an image, it would fetch a URL.

    A user's transform expects images decoded.
    """
    if not is_of_datasets(dataset) or not getattr(dataset, "features", None):
        return dataset
    from hf_pack.data.files.cache import read_exactly, undecoded

    keeps = decodes_images or (is_arrow(dataset) and not reads_plainly(dataset))
    return read_exactly(dataset if keeps else undecoded(dataset))


def column_values(dataset: Data, column: str) -> Sequence[Any]:
    if reads_plainly(dataset):
        return dataset.with_format(None)[column][:]
    return [dataset[row][column] for row in range(len(dataset))]


def named_datasets(given: Data) -> dict[str, Data] | None:
    """None for a single dataset. A list holds several if its items are datasets, and not records."""
    if isinstance(given, Mapping):
        labels = [name for name in map(str, given) if name.isidentifier()]  # and no paths
        if held_out := [name for name in labels if splits_named_by(name)[:1] not in ([], ["train"])]:
            raise ValueError(
                f"train_dataset holds the splits {list(given)}, and {held_out[0]!r} would be trained on. Pass one, "
                "such as dataset['train']; or, to train on all, rename it."
            )
        named = {str(name): dataset for name, dataset in given.items()}
    elif isinstance(given, list | tuple) and given and _is_dataset(given[0]):
        named = {str(number): dataset for number, dataset in enumerate(given)}
    else:
        return None
    if not named or not all(map(_is_dataset, named.values())):
        raise ValueError("Several datasets are a list or a dict of datasets. For columns, use Dataset.from_dict.")
    return named


def _is_dataset(value: object) -> bool:
    if isinstance(value, list | tuple):
        return not value or isinstance(value[0], Mapping)
    iterates = callable(value) or isinstance(value, Iterable) or hasattr(value, "__getitem__")
    return iterates and not isinstance(value, Mapping | str | bytes) and not hasattr(value, "dtype")


def without_frames(given: Data) -> Data:
    """A pandas DataFrame becomes its rows, with None in empty cells, also as one of several datasets."""
    if _is_frame(given):
        rows = given.astype(object).where(given.notna(), None).to_dict("records")
        return [{str(name): _without_arrays(value) for name, value in row.items()} for row in rows]
    if isinstance(given, Mapping) and any(map(_is_frame, given.values())):
        return {name: without_frames(part) for name, part in given.items()}
    if isinstance(given, list | tuple) and given and _is_dataset(given[0]) and any(map(_is_frame, given)):
        return list(map(without_frames, given))
    return given


def _is_frame(value: object) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")


def _without_arrays(value: object) -> object:
    """pandas reads a list as an array, at any depth."""
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return list(map(_without_arrays, value)) if value.dtype == object else value.tolist()
    return value


class RecordStream:
    """An iterable dataset, a generator function or a generator.

    Nothing tells whether it would start again, so what was read to look at it opens the next pass.
    """

    def __init__(self, dataset: Data, decodes_images: bool = False) -> None:
        self.dataset = as_written(dataset, decodes_images)
        self._head: list[Record] = []
        self._rest: Iterator[Record] | None = None

    @property
    def starts_anew(self) -> bool:
        """The next pass needs nothing that this process holds, so a worker can make it."""
        return self._rest is None and not isinstance(self.dataset, Iterator)

    def head(self, count: int) -> list[Record]:
        if is_of_datasets(self.dataset):  # these always start again
            return list(islice(self.dataset, count))
        self._rest = self._rest or iter(self)
        self._head += islice(self._rest, max(0, count - len(self._head)))
        return self._head[:count]

    def __iter__(self) -> Iterator[Record]:
        if self._rest is None:
            return iter(self.dataset if isinstance(self.dataset, Iterable) else self.dataset())
        opened = chain(self._head, self._rest)
        self._head, self._rest = [], None
        return opened


def in_batches(items: Iterable[T], count: int, characters: int = BATCH_CHARACTERS) -> Iterator[list[T]]:
    """A batch ends with its `count`th item, or with the one that brings it to so many `characters`.

    So a batch of long records needs no more memory than a batch of short ones.
    """
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) >= characters or len(batch) == count:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def size_of(value: object) -> int:
    """The characters of the texts in a value. A number in a list counts as one."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, list | tuple) and value:
        return len(value) if isinstance(value[0], int | float) else sum(map(size_of, value))
    return 0


def checksum_of(value: object, start: int = 0) -> int:
    """Checkpoints hold these, so it must never change. It is blind to what Arrow alters: nulls, key order, 3 as 3.0."""
    if isinstance(value, Mapping):
        value = [(key, value[key]) for key in sorted(value, key=str) if value[key] is not None]
    if isinstance(value, list | tuple):
        for item in value:
            start = checksum_of(item, start)
        return start
    if value is None or is_nan(value):
        return start
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return zlib.crc32(b"\0", zlib.crc32(text.encode(errors="surrogatepass"), start))


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def is_nan(value: object) -> bool:
    """What pandas puts into an empty cell."""
    return isinstance(value, float) and value != value


class BadExample(ValueError):
    """Whoever knows the dataset's files fills in the `place`, and corrects the `index` to count their records."""

    def __init__(self, index: int, cause: str = "", place: str | None = None) -> None:
        super().__init__(index, cause, place)
        self.index, self.cause, self.place = index, cause, place

    def __str__(self) -> str:
        if not self.cause:  # a dataloader worker's error is made anew from its text
            return str(self.index)
        return f"Example {self.index}{f' ({self.place})' if self.place else ''}: {printable(self.cause)}"


class Note(IntFlag):
    """What tokenising has found in a record."""

    HIDDEN = auto()
    NO_STOP = auto()
    THINKING_OFF = auto()
    THINKING_ON = auto()
    KWARGS_UNREAD = auto()
    WHOLE_FLOATS = auto()
    REWRITTEN = auto()
    CALLS_IN_TURN = auto()
    SEPARATED = auto()
    IDENTICAL = auto()


_WHOLE = "Each is one sequence, as separate_turns=False or a scoring head asks"
_WARNINGS = {
    Note.HIDDEN: f"have reasoning, or text beside a call, that the chat template leaves out. {_WHOLE}",
    Note.NO_STOP: f"have a reply that the chat template does not end with a stop token. {_WHOLE}",
    Note.THINKING_OFF: (
        "have reasoning, which is trained, but chat_template_kwargs turn thinking off. Turn it on, also at inference"
    ),
    Note.KWARGS_UNREAD: "have chat_template_kwargs that the chat template never reads. Check their names",
    Note.IDENTICAL: "are pairs whose two sides are identical, so they teach no preference. Remove them",
    Note.WHOLE_FLOATS: (
        "have an argument such as 3.0, which Arrow also makes of a 3 if another call has a fraction there. To keep "
        "either as written, store the arguments as JSON strings, or read the JSON file with load_examples"
    ),
}
_REMARKS = {
    Note.REWRITTEN: "have roles, tools or calls that the template lacks, and those are written into the text",
    Note.CALLS_IN_TURN: "have parallel calls, which this template takes one after another",
    Note.SEPARATED: "have replies that each follow their own prompt, as the template changes earlier turns",
    Note.THINKING_ON: "have reasoning, so thinking is turned on for them and in the saved template",
}


def count_notes(values: Iterable[int]) -> Counter[Note]:
    counts: Counter[Note] = Counter()
    for value, times in Counter(values).items():
        counts.update(dict.fromkeys(Note(value), times))
    return counts


def warnings_of(counts: Counter[Note]) -> list[str]:
    return _worded(counts, _WARNINGS)


def remarks_of(counts: Counter[Note]) -> list[str]:
    """For the summary: nothing is lost, but inference has to do the same."""
    return _worded(counts, _REMARKS)


def _worded(counts: Counter[Note], words: dict[Note, str]) -> list[str]:
    return [f"{counts[note]:,} examples {text}" for note, text in words.items() if counts[note]]
