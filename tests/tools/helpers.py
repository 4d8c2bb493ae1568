"""Tools to call, and a policy that says what it is told."""

import json

from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.rollouts.trajectory import Completion
from raytune_ft.tools.agent import Agent
from raytune_ft.tools.settings import ToolSpec
from tests.data.tokenizers_for_tests import BRIEF, letters

DESK = '''
import asyncio, sqlite3, threading, time

def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Another.
    """
    return a + b

async def echo(text: str, times: int = 1) -> str:
    """Repeats.

    Args:
        text: What.
        times: How often.
    """
    await asyncio.sleep(60 if text == "hang" else 0)
    return text * times

def stuck(how: str) -> str:
    """Never answers.

    Args:
        how: In which way.
    """
    while how == "spin":
        pass
    if how == "exit":
        raise SystemExit(3)
    time.sleep(5)

class Tally:
    def __init__(self, scale=1):
        self.scale, self.book = scale, sqlite3.connect(":memory:")

    def reset(self, start, **row):
        self.total = start
        return f" Start at {start}."

    def more(self, n: int) -> int:
        """Counts on.

        Args:
            n: By how much.
        """
        [[self.total]] = self.book.execute("SELECT ? + ?", (self.total, n))
        return self.total

    def get_reward(self):
        return self.total * self.scale
'''


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def specs(folder, *given, code=DESK):
    (folder / "desk.py").write_text(code)
    return [ToolSpec.model_validate(one, context={"folder": folder}) for one in given]


def saying(tokenizer, scripts):
    """`scripts` has the turns for each question."""

    def sample(waiting):
        texts = [scripts[each.conversation.prompt[0]["content"].split()[0]][len(each.steps)] for each in waiting]
        return [
            Completion(text, each.prompt, tokenizer.encode(text + tokenizer.eos_token, add_special_tokens=False))
            for each, text in zip(waiting, texts, strict=True)
        ]

    return sample


def converse(tools, *turns, row=None, **options):
    """One conversation, in which the policy says the turns."""
    tokenizer = letters(BRIEF)
    agent = Agent(tools, tokenizer, Rendering(), **{"max_tokens": 5000} | options)
    return agent.converse(saying(tokenizer, {"Go": turns}), [{"prompt": "Go"} | (row or {})])[0]


def results(tools, *calls, **options):
    return [(each.result, each.error) for each in converse(tools, *calls, "Done", **options).calls]
