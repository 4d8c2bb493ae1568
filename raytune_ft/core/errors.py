"""The failures that a user sees as a message, without a traceback."""

import difflib
from collections.abc import Iterable

from raytune_ft.core.masking import masked


class _Message(Exception):
    """It is shown and recorded, and may quote a library, a server or the command line: so secrets are masked."""

    def __init__(self, *parts: object) -> None:
        super().__init__(*(masked(part) if isinstance(part, str) else part for part in parts))


class InputError(_Message):
    """Something that the user gave is wrong (exit 2). The message names the file, the line and the cause."""


class RunError(_Message):
    """Work that had started could not be finished (exit 1). The message says what to try."""


def changed_during_run(what: str) -> RunError:
    return RunError(
        f"{what} changed after the run began, and results from it would be stored as those of the earlier content. "
        "Run again to train on it as it is now, or put the earlier content back to resume"
    )


def first_line(error: BaseException) -> str:
    """Of a library's error, whose message may be a page long, or empty."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or all of them."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(name, choices, n=1, cutoff=0.6 if len(choices) <= 20 else 0.0):
        return f"did you mean '{nearest[0]}'?"
    return f"choose from: {', '.join(choices)}" if choices else "there are none"


class Interrupted(BaseException):
    """The user or the system asked the run to stop (exit 130 or 143). No `except Exception` swallows it."""

    def __init__(self, signal_number: int = 2) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


class Paused(Interrupted):
    """A sweep's trial has saved a checkpoint at a rung. All ranks raise it at the same step."""
