"""TRL's GRPOTrainer, given prompts that are already tokenised and rewards that run in the scorer actors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trl import GRPOTrainer
from trl.trainer.utils import nanstd

from raytune_ft.rl.advantages import signal_metrics, with_gaps_filled
from raytune_ft.rl.rollouts import Rollout
from raytune_ft.rl.scoring import RoundScorer
from raytune_ft.training.stage import TrainerParts


class PreparedGrpoTrainer(GRPOTrainer):
    def __init__(
        self, parts: TrainerParts, rewards: Sequence[str], scoring: RoundScorer, rollout: Rollout | None
    ) -> None:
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
        self._raw_scores = scores
        each_alone = self.multi_objective_aggregation == "normalize_then_sum"
        if not each_alone:  # which leaves a missing score out by itself
            scores = with_gaps_filled(scores.view(-1, self.num_generations, len(self.reward_funcs))).view_as(scores)
        metrics = signal_metrics(
            scores.cpu().view(-1, self.num_generations, len(self.reward_funcs)),
            self.reward_weights.cpu(),
            self.reward_func_names,
            self.scale_rewards,
            each_alone,
        )
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)
        return scores

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        """Each reward's metrics are of the scores that it gave, and not of those filled in."""
        batch = super()._generate_and_score_completions(inputs)
        for name, scores in zip(self.reward_func_names, self._raw_scores.T, strict=True):
            given = scores[~scores.isnan()]
            if len(given) < len(scores):
                self._metrics["train"][f"rewards/{name}/mean"][-1] = given.mean().item()
                self._metrics["train"][f"rewards/{name}/std"][-1] = nanstd(scores).item()
                self._metrics["train"][f"rewards/{name}/missing_share"].append(1 - len(given) / len(scores))
        return batch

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


class _Reward:
    thread_safe = True  # it only waits for the actors, so the fast path may overlap it with the reference pass

    def __init__(self, name: str, scoring: RoundScorer) -> None:
        self.__name__, self._scoring = name, scoring

    def __call__(self, **batch: Any) -> list[float | None]:
        return self._scoring.scores(**batch)[self.__name__]
