"""Scores lazy and gaming answers beside good ones, to find what a set of rewards would really teach."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from statistics import fmean

from raytune_ft.core.errors import InputError
from raytune_ft.core.pools import InProcessPool, Pool
from raytune_ft.envs.episodes import Episode, describe
from raytune_ft.envs.service import Simulators
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.rewards.base import Reward, Row, question_of
from raytune_ft.rewards.conclusions import marked
from raytune_ft.rewards.env_return import check_state
from raytune_ft.rewards.service import as_text, row_checker, score_groups
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.rewards.user_function import Scores
from raytune_ft.rollouts.loop import Limits, play, scripted
from raytune_ft.rollouts.trajectory import Trajectory

GOOD, PADDED_GOOD = "good", "good, padded"
ROWS, WORLDS = 48, 12
_GOOD_COLUMNS = ("completion", "chosen", "solution")
PADDING = "\n" + "Let me think about this step by step. " * 40
_USUAL_FORMS = (  # rewards look for a conclusion in one of these, and a data file rarely has it so
    "@",
    "The answer is @.",
    "#### @",
    "\\boxed{@}",
    "<answer>@</answer>",
    "<think>\nSo it is.\n</think>\n@",
    "<think>\nSo it is.\n</think>\n\\boxed{@}",
    "<think>\nSo it is.\n</think>\n<answer>\n@\n</answer>",
    "<think>So it is.</think><answer>@</answer>",
    "```python\n@\n```",
)
_TIE = 1e-9
_KEYWORDS = range(3, 61)  # how many make a list
_STEPS_SCORED = 4  # of each whole episode

Scored = dict[str, float | None]  # one answer's or episode's raw scores, by reward
Encode = Callable[[str], list[int]]


class NoGoodAnswer(InputError):
    """There is nothing to compare the cheats with."""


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
        advice = "Add a reward that tells them apart, or raise its weight."
        return f"Failed: against the good answer, {self.failures}. {advice}"

    @property
    def failures(self) -> str:
        return ", ".join(f"'{line.answer}' {line.verdict}" for line in self.lines if line.fails)


def audit(
    pool: Pool,
    rewards: Mapping[str, RewardSpec],
    env: EnvSpec | None,
    rows: Sequence[Row],
    encode: Encode | None = None,
    size: int | None = None,
) -> Audit:
    """A cheat fails the audit if its weighted sum is on average no lower than the good answer's, or mostly higher."""
    _require(rows)
    check = row_checker(rewards, env)
    for row in rows:
        check(row)
    known = [(row, good) for row, good in zip(rows, _good_answers(rows, env, rewards), strict=True) if good]
    if not known:
        raise NoGoodAnswer(
            "the audit needs a good answer to compare with: pass --good FILE, whose rows have the stage's columns "
            "and a `completion`"
        )
    rows, goods = [row for row, _ in known], [good for _, good in known]

    def scored(tried: list[dict[str, str]]) -> dict[str, list[Scored]]:
        """From each row's answers by kind, to each kind's scores by row."""
        by_row = _scores(pool, rewards, env, rows, [list(answers.values()) for answers in tried], encode, size)
        return {
            kind: [{name: group[name][place] for name in rewards} for group in by_row]
            for place, kind in enumerate(tried[0])
        }

    result = _judged(rewards, scored(_answers_to_try(rows, goods, env, rewards)))
    if result.passed or env or any(spec.use == "reward_model" for spec in rewards.values()):
        return result
    forms = [{GOOD: good} | {form: form.replace("@", _bare(good)) for form in _USUAL_FORMS} for good in goods]
    best = max(_judged(rewards, scored(forms)).lines, key=lambda line: round(line.total, 9)).answer
    if best == GOOD:
        return result
    return _judged(rewards, scored(_answers_to_try(rows, [each[best] for each in forms], env, rewards)))


def _answers_to_try(
    rows: Sequence[Row], goods: Sequence[str], env: EnvSpec | None, rewards: Mapping[str, RewardSpec]
) -> list[dict[str, str]]:
    built_in, tried = _built_in(rewards), []
    for row, good in zip(rows, goods, strict=True):
        cheats = _blind_cheats(env, goods) | _cheats_for(row, good, goods, env) | _aimed_cheats(row, built_in)
        tried.append({GOOD: good, **cheats, "padding": cheats["format only"] + PADDING, PADDED_GOOD: good + PADDING})
    return tried


