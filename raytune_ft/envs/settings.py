"""An environment in a job file: which one, as a source of rows, and as an evaluation."""

from typing import Any, Self

from pydantic import Field, PositiveInt, ValidationInfo, model_validator

from raytune_ft.core.digests import digest_of
from raytune_ft.core.errors import did_you_mean
from raytune_ft.core.settings import Settings, error_at
from raytune_ft.envs.options import Choice
from raytune_ft.envs.rover.environment import Rover
from raytune_ft.envs.rover.options import RoverOptions

BUILT_IN = {"rover": Rover}
_OPTIONS = {"rover": RoverOptions}


class EnvSpec(Choice):
    tasks: list[str] | None = Field(None, min_length=1)  # all of them if left out

    @model_validator(mode="before")
    @classmethod
    def _with_options(cls, given: Any, info: ValidationInfo) -> Any:
        return cls._complete(given, _OPTIONS, info)

    @model_validator(mode="after")
    def _tasks_exist(self) -> Self:
        for task in self.tasks or ():
            if self.use in BUILT_IN and task not in (known := BUILT_IN[self.use].tasks):
                raise error_at("tasks", f"{self.use} has no task '{task}'; {did_you_mean(task, known)}")
        if self.tasks and len(set(self.tasks)) < len(self.tasks):
            raise error_at("tasks", "a task is listed twice")
        return self

    @property
    def concurrency(self) -> int:
        """How many episodes are worth playing at once in one process."""
        return self.options["concurrency"] if self.use in BUILT_IN and self.options.get("url") else 1

    def fingerprint(self) -> str:
        return self._digest({"timeout", "retries", "concurrency"} if self.use in BUILT_IN else set())


class _Driven(Settings):
    env: EnvSpec
    driver: str | None = None  # the environment's first if left out

    @model_validator(mode="after")
    def _driver_exists(self) -> Self:
        if self.driver and self.env.use in BUILT_IN and self.driver not in (known := BUILT_IN[self.env.use].drivers):
            hint = did_you_mean(self.driver, known)
            raise error_at("driver", f"{self.env.use} has no driver '{self.driver}'; {hint}")
        return self

    def fingerprint(self) -> str:
        return digest_of(self.model_dump(mode="json") | {"env": self.env.fingerprint()})


class EnvData(_Driven):
    episodes: PositiveInt = 60  # in all, spread over the tasks
    per_episode: PositiveInt = 12  # the most rows that one episode gives
    stray: float | None = Field(None, ge=0, le=1)  # the chance, at each step, of a few careless ones


class EnvEval(_Driven):
    episodes: PositiveInt = 10  # per task
    max_steps: PositiveInt | None = None
    max_answer_tokens: PositiveInt = 80
    max_invalid: PositiveInt | None = 3  # answers in a row without an action
    patience: PositiveInt | None = 25  # steps in a row without progress
