"""Whether two pieces of mathematics are equal. Plain numbers are compared here, and the rest by math-verify."""

import atexit
import json
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache

from raytune_ft.core.errors import RunError
from raytune_ft.rewards import maths_worker

DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d{1,3}\b)?"
_NUMBER = re.compile(rf"([-+]?{DECIMAL})(?: ?/ ?({DECIMAL}))?", re.ASCII)
_FRACTION = re.compile(r"^(-?)\\[dt]?frac\{(\d+)\}\{(\d+)\}$")
_SPARE_SPACE = re.compile(r"(?<!\d) | (?!\d)")
_MISREAD = re.compile(r"^\d+(?:_| \d+$)")  # math-verify drops the base of 52_8, and adds 1 2 up
_PERCENT = re.compile(r" ?\\?%$")


def as_number(latex: str) -> Fraction | None:
    """A decimal or a fraction of two, without any percent sign."""
    if not (found := _NUMBER.fullmatch(_FRACTION.sub(r"\1\2/\3", _PERCENT.sub("", latex)))):
        return None
    try:
        return Fraction(found[1].replace(",", "")) / Fraction((found[2] or "1").replace(",", ""))
    except (ValueError, ZeroDivisionError):  # thousands of digits, or a division by zero
        return None


@lru_cache(maxsize=4096)
def are_equal(expected: str, found: str, tolerance: float, seconds: float) -> bool:
    """What can't be worked out in `seconds` of CPU time, such as a tower of powers, is not equal."""
    if _SPARE_SPACE.sub("", expected) == _SPARE_SPACE.sub("", found):
        return True
    if _MISREAD.search(expected) or _MISREAD.search(found):
        return re.sub(r"_\{(\d+)\}", r"_\1", expected) == re.sub(r"_\{(\d+)\}", r"_\1", found)
    ours, theirs = as_number(expected), as_number(found)
    if ours is None or theirs is None:
        return _worker.ask(_as_latex(expected), _as_latex(found), tolerance, seconds)
    scale = Fraction(100) ** (expected.endswith("%") - found.endswith("%"))  # 40% is written as 40, and as 0.4
    return any(maths_worker.is_close(value, ours, tolerance) for value in (theirs, theirs * scale))


def _as_latex(text: str) -> str:
    """math-verify would read the e of 1e-3 as Euler's number."""
    text = re.sub(r"(?<=\d)[eE]([-+]?\d{1,3})\b", r"\\times 10^{\1}", text)
    return re.sub(r"\^(-?\d+)", r"^{\1}", text)


class _Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self._end)

    def ask(self, *question: str | float) -> bool:
        with self._lock:
            if self._process is None:
                command = [sys.executable, "-P", maths_worker.__file__]
                self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            process, reply = self._process, ""
            assert process.stdin and process.stdout
            try:
                with suppress(BrokenPipeError):
                    print(json.dumps(question), file=process.stdin, flush=True)
                    reply = process.stdout.readline()
            finally:
                if not reply:  # also after Ctrl-C, or the next question would get this one's reply
                    self._end()
        if not reply and process.returncode != -signal.SIGPROF:
            raise RunError(f"math-verify's process ended with status {process.returncode}; its errors are in the log")
        return bool(reply and json.loads(reply))

    def _end(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


_worker = _Worker()
