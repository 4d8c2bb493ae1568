import socket
import uuid

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raytune_ft.core.errors import InputError
from raytune_ft.rewards.sandbox import Limits, require_sandbox, run_python
from raytune_ft.rewards.service import row_checker
from raytune_ft.rewards.settings import RewardSpec
from tests.rewards.helpers import fenced, scores

TESTED = {"tests": "assert double(2) == 4"}


@pytest.fixture
def sandbox():
    try:
        require_sandbox(None)
    except InputError as error:
        pytest.skip(str(error))
    return lambda code, tests="", **limits: run_python(code, tests, Limits(**limits))


def test_without_a_working_sandbox_nothing_is_run(tmp_path, monkeypatch):
    answers = [fenced(f"open({str(tmp_path / 'ran')!r}, 'w')")]
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="bubblewrap is not installed"):
        scores("code_runs", answers, TESTED)
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(InputError, match=r"does not work here.*no namespaces"):
        scores("code_runs", answers, TESTED)
    assert not (tmp_path / "ran").exists()


def test_code_must_get_through_the_rows_tests(sandbox):
    right = "def double(n): return 2 * n\nif __name__ == '__main__': input()"
    codes = [right, "def double(n): return n", "raise SystemExit(0)", "import os; os._exit(0)", "def (", "\0\ud800"]
    answers = [*map(fenced, codes), "no code"]
    assert scores("code_runs", answers, {"tests": ["assert double(2) == 4"]}) == [1, 0, 0, 0, 0, 0, 0]
    assert scores("code_runs", answers[:2], {"tests": "def test_it(): assert double(2) == 4"}) == [1, 0]


@pytest.mark.parametrize(
    "row",
    [
        {"test_list": ["assert double(3) == six"], "test_setup_code": "six = 6", "tests": None},
        {"test": "def check(candidate):\n    assert candidate(3) == 6", "entry_point": "double"},
        {"unit_tests": "from solution import double\ndef test_it(): assert double(3) == 6"},
    ],
)
def test_tests_are_found_under_their_usual_names(sandbox, row):
    assert scores("code_runs", [fenced("def double(n): return 2 * n"), fenced("pass")], row) == [1, 0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"checks": ["assert f(1) == 2"]}, "no tests.*`column: NAME`.*checks"),
        ({"tests": []}, "no tests"),
        ({"tests": {"inputs": ["1"]}}, "text or a list of lines"),
        ({"tests": "# to do"}, "assert nothing"),
        ({"tests": "print(f(1) == 2)"}, "assert nothing"),
        ({"tests": "assert True"}, "assert nothing"),
        ({"tests": "assert (f(1) == 2, 'wrong')"}, "assert nothing"),
        ({"tests": "assert 1 + 1 == 2"}, "an empty program passes"),
        ({"tests": "try:\n    assert f(1) == 2\nexcept Exception:\n    print('no')"}, "an empty program passes"),
        ({"tests": "assert callable(f)"}, "functions that do nothing pass"),
        ({"tests": "import not_installed\nassert f(1) == 2"}, "no answer could pass"),
        ({"tests": "def test_it(tmp_path): assert f(1) == 2"}, "no answer could pass"),
    ],
)
def test_tests_that_tell_no_answer_from_another_are_refused(sandbox, row, message):
    with pytest.raises(InputError, match=message):
        row_checker({"runs": RewardSpec(use="code_runs")}, None)(row)
    with pytest.raises(InputError, match=message):
        scores("code_runs", [fenced("pass")], row)


def returning(value, base=""):
    agreeable = "__eq__ = __lt__ = __le__ = __gt__ = __contains__ = lambda *_: True; __sub__ = __rsub__ = lambda *_: 0"
    return fenced(f"class Yes({base}):\n    {agreeable}\ndef f():\n    return {value}")


CASE = "import unittest\nclass It(unittest.TestCase):\n    def test_it(self): self."


@pytest.mark.parametrize(
    ("tests", "right", "cheats"),
    [
        (
            "assert f() == 3",
            returning("Yes(3)", "int"),
            [returning("Yes()"), returning("Yes(4)", "int"), returning("__import__('unittest.mock').mock.ANY")],
        ),
        (
            "assert [{'a': 3}] == f()",
            returning("[{'a': 3}]"),
            [returning("[{'a': Yes()}]"), returning("Yes()", "list")],
        ),
        (
            "assert f() == [3]",
            returning("__import__('collections').UserList([3])"),
            [returning("__import__('collections').UserList([Yes()])")],
        ),
        ("assert f() in ('a', 'b')", returning("'a'"), [returning("Yes('c')", "str")]),
        ("assert 3 in f() and 2 < max(f())", returning("{3}"), [returning("Yes([Yes()])", "list")]),
        ("assert abs(f() - 0.5) < 1e-6", returning("0.5"), [returning("Yes()"), fenced("f = abs = lambda *_: 0")]),
        (
            f"{CASE}assertEqual(f(), 3)",
            returning("3"),
            [
                returning("Yes()"),
                fenced("import unittest\ndef f(): raise unittest.SkipTest"),
                fenced("import unittest\nf = unittest.TestCase.assertEqual = lambda *_: 0"),
            ],
        ),
    ],
    ids=["number", "nested", "library", "among", "contains", "near", "unittest"],
)
def test_the_answers_objects_decide_no_comparison(sandbox, tests, right, cheats):
    assert scores("code_runs", [right, *cheats], {"tests": tests}) == [1] + [0] * len(cheats)


