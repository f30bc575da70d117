"""Lines of a text file, however it was saved: compressed or not, in any usual encoding, with any line ending."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa

MAX_RECORD_CHARACTERS = 2**24
_BLOCK = 2**20
_SNIFFED_BLOCKS = 1024
_UNDECODED = re.compile("[\udc80-\udcff]")
_SAY_WHICH = "Save the file as UTF-8, or give its encoding: encoding='cp1252', or --encoding to hf-pack."


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    DAMAGE: ClassVar = (OSError, EOFError, zlib.error)

    @classmethod
    def open(cls, path: Path, encoding: str | None = None) -> "TextFile":
        try:
            return cls(path, codecs.lookup(encoding).name if encoding else _detect_encoding(path))
        except LookupError:
            raise ValueError(f"{encoding!r} is no encoding. Name one such as utf-8, cp1252 or shift_jis.") from None
        except PermissionError:
            raise
        except cls.DAMAGE as error:
            raise ValueError(f"{path} is a damaged gzip or zstd file ({error}). Fetch it again.") from None

    def bytes(self) -> Any:
        return _open_bytes(self.path)

    def error(self, line: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, line {line}: {cause}")

    def lines(self, in_pieces: bool = False) -> Iterator[str]:
        """Each line, ending in "\\n" wherever the file had any line break. `in_pieces`, none is too long."""
        number, limit = 1, _BLOCK if in_pieces else MAX_RECORD_CHARACTERS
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
            except (UnicodeError, *self.DAMAGE) as error:
                raise self.error(number, f"the file is damaged or cut short ({error}).") from None

    def too_long(self, line: int) -> ValueError:
        return self.error(line, f"a record is over {MAX_RECORD_CHARACTERS:,} characters. Split it into several.")


def _open_bytes(path: Path) -> Any:
    if path.suffix.lower() in (".zst", ".zstd"):
        return io.BufferedReader(pa.input_stream(path, compression="zstd"))
    with open(path, "rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if gzipped else open(path, "rb")  # noqa: SIM115


def _detect_encoding(path: Path) -> str:
    """The library's guess, unless it is a code page that it may have mistaken for another.

    Such a file is read as UTF-8, so `lines` names the first line that is not, and asks for the encoding.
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
