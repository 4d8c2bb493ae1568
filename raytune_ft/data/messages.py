"""Conversations in their usual spellings, brought to the one that chat templates read."""

import ast
import json
import math
import warnings
from typing import Any

from raytune_ft.data.columns import BadRow, plain_name
from raytune_ft.data.json_files import is_too_deep
from raytune_ft.data.text_files import TOO_DEEP

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "functioncall", "toolcall"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "functionresponse", "ipython"), "tool"),
    "system": "system",
    "developer": "developer",
}
_KEYS = {
    **dict.fromkeys(("role", "from", "speaker"), "role"),
    **dict.fromkeys(("content", "value", "text"), "content"),
    **dict.fromkeys(("reasoningcontent", "reasoning", "thinking"), "reasoning_content"),
    **dict.fromkeys(("toolcalls", "functioncall"), "tool_calls"),
}


def as_text(value: Any, field: str) -> str:
    if isinstance(value, str):
        return value
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    raise BadRow(f"the {field} should be text, not {json.dumps(value, default=str)[:60]}")


def unpacked(value: Any, field: str) -> Any:
    """A list or mapping that a table holds as text, in JSON or as Python prints it."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        value = json.loads(value)
    except (ValueError, RecursionError):
        value = _python_literal(value, field)
    if is_too_deep(value):
        raise BadRow(TOO_DEEP)
    return value


def _python_literal(text: str, field: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval")
        return json.loads(json.dumps(ast.literal_eval(tree)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadRow(f"the {field} should be a JSON list, not {text[:60]!r}") from None


def text_or_messages(value: Any, field: str, role: str) -> str | list[Message]:
    if isinstance(value, str) and value.startswith(('[{"role"', "[{'role'", '[{"content"', "[{'content'")):
        value = unpacked(value, field)
    if isinstance(value, dict):
        value = [value]
    return as_messages(value, field, role) if isinstance(value, list) else as_text(value, field)


def as_messages(value: Any, field: str, role: str | None = None) -> list[Message]:
    turns = unpacked(value, field)
    if not isinstance(turns, list):
        raise BadRow(f"the {field} should be a list of messages, not {json.dumps(turns, default=str)[:60]}")
    if role and len(turns) == 1 and isinstance(turns[0], str):
        return [{"role": role, "content": turns[0]}]
    return [_message(turn, f"message {number} of the {field}") for number, turn in enumerate(turns, start=1)]


def _message(turn: Any, name: str) -> Message:
    if not isinstance(turn, dict):
        raise BadRow(f"{name} should have a role and content, but is {json.dumps(turn, default=str)[:60]}")
    message = {_KEYS.get(plain_name(key), str(key)): value for key, value in turn.items() if value is not None}
    role = plain_name(str(message.get("role")))
    if role not in _ROLES:
        raise BadRow(f"{name} has the role {message.get('role')!r}; use system, user, assistant or tool")
    message["role"] = _ROLES[role]
    if role in ("functioncall", "toolcall"):
        message["tool_calls"] = message.pop("content", None)
    if calls := unpacked(message.pop("tool_calls", None), "tool call"):
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif "content" not in message:
        raise BadRow(f"{name} has no content")
    if "reasoning_content" in message:
        message["reasoning_content"] = as_text(message["reasoning_content"], f"reasoning of {name}")
    message["content"] = _content(message.get("content", ""), message["role"], name)
    return dict(sorted(message.items(), reverse=True))  # one order, so that copies of a row are seen to be copies


def _content(content: Any, role: str, name: str) -> str:
    parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if parts and all(part["type"] == "text" for part in content):
        return "".join(as_text(part.get("text"), f"content of {name}") for part in content)
    if role == "tool" and isinstance(content, dict | list):
        return json.dumps(content, ensure_ascii=False, default=str)
    if parts:
        raise BadRow(f"{name} holds more than text; images and sound can't be trained on")
    return as_text(content, f"content of {name}")


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call needs a name: {json.dumps(call, default=str)[:60]}")
    # APIs give the arguments as a JSON string, which templates would quote a second time.
    arguments = unpacked(function.get("arguments", function.get("parameters")), "arguments of a tool call") or {}
    kept = {"id": call["id"]} if "id" in call else {}
    return kept | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def as_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = unpacked(value, "tools")
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("the tools should be a list of JSON schemas")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
