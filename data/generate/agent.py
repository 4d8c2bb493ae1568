"""A staff database, questions about it, and conversations of a hasty assistant who looks things up."""

import sqlite3
from contextlib import closing
from pathlib import Path
from random import Random

from common import Row, write_rows

NAMES = """
Aaron Adam Alan Albert Alex Alice Amy Andrew Angela Anna Arthur Barbara Ben Betty Bill Bob Brian Bruce Carl Carlos Carol
Charles Chris Claire Clara Colin Craig Daniel Dave Dean Dennis Diana Donald Doug Edward Elena Ellen Emily Emma Eric Eva
Felix Frank Fred Gary George Gordon Grace Greg Hannah Harold Harry Helen Henry Howard Hugo Ian Isaac Ivan Jack Jacob
James Jane Janet Jason Jean Jeff Jerry Jim Joan Joe John Jose Juan Julia Karen Karl Kate Keith Kelly Kevin Kim Larry
Laura Leo Lily Linda Lisa Louis Lucy Luke Marco Maria Mark Martin Mary Max Maya Mike Nancy Neil Nick Noah Oliver Oscar
Patrick Paul Pedro Peter Philip Rachel Ralph Ray Rick Robin Roger Rosa Roy Ruth Ryan Sally Sam Sara Scott Sean Simon
Steve Susan Ted Tim Tina Tom Tony Victor Walter Wayne
"""
FIELDS = {
    "city": "Berlin Boston Cairo Chicago Dublin Lima London Madrid Paris Rome Sydney Tokyo",
    "team": "design finance legal marketing payroll research sales security shipping support testing training",
}
QUESTIONS = {
    "city": ("Which city is {} in?", "Where does {} work?"),
    "team": ("Which team is {} on?", "Name the team of {}."),
}
# Of four conversations, one is about a person. Three are about a boss, and two of those stop at the boss's name.
WARM_UP = ["own", "hasty", "careful", "hasty"]


def write(folder: Path, rng: Random) -> None:
    names = NAMES.split()
    rng.shuffle(names)
    staff = {name: {field: rng.choice(values.split()) for field, values in FIELDS.items()} for name in names}
    for name, facts in staff.items():
        facts["boss"] = rng.choice([other for other in names if other != name])

    def question(name: str, of_boss: bool) -> tuple[str, Row]:
        field = rng.choice(list(FIELDS))
        asked = rng.choice(QUESTIONS[field]).format(f"{name}'s boss" if of_boss else name)
        return field, {"prompt": asked, "answer": staff[staff[name]["boss"] if of_boss else name][field]}

    def conversation(name: str, kind: str) -> Row:
        field, row = question(name, of_boss=kind != "own")
        messages = [{"role": "user", "content": row["prompt"]}]
        for wanted in {"own": [field], "hasty": ["boss"], "careful": ["boss", field]}[kind]:
            function = {"name": "lookup", "arguments": {"person": name, "field": wanted}}
            name = staff[name][wanted]
            messages.append(
                {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
            )
            messages.append({"role": "tool", "name": "lookup", "content": name})
        return {"messages": [*messages, {"role": "assistant", "content": name}]}

    def questions(people: list[str]) -> list[Row]:
        return [question(name, of_boss=place % 5 > 0)[1] for place, name in enumerate(people)]

    write_rows(folder / "agent/warmup.jsonl", map(conversation, names[:40] + names[1:40] + names[:1], WARM_UP * 20))
    write_rows(folder / "agent/questions.jsonl", questions(names[40:80]))
    write_rows(folder / "agent/questions-validation.jsonl", questions(names[80:120]))
    (file := folder / "agent/staff.db").unlink(missing_ok=True)
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("CREATE TABLE staff (name TEXT, city TEXT, team TEXT, boss TEXT)")
        database.executemany(
            "INSERT INTO staff VALUES (?, ?, ?, ?)", [(name, *staff[name].values()) for name in sorted(staff)]
        )
