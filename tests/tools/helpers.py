"""Tools to call, and a policy that says what it is told."""

import json

from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.rollouts.trajectory import Completion
from raytune_ft.tools.agent import Agent
from raytune_ft.tools.settings import ToolSpec
from tests.data.tokenizers_for_tests import BRIEF, letters
from tests.jobs import write_job, write_rows
from tests.tiny import tiny_model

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


def calling_model(folder, calls=(), template=BRIEF, eos="</s>"):
    """A random model for which a whole call is one token, and which favours calls, the end of its turn and a digit."""
    favoured = tuple(calls) or (call("more", n=1), call("more", n=2), call("less"))
    tokenizer = letters(template, eos=eos, added=favoured)
    ends = dict.fromkeys(("eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
    model = tiny_model(vocab_size=len(tokenizer), **ends, tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[:, 0] = 1
    model.lm_head.weight.data[tokenizer.convert_tokens_to_ids([*favoured, "7"]), 0] = 0.9
    model.lm_head.weight.data[tokenizer.eos_token_id, 0] = 1.05
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def agent_job(folder, model, **settings):
    (folder / "desk.py").write_text(
        DESK + "def brief(completion_ids):\n    return [-len(ids) / 99 for ids in completion_ids]\n"
    )
    rows = [{"prompt": f"Q{n}", "start": n + 1} for n in range(6)]
    train = {"max_steps": 3, "batch_size": 8, "num_generations": 4, "max_completion_length": 200, "learning_rate": 1e-2}
    stage = {"kind": "grpo", "tools": "desk.py:Tally", "rewards": {"brief": "desk.py:brief"}}
    stage |= {
        "data": write_rows(folder / "rows.jsonl", rows[:4]),
        "validation": write_rows(folder / "held.jsonl", rows[4:]),
    }
    return write_job(folder, model, {"it": stage | {"train": train | {"max_tool_calling_iterations": 3}}}, **settings)
