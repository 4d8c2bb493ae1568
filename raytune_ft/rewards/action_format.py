"""1 for a valid action, fading to 0 as the answer grows; 0 for anything else."""

from typing import Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from raytune_ft.core.threads import map_at_once
from raytune_ft.envs.episodes import Episode
from raytune_ft.envs.rover.actions import parse_action
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.rewards.base import Group, Reward, Row
from raytune_ft.rewards.env_return import check_state


class ActionFormat(Reward):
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
        if env is not None and env.use != "rover":
            check_state(row, env)


def _is_valid(answer: str, group: Group) -> bool:
    if group.env is None or group.env.use == "rover":
        return parse_action(answer) is not None
    with Episode.at(group.env, group.row["state"]) as episode:
        return bool(episode.step(answer).valid)
