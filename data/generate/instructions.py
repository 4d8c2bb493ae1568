"""Small tasks with computed answers: as Alpaca rows of many lengths, and as short preference pairs."""

from collections import Counter
from pathlib import Path
from random import Random

from common import Row, distinct, listed, write_rows
from things import KIND_OF, MEMBERS, TRAITS, a

Task = tuple[str, str, str]  # instruction, input, output
DODGES = [
    "That depends on many things, and it is hard to say for sure.",
    "You could work that out yourself if you tried.",
    "Good question! People have wondered about this for a long time.",
    "I would rather talk about something else.",
]


def sort_words(size: int, rng: Random) -> Task:
    words = rng.sample(list(KIND_OF), size + 2)
    instruction = rng.choice(["Sort these words alphabetically.", "Put the list in alphabetical order."])
    return instruction, ", ".join(words), f"In alphabetical order: {', '.join(sorted(words))}."


def add_up(size: int, rng: Random) -> Task:
    numbers = [rng.randint(2, 60) for _ in range(size + 1)]
    steps = [f"{sum(numbers[:at])} + {numbers[at]} = {sum(numbers[: at + 1])}" for at in range(1, len(numbers))]
    instruction = f"Add up {listed([str(number) for number in numbers])}, one step at a time."
    return instruction, "", "\n".join([*steps, f"The total is {sum(numbers)}."])


def classify(size: int, rng: Random) -> Task:
    names = rng.sample(list(KIND_OF), size)
    instruction = rng.choice(["Say what kind of thing each of these is.", "Classify the following."])
    return instruction, ", ".join(names), " ".join(f"The {name} is {a(KIND_OF[name])}." for name in names)


def describe(size: int, rng: Random) -> Task:
    names = rng.sample(list(KIND_OF), (size + 1) // 2)
    lines = [f"The {name} is {a(KIND_OF[name])}: it {listed(rng.sample(TRAITS[KIND_OF[name]], 2))}." for name in names]
    return f"{rng.choice(['Describe', 'Tell me about'])} the {listed(names)}.", "", "\n".join(lines)


def pick_out(size: int, rng: Random) -> Task:
    names = rng.sample(list(KIND_OF), size + 2)
    kind = KIND_OF[rng.choice(names)]
    found = [name for name in names if name in MEMBERS[kind]]
    return f"Pick out every {kind}.", ", ".join(names), f"The list has {len(found)}: the {listed(found)}."


def make_table(size: int, rng: Random) -> Task:
    stock = {name: rng.randint(2, 90) for name in rng.sample(MEMBERS["fruit"] + MEMBERS["fish"], size)}
    notes = " ".join(f"We {rng.choice(['have', 'counted', 'hold'])} {kg} kg of {name}." for name, kg in stock.items())
    table = ["| item | kg |", "|---|---|", *(f"| {name} | {kg} |" for name, kg in stock.items())]
    return "Turn these notes into a Markdown table.", notes, "\n".join(table)


def summarise_log(size: int, rng: Random) -> Task:
    outcomes = rng.choices(["passed", "failed", "timed out"], [4, 2, 1], k=size + 1)
    log = "\n".join(
        f"Job {number} {outcome} after {rng.randint(2, 59)} s." for number, outcome in enumerate(outcomes, 1)
    )
    counts = [f"{count} {outcome}" for outcome, count in Counter(outcomes).most_common()]
    return "Summarise this log in one sentence.", log, f"Of {len(outcomes)} jobs, {listed(counts)}."


def write_function(size: int, rng: Random) -> Task:
    limit, (words, sign) = rng.randint(2, 99), rng.choice([("above", ">"), ("below", "<")])
    verb, wrap = rng.choice([("sums", "sum"), ("counts", "len"), ("sorts", "sorted")])
    code = f"def {verb}_{words}(numbers):\n    return {wrap}([n for n in numbers if n {sign} {limit}])"
    return f"Write a Python function that {verb} the numbers {words} {limit} in a list.", "", f"```python\n{code}\n```"


TASKS = [sort_words, add_up, classify, describe, pick_out, make_table, summarise_log, write_function]


def alpaca_row(rng: Random) -> Row:
    size = min(24, 1 + int(rng.lognormvariate(1.3, 0.9)))  # most rows are short and a few are long, as in real sets
    return dict(zip(("instruction", "input", "output"), rng.choice(TASKS)(size, rng), strict=True))


def pair(rng: Random) -> Row:
    task, size = rng.choice(TASKS[:5]), rng.randint(1, 2)
    instruction, given, output = task(size, rng)
    rejected = output
    while rejected == output:  # a dodge, or the answer to another question of the kind
        rejected = rng.choice(DODGES) if rng.random() < 0.5 else task(size, rng)[2]
    question = f"{instruction} {given}".strip()
    return {"prompt": f"Question: {question}\nAnswer:\n", "chosen": output, "rejected": rejected}


def write(folder: Path, rng: Random) -> None:
    rows = distinct(lambda: alpaca_row(rng), 400, key=lambda row: (row["instruction"], row["input"]))
    write_rows(folder / "instructions.jsonl", rows)
    pairs = distinct(lambda: pair(rng), 352, key=lambda row: row["prompt"])
    write_rows(folder / "orpo/pairs.jsonl", pairs[32:])
    write_rows(folder / "orpo/pairs-validation.jsonl", pairs[:32])
