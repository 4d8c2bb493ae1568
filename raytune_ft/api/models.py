"""The calls that take a model."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytune_ft.core.errors import InputError
from raytune_ft.core.isolation import isolated
from raytune_ft.stage.records import Record, RewardComparison, RowCounts, numbers_in

if TYPE_CHECKING:
    from raytune_ft.pipeline.executor import Watcher
    from raytune_ft.pipeline.inference import GivenRewards, Overrides

    Place = str | os.PathLike[str]


class Evaluation(Record, RowCounts):
    """Of rows, the loss and the rewards; of episodes, the score. As a mapping it has all that `eval --json` prints."""

    loss: float | None = None
    accuracy: float | None = None
    rewards: dict[str, float | None] = {}  # noqa: RUF012
    intervals: dict[str, tuple[float, float] | None] = {}  # noqa: RUF012
    missing: dict[str, int] = {}  # noqa: RUF012
    cut_off: int = 0
    pass_at: dict[str, dict[int, float | None]] = {}  # noqa: RUF012
    score: float | None = None
    tasks: dict[str, dict[str, Any]] = {}  # noqa: RUF012

    @property
    def metrics(self) -> dict[str, float]:
        return numbers_in(self)


class Comparison(Record, RowCounts):
    """Two models on the same rows. As a mapping it has all that `compare --json` prints."""

    rewards: dict[str, RewardComparison]
    cut_off: tuple[int, int]  # answers of each model


class Predictions(Record, RowCounts):
    """What `predict` wrote. As a mapping it has all that `predict --json` prints."""

    out: Path
    answered: int
    unanswered: dict[str, int]  # rows with no prompt, by reason
    cut_off: int


def evaluate(
    model: Place,
    *,
    data: Place | None = None,
    rewards: GivenRewards = None,
    tools: Sequence[str] = (),
    pass_at: Sequence[int] = (),
    samples: int | None = None,
    temperature: float | None = None,
    out: Place | None = None,
    env: str | None = None,
    settings: Overrides = None,
    url: str | None = None,
    episodes: int | None = None,
    benchmarks: Sequence[str] = (),
    limit: int | None = None,
    shots: int | None = None,
    chat_template: bool = False,
    max_tokens: int | None = None,
    as_trained: bool = True,
    stage: str | None = None,
    endpoint: str | None = None,
    tokenizer: str | None = None,
    llama_cpp: Place | None = None,
    trust_remote_code: bool = False,
    watcher: Watcher | None = None,
) -> Evaluation:
    """Held-out scores of a model, on the rows of `data`, in episodes of `env` or on `benchmarks`. Starts no Ray.

    The arguments are the flags of `raytune-ft eval`, and `settings` is its `--set`. `rewards` is a list of what
    `--reward` takes, or a mapping as in a job file; those of the model's training if left out.
    """
    from raytune_ft.pipeline import inference
    from raytune_ft.report.progress import LineWatcher

    if tokenizer and not (data and inference.is_gguf(_name(model))):
        raise InputError("--tokenizer is for scoring a GGUF file on --data")
    if episodes is not None and env is None:
        raise InputError("--episodes is for --env")
    if benchmarks:
        from raytune_ft.pipeline.benchmarks import run_benchmarks

        if any((data, env, rewards, tools, pass_at, samples, temperature, out, settings, url, max_tokens, endpoint)):
            raise InputError("--benchmark has its own rows and metrics; it takes --limit, --shots and --chat-template")
        with isolated():
            name = inference.model_of_stage(_name(model), stage)
            found = run_benchmarks(name, benchmarks, limit, shots, chat_template, trust_remote_code)
            return Evaluation.from_json(found)
    if limit or shots is not None or chat_template:
        raise InputError("--limit, --shots and --chat-template are for --benchmark")
    if (env is None) == (data is None):
        raise InputError("give either --env NAME or --data FILE, or else --benchmark NAME")
    if endpoint is not None and not (env or rewards):
        raise InputError("--endpoint needs --env or --reward: a chat API doesn't give the probabilities for a loss")
    if env is None and url:
        raise InputError("--url is for --env")
    if env and (rewards or tools or pass_at or out):
        raise InputError("--reward, --tools, --pass-at and --out are for --data")
    with isolated():
        request = inference.Request.of(rewards, tools, max_tokens, out)
        sampling = inference.Sampling.of(pass_at, samples, temperature)
        name, watcher = inference.model_of_stage(_name(model), stage, endpoint), watcher or LineWatcher()
        programs = Path(llama_cpp) if llama_cpp else None
        trained = inference.model_folder(name) if as_trained and endpoint is None else None
        if data is not None:
            source = inference.source_as_trained(trained, os.fspath(data), settings, watcher.note)
            candidate = inference.Candidate(name, endpoint, programs, trust_remote_code)
            from raytune_ft.pipeline.evaluations import evaluate_rows

            found = evaluate_rows(candidate, source, request, sampling, as_trained, tokenizer, watcher)
            return Evaluation.from_json(found)

        from raytune_ft.core.pools import InProcessPool
        from raytune_ft.envs.service import Simulators
        from raytune_ft.envs.settings import declared
        from raytune_ft.evaluation.episodes import answer_tokens, evaluate_episodes

        assert env is not None
        chosen = {"use": env} | ({"url": url} if url else {})
        limits = {"episodes": 5 if episodes is None else episodes}
        limits |= {} if max_tokens is None else {"max_answer_tokens": max_tokens}
        every = bool(declared(env, "tasks"))
        asked = inference.episodes_as_trained(
            trained, "--env", chosen, settings, limits, all_tasks=every, trust_remote_code=trust_remote_code
        )
        with inference.answering(name, endpoint, programs, trust_remote_code, answer_tokens(asked)) as sampler:
            return Evaluation.from_json(evaluate_episodes(sampler, InProcessPool(Simulators), asked))


def compare(
    a: Place,
    b: Place,
    *,
    data: Place,
    rewards: GivenRewards = None,
    tools: Sequence[str] = (),
    settings: Overrides = None,
    max_tokens: int | None = None,
    out: Place | None = None,
    stages: tuple[str | None, str | None] = (None, None),
    endpoints: tuple[str | None, str | None] = (None, None),
    llama_cpp: Place | None = None,
    trust_remote_code: bool = False,
    watcher: Watcher | None = None,
) -> Comparison:
    """Scores two models' answers to the same rows, with the gain from `a` to `b` and its 95% interval. Starts no Ray.

    The arguments are as `evaluate`'s, with a stage and an endpoint for each model.
    """
    from raytune_ft.pipeline import inference
    from raytune_ft.report.progress import LineWatcher

    with isolated():
        request = inference.Request.of(rewards, tools, max_tokens, out)
        programs, watcher = Path(llama_cpp) if llama_cpp else None, watcher or LineWatcher()
        first, second = (
            inference.Candidate(inference.model_of_stage(_name(model), stage, url), url, programs, trust_remote_code)
            for model, stage, url in zip((a, b), stages, endpoints, strict=True)
        )
        # B's training says how both are asked, unless only A has a history, or a tokenizer.
        reference = max(second, first, key=lambda model: (bool(model.origin), model.spec is not None))
        trained = reference.spec.folder if reference.spec else None
        source = inference.source_as_trained(trained, os.fspath(data), settings, watcher.note)
        from raytune_ft.pipeline.evaluations import compare_models

        return Comparison.from_json(compare_models(first, second, reference, source, request, watcher))


def predict(
    model: Place,
    data: Place,
    *,
    out: Place,
    column: str = "prediction",
    top_k: int | None = None,
    max_tokens: int | None = None,
    settings: Overrides = None,
    as_trained: bool = True,
    workers: int | None = None,
    stage: str | None = None,
    endpoint: str | None = None,
    llama_cpp: Place | None = None,
    trust_remote_code: bool = False,
    watcher: Watcher | None = None,
) -> Predictions:
    """Writes every row of `data` to `out`, in order, with the model's greedy answer added. Only `workers` starts Ray.

    The arguments are the flags of `raytune-ft predict`, and `settings` is its `--set`.
    """
    from raytune_ft.launch.prediction import predict_file
    from raytune_ft.pipeline.predictor import Predictor
    from raytune_ft.report.progress import LineWatcher

    with isolated():
        predictor = Predictor.of(_name(model), stage, endpoint, llama_cpp, trust_remote_code, max_tokens, top_k)
        watcher = watcher or LineWatcher()
        source = predictor.source(os.fspath(data), settings, as_trained, watcher.note)
        return Predictions.from_json(predict_file(predictor, source, Path(out), column, workers, watcher))


def _name(model: Place) -> str:
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"a model is a name, a path or a URI, not {type(model).__name__}")
    return os.fspath(model)
