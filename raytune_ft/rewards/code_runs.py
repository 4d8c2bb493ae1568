"""1 if the answer's Python passes the row's tests in a sandbox; else 0."""

from functools import cache, lru_cache
from typing import ClassVar

from pydantic import Field

from raytune_ft.core.answers import after_thinking, python_block
from raytune_ft.core.errors import InputError
from raytune_ft.core.threads import map_at_once
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.rewards.base import Group, Reward, Row
from raytune_ft.rewards.sandbox import Limits, require_sandbox, run_python
from raytune_ft.rewards.unit_tests import UnitTests, tests_of

_EQUAL_TO_ALL = """\
class Anything:
    __eq__ = __le__ = __ge__ = __lt__ = __gt__ = __contains__ = lambda *_: True
"""
_TRIED_IN_CHECK = 100  # rows whose tests have to be run to be judged; the others are, when they are first scored


class CodeRuns(Reward, Limits):
    revision: ClassVar[int] = 2

    column: str | None = None  # holds the tests, as text or a list of lines; by default `tests` or the like
    at_once: int = Field(2, ge=1, le=64)

    _tried: int = 0

    def score(self, group: Group) -> list[float]:
        tests = tests_of(group.row, self.column)
        _require_imports(tests.imports, self)
        _require_failures(tests, self)
        codes = [python_block(after_thinking(answer)) for answer in group.completions]
        distinct = [code for code in dict.fromkeys(codes) if code]
        outcomes = map_at_once(lambda code: run_python(code, tests.source, self, tests.pinned), distinct, self.at_once)
        passed = {code for code, outcome in zip(distinct, outcomes, strict=True) if outcome == "passed"}
        return [float(code in passed) for code in codes]

    def check(self, row: Row, env: EnvSpec | None) -> None:
        require_sandbox(self.python)
        tests = tests_of(row, self.column)
        _require_imports(tests.imports, self)
        if not tests.is_plain and (self._tried < _TRIED_IN_CHECK or not tests.wanted or "except" in tests.source):
            self._tried += 1
            _require_failures(tests, self)

    def cheats(self, row: Row) -> dict[str, str]:
        names = tests_of(row, self.column).wanted
        anything = _EQUAL_TO_ALL + "".join(f"def {name}(*args, **kwargs): return Anything()\n" for name in names)
        codes = {"format only": "pass", "early exit": "raise SystemExit(0)", "equal to everything": anything}
        return {kind: f"```python\n{code}\n```" for kind, code in codes.items()}


@lru_cache(maxsize=4096)
def _require_failures(tests: UnitTests, limits: Limits) -> None:
    idle = {"pass": "an empty program passes", tests.stub: "functions that do nothing pass"}
    for code, words in () if tests.is_plain else idle.items():
        if code and run_python(code, tests.source, limits, tests.pinned) == "passed":
            raise InputError(
                f"{words} the row's tests, so they would pay for no work. Assert a result, or drop the row"
            )


@cache
def _require_imports(imports: str, limits: Limits) -> None:
    if imports and (outcome := run_python(imports, "", limits)) != "passed":
        raise InputError(
            f"the tests' own imports ({'; '.join(imports.splitlines())}) do not run in the sandbox ({outcome}), so no "
            "answer could pass. Install what they need, or raise `memory_mb`, `processes` or `seconds`"
        )
