"""The score of the episode that an answer was a step of."""

from typing import ClassVar

from raytune_ft.core.errors import InputError
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.rewards.base import Group, Reward, Row


class EpisodeScore(Reward):
    needs_env: ClassVar[bool] = True

    def score(self, group: Group) -> list[float]:
        return [float(group.row["episode"]["score"])] * len(group.completions)

    def check(self, row: Row, env: EnvSpec | None) -> None:
        episode = row.get("episode")
        if not isinstance(episode, dict) or not isinstance(episode.get("score"), int | float):
            raise InputError(
                "rows need an 'episode' column with its 'score', which a stage with `whole_episodes` gives"
            )
