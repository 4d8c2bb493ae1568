"""The Python API, which the commands call too. Each function imports what it needs, so that importing this is quick."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator

from raytune_ft.core.errors import InputError
from raytune_ft.core.isolation import isolated
from raytune_ft.core.masking import MaskingFormatter, mask_file
from raytune_ft.stage.records import Record, RewardComparison, RowCounts, numbers_in

if TYPE_CHECKING:
    from raytune_ft.config.document import Document
    from raytune_ft.pipeline.executor import Executor, Watcher
    from raytune_ft.pipeline.inference import GivenRewards
    from raytune_ft.pipeline.status import RunStatus
    from raytune_ft.pipeline.store import RunStore

    Place = str | os.PathLike[str]
    JobSource = Place | Mapping[str, Any] | Document
    Overrides = Mapping[str, Any] | Sequence[str] | None

logger = logging.getLogger("raytune_ft")
_SHOWN_IN_THE_REPORT = ("run.json", "sweeps/*.json", "stages/*/result.json", "stages/*/progress.json")


class StageCheck(Record, RowCounts):
    """What `check` found of one stage. As a mapping it has all that `check --json` prints."""

    kind: str = ""
    steps: int | None = None
    warnings: list[str] = []  # noqa: RUF012


class CheckReport(Record):
    stages: dict[str, Annotated[StageCheck, BeforeValidator(StageCheck.from_json)]]
    warnings: list[str]  # of the sweep; each stage has its own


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


def run(
    job: JobSource,
    overrides: Overrides = None,
    *,
    out: Place | None = None,
    stage: str | None = None,
    in_process: bool = False,
    watcher: Watcher | None = None,
) -> RunStatus:
    """Runs the stages of a job that are not yet done, and returns the run's status.

    Args:
        job: A job file, or a dict of its contents.
        overrides: Values by dotted path, such as `{"lora.r": 32}`.
        out: The run's folder or URI; `runs/NAME` if left out.
        stage: Runs only this stage.
        in_process: Runs without Ray, so that `breakpoint()` works and your code's exceptions reach you as they are.
        watcher: Is told the progress, in place of lines on stderr.
    """
    from raytune_ft.config.job import Job

    with isolated() as signals:
        parsed = _read(job, overrides).parse(Job)

        from raytune_ft.launch.executor import RayExecutor
        from raytune_ft.pipeline.executor import InProcessExecutor
        from raytune_ft.pipeline.run import run_job
        from raytune_ft.pipeline.status import run_status
        from raytune_ft.pipeline.store import RunStore
        from raytune_ft.pipeline.tasks import plan_tasks
        from raytune_ft.report.progress import LineWatcher

        store = RunStore.for_job(parsed, os.fspath(out) if out else None)
        plan_tasks(parsed, store)  # so that a model or file that can't be had leaves no folder behind
        executor = (InProcessExecutor if in_process else RayExecutor)(parsed, store, watcher or LineWatcher(), signals)
        with _open(executor):
            run_job(executor, stage)
        return run_status(store)


def sweep(
    job: JobSource, overrides: Overrides = None, *, out: Place | None = None, watcher: Watcher | None = None
) -> RunStatus:
    """Searches a stage's settings, and carries the winner through the remaining stages. The trials are in `.sweep`."""
    from raytune_ft.pipeline.sweep.plan import SweepPlan

    with isolated() as signals:
        plan = SweepPlan.of(_read(job, overrides), os.fspath(out) if out else None)

        from raytune_ft.launch.executor import RayExecutor
        from raytune_ft.pipeline.status import run_status
        from raytune_ft.pipeline.sweep.run import run_sweep
        from raytune_ft.report.progress import LineWatcher

        executor = RayExecutor(plan.job(), plan.store, watcher or LineWatcher(), signals)
        with _open(executor):
            run_sweep(executor, plan, executor.search)
        return run_status(plan.store)


