"""Conversations in their usual spellings, brought to the one that chat templates read."""

import ast
import json
import math
import re
import warnings
from decimal import Decimal
from typing import Any

from raytune_ft.data.columns import BadRow, plain_name
from raytune_ft.data.json_files import TOO_DEEP, Number, is_too_deep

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
_WEIGHTS = ("weight", "loss_weight", "loss", "train", "training")
_TEXT_PARTS = ("text", "input_text", "output_text")
_TURNS = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from)["']\s*:""")
# As ChatML, Llama, Gemma, Phi, Mistral, DeepSeek and HH-RLHF open a system or user turn.
_TEMPLATED_TURN = re.compile(
    r"(?:<[^<>\s]{3,30}>(system|user)(?:<\|[^<>\s]{3,30}>|\n)|<[|｜](system|user|User)[|｜]>|\[INST\]|\n\nHuman:)"
    r"(.*?)(?=<[|｜][^<>\s]{3,30}>|<end_of_turn>|</s>|\[/INST\]|\n\nAssistant:|\Z)",
    re.DOTALL,
)
_ANSWER_HEADING = re.compile(r"^(?:#+ *)?(?:Response|Answer|Assistant|Output|A) ?:", re.MULTILINE | re.IGNORECASE)
_OPENING_CHARACTERS = 100


def as_text(value: Any, field: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | Number | Decimal) or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    raise BadRow(f"the {field} should be text, not {json.dumps(value, default=str)[:60]}")


def encoded(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"the text holds half of a character, {text[error.start]!a}, as if cut in an emoji") from None


def as_json_text(value: Any, field: str) -> str:
    """Text as it is; an object or a list as JSON, with its numbers as the file wrote them."""
    return _json(value) if isinstance(value, dict | list) else as_text(value, field)


def _json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json(str(key))}: {_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_json, value)) + "]"
    return str(value) if isinstance(value, Number) else json.dumps(value, ensure_ascii=False, default=str)


def unpacked(value: Any, field: str) -> Any:
    """A list or mapping that a table holds as text, in JSON or as Python prints it."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        value = json.loads(value, parse_float=Number)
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


def is_turns(value: Any) -> bool:
    """Whether an object, or the first of a list, is meant as a message. `{"role": "baker"}` is not."""
    turn = value[0] if isinstance(value, list) and value else value
    if not isinstance(turn, dict):
        return False
    keys = {_KEYS.get(plain_name(key)): item for key, item in turn.items()}
    has_role = plain_name(str(keys.get("role"))) in _ROLES or {"role", "content"} <= turn.keys()
    return has_role and bool(keys.keys() & {"content", "tool_calls"})


def looks_like_turns(value: Any) -> bool:
    return isinstance(value, str) and bool(_TURNS.match(value))


def turns_in(text: Any, field: str) -> list[Message] | None:
    """The messages that a text spells out, if it is nothing else."""
    if not looks_like_turns(text):
        return None
    try:
        value = unpacked(text, field)
    except BadRow:
        if re.search(r"""["'](role|from)["']: ?["'](system|user|human|assistant|gpt)["']""", text) and text[0] == "[":
            raise
        return None
    return as_messages(value if isinstance(value, list) else [value], field) if is_turns(value) else None


def text_or_messages(value: Any, field: str, role: str) -> str | list[Message]:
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
    if _is_parts(message.get("content")) and message["role"] == "assistant":
        message = _with_parts_apart(message, name)
    if calls := unpacked(message.pop("tool_calls", None), "tool call"):
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif "content" not in message:
        raise BadRow(f"{name} has no content")
    if "reasoning_content" in message:
        message["reasoning_content"] = as_text(message["reasoning_content"], f"reasoning of {name}")
    message["content"] = _content(message.get("content", ""), message["role"], name)
    for key in _WEIGHTS if message["role"] == "assistant" else ():
        if message.get(key, 1) not in (0, 1):
            raise BadRow(f"{name} has the {key} {message[key]!r}; a turn is trained (1) or is context only (0)")
        if not message.get(key, 1):
            message.setdefault("weight", 0)
    return dict(sorted(message.items(), reverse=True))  # one order, so that copies of a row are seen to be copies


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _part(part: dict[str, Any]) -> Any:
    return next((part[key] for key in ("text", "value", "thinking") if part.get(key) is not None), None)


def _with_parts_apart(message: Message, name: str) -> Message:
    """LlamaFactory keeps reasoning and tool calls among the parts of the content."""
    parts = message["content"]
    thoughts = [part for part in parts if part["type"] in ("reasoning", "thinking")]
    calls = [part for part in parts if part["type"] == "tool_call"]
    message = message | {"content": [part for part in parts if part not in thoughts + calls]}
    if thoughts:
        message["reasoning_content"] = "".join(as_text(_part(part), f"reasoning of {name}") for part in thoughts)
    if calls:
        message["tool_calls"] = [unpacked(_part(part), "tool call") for part in calls]
    return message


def _content(content: Any, role: str, name: str) -> str:
    if _is_parts(content) and all(part["type"] in _TEXT_PARTS for part in content):
        return "".join(as_text(_part(part), f"content of {name}") for part in content)
    if _is_parts(content) and role != "tool":
        raise BadRow(f"{name} holds more than text; images and sound can't be trained on")
    if role == "tool" or (role == "assistant" and not (isinstance(content, list) and isinstance(content[0], str))):
        return as_json_text(content, f"content of {name}")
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


def prompt_turns(text: str) -> list[Message]:
    """The system and user turns of a text that has been through any chat template. None in a plain text."""
    if not _TEMPLATED_TURN.search(text, endpos=_OPENING_CHARACTERS):
        return []
    turns = _TEMPLATED_TURN.findall(text)
    return [{"role": (one or other or "user").lower(), "content": said.strip()} for one, other, said in turns]


def holds_an_answer(text: str) -> bool:
    """Whether it is a prompt and its answer in one text, and not a plain document."""
    return bool(prompt_turns(text) or _ANSWER_HEADING.search(text))
