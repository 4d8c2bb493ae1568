"""A row's tests for `code_runs`: where they are, and what their syntax tree says of them."""

import ast
import builtins
import re
import warnings
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.rewards.base import Row

_COLUMNS = ("tests", "test_list", "test", "unit_tests", "test_code")
_SETUP_COLUMNS = ("test_imports", "test_setup_code")  # MBPP's
_ANSWER_MODULES = ("answer", "solution")
_FAILING_CALL = re.compile(r"assert|fail|raises|exit$")


@dataclass(frozen=True)
class UnitTests:
    source: str
    wanted: tuple[str, ...]  # the names that an answer has to define
    pinned: tuple[str, ...]  # the built-ins that it may not replace
    imports: str
    is_plain: bool  # it has an `assert f(…) == value`, so idle code is sure to fail

    @property
    def stub(self) -> str:
        return "".join(f"def {name}(*args, **kwargs): pass\n" for name in self.wanted)


def tests_of(row: Row, column: str | None) -> UnitTests:
    """Raises InputError for tests that are missing, or could tell no answer from another."""
    if column and column not in row:
        raise InputError(f"rows need the column '{column}'; {did_you_mean(column, row)}")
    if not (column := column or next((name for name in _COLUMNS if row.get(name)), None)):
        others = ", ".join(name for name in row if name != "prompt" and name not in _COLUMNS)
        raise InputError(
            "the row has no tests, so any code would pass. Put them in a column `tests`, or name theirs with "
            f"`column: NAME`{f' (the row also has: {others})' if others else ''}"
        )
    parts = [_as_text(row.get(name)) for name in (*_SETUP_COLUMNS, column)]
    if "def check(" in parts[-1] and not re.search(r"^check\(", parts[-1], re.MULTILINE) and row.get("entry_point"):
        parts.append(f"check({row['entry_point']})")  # HumanEval's
    return _read("\n".join(filter(None, parts)))


def _as_text(tests: Any) -> str:
    try:
        return tests if isinstance(tests, str) else "\n".join(list.__iter__(tests or []))
    except TypeError:
        raise InputError(f"the row's tests should be Python, as text or a list of lines, not {tests!r:.80}") from None


@lru_cache(maxsize=1024)
def _read(source: str) -> UnitTests:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"the row's tests are not Python, so no answer could pass: {error}") from None
    nodes = list(ast.walk(tree))
    if not any(map(_can_fail, nodes)):
        raise InputError("the row's tests assert nothing, so any code would pass")
    if not any(map(_runs_something, tree.body)):
        raise InputError("the row's tests only define things, so any code would pass; call them, or name them test_…")
    for statement in tree.body:
        if _is_test(statement) and len(statement.args.args) > len(statement.args.defaults):  # type: ignore[attr-defined]
            decorators = " ".join(map(ast.unparse, statement.decorator_list))  # type: ignore[attr-defined]
            if not decorators or "parametrize" in decorators:
                raise InputError("the row's tests take pytest's fixtures or parameters, so no answer could pass")
    imports = [each for each in tree.body if isinstance(each, ast.Import | ast.ImportFrom)]
    own = [each for each in imports if _module_of(each) in _ANSWER_MODULES]
    free = {node.id for node in nodes if isinstance(node, ast.Name)} - {name for n in nodes for name in _bound(n)}
    built_in = {name for name in free if hasattr(builtins, name)}
    imported = {alias.name for each in own if isinstance(each, ast.ImportFrom) for alias in each.names} - {"*"}
    # Where the tests need nothing else from the answer, the task is a function with a built-in's name, such as sum.
    is_shadowing = not (free - built_in or own)
    wanted = free - built_in | imported
    return UnitTests(
        source,
        wanted=tuple(sorted(wanted)),
        pinned=() if is_shadowing else tuple(sorted(name for name in built_in - {"super"} if name[0] != "_")),
        imports="\n".join(ast.unparse(each) for each in imports if each not in own),
        is_plain=any(_expects_a_value(each, wanted) for each in tree.body),
    )


def _expects_a_value(statement: ast.stmt, wanted: set[str]) -> bool:
    match statement:
        case ast.Assert(test=ast.Compare(left=ast.Call(func=ast.Name(id=name)), ops=[ast.Eq()], comparators=[value])):
            return name in wanted and getattr(value, "value", True) is not None and not isinstance(value, ast.Call)
    return False


def _module_of(statement: ast.Import | ast.ImportFrom) -> str | None:
    return statement.module if isinstance(statement, ast.ImportFrom) else statement.names[0].name


def _bound(node: ast.AST) -> list[str]:
    match node:
        case ast.alias(name=name, asname=other):
            return [other or name.partition(".")[0]]
        case ast.Name(id=name, ctx=ast.Store() | ast.Del()) | ast.arg(arg=name):
            return [name]
    defined = getattr(node, "name", None)  # a function, a class, or a caught exception
    return [defined] if isinstance(defined, str) else []


def _can_fail(node: ast.AST) -> bool:
    match node:
        case ast.Assert(test=test):
            return not isinstance(test, ast.Tuple) and not (isinstance(test, ast.Constant) and test.value)
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return _FAILING_CALL.match(name) is not None
    return isinstance(node, ast.Raise)


def _is_test(statement: ast.stmt) -> bool:
    is_function = isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef)
    return is_function and f"{getattr(statement, 'name', '')}_".startswith("test_")


def _runs_something(statement: ast.stmt) -> bool:
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return _is_test(statement)
        case ast.ClassDef(body=body):
            return any(getattr(each, "name", "").startswith("test") for each in body)
        case ast.Import() | ast.ImportFrom() | ast.Expr(value=ast.Constant()):
            return False
        case ast.Assign(value=value):
            return any(isinstance(node, ast.Call | ast.Name) for node in ast.walk(value))
    return True
