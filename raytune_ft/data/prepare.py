"""A stage's data as memory-mapped data sets, made once for each content, tokenizer and rendering."""

import hashlib
import json
import pickle
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from datasets import Dataset
from datasets.table import MemoryMappedTable
from filelock import FileLock

from raytune_ft.core.digests import digest_of, file_digest
from raytune_ft.core.errors import InputError, RunError, changed_during_run
from raytune_ft.core.files import atomic_folder, cache_folder, write_json
from raytune_ft.data.building import HELD_OUT_ROWS, PROMPT_ROWS, TRAIN, VALIDATION, Builder
from raytune_ft.data.intake import OnRows, Rows, sources_among
from raytune_ft.data.prompt_rows import PromptRow
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.report import Report
from raytune_ft.data.rows import interpreted, rows_and_faults
from raytune_ft.data.shapes import Kind, kind_of
from raytune_ft.data.sources import Source, existing_files, fingerprint
from raytune_ft.data.split import Split
from raytune_ft.stage.trained_prompts import Hashes, read_trained_prompts

__all__ = ["Kind", "Prepared", "detect_kind", "prepare"]

_REPORT = "report.json"


@dataclass(frozen=True)
class Prepared:
    train: Dataset
    validation: Dataset | None
    report: Report
    folder: Path

    @property
    def key(self) -> str:
        return self.folder.name

    @property
    def trained_prompts(self) -> Hashes:
        return read_trained_prompts(self.folder)

    @property
    def held_out_rows(self) -> Path:
        return self.folder / HELD_OUT_ROWS

    def prompt_rows(self) -> list[PromptRow]:
        """The validation rows that have a prompt, each once, in the order of their files."""
        rows: list[PromptRow] = []
        if self.validation is not None:
            with (self.folder / PROMPT_ROWS).open("rb") as file:
                while file.peek(1):
                    rows.append(pickle.load(file))
        return rows


def prepare(
    kind: Kind,
    rows: Rows,
    tokenizer: Any,
    rendering: Rendering,
    validation: Rows | float | None = None,
    split: Split | None = None,
    keyed: Sequence[str | None] | None = None,
    on_rows: OnRows = lambda phase, done, total: None,
) -> Prepared:
    """`keyed` holds the fingerprints that `rows` and `validation` had when the stage got its key."""
    if isinstance(validation, int | float):
        validation = float(validation) or None
    split = split if split and validation is not None else Split(split.rule if split else "prompt")
    given, settings = (rows, validation), rendering.model_dump(mode="json")
    keyed = keyed or list(map(_fingerprint, given))
    contents = [[known, _beside_content(one)] for known, one in zip(keyed, given, strict=True)]
    key = digest_of([_code(), kind, contents, _tokenizer_digest(tokenizer), settings, split.fingerprint()])[:32]
    folder = cache_folder() / "data" / key

    def require_unchanged() -> None:
        for known, one in zip(keyed, given, strict=True):
            if known != _fingerprint(one):
                raise changed_during_run(", ".join(source.path for source in _sources(one)))

    def build(scratch: Path) -> Report:
        require_unchanged()
        report = Builder(kind, tokenizer, rendering, split, scratch, on_rows).build(rows, validation)
        require_unchanged()
        return report

    if not _is_complete(folder):
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not _is_complete(folder):
                    _build(folder, build)
        except OSError as error:
            raise RunError(
                f"can't write to {folder.parent}: {error}. Set RAYTUNE_FT_CACHE to another folder."
            ) from error
    report = Report.from_json(json.loads((folder / _REPORT).read_text(encoding="utf-8"))["report"])
    held_out = _mapped(folder / VALIDATION) if report.validation else None
    return Prepared(_mapped(folder / TRAIN), held_out, report, folder)


def _build(folder: Path, build: Callable[[Path], Report]) -> None:
    for left_by_a_killed_process in folder.parent.glob(f".{folder.name}.*.partial"):
        shutil.rmtree(left_by_a_killed_process, ignore_errors=True)
    with atomic_folder(folder) as scratch:
        report = build(scratch)
        sizes = {file.name: file.stat().st_size for file in scratch.iterdir()}
        write_json(scratch / _REPORT, {"report": report.to_json(), "sizes": sizes})


def _is_complete(folder: Path) -> bool:
    """An Arrow stream that was cut short can still open, with fewer rows."""
    try:
        sizes = json.loads((folder / _REPORT).read_text(encoding="utf-8"))["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _mapped(file: Path) -> Dataset:
    return Dataset(MemoryMappedTable.from_file(str(file)), fingerprint=digest_of([file.parent.name, file.name])[:16])


def _sources(rows: Rows | float | None) -> list[Source]:
    return [] if rows is None or isinstance(rows, float) else sources_among(rows)


def _fingerprint(rows: Rows | float | None) -> str | None:
    return fingerprint(sources) if (sources := _sources(rows)) else None


def _beside_content(rows: Rows | float | None) -> Any:
    if rows is None or isinstance(rows, float):
        return rows
    if sources := sources_among(rows):
        # The report's warnings name files, so their names count here, though their folders don't.
        files = [existing_files(source) + source.unread_files() for source in sources if not source.on_hub]
        return [[file.name for file in listed] for listed in files]
    return hashlib.sha256(json.dumps(list(rows), default=str).encode()).hexdigest()


def _tokenizer_digest(tokenizer: Any) -> str:
    # The call also resets the padding and truncation that earlier calls left in the backend.
    probe = tokenizer("A probe: 12 é\n")["input_ids"]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else json.dumps(tokenizer.get_vocab(), sort_keys=True)
    special = [tokenizer.bos_token, tokenizer.eos_token, getattr(tokenizer, "split_special_tokens", False)]
    return digest_of([hashlib.sha256(rules.encode()).hexdigest(), probe, special, tokenizer.chat_template])


@cache
def _code() -> list[str]:
    """A release that renders rows differently must not find the old results."""
    return [file_digest(file) for file in sorted(Path(__file__).parent.glob("*.py"))]


def detect_kind(sources: Sequence[Source]) -> Kind:
    """The kind of the sources' first rows. Plain text is `cpt`."""
    kinds = {_kind_of(source): source.path for source in sources}
    if len(kinds) > 1:
        raise InputError(f"the sources differ: {', '.join(f'{path} is {kind}' for kind, path in kinds.items())}")
    return next(iter(kinds))


def _kind_of(source: Source) -> Kind:
    for _, kind in interpreted(rows_and_faults(source), source, kind_of):
        return kind
    raise InputError(f"{source.path} has no rows that can be read")
