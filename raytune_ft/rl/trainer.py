"""TRL's GRPOTrainer, given prompts that are already tokenised and rewards that run in the scorer actors."""

from pathlib import Path
from typing import Any

from trl import GRPOTrainer

from raytune_ft.rl.rollout_funcs import RolloutFunc
from raytune_ft.rl.scoring import OnDone, RoundScorer
from raytune_ft.rollouts.samplers import answer_text
from raytune_ft.rollouts.trajectory import Completion
from raytune_ft.speed.sampling.grpo import sampler_of
from raytune_ft.training.stage import TrainerParts


class PreparedGrpoTrainer(GRPOTrainer):
    def __init__(self, parts: TrainerParts, scorer: RoundScorer, rollouts: RolloutFunc) -> None:
        super().__init__(
            parts.model,
            reward_funcs=[_Reward(name, scorer) for name in scorer.rewards],
            args=parts.arguments,
            train_dataset=parts.scheduled_rows().rename_column("prompt_ids", "prompt"),
            processing_class=parts.tokenizer,
        )
        self.reward_func_names = list(scorer.rewards)
        self.round_metrics: dict[str, float] = {}
        self.scorer, self._rollouts = scorer, rollouts
        self.rows: list[str] = []
        # A rollout function can't return vLLM's top-k and top-p candidates, which TRL's importance ratios use.
        if not (type(rollouts) is RolloutFunc and self.use_vllm and self.vllm_generation.return_sampling_mask):
            self.rollout_func = rollouts  # as an argument, it would draw a warning that users can do nothing about

    def sample(self, prompts: list[list[int]], copies: int, on_done: OnDone | None = None) -> list[Completion]:
        """By vLLM, the fast sampler or `generate`. vLLM is told how many `copies` of each prompt stand in a row."""
        if on_done and (found := sampler_of(self)) and found[0].enabled:
            completions, logprobs = found[0].generate_batch(prompts, found[1], on_done), None
        else:
            completions, logprobs, _ = self._generate_single_turn(prompts, None, {}, copies)
        texts = [answer_text(self.processing_class, ids, self.eos_token_ids) for ids in completions]
        cut_off = [ids[-1] not in self.eos_token_ids for ids in completions]
        return list(map(Completion, texts, prompts, map(list, completions), logprobs or [None] * len(prompts), cut_off))

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        self.rows = [each["row"] for each in inputs]
        return super()._generate_and_score_completions(inputs)

    def _tokenize_prompts(self, prompts: list[list[int]]) -> tuple[list[list[int]], None, dict[str, Any]]:
        """They were rendered and cut once, exactly as `check` shows them."""
        return prompts, None, {}

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Every step is logged, and has one round at most. Its metrics replace any of TRL's with the same name."""
        for metrics in (self.round_metrics, self.scorer.metrics):
            self._metrics["train"].update({name: [value] for name, value in metrics.items()})
            metrics.clear()
        if self.log_completions:  # its table wants the prompts as text
            prompts = self._logs["prompt"]
            texts = [self.processing_class.decode(ids) if isinstance(ids, list) else ids for ids in prompts]
            prompts.clear()
            prompts.extend(texts)
        super().log(logs, start_time)

    def train(self, resume_from_checkpoint: str | None = None, **options: Any) -> Any:
        if resume_from_checkpoint:
            self._rollouts.load(Path(resume_from_checkpoint))
        return super().train(resume_from_checkpoint, **options)

    def save_model(self, output_dir: str | None = None, *arguments: Any, **options: Any) -> None:
        super().save_model(output_dir, *arguments, **options)
        checkpoint = Path(self.args.output_dir) / f"checkpoint-{self.state.global_step}"
        if self.args.should_save and output_dir and Path(output_dir) == checkpoint:
            self._rollouts.save(checkpoint)


class _Reward:
    thread_safe = True  # it only waits for the actors, so the fast path may overlap it with the reference pass

    def __init__(self, name: str, scorer: RoundScorer) -> None:
        self.__name__, self._scorer = name, scorer

    def __call__(self, **batch: Any) -> list[float | None]:
        return self._scorer.scores(**batch)[self.__name__]
