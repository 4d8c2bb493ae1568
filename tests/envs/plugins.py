"""Environments as a user would write them."""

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
