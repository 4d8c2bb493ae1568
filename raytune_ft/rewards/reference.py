"""The base of rewards that compare an answer with a reference, which stands in one of the row's columns."""

from typing import Any

from raytune_ft.core.answers import after_thinking
from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.rewards.base import Reward, Row, message_text

_USUAL_COLUMNS = ("answer", "reference", "completion", "label")


class ReferenceReward(Reward):
    column: str | None = None  # the first of the usual ones that is filled, if left out

    def check(self, row: Row, env: EnvSpec | None) -> None:
        self.good_answer(row)

    def good_answer(self, row: Row) -> str:
        return self.references(row)[0]

    def reference(self, row: Row) -> Any:
        """The column's value. Of the assistant's messages, it is what the last one says after any reasoning."""
        columns = [self.column] if self.column else _USUAL_COLUMNS
        value = next((row[column] for column in columns if row.get(column) not in (None, "", [])), None)
        if value is None:
            if empty := [column for column in columns if column in row]:
                raise InputError(f"'{empty[0]}' is empty, so there is nothing to compare the answer with")
            raise InputError(f"rows need the column '{columns[0]}'; {did_you_mean(columns[0], row)} (set `column`)")
        if isinstance(value, list) and isinstance(value[-1], dict) and value[-1].get("role") == "assistant":
            value = message_text(value[-1])
        return after_thinking(value).strip() if isinstance(value, str) else value

    def references(self, row: Row) -> list[str]:
        """As texts. A list holds several that are all right, as does SQuAD's `{"text": [...]}`."""
        given = self.reference(row)
        value = given.get("text") if isinstance(given, dict) else given
        values = value if isinstance(value, list) else [value]
        if not values or not all(isinstance(each, str | int | float) and each == each != "" for each in values):
            raise InputError(f"the reference should be text, a number or a list of those, not {given!r:.80}")
        return [str(each) for each in values]
