"""Environments as a user would write them."""

import os
import random
from dataclasses import replace

from raytune_ft.envs.interface import Turn


class Counting:
    """Say the next number, three times."""

    def __init__(self, prize=1.0):
        self.prize = prize

    def reset(self, task, seed):
        self.number, self.steps = seed % 100, 0
        return self._turn(0.0, True)

    def step(self, answer):
        right = answer == str(self.number + 1)
        self.number, self.steps = self.number + 1, self.steps + 1
        return self._turn(self.prize if right else -100.0 * bool(answer), answer.isdecimal())

    def _turn(self, reward, valid):
        return Turn([{"role": "user", "content": str(self.number)}], reward, self.steps == 3, valid)


class Scripted(Counting):
    tasks = ("up",)
    drivers = ("teacher",)

    def demonstrate(self, driver, rng):
        return str(self.number + 1)


class Broken(Counting):
    def step(self, answer):
        return 1 / 0


class NotANumber(Counting):
    def step(self, answer):
        return self._turn(float("nan"), True)


class Drifting(Counting):
    """Its rewards are random in the worlds from `since` on."""

    def __init__(self, since):
        self.since, self.prize = since, 1

    def reset(self, task, seed):
        self.noise = random.random() * (seed >= self.since)
        return super().reset(task, seed)

    def step(self, answer):
        return replace(super().step(answer), reward=self.noise)


class SeededByProcess(Counting):
    def reset(self, task, seed):
        return super().reset(task, seed + int(os.environ.get("PROCESS", 0)))


class Mover:
    """An adapter for an OpenEnv server."""

    def __init__(self):
        self.seen = []

    def prompt(self, observation, info):
        self.seen.append(observation["number"])
        return str(self.seen)

    def action(self, answer):
        return {"by": 1} if answer == "up" else None

    def demonstrate(self, observation, info, rng):
        return "up"
