"""Every row of a table is kept or counted."""

import csv
import io

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from raytune_ft.core.errors import InputError
from raytune_ft.data.prepare import prepare
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.rows import rows_and_faults
from raytune_ft.data.sources import as_sources
from tests.data.tokenizers_for_tests import letters

WORDS = st.sampled_from(["text", "answer", "question", "prompt", "completion", "correct", "A", "B", "7", "", "a b"])
CELLS = WORDS | st.text('ab ,;|"\t\né', max_size=6)
SEEDED = settings(max_examples=150, derandomize=True, suppress_health_check=list(HealthCheck), deadline=None)


def by_csv(rows, header, separator, **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **dialect).writerows([header] * bool(header) + rows)
    return text.getvalue()


def by_pandas(rows, header, separator):
    return pd.DataFrame(rows).to_csv(sep=separator, header=header or False, index=bool(header))


WRITERS = st.sampled_from(
    [
        by_csv,
        by_pandas,
        lambda *table: by_csv(*table, quoting=csv.QUOTE_ALL),
        lambda *table: by_csv(*table).encode("utf-8-sig"),  # as spreadsheets save them
        lambda *table: by_csv(*table).encode("utf-16"),
    ]
)


def rows_in(path, **source):
    return list(rows_and_faults(as_sources({"path": path, **source})[0]))


def written(write, writer, rows, header, separator, /, **source):
    path = write("a.tsv" if separator == "\t" else "a.csv", writer(rows, header, separator))
    try:
        return rows_in(path, **source)
    except InputError as error:  # these very bytes could be unquoted rows too
        assert "`quotes: true`" in str(error)
        return rows_in(path, quotes=True, **source)


@SEEDED
@given(st.lists(st.lists(CELLS, min_size=2, max_size=2), min_size=1, max_size=8), WRITERS, st.sampled_from(",;\t"))
def test_each_row_below_a_header_is_read_as_written_or_counted(write, rows, writer, separator):
    found = written(write, writer, rows, ["prompt", "completion"], separator)
    assert len(found) == len(rows)
    for row, cells in zip(found, rows, strict=True):
        if row.fault:
            assert cells == ["prompt", "completion"] or not "".join(cells).strip()
        else:
            assert [row.values["prompt"], row.values["completion"]] == cells


@SEEDED
@given(st.lists(st.lists(WORDS.filter(bool), min_size=4, max_size=4), min_size=1), WRITERS, st.sampled_from(",;\t"))
def test_a_quiz_without_a_header_keeps_every_row(write, rows, writer, separator):
    rows = [[*cells, "C"] for cells in rows if not {"A", "B"} <= set(cells)]
    assert [list(row.values.values()) for row in written(write, writer, rows, None, separator)] == rows


@SEEDED
@given(st.lists(st.lists(CELLS, min_size=3, max_size=3), max_size=8), WRITERS, st.sampled_from(",;\t"))
def test_any_table_without_a_header_loses_no_row(write, rows, writer, separator):
    rows = [*rows, ["x", "y", "z"]]
    assert len(written(write, writer, rows, None, separator, header=False)) == len(rows)


def test_kept_and_dropped_add_up_in_the_report(write):
    path = write("a.csv", "Export\nprompt,completion\nQ,A\n,\nprompt,completion\nR,\nS,B,C\nT,D\n")
    report = prepare("sft", as_sources({"path": path, "skip_bad_rows": True}), letters(), Rendering()).report
    assert report.rows == 2
    assert report.dropped == {"empty row": 1, "repeats the header": 1, "empty completion": 1, "bad row": 1}
    assert [row.values for row in rows_in(path, limit=2) if not row.fault][1] == {"prompt": "R", "completion": ""}


def test_columns_by_number_lose_no_row_to_a_header_that_is_none(write):
    by_number = {"prompt": 1, "completion": 2}
    for text in ("Another word for reply?,answer\nb,c\n", "a,b\nquestion,answer\n", "0,1\nQ,A\nR,B\n"):
        assert [row.fault for row in rows_in(write("a.csv", text), columns=by_number)] == [None, None]
    doubtful, _ = rows_in(write("a.csv", "reply,answer\nb,c\n"), columns=by_number)
    assert "taken for the header" in str(doubtful.fault)


def test_a_header_that_ends_in_an_option_is_no_question(write):
    [row] = rows_in(write("a.csv", "id,question,answer,A,B\n1,Two and two?,B,3,4\n"))
    assert row.values["question"] == "Two and two?"


@pytest.mark.parametrize(
    "body", ['"Go\tA\nWho?\tB\nA 3"\tC\n', 'Go\t"A\nWho?\tB\nLong?\t3"\n', '"Go\tA\nWho?\tB\nLong?\t3"\n']
)
def test_stray_quotes_merge_no_rows(write, body):
    path = write("a.tsv", "prompt\tcompletion\n" + body)
    with pytest.raises(InputError, match=r"a\.tsv, line 2: a quotation mark .*`quotes: false`"):
        rows_in(path, skip_bad_rows=True)
    assert ["\t".join(row.values.values()) for row in rows_in(path, quotes=False)] == body.splitlines()


def test_quoted_code_in_a_tsv_is_one_cell(write):
    [row] = rows_in(write("a.tsv", 'prompt\tcompletion\nWrite f.\t"def f():\n\treturn 1"\n'))
    assert row.values["completion"] == "def f():\n\treturn 1"
