"""The user's own modules that a Python file imports, found without running it."""

import ast
import hashlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path


def source_files(file: Path, module: str | None = None, *, with_packages: bool = False) -> dict[str, bytes]:
    """The file first, then all that it imports from its folder, directly or not, by their paths from there.

    For an installed `module`, it is all that it imports from its own top-level package. `with_packages` adds
    the rest of each imported package, whose modules may be imported by a computed name.
    """
    parts = module.split(".") if module else []
    root = file.parents[len(parts) - (file.stem != "__init__")] if parts else file.parent
    found: dict[str, bytes] = {}
    waiting = [file]
    for one in waiting:
        if (name := one.relative_to(root).as_posix()) not in found:
            found[name] = one.read_bytes()
            for imported in _imports(found[name], one.relative_to(root).parts[:-1]):
                if not parts or imported[0] == parts[0]:
                    waiting += _files_of(imported, root)
                    waiting += sorted((root / imported[0]).rglob("*.py")) if with_packages else []
    return found


@lru_cache(maxsize=256)
def without_comments(source: bytes) -> str:
    tree = parsed(source)
    return hashlib.sha256(ast.unparse(tree).encode(errors="backslashreplace") if tree else source).hexdigest()


@lru_cache(maxsize=256)
def parsed(source: bytes) -> ast.Module | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # reported when it is imported
        return None


@lru_cache(maxsize=256)
def _imports(source: bytes, package: tuple[str, ...]) -> list[list[str]]:
    tree, names = parsed(source), []
    for node in ast.walk(tree) if tree else ():
        match node:
            case ast.Import():
                names += [alias.name.split(".") for alias in node.names]
            case ast.ImportFrom():
                above = package[: max(0, len(package) + 1 - node.level)] if node.level else ()
                parent = [*above, *(node.module.split(".") if node.module else ())]
                names += [[*parent, alias.name] for alias in node.names]
            case ast.Call(function, [ast.Constant(str(name)), *_]) if ast.unparse(function).endswith("import_module"):
                names.append(name.strip(".").split("."))
    return [name for name in names if all(name)]


def _files_of(imported: list[str], root: Path) -> Iterator[Path]:
    """Importing a module runs each package above it too."""
    for depth in range(1, len(imported) + 1):
        path = root.joinpath(*imported[:depth])
        yield from (file for file in (path / "__init__.py", path.with_name(f"{path.name}.py")) if file.is_file())
