"""The images of a record: finding them, giving each its place in the text, and tying the placeholders to them.

    {"image": "a.png", "question": "Tide?", ...}      as it is written
    <image>Tide?                                      in the user's turn, which a template takes as two parts
    User:<s><image><image><image></s>Tide?            with the processor's placeholders, and then tokenised

`files.py` opens an image, and `processing.py` puts it through the processor.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from hf_pack.core.example import IGNORE, TokenSequence
from hf_pack.core.pictures import VALUES, Ahead, Form, Picture, Sight, Tensors, key_of
from hf_pack.data.chat.messages import IMAGE, IMAGE_PARTS, decoded, spells_turns
from hf_pack.data.images.files import Original, looks_like_an_image
from hf_pack.data.images.processing import Processing, Shown
from hf_pack.data.parse import SHOWN
from hf_pack.data.records import Data, Record, as_written, is_nan, is_of_datasets, is_stream, reads_plainly
from hf_pack.data.shapes import IMAGE_PATHS, IMAGES, MESSAGES, PROMPT, SIDES, Columns, normal_name
from hf_pack.data.tokens import Text

FEWEST_PLACEHOLDERS = 4  # in a row. No image has fewer, and a text may spell one out.
LOOKED_AT = 256  # records of a stream, and of columns with other names
_SOURCES = ("image", "image_url", "url", "path", "bytes")


@dataclass(frozen=True)
class Images:
    """How a dataset's images are read."""

    processing: Processing
    folders: tuple[Path, ...]
    fetches: bool

    def looked_at(self, record: Record, columns: Columns) -> Record:
        """With its images under `SHOWN`, and nowhere else."""
        listed = [self._original(value) for value in listed_in(record, columns.images)]
        record, inside = dict(record), list[Original | None]()
        for name in filter(None, (columns.messages, columns.prompt, columns.chosen, columns.rejected)):
            if parts := list(image_parts(turns := _decoded(record.get(name)))):
                record[name] = (
                    [_without_images(turn) for turn in turns] if isinstance(turns, list) else _without_images(turns)
                )
                found = [self._of_a_part(part, listed) for part in parts]
                if inside and list(map(str, inside)) != list(map(str, found)):
                    raise ValueError(
                        f"its {name!r} has other images than its prompt or its other side. Give all the same."
                    )
                inside = found
        unused = iter([one for one in listed if str(one) not in map(str, inside)])
        originals = [one or next(unused, None) for one in inside] + list(unused)
        if None in originals:
            raise ValueError(mismatch(len(inside), len(originals) - originals.count(None)))
        shown = self.processing.shown(list(filter(None, originals)))
        return record | {SHOWN: shown} | dict.fromkeys(filter(None, (columns.images or "").split(",")), str(shown))

    def _original(self, value: object) -> Original:
        return Original.of(value, self.folders, self.fetches)

    def _of_a_part(self, part: Record, listed: list[Original]) -> Original | None:
        """None where it only marks the place of the next in the column."""
        index, source = part.get("index"), _source_of(part)
        if isinstance(index, int) and 0 <= index < len(listed):
            return listed[index]
        if index is not None and source is None:
            raise ValueError(f"a message asks for image {index!r}, and it has {len(listed)}. Count them from 0.")
        return None if source is None else self._original(source)


def folders_of(dataset: Data) -> tuple[Path, ...]:
    """Those of the files that it was loaded from, by `load_examples` or by `datasets`."""
    names = getattr(getattr(dataset, "info", None), "download_checksums", None) or ()
    paths = [Path(name).absolute() for name in names if os.path.exists(name)]
    return tuple(dict.fromkeys(path if path.is_dir() else path.parent for path in paths))


def image_column(names: Sequence[str], named: Columns) -> str | None:
    wanted, unused = named.images.split(",") if named.images else IMAGES, set(map(normal_name, named.unused))
    found = (name for one in map(normal_name, wanted) for name in names if normal_name(name) == one not in unused)
    return ",".join(found) or None


