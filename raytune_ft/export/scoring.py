"""Scores an exported file on the validation rows of the stage that trained it, so that its cost is a number."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from raytune_ft.core.files import read_json
from raytune_ft.core.pools import InProcessPool
from raytune_ft.data.prompt_rows import PromptRow
from raytune_ft.evaluation.answers import ScoredAnswer, answer_rows, fitted_to, read_answers, score_answers
from raytune_ft.evaluation.settings import parsed_rewards, stored_rewards
from raytune_ft.export.served import gguf_sampler
from raytune_ft.export.verification import load_merged
from raytune_ft.models.devices import Device
from raytune_ft.models.tokenizers import load_tokenizer
from raytune_ft.rewards.service import Scorers
from raytune_ft.rollouts.loop import Sampler
from raytune_ft.rollouts.samplers import ModelSampler
from raytune_ft.stage.folder import StageFolder, check_format
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import read_origin


@dataclass(frozen=True)
class ExportScorer:
    """The file gets the very token ids that the trained model got. Verification checks its tokenizer and template."""

    model: ModelSpec
    stage: StageFolder

    @classmethod
    def of(cls, model: ModelSpec) -> "ExportScorer | None":
        """None unless the model is the result of a stage that scored its answers."""
        stage = model.folder and StageFolder(model.folder.parent)
        return cls(model, stage) if stage and stage.model == model.folder and stage.prompts.exists() else None

    @property
    def trained(self) -> list[ScoredAnswer]:
        return read_answers(self.stage.answers("after"))

    def score(
        self, file: Path, llama_cpp: Path | None, device: Device, fast: bool, on_step: Callable[[], None]
    ) -> list[ScoredAnswer]:
        """`file` is a GGUF file, or the merged model's folder."""
        record, asked = read_origin(self.stage.model)["stage"], read_json(self.stage.prompts)
        check_format(asked, self.stage.prompts)
        rows = TypeAdapter(list[PromptRow]).validate_python(asked["rows"])
        ids = {id(row): prompt for row, prompt in zip(rows, asked["ids"], strict=True)}
        rewards, env = parsed_rewards(*stored_rewards(record["settings"]))
        with self._sampler(file, record["answer_tokens"], llama_cpp, device, fast, on_step) as sampler:
            answers = answer_rows(sampler, rows, lambda row: ids[id(row)], on_batch=lambda _: on_step())
        return score_answers(InProcessPool(Scorers), fitted_to(rewards, rows, record["kind"]), env, rows, answers)

    @contextmanager
    def _sampler(
        self, file: Path, limit: int, llama_cpp: Path | None, device: Device, fast: bool, on_step: Callable[[], Any]
    ) -> Iterator[Sampler]:
        if file.is_file():
            with gguf_sampler(file, limit, llama_cpp, on_step) as sampler:
                yield sampler
        else:
            yield ModelSampler(load_merged(file, self.model, device), load_tokenizer(self.model), limit, fast=fast)
