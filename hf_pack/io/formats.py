"""Readers for JSON, JSON Lines, plain text, FASTA and CoNLL. Each yields one dict per record."""

import json
import re
import sys
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from hf_pack.data.shapes import normal_name
from hf_pack.io.textfile import MAX_RECORD_CHARACTERS, TextFile

MAX_NESTING = 64
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|records|examples|train)"\s*:\s*(?=\[\s*\{)')
_SPACE = re.compile(r"\s*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")

Record = dict[str, Any]


def read_text(file: TextFile) -> Iterator[Record]:
    """One example per line. Blank lines only separate."""
    return ({"text": line.removesuffix("\n")} for line in file.lines() if line.strip())


def read_fasta(file: TextFile) -> Iterator[Record]:
    header, header_line, size = None, 0, 0
    residues: list[str] = []

    def record() -> Record:
        if not (sequence := "".join(residues).upper().removesuffix("*")):
            raise file.error(header_line, f"the entry {header!r} has no sequence. Remove it.")
        return {"id": header, "sequence": sequence}

    for number, line in enumerate(map(str.strip, file.lines()), start=1):
        if line.startswith(">"):
            if header is not None:
                yield record()
            header, header_line, residues, size = line[1:].strip(), number, [], 0
        elif line and not line.startswith(";"):
            if header is None or not re.fullmatch(r"[A-Za-z*.\-\s]+", line):
                raise file.error(number, f"expected residues after a '>' header, but found {line[:40]!r}.")
            residues.append("".join(line.split()))
            if (size := size + len(line)) > MAX_RECORD_CHARACTERS:
                raise file.too_long(header_line)
    if header is not None:
        yield record()


def read_conll(file: TextFile) -> Iterator[Record]:
    """A word in the first column and its tag in the last; a blank line between sentences."""
    for is_sentence, group in groupby(enumerate(file.lines(), start=1), key=lambda item: bool(item[1].strip())):
        words: list[str] = []
        tags, size = [], 0
        for number, line in group if is_sentence else ():
            if line.startswith("-DOCSTART-") or (not words and re.match(r"# ?[\w.]+ ?=|# id ", line)):
                continue
            cells = line.strip(" \n").split("\t") if "\t" in line else line.split()
            if len(cells) < 2 or not cells[-1].strip():
                raise file.error(number, f"expected a word and its tag, but found {line.strip()[:40]!r}.")
            if (size := size + len(line)) > MAX_RECORD_CHARACTERS:
                raise file.too_long(number)
            words.append(cells[0])
            tags.append(cells[-1].strip())
        if words:
            yield {"tokens": words, "tags": tags}


def read_json(file: TextFile) -> Iterator[Record]:
    """JSON Lines, or a document that holds a list of records. The contents decide which, not the file's name."""
    return _read_json_lines(file) if _is_json_lines(file) else _read_json_document(file)


def _read_json_lines(file: TextFile) -> Iterator[Record]:
    for number, line in enumerate(file.lines(), start=1):
        if line.strip():
            value, end = _decode(file, line, _skip_space(line, 0), number)
            if line[end:].strip():
                raise file.error(number, "more follows the record on its line. Put one record on each line.")
            yield _record(file, value, number)


def _read_json_document(file: TextFile) -> Iterator[Record]:
    text = "".join(file.lines(limit=sys.maxsize - 1))
    position = _skip_space(text, 0)
    if wrapper := _WRAPPER.match(text, position):
        position = wrapper.end()
    in_list = text.startswith("[", position)
    position, line, counted = _skip_space(text, position + in_list), 1, 0
    while position < len(text) and not (in_list and text[position] == "]"):
        line, counted = line + text.count("\n", counted, position), position
        value, end = _decode(file, text, position, 1)
        if end - position > MAX_RECORD_CHARACTERS:
            raise file.too_long(line)
        yield _record(file, value, line)
        position = _skip_space(text, end)
        position = _skip_space(text, position + text.startswith(",", position))
    if "".join(text[position:].split()) != "]" * in_list + "}" * bool(wrapper):
        raise file.error(line, "the list of records is cut short or followed by something else.")


def _is_json_lines(file: TextFile) -> bool:
    lines = (line.strip() for line in file.lines(limit=MAX_RECORD_CHARACTERS if ".jsonl" in file.path.name else 2**40))
    first = next((line for line in lines if line), "")
    wraps_list = _WRAPPER.match(first) and not any(lines)
    return first.startswith("{") and first.endswith("}") and not wraps_list


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


def _decode(file: TextFile, text: str, position: int, first_line: int) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, position)
        if _SURROGATE_ESCAPE.search(text, position, end):
            json.dumps(value, ensure_ascii=False).encode()  # raises for half of a surrogate pair
        return value, end
    except json.JSONDecodeError as error:
        line = first_line + text.rstrip("\n").count("\n", 0, error.pos)
        raise file.error(line, f"this is not valid JSON: {error.msg} (column {error.colno}).") from None
    except RecursionError:
        cause = f"the record is nested more than {MAX_NESTING} levels deep."
    except UnicodeError:
        cause = "a string holds half of a surrogate pair. Repair or remove that character."
    except ValueError as error:
        cause = str(error)
    raise file.error(first_line + text.count("\n", 0, position), cause)


def _without_repeats(pairs: list[tuple[str, Any]]) -> Record:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice, so one value would be lost. Remove one.")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def _record(file: TextFile, value: Any, line: int) -> Record:
    if not isinstance(value, dict):
        raise file.error(line, f'a record must be an object such as {{"text": ...}}, not {str(value)[:40]!r}.')
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        if not (level := [child for items in children for child in items if isinstance(child, dict | list)]):
            break
    else:
        raise file.error(line, f"the record is nested more than {MAX_NESTING} levels deep.")
    record = {normal_name(key): item for key, item in value.items()}
    if len(record) < len(value):
        raise file.error(line, f"the keys {list(value)} differ only in case or spacing. Rename one.")
    return record
