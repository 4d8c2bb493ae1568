"""The rewards that ask an environment: for an action's return, for its validity, and for the episode's score."""

from collections.abc import Callable
from random import Random
from typing import ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, TypeAdapter, ValidationError, model_validator

from raytune_ft.core.errors import InputError
from raytune_ft.core.settings import error_at
from raytune_ft.core.threads import map_at_once
from raytune_ft.envs.episodes import MAX_EPISODE_STEPS, Episode, State, describe
from raytune_ft.envs.settings import EnvSpec, default_environment
from raytune_ft.rewards.base import Group, Reward, Row

_USUAL_LOOKAHEAD = 3
_INVALID = {"outlook": -8.0, "reward": -40.0, "score": -0.1}
_INVALID_MARGIN = {"outlook": 1.0, "reward": 1.0, "score": 0.05}


class EnvReturn(Reward):
    """Judges an action by what follows from it, replayed from the row's state."""

    needs_env: ClassVar[bool] = True

    measure: Literal["outlook", "reward", "score"] = "outlook"  # without an outlook, that one goes by rewards
    hold: PositiveInt = 1  # steps for which the action is repeated
    lookahead: NonNegativeInt | None = None  # steps that the expert then plays; by default none after an outlook
    invalid: float | None = None  # the most that an answer without a valid action gets

    @model_validator(mode="after")
    def _plays_to_the_end(self) -> Self:
        if self.measure == "score" and self.lookahead is not None:
            raise error_at("lookahead", "with `measure: score` the expert plays on to the episode's end")
        return self

    def score(self, group: Group) -> list[float]:
        env, state, answers = group.env, group.row["state"], list(dict.fromkeys(group.completions))
        assert env is not None
        usual = _experts_score(env, state) if self.measure == "score" else 0.0
        judged = map_at_once(lambda answer: self._judge(env, state, answer), answers, env.concurrency)
        values = {answer: value - usual for answer, (valid, value) in zip(answers, judged, strict=True) if valid}
        ceilings = [value - usual - _INVALID_MARGIN[self.measure] if valid else value for valid, value in judged]
        return [values.get(answer, min(ceilings)) for answer in group.completions]

    def check(self, row: Row, env: EnvSpec | None) -> None:
        assert env is not None
        check_state(row, env)
        if (self.lookahead or self.measure == "score") and describe(env).expert is None:
            option = "lookahead" if self.lookahead else "`measure: score`"
            raise InputError(f"{option} needs a scripted driver to play on, and {env.name} has none")

    def _judge(self, env: EnvSpec, state: State, answer: str) -> tuple[bool, float]:
        with Episode.at(env, state) as episode:
            outlook, rewards_before = episode.turn.outlook, episode.total_reward
            measure = "reward" if self.measure == "outlook" and outlook is None else self.measure
            if not episode.step(answer).valid:
                return False, _INVALID[measure] if self.invalid is None else self.invalid
            for _ in range(self.hold - 1):
                if not episode.turn.done:
                    episode.step(answer)
            usual_lookahead = {"outlook": 0, "reward": _USUAL_LOOKAHEAD, "score": MAX_EPISODE_STEPS}[measure]
            _play_on(episode, usual_lookahead if self.lookahead is None else self.lookahead)
            if measure == "score":
                return True, episode.score
            if measure == "reward":
                return True, episode.total_reward - rewards_before
            if outlook is None or episode.turn.outlook is None:
                raise InputError(f"{env.name} gives an outlook on some turns only; give it on all, the last too")
            return True, episode.turn.outlook - outlook


def _play_on(episode: Episode, steps: int) -> None:
    rng, expert = Random(episode.seed), episode.expert  # the same luck for every answer
    for _ in range(steps):
        if expert is None or episode.turn.done:
            return
        episode.step(episode.demonstrate(expert, rng))


def _experts_score(env: EnvSpec, state: State) -> float:
    with Episode.at(env, state) as episode:
        _play_on(episode, MAX_EPISODE_STEPS)
        return episode.score


class ActionFormat(Reward):
    """1 for a valid action, fading to 0 as the answer grows; 0 for anything else."""

    free_tokens: NonNegativeInt = 80
    zero_at: PositiveInt = 280

    @model_validator(mode="after")
    def _fades(self) -> Self:
        if self.zero_at <= self.free_tokens:
            raise ValueError("zero_at should be above free_tokens")
        return self

    def score(self, group: Group) -> list[float]:
        distinct, at_once = list(dict.fromkeys(group.completions)), group.env.concurrency if group.env else 1
        valid = dict(
            zip(distinct, map_at_once(lambda answer: _is_valid(answer, group), distinct, at_once), strict=True)
        )
        return [
            valid[answer] * min(1.0, max(0.0, (self.zero_at - tokens) / (self.zero_at - self.free_tokens)))
            for answer, tokens in zip(group.completions, group.token_counts(), strict=True)
        ]

    def check(self, row: Row, env: EnvSpec | None) -> None:
        if env is not None and not _stateless_check(env):
            check_state(row, env)


def _stateless_check(env: EnvSpec) -> Callable[[str], bool] | None:
    return getattr(env.checked, "is_valid", None) or getattr(env.load(), "is_valid", None)


def _is_valid(answer: str, group: Group) -> bool:
    env = group.env or EnvSpec(use=default_environment())
    if in_any_state := _stateless_check(env):
        return bool(in_any_state(answer))
    with Episode.at(env, group.row["state"]) as episode:
        return bool(episode.step(answer).valid)


class EpisodeScore(Reward):
    """The score of the episode that an answer was a step of."""

    needs_env: ClassVar[bool] = True

    def score(self, group: Group) -> list[float]:
        return [float(group.row["episode"]["score"])] * len(group.completions)

    def check(self, row: Row, env: EnvSpec | None) -> None:
        episode = row.get("episode")
        if not isinstance(episode, dict) or not isinstance(episode.get("score"), int | float):
            raise InputError(
                "rows need an 'episode' column with its 'score', which a stage with `whole_episodes` gives"
            )


def check_state(row: Row, env: EnvSpec) -> None:
    try:
        state = TypeAdapter(State).validate_python(row.get("state"), strict=True)
    except ValidationError:
        shape = '{"task": "easy", "seed": 0, "answers": []}'
        raise InputError(f"rows need a 'state' column such as {shape}, which rows made by `env:` have") from None
    if state["task"] not in (tasks := describe(env).tasks):
        raise InputError(f"the state's task '{state['task']}' is not among {', '.join(tasks)}")