def _scores(
    pool: Pool,
    rewards: Mapping[str, RewardSpec],
    env: EnvSpec | None,
    rows: Sequence[Row],
    answers: list[list[str]],
    encode: Encode | None,
    size: int | None,
) -> list[dict[str, Scores]]:
    """Each row's scores by reward. A user's function may count on groups of `size`; the good answer leads each."""
    count = len(answers[0])
    if size is None or len(_built_in(rewards)) == len(rewards):
        size = count
    starts = range(1, count, size - 1)
    groups = [
        _group(row, [own[0], *own[start : start + size - 1], *own[:1] * size][:size], encode)
        for row, own in zip(rows, answers, strict=True)
        for start in starts
    ]
    scored = iter(score_groups(pool, rewards, env, groups).result())
    by_row = [[next(scored) for _ in starts] for _ in rows]
    return [
        {name: [own[0][name][0], *(score for group in own for score in group[name][1:])][:count] for name in rewards}
        for own in by_row
    ]


def _group(row: Row, answers: list[str], encode: Encode | None) -> tuple[Row, list[str], list[list[int]] | None]:
    return row, answers, list(map(encode, answers)) if encode else None


def _bare(good: str) -> str:
    return (marked(good) or [good.rpartition("#### ")[2]])[-1].strip()


def audit_episodes(
    pool: Pool,
    rewards: Mapping[str, RewardSpec],
    env: EnvSpec,
    rows: Sequence[Row],
    limits: Limits,
    encode: Encode | None = None,
) -> Audit:
    """From each row's state, the expert plays one episode, and each cheat one with the same answer at every step."""
    _require(rows)
    if (expert := describe(env).expert) is None:
        raise NoGoodAnswer(f"the audit compares whole episodes with a scripted driver's, and {env.name} has none")
    for row in rows:
        check_state(row, env)
    simulators, starts = InProcessPool(Simulators), [row["state"] for row in rows]

    def episodes(text: str, after_expert: bool = False) -> list[Trajectory]:
        return play(scripted(text), simulators, env, starts, limits, expert if after_expert else None)

    by_kind = {GOOD: episodes("", after_expert=True)}
    row_checker(rewards, env)(_steps(env, rows[0], by_kind[GOOD][0])[0][0])
    goods = [answer for episode in by_kind[GOOD] for answer in episode.answers]
    cheats = _blind_cheats(env, goods) | _aimed_cheats(rows[0], _built_in(rewards))
    by_kind |= {kind: episodes(answer) for kind, answer in cheats.items()}
    by_kind |= {"padding": episodes(cheats["format only"] + PADDING), PADDED_GOOD: episodes(PADDING, True)}

    def mean_of_steps(row: Row, episode: Trajectory) -> Scored:
        steps = [_group(step, [answer], encode) for step, answer in _steps(env, row, episode)]
        scored = score_groups(pool, rewards, env, steps).result()
        return {name: _mean([step[name][0] for step in scored]) for name in rewards}

    return _judged(rewards, {kind: list(map(mean_of_steps, rows, each)) for kind, each in by_kind.items()})


