"""The text side of an outside environment: observations become prompts, and answers become actions."""

import inspect
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from pydantic import ValidationInfo, field_validator

from raytune_ft.core import plugins
from raytune_ft.core.answers import after_thinking
from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.settings import error_at, job_folder
from raytune_ft.envs.interface import EnvOptions, Messages, Replay, Turn

_ADAPTER_METHODS = ("prompt", "action", "demonstrate", "stray", "outlook", "arrived", "situation", "draw")


class TextOptions(EnvOptions):
    adapter: str | None = None  # file.py:Class
    instructions: str = ""  # opens the system message
    arguments: dict[str, Any] = {}  # noqa: RUF012  for gymnasium.make, or for the server's reset
    task_argument: str | None = None  # the argument that carries each of `tasks`
    idle_action: Any = None  # taken in place of an answer that holds no action

    @field_validator("adapter")
    @classmethod
    def _found(cls, name: str | None, info: ValidationInfo) -> str | None:
        return name if name is None else plugins.resolve(name, job_folder(info))

    def by_content(self) -> dict[str, str]:
        return {"adapter": plugins.fingerprint(self.adapter)} if self.adapter else {}

    def check_tasks(self, tasks: list[str] | None) -> None:
        if bool(tasks) != bool(self.task_argument):
            message = "tasks and task_argument go together: each task's name is passed as that argument"
            raise error_at("tasks" if tasks else "task_argument", message)

    def arguments_for(self, task: str) -> dict[str, Any]:
        return self.arguments | ({self.task_argument: task} if self.task_argument else {})


@dataclass(frozen=True)
class Outcome:
    observation: Any
    info: dict[str, Any] = field(default_factory=dict)
    reward: float = 0.0
    done: bool = False


class PlainText(ABC):
    """How an environment is spoken to wherever the user's adapter doesn't say."""

    @abstractmethod
    def show(self, observation: Any) -> str: ...

    @abstractmethod
    def how_to_answer(self) -> str: ...

    @abstractmethod
    def read(self, answer: str) -> Any:
        """The answer's action, or None."""

    @abstractmethod
    def accept(self, action: Any) -> Any:
        """The action as the environment takes it. Raises ValueError if it is not one."""


class Conversation:
    """One episode's text. The user's adapter is made anew for it, and so may remember what it has seen."""

    def __init__(self, options: TextOptions, plain: PlainText, max_steps: int | None, **offered: Any) -> None:
        self._options, self._plain, self._max_steps, self._steps = options, plain, max_steps, 0
        self.adapter: Any = _make_adapter(options.adapter, offered) if options.adapter else None
        self.reads_plainly = not hasattr(self.adapter, "action")

    def begin(self, outcome: Outcome) -> Turn:
        return self._turn(replace(outcome, reward=0.0), valid=True)

    def action(self, answer: str) -> Any:
        if self.reads_plainly:
            return self._plain.read(answer)
        action = self._ask("action", answer)
        try:
            return None if action is None else self._plain.accept(action)
        except ValueError as error:
            raise RunError(
                f"{self._options.adapter} made {action!r:.80} of the answer {answer!r:.80}, which {error}; "
                "for an answer without an action it should return None"
            ) from None

    def idle_action(self) -> Any:
        try:
            return None if self._options.idle_action is None else self._plain.accept(self._options.idle_action)
        except ValueError as error:
            raise InputError(f"idle_action {self._options.idle_action!r:.80} {error}") from None

    def after(self, outcome: Outcome, valid: bool) -> Turn:
        self._steps += 1
        return self._turn(outcome, valid)

    def after_nothing(self, reward: float) -> Turn:
        """For a step in which the environment was not asked."""
        self._steps += 1
        return replace(self._last_turn, reward=reward, done=self._steps == self._max_steps, valid=False)

    def demonstrate(self, rng: Random) -> str:
        return self._ask("demonstrate", self._last.observation, self._last.info, rng)

    def snapshot(self) -> Any:
        return self._ask("snapshot", self._last.observation, self._last.info, default=self._last.observation)

    def _turn(self, outcome: Outcome, valid: bool) -> Turn:
        seen = outcome.observation, outcome.info
        self._last = outcome
        self._last_turn = Turn(
            prompt=self._prompt(outcome),
            reward=outcome.reward,
            done=outcome.done or self._steps == self._max_steps,
            valid=valid,
            arrived=bool(self._ask("arrived", *seen, default=outcome.info.get("is_success"))),
            situation=str(self._ask("situation", *seen, default="")),
            outlook=self._ask("outlook", *seen),
        )
        return self._last_turn

    def _prompt(self, outcome: Outcome) -> Messages:
        if hasattr(self.adapter, "prompt"):
            shown = self._ask("prompt", outcome.observation, outcome.info)
        else:
            shown = self._plain.show(outcome.observation)
        if not isinstance(shown, str):
            return shown
        parts = [self._options.instructions.strip(), self._plain.how_to_answer() if self.reads_plainly else ""]
        system = "\n".join(filter(None, parts))
        return [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": shown}]

    def _ask(self, method: str, *arguments: Any, default: Any = None) -> Any:
        return getattr(self.adapter, method)(*arguments) if hasattr(self.adapter, method) else default


class Adapted:
    """The optional parts of the environment interface, where the user's adapter has them."""

    _talk: Conversation

    @property
    def drivers(self) -> tuple[str, ...]:
        return ("adapter",) if hasattr(self._talk.adapter, "demonstrate") else ()

    @property
    def lazy_answers(self) -> dict[str, str]:
        return dict(getattr(self._talk.adapter, "lazy_answers", {}))

    def demonstrate(self, driver: str, rng: Random) -> str:
        return self._talk.demonstrate(rng)

    @property
    def draw(self) -> Any:
        return getattr(self._talk.adapter, "draw", None)

    def snapshot(self) -> Any:
        return self._talk.snapshot()

    def caption(self, replay: Replay) -> str | None:
        return self._talk.adapter.caption(replay) if hasattr(self._talk.adapter, "caption") else None

    def stray(self, rng: Random) -> str | None:
        return self._talk.adapter.stray(rng) if hasattr(self._talk.adapter, "stray") else None


def first_json(answer: str, opening: str) -> Any:
    """The value that starts at the first `opening` after any reasoning; None if that is no JSON."""
    text = after_thinking(answer)
    try:
        value = json.JSONDecoder().raw_decode(text, text.index(opening))[0]
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    return value


def _make_adapter(name: str, offered: dict[str, Any]) -> Any:
    maker = plugins.load(name)
    if not inspect.isclass(maker) or not any(hasattr(maker, method) for method in _ADAPTER_METHODS):
        raise InputError(f"{name} is not an adapter, which is a class with any of {', '.join(_ADAPTER_METHODS)}")
    try:
        return maker(**{key: value for key, value in offered.items() if key in inspect.signature(maker).parameters})
    except Exception as error:
        raise InputError(f"{name} could not be made: {plugins.describe_failure(error)}") from error
