"""A user's own reward: a function with TRL's signature, sync or async, or a class whose instances are one."""

import asyncio
import inspect
import math
import pickle
import traceback
from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

from raytune_ft.core import plugins
from raytune_ft.core.errors import InputError, RunError, did_you_mean
from raytune_ft.core.threads import event_loop, without_exit
from raytune_ft.rewards.base import Group, Row
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.rollouts.trajectory import CONVERSATION, Conversation

Scores = list[float | None]
_ALWAYS_GIVEN = ("completions", "completion_ids", "trainer_state")
_WITH_TOOLS = ("tool_calls", "environments")


class UserFunction:
    def __init__(self, spec: RewardSpec) -> None:
        self._name, self._options = spec.use, spec.options
        self._function = spec.load()
        if inspect.isclass(self._function):
            try:
                self._function, self._options = self._function(**spec.options), {}
            except Exception as error:
                raise InputError(f"{spec.use} could not be made: {plugins.describe_failure(error)}") from error
        if not callable(self._function):
            raise InputError(f"{spec.use} is not a function")
        parameters = inspect.signature(self._function).parameters.values()
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._named = {
            each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        }
        for option in self._options:
            if option not in self._named:  # **kwargs would swallow a misspelt one
                hint = did_you_mean(option, [*self._named, "weight"])
                raise InputError(f"{self._where()} has no parameter '{option}'; {hint}")

    def check(self, row: Row) -> None:
        given = {*_ALWAYS_GIVEN, *self._options, *("prompts" if column == "prompt" else column for column in row)}
        for name, parameter in self._named.items():
            if name not in (*given, *_WITH_TOOLS) and parameter.default is parameter.empty:
                raise InputError(f"{self._where()} takes '{name}', which is no column; {did_you_mean(name, given)}")
        if both := self._options.keys() & {*row, *_ALWAYS_GIVEN, "prompts"}:
            raise InputError(f"'{min(both)}' is both an option of {self._name} and a column that it is given")

    def start(self, group: Group, trainer_state: dict[str, Any] | None) -> Callable[[], Scores]:
        """Returns what waits for the scores, so that async functions can all be started first."""
        result = self._guarded(lambda: self._function(**self._arguments(group, trainer_state)))
        if not inspect.isawaitable(result):
            return lambda: self._scores(result, group)
        running = asyncio.run_coroutine_threadsafe(without_exit(result), event_loop())
        return lambda: self._scores(self._guarded(running.result), group)

    def _arguments(self, group: Group, trainer_state: dict[str, Any] | None) -> dict[str, Any]:
        rows = deepcopy(group.rows) or [deepcopy(group.row)] * len(group.completions)
        prompt = group.row.get("prompt")
        as_messages = isinstance(prompt, list) or (prompt is None and isinstance(group.row.get("completion"), list))
        columns = [column for column in group.row if column not in ("prompt", "completion", CONVERSATION)]
        arguments: dict[str, Any] = {column: [row.get(column) for row in rows] for column in columns}
        arguments |= {
            "prompts": [row.get("prompt") for row in rows],
            "completions": [
                [{"role": "assistant", "content": text}] if as_messages else text for text in group.completions
            ],
            "completion_ids": deepcopy(group.completion_ids),
            "trainer_state": SimpleNamespace(
                **{"global_step": 0, "max_steps": 1, "epoch": 0.0} | (trainer_state or {})
            ),
        }
        if CONVERSATION in group.row:
            talks = [row[CONVERSATION] for row in rows]
            calls = [list(map(asdict, talk.calls)) for talk in talks]
            arguments = {"tool_calls": calls} | arguments | _of_conversations(talks)  # a column keeps its name
        return {key: value for key, value in arguments.items() if self._takes_any or key in self._named} | self._options

    def _guarded(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except (Exception, SystemExit) as error:
            file, line = self._source()
            own = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
            raise RunError(f"{type(error).__name__}: {error} ({file}, line {own[-1] if own else line})") from error

    def _scores(self, result: Any, group: Group) -> Scores:
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple):
            raise RunError(f"{self._where()} should return a list with a score per completion, not {result!r:.80}")
        if len(values) != len(group.completions):
            raise RunError(f"{self._where()} returned {len(values)} scores for {len(group.completions)} completions")
        for value in values:
            if value is not None and not _is_finite(value):
                raise RunError(f"{self._where()} returned {value!r:.80}; a score is a finite number, or None")
        return [None if value is None else float(value) for value in values]

    def _where(self) -> str:
        file, line = self._source()
        return f"{self._name.rpartition(':')[2]} ({file}, line {line})"

    def _source(self) -> tuple[str, int]:
        function = inspect.unwrap(getattr(self._function, "func", self._function))
        code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
        return (code.co_filename, code.co_firstlineno) if code else (self._name.rpartition(":")[0], 1)


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _of_conversations(talks: list[Conversation]) -> dict[str, Any]:
    """As TRL gives them to the rewards of a trainer with tools."""
    given = {"prompts": [talk.prompt for talk in talks], "completions": [talk.turns for talk in talks]}
    if states := [talk.state for talk in talks if talk.state]:
        return given | {"environments": [_instance(*state) for state in states]}
    return given


def _instance(name: str, attributes: dict[str, bytes]) -> Any:
    """A copy of a tool class's instance as its conversation left it. The instance itself lived in a tool actor."""
    made = plugins.load(name)
    instance = object.__new__(getattr(made, "func", made))
    getattr(instance, "__dict__", {}).update({key: pickle.loads(value) for key, value in attributes.items()})
    return instance
