"""Lines of a text file, however it was saved: gzipped or not, in any usual encoding, with any line ending."""

import codecs
import gzip
import io
import re
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

MAX_RECORD_CHARACTERS = 64 * 2**20
_BLOCK = 2**20
_SNIFFED_BLOCKS = 1024
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @classmethod
    def open(cls, path: Path, encoding: str | None = None) -> "TextFile":
        try:
            return cls(path, encoding or _detect_encoding(path))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is a damaged gzip file ({error}). Fetch it again.") from None

    def error(self, line: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, line {line}: {cause}")

    def lines(self, limit: int = MAX_RECORD_CHARACTERS) -> Iterator[str]:
        """Each line, ending in "\\n" wherever the file had any line break."""
        number = 0
        with io.TextIOWrapper(_open_bytes(self.path), self.encoding, errors="surrogateescape") as file:
            try:
                while line := file.readline(limit + 1):
                    number += 1
                    if len(line) > limit:
                        raise self.too_long(number)
                    if "\x00" in line:
                        raise self.error(number, "there is a NUL character, as in a binary file. Remove it.")
                    if _UNDECODED.search(line):
                        raise self.error(number, f"this is not {self.encoding} text. Save the file as UTF-8.")
                    yield line.removeprefix("\ufeff")  # joined files carry a mark at each seam
            except (UnicodeError, gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise self.error(number + 1, f"the file is damaged or cut short ({error}).") from None

    def too_long(self, line: int) -> ValueError:
        return self.error(line, f"a record is over {MAX_RECORD_CHARACTERS:,} characters. Split it into several.")


def _open_bytes(path: Path) -> Any:
    with open(path, "rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if gzipped else open(path, "rb")  # noqa: SIM115


def _detect_encoding(path: Path) -> str:
    with _open_bytes(path) as file:
        block = file.read(_BLOCK)
        for mark, encoding in _MARKS:
            if block.startswith(mark):
                return encoding
        even, odd = block[::2].count(0), block[1::2].count(0)
        if max(even, odd) > max(len(block) // 16, 4 * min(even, odd)):
            return "utf-16-be" if even > odd else "utf-16-le"
        block = _first_beyond_ascii(block, file)
    decoded = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(block, final=len(block) < _BLOCK)
    invalid = len(re.findall("[\udc80-\udcff]", decoded))
    if invalid <= len(re.findall("[^\x00-\x7f\udc80-\udcff]", decoded)):
        return "utf-8"  # `lines` names the line of any stray byte
    runs = re.findall(rb"[\x80-\xff]+", block)
    if sum(map(len, runs)) > 2 * len(runs):  # Western text has an accent here and there, not whole words of them
        raise ValueError(f"{path} is neither UTF-8 nor Windows-1252. Save it as UTF-8, or pass its encoding.")
    warnings.warn(f"{path} is not UTF-8, so it is read as Windows-1252.", stacklevel=2)
    return "cp1252"


def _first_beyond_ascii(block: bytes, file: IO[bytes]) -> bytes:
    for _ in range(_SNIFFED_BLOCKS):
        if not block or not block.isascii():
            break
        block = file.read(_BLOCK)
    return block
