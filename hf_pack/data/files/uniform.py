"""JSON Lines whose records all have one shape, parsed by Arrow at several times Python's speed.

Arrow forgets some of what was written: whether a null was a missing key, a 3.0 a 3, and the order of keys. Wherever
that could matter, or anything is wrong with the file, this gives up and the careful reader takes over.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as pj

from hf_pack.data.files.cache import NUMERIC_COLUMNS, Kinds, infer_kinds, storage_schema
from hf_pack.data.files.formats import TextFile, is_json_lines, read_json
from hf_pack.data.parse import in_batches
from hf_pack.data.shapes import TEXT_COLUMNS

SAMPLED_RECORDS = 256
BLOCK_BYTES = 2**21
LINE_BYTES = 2**23  # under the limit on a record, so a longer line is left to the careful reader
MOST_THREADS = 8


class NotUniform(Exception):
    pass


def read_uniform(files: list[TextFile]) -> tuple[Kinds, Iterator[pa.Table]]:
    """Raises `NotUniform`, now or while the tables are read."""
    if not all(file.encoding == "utf-8" and is_json_lines(file) for file in files):
        raise NotUniform
    sample = next(in_batches((record for _, record in read_json(files[0])), SAMPLED_RECORDS), [])
    kinds = infer_kinds(sample, files[0].path)
    try:
        schema = pa.schema(list(pa.array(sample).type))
    except (pa.ArrowException, OverflowError):
        raise NotUniform from None
    if not kinds or any(
        kind == "json" and not pa.types.is_nested(schema.field(name).type) for name, (_, kind) in kinds.items()
    ):
        raise NotUniform
    return kinds, _tables((block for file in files for block in _blocks(file)), schema, kinds)


def _tables(blocks: Iterator[bytes], schema: pa.Schema, kinds: Kinds) -> Iterator[pa.Table]:
    """In order, with one block in work on each core."""
    pending: deque[Future[pa.Table]] = deque()
    with ThreadPoolExecutor(threads := min(pa.cpu_count(), MOST_THREADS)) as pool:
        for block in blocks:
            pending.append(pool.submit(_table, block, schema, kinds))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _blocks(file: TextFile) -> Iterator[bytes]:
    try:
        with file.bytes() as stream:
            while block := stream.read(BLOCK_BYTES):
                if len(rest := stream.readline(LINE_BYTES)) == LINE_BYTES:
                    raise NotUniform
                yield block + rest
    except file.DAMAGE:
        raise NotUniform from None


def _table(block: bytes, schema: pa.Schema, kinds: Kinds) -> pa.Table:
    options = pj.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
    try:
        table = pj.read_json(
            pa.BufferReader(block), pj.ReadOptions(use_threads=False, block_size=len(block) + 1), options
        )
        table.validate(full=True)  # UTF-8
        columns = [
            pa.chunked_array([_stored(chunk, name, kinds[name][1], block) for chunk in table[name].chunks], own.type)
            for name, own in zip(kinds, storage_schema(kinds), strict=True)
        ]
    except (pa.ArrowException, TypeError):
        raise NotUniform from None
    return pa.table(columns, names=list(kinds))


def _stored(column: pa.Array, name: str, kind: str, block: bytes) -> pa.Array:
    if kind == "json":
        texts = _as_json(column.drop_null() if column.null_count else column, name, block)
        return (
            pc.replace_with_mask(pa.nulls(len(column), texts.type), column.is_valid(), texts)
            if column.null_count
            else texts
        )
    if pa.types.is_floating(column.type) and name in TEXT_COLUMNS:
        raise NotUniform
    if pa.types.is_floating(column.type) and name not in NUMERIC_COLUMNS:
        _check_floats(column, name, block)
    return column


def _check_floats(values: pa.Array, key: str | None, block: bytes) -> None:
    if pc.any(pc.equal(pc.floor(values), values)).as_py() and (
        not key
        or not re.fullmatch(r"[ \w.-]+", key, re.ASCII)
        or re.search(rf'"{re.escape(key)}"\s*:\s*-?\d+\s*[,}}]'.encode(), block)
    ):
        raise NotUniform


def _as_json(values: pa.Array, key: str | None, block: bytes, in_object: bool = False) -> pa.Array:
    return pc.binary_join_element_wise(*_pieces(values, key, block, in_object), "")


def _pieces(values: pa.Array, key: str | None, block: bytes, in_object: bool) -> list[Any]:
    """Texts and arrays that join to each value's JSON. Only an outer object, such as a message, has no order."""
    kind = values.type
    if values.null_count:
        raise NotUniform
    if not len(values):
        return [pa.array([], pa.string())]
    if pa.types.is_struct(kind) and kind.num_fields and not (in_object and kind.num_fields > 1):
        pieces: list[Any] = []
        for field, column in zip(kind, values.flatten(), strict=True):
            pieces += [
                f"{', ' if pieces else '{'}{json.dumps(field.name)}: ",
                *_pieces(column, field.name, block, True),
            ]
        return [*pieces, "}"]
    if pa.types.is_list(kind):
        items = _as_json(values.values, None, block, in_object)
        return ["[", pc.binary_join(pa.ListArray.from_arrays(values.offsets, items), ", "), "]"]
    if pa.types.is_string(kind):
        raw = np.frombuffer(values.buffers()[2] or b"", np.uint8)
        for code in (ord("\\"), ord('"'), *np.unique(raw[raw < ord(" ")]).tolist()):
            if code < ord(" ") or (raw == code).any():
                values = pc.replace_substring(values, chr(code), json.dumps(chr(code))[1:-1])
        return ['"', values, '"']
    if pa.types.is_floating(kind) and pc.all(pc.is_finite(values)).as_py():
        _check_floats(values, key, block)
        return [pc.replace_substring_regex(values.cast(pa.string()), r"^(-?\d+)$", r"\1.0")]
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return [values.cast(pa.string())]
    raise NotUniform
