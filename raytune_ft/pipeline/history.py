"""What a model's origin.json says of the rover that it was trained on."""

from pathlib import Path
from typing import Any

from raytune_ft.envs.rover.options import RoverOptions
from raytune_ft.models.origin import newest_first, read_origin

_PROMPT_OPTIONS = ("suggest_steering", "system_prompt", "user_prompt")


def rover_as_trained(model: Path | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The rover's options and the evaluation's limits in the model's newest stage that had a rover, if any."""
    for stage in newest_first(read_origin(model)) if model else ():
        settings = stage["settings"]
        on_rover = {
            part: given
            for part, given in (("rows", settings.get("data")), ("stage", settings), ("eval", settings.get("eval")))
            if isinstance(given, dict) and (given.get("env") or {}).get("use") == "rover"
        }
        if on_rover:
            return next(iter(on_rover.values()))["env"], on_rover.get("eval", {})
    return {}, {}


def unusual_rover_prompt(model: Path | None) -> dict[str, Any]:
    """The options in which the prompt that the model knows differs from the usual one."""
    trained, usual = rover_as_trained(model)[0], RoverOptions().model_dump()
    return {name: trained[name] for name in _PROMPT_OPTIONS if trained.get(name, usual[name]) != usual[name]}
