"""nanoGPT-style token shards, memory-mapped and cut into documents without copying them.

A shard is 256 int32 (20240520, version 1, token count, zeros) and then that many uint8 or uint16 tokens.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

MAGIC, VERSION, HEADER_BYTES = 20240520, 1, 1024
_BLOCK = 2**24


def read_shards(paths: Sequence[Path], eos_id: int) -> pa.Table:
    """One `input_ids` row per document, each ending with its EOS. Shards continue one another in the order given."""
    shards = [tokens for tokens in map(_map_shard, paths) if len(tokens)]
    if len({tokens.dtype for tokens in shards}) > 1:
        raise ValueError(f"The shards from {paths[0]} on mix 8-bit and 16-bit tokens. Load one kind at a time.")
    chunks: list[pa.Array] = []
    unfinished: list[np.ndarray] = []
    for number, tokens in enumerate(shards):
        ends = np.concatenate(
            [np.flatnonzero(tokens[at : at + _BLOCK] == eos_id) + at + 1 for at in range(0, len(tokens), _BLOCK)]
        )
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
