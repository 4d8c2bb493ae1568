"""A job with a sweep, checked so that no trial is wasted on a search that could not mean anything."""

import math
import random
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from raytune_ft.algorithms.grpo import GrpoStage
from raytune_ft.config.document import Document
from raytune_ft.config.job import Job, override
from raytune_ft.config.sweep import Sweep
from raytune_ft.core.digests import digest_of
from raytune_ft.core.errors import InputError, changed_during_run, did_you_mean
from raytune_ft.core.extras import require
from raytune_ft.core.secrets import revealed
from raytune_ft.core.stage_paths import stages_named_in
from raytune_ft.envs.episodes import describe
from raytune_ft.models.identity import pin
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.sweep.ledger import Ledger, Trial
from raytune_ft.pipeline.tasks import plan_tasks
from raytune_ft.stage.base import StageTask
from raytune_ft.stage.folder import FORMAT
from raytune_ft.training.idle_settings import SWITCHES, IdleSetting, idle_settings
from raytune_ft.training.stage import TrainingStage

_WEIGHTED = ("reward", "eval.reward")
_POINTS_PROBED = 8


@dataclass(frozen=True)
class SweepPlan:
    document: Document
    store: RunStore
    sweep: Sweep
    stage: str
    revision: str | None  # the model's, pinned for all trials

    @classmethod
    def of(cls, document: Document, out: str | None = None) -> "SweepPlan":
        job = document.parse(Job)
        if job.sweep is None:
            raise InputError(f"{document.file} has no `sweep:` section")
        trained = [name for name, stage in job.stages.items() if isinstance(stage, TrainingStage)]
        name = job.sweep.stage or "".join(trained[-1:])
        if name not in trained:
            where = document.where(["sweep", "stage"])
            raise InputError(f"{where}: sweep.stage: '{name}' is not a training stage; {did_you_mean(name, trained)}")
        plan = cls(document, RunStore.for_job(job, out), job.sweep, name, job.model.revision)
        if job.sweep.searcher == "hyperopt":
            require("hyperopt", extra="hyperopt", wanted_for=f"{plan._where('searcher')}: sweep.searcher")
        plan._check_metrics()
        plan = replace(plan, revision=pin(job.model).revision)
        plan._check_space()
        return plan

    def job(self, params: dict[str, Any] | None = None) -> Job:
        """The plain job with these values in it."""
        document = self.document
        for path, value in (params or {}).items():
            document = override(document, tuple(path.split(".")), value, self._where("space", path))
        job = document.parse(Job)
        sweeps_the_model = any(path.split(".")[0] == "model" for path in params or ())
        model = job.model if sweeps_the_model else job.model.model_copy(update={"revision": self.revision})
        return job.model_copy(update={"sweep": None, "model": model})

    def job_of(self, trial: Trial) -> Job:
        return self.job(None if trial.is_own else trial.params)

    def chain(self, job: Job, format: int | None = None) -> list[StageTask]:
        """The stages that lead to the swept one, and last that one."""
        needed: set[str | None] = {self.stage}
        for name, stage in reversed(job.stages.items()):
            needed |= {stage.parent, *stages_named_in(stage)} if name in needed else set()
        names = [name for name in job.stages if name in needed]
        # Trials must be held to the same rows and defaults, and so to one format.
        format = format or self._format()
        tasks = plan_tasks(job, self.store, dict.fromkeys(names if format == 1 else names[-1:], format))
        return [tasks[name] for name in names]

    def own_params(self) -> dict[str, Any]:
        """None for a setting that the job leaves to TRL."""
        resolved = replace(self.document, values=self.job().model_dump(mode="json", by_alias=True))
        return {path: resolved.get(path.split("."), self.document.get(path.split("."))) for path in self.sweep.space}

    @property
    def key(self) -> str:
        """Trials are comparable while this holds. Budgets lie outside it, so raising them extends the sweep."""
        return self._key(self.chain(self.job())[-1])

    def require_unchanged(self, ledger: Ledger) -> None:
        """Each trial reads the job's files anew."""
        if self.key != ledger.key:
            raise changed_during_run("the sweep's data, model or plug-in")

    def _key(self, own: StageTask) -> str:
        asked = self.sweep.model_dump(mode="json", include={"metric", "rung_metric", "space"})
        return digest_of([own.key, revealed(asked) if own.format == 1 else asked])[:16]

    def _format(self) -> int:
        if not self.store.has_format_1_work():
            return FORMAT
        own = self.chain(self.job(), format=1)[-1]
        return 1 if own.format == 1 and Ledger.load(self.store.path, self._key(own)) else FORMAT

    @property
    def rung_metric(self) -> str:
        return self.sweep.rung_metric or self.sweep.metric

    def is_episodic(self, metric: str) -> bool:
        """Whether it comes from episode evaluation, not from validation rows."""
        return metric.removeprefix("eval.") not in self._row_metrics

    def warnings(self) -> list[str]:
        warnings = []
        weights = self._probed_weights()
        if len(set(weights)) > 1 and self._stage_of(self.job()).train.get("scale_rewards") not in ("none", False):
            shares = {tuple(round(w / (math.fsum(map(abs, some)) or 1), 6) for w in some) for some in weights}
            if len(shares) == 1:
                warnings.append(
                    "the space only rescales all reward weights together, which GRPO's normalisation cancels"
                )
            elif all(len(set(one)) > 1 for one in zip(*weights, strict=True)):
                warnings.append("GRPO's normalisation cancels the weights' common scale, so one of them can stay fixed")
        if self.sweep.confirm_episodes and not self.is_episodic(self.sweep.metric):
            warnings.append(f"confirm_episodes does nothing, since {self.sweep.metric} comes from validation rows")
        if self.sweep.trial_budget <= self.sweep.grid_size and self.sweep.gridded:
            warnings.append(f"the grid has {self.sweep.grid_size} points, more than sweep.trials leaves room for")
        return warnings

    @cached_property
    def can_pause(self) -> bool:
        """A sharded checkpoint lacks the reference model that `sync_ref_model` moves."""
        train = self._stage_of(self.job()).train
        return not (train.get("sync_ref_model") and (train.get("fsdp") or train.get("deepspeed")))

    @cached_property
    def _row_metrics(self) -> set[str]:
        return self._stage_of(self.job()).row_metrics

    def _stage_of(self, job: Job) -> TrainingStage:
        stage = job.stages[self.stage]
        assert isinstance(stage, TrainingStage)
        return stage

    def _where(self, *keys: str) -> str:
        return self.document.where(["sweep", *keys])

    def _check_metrics(self) -> None:
        stage = self._stage_of(self.job())
        metrics = set(self._row_metrics)
        if episodes := stage.episode_eval:
            metrics |= {"score", "valid", "arrived", *(f"{task}.score" for task in describe(episodes.env).tasks)}
        known = {f"eval.{name}" for name in metrics}
        for key, metric in (("metric", self.sweep.metric), ("rung_metric", self.rung_metric)):
            if metric in known:
                continue
            if metric in _WEIGHTED and len(set(self._probed_weights())) > 1:
                cause = (
                    "the weighted reward can't rank trials whose weights vary: larger weights would win by themselves"
                )
            elif not known:
                cause = f"stage {self.stage} reports nothing held out; give it `validation:` or `eval:`"
            else:
                cause = f"stage {self.stage} reports no held-out '{metric}'"
            choices = f"; choose from: {', '.join(sorted(known))}" if known else ""
            raise InputError(f"{self._where(key)}: sweep.{key}: {cause}{choices}")

    def _check_space(self) -> None:
        own = self.job()
        own_key, fingerprints = self.chain(own)[-1].key, self._metric_fingerprints(own)
        for path, values in self.sweep.space.items():
            jobs = [self.job({path: value}) for value in values.probes]
            where = f"{self._where('space', path)}: sweep.space: {path}"
            if any(self._metric_fingerprints(job) != fingerprints for job in jobs):
                raise InputError(f"{where} changes how the metric is measured, so its trials could not be compared")
            switches = {other for other in self.sweep.space if other.rpartition(".")[2] in SWITCHES} - {path}
            if not switches and (idle := next(filter(None, (self._idle(job, path) for job in jobs)), None)):
                raise InputError(f"{where}: {idle}")
            if len(values.values) > 1 and all(self.chain(job)[-1].key == own_key for job in jobs):
                raise InputError(f"{where} makes no difference to what stage {self.stage} learns")

    def _idle(self, job: Job, path: str) -> IdleSetting | None:
        found = idle_settings(self._stage_of(job))
        return next((idle for idle in found if path == ".".join(("stages", self.stage, *idle.keys))), None)

    def _metric_fingerprints(self, job: Job) -> list[Any]:
        """All that the metrics depend on, apart from the trained model."""
        stage = self._stage_of(job)
        return [
            stage.episode_eval
            if self.is_episodic(metric)
            else stage.metric_fingerprint(metric.removeprefix("eval."), job.seed)
            for metric in (self.sweep.metric, self.rung_metric)
        ]

    def _probed_weights(self) -> list[tuple[float, ...]]:
        """The reward weights at a few points of the space."""
        rng, weights = random.Random(0), []
        for _ in range(_POINTS_PROBED):
            point = {path: rng.choice(r.values) for path, r in self.sweep.space.items() if ".rewards" in path}
            try:
                stage = self._stage_of(self.job(point))
            except InputError:  # such as every weight at 0; its trial will fail and say so
                continue
            if isinstance(stage, GrpoStage):
                weights.append(tuple(reward.weight for reward in stage.rewards.values()))
        return [some for some in weights if len(some) == len(weights[0])]
