"""The rover's options in a job file."""

from string import Formatter
from typing import ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from raytune_ft import EnvOptions
from raytune_ft.core.errors import did_you_mean
from raytune_ft.envs.servers import server_url
from raytune_ft.recipes.rover.actions import Action, parse_action, parse_word, write_action, write_word
from raytune_ft.recipes.rover.prompt import prompt_fields
from raytune_ft.recipes.rover.simulator import Simulator
from raytune_ft.recipes.rover.world import make_world


class RoverOptions(EnvOptions):
    only_how_it_runs: ClassVar[set[str]] = {"timeout", "retries", "concurrency"}

    answers: Literal["json", "words"] = "json"
    suggest_steering: bool = True
    system_prompt: str | None = None  # taken as it is; an empty one leaves the system message out
    user_prompt: str | None = None  # a format string over prompt_fields
    url: str | None = None  # a rover server to drive on, in place of the built-in simulator
    timeout: PositiveFloat = 10.0  # seconds for one request
    retries: int = Field(3, ge=0, le=10)
    concurrency: int = Field(8, ge=1, le=64)

    @field_validator("url")
    @classmethod
    def _is_a_server(cls, url: str | None) -> str | None:
        return url if url is None else server_url(url)

    @field_validator("user_prompt")
    @classmethod
    def _renders(cls, template: str | None) -> str | None:
        if template is not None:
            sample = prompt_fields(Simulator(make_world("easy", 0)).read())
            for name in _named_fields(template):
                if name not in sample:
                    hint = did_you_mean(name, sample)
                    raise ValueError(f"unknown field {{{name}}}; {hint} (a plain brace is written twice)")
            template.format(**sample)
        return template

    @model_validator(mode="after")
    def _suggestion_is_really_off(self) -> Self:
        if not self.suggest_steering and {"steering", "exact_steering"} & set(_named_fields(self.user_prompt or "")):
            raise ValueError("suggest_steering is off, but user_prompt shows the suggested steering")
        return self

    def parse(self, answer: str) -> Action | None:
        return parse_word(answer) if self.answers == "words" else parse_action(answer)

    def write(self, action: Action) -> str:
        return write_word(action) if self.answers == "words" else write_action(action)

    def is_valid(self, answer: str) -> bool:
        return self.parse(answer) is not None

    def label(self) -> str | None:
        return self.url and f"the rover server at {self.url}"

    def episodes_at_once(self) -> int:
        return self.concurrency if self.url else 1

    def is_known_to_replay(self) -> bool:
        return self.url is None


def _named_fields(template: str) -> list[str]:
    parts = [(name, spec or "") for _, name, spec, _ in Formatter().parse(template) if name is not None]
    return [found for name, spec in parts for found in (name, *_named_fields(spec))]
