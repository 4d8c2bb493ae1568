"""Fine-tune a language model on Ray from one job file. What `__all__` lists is public; all else is private."""

from typing import TYPE_CHECKING, Any

from raytune_ft.api import check, compare, evaluate, predict, run, status, sweep
from raytune_ft.core.errors import InputError, RunError
from raytune_ft.envs.interface import Environment, EnvOptions, Replay, Turn
from raytune_ft.rewards.base import Group, Reward
from raytune_ft.stage.base import Stage, StageContext

if TYPE_CHECKING:
    from raytune_ft.speed.checks import FastPath

__all__ = [
    "EnvOptions",
    "Environment",
    "Group",
    "InputError",
    "Replay",
    "Reward",
    "RunError",
    "Stage",
    "StageContext",
    "Turn",
    "accelerate",
    "check",
    "compare",
    "evaluate",
    "predict",
    "run",
    "status",
    "sweep",
]


def accelerate(trainer: Any) -> "FastPath":
    """Makes a TRL or Transformers trainer compute the same update with less work. Call it before `train()`.

    Only this trainer and its models change. Where the result could differ, nothing changes, and `reason` says why.
    """
    from raytune_ft.speed import accelerate as fast_path  # imports torch and TRL, which the command line must not

    return fast_path.accelerate(trainer)
