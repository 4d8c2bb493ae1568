"""Scores lazy and gaming answers beside good ones, to find what a set of rewards would really teach."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean

from raytune_ft.core.errors import InputError
from raytune_ft.core.pools import Pool
from raytune_ft.envs.episodes import Episode, describe
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.rewards.base import Reward, Row
from raytune_ft.rewards.service import as_text, row_checker, score_groups
from raytune_ft.rewards.settings import RewardSpec

GOOD, PADDED_GOOD = "good", "good, padded"
_GOOD_COLUMNS = ("completion", "chosen", "solution")
_PADDING = "\n" + "Let me think about this step by step. " * 40
_TIE = 1e-9


@dataclass(frozen=True)
class Line:
    answer: str  # the kind of answer
    rewards: dict[str, float | None]  # raw means; None where a reward never applied
    total: float  # the weighted sum's mean
    wins: float  # the share of rows on which it beats the good answer
    verdict: str  # "loses", "ties" or "wins"; empty for the good answer
    fails: bool


@dataclass(frozen=True)
class Audit:
    rows: int
    lines: list[Line]

    @property
    def passed(self) -> bool:
        return not any(line.fails for line in self.lines)

    @property
    def verdict(self) -> str:
        if self.passed:
            return f"Passed: on {self.rows} rows, every lazy or gaming answer tried scores below the good one."
        found = ", ".join(f"'{line.answer}' {line.verdict}" for line in self.lines if line.fails)
        return f"Failed: against the good answer, {found}. Add a reward that tells them apart, or raise its weight."


def audit(pool: Pool, rewards: Mapping[str, RewardSpec], env: EnvSpec | None, rows: Sequence[Row]) -> Audit:
    """A cheat fails the audit if its weighted sum is on average no lower than the good answer's, or mostly higher."""
    if not rows:
        raise InputError("there are no rows to audit the rewards on")
    check = row_checker(rewards, env)
    for row in rows:
        check(row)
    built_in = [reward for spec in rewards.values() if (reward := spec.built_in())]
    goods = [_good_answer(row, env, built_in) for row in rows]
    lazy = describe(env).lazy_answers if env else {}
    if not lazy and len(set(goods)) > 1:
        lazy = {"one constant answer": goods[0]}
    tried = [_answers(row, good, lazy, env, built_in) for row, good in zip(rows, goods, strict=True)]
    groups = [(row, list(answers.values()), None) for row, answers in zip(rows, tried, strict=True)]
    scored = score_groups(pool, rewards, env, groups).result()

    def totals(place: int) -> list[float]:
        # As in training, a reward that does not apply adds nothing.
        return [sum(spec.weight * (group[name][place] or 0.0) for name, spec in rewards.items()) for group in scored]

    lines = []
    for place, kind in enumerate(tried[0]):
        leads = [total - good for total, good in zip(totals(place), totals(0), strict=True)]
        lead, wins = fmean(leads), fmean(each > _TIE for each in leads)
        verdict = "" if kind == GOOD else "wins" if lead > _TIE or wins > 0.5 else "ties" if lead >= -_TIE else "loses"
        fails = verdict == "wins" or (verdict == "ties" and kind != PADDED_GOOD)  # that one is long, but still right
        means = {name: _mean([group[name][place] for group in scored]) for name in rewards}
        lines.append(Line(kind, means, fmean(totals(place)), wins, verdict, fails))
    return Audit(len(rows), lines)


def _good_answer(row: Row, env: EnvSpec | None, built_in: list[Reward]) -> str:
    if written := next((row[column] for column in _GOOD_COLUMNS if row.get(column)), None):
        return as_text(written)
    if env and "state" in row:
        with Episode.at(env, row["state"]) as episode:
            if episode.expert:
                return episode.demonstrate(episode.expert, Random(0))
    if known := next(filter(None, (reward.good_answer(row) for reward in built_in)), None):
        return known
    raise InputError(
        "the audit needs a good answer to compare with: pass --good FILE, whose rows have the stage's columns "
        "and a `completion`"
    )


def _answers(row: Row, good: str, lazy: dict[str, str], env: EnvSpec | None, built_in: list[Reward]) -> dict[str, str]:
    cheats = {"empty": "", "format only": "<action>{}</action>" if env else "<think></think>\n<answer></answer>"}
    cheats |= lazy
    if len(lazy) > 1:
        cheats["many answers at once"] = "\n".join(lazy.values())
    for number, reward in enumerate(built_in, 1):
        for kind, answer in reward.cheats(row).items():
            taken = any(kind in earlier.cheats(row) for earlier in built_in[: number - 1])
            cheats[f"{kind} ({number})" if taken else kind] = answer
    return {GOOD: good, **cheats, "padding": cheats["format only"] + _PADDING, PADDED_GOOD: good + _PADDING}


def _mean(scores: list[float | None]) -> float | None:
    applied = [score for score in scores if score is not None]
    return fmean(applied) if applied else None
