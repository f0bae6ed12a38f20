"""The configs that a dataset card declares, and the files that they name."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from posixpath import join, normpath
from typing import Any, NamedTuple

import yaml


class CardConfig(NamedTuple):
    """`splits` has the globs of each split. Where it is empty, the names of the files under `folder` tell."""

    folder: str = ""
    splits: dict[str, list[str]] = {}
    default: bool = False


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _config(declared: dict[str, Any]) -> CardConfig:
    folder, splits = declared.get("data_dir") or "", dict[str, list[str]]()
    for entry in _listed(declared.get("data_files") or []):
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        splits.setdefault(str(split), []).extend(normpath(join(folder, path)) for path in _listed(paths))
    return CardConfig(normpath(f"/{folder}").strip("/"), splits, bool(declared.get("default")))


def configs_on(card: str) -> dict[str, CardConfig]:
    with suppress(yaml.YAMLError, AttributeError, KeyError, TypeError, IndexError):  # most READMEs are no card
        declared = yaml.safe_load(re.findall(r"\A\s*---\s*\n(.*?)\n---", card, re.S)[0])["configs"]
        return {str(one.get("config_name")): _config(one) for one in declared}
    return {}


def matching(paths: Collection[str], globs: Sequence[str]) -> list[str]:
    from fsspec.utils import glob_translate

    # Cards write `**.parquet` for files at any depth, which fsspec no longer takes.
    plain = (re.sub(r"(?<=[^/*])\*\*+", "*", re.sub(r"(?<![^/])\*\*+(?=[^/*])", "**/*", one)) for one in globs)
    return list(dict.fromkeys(path for one in plain for path in filter(re.compile(glob_translate(one)).match, paths)))
