import re
from pathlib import Path

from raytune_ft.envs.rover.actions import Action, write_action

PLUGINS = Path(__file__).with_name("plugins.py")


def blamed_keys(error):
    problem = error.errors()[0]
    return problem["loc"] + problem.get("ctx", {}).get("below", ())


def suggested(prompt):
    return float(re.search(r'"steering": (\S+)$', prompt[-1]["content"])[1])


def copying_policy(prompts):
    return [write_action(Action(1.0, suggested(prompt))) for prompt in prompts]
