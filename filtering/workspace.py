"""Where a study's tables are kept and its passes run, and how the files that it names are told apart."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from keepline.files import digest, read_json, write_json
from keepline.filtering.readers.fingerprints import fingerprints
from keepline.filtering.text.hub_models import Pinned, pin
from keepline.workers import LocalWorkers, Workers


@dataclass(frozen=True)
class Workspace:
    """It lasts for one command."""

    storage: Path
    workers: Workers
    _pinned: dict[tuple[str, str], Pinned] = field(default_factory=dict)

    @property
    def cache(self) -> Path:
        return self.storage / "cache"

    def cached(self, key: str, make: Callable[[], Any], holds: Callable[[Any], bool] = lambda value: True) -> Any:
        """The JSON value that `make` gave the first time that this study asked for `key`, for as long as it `holds`."""
        note = self.cache / "notes" / f"{key}.json"
        if not (note.exists() and holds(value := read_json(note))):
            write_json(note, value := make())
        return value

    def pinned(self, name: str, file: str) -> Pinned:
        """The Hub is asked once, so that one command sees one revision."""
        if (name, file) not in self._pinned:
            self._pinned[name, file] = pin(name, file, self.cache)
        return self._pinned[name, file]

    def fingerprint(self, path: str) -> str:
        """Of a model or tokenizer: a file, a folder of them, or a Hub model as name@revision."""
        if not os.path.isabs(path):
            return self.pinned(path, "config.json").mark
        if not os.path.isdir(path):
            return fingerprints([path], self.cache, LocalWorkers())[path]
        files = [str(file) for file in sorted(Path(path).rglob("*")) if file.is_file()]
        prints = fingerprints(files, self.cache, LocalWorkers())
        return digest([(os.path.relpath(file, path), prints[file]) for file in files])
