from raytune_ft.core.pools import InProcessPool
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.rewards.service import Scorers, score_groups
from raytune_ft.rewards.settings import RewardSpec

ROVER = EnvSpec(use="rover")
POOL = InProcessPool(Scorers)


def scores(use, answers, row=None, env=None, ids=None, **options):
    rewards = {"mine": RewardSpec(use=use, **options)}
    return score_groups(POOL, rewards, env, [(row or {}, answers, ids)]).result()[0]["mine"]


def fenced(code):
    return f"```python\n{code}\n```"
