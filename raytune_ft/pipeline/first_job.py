"""A first job for a user's own file: the kind of stage that its rows call for, sized by how many there are."""

import math
import os
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import regex

from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.data.left_over import LeftOver, flow
from raytune_ft.data.prepare import detect_kind
from raytune_ft.data.shapes import Kind
from raytune_ft.data.sources import Source, existing_files, format_of
from raytune_ft.data.survey import Survey, checkable_answers, holds_feedback, survey
from raytune_ft.pipeline.first_task import Answers, as_task
from raytune_ft.pipeline.starters import schema_line
from raytune_ft.stage.model_settings import ModelSpec


@dataclass(frozen=True)
class _Recipe:
    rows: Kind
    does: str
    most_epochs: int


_RECIPES = {
    "cpt": _Recipe("cpt", "continued pretraining, with a loss on every token", 1),
    "sft": _Recipe("sft", "supervised fine-tuning, with a loss on the answers alone", 3),
    "mcq": _Recipe("mcq", "multiple choice, with a loss on the right option's number", 3),
    "dpo": _Recipe("preference", "preference tuning; for a model that can't chat yet, use orpo", 2),
    "orpo": _Recipe("preference", "preference tuning without a reference model", 2),
    "grpo": _Recipe("prompts", "reinforcement learning from the model's own answers", 2),
    "kto": _Recipe("feedback", "preference tuning on thumbs up and down", 2),
    "reward": _Recipe("preference", "a reward model, for a later grpo stage or for `eval`", 1),
    "distill": _Recipe("prompts", "the model answers, and learns from a teacher at each of its tokens", 1),
    "generate": _Recipe("prompts", "answers each prompt, and keeps the best answers for the next stage", 3),
}
_ENOUGH_DOCUMENTS = 20
_ROWS_LOOKED_AT = 200
_OWN_REWARD = "my_rewards.py:my_function"


@dataclass(frozen=True)
class FirstJob:
    name: str
    text: str
    kind: str
    rows: int
    notes: list[str]
    lacks: str | None  # what the user has to write before the job can run


def first_job(
    source: Source,
    model: ModelSpec,
    folder: Path,
    kind: str | None = None,
    label: str | None = None,
    teacher: ModelSpec | None = None,
) -> FirstJob:
    """For a file in `folder`. It reads every row, but no tokenizer or weights."""
    if kind is not None and kind not in _RECIPES:
        raise InputError(f"--kind: unknown kind '{kind}'; {did_you_mean(kind, _RECIPES)}")
    if teacher and (kind := kind or "distill") not in ("distill", "generate"):
        raise InputError(f"--teacher makes a job of kind distill or generate, not {kind}")
    if kind == "distill" and not teacher:
        raise InputError("--kind distill needs --teacher, a larger model with the same vocabulary")
    notes: list[str] = []
    if label is not None:
        if (kind := kind or "sft") not in ("sft", "grpo"):
            raise InputError(f"--label makes a job of kind sft or grpo, not {kind}")
        source, notes = as_task(source, label, "completion" if kind == "sft" else "answer")
    elif kind != "cpt" and (columns := _columns_of_labelled_text(source)):
        source = source.model_copy(update={"columns": columns})
        notes.append(f"'{columns['completion']}' is taken as the answer to each text; --kind cpt trains on the texts")
    rows = detect_kind([source])
    answers = checkable_answers(source) if rows in ("sft", "prompts") else None
    column = answers.column if answers else None
    if kind is None and rows == "sft" and holds_feedback(source):
        kind = "kto"
        notes.append("the answers have thumbs up and down; --kind sft trains on the good ones alone")
    if kind is None:
        kind = next(name for name, recipe in _RECIPES.items() if recipe.rows == rows)
        if answers and not answers.are_replies:
            kind = "grpo"
            notes.append("the rows have answers that a reward can check; --kind sft trains on the answers themselves")
    source, found = _surveyed(source, _RECIPES[kind].rows)
    lacks = None
    needs_reward = kind == "grpo" or (kind == "generate" and not teacher)
    scoring = _rewards(column) if needs_reward or (kind == "generate" and column) else []
    if kind == "generate":
        scoring += [f"answers: {8 if scoring else 1} # to each prompt"]
    if teacher:
        scoring += [f"{'teacher' if kind == 'distill' else 'model'}: {flow(_from(folder, teacher.path))}"]
    if kind == "sft" and not found.all_alike:
        scoring = _evaluation(Answers.of(source))
    if needs_reward and not column:
        lacks = (
            f"the rows have no short answers to check, so the job can't run until you write its reward, {_OWN_REWARD}"
        )
    if found.all_alike:
        notes.append("there is only one distinct row, so none is held out for validation")
    stem = unicodedata.normalize("NFC", Path(source.path).name.split(".")[0])
    name = regex.sub(r"[^\w-]+", "-", stem).strip("-")[:60] or "job"
    return FirstJob(name, _text(name, source, model, folder, kind, found, scoring), kind, found.rows, notes, lacks)


def _columns_of_labelled_text(source: Source) -> dict[str, Any] | None:
    """For texts beside one column of classes, whatever its name. Any other doubt is the user's to settle."""
    if detect_kind([source]) != "cpt":
        return None
    try:
        survey(source.model_copy(update={"limit": min(source.limit or _ROWS_LOOKED_AT, _ROWS_LOOKED_AT)}), "sft")
    except LeftOver as doubt:
        if len(doubt.names) > 1:
            raise InputError(
                f"{doubt}\nOr name the column to predict with --label, or choose `--kind cpt` for pretraining."
            ) from None
        return doubt.columns
    return None


