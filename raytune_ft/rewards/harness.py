"""What runs inside the sandbox: an answer's code, then its tests. It is passed as text, and imports nothing of ours.

An exit code would not do as proof, since code can exit with 0 before its tests have run. Nor would the tests as they
are written, since `add(1, 2) == 3` asks the answer's own object whether it is right. So they compare plain values.
"""

from __future__ import annotations

import ast
import builtins
import enum
import gc
import json
import math
import os
import re
import resource
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

_ANSWER_MODULES = ("answer", "solution")
_SCALARS: dict[type, Callable[[Any], Any]] = {
    int: int.__int__,
    float: float.__float__,
    complex: lambda value: complex.__add__(value, 0),
    str: str.__str__,
    bytes: lambda value: bytes.__getnewargs__(value)[0],
}
_COMPARING_CALL = re.compile(r"assert(?!Raises|Warns|Logs|NoLogs|Is|NotIs|True|False)|(is|all)close$|array_equal$|eq$")
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.GeneratorType)
_MATCHERS = {"unittest.mock": "mock", "_pytest": "approx"}  # they equal anything, so only the tests may bring them


class Values:
    """Takes the answer's own operators away from what the tests compare."""

    def __init__(self, tests: str) -> None:
        self._matchers = tuple(module for module, sign in _MATCHERS.items() if sign not in tests)
        self._of_tests: set[int] = set()

    def trust(self, kind: type) -> type:
        self._of_tests.add(id(kind))
        return kind

    def plain(self, value: Any) -> Any:
        if not self._holds_foreign(value):
            return value
        kind = type(value)
        for base, read in _SCALARS.items():
            if issubclass(kind, base):
                return read(value)
        if issubclass(kind, dict):
            return {self.plain(key): self.plain(each) for key, each in dict.items(value)}
        for container in (list, tuple, set, frozenset):
            if issubclass(kind, container):
                return container(map(self.plain, container.__iter__(value)))
        return _Contents(value, self.plain)

    def _holds_foreign(self, value: Any) -> bool:
        waiting, seen, kinds = [value], {}, set()
        while waiting:
            kind = type(each := waiting.pop())
            if id(each) in seen:
                continue
            seen[id(each)] = each
            if id(kind) not in kinds and self._is_foreign(kind):
                return True
            if kind is enum.EnumMeta and self._is_foreign(each):  # for `member in Colour`
                return True
            kinds.add(id(kind))
            if kind.__module__ == "numpy" and getattr(each, "dtype", None) == "O":
                waiting += each.flat
            elif not issubclass(kind, _CODE):
                waiting += gc.get_referents(each)
        return False

    def _is_foreign(self, kind: type) -> bool:
        """Whether it is neither Python's, a library's nor the tests' own."""
        if id(kind) in self._of_tests:
            return False
        if not type.__dict__["__flags__"].__get__(kind) & 1 << 9:  # written in C
            return kind in weakref.ProxyTypes  # which hand a comparison on
        module, found = kind.__module__, sys.modules.get(kind.__module__)
        for name in kind.__qualname__.split("."):
            found = getattr(found, name, None)
        return found is not kind or module in ("__main__", *_ANSWER_MODULES) or module.startswith(self._matchers)


class _Contents:
    """An object of the answer's. It equals one of its own class with equal contents, and nothing else."""

    def __init__(self, value: Any, plain: Callable[[Any], Any]) -> None:
        self._value, self._plain = value, plain

    def __eq__(self, other: object) -> bool:
        if type(other) is not _Contents or type(other._value) is not type(self._value):
            return False
        return other._value is self._value or self._state() == other._state()

    def __hash__(self) -> int:
        return id(type(self._value))

    def __iter__(self) -> Iterator[Any]:
        return map(self._plain, self._value)

    def __lt__(self, other: _Contents) -> Any:
        return self._value < other._value

    def __le__(self, other: _Contents) -> Any:
        return self._value <= other._value

    def __sub__(self, other: _Contents) -> Any:
        return self._value - other._value

    def _state(self) -> list[Any]:
        parts = object.__reduce_ex__(self._value, 2)[1:]
        return [self._plain(list(part) if isinstance(part, Iterator) else part) for part in parts]


