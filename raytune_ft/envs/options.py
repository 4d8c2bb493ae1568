"""Settings of the form `{use: NAME, ...options}`, whose options depend on what is used."""

import json
from functools import lru_cache
from typing import Any, ClassVar

from pydantic import ConfigDict, ValidationInfo, model_validator
from pydantic_core import to_jsonable_python

from raytune_ft.core import plugins
from raytune_ft.core.digests import digest_of
from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.core.registry import Registry, is_users
from raytune_ft.core.secrets import references, resolved, revealed, without_secrets
from raytune_ft.core.settings import Settings, error_at, job_folder


class Options(Settings):
    """The options of a reward or an environment. Its fields are the keys beside `use`."""

    revision: ClassVar[int] = 1  # part of the stage's key: raised when the same options would give other results
    only_how_it_runs: ClassVar[set[str]] = set()  # options that stay out of the stage's key

    def by_content(self) -> dict[str, str]:
        """For the stage's key: digests in place of the options that name something else."""
        return {}


class Choice(Settings):
    """A registered name's options are checked here and get their defaults. A file's wait until it is loaded."""

    model_config = ConfigDict(extra="allow")
    registry: ClassVar[Registry]

    use: str

    @staticmethod
    def options_class(thing: Any) -> type[Options] | None:
        """None for a plain function or class, whose signature says what its options are."""
        raise NotImplementedError

    @model_validator(mode="before")
    @classmethod
    def _with_checked_options(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, str):
            given = {"use": given}
        if not isinstance(given, dict) or not isinstance(use := given.get("use"), str):
            return given
        try:
            if plugins.is_plugin(use):
                given, declared = given | {"use": plugins.resolve(use, job_folder(info))}, None
            elif use in cls.registry:
                declared = cls.options_class(cls.registry[use])
            else:
                raise ValueError(f"unknown name '{use}'; {did_you_mean(use, cls.registry)} (your own is file.py:thing)")
        except (ValueError, InputError) as error:
            raise error_at("use", str(error)) from None
        options = {key: value for key, value in given.items() if key not in cls.model_fields}
        if declared is None:
            try:
                digest_of(options)
            except TypeError as error:
                raise ValueError(f"options must be text, numbers, lists or mappings ({error})") from None
            return given
        known = [field.alias or name for name, field in (declared.model_fields | cls.model_fields).items()]
        for key in options:
            if key not in known:
                raise error_at(str(key), f"{use} has no option '{key}'; {did_you_mean(str(key), known)}")
        if not is_users(use):
            return given | declared.model_validate(options, context=info.context).model_dump(mode="json", by_alias=True)
        checked = declared.model_validate(revealed(options), context=info.context)
        stored = checked.model_dump(mode="json", by_alias=True)
        stored |= {key: value for key, value in options.items() if any(references(value))}
        if declared.model_validate(revealed(stored)) != checked:
            raise ValueError(f"the options of {use} change when they are stored as JSON, as workers get them")
        return given | stored

    @property
    def options(self) -> dict[str, Any]:
        """Those of a user's code come with their secrets resolved: they are for calling it, and never for a record."""
        options = dict(self.model_extra or {})
        return resolved(options) if is_users(self.use) else options

    @property
    def registered(self) -> Any:
        """What the name stands for. None for a file or a module, whose code isn't run to read a job."""
        return None if plugins.is_plugin(self.use) else self.registry[self.use]

    @property
    def checked(self) -> Any:
        """The options as an instance of the class that a registered name declares, if it does."""
        if (declared := self.options_class(self.registered)) is None:
            return None
        return validated(declared, revealed(self.model_extra) if is_users(self.use) else self.model_extra)

    def load(self) -> Any:
        return self.registered or plugins.load(self.use)

    def _digest(self, **more: Any) -> str:
        """Options at their defaults are left out, so that a new one changes no key."""
        own = self.model_dump(mode="json", include=set(type(self).model_fields), exclude_defaults=True)
        options = dict(self.model_extra or {})
        if plugins.is_plugin(self.use):
            own["use"] = plugins.fingerprint(self.use)
        elif version := self.registry.version(self.use):
            own["version"] = version
        if checked := self.checked:
            left_out = at_defaults(type(checked), options) | checked.only_how_it_runs
            options = {name: value for name, value in options.items() if name not in left_out}
            more |= checked.by_content()
        if is_users(self.use):
            options = without_secrets(options)
        elif "arguments" in options:  # an adapter hands them to the user's code
            options["arguments"] = without_secrets(options["arguments"])
        return digest_of([own, options | more])


def at_defaults(settings: type[Settings], values: dict[str, Any]) -> set[str]:
    defaults = {
        field.alias or name: to_jsonable_python(field.get_default(call_default_factory=True))
        for name, field in settings.model_fields.items()
        if not field.is_required()
    }
    return {name for name, value in values.items() if value == defaults.get(name, ...)}


def validated(declared: type[Options], options: Any) -> Any:
    """Remembered, since every episode asks."""
    return _validated(declared, json.dumps(options))


@lru_cache(maxsize=256)
def _validated(declared: type[Options], options: str) -> Options:
    return declared.model_validate(json.loads(options))
