"""The parts of a model's answer that are read. Everything here takes time linear in its length."""

import textwrap
from collections.abc import Iterator


def after_thinking(answer: str) -> str:
    """What follows the reasoning. Reasoning that never ends leaves nothing."""
    return answer.rpartition("</think>")[2].partition("<think>")[0]


def first_block(answer: str, languages: tuple[str, ...]) -> str | None:
    """The first closed fence in one of the languages, or else the first that names none."""
    blocks = list(_fenced(answer))
    named = (code for language, code in blocks if language in languages)
    return next(named, next((code for language, code in blocks if not language), None))


def python_block(answer: str) -> str | None:
    return first_block(answer, ("python", "python3", "py"))


def _fenced(answer: str) -> Iterator[tuple[str, str]]:
    language: str | None = None
    lines: list[str] = []
    for line in answer.replace("\r\n", "\n").split("\n"):
        if language is None:
            if line.count("```") == 1:
                language, lines = line.rpartition("```")[2].strip().lower(), []
        elif line.lstrip().startswith("```") or line.rstrip().endswith("```"):
            yield language, textwrap.dedent("\n".join([*lines, line.partition("```")[0]])).strip()
            language = None
        else:
            lines.append(line)
