"""Run folders written by hand, with real episodes in them, and what a reader sees of their pages."""

import json
from functools import cache
from html.parser import HTMLParser

from raytune_ft.config.document import to_yaml
from raytune_ft.core.files import write_json
from raytune_ft.core.pools import InProcessPool
from raytune_ft.envs.service import Simulators
from raytune_ft.envs.settings import EnvEval
from raytune_ft.evaluation.episodes import evaluate_episodes
from raytune_ft.pipeline.sweep.ledger import Ledger, Trial
from raytune_ft.recipes.rover.actions import Action, write_action
from raytune_ft.report.page import write_report
from tests.envs.helpers import copying_policy

POLICIES = {
    "mute": lambda prompts: ["I am a rover."] * len(prompts),
    "straight": lambda prompts: [write_action(Action(1.0))] * len(prompts),
    "copying": copying_policy,
}


@cache
def driven(policy, replays=True):
    return evaluate_episodes(
        POLICIES[policy], InProcessPool(Simulators), EnvEval(env="rover", episodes=2), replays=replays
    )


def write_lines(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def steps(count, **figures):
    """Each figure is a number, or a function of the step."""
    usual = {"loss": lambda step: 2 / step, "train_time": lambda step: 10.0 * step, "tokens": lambda step: 500 * step}
    columns = usual | {"memory_gb": 2.5} | figures
    return [
        {"step": step} | {name: value(step) if callable(value) else value for name, value in columns.items()}
        for step in range(1, count + 1)
    ]


def answered(references, texts):
    """The lines of an answer file."""
    return [
        {"where": f"line {at}", "prompt": f"Ticket {at}", "reference": reference, "answer": text, "cut_off": False}
        | {"rewards": {"correct": float(text == reference)}, "labels": {}, "row": {}}
        for at, (reference, text) in enumerate(zip(references, texts, strict=True))
    ]


class Folder:
    def __init__(self, path, name="mine", model="some/model"):
        self.path, self.name, self.model, self._planned, self._settings = path, name, model, {}, {}

    def stage(self, name, kind="sft", *, log=(), evals=(), result=None, progress=None, settings=None, **files):
        """Without `result` it isn't done."""
        key = f"{len(self._planned):016x}"
        folder = self.path / "stages" / f"stage-{key}"
        self._planned[name] = {"kind": kind, "key": key, "from": ["model", *self._planned][-1], "trains": True}
        self._settings[name] = settings or {}
        write_json(self.path / "run.json", {"format": 1, "name": self.name, "stages": self._planned})
        (self.path / "job.yaml").write_text(to_yaml({"model": {"path": self.model}, "stages": self._settings}))
        for file, rows in {"metrics": log, "evals": evals, "samples": files.get("samples")}.items():
            if rows:
                write_lines(folder / f"{file}.jsonl", rows)
        usual = {"format": 1, "steps": len(log), "metrics": {}, "files": {"model": "model"}}
        stored = {"result": None if result is None else usual | result, "progress": progress}
        for file, value in (stored | {"answers": files.get("answers")}).items():
            if value:
                write_json(folder / f"{file}.json", value)
        return folder

    def driving_stage(self, name, kind, before, after, *, replays=True, result=None, **more):
        log = more.pop("log", steps(4))
        results = {"driving_before": driven(before, replays), "driving": driven(after, replays)}
        settings = {"eval": {"env": "rover"}} | more.pop("settings", {})
        evals = [
            {"step": step, "eval.score": one["score"], "eval.arrived": one["arrived"]}
            for step, one in zip((0, len(log)), results.values(), strict=True)
        ]
        return self.stage(name, kind, log=log, evals=evals, result=results | (result or {}), settings=settings, **more)

    def scored_stage(self, name, kind="sft", *, reward=None, settings=None, **answers):
        settings = settings or {"eval": {"rewards": {"correct": reward or {"use": "exact_answer"}}}}
        folder = self.stage(name, kind, result={}, settings=settings)
        for when, rows in answers.items():
            write_lines(folder / f"answers-{when}.jsonl", rows)
        return folder

    def sweep(self, stage, trials, confirmation=None):
        """Each trial is its params, state, value and note."""
        ledger = Ledger("sweepkey", stage, "eval.loss", False, None, seconds=600, confirmation=confirmation)
        for number, (params, state, value, note) in enumerate(trials):
            key = self._planned[stage]["key"] if number == 0 else f"{100 + number:016x}"
            ledger.trials.append(Trial(number, params, key, state, value, steps=4, seconds=60, note=note))
            if number:
                write_lines(self.path / "stages" / f"stage-{key}" / "metrics.jsonl", steps(4))
        ledger.save(self.path)


class Page(HTMLParser):
    """The text of the header and of each section, by its id, without what the charts hold."""

    def __init__(self, folder, **options):
        super().__init__()
        self.file, self._texts, self._part, self._in_chart = write_report(folder, **options), {}, "head", False
        self.feed(self.file.read_text())

    def handle_starttag(self, tag, attributes):
        if tag in ("header", "section", "nav", "footer"):
            self._part = dict(attributes).get("id", tag)
        self._in_chart |= tag == "svg"

    def handle_endtag(self, tag):
        self._in_chart &= tag != "svg"

    def handle_data(self, text):
        if not self._in_chart:
            self._texts.setdefault(self._part, []).extend(text.split())

    def __getitem__(self, part):
        return " ".join(self._texts.get(part, ()))