class _Guard(ast.NodeTransformer):
    """Rewrites the tests to go through `Values`, and to keep the built-ins that the answer may have replaced."""

    def __init__(self, pinned: list[str]) -> None:
        self._pinned = pinned

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if not all(isinstance(operator, (ast.Is, ast.IsNot)) for operator in node.ops):
            node.left, *node.comparators = map(_plainly, [node.left, *node.comparators])
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Sub):  # as in abs(found - expected) < 1e-6
            node.left, node.right = _plainly(node.left), _plainly(node.right)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if _COMPARING_CALL.match(getattr(node.func, "attr", "")):
            node.args = [each if isinstance(each, ast.Starred) else _plainly(each) for each in node.args]
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        self.generic_visit(node)
        node.decorator_list.insert(0, ast.Name("tests.trust", ast.Load()))
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Name(f"tests.{node.id}", node.ctx) if node.id in self._pinned else node


def _plainly(node: ast.expr) -> ast.expr:
    return ast.Call(ast.Name("tests.plain", ast.Load()), [node], [])


def _run_with_tests(job: dict[str, Any], module: types.ModuleType) -> None:
    import unittest

    source, values = job["tests"], Values(job["tests"])
    tests = compile(ast.fix_missing_locations(_Guard(job["pinned"]).visit(ast.parse(source))), "tests.py", "exec")
    given = {name: getattr(builtins, name) for name in job["pinned"]} | {"plain": values.plain, "trust": values.trust}
    unittest.main = lambda *_, **__: None  # type: ignore[assignment]  # it would exit; its cases are run below
    tools = [(owner, dict(vars(owner))) for owner in (builtins, math, unittest.TestCase, unittest.TestResult)]

    module.__name__ = _ANSWER_MODULES[0]
    sys.modules.update(dict.fromkeys(_ANSWER_MODULES, module))
    exec(compile(job["code"], "answer.py", "exec"), vars(module))
    for owner, had in tools:
        for name in had:
            assert owner.__dict__[name] is had[name], f"the answer replaced {name}"

    module.__name__ = "__main__"
    vars(module).update({f"tests.{name}": thing for name, thing in given.items()})
    before = dict(vars(module))
    exec(tests, vars(module))
    for name, thing in list(vars(module).items()):
        if thing is before.get(name):
            continue
        if isinstance(thing, type) and issubclass(thing, unittest.TestCase):
            result = unittest.defaultTestLoader.loadTestsFromTestCase(thing).run(unittest.TestResult())
            assert result.wasSuccessful() and ("skip" in source.lower() or not result.skipped)
        elif isinstance(thing, type) and name.startswith("Test"):
            _fixture(thing, "setup_class", thing)
            for method in dir(thing):
                if method.startswith("test"):
                    test = getattr(instance := thing(), method)
                    _fixture(instance, "setup_method", test)
                    _call(test)
                    _fixture(instance, "teardown_method", test)
        elif (name == "test" or name.startswith("test_")) and callable(thing):
            _call(thing)


def _fixture(owner: Any, name: str, argument: Any) -> None:
    """As pytest calls it: with the argument if it takes one."""
    if function := getattr(owner, name, None):
        takes = function.__code__.co_argcount - isinstance(function, types.MethodType)
        function(*[argument][:takes])


def _call(test: Callable[[], Any]) -> None:
    if isinstance(result := test(), types.CoroutineType):
        import asyncio

        asyncio.run(result)


def main() -> None:
    job = json.load(sys.stdin)
    if job["user"]:
        os.setgroups([])
        os.setgid(job["user"])
        os.setuid(job["user"])
    for name, most in job["limits"].items():
        resource.setrlimit(getattr(resource, name), (most, most))
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    write, output = os.write, sys.stdout
    write(1, b"started\n")
    if job["tests"]:
        _run_with_tests(job, module)
    else:
        exec(compile(job["code"], "answer.py", "exec"), vars(module))
    output.flush()
    write(1, job["proof"].encode())


if __name__ == "__main__":
    main()
