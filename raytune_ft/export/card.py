"""The model card: origin, data, settings, scores and what verification found."""

import html
import re
from pathlib import Path
from typing import Any

import yaml

from raytune_ft.export.published import published_kind, published_settings

_METRICS = {
    "merged_kl": "KL from the trained to the merged model, nats a token",
    "merged_top1": "Top-1 agreement of the merged with the trained model",
    "adapter_kl": "KL from the trained model to its base: what the adapter changes",
    "merged_kept": "Share of the change from the base that the merged model keeps",
    "gguf_kept": "Share of the change from the base that the GGUF file keeps",
    "gguf_kl": "KL from the merged model to the GGUF file",
    "gguf_top1": "Top-1 agreement of the GGUF file with the merged model",
    "gguf_same_tokens": "llama.cpp gives the same token ids",
    "gguf_same_template": "llama.cpp gives the same chat prompts",
    "gguf_stops": "llama.cpp stops at the end of an answer",
}
_YES_OR_NO = {"gguf_same_tokens", "gguf_same_template", "gguf_stops"}


def model_card(
    name: str, source: dict[str, Any], origin: dict[str, Any], files: dict[str, str], report: dict[str, Any]
) -> str:
    """`source` is the model that training began with, and `files` describes each file or folder."""
    header: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["raytune-ft"]}
    base = Path(source["path"]).name
    if not Path(source["path"]).is_absolute() and "://" not in source["path"]:
        header["base_model"] = base = source["path"]
    revision = f" at revision {_text(source['revision'])}" if source.get("revision") else ""
    parts = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {_text(name)}",
        f"Made from {_text(base)}{revision}, whose licence applies.",
        _table(["File", "What it is"], [[file, what] for file, what in files.items()]),
        *_training(origin),
        *_verification(report),
    ]
    if versions := origin.get("versions"):
        parts.append(_text("Trained with " + ", ".join(f"{name} {number}" for name, number in versions.items()) + "."))
    return "\n\n".join(parts) + "\n"


def _training(origin: dict[str, Any]) -> list[str]:
    if "stage" not in origin:
        return ["## Training", "The model came without a record of its data, settings or scores."]
    stages = [*origin.get("parents", ()), origin["stage"]]
    summary = [
        [each["name"], published_kind(each["kind"]), each.get("steps", ""), each.get("tokens", "")] for each in stages
    ]
    parts = ["## Training", _table(["Stage", "Kind", "Steps", "Tokens"], summary)]
    for stage in stages:
        settings = yaml.safe_dump(published_settings(stage.get("settings", {})), sort_keys=False, allow_unicode=True)
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", settings))])
        parts += [f"### Data and settings of {_text(stage['name'])}", f"{fence}yaml\n{settings}{fence}"]
    # The other metrics are the log of the last training batch.
    scores = [[name, value] for name, value in origin.get("metrics", {}).items() if name.startswith("eval.")]
    if not scores:
        return [*parts, "## Scores", "None: the last stage held nothing out."]
    where = "Of the trained model, on the rows or episodes that its last stage held out."
    return [*parts, "## Scores", where, _table(["Metric", "Value"], scores)]


def _verification(report: dict[str, Any]) -> list[str]:
    metrics = report["metrics"]
    parts = ["## Verification", f"Result: {_text(report['verification'])}."]
    if metrics:
        rows = [
            [label, ("yes" if metrics[key] else "no") if key in _YES_OR_NO else metrics[key]]
            for key, label in _METRICS.items()
            if key in metrics
        ]
        where = f"On {metrics['tokens']} tokens of the answers to {metrics['prompts']} {report['prompts']} prompts."
        parts += [where, _table(["Metric", "Value"], rows)]
    if scores := [[name, value] for name, value in metrics.items() if name.startswith("eval.")]:
        file = "GGUF file" if "gguf_kl" in metrics else "merged model"
        parts += [f"The {file} on the rows that the last stage held out:", _table(["Metric", "Value"], scores)]
    return parts


def _table(heads: list[str], rows: list[list[Any]]) -> str:
    lines = [heads, ["---"] * len(heads), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())
    return re.sub(r"([\\`*\[\]|])", r"\\\1", html.escape(text, quote=False))
