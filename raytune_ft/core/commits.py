"""The commit that each hub branch stands for. A run keeps them until it is done, and hands them to its workers."""

from collections.abc import Callable

known: dict[str, str] = {}


def pinned(repo: str, revision: str | None, look_up: Callable[[], str]) -> str:
    if (name := f"{repo}@{revision or 'main'}") not in known:
        known[name] = look_up()
    return known[name]
