"""Settings of the form `{use: NAME, ...options}`, whose options depend on what is used."""

from collections.abc import Mapping
from typing import Any, NoReturn

from pydantic import ConfigDict, ValidationError, ValidationInfo

from raytune_ft.core import plugins
from raytune_ft.core.digests import digest_of
from raytune_ft.core.errors import did_you_mean
from raytune_ft.core.settings import Settings, job_folder


class Choice(Settings):
    """A built-in's options are checked here and get their defaults. A plug-in's wait until it is loaded."""

    model_config = ConfigDict(extra="allow")

    use: str

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @classmethod
    def _complete(cls, given: Any, built_in: Mapping[str, type[Settings]], info: ValidationInfo) -> Any:
        if isinstance(given, str):
            given = {"use": given}
        if not isinstance(given, dict) or not isinstance(use := given.get("use"), str):
            return given
        options = {key: value for key, value in given.items() if key not in cls.model_fields}
        if plugins.is_plugin(use):
            try:
                digest_of(options)
            except TypeError as error:
                raise ValueError(f"options must be text, numbers, lists or mappings ({error})") from None
            try:
                return given | {"use": plugins.resolve(use, job_folder(info))}
            except ValueError as error:
                reject("use", use, str(error))
        if use not in built_in:
            reject("use", use, f"unknown name '{use}'; {did_you_mean(use, built_in)} (your own is file.py:thing)")
        known = [*built_in[use].model_fields, *cls.model_fields]
        for key, value in options.items():
            if key not in known:
                reject(str(key), value, f"{use} has no option '{key}'; {did_you_mean(str(key), known)}")
        return given | built_in[use].model_validate(options, context=info.context).model_dump(mode="json")

    def _digest(self, leave_out: set[str]) -> str:
        use = plugins.fingerprint(self.use) if plugins.is_plugin(self.use) else self.use
        return digest_of(self.model_dump(mode="json", exclude=leave_out) | {"use": use})


def reject(key: str, value: Any, message: str) -> NoReturn:
    """Fails validation at `key`, so that the message gets that key's line in the job file."""
    raise ValidationError.from_exception_data(
        "options", [{"type": "value_error", "loc": (key,), "input": value, "ctx": {"error": ValueError(message)}}]
    )
