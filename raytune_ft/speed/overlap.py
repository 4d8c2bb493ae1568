"""Scores GRPO's answers while the model works out their reference log-probabilities."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from trl.trainer.utils import is_async_callable


def overlap_scoring(trainer: Any) -> None:
    """Only for rewards that may leave the main thread: `async` functions, and those with `thread_safe = True`.

    Any other may use signals for a timeout, or the model itself.
    """
    safe = all(is_async_callable(reward) or getattr(reward, "thread_safe", False) for reward in trainer.reward_funcs)
    if safe and not trainer.tools and trainer.environment_factories is None:
        _Overlap(trainer)


class _Overlap:
    """TRL samples, computes log-probabilities, then scores. The scoring is started ahead and collected in its turn."""

    def __init__(self, trainer: Any) -> None:
        self.device = trainer.accelerator.device
        self.rows: Any = None
        self.arguments: tuple[Any, ...] | None = None
        self.scoring: Future[Any] | None = None
        self.plain_step, trainer._generate_and_score_completions = trainer._generate_and_score_completions, self.step
        self.plain_sample, trainer._generate = trainer._generate, self.sample
        self.plain_score, trainer._calculate_rewards = trainer._calculate_rewards, self.score
        self.plain_logprobs = trainer._get_per_token_logps_and_entropies
        trainer._get_per_token_logps_and_entropies = self.logprobs

    def step(self, rows: Any) -> Any:
        self.rows = rows
        try:
            return self.plain_step(rows)
        finally:
            self.rows = self.arguments = self.scoring = None

    def sample(self, prompts: Any) -> Any:
        sampled = self.plain_sample(prompts)
        _, completion_ids, _, completions, _, _, extra_columns, *_ = sampled
        if self.rows is not None and not extra_columns:
            self.arguments = (self.rows, prompts, completions, completion_ids)
        return sampled

    def logprobs(self, *args: Any, **kwargs: Any) -> Any:
        # Not sooner: scoring ends in a collective, and from here to `score` this thread makes none.
        if self.arguments and not self.scoring:
            thread = ThreadPoolExecutor(1, "raytune-ft-scoring")
            self.scoring = thread.submit(self._score_on_device, *self.arguments)
            thread.shutdown(wait=False)
        return self.plain_logprobs(*args, **kwargs)

    def score(self, *arguments: Any) -> Any:
        scoring, started_with = self.scoring, self.arguments
        self.arguments = self.scoring = None
        if scoring and started_with:
            rewards = scoring.result()
            if all(ours is theirs for ours, theirs in zip(started_with, arguments, strict=True)):
                return rewards
        return self.plain_score(*arguments)

    def _score_on_device(self, *arguments: Any) -> Any:
        if self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)  # a new thread starts on the first GPU
        return self.plain_score(*arguments)
