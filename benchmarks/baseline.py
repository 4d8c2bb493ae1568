"""An earlier commit of this package, to measure against."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from raytune_ft.core.errors import InputError

REPOSITORY = Path(__file__).parent.parent


@dataclass(frozen=True)
class Baseline:
    folder: Path  # the commit's files
    package: str  # imports a renamed copy of its package, so that rewards and environments can stay today's


@contextmanager
def checked_out(reference: str) -> Iterator[Baseline]:
    git = ["git", "-C", str(REPOSITORY)]
    found = subprocess.run([*git, "rev-parse", "--verify", f"{reference}^{{commit}}"], capture_output=True, text=True)
    if found.returncode:
        raise InputError(f"--baseline: git knows no commit '{reference}' in {REPOSITORY}")
    commit = found.stdout.strip()
    with tempfile.TemporaryDirectory() as scratch:
        files, renamed = Path(scratch, "files"), Path(scratch, "renamed")
        subprocess.run([*git, "archive", "-o", f"{files}.tar", commit], check=True)
        files.mkdir()
        subprocess.run(["tar", "-xf", f"{files}.tar", "-C", files], check=True)
        package = f"raytune_ft_{commit[:8]}"
        for source in (files / "raytune_ft").rglob("*.py"):
            copy = renamed / package / source.relative_to(files / "raytune_ft")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(source.read_text().replace("raytune_ft", package))
        sys.path.append(str(renamed))  # multiprocessing hands it on
        try:
            yield Baseline(files, package)
        finally:
            sys.path.remove(str(renamed))
