"""The one archive that a submitted job travels in: this package, the job, and the files and plug-ins that it names."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from raytune_ft.config.document import Document, to_yaml
from raytune_ft.core import plugins, registry
from raytune_ft.core.credentials import is_credential
from raytune_ft.core.errors import InputError
from raytune_ft.core.masking import masked
from raytune_ft.core.registry import Entry
from raytune_ft.core.secrets import leaves
from raytune_ft.launch.job_files import Files, JobFiles, all_files, included_files, spells_out_secrets

UPLOAD_LIMIT = 100 << 20  # of Ray's Jobs server, which has no setting for it
_PACKAGE = Path(__file__).parents[1]
_CHUNK = 1 << 20
_LARGEST_NAMED = 5
_COMPILED = (".so", ".pyd", ".dylib", ".dll")


def write_archive(target: Path, files: JobFiles, include: Sequence[Path] = ()) -> tuple[str, list[Path]]:
    """Returns the job file's path in it, and the files of included folders that were kept back for their secrets.

    The same content gives the same bytes, which Ray then uploads only once.
    """
    named, kept_back = dict(files.named), []
    for path in include:
        if not path.exists():
            raise InputError(f"--include {path}: no such file or folder")
        named[str(path)], secret = included_files(path.resolve())
        kept_back += secret
    job_file, job_text = _job_file(files.document)
    entries = {_copy_of(place): source for some in named.values() for place, source in some.items()}
    entries |= _own_package() | {_copy_of(job_file): job_text}
    for package, registered in _third_party_packages(files.document).items():
        code = _code_of(registered)
        # Compiled code may not fit the nodes, and metadata alone would key their copy by our version.
        if code and not any(place.suffix in _COMPILED for place in code):
            named[f"the package {package}"] = code
            entries |= {place.as_posix(): source for place, source in code.items()} | _metadata(registered)
    with target.open("wb") as output:
        with zipfile.ZipFile(output, "w") as archive:
            for name, source in sorted(entries.items()):
                entry = zipfile.ZipInfo(name)
                entry.compress_type, entry.external_attr = zipfile.ZIP_DEFLATED, 0o100644 << 16
                with archive.open(entry, "w", force_zip64=True) as packed:
                    for chunk in _chunks(source):
                        packed.write(chunk)
                        _require_fit(output.tell(), named)  # long before a large model is all packed
        _require_fit(output.tell(), named)
    return _copy_of(job_file), [file for file in kept_back if _copy_of(file) not in entries]


def _copy_of(path: Path) -> str:
    """Files keep their places towards each other, so `../data` and a plug-in's `__file__` lead where they did."""
    return f"files{path.as_posix()}"


def _job_file(document: Document) -> tuple[Path, bytes]:
    """As it was written where that will do, so that an error on the cluster names a line that the user has."""
    file = document.folder.resolve() / document.file.name
    written, text = Document.read(document.file), document.file.read_bytes()
    is_unchanged = {"name": file.stem} | written.values == document.values
    if is_unchanged and not spells_out_secrets(written) and not _comments_hold_secrets(text):
        return file, text
    return file.with_suffix(".submitted.yaml"), to_yaml(document.values).encode()


def _comments_hold_secrets(text: bytes) -> bool:
    """As a setting that was commented out can."""
    comments = "\n".join(re.findall(r"#.*", text.replace(b"\0", b"").decode(errors="replace")))
    settings = re.findall(r"""([\w-]+)[:=] *(?=["']?([^\s,}"']+))""", comments)
    return masked(comments) != comments or any(is_credential(name, value) for name, value in settings)


def _own_package() -> dict[str, Path | bytes]:
    code = {file.relative_to(_PACKAGE.parent).as_posix(): source for file, source in all_files(_PACKAGE).items()}
    return code | _metadata([entry for entry in registry.entries() if not entry.is_third_party])


def _third_party_packages(document: Document) -> dict[str, list[Entry]]:
    """The entry points of each package that the job, or its sweep, uses."""
    texts = {leaf for _, leaf in leaves(document.values) if isinstance(leaf, str)}
    registered = [entry for entry in registry.entries(*registry.IN_JOB_FILES) if entry.is_third_party]
    used = {entry.package for entry in registered if entry.name in texts}
    return {package: [entry for entry in registered if entry.package == package] for package in sorted(used)}


def _code_of(registered: list[Entry]) -> Files:
    """The top-level modules and packages that the entry points lie in, by their places on the path."""
    code: Files = {}
    for entry in registered:
        parts = entry.target.partition(":")[0].split(".")
        for depth in range(1, len(parts) + 1):  # a namespace package has no file, and is shared with others
            if file := plugins.file_of(f"{'.'.join(parts[:depth])}:"):
                top = file.parent if file.stem == "__init__" else file
                found, _ = included_files(top)
                code |= {place.relative_to(top.parents[depth - 1]): source for place, source in found.items()}
                break
    return code


def _metadata(registered: list[Entry]) -> dict[str, Path | bytes]:
    """One package's dist-info. The archive comes first on the path, so it hides that of any copy on the nodes."""
    if not registered:
        return {}
    name, version = registered[0].package, registered[0].version
    folder = f"{re.sub(r'[-_.]+', '_', name)}-{version}.dist-info"
    points = "".join(
        f"[raytune_ft.{group}]\n" + "".join(f"{entry.name} = {entry.target}\n" for entry in own)
        for group, own in groupby(registered, key=lambda entry: entry.group)
    )
    return {
        f"{folder}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n".encode(),
        f"{folder}/entry_points.txt": points.encode(),
    }


def _chunks(source: Path | bytes) -> Iterator[bytes]:
    if isinstance(source, bytes):
        yield source
        return
    try:
        with source.open("rb") as file:
            yield from iter(lambda: file.read(_CHUNK), b"")
    except OSError as error:
        raise InputError(f"{source} can't be read: {error.strerror}") from None


def _require_fit(packed: int, named: dict[str, Files]) -> None:
    if packed < UPLOAD_LIMIT:
        return
    sizes = {
        name: sum(source.stat().st_size for source in files.values() if isinstance(source, Path))
        for name, files in named.items()
    }
    largest = sorted(sizes, key=lambda name: -sizes[name])[:_LARGEST_NAMED]
    listed = "".join(
        f"\n  {name}: {sizes[name] / 2**20:,.1f} MiB" for name in largest if sizes[name] >= sizes[largest[0]] / 100
    )
    raise InputError(
        f"the job's files are too large for Ray, which takes {UPLOAD_LIMIT / 2**20:g} MiB, compressed:{listed}\n"
        "Put these on the hub, or in a folder that every node has and that the profile lists under `shared_paths`."
    )
