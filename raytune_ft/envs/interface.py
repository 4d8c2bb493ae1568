"""What an environment is: an object that plays one episode, through `reset` and `step`."""

from dataclasses import dataclass
from typing import Protocol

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


class Environment(Protocol):
    """Made anew for each episode, with the job file's options as keyword arguments.

    The same task, seed and answers must give the same turns, since states are stored that way and replayed;
    where they don't, the run stops and says so.
    Any text is a possible answer, the empty one too, and every episode must end. These are optional:

    - `tasks`: the names of its tasks.
    - `drivers`: the names of its scripted policies, the default first, with
      `demonstrate(driver, rng) -> str`, that driver's answer to the current turn.
    - `expert`: the driver that plays on when `env_return` looks ahead, if not the default one.
    - `stray(rng) -> str`: a valid but careless answer, which leads into the states that a learner meets.
    - `lazy_answers`: answers by name that need no skill, for the audit of rewards.
    - `close()`.
    """

    def reset(self, task: str, seed: int) -> Turn: ...

    def step(self, answer: str) -> Turn: ...
