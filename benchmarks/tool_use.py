"""The workload with tools: three-turn conversations on the staff database of jobs/agent.yaml.

The peer is TRL's own loop for `tools=`. Our conversations advance in lockstep here, so that both sides draw the same
random numbers, and so have the same conversations and the same losses.
"""

from pathlib import Path
from typing import Any
from unittest import mock

from raytune_ft.core import plugins
from raytune_ft.core.files import read_rows
from raytune_ft.data.rendering_settings import Rendering

_ROOT = Path(__file__).resolve().parent.parent
_TOOL = f"{_ROOT}/jobs/agent.py:lookup"
TRAINING = {"max_steps": 16, "per_device_train_batch_size": 4, "learning_rate": 1e-3}
# With one way to begin, a group's conversations would all be the same, which would flatter us.
_OPENINGS = ("", "Let me check.", "One moment.", "First, the boss.")


def questions(count: int) -> list[dict[str, Any]]:
    rows = [row for row in read_rows(_ROOT / "data/agent/questions.jsonl") if "boss" in row["prompt"]]
    return [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in (rows * count)[:count]]


def demonstrations(model: str) -> list[dict[str, Any]]:
    """Tokenised conversations with two calls and an answer, for the warm-up."""
    from transformers import AutoTokenizer
    from transformers.utils import get_json_schema

    from raytune_ft.data.prepare import prepare

    talks = [row["messages"] for row in read_rows(_ROOT / "data/agent/warmup.jsonl") if len(row["messages"]) == 6]
    rows = [
        {"messages": [question, first | {"content": opening}, *rest]}
        for question, first, *rest in talks
        for opening in _OPENINGS
    ]
    rendering = Rendering(template_options={"tools": [get_json_schema(plugins.load(_TOOL))]})
    return prepare("sft", rows, AutoTokenizer.from_pretrained(model), rendering).train.to_list()


def trainer(side: str, model: Any, tokenizer: Any, rows: list[dict], settings: dict[str, Any]) -> Any:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer
    from trl.chat_template_utils import qwen3_template

    from raytune_ft.evaluation.prompting import Prompting

    # TRL needs a template that has a place for tools, and a way to parse it.
    Prompting(uses_tools=True).ship(tokenizer)
    tokenizer.response_template = getattr(tokenizer, "response_template", None) or qwen3_template

    def reward(completion_ids: list[list[int]], answer: list[str], log_metric: Any, **_: Any) -> list[float]:
        """A tie would spare us the backward pass, so variety breaks it."""
        ends = sum(ids.count(tokenizer.eos_token_id) for ids in completion_ids) / len(completion_ids)
        log_metric("turns", (ends + 1) / 2)  # each turn but the last is followed by a result
        log_metric("distinct_answers", len(set(map(tuple, completion_ids))))
        pairs = zip(completion_ids, answer, strict=True)
        return [tokenizer.decode(ids[:-1]).endswith(right) + len(set(ids)) / len(ids) for ids, right in pairs]

    own = {"rollout_func": _Rollout(tokenizer, settings)} if side == "ours" else {"tools": [plugins.load(_TOOL)]}
    arguments = GRPOConfig(shuffle_dataset=False, **settings)
    return GRPOTrainer(model, reward, arguments, Dataset.from_list(rows), processing_class=tokenizer, **own)


class _Rollout:
    samples_through_trainer = True

    def __init__(self, tokenizer: Any, settings: dict[str, Any]) -> None:
        from raytune_ft.tools.agent import Agent
        from raytune_ft.tools.settings import from_flags

        tokens, rounds = settings["max_completion_length"], settings["max_tool_calling_iterations"]
        self._agent = Agent(from_flags([_TOOL]), tokenizer, Rendering(), max_tokens=tokens, max_rounds=rounds)

    def __call__(self, prompts: list, trainer: Any) -> dict[str, Any]:
        from raytune_ft.data.tool_calls import CallFormat
        from raytune_ft.rl.rollout_funcs import for_trl
        from raytune_ft.rollouts.trajectory import Completion

        def sample(waiting: list) -> list[Completion]:
            asked = [each.prompt for each in waiting]
            answers = trainer._generate_single_turn(asked, None, {}, 1)[0]
            return [Completion("", prompt, ids) for prompt, ids in zip(asked, answers, strict=True)]

        # TRL takes a malformed call for the final answer, where we would show the model an error.
        parse = CallFormat.parse
        with mock.patch.object(
            CallFormat, "parse", lambda *given: parse(*given) or {"role": "assistant", "content": ""}
        ):
            return for_trl(self._agent.converse(sample, [{"prompt": prompt} for prompt in prompts]))
