"""Task scores from the base model to the export, a confusion matrix, and the rows that changed."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from raytune_ft.core.digests import digest_of
from raytune_ft.evaluation.answers import ScoredAnswer
from raytune_ft.evaluation.comparison import compare_scores, is_pass_fail, mean_interval, mean_of
from raytune_ft.report.answers import Example, side_by_side
from raytune_ft.report.run import Run, StageReport
from raytune_ft.report.words import model_after, task_score
from raytune_ft.stage.records import RewardComparison

_ROWS_SHOWN = 5
_MOST_LABELS = 20  # in a matrix; beyond that only the commonest mistakes are listed
_LONGEST_LABEL = 40


@dataclass(frozen=True)
class Scored:
    """One model's answers."""

    label: str
    answers: list[ScoredAnswer]
    rewards: dict[str, Any]  # the settings of those that scored them
    stage: StageReport

    def scores(self, reward: str) -> list[float | None]:
        return [each.rewards[reward] for each in self.answers]

    def shares(self, reward: str, other: "Scored") -> bool:
        """Whether it was scored by the other's reward of this name. Two stages may mean different ones."""
        own, meant = (one.rewards.get(reward, {}) | {"weight": 1} for one in (self, other))
        return reward in self.answers[0].rewards and own == meant

    @property
    def cut_off(self) -> int:
        return sum(each.cut_off for each in self.answers)


@dataclass(frozen=True)
class Cell:
    text: str
    interval: str
    missing: int
    bar: tuple[float, float, float] | None  # the mean and its interval, where all lie from 0 to 1


@dataclass(frozen=True)
class Confusion:
    labels: list[str]
    counts: Counter[tuple[str, str | None]]  # by the row's label and the given one; None is an answer without one

    @property
    def fits(self) -> bool:
        return len(self.labels) <= _MOST_LABELS

    @property
    def given(self) -> list[str | None]:
        return [*self.labels, *([None] if any(given is None for _, given in self.counts) else [])]

    def total(self, label: str) -> int:
        return sum(count for (own, _), count in self.counts.items() if own == label)

    @property
    def mistakes(self) -> list[tuple[str, str | None, int]]:
        return [(own, given, count) for (own, given), count in self.counts.most_common() if own != given][:_MOST_LABELS]


@dataclass(frozen=True)
class RowGroup:
    title: str
    count: int
    examples: list[Example]


@dataclass
class Scoreboard:
    """The models of a run that answered the same rows, in the order that they were made."""

    models: dict[str, Scored] = field(default_factory=dict)

    @property
    def trained(self) -> Scored:
        return [model for model in self.models.values() if model.stage.kind != "export"][-1]

    @property
    def exports(self) -> list[Scored]:
        own = self.trained.stage.name
        return [model for model in self.models.values() if model.stage.kind == "export" and model.stage.parent == own]

    @property
    def rewards(self) -> list[str]:
        return self.trained.stage.ranked_rewards

    @property
    def lead(self) -> str:
        return self.rewards[0]

    @property
    def first(self) -> Scored:
        return next(model for model in self.models.values() if self._has(model, self.lead))

    @cached_property
    def gain(self) -> RewardComparison:
        return compare_scores(self.first.scores(self.lead), self.trained.scores(self.lead))

    def cell(self, model: Scored, reward: str) -> Cell | None:
        if not self._has(model, reward):
            return None
        known = {score for one in self.models.values() if self._has(one, reward) for score in one.scores(reward)}
        scores, pass_fail = model.scores(reward), is_pass_fail(known)
        mean, span, bar = mean_of(scores), mean_interval(scores), None
        if mean is not None and all(0 <= score <= 1 for score in known if score is not None):
            low, high = span or (mean, mean)
            bar = (mean, max(0, low), min(1, high))
        interval = " to ".join(task_score(end, pass_fail) for end in span or ())
        return Cell(task_score(mean, pass_fail), interval, scores.count(None), bar)

    @cached_property
    def confusion(self) -> Confusion | None:
        """Of the trained model: by a `label` reward, or else where right and wrong answers are a few short texts."""
        answers = self.trained.answers
        if name := next(iter(answers[0].labels), None):
            counts = Counter((each.labels[name][0], each.labels[name][1]) for each in answers)
            return Confusion(sorted({label for pair in counts for label in pair if label is not None}), counts)
        labels = {(each.reference or "").strip() for each in answers}
        are_labels = all(0 < len(label) <= _LONGEST_LABEL for label in labels) and 1 < len(labels) <= len(answers) / 3
        if not (are_labels and self.gain.pass_fail and self.trained.rewards[self.lead].get("use") == "exact_answer"):
            return None
        counts = Counter()
        for each in answers:
            own, text = (each.reference or "").strip(), each.answer.strip()
            counts[own, own if each.rewards[self.lead] else text if text in labels - {own} else None] += 1
        return Confusion(sorted(labels), counts)

    @property
    def row_groups(self) -> list[RowGroup]:
        """By the leading reward, the largest changes first."""
        first, trained = self.first, self.trained
        groups = [self._changed("Mended", first, trained, 1), self._changed("Broken", first, trained, -1)]
        if self.gain.pass_fail:
            pairs = zip(first.scores(self.lead), trained.scores(self.lead), strict=True)
            groups.append(
                self._group("Still wrong", first, trained, [at for at, pair in enumerate(pairs) if pair == (0, 0)])
            )
        groups += [self._changed(f"Broken in the {export.label}", trained, export, -1) for export in self.exports]
        return groups

    def _changed(self, title: str, old: Scored, new: Scored, sign: int) -> RowGroup:
        pairs = enumerate(zip(old.scores(self.lead), new.scores(self.lead), strict=True))
        changes = {at: sign * (b - a) for at, (a, b) in pairs if a is not None and b is not None and sign * (b - a) > 0}
        return self._group(title, old, new, sorted(changes, key=lambda at: -changes[at]))

    def _group(self, title: str, old: Scored, new: Scored, places: list[int]) -> RowGroup:
        examples = [side_by_side(old.answers[at], new.answers[at]) for at in places[:_ROWS_SHOWN]]
        return RowGroup(title, len(places), examples)

    def _has(self, model: Scored, reward: str) -> bool:
        return model.shares(reward, self.trained)


def scoreboards(run: Run) -> list[Scoreboard]:
    """One for each set of validation rows, since scores on different rows can't be compared."""
    boards: dict[str, Scoreboard] = {}
    for stage in run.stages.values():
        before, after = stage.scored.get("before"), stage.scored.get("after")
        rows = digest_of([[each.prompt, each.reference] for each in after or ()])
        if before and after:
            models = boards.setdefault(rows, Scoreboard()).models
            start, end = model_after(stage.parent), model_after(stage.name)
            own = Scored(start, before, stage.held_out_rewards, stage)
            if start not in models or not models[start].shares(stage.ranked_rewards[0], own):
                models[start] = own
            models[end] = Scored(end, after, stage.held_out_rewards, stage)
        elif after and stage.kind == "export" and rows in boards and stage.parent:
            label = f"{gguf} GGUF file" if (gguf := stage.settings.get("gguf")) else "merged model"
            boards[rows].models[stage.name] = Scored(label, after, run.stages[stage.parent].held_out_rewards, stage)
    return list(boards.values())
