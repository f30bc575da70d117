"""Lines of a text file, however it was saved: compressed or not, in any usual encoding, with any line ending."""

import gzip
import io
import re
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa
from charset_normalizer import from_bytes

MAX_RECORD_CHARACTERS = 64 * 2**20
_BLOCK = 2**20
_SNIFFED_BLOCKS = 1024
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_BEYOND_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    DAMAGE: ClassVar = (OSError, EOFError, zlib.error)

    @classmethod
    def open(cls, path: Path, encoding: str | None = None) -> "TextFile":
        try:
            return cls(path, encoding or _detect_encoding(path))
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
                        raise self.error(number, f"this is not {self.encoding} text. Save the file as UTF-8.")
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
    """UTF-8 is not up for guessing: a few short texts in it look more like Windows-1252 to the library."""
    with io.TextIOWrapper(_open_bytes(path), "utf-8", errors="surrogateescape", newline="") as file:
        blocks = islice(iter(lambda: file.read(_BLOCK), ""), _SNIFFED_BLOCKS)
        text = next((block for block in blocks if not block.isascii() or "\x00" in block), "")
    if text.count("\x00") < 2 and len(_UNDECODED.findall(text)) <= len(_BEYOND_ASCII.findall(text)):
        return "utf-8"  # `lines` names the line of any stray byte
    sample = text.encode(errors="surrogateescape")
    sample = sample[: len(sample) // 4 * 4] if len(text) == _BLOCK else sample
    match = from_bytes(sample, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if match is None:
        raise ValueError(f"{path} is neither UTF-8 nor Windows-1252. Save it as UTF-8, or pass its encoding.")
    if match.encoding == "cp1252":
        warnings.warn(f"{path} is not UTF-8, so it is read as Windows-1252.", stacklevel=2)
    return match.encoding
