"""What `check` shows about a stage's data."""

from dataclasses import asdict, dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Sample:
    spans: list[tuple[str, bool]]  # text, and whether the loss falls on it
    label: str = ""

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.spans)

    @property
    def trained(self) -> str:
        return "".join(text for text, trained in self.spans if trained)


@dataclass(frozen=True)
class Report:
    # Input rows: `rows` plus `dropped` is the size of the input. `held_out` of the rows went to validation.
    rows: int
    dropped: dict[str, int]
    truncated: dict[str, int]
    held_out: int
    duplicates: int
    also_in_validation: int  # and so among the dropped
    # One epoch of training, after repeats and packing.
    examples: int
    tokens: int
    loss_tokens: int
    lengths: dict[str, int]
    validation: dict[str, Any] | None
    columns: dict[str, str]
    unused_columns: list[str]
    system_prompt: str | None  # where every row has the same one
    warnings: list[str]
    samples: list[Sample]

    def to_json(self) -> dict[str, Any]:
        samples = [
            {"text": one.text, "trained": one.trained, "spans": [list(span) for span in one.spans], "label": one.label}
            for one in self.samples
        ]
        return asdict(self) | {"samples": samples}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Self:
        samples = [Sample([tuple(span) for span in one["spans"]], one["label"]) for one in value["samples"]]
        fields: dict[str, Any] = {**value, "samples": samples}
        return cls(**fields)
