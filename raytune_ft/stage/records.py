"""Typed records of a stage: its result, and its progress until it has one."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError

State = Literal["pending", "running", "interrupted", "failed", "done"]
Verdict = Literal["better", "worse", "same", "unclear"]


def jsonable(value: Any) -> Any:
    """JSON's own types. Arrays and tensors become numbers or lists, NaN and infinity null, and other objects text."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(jsonable(key)): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [jsonable(item) for item in value]
    return value if value is None or isinstance(value, int | str) else str(value)


def numbers_in(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Those metrics that can be formatted, summed and plotted. A user's stage may have others."""
    return {name: value for name, value in metrics.items() if isinstance(value, int | float) and math.isfinite(value)}


class Record(BaseModel, Mapping[str, Any]):
    """A JSON object whose known keys are typed attributes.

    A user's stage may add keys, or put anything under ours. Such an attribute has its default, while `record[key]` and
    `to_json` still give all that was stored.
    """

    model_config = ConfigDict(frozen=True, validate_by_name=True)
    _read: dict[str, Any] | None = PrivateAttr(None)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], **unstored: Any) -> Self:
        stored = jsonable(stored)
        try:
            record = cls.model_validate(stored | unstored, by_name=False)
        except ValidationError as error:
            odd = {problem["loc"][0] for problem in error.errors()}
            record = cls.model_validate({key: stored[key] for key in stored.keys() - odd} | unstored, by_name=False)
        record._read = stored
        return record

    def to_json(self) -> dict[str, Any]:
        return jsonable(self._stored)

    @property
    def _stored(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_unset=True) if self._read is None else self._read

    def __getitem__(self, key: str) -> Any:
        return self._stored[key]

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


class RowCounts(BaseModel):
    """The rows of a stage's data that were kept, and by reason those that were dropped or truncated."""

    rows: int = 0
    dropped: dict[str, int] = {}
    truncated: dict[str, int] = {}


class Best(BaseModel):
    """The step at which the selection metric was best."""

    model_config = ConfigDict(validate_by_name=True)

    step: int
    metric: str = Field(alias="figure")
    value: float


class RewardComparison(BaseModel):
    """One reward's scores for two models on the same rows. In a stage's result, `a` is before and `b` is after."""

    a: float | None
    b: float | None
    gain: float | None
    interval: tuple[float, float] | None  # the gain's, at 95%
    verdict: Verdict  # on `b`; "unclear" where the rows are too few to tell
    rows: int  # that have both scores
    mended: int  # rows on which `b` scores higher
    broken: int
    missing: tuple[int, int]  # rows without a score, for each model
    pass_fail: bool  # whether every score is 0 or 1, so that the means are shares


def _by_task(evaluation: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(evaluation.get("tasks"), dict):
        raise ValueError("is not an episode evaluation")
    return evaluation


EpisodeEvaluation = Annotated[dict[str, Any], AfterValidator(_by_task)]


class _Reported(Record):
    """What a stage reports while it runs, and again in its result."""

    total_steps: int | None = None
    warnings: Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)] = []
    data: RowCounts | None = None
    fast_path: bool | None = None
    fast_path_reason: str | None = None
    fast_path_parts: list[str] | None = None


class Progress(_Reported):
    """progress.json: how a stage's newest attempt stands."""

    state: State = "pending"
    phase: str | None = None
    error: str | None = None
    resumed_from: int | None = None
    lost_workers: int = 0


class Outcome(_Reported):
    """A stage's result, but for its files."""

    steps: int = 0
    metrics: dict[str, Any] = {}
    before: dict[str, Any] = {}  # the starting model's held-out metrics
    episodes: EpisodeEvaluation | None = Field(None, alias="driving")
    episodes_before: EpisodeEvaluation | None = Field(None, alias="driving_before")
    task_scores: dict[str, RewardComparison] = {}  # by reward, on the validation rows
    best: Best | None = None
    verified: bool | None = None  # of an export, with the reason in `verification`
    verification: str | None = None


class StageResult(Outcome):
    """result.json: what `Stage.run` returned."""

    model: Path | None = None
    best_model: Path | None = None
    gguf: Path | None = None
