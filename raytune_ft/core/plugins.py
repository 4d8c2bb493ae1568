"""Users' own stages, rewards and environments, named as `my_module:thing` or `path/to/file.py:thing`."""

import ast
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from raytune_ft.core.digests import digest_of, file_digest
from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.core.files import atomic_file, cache_folder, on_this_node, working_dir_of
from raytune_ft.core.imported import parsed, source_files, without_comments


@dataclass(frozen=True)
class Parcel:
    """Plug-ins' source files as they were keyed, for a node that lacks them and for when they are edited in mid-run."""

    files: dict[str, dict[str, bytes]] = field(default_factory=dict)  # each with the modules that it imports
    beside: dict[str, dict[str, bytes]] = field(default_factory=dict)
    unpacked: ClassVar["Parcel | None"] = None  # in this process

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Parcel":
        """Of those texts that name a plug-in's file."""
        named = {where for text in texts if (where := text.rpartition(":")[0]).startswith("/")}
        files = [Path(where) for where in sorted(named) if where.endswith(".py") and Path(where).is_file()]
        return cls({str(file): source_files(file) for file in files})

    def for_other_nodes(self) -> "Parcel":
        """With every Python file beside them, which they may import by a computed name."""
        beside = {
            where: {file.name: file.read_bytes() for file in Path(where).parent.glob("*.py") if _is_readable(file)}
            for where in self.files
            if not working_dir_of(Path(where))  # Ray itself brings a job's folder to every node
        }
        return replace(self, beside=beside)

    def unpack(self) -> None:
        Parcel.unpacked = self

    def file_at(self, where: str) -> Path:
        file = Path(on_this_node(where))
        paths = {file.parent / name: content for name, content in self.files[where].items()}
        if all(_is_readable(path) and path.read_bytes() == content for path, content in paths.items()):
            return file
        contents = self.beside.get(where, {}) | self.files[where]
        key = digest_of({name: content.hex() for name, content in contents.items()})[:16]
        folder = cache_folder() / "plug-ins" / key
        for name, content in contents.items():
            if not (folder / name).exists():
                with atomic_file(folder / name) as partial:
                    partial.write_bytes(content)
        return folder / file.name


def _is_readable(file: Path) -> bool:
    return os.access(file, os.R_OK) and file.is_file()


def _is_in_parcel(where: str) -> bool:
    return Parcel.unpacked is not None and where in Parcel.unpacked.files


def is_plugin(name: str) -> bool:
    return ":" in name


def resolve(name: str, folder: Path) -> str:
    """The name in a form that loads from any working directory. Runs none of the plug-in's code.

    Raises ValueError, so that a settings validator reports it with the job file's line.
    """
    where, _, thing = name.rpartition(":")
    if not where or not thing.isidentifier():
        raise ValueError(f"'{name}' should look like my_module:thing or path/to/file.py:thing")
    if _is_in_parcel(where):
        return name
    if where.endswith(".py"):
        file = (folder / Path(where).expanduser()).resolve()
        if not file.is_file():
            raise ValueError(f"no such file: {file}")
        return f"{file}:{thing}"
    for start in (folder, Path.cwd()):
        if (beside := start.joinpath(*where.split(".")).with_suffix(".py")).is_file():
            return f"{beside.resolve()}:{thing}"
    if _module_file(where) is None:
        raise ValueError(f"no module named '{where}' is installed or lies in {folder}")
    return name


def file_of(name: str) -> Path | None:
    """None for a module without a source file."""
    where = name.rpartition(":")[0]
    return _file_at(where) if where.endswith(".py") else _module_file(where)


def fingerprint(name: str) -> str:
    """Changes with the code of the plug-in and of the user's modules that it imports, not with where they lie."""
    where, _, thing = name.rpartition(":")
    if (file := file_of(name)) is None:
        return digest_of([where, thing])
    files = source_files(file, module=None if where.endswith(".py") else where)
    return digest_of([list(map(without_comments, files.values())), thing])


def summary(name: str) -> str | None:
    """The first line of its module's docstring, read without running it."""
    tree = parsed(file.read_bytes()) if (file := file_of(name)) and file.suffix == ".py" else None
    return ((ast.get_docstring(tree) or "").partition("\n")[0] or None) if tree else None


def load(name: str) -> Any:
    where, _, thing = name.rpartition(":")
    try:
        module = _import_file(where) if where.endswith(".py") else importlib.import_module(where)
    except Exception as error:
        raise InputError(f"{where} could not be imported: {describe_failure(error)}") from error
    if not hasattr(module, thing):
        public = [key for key in vars(module) if not key.startswith("_")]
        raise InputError(f"{where} has no '{thing}'; {did_you_mean(thing, public)}")
    return getattr(module, thing)


def describe_failure(error: BaseException) -> str:
    """An error in a user's code on one line, with the file and line that raised it."""
    text = f"{type(error).__name__}: {error}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    if isinstance(error, SyntaxError) or not frames:
        return text
    return f"{text} ({frames[-1].filename}, line {frames[-1].lineno})"


def _file_at(where: str) -> Path:
    return Parcel.unpacked.file_at(where) if Parcel.unpacked and _is_in_parcel(where) else Path(where)


def _module_file(module: str) -> Path | None:
    # importlib.util.find_spec would import the parent packages, and with them perhaps torch.
    first, *rest = module.split(".")
    spec = importlib.util.find_spec(first) if first else None
    for part in rest:
        if spec is None or spec.submodule_search_locations is None:
            return None
        spec = importlib.machinery.PathFinder.find_spec(part, list(spec.submodule_search_locations))
    return Path(spec.origin) if spec and spec.origin and spec.has_location else None


def _import_file(where: str) -> ModuleType:
    file = _file_at(where)
    name = f"raytune_ft_plugin_{digest_of([where, file_digest(file)])[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    module = ModuleType(name)
    module.__file__ = str(file)
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # so that it can import the files beside it
    sys.modules[name] = module
    try:
        # Compiled afresh: cached bytecode misses an edit made within the same second.
        exec(compile(file.read_bytes(), str(file), "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module
