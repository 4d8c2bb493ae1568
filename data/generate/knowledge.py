"""A corpus about everyday things, and multiple-choice questions on it, some with worked answers."""

from pathlib import Path
from random import Random

import pyarrow
import pyarrow.parquet
from common import Row, distinct, listed, write_rows
from things import KIND_OF, MEMBERS, TRAITS, a

# In 40 steps a 135M model doesn't learn to find an option's number in a shuffled list. These lists end in "none of the
# above", so they keep their order, and it can learn which number goes with which kind of thing.
FIXED_LISTS = [["bird", "fruit", "tool"], ["vehicle", "fish", "garment"], ["piece of furniture", "musical instrument"]]
WORDINGS = [
    "What kind of thing is {}?",
    "What sort of thing is {}?",
    "How would you classify {}?",
    "Which word describes {}?",
    "Which group takes in {}?",
    "What do we call something like {}?",
    "Choose the category for {}.",
    "Name the class of {}.",
    "What best describes {}?",
    "Under which heading would you list {}?",
    "Say what {} is.",
    "What is {} an example of?",
]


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
    return from_a_fixed_list(rng) if rng.random() < 0.8 else with_its_own_options(rng)


def from_a_fixed_list(rng: Random) -> Row:
    kinds = rng.choice(FIXED_LISTS)
    kind = rng.choice(kinds if rng.random() < 0.96 else list(MEMBERS))
    name = rng.choice(MEMBERS[kind])
    return {
        "question": rng.choice(WORDINGS).format(a(name)),
        "options": [*map(a, kinds), "none of the above"],
        "answer": 1 + (kinds.index(kind) if kind in kinds else len(kinds)),
        "why": f"The {name} is {a(kind)}: it {rng.choice(TRAITS[kind])}.",
    }


def with_its_own_options(rng: Random) -> Row:
    kind, count = rng.choice(list(MEMBERS)), rng.choice([2, 2, 3, 3, 4])
    if rng.random() < 0.1:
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
