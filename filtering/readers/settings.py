"""The settings that say how a body of text is read."""

from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
)

from keepline.filtering.formats.base import Shard
from keepline.settings import Locations, Settings, as_list


class ReaderSettings(Settings):
    """Which files hold a body of text, and which fields of their records matter."""

    path: Locations
    text_field: str = "text"
    source_field: str | None = None
    id_field: str = "id"
    skip_bad_records: bool = False
    lines: bool = False
    columns: Annotated[tuple[str, ...], BeforeValidator(as_list), Field(min_length=1)] | None = None
    quoted: bool | None = None

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides what is read from a given file. It is part of the key of every stored table."""
        first = {"text_field", "source_field", "id_field", "skip_bad_records"}
        # Later settings show only where they are set, so that stored tables keep their keys.
        return self.model_dump(include=first) | self.model_dump(exclude={"path"}, exclude_defaults=True)

    def of(self, shard: Shard) -> ReaderSettings:
        return self


class SourcesReading(ReaderSettings):
    """Several sources, each read in its own way."""

    sources: dict[str, ReaderSettings]

    @property
    def identity(self) -> dict[str, Any]:
        return {name: reading.identity for name, reading in self.sources.items()}

    def of(self, shard: Shard) -> ReaderSettings:
        return self.sources[shard.source]
