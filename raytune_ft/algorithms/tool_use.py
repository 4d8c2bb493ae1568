"""The base of the stages that take `tools`: sft lists them in its prompts, and grpo calls them as it trains."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any, Self

from pydantic import model_validator

from raytune_ft.algorithms.base import Algorithm
from raytune_ft.core.pools import StatefulPool
from raytune_ft.core.settings import error_at
from raytune_ft.envs.settings import EnvData
from raytune_ft.stage.base import StageContext
from raytune_ft.stage.records import StageResult
from raytune_ft.tools.settings import Tools

if TYPE_CHECKING:
    from raytune_ft.tools.agent import Agent
    from raytune_ft.tools.service import Description


class ToolUse(Algorithm):
    tools: Tools = ()

    @model_validator(mode="after")
    def _has_conversations(self) -> Self:
        if self.tools and self.data_kind == "cpt":
            raise error_at("tools", "documents have no prompt to list them in; use `kind: sft`")
        if self.tools and self.chat is False:
            raise error_at("chat", "can't be false with `tools`, whose calls and results are turns of a conversation")
        if self.tools and (isinstance(self.data, EnvData) or getattr(self, "env", None)):
            raise error_at("tools", "can't stand beside an `env`, whose prompts and actions are its own")
        return self

    @property
    def pools(self) -> set[str]:
        return super().pools | ({"tools"} if self.tools else set())

    def identity(self, workers: int) -> dict[str, Any]:
        tools = [each.fingerprint() for each in self.tools]
        return super().identity(workers) | ({"tools": tools} if tools else {})

    def metric_fingerprint(self, metric: str, seed: int) -> Any:
        usual = super().metric_fingerprint(metric, seed)
        tools = [each.fingerprint() for each in self.tools]
        return [usual, tools, self.train.get("max_tool_calling_iterations")] if tools else usual

    def check(self, context: StageContext) -> dict[str, Any]:
        from raytune_ft.tools.agent import describe

        if not self.tools:
            return self._check(context)
        with redirect_stdout(sys.stderr):  # a user's code may print
            described = describe(self.tools, context.tools)
        shown = self._described(described)._check(context)
        names = ", ".join(schema["function"]["name"] for schema in described.schemas)
        return shown | {"tools": names, "warnings": [*shown["warnings"], *described.warnings]}

    def run(self, context: StageContext) -> StageResult:
        return self.with_tools(context.tools)._run(context)

    def with_tools(self, hosts: StatefulPool | None = None) -> Self:
        """The stage with what is known only once its tools are loaded."""
        from raytune_ft.tools.agent import describe

        return self._described(describe(self.tools, hosts)) if self.tools else self

    def agent(self, tokenizer: Any, context: StageContext) -> Agent | None:
        from raytune_ft.models.identity import context_length

        limit = context_length(context.task.source) if self.tools else None
        return self.make_agent(tokenizer, context.task.seed, context.tools, limit)

    def make_agent(
        self, tokenizer: Any, seed: int, hosts: StatefulPool | None = None, context_length: int | None = None
    ) -> Agent | None:
        from raytune_ft.tools.agent import Agent

        if not self.tools:
            return None
        rendering = self.rendering(seed).model_copy(update={"context_length": context_length})
        rounds = self.train.get("max_tool_calling_iterations")
        return Agent(self.tools, tokenizer, rendering, hosts=hosts, max_tokens=self.answer_tokens, max_rounds=rounds)

    @property
    def answer_tokens(self) -> int:
        """The most that may follow a prompt, tool results included."""
        return (self.eval and self.eval.max_answer_tokens) or 512

    @property
    def answer_limit(self) -> int | None:
        return self.answer_tokens if self.tools else super().answer_limit

    def _described(self, description: Description) -> Self:
        """Every prompt lists the schemas, and the model's origin keeps them for whoever prompts it later."""
        options = self.template_options | {"tools": description.schemas}
        return self.model_copy(update={"template_options": options, "chat": True})  # also without a chat template

    def _check(self, context: StageContext) -> dict[str, Any]:
        return super().check(context)

    def _run(self, context: StageContext) -> StageResult:
        return super().run(context)
