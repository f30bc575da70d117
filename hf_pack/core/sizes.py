"""Byte counts as people write them."""

import re

GIB = 2**30
_UNITS = {"b": 1} | {
    f"{prefix}{kind}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for kind, base in (("b", 1000), ("ib", 1024))
}


def parse_size(size: int | str, name: str) -> int:
    """Bytes in `size`, which is a number of bytes or a string such as "24GiB". `name` is for the error."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", str(size).lower())
    if match is None or (match[2] or "b") not in _UNITS:
        raise ValueError(f'{name}={size!r} is not a size. Write a number and a unit, such as "24GiB" or "500MB".')
    return int(float(match[1]) * _UNITS[match[2] or "b"])


def format_size(size: float) -> str:
    for unit, scale in (("GiB", GIB), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} B"
