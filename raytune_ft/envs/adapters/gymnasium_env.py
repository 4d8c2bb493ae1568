"""Any Gymnasium environment, played in text."""

from random import Random
from typing import TYPE_CHECKING, Any

from pydantic import Field, PositiveInt, field_validator

from raytune_ft.core import extras, plugins
from raytune_ft.core.errors import InputError
from raytune_ft.envs.adapters.text import Adapted, Conversation, Outcome, TextOptions
from raytune_ft.envs.interface import Turn

if TYPE_CHECKING:
    from raytune_ft.envs.adapters.spaces import SpaceText

_STEPS_WITHOUT_A_LIMIT = 200


class GymnasiumOptions(TextOptions):
    id: str = Field(min_length=1)  # as gymnasium.make takes it, `module:Name-v0` too
    actions: list[str] | None = None  # names for the actions of a Discrete space, in order
    max_steps: PositiveInt | None = None  # the environment's own limit if left out

    @field_validator("actions")
    @classmethod
    def _can_be_told_apart(cls, names: list[str] | None) -> list[str] | None:
        if names and len({name.strip().lower() for name in names} - {""}) < len(names):
            raise ValueError("every action needs a name of its own")
        return names and [name.strip() for name in names]

    def label(self) -> str:
        return f"Gymnasium's {self.id}"


class Gymnasium(Adapted):
    """An answer without an action takes one fixed action, so that it gains nothing that a valid answer couldn't."""

    Options = GymnasiumOptions

    def __init__(self, options: GymnasiumOptions) -> None:
        extras.require("gymnasium", extra="gymnasium", wanted_for="env: gymnasium")
        self._options = options
        self._env: Any = None

    def open(self, task: str) -> None:
        """Makes the environment, whose arguments can depend on the task."""
        from raytune_ft.envs.adapters.spaces import text_of

        self._env = env = _make(self._options, task)
        self._plain: SpaceText = text_of(env.action_space, self._options.actions)
        has_limit = env.spec is not None and env.spec.max_episode_steps is not None
        self._talk = Conversation(self._options, self._plain, None if has_limit else _STEPS_WITHOUT_A_LIMIT, env=env)
        idle = self._talk.idle_action()
        self._idle = self._plain.first_action() if idle is None else idle

    def reset(self, task: str, seed: int) -> Turn:
        self.open(task)
        return self._talk.begin(Outcome(*self._env.reset(seed=seed)))

    def step(self, answer: str) -> Turn:
        action = self._talk.action(answer)
        observation, reward, terminated, truncated, info = self._env.step(self._idle if action is None else action)
        outcome = Outcome(observation, info, float(reward), bool(terminated or truncated))
        return self._talk.after(outcome, valid=action is not None)

    @property
    def lazy_answers(self) -> dict[str, str]:
        return (self._plain.constant_answers() if self._talk.reads_plainly else {}) | super().lazy_answers

    def stray(self, rng: Random) -> str | None:
        own = super().stray(rng)
        return self._plain.any_answer(rng) if own is None and self._talk.reads_plainly else own

    def close(self) -> None:
        if self._env is not None:
            self._env.close()


def _make(options: GymnasiumOptions, task: str) -> Any:
    import gymnasium

    if options.adapter:
        plugins.load(options.adapter)  # its file may register the environment
    try:
        return gymnasium.make(options.id, options.max_steps, disable_env_checker=True, **options.arguments_for(task))
    except gymnasium.error.Error as error:
        raise InputError(f"Gymnasium could not make '{options.id}': {error}") from error
    except Exception as error:
        raise InputError(f"Gymnasium could not make '{options.id}': {plugins.describe_failure(error)}") from error
