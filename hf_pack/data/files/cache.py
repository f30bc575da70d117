"""Text files parsed once into an Arrow file in the cache of `datasets`, which every later run and rank maps."""

import json
import marshal
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset, config
from filelock import FileLock

from hf_pack.data.batching import in_batches
from hf_pack.data.exact import read_exactly
from hf_pack.data.files.arrow import Kinds, features_of, infer_kinds, table_of
from hf_pack.data.files.formats import Record, Records, read_json
from hf_pack.data.files.textfile import TextFile
from hf_pack.data.files.uniform import NotUniform, read_uniform

FORMAT_VERSION = 1
RECORDS_AT_A_TIME = 1000
CHARACTERS_AT_A_TIME = 2**24
Reader = Callable[[TextFile], Records]


def load_parsed(paths: list[Path], encoding: str | None, read: Reader, fingerprint: str) -> Dataset:
    """What parsing warned of is said again each time."""
    stem = Path(config.HF_DATASETS_CACHE, f"hf_pack-v{FORMAT_VERSION}", fingerprint)
    stem.mkdir(parents=True, exist_ok=True)
    rows, said = stem / "records.arrow", stem / "warnings.json"
    with FileLock(stem / "lock"):
        if not (rows.is_file() and said.is_file()):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                _parse([TextFile.open(path, encoding) for path in paths], read, unfinished := stem / "unfinished")
            said.write_text(json.dumps(list({str(own.message): None for own in caught if own.category is UserWarning})))
            unfinished.replace(rows)
        for message in json.loads(said.read_text()):
            warnings.warn(message, stacklevel=3)
    return read_exactly(Dataset.from_file(str(rows)))


def _parse(files: list[TextFile], read: Reader, target: Path) -> None:
    if read is read_json:
        with suppress(NotUniform):
            return _write(*read_uniform(files), target)
    records = (record for file in files for _, record in read(file))
    with tempfile.TemporaryFile(dir=target.parent) as spill:  # a column's type is known only at the end
        sizes = []

        def spilled() -> Iterator[Record]:
            for batch in in_batches(records, RECORDS_AT_A_TIME, CHARACTERS_AT_A_TIME):
                sizes.append(spill.write(marshal.dumps(batch)))
                yield from batch

        if not (kinds := infer_kinds(spilled(), files[0].path)):
            raise ValueError(f"{files[0].path} holds no records.")
        spill.seek(0)
        return _write(kinds, (table_of(marshal.loads(spill.read(size)), kinds) for size in sizes), target)


def _write(kinds: Kinds, tables: Iterable[pa.Table], target: Path) -> None:
    schema: Any = features_of(kinds).arrow_schema
    with pa.OSFile(str(target), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
        for table in tables:
            writer.write_table(table.cast(schema), max_chunksize=RECORDS_AT_A_TIME)
