"""The scorers' pool service, and its client."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.pools import Pool
from raytune_ft.envs.episodes import describe
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.rewards.base import Group, Reward, Row
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.rewards.user_function import Scores, UserFunction


@dataclass(frozen=True)
class Scoring:
    rewards: dict[str, RewardSpec]
    group: Group
    trainer_state: dict[str, Any] | None = None


class Scorers:
    def __init__(self) -> None:
        self._loaded: dict[str, Reward | UserFunction] = {}

    def score(self, items: list[Scoring]) -> list[dict[str, Scores]]:
        started = [{name: self._start(name, item) for name in item.rewards} for item in items]
        return [{name: _finish(name, wait) for name, wait in waits.items()} for waits in started]

    def _start(self, name: str, item: Scoring) -> Callable[[], Sequence[float | None]]:
        spec = item.rewards[name]
        with _naming(name):
            if (key := spec.model_dump_json(exclude={"weight"})) not in self._loaded:
                self._loaded[key] = _load(spec, item.group.env)
            reward = self._loaded[key]
            if isinstance(reward, UserFunction):
                return reward.start(item.group, item.trainer_state)
            return partial(reward.score, item.group)


def score_groups(
    pool: Pool,
    rewards: Mapping[str, RewardSpec],
    env: EnvSpec | None,
    groups: Sequence[tuple[Row, list[str], list[list[int]] | None]],
    trainer_state: dict[str, Any] | None = None,
) -> Future[list[dict[str, Scores]]]:
    """Each group's raw scores by reward. None means that a reward does not apply to that completion."""
    items = [Scoring(dict(rewards), Group(row, texts, ids, env), trainer_state) for row, texts, ids in groups]
    return pool.submit("score", items)


def check_rewards(rewards: Mapping[str, RewardSpec], env: EnvSpec | None, sample_row: Row) -> None:
    """Loads the plug-ins, and raises InputError if rows like this one can't be scored."""
    row_checker(rewards, env)(sample_row)


def row_checker(rewards: Mapping[str, RewardSpec], env: EnvSpec | None) -> Callable[[Row], None]:
    """`check_rewards` for many rows, with the plug-ins loaded once."""
    if env is not None:
        describe(env)
    checks: dict[str, Callable[[Row], None]] = {}
    for name, spec in rewards.items():
        with _naming(name):
            reward = _load(spec, env)
        checks[name] = reward.check if isinstance(reward, UserFunction) else partial(reward.check, env=env)

    def check(row: Row) -> None:
        for name in checks:
            with _naming(name):
                checks[name](row)

    return check


def as_text(completion: Any) -> str:
    """A completion given as text, as one message or as a list of messages: what the assistant said."""
    if isinstance(completion, str):
        return completion
    messages = [completion] if isinstance(completion, dict) else completion
    try:
        contents = [each.get("content") or "" for each in messages if each.get("role", "assistant") == "assistant"]
        if contents:
            return "\n".join(
                content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
                for content in contents
            )
    except (TypeError, AttributeError):
        pass
    raise InputError(f"a completion should be text or the assistant's messages, not {completion!r:.80}")


def _load(spec: RewardSpec, env: EnvSpec | None) -> Reward | UserFunction:
    if spec.needs_env and env is None:
        raise InputError(f"{spec.use} needs an environment; give the stage an `env:`")
    return spec.built_in() or UserFunction(spec)


def _finish(name: str, wait: Callable[[], Sequence[float | None]]) -> Scores:
    with _naming(name):
        return list(wait())


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, RunError) as error:
        raise type(error)(f"reward '{name}': {error}") from error