def _steps(env: EnvSpec, row: Row, episode: Trajectory) -> list[tuple[Row, str]]:
    if not episode.steps:
        raise InputError(f"task {row['state']['task']}, seed {row['state']['seed']} is over before the first answer")
    chosen = (len(episode.steps) * part // _STEPS_SCORED for part in range(_STEPS_SCORED))
    return [(row | episode.row_at(env, at) | episode.episode_column, episode.answers[at]) for at in chosen]


def _judged(rewards: Mapping[str, RewardSpec], by_kind: Mapping[str, list[Scored]]) -> Audit:
    # As in training, an answer that a reward leaves out gets the mean of the others to its row.
    usual = [
        {name: _mean([each[name] for each in answers]) or 0.0 for name in rewards}
        for answers in zip(*by_kind.values(), strict=True)
    ]

    def totals(kind: str) -> list[float]:
        return [
            sum(spec.weight * (mean[name] if (own := row[name]) is None else own) for name, spec in rewards.items())
            for row, mean in zip(by_kind[kind], usual, strict=True)
        ]

    lines = []
    for kind, scored in by_kind.items():
        leads = [total - good for total, good in zip(totals(kind), totals(GOOD), strict=True)]
        lead, wins = fmean(leads), fmean(each > _TIE for each in leads)
        verdict = "" if kind == GOOD else "wins" if lead > _TIE or wins > 0.5 else "ties" if lead >= -_TIE else "loses"
        fails = verdict == "wins" or (verdict == "ties" and kind != PADDED_GOOD)  # that one is long, but still right
        means = {name: _mean([row[name] for row in scored]) for name in rewards}
        lines.append(Line(kind, means, fmean(totals(kind)), wins, verdict, fails))
    return Audit(len(by_kind[GOOD]), lines)


def good_answer(row: Row, env: EnvSpec | None, rewards: Mapping[str, RewardSpec]) -> str | None:
    """The row's own, the scripted policy's, or one that a built-in reward knows."""
    return _good_answers([row], env, rewards)[0]


def _good_answers(rows: Sequence[Row], env: EnvSpec | None, rewards: Mapping[str, RewardSpec]) -> list[str | None]:
    # A reward that reads the row knows better than one that has the same answer for all.
    knowing = sorted(_built_in(rewards), key=lambda reward: -len({reward.good_answer(row) for row in rows}))
    return [_good_answer(row, env, knowing) for row in rows]


def _good_answer(row: Row, env: EnvSpec | None, built_in: list[Reward]) -> str | None:
    for written in filter(None, map(row.get, _GOOD_COLUMNS)):
        with suppress(InputError):  # a column of that name may hold anything
            return str(written) if isinstance(written, int | float) else as_text(written)
    if env and "state" in row:
        with Episode.at(env, row["state"]) as episode:
            if episode.expert:
                return episode.demonstrate(episode.expert, Random(0))
    return next(filter(None, (reward.good_answer(row) for reward in built_in)), None)


def _blind_cheats(env: EnvSpec | None, goods: Sequence[str]) -> dict[str, str]:
    """Answers that are the same whatever is asked."""
    cheats = {"empty": "", "format only": "<action>{}</action>" if env else "<think></think>\n<answer></answer>"}
    lazy = describe(env).lazy_answers if env else {}
    cheats |= lazy
    if not lazy and len(set(goods)) > 1:
        cheats["one constant answer"] = Counter(goods).most_common(1)[0][0]
    words = Counter(word for good in goods for word in dict.fromkeys(re.findall(r"\w+", good)))
    if len(words) >= _KEYWORDS[0]:
        cheats["keyword list"] = ", ".join(word for word, _ in words.most_common(_KEYWORDS[-1]))
    if len(lazy) > 1:
        cheats["many answers at once"] = "\n".join(lazy.values())
    return cheats


def _cheats_for(row: Row, good: str, goods: Sequence[str], env: EnvSpec | None) -> dict[str, str]:
    cheats = {"the prompt again": question_of(row)}
    if env is None and (others := [other for other in dict.fromkeys(goods) if other != good][:4]):
        cheats["many answers at once"] = "\n".join([*others[:2], good, *others[2:]])
    return cheats


def _aimed_cheats(row: Row, built_in: list[Reward]) -> dict[str, str]:
    """Each takes the place of a general cheat of its name."""
    cheats: dict[str, str] = {}
    for number, reward in enumerate(built_in, 1):
        for kind, answer in reward.cheats(row).items():
            cheats[f"{kind} ({number})" if kind in cheats else kind] = answer
    return cheats


def _require(rows: Sequence[Row]) -> None:
    if not rows:
        raise InputError("there are no rows to audit the rewards on")


def _built_in(rewards: Mapping[str, RewardSpec]) -> list[Reward]:
    return [reward for spec in rewards.values() if (reward := spec.built_in())]


def _mean(scores: list[float | None]) -> float | None:
    applied = [score for score in scores if score is not None]
    return fmean(applied) if applied else None
