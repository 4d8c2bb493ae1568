"""What every source of tools looks like to the service that runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationInfo

from raytune_ft.core.digests import digest_of, file_digest
from raytune_ft.core.errors import InputError
from raytune_ft.core.files import on_this_node
from raytune_ft.core.settings import job_folder
from raytune_ft.envs.options import Options

Schema = dict[str, Any]
ToolName = Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]


class TimedOut(Exception):
    """A call took longer than its tool's `seconds`."""


class Toolset:
    """The tools of one entry in `tools:`. One without state serves every conversation itself."""

    schemas: list[Schema]
    reward_name: str | None = None  # where it scores conversations itself
    warnings: Sequence[str] = ()  # for `check`

    def open(self, row: dict[str, Any]) -> "Toolset":
        """The toolset for one conversation."""
        return self

    def observation(self) -> str:
        """Text to add to the conversation's prompt."""
        return ""

    def call(self, name: str, arguments: dict[str, Any]) -> Any:
        """Raises TimedOut, ActorLost, or whatever the tool does."""
        raise NotImplementedError

    def outcome(self) -> dict[str, Any]:
        """Fields of the `Conversation`, once it has ended."""
        return {}

    def close(self) -> None: ...


class ToolOptions(Options):
    """The options of a built-in source of tools."""

    def toolset(self, seconds: float) -> Toolset:
        raise NotImplementedError

    def files(self) -> list[Path]:
        """Those that it reads."""
        return []


@dataclass
class TextTool(Toolset):
    """A ready-made tool. It takes one text, and keeps to its time limit by itself."""

    name: str
    description: str
    parameter: str
    about_parameter: str
    run: Callable[[str], str]
    warnings: Sequence[str] = ()

    def __post_init__(self) -> None:
        properties = {self.parameter: {"type": "string", "description": self.about_parameter}}
        parameters = {"type": "object", "properties": properties, "required": [self.parameter]}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        self.schemas = [{"type": "function", "function": function}]

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        if arguments.keys() != {self.parameter} or not isinstance(text := arguments[self.parameter], str):
            raise TypeError(f"{name} takes one argument, the text '{self.parameter}'")
        return self.run(text)


def _absolute(path: str, info: ValidationInfo) -> str:
    return str((job_folder(info) / Path(path).expanduser()).resolve())


JobPath = Annotated[str, AfterValidator(_absolute)]


def files_at(path: str) -> list[Path]:
    """The file, or all that the folder holds but for what is hidden."""
    place = Path(on_this_node(path))
    if not place.exists():
        raise InputError(f"no such file or folder: {place}")
    inside = [file for file in sorted(place.rglob("*")) if file.is_file() and "/." not in f"/{file.relative_to(place)}"]
    return [place] if place.is_file() else inside


def content_digest(path: str, files: Sequence[Path] | None = None) -> str:
    """Of those files at the path, or of all."""
    top, files = Path(on_this_node(path)), files_at(path) if files is None else files
    return digest_of({file.relative_to(top).as_posix(): file_digest(file) for file in files})
