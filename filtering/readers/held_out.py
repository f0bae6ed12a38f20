"""Which files of a folder are held-out splits, by the rules of the `datasets` library."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from posixpath import basename, dirname, join

from keepline.filtering.formats.base import split_name
from keepline.filtering.hub.cards import configs_on, matching
from keepline.filtering.records.partitions import is_partition

_WORD = r"(?<![^-._ 0-9])(?:{})(?![^-._ 0-9])"
_TRAIN = re.compile(_WORD.format("train|training"), re.I)
# The last two are not among the words of `datasets`.
_HELD = re.compile(_WORD.format("validation|valid|dev|val|test|testing|eval|evaluation|holdout|held[-_]?out"), re.I)
_NUMBERING = re.compile(r"\d+-of-\d+(-[0-9a-f]{16})?|[-._ 0-9]")
_SHARDED = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}.*\..*")
HELD_OUT = "a held-out split"


def _declared(
    paths: Collection[str], holds: Callable[[str], bool], text_of: Callable[[str], str]
) -> dict[str, tuple[str, str]]:
    """The dataset and split of files that have one by a card, a saved DatasetDict, or the Hub's numbered names."""
    found = {path: (dirname(path), match[1]) for path in paths if (match := _SHARDED.fullmatch(basename(path)))}
    saved = {top for top in {dirname(dirname(path)) for path in paths} if holds(join(top, "dataset_dict.json"))}
    for path in paths:
        if (folder := dirname(path)) and dirname(folder) in saved:
            found[path] = dirname(folder), basename(folder)
    for name, config in configs_on(text_of("README.md") if holds("README.md") else "").items():
        for split, globs in config.splits.items():
            found |= dict.fromkeys(matching(paths, globs), (f"README.md:{name}", split))
    return found


def _is_train(name: str) -> bool:
    return bool(_TRAIN.search(name)) and not _HELD.search(name)


def _is_held(name: str) -> bool:
    return bool(_HELD.search(name)) and not _TRAIN.search(name)


def _steps(path: str) -> Iterator[tuple[str, str]]:
    """Each folder on a path and then the file's stem, if it holds a split's word, with the path above it."""
    *folders, name = path.split("/")
    for depth, part in enumerate([*folders, name[: len(name) - len("".join(split_name(name)))]]):
        if (_is_train(part) or _is_held(part)) and not is_partition(part):
            yield "/".join(folders[:depth]), part


def _rest(name: str) -> str:
    return _NUMBERING.sub("", _HELD.sub("", _TRAIN.sub("", name)))


def held_out(
    paths: Collection[str], documents: Collection[str], holds: Callable[[str], bool], text_of: Callable[[str], str]
) -> dict[str, str]:
    """Those of the data files `paths` that are not for training. `holds` and `text_of` look up others.

    The name of one of `documents` is a title, so a split's word in it counts only beside its twin for training.
    """
    declared, splits = _declared(paths, holds, text_of), defaultdict(set)
    for dataset, split in declared.values():
        splits[dataset].add(split)
    steps = {path: list(_steps(path)) for path in paths}
    twins = {(above, _rest(name)) for found in steps.values() for above, name in found if _is_train(name)}
    has_train = any(found and _is_train(found[0][1]) for path, found in steps.items() if path not in documents)

    def is_held(path: str) -> bool:
        if path in declared:
            dataset, split = declared[path]
            if any(map(_is_train, splits[dataset])):
                return not _is_train(split)
            if _is_held(split):
                return True
        if any(_is_held(name) and (above, _rest(name)) in twins for above, name in steps[path]):
            return True
        if path in documents or not steps[path]:
            return False
        outermost = steps[path][0][1]
        return _is_held(outermost) and (has_train or not _rest(outermost))

    return dict.fromkeys(filter(is_held, paths), HELD_OUT)
