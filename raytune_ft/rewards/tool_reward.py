"""The score that a tool class gives to its own conversation, from `get_reward()`."""

import math

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.rewards.base import Group, Reward
from raytune_ft.rollouts.trajectory import CONVERSATION


class ToolReward(Reward):
    def score(self, group: Group) -> list[float | None]:
        if CONVERSATION not in group.row or group.row[CONVERSATION].state is None:
            raise InputError("tool_reward needs a class with `get_reward` among the `tools`")
        reward = group.row[CONVERSATION].own_reward
        if reward is not None and not math.isfinite(reward):
            raise RunError(f"get_reward returned {reward}; a score is a finite number, or None")
        return [reward] * len(group.completions)
