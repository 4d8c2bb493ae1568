"""`raytune-ft play`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from raytune_ft.cli.models import FromStage, LlamaCpp, TrustCode
from raytune_ft.cli.output import harmless, out, quietly, say
from raytune_ft.core.errors import InputError, RunError, did_you_mean

if TYPE_CHECKING:
    from raytune_ft.envs.interface import Replay

Subject = Annotated[str | None, typer.Argument(help="A hub name, a model, adapter or run's folder, or a GGUF file.")]
Seed = Annotated[int, typer.Option(min=0, help="The world. Evaluation uses 1, 4, 7 and so on.")]


def play(
    env: Annotated[str, typer.Option(metavar="NAME", help="The environment: a name, or file.py:Class.")],
    model: Subject = None,
    driver: Annotated[str | None, typer.Option(metavar="NAME", help="A scripted policy in place of a model.")] = None,
    task: Annotated[str | None, typer.Option(help="Left out: the first that the model trained on.")] = None,
    seed: Seed = 1,
    file: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="Save a picture (.png, .svg) or an animation (.gif) instead."),
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="An option of the environment.")
    ] = None,
    stage: FromStage = None,
    llama_cpp: LlamaCpp = None,
    trust_remote_code: TrustCode = False,
) -> None:
    """Run one episode of an environment, and print its steps or draw it."""
    play_episode(env, model, driver, task, seed, file, settings or [], stage, llama_cpp, trust_remote_code)


def play_episode(
    env: str,
    model: str | None,
    driver: str | None,
    task: str | None,
    seed: int,
    file: Path | None,
    settings: list[str],
    stage: str | None,
    llama_cpp: Path | None,
    trust_remote_code: bool,
    usual_task: str | None = None,
) -> None:
    from raytune_ft.core.pools import InProcessPool
    from raytune_ft.envs.episodes import Episode, describe, replay
    from raytune_ft.envs.service import Simulators
    from raytune_ft.evaluation.episodes import answer_tokens, record_episode
    from raytune_ft.pipeline.inference import answering, episodes_as_trained, model_folder, model_of_stage

    if (model is None) == (driver is None):
        raise InputError("give either a MODEL or --driver NAME")
    if model is None and stage is not None:
        raise InputError("--stage is for a run's folder, not for --driver")
    file = file and _picture_file(file.expanduser())
    name = f"scripted ({driver})" if model is None else Path(model.partition("?")[0]).absolute().name
    model = model and model_of_stage(model, stage)
    trained = model_folder(model) if model else None
    asked = episodes_as_trained(trained, "--env", {"use": env}, settings, {}, trust_remote_code=trust_remote_code)
    description, spec = describe(asked.env), asked.env
    if driver is not None:
        asked = asked.model_copy(update={"driver": description.choose_driver(driver)})
    if file and not description.draws:
        raise InputError(f"--out: {spec.name} has no `draw` method, so no picture; without --out its steps are printed")
    if task is None:
        task = usual_task if usual_task in description.tasks else description.tasks[0]
    elif task not in description.all_tasks:
        raise InputError(f"--task: {spec.name} has no task '{task}'; {did_you_mean(task, description.all_tasks)}")
    pool = InProcessPool(Simulators)
    if model is None:
        record = record_episode(None, pool, asked, task, seed)
    else:
        with quietly(), answering(model, None, llama_cpp, trust_remote_code, answer_tokens(asked)) as sampler:
            record = record_episode(sampler, pool, asked, task, seed)
    if (episode := replay(spec, record)) is None:
        raise RunError(f"{spec.name} is not reproducible: the same answers gave another score")

    from raytune_ft.report import pictures

    if file:
        file.write_bytes(pictures.picture(spec, episode, name, file.suffix.lower().removeprefix(".")))
    else:
        _show_steps(episode)
    with Episode(spec, task, seed) as world:
        out.print(harmless(f"{task}, seed {seed}: {pictures.caption(world, episode)}; score {episode.score:.3f}"))
    if file:
        say(out, "saved", "dim", str(file))


def _picture_file(file: Path) -> Path:
    if file.suffix.lower() not in (".png", ".svg", ".gif"):
        raise InputError(f"--out {file}: the name should end in .png, .svg or .gif")
    if file.is_dir() or not file.parent.is_dir():
        raise InputError(f"--out {file}: {'that is a folder' if file.is_dir() else f'no folder {file.parent}'}")
    return file


def _show_steps(episode: "Replay") -> None:
    """Of each prompt, the messages that the one before it didn't have, or else its last."""
    seen: list[dict[str, str]] = []
    for turn, answer, after in zip(episode.turns, episode.answers, episode.turns[1:], strict=False):
        for message in [each for each in turn.prompt[:-1] if each not in seen] + turn.prompt[-1:]:
            say(out, str(message.get("role")), "dim", str(message.get("content")))
        say(out, f"answer ({'' if after.valid else 'invalid, '}reward {after.reward:.3g})", "bold", answer)
        seen = [*turn.prompt, {"role": "assistant", "content": answer}]
