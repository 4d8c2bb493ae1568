"""Settings of the form `{use: NAME, ...options}`, whose options depend on what is used."""

from collections.abc import Mapping
from typing import Any

from pydantic import ConfigDict, ValidationInfo
from pydantic_core import to_jsonable_python

from raytune_ft.core import plugins
from raytune_ft.core.digests import digest_of
from raytune_ft.core.errors import did_you_mean
from raytune_ft.core.secrets import resolved, without_secrets
from raytune_ft.core.settings import Settings, error_at, job_folder


class Choice(Settings):
    """A built-in's options are checked here and get their defaults. A plug-in's wait until it is loaded."""

    model_config = ConfigDict(extra="allow")

    use: str

    @property
    def options(self) -> dict[str, Any]:
        """A plug-in's come with their secrets resolved: they are for calling it, and never for a record."""
        options = dict(self.model_extra or {})
        return resolved(options) if plugins.is_plugin(self.use) else options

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
                raise error_at("use", str(error)) from None
        if use not in built_in:
            raise error_at("use", f"unknown name '{use}'; {did_you_mean(use, built_in)} (your own is file.py:thing)")
        known = [field.alias or name for name, field in (built_in[use].model_fields | cls.model_fields).items()]
        for key in options:
            if key not in known:
                raise error_at(str(key), f"{use} has no option '{key}'; {did_you_mean(str(key), known)}")
        checked = built_in[use].model_validate(options, context=info.context)
        return given | checked.model_dump(mode="json", by_alias=True)

    def _digest(self, built_in: type[Settings] | None, leave_out: set[str], **more: Any) -> str:
        """Options at their defaults are left out, so that a new one changes no key."""
        own = self.model_dump(mode="json", include=set(type(self).model_fields), exclude_defaults=True)
        if built_in is None:
            return digest_of([own | {"use": plugins.fingerprint(self.use)}, without_secrets(self.model_extra)])
        defaults = {
            field.alias or name: to_jsonable_python(field.get_default(call_default_factory=True))
            for name, field in built_in.model_fields.items()
            if not field.is_required()
        }
        options = {name: value for name, value in (self.model_extra or {}).items() if value != defaults.get(name, ...)}
        if "arguments" in options:  # an adapter hands them to the user's code
            options["arguments"] = without_secrets(options["arguments"])
        return digest_of([own, {name: value for name, value in options.items() if name not in leave_out} | more])
