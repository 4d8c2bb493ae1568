"""How many steps a stage takes, how each is cut into micro-batches, and which rows it sees.

The epochs are laid end to end and cut into full batches before the Trainer sees them. So no batch is ragged or padded
with repeats, a step holds the same rows for any number of workers, and resuming needs only the step's number.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raytune_ft.stage.base import StageContext
from raytune_ft.training.options import TrainOptions

Ints = NDArray[np.int64]
_MICRO_TOKENS = {"cuda": 8192, "mps": 2048, "cpu": 2048}
_BATCHES_SORTED_TOGETHER = 50


@dataclass(frozen=True)
class Round:
    """Rows that are taken together, and the steps made from them. GRPO can make several from one round of answers."""

    rows: int
    steps: int = 1
    answers: int = 0  # sampled for each row, by an on-policy algorithm


@dataclass(frozen=True)
class Schedule:
    batch_size: int
    micro_rows: int
    accumulation: int
    longest: int  # the most tokens, padding included, that one row can add to a micro-batch
    steps: int
    round: Round
    tokens: Ints  # of each row of the data
    rows: Ints  # indices into the data, in the order of training
    epochs: Ints  # the epoch that each of `rows` belongs to

    @property
    def steps_per_epoch(self) -> float:
        return len(self.tokens) / self.round.rows * self.round.steps

    def interval(self, strategy: str | None, steps: float) -> int | None:
        """The steps between events, from a pair of settings such as save_strategy and save_steps."""
        if strategy == "no":
            return None
        if strategy == "epoch":
            return math.ceil(self.steps_per_epoch)
        return math.ceil(steps * self.steps if steps < 1 else steps)

    def rows_of(self, step: int) -> Ints:
        """Steps count from 1."""
        start = (step - 1) // self.round.steps * self.round.rows
        return self.rows[start : start + self.round.rows]

    def step_tokens(self, step: int, logs: Mapping[str, Any]) -> int:
        """Sampled answers count as the trainer has logged them."""
        scheduled, rows, answers = int(self.tokens[self.rows_of(step)].sum()), self.round.rows, self.round.answers
        if not answers:
            return scheduled
        if (answer := logs.get("completions/mean_length")) is None:  # a step that reuses earlier answers
            return 0
        if (prompt := logs.get("prompts/mean_length")) is not None:  # they weren't the scheduled ones
            return round((prompt + answer) * rows * answers)
        return round((scheduled + answer * rows) * answers)


def micro_tokens(options: TrainOptions, device: str) -> int:
    return options.micro_tokens or _MICRO_TOKENS[device]


def make_schedule(
    options: TrainOptions, tokens: Ints, longest: int, each_round: Round, default_epochs: int, context: StageContext
) -> Schedule:
    workers, seed = context.task.workers, context.task.seed
    if (max_steps := options.get("max_steps", -1)) > 0:
        rounds = math.ceil(max_steps / each_round.steps)
    else:
        epochs = options.get("num_train_epochs", default_epochs)
        rounds = math.ceil(round(epochs * len(tokens) / each_round.rows, 9))
    rounds = max(1, rounds)
    seed = options.get("data_seed", options.get("seed", seed))
    rows = _order(tokens, rounds * each_round.rows, each_round.rows, options.row_order, seed)
    batch_size = options.rows_per_step(workers)
    share = batch_size // workers
    fits = max(1, micro_tokens(options, context.device) // longest)
    micro_rows = options.fixed_micro_rows or max(size for size in range(1, min(share, fits) + 1) if share % size == 0)
    return Schedule(
        batch_size=batch_size,
        micro_rows=micro_rows,
        accumulation=share // micro_rows,
        longest=longest,
        steps=rounds * each_round.steps,
        round=each_round,
        tokens=tokens,
        rows=rows,
        epochs=np.arange(len(rows)) // len(tokens),
    )


def _order(tokens: Ints, wanted: int, batch: int, strategy: str, seed: int) -> Ints:
    count = len(tokens)
    epochs = range(math.ceil(wanted / count))
    if strategy == "sequential":
        return np.arange(wanted) % count
    rows = np.concatenate([np.random.default_rng([seed, epoch]).permutation(count) for epoch in epochs])[:wanted]
    if strategy == "group_by_length":
        for epoch in epochs:  # within an epoch, or a batch would gather the copies of one row
            first, end = math.ceil(epoch * count / batch) * batch, min((epoch + 1) * count, wanted) // batch * batch
            for start in range(first, end, batch * _BATCHES_SORTED_TOGETHER):
                part = rows[start : min(end, start + batch * _BATCHES_SORTED_TOGETHER)]
                batches = part[np.argsort(tokens[part], kind="stable")].reshape(-1, batch)
                part[:] = np.random.default_rng([seed, epoch, start]).permutation(batches).ravel()
    return rows
