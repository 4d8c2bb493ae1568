"""Finds and runs llama.cpp's programs. Nothing is ever compiled or downloaded."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from raytune_ft.core.errors import InputError, RunError

# llama.cpp reads any option from the environment. These choose the hardware; others could change its answers.
_HARDWARE_OPTIONS = {"LLAMA_ARG_THREADS", "LLAMA_ARG_N_GPU_LAYERS", "LLAMA_ARG_DEVICE"}
_SHOWN_LINES = 6


def find_tool(name: str, folder: Path | None = None) -> Path | None:
    """In `folder` (the programs' own, an installation or a checkout) or, where none is given, on PATH."""
    places = folder and os.pathsep.join(str(folder / below) for below in (".", "bin", "build/bin"))
    found = shutil.which(name, path=places)
    return Path(found).absolute() if found else None


def require_tool(name: str, folder: Path | None, needed_for: str) -> Path:
    if tool := find_tool(name, folder):
        return tool
    raise InputError(f"{needed_for} needs {missing_tool(name, folder)}")


def missing_tool(name: str, folder: Path | None) -> str:
    if folder:
        return f"{name}, which is not in {folder}"
    return f"{name}, which is not on PATH; install llama.cpp (conda-forge and Homebrew have it), or name its folder"


@dataclass(frozen=True)
class Running:
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def output(self) -> str:
        size = os.fstat(self.log.fileno()).st_size
        return os.pread(self.log.fileno(), size, 0).decode(errors="replace")

    def last_words(self) -> str:
        return "\n".join(f"  {line}" for line in self.output().strip().splitlines()[-_SHOWN_LINES:])


@contextmanager
def running(command: Sequence[str | Path], **environment: str) -> Iterator[Running]:
    """A program that is ended when the block is left, however that happens."""
    inherited = {
        key: value for key, value in os.environ.items() if not key.startswith("LLAMA_ARG_") or key in _HARDWARE_OPTIONS
    }
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=inherited | environment
            )
        except OSError as error:
            raise RunError(f"{command[0]} can't be started: {error.strerror}") from error
        try:
            yield Running(process, log)
        finally:
            process.kill()  # none of these programs has anything to save
            process.wait()


def run_tool(name: str, command: Sequence[str | Path], while_waiting: Callable[[], None] = lambda: None) -> str:
    """Returns what the program printed. `while_waiting` may raise to end it."""
    with running(command) as tool:
        while tool.process.returncode is None:
            while_waiting()
            with suppress(subprocess.TimeoutExpired):
                tool.process.wait(0.2)
        if tool.process.returncode:
            raise RunError(f"{name} failed with status {tool.process.returncode}:\n{tool.last_words()}")
        return tool.output()
