"""The tool of jobs/agent.yaml. The model is shown its name, type hints and docstring."""

import sqlite3
from contextlib import closing
from pathlib import Path

DATABASE = Path(__file__).resolve().parents[1] / "data/agent/staff.db"


def lookup(person: str, field: str):
    """Looks up a person.

    Args:
        person: A first name.
        field: city, team or boss.
    """
    with closing(sqlite3.connect(f"{DATABASE.as_uri()}?mode=ro", uri=True)) as database:
        database.row_factory = sqlite3.Row
        facts = database.execute("SELECT city, team, boss FROM staff WHERE name = ?", [person]).fetchone()
    if facts is None:
        raise ValueError("No such person.")
    return facts[field]
