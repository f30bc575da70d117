"""Files as people save them. All sample data here is model-written."""

import csv
import gzip
import io
import json
import re
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import reference
import tiny
from datasets import Dataset, DatasetDict, Json
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import GPT2Tokenizer

from hf_pack import load_examples
from hf_pack.core.traits import Task, Traits
from hf_pack.data.encode import tokenise
from hf_pack.data.files import READERS, formats
from hf_pack.data.files.formats import TextFile, read_shards
from hf_pack.data.options import DataOptions
from hf_pack.objectives.usual import schema_for
from hf_pack.scripts import load_held_out

quick = settings(max_examples=40, deadline=None, derandomize=True)
ROWS = [
    {"text": "café, noir", "id": "007", "score": 0.5},
    {"text": "NA", "id": "12", "score": -1.25},
    {"text": "null", "id": "3", "score": 2.0},
]
CSV = 'text,id,score\n"café, noir",007,0.5\nNA,12,-1.25\nnull,3,2\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def write(folder, name, content):
    (path := Path(folder, name)).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def parse(name, content):
    with tempfile.TemporaryDirectory() as folder:
        return [record for _, record in READERS[name.rpartition(".")[2]](TextFile.open(write(folder, name, content)))]


VARIANTS = {
    "plain.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16-unmarked.csv": CSV.encode("utf-16-le"),
    "windows.csv": CSV.encode("cp1252"),
    "semicolons.csv": "sep=;\ntext;id;score\ncafé, noir;007;0,5\nNA;12;-1,25\nnull;3;2\n",
    "minus.csv": CSV.replace("-1.25", "\u22121.25"),
    "header.csv": CSV.replace("text,id,score", " Text ,ID,Score "),
    "blank-rows.csv": CSV.replace("\nNA", "\n\n,,\nNA") + "\n\n",
    "title.csv": "Reviews, by score\n\n" + CSV,
    "padded-title.csv": "Reviews,,\n,,\n" + CSV,
    "tabs.tsv": "text\tid\tscore\ncafé, noir\t007\t0.5\nNA\t12\t-1.25\nnull\t3\t2\n",
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl": JSONL,
    "untidy.jsonl": ("\n" + JSONL.replace("\n", "\r\n\r\n").replace('"text"', '"Text"')).encode("utf-16"),
    "lines.json": JSONL,
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"data": ROWS}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_every_way_of_saving_gives_the_same_records(name, tmp_path):
    path = write(tmp_path, name, VARIANTS[name])
    assert list(load_examples(path)) == list(load_examples(path, streaming=True)) == ROWS


def test_stray_quotes_in_a_tsv_swallow_no_row():
    rows = parse("a.tsv", 'text\tlabel\n"He left\t1\nshe said "no"\t0\n5 ft 3"\t1\n')
    assert [row["text"] for row in rows] == ['"He left', 'she said "no"', '5 ft 3"']


cells = st.text('ab ,;"\n\té0', min_size=1, max_size=8).filter(str.strip)


