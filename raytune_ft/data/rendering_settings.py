"""How rows become tokens."""

import sys
from typing import Any, Literal

from pydantic import Field, field_validator

from raytune_ft.core.settings import Settings

MCQ_TEMPLATE = "{question}\n{options}\nReply with the number of the right option.\nAnswer:"
Reasoning = Literal["auto", "inline", "drop"]
_SET_BY_US = {"add_generation_prompt", "chat_template", "continue_final_message", "conversation", "tokenize"}
_SEQUENCE_LENGTH = 1024

Overlong = Literal["auto", "cut", "drop"]


class Rendering(Settings):
    max_length: int | None = Field(None, ge=2)
    context_length: int | None = None  # the model's, where it states one
    answer_tokens: int = 0  # of the limit, kept free for an answer that is yet to be sampled
    max_prompt_length: int | None = Field(None, ge=1)
    seed: int = 42
    chat: Literal["auto"] | bool = "auto"
    template_options: dict[str, Any] = Field(default_factory=dict)
    reasoning: Reasoning = "auto"
    keep_tokens: tuple[str, ...] = ()
    template: str = MCQ_TEMPLATE
    overlong: Overlong = "auto"
    max_tokens: int | None = Field(None, ge=2)

    def __hash__(self) -> int:
        return hash(repr(self))  # Pydantic's own fails on the mapping

    @classmethod
    def as_trained(cls, origin: dict[str, Any]) -> "Rendering":
        """How a model was prompted in its newest stage; the defaults for one from elsewhere."""
        settings = origin.get("stage", {}).get("settings", {})
        given = settings | (settings.get("train") or {})
        names = ("chat", "template_options", "template", "overlong", "max_length", "max_prompt_length")
        return cls(
            **{name: given[name] for name in (*names, "reasoning", "keep_tokens") if given.get(name) is not None}
        )

    @property
    def limit(self) -> int:
        """The most tokens that a row may have."""
        return self.max_length or self.context_length or sys.maxsize

    @property
    def sequence_length(self) -> int:
        """Of packed pretraining text, which has no length of its own."""
        return self.max_length or min(_SEQUENCE_LENGTH, self.limit)

    @field_validator("template")
    @classmethod
    def _has_both_fields(cls, template: str) -> str:
        if missing := [field for field in ("{question}", "{options}") if field not in template]:
            raise ValueError(f"the template needs {' and '.join(missing)}")
        return template

    @field_validator("template_options")
    @classmethod
    def _only_template_variables(cls, options: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(_SET_BY_US & options.keys()):
            raise ValueError(f"'{taken[0]}' can't be set here: template_options holds the chat template's variables")
        return options
