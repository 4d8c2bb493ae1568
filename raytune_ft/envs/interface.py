"""The environment interface: an object that runs one episode, through `reset` and `step`."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from raytune_ft.envs.options import Options

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Turn:
    """What the model is asked next, and what its last answer led to."""

    prompt: Messages
    reward: float = 0.0
    done: bool = False
    valid: bool = True  # the last answer held an action
    score: float | None = None  # of the episode, once it is done; the sum of its rewards if left out
    arrived: bool = False  # the task's goal is reached
    progressed: bool = True  # evaluation gives up on an episode where this stays false
    situation: str = ""  # training rows are spread evenly over an episode's situations
    outlook: float | None = None  # how well things stand, which `env_return` prefers to rewards


@dataclass(frozen=True)
class Replay:
    """A recorded episode, run again for its picture."""

    task: str
    seed: int
    answers: list[str]
    turns: list[Turn]  # the first, and one after each answer
    snapshots: list[Any]  # what the environment's `snapshot` gave at each of them
    score: float
    cut_short: str | None = None  # "invalid", "stalled" or "max_steps", where evaluation gave up on it
    style: dict[str, Any] = field(default_factory=dict)  # Matplotlib's line properties, as in the legend
    frame: int | None = None  # the step that an animation has reached; None for a picture of it all

    @property
    def shown(self) -> list[Any]:
        """The snapshots up to the frame."""
        return self.snapshots if self.frame is None else self.snapshots[: self.frame + 1]


class EnvOptions(Options):
    """An environment's `Options`: checked with the job file, and passed to its constructor."""

    def label(self) -> str | None:
        """What messages call the environment, if not by its name."""
        return None

    def episodes_at_once(self) -> int:
        """How many threads are worth running episodes in, as where they wait for a server."""
        return 1

    def is_known_to_replay(self) -> bool:
        """True spares it the watch for turns that differ in the same state."""
        return False

    def check_tasks(self, tasks: list[str] | None) -> None:
        """Raises ValueError if the job's `tasks` don't go with these options."""


class Environment(Protocol):
    """Made anew for each episode, with the job file's options as keyword arguments.

    The same task, seed and answers must give the same turns, since states are stored that way and replayed;
    where they don't, the run stops and says so.
    Any text is a possible answer, the empty one too, and every episode must end. These are optional:

    - `Options`: a subclass of `EnvOptions`. The constructor then gets an instance of it, and nothing else.
    - `tasks`: the names of its tasks.
    - `drivers`: the names of its scripted policies, the default first, with
      `demonstrate(driver, rng) -> str`, that policy's answer to the current turn.
    - `expert`: the scripted policy that plays on when `env_return` looks ahead, if not the default one.
    - `stray(rng) -> str`: a valid but careless answer, which leads into the states that a learner meets.
    - `lazy_answers`: answers by name that need no skill, for the audit of rewards.
    - `is_valid(answer) -> bool`: a static method, or one of its `Options`, where that doesn't depend on the state.
    - `draw(axes, replays, colours)`: a picture of this world with those `Replay`s in it, with `snapshot()`,
      what it needs of the current state, and `caption(replay) -> str`.
    - `close()`.
    """

    def reset(self, task: str, seed: int) -> Turn: ...

    def step(self, answer: str) -> Turn: ...