@quick
@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=6),
    st.sampled_from([",", ";"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_a_csv_writer_wrote_is_read_back(rows, delimiter, quoting, encoding):
    csv.writer(buffer := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(
        [("prompt", "completion"), *rows]
    )
    assert [tuple(row.values()) for row in parse("a.csv", buffer.getvalue().encode(encoding))] == rows


letters = st.text('a{}[]",\\\n\x00\u2028é😀', max_size=5)
values = st.recursive(
    st.none() | st.integers() | letters,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(letters, inner, max_size=3),
    max_leaves=6,
)


@quick
@given(
    st.lists(st.fixed_dictionaries({"text": letters, "meta": values}), min_size=1, max_size=4),
    st.sampled_from([None, 2]),
)
def test_what_a_json_writer_wrote_is_read_back(records, indent):
    assert parse("a.json", json.dumps(records, indent=indent)) == records
    assert parse("a.jsonl", "\n".join(map(json.dumps, records))) == records


@quick
@given(st.lists(st.text("ACDEFG", min_size=1, max_size=30), min_size=1, max_size=5), st.integers(1, 12))
def test_fasta_is_read_at_any_line_width(sequences, width):
    text = "".join(
        f">p{number} x\n" + "\n".join(reference.chunks(item, width)) + "\n\n" for number, item in enumerate(sequences)
    )
    assert [record["sequence"] for record in parse("a.fasta", text)] == sequences


@quick
@given(
    st.lists(
        st.lists(
            st.tuples(st.text('a#"-', min_size=1, max_size=3), st.sampled_from(["O", "B-x"])), min_size=1, max_size=4
        ),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from(["\t", " ", " NN "]),
)
def test_conll_is_read_with_any_separator(sentences, separator):
    text = "-DOCSTART- O\n\n" + "\n\n".join("\n".join(map(separator.join, sentence)) for sentence in sentences)
    assert [list(zip(item["tokens"], item["tags"], strict=True)) for item in parse("a.conll", text)] == sentences


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.binary(max_size=40) | st.text('{}[]",:;\t\n>ab1 ', max_size=40),
    st.sampled_from(["csv", "tsv", "json", "jsonl", "txt", "fasta", "conll"]),
)
def test_any_bytes_give_records_or_a_message_that_names_the_file(content, extension):
    try:
        assert all(isinstance(record, dict) for record in parse(f"sample.{extension}", content))
    except ValueError as error:
        assert f"sample.{extension}" in str(error)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\na,1\nb,c,2\nd,1\n", "line 3: this row has 3 cells"),
        ("a.csv", 'text,label\n"a,1\nb,2\n', "line 2: a quoted cell is not closed"),
        ("a.csv", "text;score\na;1,234\n", "line 2: '1,234' could be a decimal"),
        ("a.csv", "text,Text\na,b\n", "names 'text' twice"),
        ("a.csv", "text,label\n", "holds no records"),
        ("a.csv", "text,label\nпривет мир,1\n".encode("cp1251"), "line 2: this is not utf-8 text.*encoding="),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2: this is not valid JSON"),
        ("a.jsonl", '{"text": "éé"}\n'.encode() + b'{"text": "\xe9"}\n', "line 2: this is not utf-8"),
        ("a.jsonl", '{"text": "a", "text": "b"}\n', "same key twice"),
        ("a.jsonl", '{"a": ' + "[" * 100 + "]" * 100 + "}\n", "nested more than 64"),
        ("a.json", "[" * 100_000, "nested more than 64"),
        ("a.json", '[{"text": "a"},', "cut short"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "damaged"),
        ("a.fasta", "ACD\n", "line 1: expected residues after"),
        ("a.conll", "a O\nb\n", "line 2: expected a word and its tag"),
        ("a.pkl", "x", "pickles"),
        ("a.xlsx", "x", "format 'xlsx'"),
        ("a.parquet", "x", "not a readable Parquet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_safely_is_named(name, content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_examples(write(tmp_path, name, content))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_a_long_file_whose_first_accent_comes_late(encoding, tmp_path):
    text = "a plain line of text\n" * 60_000 + "un café noir\n"
    assert "".join(TextFile.open(write(tmp_path, "a.txt", text.encode(encoding))).lines()) == text


def test_records_of_varying_shape_come_back_unchanged(tmp_path):
    records = [
        {"messages": [{"role": "user", "content": "1"}], "answer": 7, "tools": None},
        {
            "messages": [{"role": "assistant", "content": None, "tool_calls": [{"arguments": {"x": [1]}}]}],
            "answer": "b",
            "tools": "[]",
        },
    ]
    data = load_examples(write(tmp_path, "a.json", json.dumps(records)))
    assert list(data) == [records[0] | {"answer": "7"}, records[1]] and data.features["messages"] == Json()


def test_globs_folders_parquet_and_saved_datasets(tmp_path):
    for number in (10, 2):
        write(tmp_path, f"part{number}.txt", f"line {number}\n\n")
    assert load_examples(tmp_path / "part*.txt")["text"] == load_examples(tmp_path)["text"] == ["line 2", "line 10"]
    write(tmp_path, "part2.txt", "edited\n")
    assert load_examples(tmp_path)["text"] == ["edited", "line 10"]
    Dataset.from_list(ROWS).to_parquet(tmp_path / "a.parquet")
    DatasetDict(test=Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    for streaming in (False, True):
        assert list(load_examples(tmp_path / "a.parquet", streaming=streaming)) == ROWS
        assert list(load_examples(tmp_path / "saved", split="test", streaming=streaming)) == ROWS
    with pytest.raises(ValueError, match=r"splits \['test'\]"):
        load_examples(tmp_path / "saved")
    with pytest.raises(FileNotFoundError, match="No data file matches"):
        load_examples("missing.jsonl")


def test_a_hub_name_goes_to_datasets(monkeypatch):
    monkeypatch.setattr("datasets.load_dataset", lambda *args, **kwargs: (args, kwargs))
    assert load_examples("owner/data", name="main", streaming=True) == (
        ("owner/data", "main"),
        {"split": "train", "streaming": True},
    )


def shard(folder, name, tokens, dtype=np.uint16, announced=None):
    header = np.zeros(256, dtype="<i4")
    header[:3] = 20240520, 1, len(tokens) if announced is None else announced
    return write(folder, name, header.tobytes() + np.array(tokens, dtype=dtype).tobytes())


@quick
@given(
    st.lists(st.lists(st.integers(2, 5), max_size=9), min_size=1, max_size=4).filter(any),
    st.sampled_from([np.uint8, np.uint16]),
)
def test_shards_are_cut_at_eos_and_lose_no_token(shards, dtype):
    with tempfile.TemporaryDirectory() as folder:
        paths = [shard(folder, f"{number}.bin", tokens, dtype) for number, tokens in enumerate(shards)]
        documents = read_shards(paths, 2)["input_ids"].to_pylist()
    assert sum(documents, []) == sum(shards, []) and all(documents)
    assert all(tokens[-1] == 2 for tokens in documents[:-1])
    assert all(2 not in tokens[number == 0 : -1] for number, tokens in enumerate(documents))


def test_token_shards_train(tmp_path):
    shard(tmp_path, "a_1.bin", [5, 6, 2, 7, 8])
    shard(tmp_path, "a_2.bin", [9, 2, 10, 11])
    data = load_examples(tmp_path / "a_*.bin", tokenizer=tiny.tokenizer())
    assert data["input_ids"] == [[5, 6, 2], [7, 8, 9, 2], [10, 11]]
    assert reference.trainer(tiny.model(), data).train().metrics["train_tokens"] == 9
    with pytest.raises(ValueError, match="announces 9 tokens"):
        load_examples(shard(tmp_path, "cut.bin", [5, 6], announced=9), tokenizer=tiny.tokenizer())


def test_zstd_is_read_and_a_damaged_file_is_named(tmp_path):
    packed = pa.compress(JSONL.encode(), "zstd", asbytes=True)
    path = write(tmp_path, "a.jsonl.zst", packed)
    assert list(load_examples(path)) == list(load_examples(path, streaming=True)) == ROWS
    with pytest.raises(ValueError, match="b.jsonl.zst.*damaged"):
        load_examples(write(tmp_path, "b.jsonl.zst", packed[:-9]))


@pytest.mark.parametrize("name", ["a.conllu", "a.conll"])
def test_conllu_gives_its_words(name):
    rows = [("1-2", "du", "_"), ("1", "de", "ADP"), ("2", "le", "DET"), ("2.1", "x", "X"), ("3", "#", "SYM")]
    text = "# newdoc\n# text = du #\n" + "".join(f"{at}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n" for at, word, tag in rows)
    (record,) = parse(name, text)
    assert (record["tokens"], record["tags"]) == (["de", "le", "#"], ["ADP", "DET", "SYM"])


@pytest.fixture
def small_limits(monkeypatch):
    for constant in ("MAX_RECORD_CHARACTERS", "_BLOCK"):
        monkeypatch.setattr(formats, constant, 100)


@pytest.mark.parametrize(
    ("name", "opening"), [("a.ndjson", "{"), ("a.json", "{"), ("a.json", "[{"), ("a.json", '{"data": [{')]
)
def test_an_endless_record_is_refused_before_it_is_read_whole(name, opening, tmp_path, small_limits):
    file = TextFile(write(tmp_path, name, opening + '"text": "' + "a" * 100_000 + '"}'), "utf-8")
    tracemalloc.start()
    with pytest.raises(ValueError, match="line 1: a record is over"):
        list(formats.read_json(file))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


def test_a_record_past_the_size_limit_is_refused(small_limits):
    with pytest.raises(ValueError, match="line 2: a record is over"):
        parse("a.jsonl", '{"text": "a"}\n{"text": "' + "a" * 100 + '"}\n')


def test_a_list_of_records_is_read_through_a_window(small_limits):
    records = [{"text": "é" * size} for size in range(40)]
    for indent in (None, 1):
        assert parse("a.json", json.dumps(records, indent=indent, ensure_ascii=False)) == records
    with pytest.raises(ValueError, match="line 120: this is not valid JSON"):
        parse("a.json", json.dumps(records, indent=1, ensure_ascii=False).replace("é" * 39 + '"', '" x'))


leaves = st.integers(-(2**65), 2**65) | st.floats(allow_nan=False) | st.text('a"\\\n\x01é', max_size=4)
leaves |= st.sampled_from([0.3, 18, 2.0, True, None, "2020-01-01"])
shapes = st.sampled_from(
    [
        lambda a, b: {"answer": a},
        lambda a, b: {"meta": {"x": a, "y": [b]}},
        lambda a, b: {"messages": [{"content": a}, {"content": b}]},
        lambda a, b: {"meta": {"inner": {"x": a, "y": b} if a else {"y": b, "x": a}}},
        lambda a, b: {"meta": {"x": 1} | ({"y": a} if b else {})},
    ]
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(shapes, st.lists(st.tuples(leaves, leaves), min_size=1, max_size=3))
def test_values_stay_as_written(shape, pairs):
    records = [{"text": "a"} | shape(*pair) for pair in pairs]
    with tempfile.TemporaryDirectory() as folder:
        loaded = list(load_examples(write(folder, "a.jsonl", "\n".join(map(json.dumps, records)))))
    for record, item in zip(records, loaded, strict=True):
        if isinstance(item.get("answer"), str) and not isinstance(record["answer"], str):  # a number among texts
            item["answer"] = json.loads(item["answer"])
        assert json.dumps(item) == json.dumps(record)


@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", '{"result": 18}\n{"result": 2.5}'), ("a.csv", "result\n18\n2.5")]
)
def test_a_whole_number_among_fractions_stays_whole(name, content, tmp_path):
    assert list(map(str, load_examples(write(tmp_path, name, content))["result"])) == ["18", "2.5"]


def test_a_cached_file_is_not_parsed_again_but_still_warns(tmp_path, monkeypatch):
    path = write(tmp_path, "a.csv", VARIANTS["title.csv"])
    for _ in range(2):
        with pytest.warns(UserWarning, match="taken as a title"):
            assert list(load_examples(path)) == ROWS
        monkeypatch.setattr(TextFile, "open", None)


@pytest.mark.parametrize(
    "layout",
    ["{}.txt", "wiki_{}-00000.txt", "{}/unit_test.txt", "{}_data/like_train.txt", "{}set.txt", "data/{}-0-of-1.txt"],
)
def test_the_splits_of_a_folder_stay_apart(layout, tmp_path):
    for split in ("train", "dev", "test"):
        (path := tmp_path / layout.format(split)).parent.mkdir(exist_ok=True)
        path.write_text(split)
    assert load_examples(tmp_path)["text"] == ["train"] and load_examples(tmp_path, split="test")["text"] == ["test"]
    assert load_held_out(str(tmp_path))["text"] == ["dev"]
    with pytest.raises(ValueError, match="has the splits"):
        load_examples(tmp_path, split="other")


def test_a_hub_dataset_is_evaluated_on_a_held_out_split(monkeypatch):
    def load(name, config, split, streaming):
        if split not in name.split("-"):
            raise ValueError(f'Unknown split "{split}".')
        return split

    monkeypatch.setattr("datasets.load_dataset", load)
    assert load_held_out("train-test") == "test"
    with pytest.warns(UserWarning, match="its train split is evaluated"):
        assert load_held_out("train") == "train"


def test_a_number_that_is_an_answer_keeps_its_spelling(tmp_path):
    path = write(tmp_path, "a.jsonl", "".join(f'{{"answer": {item}}}\n' for item in ("0.5", "2.50", "1e3", "18")))
    assert list(map(str, load_examples(path)["answer"])) == ["0.5", "2.50", "1e3", "18"]


def test_a_subfolder_is_not_passed_over(tmp_path):
    (tmp_path / "more").mkdir()
    write(tmp_path, "a.txt", "one")
    write(tmp_path, "more/b.txt", "two")
    with pytest.raises(ValueError, match="has data in its subfolder more") as error:
        load_examples(tmp_path)
    every, top = re.findall("'(.*?)'", str(error.value))
    assert load_examples(every)["text"] == ["one", "two"] and load_examples(top)["text"] == ["one"]


def test_a_row_of_another_width_does_not_let_a_quote_join_rows():
    rows = 'text\tlabel\n"Open quote\ta\nsecond\tb\nthird"\tc\n'
    assert [row["label"] for row in parse("a.tsv", rows + "fourth\td\t\n")] == list("abcd")
    for text in (rows + '"two\nlines"\td\n', 'label\ttext\na\t"Open\nb\tsec\tond\nc\tthird"\n'):
        with pytest.raises(ValueError, match="line 2: a quote opens here"):
            parse("a.tsv", text)


@pytest.mark.parametrize("others", [0, 3, 100])
@pytest.mark.parametrize(("text", "encoding"), [("Işık çok güzel değil", "cp1254"), ("Příliš žluťoučký", "cp1250")])
def test_a_code_page_that_could_be_another_is_asked_for(text, encoding, others, tmp_path):
    path = write(
        tmp_path, "a.csv", ("text,label\n" + "How do I get my card,a\n" * others + f"{text},1\n").encode(encoding)
    )
    with pytest.raises(ValueError, match="a.csv, line .*encoding="):
        load_examples(path)
    assert load_examples(path, encoding=encoding)[-1]["text"] == text


def test_numbers_stay_as_written_through_map_and_to_list(tmp_path):
    records = [
        {"text": "a", "meta": {"x": value, str(at): [value]}}
        for at, value in enumerate([0.3, 0.123456789012345, 1e-12])
    ]
    data = load_examples(write(tmp_path, "a.jsonl", "\n".join(map(json.dumps, records))))

    def edit(record):
        record["meta"]["x"] = record["meta"]["x"]
        return record

    assert data.to_list() == records and data.to_dict()["meta"] == [record["meta"] for record in records]
    data = data.select([0, 1, 2]).filter(bool)
    for function in (edit, lambda record: {"meta": record["meta"]}, lambda record: {"text": record["meta"] and "a"}):
        assert data.map(function).to_list() == records
    assert data.map(lambda batch: {"meta": batch["meta"]}, batched=True).to_list() == records


def test_a_key_for_each_record_is_refused_early(tmp_path):
    path = write(tmp_path, "a.jsonl", "".join(f'{{"text": "a", "k{at}": 1}}\n' for at in range(4000)))
    with pytest.raises(ValueError, match="a.jsonl have 261 different keys"):
        load_examples(path)


def test_tokens_are_cached_for_an_equal_tokenizer_only(tmp_path):
    Dataset.from_list([{"text": "low tide"}] * 2).save_to_disk(tmp_path)

    def tokenised(merges):
        vocab = {token: number for number, token in enumerate([*"lowtideĠ", "lo", "ti"])}
        tokenizer = GPT2Tokenizer(vocab=vocab, merges=merges)
        dataset, _ = tokenise(Dataset.load_from_disk(tmp_path), DataOptions(schema_for(Traits(Task.CAUSAL)), tokenizer))
        assert tokenizer._vocab == vocab
        return dataset.cache_files, dataset[0]["input_ids"]

    first, again, other = map(tokenised, ([("l", "o")], [("l", "o")], [("t", "i")]))
    assert first == again and first[0] != other[0] and first[1] != other[1]
