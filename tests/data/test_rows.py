import csv
import gzip
import io
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from xopen import xopen

from raytune_ft.core.errors import InputError
from raytune_ft.data import json_files
from raytune_ft.data.rows import read_rows
from raytune_ft.data.sources import as_sources
from raytune_ft.data.text_files import MAX_ROW_CHARACTERS

ROWS = [
    {"prompt": "Agent, please?", "completion": "007"},
    {"prompt": 'Say "é";\non two lines', "completion": "None"},
    {"prompt": "Sodium", "completion": "NA"},
]


def table(rows=ROWS, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def read(path, **settings):
    return [row.values for row in read_rows(as_sources({"path": path, **settings}))]


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TEXTS = {
    "lines.jsonl": LINES,
    "lines.json": "\n" + LINES.replace("\n", "\n\n").rstrip(),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"data": ROWS}, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "comma.csv": table(),
    "semicolon.csv": table(separator=";"),
    "pipe.csv": table(separator="|"),
    "tab.csv": table(separator="\t"),
    "tab.TSV": table(separator="\t"),
    "stated.csv": "sep=;\n" + table(separator=";"),
    "titled.csv": "Export of May,\n\n" + table() + ",\n\n",
    "titled_like_a_column.csv": "Text\n" + table(),
    "joined.csv": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "spaced.csv": 'prompt, completion\n"Agent, please?", 007\n"Say ""é"";\non two lines", "None"\nSodium, NA\n',
}
SAVED_AS = {
    "utf-8": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_every_ordinary_spelling_gives_the_same_rows(write, name):
    for how, save in SAVED_AS.items():
        assert read(write(name, save(TEXTS[name]))) == ROWS, how


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_compressed_files_are_known_by_their_content(write, tmp_path, suffix):
    for name, text in (("a.jsonl", LINES), ("a.csv", table())):
        with xopen(file := tmp_path / f"{name}.{suffix}", "w", threads=0) as opened:
            opened.write(text)
        packed = file.read_bytes()
        assert read(file) == read(write(name, packed)) == read(write(file.name, text)) == ROWS
        with pytest.raises(InputError, match="can't be read"):
            read(write(name, packed[:-15]))


def test_an_array_keeps_what_a_strict_parser_would_refuse_or_respell(write):
    [row] = read(write("a.json", '[{"a": NaN, "b": 1e3, "c": "x\ty \\ud83d"}]'))
    assert list(map(str, row.values())) == ["nan", "1e3", "x\ty \ud83d"]


def test_parquet_and_saved_data_sets(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet", row_group_size=2)
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "a.parquet") == read(tmp_path / "saved") == ROWS


def test_parquet_adds_no_keys_to_nested_records(tmp_path):
    rows = [{"arguments": {"city": "Oslo"}}, {"arguments": {"day": 3}}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == rows


@pytest.mark.parametrize(
    ("name", "lines"), [("titled.csv", [4, 5, 7]), ("array.json", [2, 6, 10]), ("lines.json", [2, 4, 6])]
)
def test_rows_know_their_lines(write, name, lines):
    assert [row.line for row in read_rows(as_sources(write(name, TEXTS[name])))] == lines


def test_tables_without_a_header(write):
    expected = [
        {"question": "Which, then?", "A": "text", "B": "answer", "C": "x", "answer": "B"},
        {"question": "And now?", "A": "1", "B": "2", "C": "3", "answer": "C"},
    ]
    body = '"Which, then?",text,answer,x,B\nAnd now?,1,2,3,C\n'
    assert read(write("a.csv", body)) == read(write("a.csv", "Quiz,,,,\n" + body)) == expected
    assert read(write("a.csv", "a,b\nc,d\n"), columns={"prompt": 1}) == [
        {"column 1": "a", "column 2": "b"},
        {"column 1": "c", "column 2": "d"},
    ]


def test_a_single_column_is_not_parted_and_unquoted_tsv_keeps_its_quotes(write):
    assert read(write("a.csv", 'text\n"a, b; c"\nd; e\n')) == [{"text": "a, b; c"}, {"text": "d; e"}]
    assert read(write("a.tsv", 'text\tid\n"Hi" she said\t1\n')) == [{"text": '"Hi" she said', "id": "1"}]


def test_lines_that_are_bare_conversations(write):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert read(write("a.jsonl", [messages, messages])) == [{"messages": messages}] * 2


@pytest.mark.parametrize(
    ("unit", "texts"), [("line", ["a", "b", "c"]), ("paragraph", ["a\nb", "c"]), ("file", ["a\nb\n\nc"])]
)
def test_text_files(write, unit, texts):
    assert read(write("a.txt", "\na\r\nb\r\n\r\nc\r\n"), text_rows=unit) == [{"text": text} for text in texts]


def test_another_encoding_can_be_named(write):
    assert read(write("a.csv", table().encode("cp1252")), encoding="cp1252") == ROWS


BROKEN = {
    "syntax.jsonl": (LINES + '{"prompt": "cut', "line 4: not valid JSON"),
    "number.jsonl": (LINES + "7\n", "line 4: a row should be an object"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', "line 1: the key 'text' appears twice"),
    "deep.jsonl": ('{"a": ' + "[" * 70 + "]" * 70 + "}", "line 1: .* 64 levels"),
    "deeper.jsonl": ('{"a": ' + "[" * 100_000, "line 1: .* 64 levels"),
    "deeper.json": ("[" * 100_000, "line 1: .* 64 levels"),
    "cut.json": ('[\n{"text": "a"},\n{"text": "b"}\n', "line 4: .* cut short"),
    "comma.json": ('[\n{"text": "a"}\n{"text": "b"}]', "line 3: .* expected ','"),
    "latin.csv": (table().encode("cp1252"), "line 3: the byte 0xe9 .* `encoding: cp1252`"),
    "wide.csv": (table() + "a,b,c\n", "line 6: the row has 3 cells where 2"),
    "open.csv": (table() + '"a,b\nc,d\n', "line 6: a quotation mark"),
    "header.csv": ('"text\na\n', "line 1: a quotation mark"),
    "twice.csv": ("text,text\na,b\n", "line 1: two columns"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "can't be read"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "not.parquet": (LINES, "can't be read as parquet"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_line_and_cause(write, name):
    content, message = BROKEN[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(write(name, content))


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", "text\n")])
def test_a_row_past_the_size_limit_is_refused(write, name, start):
    with pytest.raises(InputError, match="limit of 16,000,000 characters"):
        read(write(name, start + "a" * (MAX_ROW_CHARACTERS + 10)))


VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.text(), st.lists, max_leaves=4)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), max_size=5), st.integers(1, 9))
def test_an_array_read_in_pieces_equals_one_read_whole(write, monkeypatch, rows, piece):
    monkeypatch.setattr(json_files, "_CHUNK", piece)
    assert read(write("a.json", json.dumps(rows, indent=1))) == rows