def holds_images(dataset: Data, named: Columns) -> bool:
    """In a column or inside a message. Of a stream, only the head is looked at."""
    if image_column(names := getattr(dataset, "column_names", None) or (), named) or VALUES in names:
        return True
    records: Iterable[Any]
    dataset = as_written(dataset)
    if is_stream(dataset):
        records = islice(dataset, LOOKED_AT if is_of_datasets(dataset) else 0)
    elif reads_plainly(dataset):
        names = [
            name for name in names if normal_name(name) in (*MESSAGES, *PROMPT, *SIDES, named.messages, named.prompt)
        ]
        head = dataset.with_format(None).take(min(LOOKED_AT, len(dataset)))
        records = chain(head, dataset.select_columns(names).with_format(None) if names else ())
    else:
        records = (dataset[row] for row in range(len(dataset)))
    return any(
        VALUES in record
        or image_column(list(record), named)
        or any(map(has_image_parts, record.values()))
        or unread_images(record, record, named)
        for record in records
        if isinstance(record, Mapping)
    )


def unread_images(record: Record, spare: Iterable[str], named: Columns) -> list[str]:
    """The `spare` columns that hold one. Beside a record's own images, a file's name only says where they are from."""
    counts_names = not (SHOWN in record and record[SHOWN].texts)
    found = (name for name in spare if looks_like_an_image(record.get(name), counts_names))
    return [name for name in found if normal_name(name) not in map(normal_name, named.unused)]


def sources_in(record: Record, named: Columns) -> list[object]:
    """Its images as they are written, or as the processor has left them."""
    parts = (part for name in record if name not in named.unused for part in image_parts(record[name]))
    given = [*listed_in(record, image_column(list(record), named)), *map(_source_of, parts), record.get(VALUES)]
    return [source for source in given if source is not None]


def listed_in(record: Record, columns: str | None) -> list[object]:
    """A column of paths beside one of images says where those are from."""
    images: list[object] = []
    for name in (columns or "").split(","):
        value = None if images and normal_name(name) in IMAGE_PATHS else record.get(name)
        value = (
            decoded(value, "the list of images") if isinstance(value, str) and value.lstrip().startswith("[") else value
        )
        is_empty = value is None or is_nan(value) or (isinstance(value, str) and not value.strip())
        images += value if isinstance(value, list | tuple) else [] if is_empty else [value]
    return images


def image_parts(turns: object) -> Iterator[Record]:
    turns = [turns] if isinstance(turns, Mapping) else turns
    for turn in turns if isinstance(turns, list) and turns and isinstance(turns[0], Mapping) else ():
        yield from filter(_is_an_image, _parts_of(turn))


def has_image_parts(value: object) -> bool:
    with suppress(ValueError):  # reading the turns will say what is wrong with them
        return any(image_parts(_decoded(value)))
    return False


def mismatch(places: int, images: int) -> str:
    return (
        f"its text has {places} places for an image, and it has {images} images. Write {IMAGE} once for each image, or "
        "nowhere to have them all at the start."
    )


def placed(text: str, record: Record, token: str, everything: str) -> str:
    """The user's first `text`, after the record's images if `everything` that it says has no place for them."""
    count, places = len(record[SHOWN].texts), everything.count(IMAGE) + (token != IMAGE) * everything.count(token)
    if places not in (0, count):
        raise ValueError(mismatch(places, count))
    return text if places else IMAGE * count + text


def expanded(sequences: list[Text], shown: Shown, token: str) -> list[Text]:
    """With each image's placeholders in the place of its `token`."""
    whole, result = "", []
    for text, replies, barred, kept in sequences:
        whole = whole[:kept] + text
        first, *pieces = whole.split(token)
        if len(pieces) > len(shown.texts):
            break
        starts = list(accumulate((len(piece) + len(token) for piece in pieces), initial=len(first)))[:-1]
        growth = np.cumsum([0, *(len(one) - len(token) for one in shown.texts)])

        def moved(at: int, starts: list[int] = starts, growth: np.ndarray = growth) -> int:
            return at + int(growth[np.searchsorted(starts, at)])

        spans = (
            [(moved(kept + a) - moved(kept), moved(kept + b) - moved(kept)) for a, b in one]
            for one in (replies, barred)
        )
        full = first + "".join(one + piece for one, piece in zip(shown.texts, pieces, strict=False))
        result.append(Text(full[moved(kept) :], *spans, moved(kept)))  # type: ignore[call-arg, arg-type]
    if (places := whole.count(token)) != len(shown.texts):
        raise ValueError(
            f"it has {len(shown.texts)} images, and as it is rendered it has places for {places}. Put each in a user's "
            "turn before the last reply, and use the processor's own chat template."
        )
    return result


