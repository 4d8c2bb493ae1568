import socket
import uuid

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raytune_ft.core.errors import InputError
from raytune_ft.rewards.sandbox import Limits, require_sandbox, run_python
from tests.rewards.helpers import fenced, scores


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
        scores("code_runs", answers)
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(InputError, match=r"does not work here.*no namespaces"):
        scores("code_runs", answers)
    assert not (tmp_path / "ran").exists()


def test_code_must_get_through_the_rows_tests(sandbox):
    right = "def double(n): return 2 * n\nif __name__ == '__main__': input()"
    codes = [right, "def double(n): return n", "raise SystemExit(0)", "import os; os._exit(0)", "def (", "\0\ud800"]
    answers = [*map(fenced, codes), "no code"]
    assert scores("code_runs", answers, {"tests": ["assert double(2) == 4"]}) == [1, 0, 0, 0, 0, 0, 0]
    assert scores("code_runs", answers[:2], {"tests": "def test_it(): assert double(2) == 4"}) == [1, 0]


def test_without_tests_it_must_end_well(sandbox):
    codes = ["print('ü')", "raise SystemExit", "raise SystemExit(1)", "1 / 0"]
    assert scores("code_runs", list(map(fenced, codes))) == [1, 1, 0, 0]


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
        "import unittest\nclass It(unittest.TestCase):\n    def test_it(self): self.assertEqual(double(2), 4)\n"
        "unittest.main()",
    ],
    ids=["guarded", "async", "class", "unittest"],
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
        assert scores("code_runs", [text, fenced(text)]) in ([0, 0], [0, 1])
    except InputError as error:
        pytest.skip(str(error))
