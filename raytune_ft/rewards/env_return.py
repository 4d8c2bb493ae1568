"""Judges an action by what follows from it, replayed from the row's state."""

from random import Random
from typing import ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from raytune_ft.core.errors import InputError
from raytune_ft.envs.episodes import Episode, State, describe, map_at_once
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.rewards.base import Group, Reward, Row

_USUAL_LOOKAHEAD = 3
_INVALID = {"outlook": -8.0, "reward": -40.0}  # below the worst that a rover's action can get
_INVALID_MARGIN = 1.0


class EnvReturn(Reward):
    needs_env: ClassVar[bool] = True

    measure: Literal["outlook", "reward"] = "outlook"  # an environment without an outlook is measured by rewards
    hold: PositiveInt = 1  # steps for which the action is repeated
    lookahead: NonNegativeInt | None = None  # steps that the expert then plays; by default none after an outlook
    invalid: float | None = None  # the most that an answer without a valid action gets

    def score(self, group: Group) -> list[float]:
        env, answers = group.env, list(dict.fromkeys(group.completions))
        assert env is not None
        judged = map_at_once(lambda answer: self._judge(env, group.row["state"], answer), answers, env.concurrency)
        values = {answer: value for answer, (valid, value) in zip(answers, judged, strict=True) if valid}
        ceilings = [value - _INVALID_MARGIN if valid else value for valid, value in judged]
        return [values.get(answer, min(ceilings)) for answer in group.completions]

    def check(self, row: Row, env: EnvSpec | None) -> None:
        assert env is not None
        check_state(row, env)
        if self.lookahead and describe(env).expert is None:
            raise InputError(f"lookahead needs a scripted driver to play on, and {env.use} has none")

    def _judge(self, env: EnvSpec, state: State, answer: str) -> tuple[bool, float]:
        with Episode.at(env, state) as episode:
            outlook = episode.turn.outlook if self.measure == "outlook" else None
            rewards_before = episode.total_reward
            if not episode.step(answer).valid:
                usual = _INVALID["reward" if outlook is None else "outlook"]
                return False, usual if self.invalid is None else self.invalid
            usual_lookahead = _USUAL_LOOKAHEAD if outlook is None else 0
            lookahead, expert = usual_lookahead if self.lookahead is None else self.lookahead, episode.expert
            rng = Random(state["seed"])  # the same luck for every answer
            for step in range(1, self.hold + (lookahead if expert else 0)):
                if episode.turn.done:
                    break
                episode.step(episode.demonstrate(expert, rng) if expert and step >= self.hold else answer)
            if outlook is None:
                return True, episode.total_reward - rewards_before
            if episode.turn.outlook is None:
                raise InputError(f"{env.use} gives an outlook on some turns only; give it on all, the last too")
            return True, episode.turn.outlook - outlook


def check_state(row: Row, env: EnvSpec) -> None:
    try:
        state = TypeAdapter(State).validate_python(row.get("state"), strict=True)
    except ValidationError:
        shape = '{"task": "easy", "seed": 0, "answers": []}'
        raise InputError(f"rows need a 'state' column such as {shape}, which rows made by `env:` have") from None
    if state["task"] not in (tasks := describe(env).tasks):
        raise InputError(f"the state's task '{state['task']}' is not among {', '.join(tasks)}")
