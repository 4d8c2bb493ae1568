"""The files that `init` writes. None that exists is ever written over."""

import json
from collections.abc import Mapping
from pathlib import Path

from raytune_ft.config.schema import SCHEMA_FILE, job_schema
from raytune_ft.core.errors import InputError

_FOLDERS = ("jobs", "clusters", "data")


def starter_files() -> dict[Path, bytes]:
    """By their places in the user's folder."""
    package = Path(__file__).parents[1]
    # A wheel holds the repository's folders under starters/. An editable install has the repository itself.
    root = package / "starters" if (package / "starters").is_dir() else package.parent
    if not (root / "jobs").is_dir():
        raise InputError(f"the copy of raytune-ft in {package} has no starter files; install it again")
    files = {}
    for file in sorted(file for folder in _FOLDERS for file in (root / folder).rglob("*") if file.is_file()):
        place = file.relative_to(root)
        if not any(part.startswith(".") or part == "__pycache__" for part in place.parts):
            is_job = place.parent == Path("jobs") and place.suffix == ".yaml"
            files[place] = (schema_line("..") if is_job else "").encode() + file.read_bytes()
    return files | schema_file()


def schema_file() -> dict[Path, bytes]:
    return {Path(SCHEMA_FILE): (json.dumps(job_schema(), indent=1) + "\n").encode()}


def schema_line(folder: str) -> str:
    return f"# yaml-language-server: $schema={folder}/{SCHEMA_FILE}\n"


def write_new(folder: Path, files: Mapping[Path, bytes]) -> list[Path]:
    """Returns the places of those that were not there before."""
    written = []
    for place, content in files.items():
        file = folder / place
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            if file.is_symlink() or file.exists():
                continue
            with file.open("xb") as new:
                new.write(content)
        except OSError as error:
            raise InputError(f"can't write {file}: {error.filename}: {error.strerror}") from None
        written.append(place)
    return written
