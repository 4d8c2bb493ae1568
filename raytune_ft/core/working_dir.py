"""The folder into which Ray unpacks a job's files. It is temporary, and can differ from node to node."""

import sys
from pathlib import Path

_UNPACKED = ("runtime_resources", "working_dir_files")


def working_dir_of(path: Path) -> Path | None:
    """The Ray job's folder that holds this path, if one does."""
    return next((place for place in (path, *path.parents) if place.parts[-3:-1] == _UNPACKED), None)


def on_this_node(path: str) -> str:
    """A path in another process's copy of the job's folder, in this one's. Any other text stays as it is."""
    if not path.startswith("/") or (theirs := working_dir_of(Path(path))) is None:
        return path
    ours = (working_dir_of(Path(place)) for place in (str(Path.cwd()), *sys.path))
    return str(next(filter(None, ours), theirs)) + path.removeprefix(str(theirs))
