"""A sequence classifier's logit or probability for the answer."""

import logging
from collections.abc import Sequence
from functools import cache
from itertools import compress
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator, model_validator

from raytune_ft.core.errors import InputError, RunError, did_you_mean
from raytune_ft.core.files import on_this_node
from raytune_ft.core.settings import error_at
from raytune_ft.core.stage_paths import stage_in
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.models import identity
from raytune_ft.rewards.base import Group, Reward, Row, message_text
from raytune_ft.stage.model_settings import ModelSpec

if TYPE_CHECKING:
    from raytune_ft.data.chat import Renderer
    from raytune_ft.models.classifier import Classifier, Encoded

logger = logging.getLogger(__name__)


class RewardModel(Reward):
    revision: ClassVar[int] = 2
    only_how_it_runs: ClassVar = {"batch_size", "actors", "cpus", "gpus"}

    model: ModelSpec
    stage: str | None = None  # short for `model: {stage: NAME}`, as which it is stored
    label: NonNegativeInt | str | None = None  # needed where it has several
    output: Literal["logit", "probability"] | None = None  # the logit of a single label, else the probability
    input: Literal["chat", "pair", "completion"] | None = None  # chat if it has a template, else pair
    max_tokens: int | None = Field(None, ge=8)  # the model's own limit if left out
    overlong: Literal["skip", "keep_end", "error"] = "skip"
    batch_size: PositiveInt = 8
    actors: PositiveInt = 1
    cpus: NonNegativeFloat = 0  # reserved for each actor; with none it uses the trainer's, which waits for it
    gpus: float = Field(0, ge=0, le=1)  # for each actor; a fraction shares a card

    @model_validator(mode="before")
    @classmethod
    def _of_a_stage(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("stage") is None:
            return given
        if "model" in given:
            raise error_at("stage", "can't stand beside `model`; keep one of them")
        return given | {"model": {"stage": given["stage"]}, "stage": None}

    @field_validator("model", mode="before")
    @classmethod
    def _in_this_nodes_copy_of_the_job(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("path"), str):
            return given | {"path": on_this_node(given["path"])}
        return given

    @field_validator("model")
    @classmethod
    def _as_it_is_saved(cls, model: ModelSpec) -> ModelSpec:
        if model.quantize:
            raise ValueError("a reward model is loaded as it was saved, so it takes no `quantize`")
        return model

    def by_content(self) -> dict[str, str]:
        return {"model": identity.fingerprint(identity.pin(self.model))}

    def score(self, group: Group) -> list[float | None]:
        return self.score_all([group])[0]

    def score_all(self, groups: Sequence[Group]) -> list[list[float | None]]:
        classifier = self._classifier
        _ = classifier.model  # even for no answers, which is how an actor is told to load it
        encoded = [self._encode(group.row, answer) for group in groups for answer in group.completions]
        if cut := sum(is_cut for _, is_cut in encoded):
            too_long = f"{cut} of {len(encoded)} inputs of {self.model.path} are over {self._limit} tokens"
            if self.overlong == "error" or (self.overlong == "skip" and cut > max(1, len(encoded) / 2)):
                raise RunError(
                    f"{too_long}. Lower max_completion_length, use a model with a longer context, or set "
                    "`overlong: keep_end` to have it read only their ends"
                )
            logger.warning("%s, so it %s", too_long, "skips them" if self.overlong == "skip" else "reads their ends")
        read = [not is_cut or self.overlong == "keep_end" for _, is_cut in encoded]
        logits = classifier.logits([row for row, _ in compress(encoded, read)], self.batch_size)
        if not logits.isfinite().all():
            raise RunError(f"{self.model.path} gave a logit that is not a finite number; try model.dtype: float32")
        is_single = len(classifier.labels) == 1
        if (self.output or ("logit" if is_single else "probability")) == "probability":
            apart = is_single or classifier.config.problem_type in ("multi_label_classification", "regression")
            logits = logits.sigmoid() if apart else logits.softmax(-1)
        given = iter(logits[:, self._label].tolist())
        scores = (next(given) if is_read else None for is_read in read)
        return [[next(scores) for _ in group.completions] for group in groups]

    def check(self, row: Row, env: EnvSpec | None) -> None:
        if stage_in(self.model.path):  # it has yet to be trained
            return
        _ = self._label
        if self._encode(row, "")[1] and self.overlong != "keep_end":
            raise InputError(
                f"the prompt alone is over the {self._limit} tokens that {self.model.path} reads. Use a model with a "
                "longer context, `input: completion` to judge the answer alone, or `overlong: keep_end` to cut it"
            )

    @property
    def _classifier(self) -> "Classifier":
        return _loaded(self.model, on_gpu=self.gpus > 0)

    @property
    def _label(self) -> int:
        labels = self._classifier.labels
        if self.label in labels:
            return labels.index(str(self.label))
        if isinstance(self.label, int) and self.label < len(labels):
            return self.label
        if self.label is None and len(labels) == 1:
            return 0
        problem = "has several labels, so set `label`" if self.label is None else f"has no label {self.label!r}"
        raise InputError(f"{self.model.path} {problem}; {did_you_mean(str(self.label or ''), labels)}")

    @property
    def _limit(self) -> int:
        most = self._classifier.most_tokens
        if self.max_tokens and self.max_tokens > most:
            raise InputError(f"max_tokens is {self.max_tokens}, but {self.model.path} reads at most {most}")
        return self.max_tokens or most

    def _encode(self, row: Row, answer: str) -> tuple["Encoded", bool]:
        from jinja2 import TemplateError

        classifier = self._classifier
        if self.input is None and classifier.origin.get("stage", {}).get("kind") == "reward":
            return self._encode_as_trained(row, answer)
        form = self.input or ("chat" if classifier.tokenizer.chat_template else "pair")
        answer = classifier.as_plain_text(answer)
        if form == "completion":
            return classifier.encode_texts([answer], self._limit)
        messages = [
            each | {"content": classifier.as_plain_text(message_text(each))} for each in _messages(row.get("prompt"))
        ]
        if form == "pair":
            asked = [message_text(each) for each in messages if each.get("role") != "system"]
            return classifier.encode_texts(["\n".join(asked), answer], self._limit)
        if not classifier.tokenizer.chat_template:
            raise InputError(f"{self.model.path} has no chat template; set model.chat_template, or `input: pair`")
        try:
            return classifier.encode_chat([*messages, {"role": "assistant", "content": answer}], self._limit)
        except TemplateError as error:
            raise InputError(f"the chat template of {self.model.path} refuses the prompt: {error}") from None

    def _encode_as_trained(self, row: Row, answer: str) -> tuple["Encoded", bool]:
        """As a `reward` stage renders one side of a pair."""
        from raytune_ft.data.columns import BadRow
        from raytune_ft.data.shapes import Prompt

        renderer, ending = _renderer(self._classifier)
        messages, answer = _messages(prompt := row.get("prompt")), answer.encode(errors="replace").decode()
        asked = Prompt(
            prompt if isinstance(prompt, str) else [one | {"content": message_text(one)} for one in messages]
        )
        try:
            sequences = renderer.sequences(asked, answer)
            ids = sequences[-1].ids if sequences else [*renderer.prompt_ids(asked), renderer.tokenizer.eos_token_id]
        except BadRow as fault:
            raise InputError(f"{self.model.path}: {fault}") from None
        return {"input_ids": renderer.cut_start(ids + ending, self._limit)}, len(ids + ending) > self._limit


@cache
def _renderer(classifier: "Classifier") -> tuple["Renderer", list[int]]:
    from raytune_ft.data.chat import Renderer
    from raytune_ft.models.turns import ids_after_answer

    return Renderer(classifier.tokenizer, Rendering.as_trained(classifier.origin)), ids_after_answer(
        classifier.tokenizer
    )


@cache
def _loaded(spec: ModelSpec, on_gpu: bool) -> "Classifier":
    """Once in a process, however many rewards read it."""
    from raytune_ft.models.classifier import Classifier
    from raytune_ft.models.devices import Device

    return Classifier(spec, Device.best() if on_gpu else Device("cpu"))


def _messages(prompt: Any) -> list[dict[str, Any]]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not all(isinstance(message, dict) for message in prompt):
        raise InputError("rows need a 'prompt', as text or messages; `input: completion` judges the answer alone")
    return prompt
