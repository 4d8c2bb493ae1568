"""TRL's GRPOTrainer, given prompts that are already tokenised and rewards that run in the scorer actors."""

import json
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from trl import GRPOTrainer

from raytune_ft.core.files import append_row
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.rewards.service import score_groups
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.stages.reinforcing.advantages import signal_figures
from raytune_ft.stages.reinforcing.rollouts import Rollout
from raytune_ft.stages.training.stage import TrainerParts


class PreparedGrpoTrainer(GRPOTrainer):
    def __init__(
        self, parts: TrainerParts, rewards: Mapping[str, RewardSpec], env: EnvSpec | None, rollout: Rollout | None
    ) -> None:
        scoring = _Scoring(parts, rewards, env)
        super().__init__(
            parts.model,
            reward_funcs=[_Reward(name, scoring) for name in rewards],
            args=parts.arguments,
            train_dataset=parts.scheduled_rows().rename_column("prompt_ids", "prompt"),
            processing_class=parts.tokenizer,
        )
        self.reward_func_names = list(rewards)
        self.rollout_func = rollout  # as an argument, it would draw a warning that users can do nothing about

    def _tokenize_prompts(self, prompts: list[list[int]]) -> tuple[list[list[int]], None, dict[str, Any]]:
        """They were rendered and cut once, exactly as `check` shows them."""
        return prompts, None, {}

    def _calculate_rewards(self, *arguments: Any) -> Any:
        scores = super()._calculate_rewards(*arguments)  # of all workers
        figures = signal_figures(
            scores.cpu().view(-1, self.num_generations, len(self.reward_funcs)),
            self.reward_weights.cpu(),
            self.reward_func_names,
            self.scale_rewards,
            each_alone=self.multi_objective_aggregation == "normalize_then_sum",
        )
        for name, value in figures.items():
            self._metrics["train"][name].append(value)
        return scores

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self.log_completions:  # its table wants the prompts as text
            prompts = self._logs["prompt"]
            texts = [self.processing_class.decode(ids) if isinstance(ids, list) else ids for ids in prompts]
            prompts.clear()
            prompts.extend(texts)
        super().log(logs, start_time)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        if self.rollout_func and self.args.should_save:
            self.rollout_func.save(Path(self.args.output_dir) / f"checkpoint-{self.state.global_step}")

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if self.rollout_func and checkpoint:
            self.rollout_func.load(Path(checkpoint))


class _Scoring:
    """TRL asks for one reward after another. The actors get a single call for them all."""

    def __init__(self, parts: TrainerParts, rewards: Mapping[str, RewardSpec], env: EnvSpec | None) -> None:
        self._context, self._rewards, self._env = parts.context, rewards, env
        self._completions: list[str] | None = None
        self._scores: dict[str, list[float | None]] = {}

    def scores(
        self, completions: list[str], completion_ids: list[list[int]], row: list[str], trainer_state: Any, **_: Any
    ) -> dict[str, list[float | None]]:
        if completions is not self._completions:
            runs = [list(run) for _, run in groupby(range(len(row)), key=row.__getitem__)]
            groups = [
                (json.loads(row[run[0]]), [completions[at] for at in run], [completion_ids[at] for at in run])
                for run in runs
            ]
            state = {key: getattr(trainer_state, key) for key in ("global_step", "max_steps", "epoch")}
            scored = score_groups(self._context.scorers, self._rewards, self._env, groups, state).result()
            self._scores = {name: [score for group in scored for score in group[name]] for name in self._rewards}
            self._completions = completions
            self._keep_sample(trainer_state.global_step + 1, groups[0][0]["prompt"], groups[0][1], scored[0])
        return self._scores

    def _keep_sample(self, step: int, prompt: Any, completions: list[str], scores: Mapping[str, Any]) -> None:
        if self._context.rank == 0:
            answers = [
                {"completion": text, "rewards": {name: scores[name][at] for name in scores}}
                for at, text in enumerate(completions)
            ]
            append_row(self._context.task.folder.samples, {"step": step, "prompt": prompt, "answers": answers})


class _Reward:
    thread_safe = True  # it only waits for the actors, so the fast path may overlap it with the reference pass

    def __init__(self, name: str, scoring: _Scoring) -> None:
        self.__name__, self._scoring = name, scoring

    def __call__(self, **batch: Any) -> list[float | None]:
        return self._scoring.scores(**batch)[self.__name__]
