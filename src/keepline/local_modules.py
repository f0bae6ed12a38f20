"""The user's own Python files that a file imports, found by reading it. Nothing is run."""

import ast
import importlib.util
import os
import sysconfig
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

Module = tuple[str, Path]
_IMPORTERS = ("import_module", "__import__")
_INSTALLED = {"site-packages", "dist-packages"}


def is_installed(path: str | Path) -> bool:
    real, library = Path(os.path.realpath(path)), os.path.realpath(sysconfig.get_path("stdlib"))
    return real.is_relative_to(library) or not _INSTALLED.isdisjoint(real.parts)


def find(name: str, roots: Sequence[Path]) -> Iterator[Module]:
    """A module and the packages above it, each from the first root that has it."""
    parts = name.split(".")
    for depth in range(1, len(parts) + 1) if parts[0] != "keepline" else ():
        stems = [root.joinpath(*parts[:depth]) for root in roots]
        files = (file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")))
        if (file := next(filter(os.path.isfile, files), None)) and not is_installed(file):
            yield ".".join(parts[:depth]), file


def _strings(nodes: Iterable[ast.AST]) -> list[str]:
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def _added_roots(file: Path, nodes: list[ast.AST]) -> list[Path]:
    """Where a file that uses `sys.path` may point it: the folder above, and any that it names from there or here."""
    uses = (node for node in nodes if isinstance(node, ast.Attribute) and node.attr == "path")
    if "sys.path" not in map(ast.unparse, uses):
        return []
    folders = (folder / name for name in ("", *_strings(nodes)) for folder in file.parents[:2])
    return list(filter(os.path.isdir, folders))


def _imports(module: str, file: Path, roots: list[Path]) -> Iterator[Module]:
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except SyntaxError, ValueError:  # it is reported when it is run
        return
    roots += _added_roots(file, nodes)
    for node in nodes:
        names, within, package = [], roots, []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            if node.level:
                within = list(file.parents[node.level - 1 : node.level])
                package = [*module.split("."), *[""] * (file.stem == "__init__")][: -node.level]
                yield from ((".".join(package), own) for folder in within for own in folder.glob("__init__.py"))
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", "")) in _IMPORTERS:
            names = _strings(node.args[:1])
        for name in names:
            yield from ((".".join([*package, found]), own) for found, own in find(name, within))


def imported_by(starts: Iterable[Module], roots: Sequence[Path]) -> list[Module]:
    """All that `starts` import from `roots`, directly or not, other than themselves and installed packages."""
    modules, searched = [start for start in starts if not is_installed(start[1])], list(roots)
    seen, first = {file.resolve() for _, file in modules}, len(modules)
    for module in modules:
        for name, file in _imports(*module, searched):
            if file.resolve() not in seen:
                seen.add(file.resolve())
                modules.append((name, file))
    return modules[first:]


def contents(modules: Iterable[Module]) -> list[list[tuple[str, str]]]:
    """What a version covers besides its own file: nothing at all where there is no module."""
    found = sorted({(name, file.read_bytes().hex()) for name, file in modules})
    return [found] if found else []


def drop_stale_bytecode(modules: Iterable[Module]) -> None:
    """Python would miss an edit that keeps a file's size and the second of its timestamp."""
    for _, file in modules:
        with suppress(OSError):
            compiled = Path(importlib.util.cache_from_source(str(file)))
            if compiled.stat().st_mtime_ns <= file.stat().st_ctime_ns:
                compiled.unlink()
