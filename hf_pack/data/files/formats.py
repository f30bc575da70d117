"""Readers for JSON, JSON Lines, plain text, FASTA, CoNLL and token shards. `tables.py` has CSV and TSV.

A `TextFile` gives the lines, however they were saved: compressed or not, in any usual encoding, with any line ending.
A reader of text gives each record with the line that it starts on.
"""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from hf_pack.data.shapes import TEXT_COLUMNS, normal_name

MAX_RECORD_CHARACTERS = 2**24
_BLOCK = 2**20
_SNIFFED_BLOCKS = 1024
_DAMAGE = (OSError, EOFError, zlib.error)
_UNDECODED = re.compile("[\udc80-\udcff]")
_SAY_WHICH = "Save the file as UTF-8, or give its encoding: encoding='cp1252', or --encoding to hf-pack."
MAX_NESTING = 64
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|records|examples|train)"\s*:\s*(?=\[\s*\{)')
_SPACE = re.compile(r"\s*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_CONLLU = (None, "tokens", "lemmas", "tags", "xpos", "feats", None, "deprel", None, None)

Record = dict[str, Any]
Records = Iterator[tuple[int, Record]]
MAGIC, VERSION, HEADER_BYTES = 20240520, 1, 1024  # of a token shard
_TOKENS_AT_A_TIME = 2**24


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @classmethod
    def open(cls, path: Path, encoding: str | None = None) -> "TextFile":
        try:
            return cls(path, codecs.lookup(encoding).name if encoding else _detect_encoding(path))
        except LookupError:
            raise ValueError(f"{encoding!r} is no encoding. Name one such as utf-8, cp1252 or shift_jis.") from None
        except PermissionError:
            raise
        except _DAMAGE as error:
            raise ValueError(f"{path} is a damaged gzip or zstd file ({error}). Fetch it again.") from None

    def error(self, line: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, line {line}: {cause}")

    def lines(self, in_pieces: bool = False) -> Iterator[str]:
        """Each line, ending in "\\n" wherever the file had any line break. `in_pieces`, none is too long."""
        number = 1
        limit = _BLOCK if in_pieces else MAX_RECORD_CHARACTERS
        with io.TextIOWrapper(_open_bytes(self.path), self.encoding, errors="surrogateescape") as file:
            try:
                while line := file.readline(limit + 1):
                    if len(line) > limit and not in_pieces:
                        raise self.too_long(number)
                    if "\x00" in line:
                        raise self.error(number, "there is a NUL character, as in a binary file. Remove it.")
                    if not line.isascii() and _UNDECODED.search(line):
                        raise self.error(number, f"this is not {self.encoding} text. {_SAY_WHICH}")
                    yield line.removeprefix("\ufeff")  # joined files carry a mark at each seam
                    number += line.endswith("\n")
            except (UnicodeError, *_DAMAGE) as error:
                raise self.error(number, f"the file is damaged or cut short ({error}).") from None

    def too_long(self, line: int) -> ValueError:
        return self.error(line, f"a record is over {MAX_RECORD_CHARACTERS:,} characters. Split it into several.")


def _open_bytes(path: Path) -> io.BufferedReader | gzip.GzipFile:
    if path.suffix.lower() in (".zst", ".zstd"):
        return io.BufferedReader(pa.input_stream(path, compression="zstd"))
    with open(path, "rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if gzipped else open(path, "rb")  # noqa: SIM115


def _detect_encoding(path: Path) -> str:
    """The library's guess, unless it is a code page that it may have mistaken for another.

    It takes Turkish for Western, and Spanish for Czech. Such a file is read as UTF-8, so `lines` names the first line
    that is not, and asks for the encoding.
    """
    from charset_normalizer import from_bytes

    with _open_bytes(path) as file:
        blocks = islice(iter(lambda: file.read(_BLOCK), b""), _SNIFFED_BLOCKS)
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    match = from_bytes(sample, preemptive_behaviour=False).best()
    if match and match.encoding.startswith(("utf_16", "utf_32")) and b"\0" in sample:
        return match.encoding
    has_one_reading = {str(match)} == {sample.decode(page, "replace") for page in ("cp1252", "cp1254")}
    return "cp1252" if has_one_reading and sample.decode(errors="ignore").isascii() and sample else "utf-8"


def read_json(file: TextFile, as_written: bool = False) -> Records:
    """JSON Lines, or a document that holds a list of records. The contents decide which, not the file's name."""
    for line, written in _read_json_lines(file) if _is_json_lines(file) else _read_json_document(file):
        record = written if as_written else {normal_name(key): value for key, value in written.items()}
        if len(record) < len(written):
            raise file.error(line, f"the keys {list(written)} differ only in case or spacing. Rename one.")
        yield line, record


def _is_json_lines(file: TextFile) -> bool:
    """From the first line, of which only the start is looked at if it opens a list of records."""
    start = next((piece.strip() for piece in file.lines(in_pieces=True) if piece.strip()), "")
    if not start.startswith("{"):
        return False
    if _WRAPPER.match(start):  # or a record with a column of such a name, if another line follows
        pieces = dropwhile(str.isspace, file.lines(in_pieces=True))
        closed = next((piece for piece in pieces if piece.endswith("\n")), "").rstrip().endswith("}")
        return closed and any(map(str.strip, pieces))
    return next(line for line in file.lines() if line.strip()).rstrip().endswith("}")


def _read_json_lines(file: TextFile) -> Records:
    for number, line in enumerate(file.lines(), start=1):
        if line.strip():
            value, end = _decode(file, line, _skip_space(line, 0), first_line=number)
            if line[end:].strip():
                raise file.error(number, "more follows the record on its line. Put one record on each line.")
            yield number, _record(file, value, number, brackets=line.count("[") + line.count("{"))


def _read_json_document(file: TextFile) -> Records:
    """Through a window that always holds the longest record allowed."""
    pieces = file.lines(in_pieces=True)
    text, position, first_line = "", 0, 1  # the window
    line, counted = 1, 0  # the line of the last record, and where in the window it starts

    def advance(to: int) -> None:
        nonlocal text, position, first_line, counted
        while len(text) - (to := _skip_space(text, to)) <= MAX_RECORD_CHARACTERS and (more := _more(pieces)):
            first_line += text.count("\n", 0, to)
            text, to, counted = text[to:] + more, 0, -1
        position = to

    advance(0)
    if wrapper := _WRAPPER.match(text, position):
        position = wrapper.end()
    in_list = text.startswith("[", position)
    advance(position + in_list)
    while position < len(text) and not (in_list and text[position] == "]"):
        line, counted = (first_line if counted < 0 else line) + text.count("\n", max(counted, 0), position), position
        try:
            value, end = _decode(file, text, position, first_line=first_line)
        except _CutShort:
            if _more(pieces):
                raise file.too_long(line) from None
            raise
        if end - position > MAX_RECORD_CHARACTERS:
            raise file.too_long(line)
        yield line, _record(file, value, line)
        advance(end)
        advance(position + text.startswith(",", position))
    if "".join(text[position:].split()) != ("]}" if wrapper else "]" if in_list else ""):
        raise file.error(line, "the list of records is cut short or followed by something else.")


def _more(pieces: Iterator[str]) -> str:
    taken, size = [], 0
    while size < MAX_RECORD_CHARACTERS and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        size += len(piece)
    return "".join(taken)


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


class _CutShort(ValueError):
    """The text ends inside a JSON value."""


def _decode(file: TextFile, text: str, position: int, *, first_line: int) -> tuple[object, int]:
    try:
        value, end = _DECODER.raw_decode(text, position)
        if _SURROGATE_ESCAPE.search(text, position, end):
            json.dumps(value, ensure_ascii=False).encode()  # raises for half of a surrogate pair
        if isinstance(value, dict) and float in map(type, value.values()):
            value |= _spelled_out(value, text[position:end])
        return value, end
    except json.JSONDecodeError as error:
        line = first_line + text.rstrip("\n").count("\n", 0, error.pos)
        problem = file.error(line, f"this is not valid JSON: {error.msg} (column {error.colno}).")
        at_the_end = error.msg.startswith("Unterminated") or error.pos > len(text) - len("-Infinity")
        raise (_CutShort(*problem.args) if at_the_end else problem) from None
    except RecursionError:
        cause = f"the record is nested more than {MAX_NESTING} levels deep."
    except UnicodeError:
        cause = "a string holds half of a surrogate pair. Repair or remove that character."
    except ValueError as error:
        cause = str(error)
    raise file.error(first_line + text.count("\n", 0, position), cause)


def _spelled_out(record: Record, text: str) -> Record:
    """An answer such as 2.50 or 1e3 is trained on as text, so it keeps its spelling."""
    numbers = [key for key, value in record.items() if type(value) is float and normal_name(key) in TEXT_COLUMNS]
    written = json.loads(text, parse_float=str, strict=False) if numbers else {}
    return {key: written[key] for key in numbers if isinstance(written[key], str) and written[key] != repr(record[key])}


def _without_repeats(pairs: list[tuple[str, object]]) -> Record:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice, so one value would be lost. Remove one.")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def _record(file: TextFile, value: object, line: int, *, brackets: int = MAX_NESTING) -> Record:
    if not isinstance(value, dict):
        raise file.error(line, f'a record must be an object such as {{"text": ...}}, not {str(value)[:40]!r}.')
    level: list[Any] = [value] if brackets >= MAX_NESTING else []
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        if not (level := [child for items in children for child in items if isinstance(child, dict | list)]):
            break
    else:
        raise file.error(line, f"the record is nested more than {MAX_NESTING} levels deep.")
    return value


def read_text(file: TextFile) -> Records:
    """One example per line. Blank lines only separate."""
    return ((number, {"text": line.removesuffix("\n")}) for number, line in enumerate(file.lines(), 1) if line.strip())


def read_fasta(file: TextFile) -> Records:
    header, header_line, size = None, 0, 0
    residues: list[str] = []

    def record() -> tuple[int, Record]:
        if not (sequence := "".join(residues).upper().removesuffix("*")):
            raise file.error(header_line, f"the entry {header!r} has no sequence. Remove it.")
        return header_line, {"id": header, "sequence": sequence}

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


def read_conll(file: TextFile) -> Records:
    """A word in the first column and its tag in the last; a blank line between sentences."""
    first = next((line for line in file.lines() if line.strip() and not line.startswith("#")), "")
    if re.match(r"(1|1-\d+|0\.1)\t", first) and first.strip().count("\t") == len(_CONLLU) - 1:
        yield from read_conllu(file)
        return
    for sentence in _sentences(file):
        words: list[str] = []
        tags, first_line = [], 0
        for number, line in sentence:
            if line.startswith("-DOCSTART-") or (not words and re.match(r"# ?[\w.]+ ?=|# id ", line)):
                continue
            cells = line.strip(" \n").split("\t") if "\t" in line else line.split()
            if len(cells) < 2 or not cells[-1].strip():
                raise file.error(number, f"expected a word and its tag, but found {line.strip()[:40]!r}.")
            first_line = first_line or number
            words.append(cells[0])
            tags.append(cells[-1].strip())
        if words:
            yield first_line, {"tokens": words, "tags": tags}


def read_conllu(file: TextFile) -> Records:
    """Universal Dependencies' ten columns. Contractions (1-2) and empty nodes (1.1) stand beside the words."""
    for sentence in _sentences(file):
        rows, first_line = [], 0
        for number, line in sentence:
            if line.startswith("#"):
                continue
            cells = line.strip().split("\t")
            if len(cells) != len(_CONLLU) or not re.fullmatch(r"\d+([-.]\d+)?", cells[0]):
                found = line.strip()[:40]
                raise file.error(number, f"expected a word's ten columns, with tabs between, but found {found!r}.")
            first_line = first_line or number
            if cells[0].isdigit():
                rows.append(cells)
        if rows:
            columns = zip(_CONLLU, zip(*rows, strict=True), strict=True)
            yield first_line, {name: list(column) for name, column in columns if name}


def _sentences(file: TextFile) -> Iterator[Iterator[tuple[int, str]]]:
    """The numbered lines between blank ones."""

    def bounded(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
        size = 0
        for number, line in lines:
            if (size := size + len(line)) > MAX_RECORD_CHARACTERS:
                raise file.too_long(number)
            yield number, line

    groups = groupby(enumerate(file.lines(), start=1), key=lambda item: not item[1].strip())
    return (bounded(lines) for is_blank, lines in groups if not is_blank)


def read_shards(paths: Sequence[Path], eos_id: int) -> pa.Table:
    """One `input_ids` row per document, each ending with its EOS. Shards continue one another in the order given.

    As in nanoGPT, a shard is 256 int32 (20240520, version 1, token count, zeros) and then that many uint8 or uint16
    tokens. They are memory-mapped, not copied.
    """
    shards = [tokens for tokens in map(_map_shard, paths) if len(tokens)]
    if len({tokens.dtype for tokens in shards}) > 1:
        raise ValueError(f"The shards from {paths[0]} on mix 8-bit and 16-bit tokens. Load one kind at a time.")
    chunks: list[pa.Array] = []
    unfinished: list[np.ndarray] = []
    for number, tokens in enumerate(shards):
        starts = range(0, len(tokens), _TOKENS_AT_A_TIME)
        ends = np.concatenate([np.flatnonzero(tokens[at : at + _TOKENS_AT_A_TIME] == eos_id) + at + 1 for at in starts])
        if number == 0:
            ends = ends[ends > 1]  # some writers put EOS before each document; the first one opens document one
        if len(ends):
            chunks += [_document([*unfinished, tokens[: ends[0]]]), pa.LargeListArray.from_arrays(ends, tokens)]
            unfinished, tokens = [], tokens[ends[-1] :]
        if len(tokens):
            unfinished.append(tokens)
    if unfinished:
        chunks.append(_document(unfinished))
    if not chunks:
        raise ValueError(f"{paths[0]} holds no tokens.")
    return pa.table({"input_ids": pa.chunked_array([chunk for chunk in chunks if len(chunk)])})


def _document(pieces: list[np.ndarray]) -> pa.Array:
    tokens = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    return pa.LargeListArray.from_arrays(np.array([0, len(tokens)]), tokens)


def _map_shard(path: Path) -> np.ndarray:
    size = path.stat().st_size - HEADER_BYTES
    magic, version, count = np.fromfile(path, dtype="<i4", count=3).tolist() if size >= 0 else (0, 0, 0)
    if magic != MAGIC:
        raise ValueError(f"{path} is not a token shard: it does not start with a header of 256 int32, {MAGIC} first.")
    if version != VERSION:
        raise ValueError(f"{path} is a version {version} shard. Only version {VERSION} can be read.")
    if size not in (count, 2 * count):
        raise ValueError(f"{path} announces {count:,} tokens but holds {size:,} bytes of them. It may be cut short.")
    if not count:
        return np.zeros(0, dtype=np.uint8)
    return np.memmap(path, dtype=np.uint8 if size == count else "<u2", mode="r", offset=HEADER_BYTES)
