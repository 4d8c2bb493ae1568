"""Reward checks before anything is trained: on every row, in one real call, and against cheats."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.pools import Pool
from raytune_ft.core.registry import is_users
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.rewards.audit import ROWS, WORLDS, Audit, Encode, NoGoodAnswer, audit, audit_episodes, good_answer
from raytune_ft.rewards.base import Row
from raytune_ft.rewards.env_return import check_state
from raytune_ft.rewards.service import row_checker, score_groups
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.rl.settings import WholeEpisodes
from raytune_ft.rollouts.trajectory import Completion, Trajectory
from raytune_ft.tools.agent import Agent

_SOME_OUTCOME = {"episode": {"score": 0.0, "arrived": False, "steps": 1}}
_SOME_ANSWER = "I think the answer is 42."


class NotForCalls(InputError):
    """The audit can't make up a good conversation to compare with."""


@dataclass(frozen=True)
class RewardChecks:
    rewards: Mapping[str, RewardSpec]
    env: EnvSpec | None
    generations: int
    whole_episodes: WholeEpisodes | None
    scorers: Pool
    encode: Encode
    has_tools: bool = False

    def check_rows(self, rows: Iterable[tuple[str, Row]], own_states: bool, agent: Agent | None = None) -> None:
        """Takes rows with their places, and raises InputError. A reward model's weights aren't loaded."""
        check = row_checker(self.rewards, self.env)
        for number, (where, row) in enumerate(rows):
            try:
                if self.whole_episodes and self.env:
                    check_state(row, self.env)
                    row |= _SOME_OUTCOME
                check(row)
                if own_states:  # those rows have no other columns
                    check({key: row[key] for key in ("prompt", "state") if key in row})
                if number == 0:
                    self._call_once(row | (self._conversation(agent, row).columns if agent else {}))
            except (InputError, RunError) as error:
                raise InputError(f"{where}: {error}" if where else str(error)) from error

    def audit(self, rows: Iterable[Row], count: int | None = None) -> Audit:
        rewards = {name: reward for name, reward in self.rewards.items() if name not in self._reading_calls}
        if counted := [name for name in self._reading_calls if self.rewards[name].weight]:
            raise NotForCalls(f"the audit tries final answers alone, and '{counted[0]}' may score the tool calls")
        if self.whole_episodes is None or self.env is None:
            some = list(islice(rows, count or ROWS))
            return audit(self.scorers, rewards, self.env, some, self.encode, self.generations)
        worlds = list(islice(rows, count or WORLDS))
        return audit_episodes(self.scorers, self.rewards, self.env, worlds, self.whole_episodes, self.encode)

    def require_audit(self, rows: Iterable[Row]) -> str:
        """Raises InputError, or says how the audit went."""
        try:
            result = self.audit(rows)
        except NoGoodAnswer:
            return "not run, since no good answer is known; a `completion` column gives one"
        except NotForCalls as reason:
            return f"not run, since {reason}"
        except RunError as error:
            raise InputError(f"in the audit, on an empty, lazy or gaming answer: {error}") from error
        if not result.passed:
            names = ", ".join(f"'{name}'" for name, reward in self.rewards.items() if reward.weight)
            raise InputError(
                f"the rewards ({names}) fail the audit, so they would teach something other than the task: against a "
                f"good answer, {result.failures}. `raytune-ft rewards audit JOB` shows the scores. Add a reward that "
                "tells them apart, or raise its weight. If these answers are as good as any, write `audit: false` in "
                "the stage"
            )
        return f"passed on {result.rows} rows"

    @property
    def _reading_calls(self) -> list[str]:
        uses = {name: reward.use for name, reward in self.rewards.items() if self.has_tools}
        return [name for name, use in uses.items() if use == "tool_reward" or is_users(use)]

    def _conversation(self, agent: Agent, row: Row) -> Trajectory:
        """It tries a tool class's `reset` and `get_reward`. No tool is called, since a call may have side effects."""

        def answer_at_once(waiting: Sequence[Any]) -> list[Completion]:
            return [Completion(_SOME_ANSWER, each.prompt, self.encode(_SOME_ANSWER)) for each in waiting]

        return agent.converse(answer_at_once, [row], user=lambda _: None)[0]

    def _call_once(self, row: Row) -> None:
        """With a group of the size that training gives it."""
        rewards = {name: reward for name, reward in self.rewards.items() if reward.use != "reward_model"}
        answers = [good_answer(row, self.env, rewards) or _SOME_ANSWER, *[_SOME_ANSWER] * (self.generations - 1)]
        score_groups(self.scorers, rewards, self.env, [(row, answers, list(map(self.encode, answers)))]).result()


def encoder_of(tokenizer: Any) -> Encode:
    """Gives ids as a sampled answer has them: never none, since it ends with a token."""
    return lambda text: [*tokenizer.encode(text, add_special_tokens=False, verbose=False), tokenizer.eos_token_id or 0]
