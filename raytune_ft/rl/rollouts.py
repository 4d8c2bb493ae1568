"""What TRL's `rollout_func` hands back where the policy plays: a round's prompts and answers, in fixed groups."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from raytune_ft.core.errors import RunError
from raytune_ft.core.files import read_json, write_json
from raytune_ft.envs.episodes import state_row
from raytune_ft.envs.playing import Played
from raytune_ft.envs.rows import first_states
from raytune_ft.envs.seeds import training_seeds
from raytune_ft.envs.service import dealt_evenly
from raytune_ft.rl.player import Player, Sampled, sample
from raytune_ft.rl.settings import OwnStates, WholeEpisodes
from raytune_ft.training.stage import TrainerParts

Row = dict[str, Any]  # what the rewards are given, beside the answer


class Rollout(ABC):
    samples_through_trainer = True  # so the fast sampler serves it

    def __init__(self, player: Player, parts: TrainerParts) -> None:
        self._player, self._parts = player, parts

    def __call__(self, _: Any, trainer: Any) -> dict[str, Any]:
        """TRL passes one worker's prompts. The schedule knows the whole round's, with their states."""
        step = trainer.state.global_step
        scheduled = self._parts.prepared.train[self._parts.schedule.rows_of(step + 1).tolist()]
        rows = [json.loads(row) for row in scheduled["row"]]
        rng = Random(f"{self._parts.context.task.seed} {step}")
        rows, answers = self._round(trainer, rows, scheduled["prompt_ids"], rng)
        trainer._log_metric("prompts/mean_length", fmean(len(each.prompt_ids) for each in answers))
        return {
            "prompt_ids": [each.prompt_ids for each in answers],
            "completion_ids": [each.completion_ids for each in answers],
            "logprobs": None if answers[0].logprobs is None else [each.logprobs for each in answers],
            "row": [json.dumps(row) for row in rows],
        }

    @abstractmethod
    def _round(
        self, trainer: Any, rows: list[Row], prompts: list[list[int]], rng: Random
    ) -> tuple[list[Row], list[Sampled]]:
        """From a scheduled row for each group of the round, to this worker's answers and a row for each."""

    def _row(self, episode: Played, step: int) -> Row:
        return state_row(self._player.env, episode.state_at(step), episode.turns[step].prompt)

    def save(self, checkpoint: Path) -> None:  # noqa: B027
        """Keeps what outlasts a round."""

    def load(self, checkpoint: Path) -> None: ...  # noqa: B027


class OwnStatesRollout(Rollout):
    _FILE = "own_states.json"

    def __init__(self, player: Player, parts: TrainerParts, settings: OwnStates) -> None:
        super().__init__(player, parts)
        self._settings = settings
        self._states: list[Row] = []  # in the order of use; one that is used goes to the back
        self._played_at = -settings.refresh_steps

    def _round(
        self, trainer: Any, rows: list[Row], prompts: list[list[int]], rng: Random
    ) -> tuple[list[Row], list[Sampled]]:
        step, each_round = trainer.state.global_step, self._parts.schedule.round
        if step - self._played_at >= self._settings.refresh_steps:
            self._states, self._played_at = self._fresh_states(trainer, rng), step
        # Counted over all rounds, so that a share comes out right even with one prompt in a round.
        before = step // each_round.steps * len(rows)
        for place in range(round((before + len(rows)) * self._settings.share) - round(before * self._settings.share)):
            self._states.append(self._states.pop(0))
            rows[place], prompts[place] = self._states[-1], self._player.prompt_ids(self._states[-1]["prompt"])
        own = self._player.own_part([at for at in range(len(rows)) for _ in range(trainer.num_generations)])
        return [rows[at] for at in own], sample(trainer, [prompts[at] for at in own], trainer.num_generations)

    def _fresh_states(self, trainer: Any, rng: Random) -> list[Row]:
        player = self._player
        [description] = player.context.simulators.submit("describe", [player.env]).result()
        tasks = rng.sample(description.tasks, len(description.tasks))
        starts = first_states(tasks, training_seeds(self._settings.episodes, rng.getrandbits(64)))
        visits = [
            (episode.turns[step].situation, self._row(episode, step))
            for episode, _ in _answered(player.play(trainer, starts, self._settings))
            for step in range(len(episode.answers))
        ]
        return dealt_evenly(visits, rng)

    def save(self, checkpoint: Path) -> None:
        write_json(checkpoint / self._FILE, {"played_at": self._played_at, "states": self._states})

    def load(self, checkpoint: Path) -> None:
        saved = read_json(checkpoint / self._FILE)
        self._states, self._played_at = saved["states"], saved["played_at"]


class EpisodeRollout(Rollout):
    """A world gives `steps` groups. Each holds one step of each of its episodes, so TRL compares their outcomes."""

    def __init__(self, player: Player, parts: TrainerParts, settings: WholeEpisodes) -> None:
        super().__init__(player, parts)
        self._settings = settings

    def _round(
        self, trainer: Any, rows: list[Row], prompts: list[list[int]], rng: Random
    ) -> tuple[list[Row], list[Sampled]]:
        size, worlds = trainer.num_generations, rows[:: self._settings.steps]
        starts = [world["state"] for world in worlds for _ in range(size)]
        played = _answered(self._player.play(trainer, starts, self._settings))
        taken = []
        for place, world in enumerate(worlds):
            # The same draws for all of a world's episodes, so that a group's steps are from like parts of them.
            for fraction in _spread(self._settings.steps, rng):
                for episode, answers in played[place * size :][:size]:
                    step = int(fraction * len(answers))
                    outcome = {"score": episode.score, "arrived": episode.arrived, "steps": len(answers)}
                    taken.append((world | self._row(episode, step) | {"episode": outcome}, answers[step]))
        own = self._player.own_part(taken)
        return [row for row, _ in own], [answer for _, answer in own]


def _spread(count: int, rng: Random) -> list[float]:
    """One draw from each of `count` equal parts of [0, 1)."""
    return [(part + rng.random()) / count for part in range(count)]


def _answered(played: list[tuple[Played, list[Sampled]]]) -> list[tuple[Played, list[Sampled]]]:
    for episode, answers in played:
        if not answers:
            task, seed = episode.start["task"], episode.start["seed"]
            raise RunError(f"task {task}, seed {seed} is over before the first answer, so it has no step to train on")
    return played
