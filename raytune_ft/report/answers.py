"""Sample prompts and answers, arranged to be read side by side."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from raytune_ft.evaluation.answers import ScoredAnswer
from raytune_ft.report.run import StageReport

_LONGEST = 2400
_PROMPT_LINES, _PROMPT_CHARACTERS = 12, 700
_WORTH_FOLDING = 200
_ANSWERS_OF_A_GROUP = 4
_SAMPLES = 3


@dataclass(frozen=True)
class Prompt:
    start: str  # folded away
    end: str


@dataclass(frozen=True)
class Answer:
    label: str
    text: str
    cut: bool = False
    scores: str = ""


@dataclass(frozen=True)
class Example:
    title: str
    prompt: Prompt
    answers: list[Answer]
    more: int = 0


def before_and_after(stage: StageReport) -> list[Example]:
    if before := stage.scored.get("before"):
        after, count = stage.scored.get("after"), min(_SAMPLES, len(before))
        places = [at * len(before) // count for at in range(count)]
        return [side_by_side(before[at], after[at] if after else None) for at in places]
    kept = stage.answers
    labels = {"before": "Before", "after": "After", "expected": "In the data"}
    return [
        Example(
            f"Prompt {at + 1}",
            _folded(prompt),
            [
                Answer(label, _bounded(kept[when][at]["text"]), kept[when][at]["cut"])
                for when, label in labels.items()
                if when in kept and kept[when][at]
            ],
        )
        for at, prompt in enumerate(kept.get("prompts", ()))
    ]


def side_by_side(before: ScoredAnswer, after: ScoredAnswer | None) -> Example:
    answers = [
        Answer(label, _bounded(_as_text(each.messages or each.answer)), each.cut_off, _scored(each.rewards))
        for label, each in (("Before", before), ("After", after))
        if each
    ]
    if before.reference is not None:
        answers.append(Answer("In the data", _bounded(before.reference)))
    return Example(before.where, _question_last(before.prompt), answers)


def _question_last(prompt: Any) -> Prompt:
    """Earlier messages, such as the system prompt, are folded away."""
    if isinstance(prompt, str):
        return _folded(prompt)
    question = _folded(_as_text(prompt[-1].get("content")))
    return Prompt(_bounded(f"{_as_text(prompt[:-1])}\n\n{question.start}".strip()), question.end)


def sampled_groups(stage: StageReport) -> list[Example]:
    """Of each group's distinct answers the best and the worst, since it is their difference that teaches."""
    examples = []
    for group in stage.groups:
        best_first = sorted(group["answers"], key=lambda answer: -_weighted(answer["rewards"], stage.reward_weights))
        texts = [
            (_scored(each["rewards"]), _as_text(each.get("messages") or each["completion"])) for each in best_first
        ]
        ranked = list(Counter(texts).items())
        shown = ranked if len(ranked) <= _ANSWERS_OF_A_GROUP else [*ranked[: _ANSWERS_OF_A_GROUP - 1], ranked[-1]]
        answers = [
            Answer(f"{scores} ({times} times)" if times > 1 else scores, _bounded(text))
            for (scores, text), times in shown
        ]
        prompt = _folded(_as_text(group["prompt"]))
        examples.append(Example(f"Step {group['step']:,}", prompt, answers, len(ranked) - len(shown)))
    return examples


def _weighted(rewards: dict[str, float | None], weights: dict[str, float]) -> float:
    return sum(weights.get(name, 1.0) * value for name, value in rewards.items() if value is not None)


def _scored(rewards: dict[str, float | None]) -> str:
    return ", ".join(f"{name} {'not scored' if value is None else f'{value:z.2f}'}" for name, value in rewards.items())


def _as_text(prompt: Any) -> str:
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        return "\n\n".join(map(_message_text, prompt))
    return prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)


def _message_text(message: dict[str, Any]) -> str:
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    calls = [f"→ {function.get('name')}({_as_text(function.get('arguments'))})" for function in functions]
    return "\n".join(filter(None, [f"{message.get('role')}:", _as_text(message.get("content") or ""), *calls]))


def _folded(prompt: str) -> Prompt:
    """The question is at a prompt's end; a long start is mostly the system prompt, the same each time."""
    end = "".join(prompt.splitlines(keepends=True)[-_PROMPT_LINES:])[-_PROMPT_CHARACTERS:]
    if len(prompt) - len(end) < _WORTH_FOLDING:
        return Prompt("", prompt.rstrip())
    return Prompt(_bounded(prompt[: -len(end)].rstrip()), end.strip("\n"))


def _bounded(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}\n[{len(text) - _LONGEST:,} more characters]"
