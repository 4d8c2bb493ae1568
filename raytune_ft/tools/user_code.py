"""A user's own tools, as TRL takes them: functions, or a class with one instance for each conversation."""

import ast
import copy
import inspect
import pickle
import sqlite3
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from raytune_ft.core import plugins
from raytune_ft.core.errors import InputError, first_line
from raytune_ft.core.imported import parsed, source_files
from raytune_ft.rollouts.trajectory import as_messages
from raytune_ft.tools.base import Schema, Toolset
from raytune_ft.tools.settings import ToolSpec
from raytune_ft.tools.workers import Jobs, Worker

_NOT_TOOLS = ("reset", "get_reward")
# Names that show code to use what a whole process shares, or what only its main thread may.
_NOT_FOR_THREADS = {"SIGALRM", "alarm", "redirect_stdout", "redirect_stderr", "chdir", "manual_seed"}
_SHARED_STATE = {"random.seed", "np.random.seed", "numpy.random.seed", "sys.stdout", "sys.stderr"}
_LARGEST_ATTRIBUTE_BYTES = 1 << 20
_SETUP_SECONDS = 300  # for making an instance, `reset` and `get_reward`, unless calls get longer


def load_toolset(spec: ToolSpec, main_thread: Jobs) -> Toolset:
    thing = spec.load()
    threaded = _suits_threads(spec, thing) if spec.concurrent is None else spec.concurrent
    kind = _Instances if inspect.isclass(getattr(thing, "func", thing)) else _Functions
    return kind(spec, thing, None if threaded else main_thread)


class _Functions(Toolset):
    """One function, or a list of them."""

    def __init__(self, spec: ToolSpec, thing: Any, shared: Jobs | None) -> None:
        self._spec, self._shared, self._worker = spec, shared, Worker(shared)
        functions = self._functions_of(thing)
        self.schemas = [_schema(function, spec) for function in functions]
        self._functions = {function.__name__: function for function in functions}

    def _functions_of(self, thing: Any) -> list[Callable[..., Any]]:
        functions = list(thing) if isinstance(thing, list | tuple) else [thing]
        if not all(callable(function) and hasattr(function, "__name__") for function in functions):
            raise InputError(f"{self._spec.use} should be a function, a list of functions or a class")
        if self._spec.options:
            option = next(iter(self._spec.options))
            raise InputError(f"{self._spec.use} has no option '{option}': the model gives a function its arguments")
        return functions

    def open(self, row: dict[str, Any]) -> Any:
        own = copy.copy(self)
        own._worker = Worker(self._shared)
        return own

    def call(self, name: str, arguments: dict[str, Any]) -> Any:
        return self._worker.run(partial(self._functions[name], **arguments), self._spec.seconds)

    def close(self) -> None:
        self._worker.close()


class _Instances(_Functions):
    """Its public methods are the tools. `reset(**row)` comes first and `get_reward()` last, where it has them."""

    _instance: Any = None
    _observation: Any = None

    def _functions_of(self, thing: Any) -> list[Callable[..., Any]]:
        self._make, kind = partial(thing, **self._spec.options), getattr(thing, "func", thing)
        try:
            inspect.signature(thing).bind(**self._spec.options)
        except TypeError as error:
            raise InputError(f"{self._spec.use} can't be made from its options: {error}") from None
        self.reward_name = kind.__name__ if hasattr(kind, "get_reward") else None
        methods = inspect.getmembers(kind, inspect.isfunction)
        return [method for name, method in methods if not name.startswith("_") and name not in _NOT_TOOLS]

    def open(self, row: dict[str, Any]) -> Toolset:
        own = super().open(row)
        try:
            own._start(row | {"prompt": as_messages(row["prompt"])})
        except BaseException:
            own.close()
            raise
        return own

    def _start(self, row: dict[str, Any]) -> None:
        self._instance = self._set_up(self._make)
        self._functions = {name: getattr(self._instance, name) for name in self._functions}
        if reset := getattr(self._instance, "reset", None):
            named = inspect.signature(reset).parameters
            takes_any = any(each.kind is each.VAR_KEYWORD for each in named.values())
            columns = {column: value for column, value in row.items() if takes_any or column in named}
            self._observation = self._set_up(partial(reset, **copy.deepcopy(columns)))

    def observation(self) -> str:
        if not isinstance(self._observation, str | None):
            raise TypeError(f"reset should return text or None, not {self._observation!r:.80}")
        return self._observation or ""

    def outcome(self) -> dict[str, Any]:
        outcome = {}
        if self.reward_name and (reward := self._set_up(self._instance.get_reward)) is not None:
            outcome["own_reward"] = float(reward)
        return outcome | {"state": (self._spec.use, _pickled_attributes(self._instance))}

    def _set_up(self, work: Callable[[], Any]) -> Any:
        return self._worker.run(work, max(_SETUP_SECONDS, self._spec.seconds))


def _schema(function: Callable[..., Any], spec: ToolSpec) -> Schema:
    from transformers.utils import get_json_schema

    try:
        return dict(get_json_schema(function))
    except Exception as error:  # it evaluates the user's annotations
        raise InputError(
            f"{spec.use}: {first_line(error).rstrip('.!')}. A tool needs a type hint for each argument, and a "
            "docstring that describes each under `Args:`"
        ) from None


def _suits_threads(spec: ToolSpec, thing: Any) -> bool:
    """TRL calls tools one at a time on the main thread, and a file that was written for it may count on that."""
    first = thing[0] if isinstance(thing, list | tuple) and thing else getattr(thing, "func", thing)
    module = sys.modules.get(getattr(first, "__module__", ""))
    held = [*getattr(module, "__dict__", {}).values(), *getattr(first, "__dict__", {}).values()]
    if any(isinstance(value, sqlite3.Connection | sqlite3.Cursor) for value in held):
        return False
    file = plugins.file_of(spec.use)
    trees = filter(None, map(parsed, source_files(file).values())) if file else ()
    return not any(
        isinstance(node, ast.Global)
        or getattr(node, "attr", getattr(node, "id", None)) in _NOT_FOR_THREADS
        or (isinstance(node, ast.Attribute) and ast.unparse(node) in _SHARED_STATE)
        for tree in trees
        for node in ast.walk(tree)
    )


def _pickled_attributes(instance: Any) -> dict[str, bytes]:
    """For rewards, which run in other actors. A connection, a client or a large table stays behind."""
    kept = {}
    for name, value in getattr(instance, "__dict__", {}).items():
        with suppress(Exception):
            if len(pickled := pickle.dumps(value)) <= _LARGEST_ATTRIBUTE_BYTES:
                kept[name] = pickled
    return kept
