"""A first job for a user's own file: the kind of stage that its rows call for, sized by how many there are."""

import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.data.prepare import detect_kind
from raytune_ft.data.shapes import Kind
from raytune_ft.data.sources import Source, existing_files, format_of
from raytune_ft.data.survey import Survey, answer_column, has_only_answers, survey
from raytune_ft.models.settings import ModelSpec
from raytune_ft.pipeline.starters import schema_line


@dataclass(frozen=True)
class _Recipe:
    rows: Kind
    does: str
    learning_rate: str  # for a LoRA adapter
    most_epochs: int


_RECIPES = {
    "cpt": _Recipe("cpt", "continued pretraining, with a loss on every token", "2e-4", 1),
    "sft": _Recipe("sft", "supervised fine-tuning, with a loss on the answers alone", "2e-4", 3),
    "mcq": _Recipe("mcq", "multiple choice, with a loss on the right option's number", "2e-4", 3),
    "dpo": _Recipe("preference", "preference tuning; for a model that can't chat yet, use orpo", "2e-5", 2),
    "orpo": _Recipe("preference", "preference tuning without a reference model", "1e-4", 2),
    "grpo": _Recipe("prompts", "reinforcement learning from the model's own answers", "2e-5", 2),
}
_BYTES_PER_TOKEN = 2.5  # of code and JSON; prose has more. A limit that is too high costs nothing.
_TEMPLATE_TOKENS = 64
_ENOUGH_DOCUMENTS = 20
_MOST_GRPO_STEPS = 200


@dataclass(frozen=True)
class FirstJob:
    name: str
    text: str
    kind: str
    rows: int
    notes: list[str]


def first_job(source: Source, model: ModelSpec, folder: Path, kind: str | None = None) -> FirstJob:
    """For a file in `folder`. It reads every row, but no tokenizer or weights."""
    if kind is not None and kind not in _RECIPES:
        raise InputError(f"--kind: unknown kind '{kind}'; {did_you_mean(kind, _RECIPES)}")
    rows = detect_kind([source])
    column = answer_column(source) if rows in ("sft", "prompts") else None
    notes = []
    if kind is None:
        kind = next(name for name, recipe in _RECIPES.items() if recipe.rows == rows)
        if column and has_only_answers(source, column):
            kind = "grpo"
            notes.append("the rows have answers that a reward can check; --kind sft trains on the answers themselves")
    source, found = _surveyed(source, _RECIPES[kind].rows)
    if kind == "grpo" and not column:
        notes.append("the rows have no short answers to check, so the reward only favours brevity: put in your own")
    if found.all_alike:
        notes.append("there is only one distinct row, so none is held out for validation")
    name = re.sub(r"[^\w-]+", "-", Path(source.path).name.split(".")[0]).strip("-")[:60] or "job"
    return FirstJob(name, _text(name, source, model, folder, kind, found, column), kind, found.rows, notes)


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
    name: str, source: Source, model: ModelSpec, folder: Path, kind: str, found: Survey, column: str | None
) -> str:
    held_out = 0 if found.all_alike else float(f"{min(0.1, (64 if kind == 'grpo' else 500) / found.rows):.1g}")
    data = source.model_dump(mode="json", exclude_defaults=True) | {"path": _from(folder, source.path)}
    stage = [
        f"kind: {kind} # {_RECIPES[kind].does}",
        f"data: {_flow(data if len(data) > 1 else data['path'])} # {found.rows:,} rows",
    ]
    if held_out:
        stage.append(f"validation: {held_out:f}".rstrip("0") + " # held out, and scored before, during and after")
    if kind == "grpo":
        stage += _rewards(column)
    if found.has_teacher:
        stage.append("kd_alpha: 0.5 # the share of the loss that follows the rows' teacher_probs")
    stage += [
        "train: # takes the names of TRL's config classes",
        *(f"  {line}" for line in _train(kind, found, 1 - held_out)),
        "  # micro_tokens: 4096 # the tokens in one forward pass: lower it if memory runs out",
        "  # report_to: tensorboard # or wandb, mlflow",
    ]
    lines = [
        "# `raytune-ft check` on this file shows what would be trained on, and `raytune-ft run` trains.",
        f"name: {_flow(name)} # results go to runs/{name}",
        "model:",
        f"  path: {_flow(_from(folder, model.path))}",
        "  # quantize: nf4 # QLoRA, where the model is too large for the GPU",
        "lora: {r: 16, alpha: 32} # null trains every weight, which wants a tenth of the learning rate",
        "",
        "stages:",
        f"  {kind}:",
        *(f"    {line}" for line in stage),
        "",
        "  # ship: {kind: export, gguf: q8_0} # a merged model, and a file for llama.cpp and Ollama",
    ]
    return schema_line(".") + "\n".join(lines) + "\n"


def _rewards(column: str | None) -> list[str]:
    if column:
        reward = f"right: {{use: exact_answer, column: {_flow(column)}}} # 1 where the conclusion is the row's answer"
    else:
        reward = "brief: {use: length, max: 64, zero_at: 256} # only an example: reward what you want to see"
    return ["rewards:", f"  {reward}", "  # mine: my_rewards.py:my_function"]


def _train(kind: str, found: Survey, share: float) -> list[str]:
    recipe, rows = _RECIPES[kind], max(1, math.floor(found.rows * share))
    length = _power_of_two(2 * (found.long_row / _BYTES_PER_TOKEN + _TEMPLATE_TOKENS), 512, 8192)
    if kind == "cpt":
        tokens = found.size * share / 4
        length = _power_of_two(tokens / 200, 128, 1024)
        rows = max(1, int(tokens / length))
    batch = min(_power_of_two(rows / 250, 8, 32), _power_of_two(rows, 1, 32))
    epochs = min(recipe.most_epochs, 3 if rows < 5_000 else 2 if rows < 20_000 else 1)
    if kind == "grpo":
        prompts = _power_of_two(rows / 100, 2 if rows > 1 else 1, 8)
        steps = min(_MOST_GRPO_STEPS, math.ceil(epochs * rows / prompts))
        lines = [
            f"max_steps: {steps}",
            f"batch_size: {8 * prompts} # answers in one step: 8 to each prompt",
            "num_generations: 8",
            "max_completion_length: 256 # tokens",
            f"max_length: {2 * length} # tokens; a longer prompt is cut",
        ]
    else:
        steps = math.ceil(epochs * rows / batch)
        meaning = (
            "documents are joined into rows of this many tokens" if kind == "cpt" else "tokens; a longer row is cut"
        )
        lines = [
            f"num_train_epochs: {epochs} # about {steps:,} steps",
            f"batch_size: {batch} # rows in one step",
            f"max_length: {length} # {meaning}",
        ]
    lines += [f"learning_rate: {recipe.learning_rate}", "lr_scheduler_type: cosine"]
    return lines + (["warmup_ratio: 0.05", "eval_steps: 0.2 # validates after each fifth"] if steps >= 20 else [])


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


def _flow(value: Any) -> str:
    """As YAML on one line, with quotes only where a name needs them."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    is_plain = isinstance(value, str) and re.fullmatch(r"(\.\./)*[A-Za-z/][\w./-]*", value)
    if is_plain and value.lower() not in ("true", "false", "null", "yes", "no", "on", "off"):
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
