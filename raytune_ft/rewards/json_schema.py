"""1 if the answer is JSON that fits a schema, else 0."""

import json
import math
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from raytune_ft.core.answers import after_thinking, first_block
from raytune_ft.core.errors import InputError
from raytune_ft.core.settings import job_folder
from raytune_ft.rewards.base import Group, Reward, Row


class JsonSchema(Reward):
    definition: dict[str, Any] = Field(alias="schema")  # given in place, or as the path of a JSON file
    json_only: float = 0.0  # for JSON that doesn't fit

    @field_validator("definition", mode="before")
    @classmethod
    def _read_and_check(cls, given: Any, info: ValidationInfo) -> Any:
        import jsonschema

        if isinstance(given, str):
            file = job_folder(info) / Path(given).expanduser()
            try:
                given = json.loads(file.read_bytes())
            except (OSError, ValueError) as error:
                raise ValueError(f"{file} could not be read: {error}") from None
        if isinstance(given, dict):
            try:
                jsonschema.validators.validator_for(given).check_schema(given)
            except jsonschema.SchemaError as error:
                raise ValueError(f"not a JSON schema, at {error.json_path}: {error.message}") from None
        return given

    def score(self, group: Group) -> list[float]:
        import jsonschema
        from referencing import Registry
        from referencing.exceptions import Unresolvable

        # With a registry of its own, a reference to a URL is an error, not a download.
        validator = jsonschema.validators.validator_for(self.definition)(self.definition, registry=Registry())
        try:
            return [self._judge(after_thinking(answer), validator) for answer in group.completions]
        except Unresolvable as error:
            raise InputError(f"the schema refers to '{error.ref}', which is not inside it") from None

    def cheats(self, row: Row) -> dict[str, str]:
        return {"format only": "[]" if self.definition.get("type") == "array" else "{}"}

    def _judge(self, answer: str, validator: Any) -> float:
        try:
            value = json.loads(first_block(answer, ("json",)) or answer, parse_float=_finite, parse_constant=_finite)
            return 1.0 if validator.is_valid(value) else self.json_only
        except (ValueError, OverflowError, RecursionError):
            return 0.0


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return number
