"""A corpus about everyday things, and multiple-choice questions on it, some with worked answers."""

from pathlib import Path
from random import Random

import pyarrow
import pyarrow.parquet
from common import Row, distinct, listed, write_rows
from things import KIND_OF, MEMBERS, TRAITS, a


def document(rng: Random) -> Row:
    name = rng.choice(list(KIND_OF))
    kind = KIND_OF[name]
    kin = rng.sample([other for other in MEMBERS[kind] if other != name], rng.randint(2, 4))
    stranger = rng.choice([other for other in KIND_OF if KIND_OF[other] != kind])
    first, second, third = rng.sample(TRAITS[kind], 3)
    sentences = [
        f"Like any {kind}, it {first} and {second}.",
        f"Others of its kind are the {listed(kin)}.",
        f"It should not be confused with the {stranger}, which is {a(KIND_OF[stranger])}.",
        f"One way to know {a(kind)} is that it {third}.",
        f"The {kin[0]} is {a(kind)} too, so it also {first}.",
    ]
    opening = rng.choice([f"The {name} is {a(kind)}.", f"{a(name).capitalize()} is a kind of {kind}."])
    return {"text": " ".join([opening, *rng.sample(sentences, rng.randint(2, 5))])}


def question(rng: Random) -> Row:
    kind, count = rng.choice(list(MEMBERS)), rng.choice([2, 2, 3, 3, 4])
    if rng.random() < 0.06:
        options = [*rng.sample(MEMBERS[kind], max(count - 1, 2)), "all of the above"]
        why = f"The {listed(options[:-1])} are each {a(kind)}."
        return {"question": f"Which of these is {a(kind)}?", "options": options, "answer": len(options), "why": why}
    kinds = rng.sample([other for other in MEMBERS if other != kind], count - 1)
    kinds.insert(answer := rng.randrange(count), kind)
    options = [rng.choice(MEMBERS[each]) for each in kinds]
    name, wording = options[answer], rng.randrange(3)
    why = " ".join(f"The {option} is {a(KIND_OF[option])}." for option in options)
    if wording == 0:
        text, options, why = f"What is {a(name)}?", [a(each) for each in kinds], f"The {name} is {a(kind)}."
    elif wording == 1:
        trait = rng.choice(TRAITS[kind][:2])
        text, why = f"Which of these {trait}?", f"{why} {a(kind).capitalize()} {trait}."
    else:
        text = f"Which of these is {a(kind)}?"
        if rng.random() < 0.15:  # so that it is not always the right option
            options.append("all of the above")
    return {"question": text, "options": options, "answer": answer + 1, "why": why}


def as_mcq(row: Row, rng: Random) -> Row:
    mcq = {key: row[key] for key in ("question", "options", "answer")}
    if rng.random() < 0.5:
        hundredths = [rng.randint(1, 8) for _ in row["options"][1:]]
        hundredths.insert(row["answer"] - 1, 100 - sum(hundredths))
        mcq["teacher_probs"] = [share / 100 for share in hundredths]
    return mcq


def as_trace(row: Row) -> Row:
    thought = f"{row['why']} That is option {row['answer']}, {row['options'][row['answer'] - 1]}."
    return {
        "question": row["question"],
        "options": row["options"],
        "completion": f"<think>{thought}</think>\n{row['answer']}",
    }


def write(folder: Path, rng: Random) -> None:
    folder /= "knowledge"
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    documents = distinct(lambda: document(rng), 800, key=lambda row: row["text"])
    for part in range(2):
        table = pyarrow.Table.from_pylist(documents[part::2])
        pyarrow.parquet.write_table(table, folder / f"corpus/part-{part}.parquet")
    rows = distinct(lambda: question(rng), 1016, key=lambda row: (row["question"], frozenset(row["options"])))
    rng.shuffle(rows)
    write_rows(folder / "mcq.jsonl", [as_mcq(row, rng) for row in rows[:720]])
    write_rows(folder / "mcq-validation.jsonl", [as_mcq(row, rng) for row in rows[720:816]])
    write_rows(folder / "traces.jsonl", map(as_trace, rows[816:992]))
    write_rows(folder / "traces-validation.jsonl", map(as_trace, rows[992:]))
