"""Trajectory: what a policy was asked, what it answered, and how that ended."""

from dataclasses import dataclass, field
from typing import Any, Literal

from raytune_ft.envs.episodes import State, state_row
from raytune_ft.envs.interface import Messages
from raytune_ft.envs.settings import EnvSpec

Prompt = str | Messages | list[int]  # the last are the ids of a row that is already tokenised
CallError = Literal["malformed", "unknown_tool", "exception", "timeout"]
CONVERSATION = "tool_conversation"  # the column in which rewards are handed a `Conversation`


@dataclass(frozen=True)
class Completion:
    """One answer, with the tokens that were sampled: its text could tokenise otherwise. An endpoint gives none."""

    text: str
    prompt_ids: list[int] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] | None = None  # where vLLM sampled it
    cut_off: bool = False  # it reached the token limit
    tool_calls: list[dict[str, Any]] | None = None  # as an endpoint gives them; ours are parsed from `ids`


@dataclass(frozen=True)
class Step:
    prompt: Prompt
    completion: Completion
    situation: str = ""  # the environment's label for the state


@dataclass
class Segment:
    """One sequence to train on. `mask` is 1 for each of `completion_ids` that the policy wrote."""

    prompt_ids: list[int]
    completion_ids: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    logprobs: list[float] | None = None

    def extend(self, completion: Completion) -> None:
        between = completion.prompt_ids[len(self.prompt_ids) + len(self.completion_ids) :]
        self.completion_ids += between + completion.ids
        self.mask += [0] * len(between) + [1] * len(completion.ids)
        if completion.logprobs is not None:
            self.logprobs = (self.logprobs or []) + [0.0] * len(between) + completion.logprobs


@dataclass
class Outcome:
    score: float = 0.0
    arrived: bool = False
    valid: int = 0  # answers that held an action
    cut_short: str | None = None  # "invalid", "stalled" or "max_steps"; with tools, "turn_limit" or "token_limit"


@dataclass(frozen=True)
class ToolCall:
    name: str  # empty for a malformed call
    arguments: dict[str, Any]
    result: str  # as the model was shown it
    error: CallError | None = None
    cut: bool = False  # the result was too long


@dataclass
class Conversation:
    """What was said and called in a rollout with tools."""

    tools: list[dict[str, Any]]  # their JSON schemas
    prompt: Messages = field(default_factory=list)
    turns: Messages = field(default_factory=list)  # all after the prompt, which is what TRL calls the completion
    calls: list[ToolCall] = field(default_factory=list)
    answer: str = ""  # empty where it ended in a call
    own_reward: float | None = None  # from a tool class's `get_reward`
    state: tuple[str, dict[str, bytes]] | None = None  # that class's plug-in name, and its pickled attributes
    restarts: int = 0  # after losing its actor or server


@dataclass
class Trajectory:
    """A single answer, a conversation with tools, or a whole episode. An environment fills in all but `steps`."""

    prompt: Prompt = ""  # the one to answer next
    start: State | None = None  # of an episode
    steps: list[Step] = field(default_factory=list)
    outcome: Outcome = field(default_factory=Outcome)
    done: bool = False
    situation: str = ""
    suggestion: str = ""  # a scripted policy's answer to `prompt`, where one was asked for
    conversation: Conversation | None = None
    busy: bool = False  # it waits for its tools, while others go on
    room: int | None = None  # the most tokens for the next answer, where that is not the sampler's own limit
    seed: int | None = None  # for the next answer

    @property
    def answer(self) -> str:
        """The last one, which is what rewards score."""
        return self.conversation.answer if self.conversation else self.steps[-1].completion.text

    @property
    def completion_ids(self) -> list[int]:
        """Of the last segment, tool results included."""
        return segments[-1].completion_ids if (segments := self.segments) else []

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        return self.conversation.tools if self.conversation else None

    @property
    def calls(self) -> list[ToolCall]:
        return self.conversation.calls if self.conversation else []

    @property
    def columns(self) -> dict[str, Any]:
        """To add to its row, for the rewards."""
        return {CONVERSATION: self.conversation} if self.conversation else {}

    @property
    def answers(self) -> list[str]:
        return [step.completion.text for step in self.steps]

    @property
    def messages(self) -> Messages:
        """All that was said. A prompt that repeats the conversation so far adds only what is new in it."""
        if self.conversation:
            return self.conversation.prompt + self.conversation.turns
        messages: Messages = []
        conversation: Messages = []
        for step in self.steps:
            asked = as_messages(step.prompt)
            known = len(conversation) if asked[: len(conversation)] == conversation else 0
            conversation = [*asked, {"role": "assistant", "content": step.completion.text}]
            messages += conversation[known:]
        return messages

    @property
    def segments(self) -> list[Segment]:
        """A turn whose prompt extends the last segment continues it. Any other turn starts a new one."""
        segments: list[Segment] = []
        tokens: list[int] = []
        for completion in (step.completion for step in self.steps if step.completion.ids):
            if not segments or completion.prompt_ids[: len(tokens)] != tokens:
                segments.append(Segment(completion.prompt_ids))
            segments[-1].extend(completion)
            tokens = completion.prompt_ids + completion.ids
        return segments

    def state_at(self, step: int) -> State:
        assert self.start is not None
        return self.start | {"answers": self.start["answers"] + self.answers[:step]}

    def row_at(self, env: EnvSpec, step: int) -> dict[str, Any]:
        """The training row for one of an episode's steps."""
        return state_row(env, self.state_at(step), as_messages(self.steps[step].prompt))

    @property
    def episode_column(self) -> dict[str, Any]:
        """The outcome, as rewards are given it."""
        return {"episode": {"score": self.outcome.score, "arrived": self.outcome.arrived, "steps": len(self.steps)}}

    def replay(self) -> dict[str, Any]:
        """The episode as a run stores it: enough for its environment to play it again."""
        return {**self.state_at(len(self.steps)), "score": self.outcome.score, "cut_short": self.outcome.cut_short}


def as_messages(prompt: Prompt) -> Messages:
    """Empty for token ids."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return [message for message in prompt if isinstance(message, dict)]
