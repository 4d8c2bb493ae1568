"""The one archive that a submitted job travels in: this package, the job, and the files that it names."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from raytune_ft.config.document import Document, to_yaml
from raytune_ft.core.credentials import is_credential
from raytune_ft.core.errors import InputError
from raytune_ft.core.masking import masked
from raytune_ft.launch.job_files import Files, JobFiles, all_files, included_files, spells_out_secrets
from raytune_ft.stage.origin import installed_version

UPLOAD_LIMIT = 100 << 20  # of Ray's Jobs server, which has no setting for it
_PACKAGE = Path(__file__).parents[1]
_CHUNK = 1 << 20
_LARGEST_NAMED = 5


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
    entries |= _package() | {_copy_of(job_file): job_text}
    with target.open("wb") as output:
        with zipfile.ZipFile(output, "w") as archive:
            for name, source in sorted(entries.items()):
                entry = zipfile.ZipInfo(name)
                entry.compress_type, entry.external_attr = zipfile.ZIP_DEFLATED, 0o100644 << 16
                with archive.open(entry, "w", force_zip64=True) as packed:
                    for chunk in _chunks(source):
                        packed.write(chunk)
                        _require_fit(output.tell(), named)  # long before a large model is packed whole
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


def _package() -> dict[str, Path | bytes]:
    entries = {file.relative_to(_PACKAGE.parent).as_posix(): source for file, source in all_files(_PACKAGE).items()}
    if version := installed_version("raytune-ft"):  # for origin.json, which would else give that of the nodes' copy
        facts = f"Metadata-Version: 2.1\nName: raytune-ft\nVersion: {version}\n"
        entries[f"raytune_ft-{version}.dist-info/METADATA"] = facts.encode()
    return entries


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
