"""`rewards probe`: groups of answers from a grpo stage's starting model, sampled and scored as training would."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Any

from raytune_ft.algorithms.grpo import GrpoStage
from raytune_ft.config.job import Job
from raytune_ft.core.errors import InputError
from raytune_ft.core.pools import InProcessPool
from raytune_ft.data.chat import Renderer, render_prompt
from raytune_ft.envs.service import Simulators
from raytune_ft.models.devices import Device
from raytune_ft.models.loading import load_model
from raytune_ft.models.tokenizers import load_tokenizer
from raytune_ft.pipeline.store import RECORD, RunStore
from raytune_ft.pipeline.tasks import plan_tasks
from raytune_ft.rewards.audit import good_answer
from raytune_ft.rewards.base import Row
from raytune_ft.rewards.service import Scorers, score_groups
from raytune_ft.rl.checking import encoder_of
from raytune_ft.rl.probe import SampledGroup, summarise
from raytune_ft.rollouts.loop import answer, play
from raytune_ft.rollouts.samplers import ModelSampler
from raytune_ft.stage import syncing
from raytune_ft.stage.base import StageContext, StageTask
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.training.data import prepared_rows

_FEWEST_PROMPTS, _MOST_PROMPTS, _SECONDS = 4, 64, 45
_FEW_GROUPS = 16
_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": None}  # as TRL has them
_NOT_APPLIED = {"repetition_penalty": 1.0, "generation_kwargs": None}


def probe_stages(
    job: Job, names: Sequence[str], out: str | None, prompts: int | None, note: Callable[[str], None]
) -> dict[str, dict[str, Any]]:
    """Starts no Ray, and writes nothing into the run. Without `prompts`, each stage gets about a minute."""
    store = RunStore.for_job(job, out)
    if store.storage.is_file(store.path / RECORD):
        store = RunStore.open(store.place)
    tasks, found = plan_tasks(job, store), {}
    for name in names:
        start, model, notes = _starting_model(job, tasks, store, name)
        for other, folder in tasks[name].uses.items():
            if folder.result() is None:
                raise InputError(f"stage {name} uses what stage {other} makes; first `run JOB --stage {other}`")
            syncing.fetch_stage(store.storage, folder.path)
        note(f"{name}: sampling {model}")
        try:
            probe = _Probe(job.stages[name], tasks[name], start)
            groups = probe.sample_groups(prompts)
        except InputError as error:
            raise InputError(f"stage {name}: {error}") from error
        summary = summarise(groups, probe.stage.rewards, probe.stage.train, probe.is_solved)
        found[name] = summary | {"model": model, "is_starting_model": not notes, "notes": notes + probe.notes(groups)}
    return found


def _starting_model(
    job: Job, tasks: Mapping[str, StageTask], store: RunStore, name: str
) -> tuple[ModelSpec, str, list[str]]:
    """The stage's own, or else the latest that is trained on the way to it. Gives its name and any caveat too."""
    untrained = []
    while (parent := tasks[name].parent) and parent.result() is None:
        untrained.append(name := str(job.stages[name].parent))
    if parent:
        syncing.fetch_model(store.storage, parent.model)
    model = f"the model of stage {job.stages[name].parent}" if parent else job.model.path
    caveat = (
        f"Stage {stage} is not trained with the job's present settings in {store.shown(store.path)}, so this is "
        f"{model}, which may answer quite differently. Train it with `run JOB --stage {stage}`, or name the run with "
        "--out."
        for stage in untrained[-1:]
    )
    return tasks[name].start, model, list(caveat)


