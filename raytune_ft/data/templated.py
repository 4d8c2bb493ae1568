"""Finds the turns in a text that has been through some chat template, without knowing which."""

import re

from raytune_ft.data.messages import Message

# As ChatML, Llama, Gemma, Phi, Mistral, DeepSeek and HH-RLHF open a system or user turn.
_TURN = re.compile(
    r"(?:<[^<>\s]{3,30}>(system|user)(?:<\|[^<>\s]{3,30}>|\n)|<[|｜](system|user|User)[|｜]>|\[INST\]|\n\nHuman:)"
    r"(.*?)(?=<[|｜][^<>\s]{3,30}>|<end_of_turn>|</s>|\[/INST\]|\n\nAssistant:|\Z)",
    re.DOTALL,
)
_ANSWER_HEADING = re.compile(r"^(?:#+ *)?(?:Response|Answer|Assistant|Output|A) ?:", re.MULTILINE | re.IGNORECASE)
_OPENING_CHARACTERS = 100


def prompt_turns(text: str) -> list[Message]:
    """The system and user turns. None in a plain text."""
    if not _TURN.search(text, endpos=_OPENING_CHARACTERS):
        return []
    turns = _TURN.findall(text)
    return [{"role": (one or other or "user").lower(), "content": said.strip()} for one, other, said in turns]


def holds_an_answer(text: str) -> bool:
    """Whether it is a prompt and its answer in one text, and not a plain document."""
    return bool(prompt_turns(text) or _ANSWER_HEADING.search(text))
