"""The files that `hf:owner/name[@revision][:config[:split]]` stands for, by the rules of the `datasets` library."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from posixpath import commonpath
from typing import NamedTuple, Self
from urllib.parse import quote

from keepline.errors import InputError
from keepline.filtering.formats import FORMATS
from keepline.filtering.formats.base import split_name
from keepline.filtering.hub.cards import CardConfig, configs_on, matching
from keepline.filtering.hub.hub_files import HubFile, ask, explained
from keepline.settings import HUB_PREFIX

NAMES_SHOWN = 20
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_NUMBERED = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*\.[^/]*")
# A split's word in the name of a folder, and failing that of the file.
_NAMED = (r"(?<![^-._ 0-9/])({})([-._ 0-9][^/]*)?/", r"(?<![^-._ 0-9/])({})[-._ 0-9][^/]*$")
_NOT_DATA = re.compile(r"(^|/)(\.|__[^/]*/|(config|dataset_infos?|dataset_dict)\.json$)|\.md$")


class Address(NamedTuple):
    name: str
    revision: str
    config: str
    split: str

    @classmethod
    def of(cls, location: str) -> Self:
        repository, config, split, *_ = [*location.removeprefix(HUB_PREFIX).split(":"), "", ""]
        name, _, revision = repository.partition("@")
        return cls(name, revision, config, split or "train")

    @property
    def root(self) -> str:
        """It names no commit that the user did not, so that a new one renames no file."""
        return f"hf://datasets/{self.name}{'@' * bool(self.revision)}{quote(self.revision, safe='')}/"


def present_commit(address: Address) -> str:
    from huggingface_hub import constants

    # The client's own call does not wait when it is told to.
    revision = quote(address.revision or "main", safe="")
    url = f"{constants.ENDPOINT}/api/datasets/{quote(address.name)}/revision/{revision}?expand=sha"
    return str(ask(address.name, url).json()["sha"])


@lru_cache(16)
def _tree(endpoint: str, name: str, commit: str, folder: str) -> dict[str, tuple[int, str]]:
    """The size and hash of each file under `folder`."""
    from huggingface_hub import HfApi, RepoFile

    with suppress(FileNotFoundError), explained(name):
        found = HfApi(endpoint).list_repo_tree(name, folder, recursive=True, revision=commit, repo_type="dataset")
        files = (one for one in found if isinstance(one, RepoFile))
        return {one.path: (one.size, one.lfs.sha256 if one.lfs else one.blob_id) for one in files}
    return {}


@lru_cache(16)
def _configs(name: str, card: str) -> dict[str, CardConfig]:
    with suppress(FileNotFoundError):
        return configs_on(ask(name, card).content.decode("utf-8-sig", "replace"))
    return {}


def _choices(names: Sequence[str]) -> str:
    return ", ".join(names[:NAMES_SHOWN]) + f" and {len(names) - NAMES_SHOWN:,} more" * (len(names) > NAMES_SHOWN)


def _chosen(address: Address, configs: Mapping[str, CardConfig]) -> CardConfig:
    defaults = (name for name, one in configs.items() if one.default or name == "default" or len(configs) == 1)
    if (name := address.config or next(defaults, "")) not in configs:
        fault = f"has no config {name!r}" if name else "has several configs"
        raise InputError(f"hf:{address.name} {fault}; after a colon, name one of: {_choices(list(configs))}")
    return configs[name]


def _undeclared(paths: Sequence[str], folder: str) -> dict[str, list[str]]:
    """The files of each split, where only their names tell."""
    within = {path: path.removeprefix(folder).lstrip("/") for path in paths}
    splits: dict[str, list[str]] = {}
    for path in paths:
        if match := _NUMBERED.fullmatch(within[path]):
            splits.setdefault(match[1], []).append(path)
    for form in _NAMED:
        splits = splits or {
            split: found
            for split, words in _SPLIT_WORDS.items()
            if (found := [path for path in paths if re.search(form.format(words), within[path])])
        }
    return splits or {"train": list(paths)}


def files_of(location: str) -> list[HubFile]:
    """In the order in which `datasets` reads them. Only the folder that holds them all is listed."""
    from huggingface_hub import constants

    commit = present_commit(address := Address.of(location))
    resolve = f"{constants.ENDPOINT}/datasets/{quote(address.name)}/resolve/{commit}/"
    config = _chosen(address, _configs(address.name, f"{resolve}README.md") or {"default": CardConfig()})
    globs = config.splits.get(address.split, [])
    folders = [re.split(r"[*?\[]", one)[0].rpartition("/")[0].lstrip("/") for one in globs] or [config.folder]
    tree = _tree(constants.ENDPOINT, address.name, commit, commonpath(folders)) if globs or not config.splits else {}
    paths = sorted(path for path in tree if split_name(path)[0] in FORMATS and not _NOT_DATA.search(path))
    splits = config.splits or _undeclared(paths, config.folder)
    if address.split not in splits:
        raise InputError(
            f"{location} has no split {address.split!r}; write hf:{address.name}:{address.config}:SPLIT, "
            f"with one of: {_choices(list(splits))}"
        )
    if not (paths := matching(paths, globs) if globs else splits[address.split]):
        known = ", ".join(kind for kind in FORMATS if kind.startswith(".") and kind != ".md")
        raise InputError(f"{location} holds no file that ends in one of {known}; scripts and archives are not read")
    # A split has one format, and the rest are notes about it.
    readers = {path: FORMATS[split_name(path)[0]] for path in paths}
    counts, sizes = Counter(readers.values()), Counter[object]()
    for path, reader in readers.items():
        sizes[reader] += tree[path][0]
    main = max(counts, key=lambda reader: (counts[reader], sizes[reader]))
    return [
        HubFile.of(address.root + path, address.name, resolve + quote(path), *tree[path])
        for path in paths
        if readers[path] is main
    ]
