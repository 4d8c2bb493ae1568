"""What the generators share."""

import json
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def distinct(make: Callable[[], Row], count: int, key: Callable[[Row], Hashable]) -> list[Row]:
    """Files are cut from one such list, so that no two of them share a row."""
    rows: dict[Hashable, Row] = {}
    for _ in range(100 * count):
        row = make()
        rows.setdefault(key(row), row)
        if len(rows) == count:
            return list(rows.values())
    raise ValueError(f"the templates give only {len(rows)} distinct rows, not {count}")


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


def listed(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]
