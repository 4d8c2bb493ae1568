"""Lean 4 goals and a next tactic for each, from templates."""

from pathlib import Path
from random import Random

from common import Row, distinct, write_rows

# (hypotheses and goal, tactic)
ALGEBRA = [
    ("⊢ {a} + {b} = {b} + {a}", "exact Nat.add_comm {a} {b}"),
    ("⊢ {a} * {b} = {b} * {a}", "exact Nat.mul_comm {a} {b}"),
    ("⊢ {a} + {b} + {c} = {a} + ({b} + {c})", "exact Nat.add_assoc {a} {b} {c}"),
    ("⊢ {a} * {b} * {c} = {a} * ({b} * {c})", "exact Nat.mul_assoc {a} {b} {c}"),
    ("⊢ {a} * ({b} + {c}) = {a} * {b} + {a} * {c}", "exact Nat.mul_add {a} {b} {c}"),
    ("⊢ {a} ≤ {a} + {b}", "exact Nat.le_add_right {a} {b}"),
    ("⊢ ({a} + {b}) ^ 2 = {a} ^ 2 + 2 * {a} * {b} + {b} ^ 2", "ring"),
    ("⊢ {n} * ({a} + {b}) = {n} * {b} + {n} * {a}", "ring"),
    ("⊢ {a} * 1 + 0 * {b} = {a}", "simp"),
    ("{h} : {a} = {b}\n⊢ {a} + {n} = {b} + {n}", "rw [{h}]"),
    ("{h} : {a} = {b}\n⊢ {b} = {a}", "exact {h}.symm"),
    ("{h} : {a} + {n} ≤ {b}\n⊢ {a} < {b}", "omega"),
    ("{h} : {a} ≤ {b}\n{k} : {b} ≤ {c}\n⊢ {a} ≤ {c}", "exact Nat.le_trans {h} {k}"),
    ("{h} : {a} < {b}\n⊢ {a} ≤ {b}", "exact Nat.le_of_lt {h}"),
]
LOGIC = [
    ("{h} : {a} ∧ {b}\n⊢ {a}", "exact {h}.left"),
    ("{h} : {a} ∧ {b}\n⊢ {b}", "exact {h}.right"),
    ("{h} : {a}\n{k} : {b}\n⊢ {a} ∧ {b}", "exact ⟨{h}, {k}⟩"),
    ("{h} : {a}\n⊢ {a} ∨ {b}", "exact Or.inl {h}"),
    ("{h} : {b}\n⊢ {a} ∨ {b}", "exact Or.inr {h}"),
    ("{h} : {a} → {b}\n{k} : {a}\n⊢ {b}", "exact {h} {k}"),
    ("{h} : {a}\n{k} : ¬{a}\n⊢ {b}", "contradiction"),
    ("{h} : {a} ↔ {b}\n{k} : {b}\n⊢ {a}", "exact {h}.mpr {k}"),
    ("{h} : {a} ∨ {b}\n⊢ {b} ∨ {a}", "cases {h}"),
    ("⊢ {a} ∧ {b} ↔ {b} ∧ {a}", "constructor"),
    ("⊢ {a} → {b} → {a}", "intro h"),
    ("{h} : {a} → {b}\n{k} : {b} → {c}\n⊢ {a} → {c}", "exact fun x => {k} ({h} x)"),
]


def goal(templates: list[tuple[str, str]], letters: str, kind: str, rng: Random) -> Row:
    state, tactic = rng.choice(templates)
    names = dict(zip("abc", rng.sample(letters, 3), strict=True))
    declared = " ".join(sorted(name for slot, name in names.items() if f"{{{slot}}}" in state))
    names |= dict(zip("hk", rng.sample(["h", "h1", "h2", "hx", "hy", "this"], 2), strict=True))
    names["n"] = str(rng.randint(2, 9))
    return {"prompt": f"{declared} : {kind}\n{state.format(**names)}\nTactic:\n", "completion": tactic.format(**names)}


def write(folder: Path, rng: Random) -> None:
    algebra = distinct(lambda: goal(ALGEBRA, "abcmnxyz", "ℕ", rng), 332, key=lambda row: row["prompt"])
    logic = distinct(lambda: goal(LOGIC, "pqrstPQR", "Prop", rng), 182, key=lambda row: row["prompt"])
    write_rows(folder / "tactics/algebra.jsonl", algebra[32:])
    write_rows(folder / "tactics/logic.jsonl", logic[32:])
    write_rows(folder / "tactics/validation.jsonl", rng.sample(algebra[:32] + logic[:32], 64))