class _Probe:
    def __init__(self, stage: Any, task: StageTask, start: ModelSpec) -> None:
        self.stage: GrpoStage = stage.for_task(task).with_tools()
        stage, device, self._seed = self.stage, Device.best(), task.seed
        self._context = StageContext(
            task, InProcessPool(Simulators), InProcessPool(Scorers), device.kind, will_run=False
        )
        self._tokenizer = load_tokenizer(task.source)
        self._rows = prepared_rows(stage, self._tokenizer, self._context).train
        self._agent = stage.agent(self._tokenizer, self._context)
        sampling: dict[str, Any] = {key: stage.train.get(key) or usual for key, usual in _SAMPLING.items()}
        self._sampler = ModelSampler(
            load_model(start, device),
            self._tokenizer,
            stage.answer_tokens,
            self._encode,
            fast=task.fast,
            seed=task.seed,
            **sampling | {"top_k": max(0, sampling["top_k"])},
        )

    def notes(self, groups: list[SampledGroup]) -> list[str]:
        notes = [
            f"The probe samples without train.{key}."
            for key, usual in _NOT_APPLIED.items()
            if self.stage.train.get(key, usual) != usual
        ]
        if self.stage.own_states:
            notes.append("The prompts are the stage's `data`, without own_states.")
        if len(groups) < min(_FEW_GROUPS, len(self._rows)):
            notes.append(
                f"{len(groups)} groups can miss a rare success; `--rows {_MOST_PROMPTS}` takes longer, and is surer."
            )
        return notes

    def sample_groups(self, prompts: int | None) -> list[SampledGroup]:
        """Of rows from all over the data. The batches double, for as long as the next will fit in the time."""
        order = Random(self._seed).sample(range(len(self._rows)), min(prompts or _MOST_PROMPTS, len(self._rows)))
        groups: list[SampledGroup] = []
        began, count = time.monotonic(), prompts or _FEWEST_PROMPTS
        while some := order[len(groups) :][: max(0, count)]:
            groups += self._groups(self._rows[some])
            spent = time.monotonic() - began
            count = min(len(groups), int((_SECONDS - spent) * len(groups) / spent))
        return groups

    def is_solved(self, group: SampledGroup) -> bool | None:
        if "episode" in group.row:
            return group.row["episode"]["arrived"]
        if (good := good_answer(group.row, self.stage.env, self.stage.rewards)) is None:
            return None
        # In a group of the usual size, which a user's function may count on.
        answers = [good, *group.answers[1:]]
        [scores] = self._scored([(group.row, answers, list(map(encoder_of(self._tokenizer), answers)))])
        pairs = {name: own[:2] for name, own in scores.items() if None not in own[:2]}
        return sum(self.stage.rewards[name].weight * (best - own) for name, (best, own) in pairs.items()) <= 0

    def _groups(self, batch: dict[str, list[Any]]) -> list[SampledGroup]:
        size = self.stage.generations
        rows = [json.loads(row) for row in batch["row"] for _ in range(size)]
        sampled = self._episodes(rows) if self.stage.whole_episodes else self._answers(rows, batch["prompt_ids"])
        parts = [list(map(list, zip(*sampled[at : at + size], strict=True))) for at in range(0, len(rows), size)]
        scored = self._scored([(own[0] if own == own[:1] * size else own, texts, ids) for own, texts, ids, _ in parts])
        return [
            SampledGroup(own[0], texts, cut_off, scores)
            for (own, texts, _, cut_off), scores in zip(parts, scored, strict=True)
        ]

    def _answers(self, rows: list[Row], prompts: list[list[int]]) -> list[tuple[Row, str, list[int], bool]]:
        if self._agent:
            trajectories = self._agent.converse(self._sampler, rows, seeds=range(len(rows)))
        else:
            trajectories = answer(self._sampler, [ids for ids in prompts for _ in range(self.stage.generations)])
        return [
            (row | one.columns, one.answer, one.completion_ids, bool(one.outcome.cut_short or last.cut_off))
            for row, one in zip(rows, trajectories, strict=True)
            for last in [one.steps[-1].completion]
        ]

    def _episodes(self, rows: list[Row]) -> list[tuple[Row, str, list[int], bool]]:
        """Each is scored at its middle step, as training scores a few."""
        env, limits = self.stage.env, self.stage.whole_episodes
        assert env and limits
        episodes = play(self._sampler, self._context.simulators, env, [row["state"] for row in rows], limits)
        if not all(episode.steps for episode in episodes):
            raise InputError("an episode is over before the first answer, so it has no step to train on")
        return [
            (row | one.row_at(env, at) | one.episode_column, said.text, said.ids, said.cut_off)
            for row, one in zip(rows, episodes, strict=True)
            for at in [len(one.steps) // 2]
            for said in [one.steps[at].completion]
        ]

    def _encode(self, prompt: Any) -> list[int]:
        """A row's prompt is ids already. An episode's is rendered at each step."""
        if isinstance(prompt, list) and isinstance(prompt[0], int):
            return prompt
        rendering = self.stage.rendering(self._seed)
        ids = render_prompt(self._tokenizer, prompt, rendering)
        room = min(rendering.limit - rendering.answer_tokens, rendering.max_prompt_length or len(ids))
        return Renderer(self._tokenizer, rendering).cut_start(ids, room)

    def _scored(self, groups: list[Any]) -> list[Any]:
        return score_groups(self._context.scorers, self.stage.rewards, self.stage.env, groups).result()