def _surveyed(source: Source, rows: Kind) -> tuple[Source, Survey]:
    """A text file is one document, of which nothing could be held out. So a few files are read in smaller parts."""
    found = survey(source, rows)
    is_text = not source.on_hub and any(format_of(file) == "text" for file in existing_files(source))
    for unit in ("paragraph", "line") if rows == "cpt" and is_text and not source.text_rows else ():
        if found.rows < _ENOUGH_DOCUMENTS:
            finer = source.model_copy(update={"text_rows": unit})
            if (more := survey(finer, rows)).rows > found.rows:
                source, found = finer, more
    return source, found


def _text(
    name: str, source: Source, model: ModelSpec, folder: Path, kind: str, found: Survey, scoring: list[str]
) -> str:
    held_out = (
        0 if found.all_alike else float(f"{min(0.1, (64 if kind in ('grpo', 'distill') else 500) / found.rows):.1g}")
    )
    data = source.model_dump(mode="json", exclude_defaults=True) | {"path": _from(folder, source.path)}
    stage = [f"kind: {kind} # {_RECIPES[kind].does}"]
    if source.system or source.prompt:
        stage += [f"data: # {found.rows:,} rows", *(f"  {key}: {flow(value)}" for key, value in data.items())]
    else:
        stage.append(f"data: {flow(data if len(data) > 1 else data['path'])} # {found.rows:,} rows")
    stages = {kind: stage}
    if kind == "generate":
        stages = {kind: stage + scoring, "sft": (stage := ["kind: sft", f"data: {{stage: {kind}}}"])}
        scoring = []
    if held_out:
        stage.append(f"validation: {held_out:f}".rstrip("0") + " # held out, and scored before, during and after")
    stage += scoring
    if found.has_teacher:
        stage.append("kd_alpha: 0.5 # the share of the loss that follows the rows' teacher_probs")
    stage += [
        "train: # takes the names of TRL's config classes",
        *(f"  {line}" for line in _train(kind, found, 1 - held_out)),
        "  # learning_rate: 1e-4 # the default fits the kind of stage, with LoRA or without",
        "  # micro_tokens: 4096 # the tokens in one forward pass: lower it if memory runs out",
        "  # report_to: tensorboard # or wandb, mlflow",
    ]
    lines = [
        "# `raytune-ft check` on this file shows what would be trained on, and `raytune-ft run` trains.",
        f"name: {flow(name)} # results go to runs/{name}",
        "model:",
        f"  path: {flow(_from(folder, model.path))}",
        "  # quantize: nf4 # QLoRA, where the model is too large for the GPU",
        "lora: {r: 16, alpha: 32} # null trains every weight",
        "",
        "stages:",
        *(line for key, own in stages.items() for line in (f"  {key}:", *(f"    {each}" for each in own))),
        "",
        "  # ship: {kind: export, from: reward} # a merged sequence classifier"
        if kind == "reward"
        else "  # ship: {kind: export, gguf: q8_0} # a merged model, and a file for llama.cpp and Ollama",
    ]
    return schema_line(".") + "\n".join(lines) + "\n"


def _rewards(column: str | None) -> list[str]:
    if not column:
        return ["rewards:", f"  mine: {_OWN_REWARD} # yours to write: (completions, **columns) -> a score for each"]
    reward = f"right: {{use: exact_answer, column: {flow(column)}}} # 1 where the conclusion is the row's answer"
    return ["rewards:", f"  {reward}", f"  # mine: {_OWN_REWARD}"]


def _evaluation(answers: Answers) -> list[str]:
    if (reward := answers.reward()) is None:
        return []
    name, settings, gives = reward
    return [
        "eval: # greedy answers to the held-out rows, from the starting model too",
        "  rewards:",
        f"    {name}: {flow(settings if len(settings) > 1 else settings['use'])} # {gives}",
        f"  max_answer_tokens: {answers.longest + 8}",
    ]


def _train(kind: str, found: Survey, share: float) -> list[str]:
    """Learning rates and length limits are left to their defaults, which follow LoRA and the data."""
    recipe, rows, lines = _RECIPES[kind], max(1, math.floor(found.rows * share)), []
    if kind == "cpt":
        tokens = found.size * share / 4
        length = _power_of_two(tokens / 200, 128, 1024)
        rows = max(1, int(tokens / length))
        lines = [f"max_length: {length} # documents are joined into rows of this many tokens"]
    batch = min(_power_of_two(rows / 250, 8, 32), _power_of_two(rows, 2 if kind == "kto" else 1, 32))
    epochs = min(recipe.most_epochs, 3 if rows < 5_000 else 2 if rows < 20_000 else 1)
    if kind == "grpo":
        batch = _power_of_two(rows / 100, 2 if rows > 1 else 1, 8)
        epochs = epochs if rows < 1_000 else 1
        lines += [f"batch_size: {8 * batch} # answers in one step: 8 to each prompt", "num_generations: 8"]
    else:
        lines += [f"batch_size: {batch} # rows in one step"]
    steps = math.ceil(epochs * rows / batch)
    lines = [f"num_train_epochs: {epochs} # about {steps:,} steps", *lines, "lr_scheduler_type: cosine"]
    if steps >= 20:
        lines += ["warmup_ratio: 0.05", *["eval_steps: 0.2 # validates after each fifth"] * (share < 1)]
    return lines


def _power_of_two(at_most: float, low: int, high: int) -> int:
    return min(high, max(low, 2 ** math.floor(math.log2(max(1, at_most)))))


def _from(folder: Path, path: str) -> str:
    """Relative where the two lie together, so that they can be moved together."""
    if not Path(path).is_absolute():
        return path
    start = folder.resolve()
    near = Path(path).is_relative_to(start) or (
        Path(path).is_relative_to(Path.cwd()) and start.is_relative_to(Path.cwd())
    )
    return os.path.relpath(path, start) if near else path
