"""Whether writing in a folder could touch what the user's paths match, through globs and links too."""

import os
from fnmatch import fnmatchcase
from glob import escape, has_magic
from pathlib import Path

from keepline.files import filesystem_of
from keepline.filtering.readers.folders import STUDY_MARK
from keepline.settings import is_hub_dataset

Parts = tuple[str, ...]


def _spellings(location: str) -> tuple[str, str]:
    """A location's store, which is empty for this machine, and its path there."""
    if "://" not in location:
        return "", location
    filesystem, path = filesystem_of(location)
    return ("" if "file" in filesystem.protocol else type(filesystem).__name__), path


def _meets(pattern: Parts, path: Parts) -> bool:
    """Whether a pattern names the path, a folder around it, or something that could lie in it."""
    for wanted, name in zip(pattern, path, strict=False):
        if "**" in wanted:
            return True
        if wanted != name and not fnmatchcase(name, wanted):
            return False
    return True


def _in_study_below(root: Parts, path: Parts) -> bool:
    """A study's own folder is never read as part of a corpus that lies around it."""
    return any(os.path.exists(os.path.join(*path[:depth], STUDY_MARK)) for depth in range(len(root) + 1, len(path)))


def _real_places(start: str, rest: Parts = ()) -> set[tuple[Parts, Parts]]:
    """Where a folder, and every link that `rest` meets below it, really lies; each with the pattern that is left."""
    found, waiting = set[tuple[Parts, Parts]](), [(start, rest)]
    while waiting:
        path, rest = waiting.pop()
        if (place := (Path(real := os.path.realpath(path)).parts, rest)) in found:
            continue
        found.add(place)
        for folder, folders, files in os.walk(real):
            below = Path(folder).parts[len(place[0]) :]
            is_study = below and STUDY_MARK in files
            names = [] if is_study else [name for name in (*folders, *files) if _meets(rest, (*below, name))]
            folders[:] = set(folders).intersection(names)
            waiting += [(link, ()) for name in names if os.path.islink(link := os.path.join(folder, name))]
    return found


def reaches(location: str, folder: str) -> bool:
    if is_hub_dataset(location):
        return False
    (store, path), (folder_store, folder_path) = _spellings(location), _spellings(folder)
    parts = Path(path).parts
    if store or folder_store:
        return store == folder_store and _meets(parts, Path(folder_path).parts)
    fixed = next((at for at, part in enumerate(parts) if has_magic(part) and not os.path.exists(path)), len(parts))
    read = _real_places(os.path.join(*parts[:fixed]), parts[fixed:])
    return any(
        _meets((*map(escape, root), *rest), written) and not _in_study_below(root, written)
        for written, _ in _real_places(folder_path)
        for root, rest in read
    )
