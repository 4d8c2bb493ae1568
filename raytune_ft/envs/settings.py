"""An environment in a job file: which one, as a source of rows, and as an evaluation."""

from typing import Any, Self

from pydantic import Field, PositiveInt, ValidationInfo, model_validator

from raytune_ft.core import plugins
from raytune_ft.core.digests import digest_of
from raytune_ft.core.errors import did_you_mean
from raytune_ft.core.settings import Settings, error_at
from raytune_ft.envs.adapters.gymnasium_env import Gymnasium, GymnasiumOptions
from raytune_ft.envs.adapters.openenv_env import OpenEnv, OpenEnvOptions
from raytune_ft.envs.options import Choice
from raytune_ft.envs.rover.environment import Rover
from raytune_ft.envs.rover.options import RoverOptions

BUILT_IN = {"rover": Rover, "gymnasium": Gymnasium, "openenv": OpenEnv}
OPTIONS: dict[str, type[Settings]] = {"rover": RoverOptions, "gymnasium": GymnasiumOptions, "openenv": OpenEnvOptions}
ANSWER_TOKENS = 80
_ADAPTED = ("gymnasium", "openenv")
_ONLY_HOW_IT_RUNS = {"timeout", "retries", "concurrency", "keep_open"}


class EnvSpec(Choice):
    tasks: list[str] | None = Field(None, min_length=1)  # all of them if left out

    @model_validator(mode="before")
    @classmethod
    def _with_options(cls, given: Any, info: ValidationInfo) -> Any:
        return cls._complete(given, OPTIONS, info)

    @model_validator(mode="after")
    def _tasks_exist(self) -> Self:
        for task in self.tasks or ():
            if self.use == "rover" and task not in Rover.tasks:
                raise error_at("tasks", f"rover has no task '{task}'; {did_you_mean(task, Rover.tasks)}")
        if self.use in _ADAPTED and bool(self.tasks) != bool(self.options["task_argument"]):
            message = "tasks and task_argument go together: each task's name is passed as that argument"
            raise error_at("tasks" if self.tasks else "task_argument", message)
        if self.tasks and len(set(self.tasks)) < len(self.tasks):
            raise error_at("tasks", "a task is listed twice")
        return self

    @property
    def concurrency(self) -> int:
        """How many episodes are worth playing at once in one process."""
        return self.options["concurrency"] if self.use in BUILT_IN and self.options.get("url") else 1

    @property
    def name(self) -> str:
        """For messages."""
        if self.use == "gymnasium":
            return f"Gymnasium's {self.options['id']}"
        if self.use in BUILT_IN and (url := self.options["url"]):
            return f"the {'OpenEnv' if self.use == 'openenv' else self.use} server at {url}"
        return self.use

    @property
    def is_known_to_replay(self) -> bool:
        """Any other is watched for turns that differ in the same state."""
        return self.use == "rover" and not self.options["url"]

    def fingerprint(self) -> str:
        adapter = self.use in _ADAPTED and self.options["adapter"]
        by_content = {"adapter": plugins.fingerprint(adapter)} if adapter else {}
        return self._digest(OPTIONS.get(self.use), _ONLY_HOW_IT_RUNS, **by_content)


class _OnEnv(Settings):
    env: EnvSpec
    driver: str | None = None  # the environment's first if left out

    @model_validator(mode="after")
    def _driver_exists(self) -> Self:
        if self.driver and self.env.use == "rover" and self.driver not in Rover.drivers:
            raise error_at("driver", f"rover has no driver '{self.driver}'; {did_you_mean(self.driver, Rover.drivers)}")
        return self

    def fingerprint(self) -> str:
        return digest_of(self.model_dump(mode="json", exclude_defaults=True) | {"env": self.env.fingerprint()})


class EnvData(_OnEnv):
    episodes: PositiveInt = 60  # in all, spread over the tasks
    per_episode: PositiveInt = 12  # the most rows that one episode gives
    stray: float | None = Field(None, ge=0, le=1)  # the chance, at each step, of a few careless ones


class EnvEval(_OnEnv):
    episodes: PositiveInt = 10  # per task
    max_steps: PositiveInt | None = None
    max_answer_tokens: PositiveInt | None = None  # ANSWER_TOKENS, or what a grpo stage samples if that is more
    max_invalid: PositiveInt | None = 3  # answers in a row without an action
    patience: PositiveInt | None = 25  # steps in a row without progress
