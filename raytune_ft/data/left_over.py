"""Columns that a stage doesn't read. Metadata is named; what could be input, answer or verdict stops the job."""

import json
import re
from statistics import median
from typing import Any

import regex

from raytune_ft.core.errors import InputError
from raytune_ft.data.columns import FIELD_OF, VERDICTS, Fields, Values, each, is_filled, plain_name
from raytune_ft.data.shapes import UNSPACED, Kind

_ASKS = ("messages", "prompt", "question", "input", "text")
_ANSWERS = ("completion", "answer", "chosen", "messages")
_ROLES = {"input": "part of the prompt", "verdict": "a verdict", "options": "the options", "text": "the text"}
# These are matched against a name's main word.
_FILLER = re.compile(r"text|str|content|\d+|\w")
_CLASS = re.compile(r"labels?|class|category|intent|sentiment|topic")
_METADATA = re.compile(
    r"(uu|gu|u|q)?ids?|idx|index|key|hash|number|no|nr|url|link|path|file(name)?|source|src|origin|dataset|split|dump"
    r"|licen[cs]e|author|annotator|model|generator|version|lang(uage)?|locale|date|time(stamp)?|at|year|created|updated"
    r"|meta(data)?|info|tags|notes?|name|count|len(gth)?|tokens|words|size|unnamed|level|\d+"
)
_INPUT = re.compile(r"(input|context|passage|article|paragraph|document|prompt|question|instruction)s?|sentence|schema")
_ANSWER = re.compile(
    r"(answer|response|output|completion|target|solution)s?|reply|reasoning|thinking|cot|explanation|truth"
)
_VERDICT = re.compile(
    r"label|verdict|correct|rating|score|reward|grade|quality|stars|thumbs?|up|down|feedback|vote|good|bad|helpful"
    r"|accepted|approved|rejected|liked|passed|valid|flagged|preference|preferred|winner|weight"
)
_VERDICT_WORD = re.compile(
    r"[-+]?[\d.,]+|(thumbs.?)?(up|down)|(in|un|dis|not.?)?(correct|helpful|like|desirable|safe|valid|ok)d?"
    r"|(accept|approve|reject|pass|fail)(e?d)?|wrong|right|chosen|pos(itive)?|neg(ative)?|poor|ja|nein|oui|non|[tf]"
)
_WORD = regex.compile(rf"[{UNSPACED}]{{2}}|(?<!\S)\p{{L}}[\p{{L}}\p{{M}}]*(?=[\s,.?!:]*(?:\s|$))")


class LeftOver(InputError):
    """`columns` is the mapping that would read the first of `names`."""

    names: list[str]
    columns: dict[str, Any]


def unused_columns(fields: Fields, kind: Kind, where: str) -> list[str]:
    """For a row that has been read. GRPO's other columns are for its rewards."""
    if kind == "prompts":
        return []
    filled = tuple(name for name, value in fields.values.items() if is_filled(value))
    key = (kind, frozenset(fields.used), filled)
    if key not in fields.file.decided:
        fields.file.decided[key] = _Reading(fields, kind).unused(filled, where)
    return fields.file.decided[key]


