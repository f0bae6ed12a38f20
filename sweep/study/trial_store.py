"""A trial's folder: the record that it leaves, and its model."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from keepline.errors import Damaged
from keepline.files import read_json, write_json


@dataclass(frozen=True)
class TrialRecord:
    """`results` holds every metric of each evaluation that it was asked, by the key of that asking."""

    determinants: Mapping[str, Any]
    tokens_trained: int
    diverged: bool
    seconds: float
    hardware: str
    curve: Sequence[Sequence[float]] = ()
    results: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def unique_tokens(self) -> int:
        return round(sum(one["unique_tokens"] * (1 - one.get("seen_share", 0)) for one in self.determinants["phases"]))


class StoredTrial:
    def __init__(self, storage: Path, key: str) -> None:
        self.folder = storage / "trials" / key
        self.record_file, self.model_file = self.folder / "record.json", self.folder / "model.safetensors"
        self.checkpoint, self.log = self.folder / "checkpoint.pt", self.folder / "stderr.log"

    def read(self) -> TrialRecord | None:
        """None if the trial has not finished, or a crash of the machine left its record damaged."""
        with suppress(FileNotFoundError, Damaged, KeyError):
            stored = read_json(self.record_file)
            outcome = [stored.pop(name) for name in list(TrialRecord.__dataclass_fields__)[1:]]
            return TrialRecord(stored, *outcome)
        return None

    def write(self, record: TrialRecord) -> None:
        outcome = asdict(record)
        write_json(self.record_file, outcome.pop("determinants") | outcome)