def showing(
    sequences: dict[str, TokenSequence], fields: Record, sight: Sight, *, turns: bool
) -> dict[str, TokenSequence]:
    """A tokenised record's sequences, with its pictures. Earlier `turns` of a chat may have only the first of them."""
    counts = {name: int(np.count_nonzero(one.input_ids == sight.token)) for name, one in sequences.items()}
    pictures = fields[SHOWN].pictures if SHOWN in fields else _given_pictures(fields, sight, max(counts.values()))
    ends, result = list(accumulate((picture.tokens for picture in pictures), initial=0)), {}
    for name, sequence in sequences.items():
        is_shown, count = sequence.input_ids == sight.token, counts[name]
        if not (pictures or SHOWN in fields or _has_a_run(is_shown)):
            result[name] = sequence.showing((), sight)
            continue
        if count not in (ends if turns else ends[-1:]):
            raise ValueError(
                f"it has {count:,} placeholders for images, and {VALUES} for {ends[-1]:,}. Pass all that the processor "
                "returns for this example alone, and do not truncate it."
            )
        if pictures and SHOWN in fields and sight.types:
            sequence = replace(sequence, token_type_ids=_usual_types(sequence, sight))
        elif pictures and sight.needs_types:
            _check_types(sequence.token_type_ids, is_shown, sight)
        result[name] = sequence.showing(pictures[: ends.index(count)], sight)
    return result


def _given_pictures(fields: Record, sight: Sight, placeholders: int) -> list[Picture]:
    given = {name: fields[name] for name in sight.inputs if name in fields}
    if not len(given.get(VALUES, ())):
        return []
    try:
        parts = sight.split({name: _as_tensor(values) for name, values in given.items()}, placeholders)
    except (KeyError, RuntimeError, ValueError, TypeError, IndexError) as error:
        raise ValueError(
            f"its {VALUES} are not as the processor returns them ({error!r}). Pass all that it returns for this "
            f"example alone: {', '.join(sight.inputs)}."
        ) from None
    image = Tensors([{name: np.ascontiguousarray(pixels[name]) for name in sorted(pixels)} for pixels, _ in parts])
    keys = (
        key_of(*(one for values in part.values() for one in (np.array(values.shape), values))) for part in image.parts
    )
    return [Picture(key, tokens, image, at) for at, (key, (_, tokens)) in enumerate(zip(keys, parts, strict=True))]


def _as_tensor(values: Any) -> torch.Tensor:
    if (
        isinstance(values, np.ndarray)
        and values.dtype == object
        or isinstance(values, list)
        and hasattr(values[0], "shape")
    ):
        return torch.stack(list(map(_as_tensor, values)))
    tensor = values.detach().cpu() if isinstance(values, torch.Tensor) else torch.from_numpy(np.array(values))
    return tensor.float() if tensor.is_floating_point() else tensor


def _usual_types(sequence: TokenSequence, sight: Sight) -> np.ndarray:
    if sight.ahead is not Ahead.PROMPT:
        return (sequence.input_ids == sight.token).astype(np.int64)
    return (np.cumsum(sequence.target_labels != IGNORE) > 0).astype(np.int64)


def _check_types(types: np.ndarray | None, is_shown: np.ndarray, sight: Sight) -> None:
    if types is None or (sight.form is Form.GRIDS and not np.array_equal(types, is_shown)):
        raise ValueError(
            f"it lacks the {sight.types} that the processor returns, without which this model reads an image wrongly. "
            "Keep that column."
        )


def _has_a_run(is_shown: np.ndarray) -> bool:
    enough = np.count_nonzero(is_shown) >= FEWEST_PLACEHOLDERS
    return bool(enough and sliding_window_view(is_shown, FEWEST_PLACEHOLDERS).all(1).any())


def _decoded(value: object) -> Any:
    return decoded(value, "the conversation") if spells_turns(value) else value


def _is_an_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS


def _source_of(part: Record) -> object:
    if part.get("base64"):
        return f"data:,{part['base64']}"
    return next((part[key] for key in _SOURCES if part.get(key) is not None), None)


def _without_images(turn: Any) -> Any:
    if not (parts := _parts_of(turn)):
        return turn
    rest = {key: value for key, value in turn.items() if key not in IMAGES[:2]}
    return rest | {"content": [{"type": "image"} if _is_an_image(part) else part for part in parts]}


def _parts_of(turn: object) -> list[Any]:
    """Images that are a key of the message, as for Ollama, come before its text."""
    if not isinstance(turn, Mapping):
        return []
    content = turn.get("content")
    if isinstance(content, str) and (attached := listed_in(turn, ",".join(IMAGES[:2]))):
        return [*({"type": "image", "image": one} for one in attached), {"type": "text", "text": content}]
    return content if isinstance(content, list) else []
