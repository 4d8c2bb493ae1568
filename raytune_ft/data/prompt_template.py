"""A source's `prompt`: text with `{column}` fields. Unlike `str.format`, it reads no attributes or format specs."""

import re
from dataclasses import dataclass
from typing import Self

BRACES = "a brace that belongs to the text is doubled, as in {{ and }}"
_PIECE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]|[^{}]+")


@dataclass(frozen=True)
class PromptTemplate:
    texts: tuple[str, ...]  # before, between and after the columns
    columns: tuple[str | int, ...]

    @classmethod
    def parse(cls, template: str) -> Self:
        texts, columns = [""], []
        for piece in _PIECE.finditer(template):
            if piece[0] in ("{", "}"):
                raise ValueError(f"the {piece[0]} at character {piece.start() + 1} encloses no column; {BRACES}")
            if piece[1]:
                name = piece[1].strip()
                columns.append(int(name) if re.fullmatch(r"[0-9]{1,4}", name) else name)
                texts.append("")
            else:
                texts[-1] += piece[0][0] if piece[0] in ("{{", "}}") else piece[0]
        if not columns:
            raise ValueError(
                'it names no column, so every row would have the same prompt; write as in "{subject}\\n{body}"'
            )
        return cls(tuple(texts), tuple(columns))

    def fill(self, cells: list[str]) -> str:
        """Empty where every cell is: the template's own words ask nothing."""
        if not "".join(cells).strip():
            return ""
        return "".join(text + value for text, value in zip(self.texts, [*cells, ""], strict=True))


def escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
