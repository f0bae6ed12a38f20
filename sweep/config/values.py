"""A config's values before they are checked: Python's objects made plain, and one setting put in place of another."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from keepline.errors import InputError
from keepline.filtering.scorers import SCORERS
from keepline.settings import lowered
from keepline.sweep.config.frames import Frame, is_frame

MAX_DEPTH = 20
# A mapping given for one of these is a band or a whole filter, not a section to merge.
_WHOLE = ("threshold", "thresholds", "tiers", "before", "compare", "weights")


def plain(value: Any, place: tuple[Any, ...] = ()) -> Any:
    """A copy as YAML would give it, but for callables and frames."""
    if len(place) > MAX_DEPTH:
        raise InputError(f"{place[0]} nests over {MAX_DEPTH} levels")
    if is_frame(value):
        return Frame(value, ".".join(map(str, place)))
    if isinstance(value, Mapping):
        return {key: plain(item, (*place, key)) for key, item in value.items()}
    if isinstance(value, np.generic):
        # By its digits, so that a float32 0.1 is not 0.10000000149.
        return float(str(value)) if isinstance(value, np.floating) else value.item()
    if hasattr(value, "__array__") and not callable(value):
        array = np.asarray(value)
        return plain(list(array) if array.ndim else array[()], place)
    if isinstance(value, list | tuple | range):
        return [plain(item, (*place, index)) for index, item in enumerate(value)]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _spelled_out(key: str, value: Any, above: str) -> dict[str, Any]:
    """What a bare value stands for, so that `eval.news.weight=2` keeps the path of `news: PATH`."""
    if isinstance(value, dict):
        return value
    if callable(value):
        return {"python" if key == "score" else "function": value}
    if not value or key in ("score", "path") or (key == "tokenizer" and lowered(value) == "fit"):
        return {}
    if above == "score" and key in SCORERS:
        return {SCORERS[key].main_setting: value}
    return {"name" if key == "tokenizer" else "path": value}


def _merge(node: dict[str, Any], key: str, value: Any, above: str) -> None:
    if not isinstance(value, dict) or key in _WHOLE:
        node[key] = value
        return
    inner = _spelled_out(key, node.get(key), above)
    node[key] = {} if key == "score" and inner.keys() != value.keys() else inner
    for name, item in value.items():
        _merge(node[key], name, item, key)


def assign(values: dict[str, Any], path: str, value: Any, merge: bool = False) -> None:
    """With `merge`, a mapping changes only the keys that it has. Another kind of scorer still replaces the old one."""
    *parents, last = path.strip().split(".")
    node, above = values, ""
    for key in parents:
        node[key] = _spelled_out(key, node.get(key), above)
        node, above = node[key], key
    if merge:
        _merge(node, last, value, above)
    else:
        node[last] = value


def with_paths(values: dict[str, Any], frames: dict[str, Frame]) -> dict[str, Any]:
    """`values` with each frame replaced by the folder that it will have in the study, and added to `frames`."""
    given = {lowered(key): value for key, value in values.items()}
    storage = str(given.get("storage") or given.get("out")).rstrip("/")
    earlier = list(frames)

    def placed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: placed(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(placed, value))
        if isinstance(value, Frame):
            frames[value.folder] = value
            return f"{storage}/{value.folder}"
        # A config that was loaded before may be given another `out`.
        return next((f"{storage}/{one}" for one in earlier if str(value).endswith(one)), value)

    return {key: placed(value) for key, value in values.items()}
