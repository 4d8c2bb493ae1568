"""Someone else's package, which tests lay out as `acme_plugs` with a dist-info. It uses only the public interface."""

from typing import ClassVar

from pydantic import PositiveInt, SecretStr

from raytune_ft import EnvOptions, Group, Reward, Stage, Turn


class LadderOptions(EnvOptions):
    only_how_it_runs: ClassVar = {"threads"}

    rungs: PositiveInt = 3
    threads: PositiveInt = 1
    api_key: str = ""

    def episodes_at_once(self):
        return self.threads


class Ladder:
    Options = LadderOptions
    tasks = ("short", "tall")
    drivers = ("climber",)
    lazy_answers: ClassVar = {"always down": "down"}

    def __init__(self, options):
        self.options = options

    def reset(self, task, seed):
        self.height, self.steps, self.top = 0, 0, self.options.rungs * (2 if task == "tall" else 1)
        return self.turn(0.0, True)

    def step(self, answer):
        move = {"up": 1, "down": -1}.get(answer, 0)
        self.height, self.steps = self.height + move, self.steps + 1
        return self.turn(float(move), move != 0)

    def turn(self, reward, valid):
        prompt = [{"role": "system", "content": "Climb."}, {"role": "user", "content": f"On rung {self.height}."}]
        arrived = self.height == self.top
        return Turn(prompt, reward, done=arrived or self.steps == 2 * self.top, valid=valid, arrived=arrived)

    def demonstrate(self, driver, rng):
        return "up"

    def snapshot(self):
        return self.height

    def draw(self, axes, replays, colours):
        axes.axhline(self.top, color=colours["green"], label="the top rung")
        for replay in replays:
            axes.plot(replay.shown, **replay.style)


class Polite(Reward):
    word: str = "please"

    def score(self, group: Group):
        return [float(self.word in text) for text in group.completions]

    def good_answer(self, row):
        return f"Sit down, {self.word}."

    def cheats(self, row):
        return {"the word alone": self.word}


class Guarded(Polite):
    phrase: SecretStr


def shouts(completions, marks=1, **_):
    return [float(text.endswith("!" * marks)) for text in completions]


class Tally(Stage):
    start_at: int = 0
    api_key: str = ""

    def run(self, context):
        return {"metrics": {"tally": self.start_at + len(self.api_key)}}


def greet(name: str):
    """Say hello."""
    print(f"hello {name}")
