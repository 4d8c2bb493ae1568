"""Compares LaTeX with math-verify, as a process of its own: a line of JSON in, a line out.

math-verify's own time limit is a signal handler, which works only on a main thread, and not while Python is inside one
long multiplication. Here the kernel ends the process. It counts CPU time, so a busy machine gives the same scores.
"""

import json
import logging
import resource
import signal
import sys
from typing import Any

_MEMORY_BYTES = 4 << 30
USUAL_TOLERANCE = 1e-6


def is_close(found: Any, expected: Any, tolerance: float) -> bool:
    """A tolerance that is only meant for rounding mustn't make all tiny numbers equal."""
    if expected and tolerance <= USUAL_TOLERANCE:
        tolerance = min(tolerance, abs(expected) / 1000)
    return bool(abs(found - expected) <= tolerance)


def _read(latex: str) -> list[Any]:
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import LatexExtractionConfig, parse

    # Its units would take the m from 2m, and anything in a closing \text{}.
    tidying = NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
    config = LatexExtractionConfig(boxed_match_priority=-1, normalization_config=tidying)
    return parse(f"$${latex}$$", [config], extraction_mode="first_match", parsing_timeout=None)


def _are_equal(expected: str, found: str, tolerance: float) -> bool:
    from math_verify import verify
    from sympy import Expr, Float

    ours, theirs = _read(expected), _read(found)
    values = [each[0].doit() for each in (ours, theirs) if each and isinstance(each[0], Expr) and each[0].is_number]
    if len(values) == 2 and all(value.is_real for value in values):
        is_rounded = tolerance > USUAL_TOLERANCE or ours[0].has(Float) or theirs[0].has(Float)
        if is_rounded:
            return is_close(values[1].evalf(30), values[0].evalf(30), tolerance)
    return verify(ours, theirs, timeout_seconds=None)


def main() -> None:
    logging.disable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its input
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    replies, sys.stdout = sys.stdout, sys.stderr
    _are_equal(r"\frac{x}{\sqrt{2}}", "x + 1", 0)  # imports and first calls aren't any answer's time
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    for line in sys.stdin:
        *question, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            equal = _are_equal(*question)
        except Exception:  # SymPy has many ways to say that something has no value
            equal = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(equal), file=replies, flush=True)


if __name__ == "__main__":
    main()
