import shutil
import sqlite3
from contextlib import closing

import pytest

from raytune_ft.config.document import Document
from raytune_ft.core.errors import InputError
from raytune_ft.launch.job_files import find_files
from raytune_ft.tools.agent import describe
from raytune_ft.tools.settings import from_flags
from tests.jobs import write_job, write_rows
from tests.tools.helpers import DESK, call, results, specs


@pytest.fixture
def shop(tmp_path):
    with closing(sqlite3.connect(file := tmp_path / "my shop #1.db")) as database, database:
        database.execute("CREATE TABLE items (name TEXT, price REAL)")
        database.executemany("INSERT INTO items VALUES (?, ?)", [("lamp", 9.5), ("rug", None), ("cup", 2)])
    return file


def test_sql_lists_the_tables_and_only_reads(tmp_path, shop):
    tools, before = specs(tmp_path, {"sql": shop.name, "max_rows": 2, "seconds": 0.2}), shop.read_bytes()
    assert describe(tools).schemas[0]["function"]["description"].endswith("Tables: items(name, price)")
    good = {"SELECT * FROM items": "lamp | 9.5\nrug | NULL\n(more rows follow)", "SELECT 1 WHERE 0;": "No rows."}
    refused = ["DELETE FROM items", f"ATTACH '{tmp_path}/other.db' AS o", f"VACUUM INTO '{tmp_path}/copy.db'", "SELEC"]
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"
    found = results(tools, *(call("sql", query=query) for query in [*good, *refused, endless]), call("sql", q="1"))
    assert [text for text, _ in found[:2]] == list(good.values())
    assert [error for _, error in found] == [None] * 2 + ["exception"] * 4 + ["timeout", "exception"]
    assert shop.read_bytes() == before and list(tmp_path.glob("*.db")) == [shop]


def test_search_ranks_passages_and_says_what_it_does_not_read(tmp_path):
    (docs := tmp_path / "docs/policies").mkdir(parents=True)
    (docs / "returns.MD").write_bytes("# Refunds\r\n\r\nWithin 30 days.\r\n\r\nShipping is free.".encode("utf-16"))
    (docs.parent / "hours.txt").write_text("We open at nine, and ship at noon on most days.")
    (docs.parent / "scan.pdf").write_bytes(b"%PDF")
    tools = specs(tmp_path, {"search": "docs", "results": 2})
    assert "scan.pdf, 1 in all" in describe(tools).warnings[0]
    assert [
        text for text, _ in results(tools, *(call("search", query=q) for q in ('refund" NOT (', "ships", "?")))
    ] == [
        "[policies/returns.MD] # Refunds Within 30 days.",
        "[policies/returns.MD] Shipping is free.\n[hours.txt] We open at nine, and ship at noon on most days.",
        "Nothing was found.",
    ]
    key = tools[0].fingerprint()
    (docs.parent / "scan.pdf").unlink()
    assert tools[0].fingerprint() == key
    (docs.parent / "hours.txt").write_text("We open at ten.")
    assert tools[0].fingerprint() != key


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_python_runs_in_the_sandbox(tmp_path):
    tools = specs(tmp_path, {"use": "python", "seconds": 2})
    programs = [
        "print(6 * 7)",
        "1 / 0",
        f"import os; print(os.path.exists('{tmp_path}/desk.py'))",
        "import time; time.sleep(9)",
    ]
    assert results(tools, *(call("python", code=code) for code in programs)) == [
        ("42", None),
        ("{'error': 'ZeroDivisionError: division by zero'}", "exception"),
        ("False", None),
        ("{'error': 'python gave no answer in 2 seconds.'}", "timeout"),
    ]


def test_flags_name_each_kind_and_mistakes_are_named(tmp_path, shop):
    given = from_flags(["python", f"sql={shop}", f"search={tmp_path},http://127.0.0.1:9/mcp"])
    assert [each.use for each in given] == ["python", "sql", "search", "mcp"]
    (tmp_path / "not.db").write_text("name,price\n" * 99)
    for flag, message in {
        "pyton": "did you mean 'python'",
        f"sql={tmp_path}/not.db": "can't be read as a SQLite database",
        f"search={tmp_path}/none": "no such file or folder",
        f"search={tmp_path}": "has no text to search",
    }.items():
        with pytest.raises(InputError, match=message):
            describe(from_flags([flag]))


def test_submit_takes_the_tools_code_and_what_they_read(tmp_path, shop):
    for name in ("docs/a.md", "docs/deep/b.txt", "docs/scan.pdf", "notes/c.csv", "other.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("words")
    (tmp_path / "desk.py").write_text(DESK)
    tools = [{"use": "desk.py:add", "reads": "notes"}, {"sql": str(shop)}, {"search": "docs"}]
    stage = {"kind": "sft", "data": write_rows(tmp_path / "rows.jsonl", [{"text": "a"}]), "tools": tools}
    found = find_files(Document.read(write_job(tmp_path, "owner/model", {"it": stage})))
    sent = {file.relative_to(tmp_path).as_posix() for files in found.named.values() for file in files}
    assert sent == {"rows.jsonl", "desk.py", "notes/c.csv", shop.name, "docs/a.md", "docs/deep/b.txt"}
    assert found.document.get(("stages", "it", "tools", "1", "sql")) == f"./{shop.name}"
