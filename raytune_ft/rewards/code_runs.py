"""1 if the answer's Python, and then the row's tests, run to their end in a sandbox; else 0."""

import ast

from pydantic import Field

from raytune_ft.core.answers import after_thinking, python_block
from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.core.threads import map_at_once
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.rewards.base import Group, Reward, Row
from raytune_ft.rewards.sandbox import Limits, require_sandbox, run_python


class CodeRuns(Reward, Limits):
    column: str | None = None  # holds the tests, as text or a list of lines; `tests`, if the rows have that
    at_once: int = Field(2, ge=1, le=64)

    def score(self, group: Group) -> list[float]:
        tests, codes = self._tests(group.row), [python_block(after_thinking(answer)) for answer in group.completions]
        distinct = [code for code in dict.fromkeys(codes) if code]
        outcomes = map_at_once(lambda code: run_python(code, tests, self), distinct, self.at_once)
        passed = {code for code, outcome in zip(distinct, outcomes, strict=True) if outcome == "passed"}
        return [float(code in passed) for code in codes]

    def check(self, row: Row, env: EnvSpec | None) -> None:
        require_sandbox(self.python)
        self._tests(row)

    def cheats(self, row: Row) -> dict[str, str]:
        return {"format only": "```python\npass\n```", "early exit": "```python\nraise SystemExit(0)\n```"}

    def _tests(self, row: Row) -> str:
        if self.column and self.column not in row:
            raise InputError(f"rows need the column '{self.column}'; {did_you_mean(self.column, row)}")
        tests = row.get(self.column or "tests") or ""
        try:
            tests = tests if isinstance(tests, str) else "\n".join(tests)
            statements = ast.parse(tests).body
        except (TypeError, SyntaxError, ValueError) as error:
            raise InputError(f"the row's tests are not Python, so no answer could pass: {error}") from None
        if statements and not any(map(_runs_something, statements)):
            raise InputError(
                "the row's tests only define things, so any code would pass; call them, or name them test_…"
            )
        return tests


def _runs_something(statement: ast.stmt) -> bool:
    match statement:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
            return name.startswith("test_")
        case ast.ClassDef(body=body):
            return any(getattr(each, "name", "").startswith("test") for each in body)
        case ast.Import() | ast.ImportFrom() | ast.Expr(value=ast.Constant()):
            return False
        case ast.Assign(value=value):
            return any(isinstance(node, ast.Call | ast.Name) for node in ast.walk(value))
    return True
