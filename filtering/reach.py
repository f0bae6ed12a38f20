"""Whether writing in a folder could touch what the user's paths match, through globs and links too."""

import os
from fnmatch import fnmatchcase
from glob import glob, has_magic
from pathlib import PurePosixPath

from keepline.filtering.folders import STUDY_MARK
from keepline.filtering.settings import is_hub_dataset
from keepline.filtering.store import filesystem_of

Parts = tuple[str, ...]


def _spellings(location: str) -> tuple[str, str]:
    """A location's store, which is empty for this machine, and its path there."""
    if "://" not in location:
        return "", location
    filesystem, path = filesystem_of(location)
    return ("" if "file" in filesystem.protocol else type(filesystem).__name__), path


def _real_places(paths: list[str]) -> set[Parts]:
    """Where local paths really lie, and every place that a link below them leads to."""
    found, waiting = set[str](), list(paths)
    while waiting:
        if (real := os.path.realpath(waiting.pop())) not in found:
            found.add(real)
            for folder, folders, files in os.walk(real):
                waiting += filter(os.path.islink, (os.path.join(folder, name) for name in (*folders, *files)))
    return {PurePosixPath(path).parts for path in found}


def _meets(pattern: Parts, folder: Parts, is_glob: bool) -> bool:
    """Whether a path or pattern names the folder, a folder around it, or something that could lie in it."""
    for wanted, name in zip(pattern, folder, strict=False):
        if is_glob and "**" in wanted:
            return True
        if wanted != name and not (is_glob and fnmatchcase(name, wanted)):
            return False
    return True


def _in_study_below(root: Parts, folder: Parts) -> bool:
    """A study's own folder is never read as part of a corpus that lies around it."""
    return any(os.path.exists(os.path.join(*folder[:depth], STUDY_MARK)) for depth in range(len(root) + 1, len(folder)))


def _fixed(pattern: Parts) -> Parts:
    return pattern[: next((at for at, part in enumerate(pattern) if has_magic(part)), len(pattern))]


def reaches(location: str, folder: str) -> bool:
    if is_hub_dataset(location):
        return False
    (store, path), (folder_store, folder_path) = _spellings(location), _spellings(folder)
    pattern = PurePosixPath(path).parts
    if store or folder_store:
        return store == folder_store and _meets(pattern, PurePosixPath(folder_path).parts, True)
    written, root = _real_places([folder_path]), _fixed(pattern)
    if os.path.exists(path) or root == pattern:
        read = [(place, place, False) for place in _real_places([path])]
    else:
        real = PurePosixPath(os.path.realpath(os.path.join(*root))).parts
        read = [(real + pattern[len(root) :], real, True)]
        # A match that is no link lies where the pattern says.
        linked = [
            match for match in glob(path, recursive=True) if os.path.isdir(match) or _is_linked(match, root, real)
        ]
        read += [(place, place, False) for place in _real_places(linked) if not _in_study_below(real, place)]
    return any(
        _meets(place, target, is_glob) and not _in_study_below(start, target)
        for place, start, is_glob in read
        for target in written
    )


def _is_linked(match: str, root: Parts, real: Parts) -> bool:
    return PurePosixPath(os.path.realpath(match)).parts != real + PurePosixPath(match).parts[len(root) :]
