"""Continued pretraining: documents joined into sequences of one length, with a loss on every token."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, PositiveInt, model_validator

from raytune_ft.algorithms.sft import SftStage
from raytune_ft.core.settings import error_at
from raytune_ft.data.rendering_settings import Rendering

if TYPE_CHECKING:
    from raytune_ft.training.schedule import Schedule


class CptStage(SftStage):
    max_tokens: int | None = Field(None, ge=2)
    save_tokens: PositiveInt | None = None

    data_kind = "cpt"
    takes_env_rows = False
    default_epochs = 1
    outside_key: ClassVar[set[str]] = {*SftStage.outside_key, "save_tokens"}

    @model_validator(mode="after")
    def _one_saving_interval(self) -> Self:
        if self.save_tokens and (self.train.get("save_steps") or self.train.get("save_strategy", "steps") != "steps"):
            raise error_at("save_tokens", "can't stand beside train.save_steps or save_strategy; keep one of them")
        return self

    def rendering(self, seed: int) -> Rendering:
        return super().rendering(seed).model_copy(update={"max_tokens": self.max_tokens})

    def trl_settings(self, values: dict[str, Any], schedule: Schedule) -> dict[str, Any]:
        if self.save_tokens:
            values |= {"save_steps": max(1, self.save_tokens // (schedule.batch_size * schedule.longest))}
        return super().trl_settings(values, schedule)
