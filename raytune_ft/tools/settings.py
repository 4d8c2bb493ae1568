"""An entry of a stage's `tools:`, or of `--tools`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, PositiveFloat, PositiveInt, ValidationError, model_validator

from raytune_ft.core.errors import InputError
from raytune_ft.core.registry import Registry
from raytune_ft.core.settings import error_at
from raytune_ft.envs.options import Choice
from raytune_ft.tools.base import JobPath, ToolOptions, content_digest, files_at
from raytune_ft.tools.mcp_server import McpServer
from raytune_ft.tools.ready_made import Python, Search, Sql

BUILT_IN: dict[str, type[ToolOptions]] = {"mcp": McpServer, "python": Python, "search": Search, "sql": Sql}
FLAG_HELP = "A tool: file.py:function, file.py:Class, an MCP server's URL, python, sql=FILE or search=FOLDER."
MAIN_OPTION = {"mcp": "url", "search": "path", "sql": "path"}  # `{sql: FILE}` is `{use: sql, path: FILE}`


class ToolSpec(Choice):
    registry: ClassVar[Registry] = Registry("tools", BUILT_IN)

    seconds: PositiveFloat = 30  # for one call
    max_result_chars: PositiveInt = 2000
    concurrent: bool | None = None  # whether a user's code may run in threads; by default its source decides
    reads: tuple[JobPath, ...] = ()  # files and folders that its results depend on

    @staticmethod
    def options_class(thing: Any) -> type[ToolOptions] | None:
        return thing if isinstance(thing, type) and issubclass(thing, ToolOptions) else None

    @model_validator(mode="before")
    @classmethod
    def _from_a_short_form(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if isinstance(given.get("reads"), str):
            given = given | {"reads": [given["reads"]]}
        if "use" not in given and (use := next(filter(given.__contains__, MAIN_OPTION), None)):
            return {"use": use} | {MAIN_OPTION[use] if key == use else key: value for key, value in given.items()}
        return given

    @model_validator(mode="after")
    def _threads_only_for_users_code(self) -> Self:
        if self.concurrent is not None and self.use in BUILT_IN:
            raise error_at("concurrent", f"is for your own functions and classes; {self.use} always runs concurrently")
        return self

    def files(self) -> list[Path]:
        """The data that it reads, which `submit` takes along."""
        own = self.checked.files() if self.checked else []
        return own + [file for path in self.reads for file in files_at(path)]

    def fingerprint(self) -> str:
        keyed = self.model_copy(update={"reads": tuple(map(content_digest, self.reads)), "concurrent": None})
        return keyed._revised_digest()

    def _revised_digest(self) -> str:
        return self._digest(revision=self.checked.revision) if self.checked else self._digest()


Tools = Annotated[tuple[ToolSpec, ...], BeforeValidator(lambda one: [one] if isinstance(one, str | dict) else one)]


def from_flags(flags: Iterable[str]) -> tuple[ToolSpec, ...]:
    """Each may also list several, with commas between them."""
    specs = []
    for text in (part.strip() for flag in flags for part in flag.split(",") if part.strip()):
        use, _, value = ("mcp", "", text) if text.startswith(("http://", "https://")) else text.partition("=")
        try:
            specs.append(ToolSpec.model_validate({use: value} if use in MAIN_OPTION and value else text))
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise InputError(f"--tools {text}: {cause}. {FLAG_HELP}") from None
    return tuple(specs)