def check(job: JobSource, overrides: Overrides = None, *, watcher: Watcher | None = None) -> CheckReport:
    """Validates a job and its data, and says what would be trained on. Starts no Ray and loads no weights."""
    from raytune_ft.config.job import Job
    from raytune_ft.pipeline.sweep.plan import SweepPlan

    with isolated():
        document = _read(job, overrides)
        parsed = document.parse(Job)
        warnings = [f"sweep: {warning}" for warning in SweepPlan.of(document).warnings()] if parsed.sweep else []

        from raytune_ft.pipeline.checks import check_stages
        from raytune_ft.pipeline.store import RunStore
        from raytune_ft.pipeline.tasks import plan_tasks
        from raytune_ft.report.progress import LineWatcher

        tasks = plan_tasks(parsed, RunStore.for_job(parsed))
        stages = check_stages(parsed, tasks, watcher or LineWatcher(), will_run=False)
        return CheckReport.from_json({"stages": stages}, warnings=warnings)


def status(folder: Place) -> RunStatus:
    """Where the run in this folder or at this URI stands. It can be asked while the run goes on."""
    from raytune_ft.pipeline.status import run_status
    from raytune_ft.pipeline.store import RunStore

    return run_status(RunStore.open(os.fspath(folder)))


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
    episodes: int = 5,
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
    if tokenizer and not (data and inference.is_gguf(_name(model))):
        raise InputError("--tokenizer is for scoring a GGUF file on --data")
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
        limits = {"episodes": episodes} | ({} if max_tokens is None else {"max_answer_tokens": max_tokens})
        every = bool(declared(env, "tasks"))
        asked = inference.episodes_as_trained(trained, "--env", chosen, settings, limits, all_tasks=every)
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


def _read(job: JobSource, overrides: Overrides) -> Document:
    from raytune_ft.config.document import Document, given_values
    from raytune_ft.config.job import override, read_job

    if isinstance(job, Mapping):
        document = Document.of("the job", {"name": "job", **job})
    elif isinstance(job, str | os.PathLike):
        document = read_job(Path(job).expanduser())
    elif isinstance(job, Document):
        document = job
    else:
        raise InputError(f"a job is the path of a file, or a dict, not {type(job).__name__}")
    for keys, value, shown in given_values(overrides):
        document = override(document, keys, value, f"override '{shown}'")
    return document


@contextmanager
def _open(executor: Executor) -> Iterator[None]:
    """Holds the run's lock and log. However the work ends, the executor is closed and the report drawn."""
    store = executor.store
    with ExitStack() as stack:
        stack.enter_context(store.locked())
        stack.callback(_draw_report, executor)
        stack.enter_context(_logging_to(store.log))
        stack.enter_context(executor.watcher.quiet(store.log))
        stack.callback(executor.close)
        yield


@contextmanager
def _logging_to(log: Path) -> Iterator[None]:
    handler = logging.FileHandler(log, encoding="utf-8")
    handler.setFormatter(MaskingFormatter("%(asctime)s %(name)s: %(message)s"))
    logger.handlers, logger.propagate = [handler], False  # `isolated` puts them back
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers = [logging.NullHandler()]
        with suppress(OSError):  # a full disk
            handler.close()
        with suppress(OSError):
            mask_file(log)  # for what child processes and compiled code wrote


def _draw_report(executor: Executor) -> None:
    """A failure to draw is only a warning, since the run's own outcome matters more."""
    from raytune_ft.stage.failures import explain
    from raytune_ft.storage.base import TakenOver

    store = executor.store
    try:
        if (store.path / "run.json").exists() and (executor.has_started or _is_stale(store)):
            from raytune_ft.report import page

            store.send_records()  # so that at a URI too the page, which goes with the last sync, is the newer
            page.write_report(store.path, alive=False)
    except TakenOver:
        pass
    except Exception as error:
        folder = store.shown(store.path)
        executor.watcher.warn(f"the report was not drawn ({explain(error)}); try: raytune-ft report {folder}")


def _is_stale(store: RunStore) -> bool:
    changes = [file.stat().st_mtime for pattern in _SHOWN_IN_THE_REPORT for file in store.path.glob(pattern)]
    return not store.report.exists() or store.report.stat().st_mtime < max(changes)
