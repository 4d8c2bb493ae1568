"""Settings for the two ways in which a grpo stage trains on the policy's own episodes."""

from pydantic import Field, PositiveInt

from raytune_ft.core.settings import Settings


class _EpisodeLimits(Settings):
    max_steps: PositiveInt | None = None
    max_invalid: PositiveInt | None = 3  # answers in a row without an action
    patience: PositiveInt | None = 25  # steps in a row without progress


class OwnStates(_EpisodeLimits):
    """Prompts from the states that the policy gets itself into."""

    share: float = Field(0.5, gt=0, le=1)  # of each step's prompts; the rest are the stage's `data`
    episodes: PositiveInt = 6  # played at each refresh, spread over the tasks
    refresh_steps: PositiveInt = 10


class WholeEpisodes(_EpisodeLimits):
    """`num_generations` episodes of one world are compared, and each step is credited with its episode's outcome."""

    steps: PositiveInt = 4  # of each episode, to train on