class _Reading:
    def __init__(self, fields: Fields, kind: Kind) -> None:
        self._fields, self._file, self._kind = fields, fields.file, kind
        self._mapped = self._file.mapped
        self._is_document = fields.used.keys() <= {"text", "verdict"}
        self._answer = next((field for field in _ANSWERS if field in fields.used), "completion")

    def unused(self, filled: tuple[str, ...], where: str) -> list[str]:
        read = {self._own_name(name) for name in self._names(*self._fields.used)}
        left = {name: self._could_be(name) for name in filled if name not in read}
        if field := next(filter(None, left.values()), None):
            raise self._stop(field, [name for name in left if left[name] == field], where)
        return list(left)

    def _own_name(self, name: str) -> str:
        values = self._fields.values
        return name if name in values else next((own for own in values if plain_name(own) == plain_name(name)), name)

    def _names(self, *fields: str) -> list[str]:
        read = (field for field in fields if field in self._fields.used)
        return [self._file.name_of(one) for field in read for one in each(self._file.chosen[field])]

    def _could_be(self, name: str) -> str | None:
        """The field that a column could hold, unless `columns:` has settled that or its content is read anyway."""
        usual, mapped = FIELD_OF.get(plain_name(name)), self._mapped
        word = main_word(name)
        if mapped.get("text") is not None or (usual in mapped and not _VERDICT.fullmatch(word)):
            return None
        if self._kind == "cpt":
            return "text" if usual == "text" and self._is_prose(name) and not self._is_copy(name, "text") else None
        if self._is_document:
            is_constant = len(self._file.spellings[name]) == 1 < len(self._file.samples[name])
            is_metadata = _METADATA.fullmatch(word) or word == "title" or not name.strip() or is_constant
            return None if is_metadata and not (usual or _CLASS.fullmatch(word)) else "completion"
        if name in each(self._file.chosen.get("options")):
            return None if "options" in mapped or self._file.chosen["options"] == ("a", "b") else "options"
        if "options" in self._fields.used and name == self._file.chosen.get("answer"):
            return None  # a trace ends in its answer
        if self._is_verdict(name, word):
            return None if "verdict" in mapped else "verdict"
        is_letter = all(len(value) == 1 for value in self._file.spellings[name])
        if (word == "label" and not is_letter) or usual == "teacher_probs":
            return None  # beside an answer, a label that is no verdict is the row's category
        if usual in ("completion", "answer", "chosen", "rejected") or _ANSWER.fullmatch(word) or "reasoning" in name:
            return self._answer_field if self._is_other_answer(name, usual, word) else None
        if "input" in mapped or (self._all_mapped and usual not in ("input", "system", "history", "tools")):
            return None
        if word in ("source", "src", "code"):  # where the row came from, or else what is to be translated
            varies = len(self._file.spellings[name]) * 2 > len(self._file.samples[name]) > 1
            if not (self._is_prose(name) and (varies or word == "code" or "answer" in self._fields.used)):
                return None
        elif not (usual or _INPUT.fullmatch(word)) and (_METADATA.fullmatch(word) or not self._tells_more(name)):
            return None
        return None if self._is_rendering(name, usual) or self._is_copy(name, *self._fields.used) else "input"

    @property
    def _all_mapped(self) -> bool:
        given = self._mapped.keys()
        return bool(given & {"messages", "prompt", "question"} and given & set(_ANSWERS))

    @property
    def _answer_field(self) -> str:
        return "completion" if self._answer == "messages" else self._answer

    def _is_verdict(self, name: str, word: str) -> bool:
        values = self._file.spellings[name]
        if self._answer == "chosen" and re.search("chosen|rejected|score|rating", name):
            return False  # the marks that the pair was made from
        if values == {"true"} or (self._fields.used.get("answer") and self._same_answer(name)):
            return False
        if _VERDICT.fullmatch(word):
            return any(value in VERDICTS or _VERDICT_WORD.fullmatch(value) for value in values)
        return values == {"true", "false"} and not self._all_mapped

    def _same_answer(self, name: str) -> bool:
        """Whether the column repeats a question's answer, as its number or its text."""
        answers = [str(row.get(self._names("answer")[0])) for row in self._file.samples[name]]
        own = [str(row[name]) for row in self._file.samples[name]]
        return (
            "options" in self._fields.used
            and len(set(zip(answers, own, strict=True))) == len(set(answers)) == len(set(own)) > 1
        )

    def _is_other_answer(self, name: str, usual: str | None, word: str) -> bool:
        if self._mapped.keys() & {"completion", "answer", "chosen"}:
            return False
        if "options" not in self._fields.used:
            return not self._is_copy(name, self._answer, "rejected", share=0.5)
        if self._answer == "completion":
            return usual != "answer" and not self._is_copy(name, "completion")
        return usual == "answer" and word not in ("idx", "index") and not self._is_copy(name, "answer", "options")

    def _is_copy(self, name: str, *fields: str, share: float = 0.9) -> bool:
        read = self._names(*fields)
        needed = self._names(*set(fields) & {*_ANSWERS, "prompt", "question"})
        rows = [row for row in self._file.samples[name] if all(row.get(one) is not None for one in needed)]
        if "prompt" in fields and FIELD_OF.get(plain_name(name)) == "question":
            # A `prompt` beside an instruction may be the whole row in a template, with its answer.
            prompt, answer = self._names("prompt"), self._names("completion")
            if answer and all(_joined(row, prompt).endswith(_joined(row, answer)) for row in rows):
                return False
        return sum(all(text in _joined(row, read) for text in _texts(row[name])) for row in rows) > share * len(rows)

    def _is_rendering(self, name: str, usual: str | None) -> bool:
        """Whether the column is the whole row in a template, as `text` is beside chats and Alpaca's columns."""
        if plain_name(name) == "text" and (
            self._answer == "messages" or {"question", "input"} <= self._file.chosen.keys()
        ):
            return True
        read = self._names("prompt", "question", "completion", "answer", "messages")
        rows = self._file.samples[name]
        return bool(read) and all(
            text in _joined(row, [name]) for row in rows for one in read for text in _texts(row.get(one))
        )

    def _is_prose(self, name: str) -> bool:
        return median(len(_WORD.findall(_joined(row, [name])[:500])) for row in self._file.samples[name]) >= 4

    def _tells_more(self, name: str) -> bool:
        """Whether a column of unknown name holds prose, or is all that tells the prompts apart."""
        rows, asked = self._file.samples[name], self._names(*_ASKS)
        own, prompts = {_joined(row, [name]) for row in rows}, {_joined(row, asked) for row in rows}
        return self._is_prose(name) or (len(own) == len(rows) > 2 * len(prompts) and all(map(_WORD.search, own)))

    def _stop(self, field: str, names: list[str], where: str) -> LeftOver:
        now = self._file.chosen.get(field) if field in self._fields.used else None
        reads: dict[str, Any] = {field: names[0]}
        leaves: dict[str, Any] = {field: now}
        if field == "input" and len(parts := [*each(now), *names]) > 1:
            reads = {field: parts}
        elif field == "options":
            reads = {field: self._file.chosen[field]}
        elif field == "completion" and self._is_document:
            text = self._file.chosen["text"]
            reads, leaves = {"question": text, field: names[0]}, {"text": text}
        does = "drops the rows where it is false, no or 0" if field == "verdict" else "reads it"
        error = LeftOver(
            f"{where}: {' and '.join(map(repr, names))} could be {_ROLES.get(field, 'the answer')}, "
            f"but would not be read. Add one of these lines to the source, beside its `path`:\n"
            f"  columns: {flow({**self._file.given, **reads})}  # {does}\n"
            f"  columns: {flow({**self._file.given, **leaves})}  # leaves it out"
        )
        error.names, error.columns = names, {**self._file.given, **reads}
        return error


def main_word(name: str) -> str:
    """`score` of `humanScore`, `input` of `input_text` and `input_2`, `class` of `class_name`."""
    words = [word.casefold() for word in re.findall(r"[A-Z]?[a-z]+|[^\W_a-z]+", name)] or [name]
    while len(words) > 1 and (_FILLER.fullmatch(words[-1]) or _CLASS.fullmatch(words[-2])) and words[0] != "column":
        words.pop()
    return words[-1]


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict):
        return _texts([item for key, item in value.items() if key not in ("role", "from", "type")])
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    return [] if value is None else [" ".join(str(value).casefold().split())]


def _joined(row: Values, names: list[str]) -> str:
    return "\n".join(_texts([row.get(name) for name in names]))


def flow(value: Any) -> str:
    """As YAML on one line, with quotes only where a name needs them."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(flow, value)) + "]"
    is_plain = isinstance(value, str) and re.fullmatch(r"(\.\./)*[A-Za-z/][\w./-]*", value)
    if is_plain and value.lower() not in ("true", "false", "null", "yes", "no", "on", "off"):
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
