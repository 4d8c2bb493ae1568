"""The known faults of format 1 that touched a stage, as far as its records show."""

from collections.abc import Iterator
from typing import Any

from raytune_ft.core.files import read_json
from raytune_ft.rewards.settings import REWARDS
from raytune_ft.stage.folder import StageFolder
from raytune_ft.stage.origin import ORIGIN_FILE, newest_first, read_origin


def known_faults(folder: StageFolder, status: dict[str, Any]) -> list[str]:
    faults = list(_faults(folder, status))
    remedy = "To redo it and the stages after it, delete its folder, or run with another --out"
    return [f"made by an earlier release, in which {'; and '.join(faults)}. {remedy}"] if faults else []


def _faults(folder: StageFolder, status: dict[str, Any]) -> Iterator[str]:
    truncated = status.get("data", {}).get("truncated", {})
    if cut := sum(count for reason, count in truncated.items() if "max_tokens" not in reason):
        yield f"{cut:,} rows were cut to fit ({', '.join(truncated)})"
    if status["kind"] == "export":
        yield "an export left out the trained system prompt, and was not tested for how much of the training it keeps"
    if not (history := newest_first(origin := read_origin(folder.model))):
        return
    settings, *earlier = (stage["settings"] for stage in history)
    yield from _in_the_data(settings, earlier)
    if origin != read_json(folder.model / ORIGIN_FILE):
        yield "a plug-in's secret was written to the run's records and model card: replace that secret"
    if settings.get("lora") and "learning_rate" not in settings["train"]:
        yield "LoRA got a learning rate meant for full fine-tuning, so it learned little"
    train = settings["train"]
    if train.get("lr_scheduler_type") == "constant" and (train.get("warmup_steps") or train.get("warmup_ratio")):
        yield "the warm-up was passed over"
    if status["kind"] == "grpo" and train.get("max_length"):
        yield "max_length was passed over"
    if status["kind"] == "mcq":
        yield "options were shuffled unasked, which makes an answer such as '1 and 2' false"
    on_several_workers = any(folder.checkpoints.glob("*/rng_state_1.pth"))
    for name, reward in settings.get("rewards", {}).items():
        if reward["use"] == "env_return" and on_several_workers:
            yield f"the reward {name} (env_return) saw only a part of any group that was split between workers"
        if getattr(REWARDS.get(reward["use"]), "revision", 1) > 1:
            yield f"the reward {name} ({reward['use']}) gave some wrong scores, so this result is suspect"


def _in_the_data(settings: dict[str, Any], earlier: list[dict[str, Any]]) -> Iterator[str]:
    from raytune_ft.pipeline.format_1.rereading import reread

    own = reread(settings, "data")
    yield from own.faults
    if not isinstance(validation := settings.get("validation"), float | list):
        return
    trained = [reread(stage, "data") for stage in earlier]
    if isinstance(validation, float):
        held, repeats = own, len(set(own.prompts)) < len(own.prompts)
    else:
        held, repeats, trained = reread(settings, "validation"), False, [own, *trained]
    if repeats or any(not set(held.prompts).isdisjoint(one.prompts) for one in trained):
        yield "prompts could be both held out and trained on, here or in an earlier stage, so its metrics are too good"
    elif not all(one.is_complete for one in (held, *trained)):
        yield "held-out prompts may have been trained on, which its data is too large or no longer there to show"
