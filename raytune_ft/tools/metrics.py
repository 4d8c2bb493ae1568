"""What the log says about conversations with tools."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, get_args

from raytune_ft.rollouts.trajectory import CallError, ToolCall, Trajectory


def tool_metrics(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    """TRL's two names keep their meaning: calls for each conversation, and failures for each call."""
    talks = [each.conversation for each in trajectories if each.conversation]
    if not talks:
        return {}
    calls = [call for talk in talks for call in talk.calls]

    def share(some: list[ToolCall], applies: Callable[[ToolCall], Any]) -> float:
        return sum(bool(applies(call)) for call in some) / max(1, len(some))

    metrics = {
        "call_frequency": len(calls) / len(talks),
        "failure_frequency": share(calls, lambda call: call.error),
        "turns": fmean(sum(turn["role"] == "assistant" for turn in talk.turns) for talk in talks),
        "cut_result_share": share(calls, lambda call: call.cut),
        "restarts": sum(talk.restarts for talk in talks),
    }
    for error in get_args(CallError):
        metrics[f"{error}_share"] = sum(call.error == error for call in calls) / max(1, len(calls))
    for limit in ("turn_limit", "token_limit"):
        metrics[f"{limit}_share"] = fmean(each.outcome.cut_short == limit for each in trajectories)
    for name in dict.fromkeys(schema["function"]["name"] for talk in talks for schema in talk.tools):
        own = [call for call in calls if call.name == name]
        metrics[f"{name}/call_frequency"] = len(own) / len(talks)
        if own:
            metrics[f"{name}/failure_frequency"] = share(own, lambda call: call.error)
    return {f"tools/{name}": value for name, value in metrics.items()}