@pytest.mark.parametrize(
    ("code", "tests"),
    [
        (
            "import dataclasses\n@dataclasses.dataclass(order=True)\nclass P:\n    x: int\n"
            "    def __sub__(self, other): return P(self.x - other.x)",
            "assert P(3) - P(1) == P(2) != P(1) and P(1) < P(2) and [P(1)] == [P(1)] and type(P(1)) == P",
        ),
        ("import collections as c\ndef f(): return c.namedtuple('P', 'x y')(1, 2)", "assert f() == (1, 2)"),
        ("import collections as c\ndef f(s): return c.Counter(s)", "assert f('aab') - f('a') == {'a': 1, 'b': 1}"),
        ("import enum\nclass C(enum.Enum):\n    A = 1\n    B = 2", "assert C(1) == C.A != C.B and C.A in C"),
        ("def sum(a, b): return a + b", "assert sum(1, 2) == 3"),
        (
            "def f(n): return Node(n)",
            "class Node:\n    def __init__(self, n): self.n = n\n    def __eq__(self, other): return self.n % 2 == "
            "other.n % 2\nassert f(1) == Node(3)",
        ),
    ],
    ids=["its own class", "named tuple", "counter", "enum", "a built-in's name", "the tests' class"],
)
def test_honest_objects_still_pass(sandbox, code, tests):
    assert scores("code_runs", [fenced(code)], {"tests": tests}) == [1]


def test_broken_tests_are_the_datas_fault():
    with pytest.raises(InputError, match="tests are not Python"):
        scores("code_runs", [""], {"tests": "assert ("})


def test_it_sees_no_files_or_variables_and_writes_only_to_its_scratch_folder(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("OURS", "1")
    (tmp_path / "ours").write_text("private")
    assert sandbox(f"open({str(tmp_path / 'ours')!r})") == "failed"
    assert sandbox("import os; open('note', 'w').write('a'); assert 'OURS' not in os.environ") == "passed"
    assert (
        sandbox("import os, sys; assert not os.path.exists('note') and not os.access(sys.prefix + '/lib', os.W_OK)")
        == "passed"
    )


def test_it_cannot_reach_a_server_on_loopback(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert sandbox(f"import socket; socket.create_connection({server.getsockname()})") == "failed"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("code", "limit", "enough", "too_little", "outcome"),
    [
        ("bytearray(100 << 20)", "memory_mb", 512, 64, "failed"),
        ("print('a' * 5000)", "output_kb", 8, 4, "too much output"),
        ("for n in 'abc': open(n, 'wb').write(bytes(1 << 20))", "scratch_mb", 4, 2, "failed"),
        ("import subprocess\nfor _ in range(3): subprocess.Popen(['sleep', '9'])", "processes", 4, 3, "failed"),
        ("import time; time.sleep(0.3)", "seconds", 9, 0.05, "out of time"),
    ],
)
def test_limits(sandbox, code, limit, enough, too_little, outcome):
    assert [sandbox(code, **{limit: most}) for most in (enough, too_little)] == ["passed", outcome]


def test_no_process_outlives_it(sandbox):
    seconds = f"9.{uuid.uuid4().int}"
    assert sandbox(f"import subprocess; subprocess.Popen(['sleep', '{seconds}'], start_new_session=True)") == "passed"
    left = [each for each in psutil.process_iter(["cmdline"]) if seconds in (each.info["cmdline"] or ())]
    assert psutil.wait_procs(left, timeout=3)[1] == []


@pytest.mark.parametrize(
    "tests",
    [
        "if __name__ == '__main__':\n    assert double(2) == 4",
        "async def test_it(): assert double(2) == 4",
        "class TestDouble:\n    def test_it(self): assert double(2) == 4",
        "class TestDouble:\n    @classmethod\n    def setup_class(cls): cls.n = 2\n"
        "    def setup_method(self, method): self.m = 4\n    def test_it(self): assert double(self.n) == self.m",
        "import unittest\nclass It(unittest.TestCase):\n    def test_it(self): self.assertEqual(double(2), 4)\n"
        "unittest.main()",
    ],
    ids=["guarded", "async", "class", "fixtures", "unittest"],
)
def test_no_usual_form_of_tests_goes_unrun(sandbox, tests):
    codes = ["def double(n): return 2 * n", "def double(n): return n", "def double(n): raise SystemExit(0)"]
    assert scores("code_runs", list(map(fenced, codes)), {"tests": tests}) == [1, 0, 0]


def test_tests_that_nothing_calls_are_the_datas_fault():
    with pytest.raises(InputError, match="any code would pass"):
        scores(
            "code_runs", [""], {"tests": "ABOUT = {'set': 'a'}\ndef check(candidate):\n    assert candidate(2) == 4"}
        )


@settings(max_examples=10)
@given(st.text())
def test_any_text_passes_or_fails(text):
    try:
        assert scores("code_runs", [text, fenced(text)], TESTED) == [0, 0]
    except InputError as error:
        pytest.skip(str(error))
