"""Adapters, and Gymnasium environments, as a user would write them."""

import random

import gymnasium
from gymnasium import spaces


class Echo(gymnasium.Env):
    """Its observation is the last action."""

    observation_space = spaces.Discrete(1)

    def __init__(self, kind):
        self.kind = kind
        self.action_space = {
            "box": spaces.Box(-2, 2, (2,)),
            "shifted": spaces.Discrete(12, start=-1),
            "multi": spaces.MultiDiscrete([2, 3]),
            "binary": spaces.MultiBinary(2),
            "text": spaces.Text(3),
            "dict": spaces.Dict(gear=spaces.Discrete(3)),
        }[kind]

    def reset(self, seed=None, options=None):
        return self.kind, {}

    def step(self, action):
        return action, 1, False, False, {"is_success": True}


class Unseeded(Echo):
    def step(self, action):
        return 0, random.random(), False, False, {}


for each in (Echo, Unseeded):
    if f"{each.__name__}-v0" not in gymnasium.registry:
        gymnasium.register(f"{each.__name__}-v0", each)


class Registers:
    def situation(self, observation, info):
        return "any"


class Gears:
    def action(self, answer):
        return {"gear": int(answer)} if answer.isdecimal() else None


class Lake:
    def __init__(self, env):
        self.env, self.visited = env, []

    def prompt(self, observation, info):
        self.visited.append(observation)
        return f"{self.env.unwrapped.desc.flat[observation].decode()} after {self.visited}"
