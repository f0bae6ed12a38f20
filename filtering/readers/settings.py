"""The settings that say how a body of text is read."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    model_serializer,
)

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

    @model_serializer(mode="wrap")
    def _as_released(self, dump: Callable[[Any], dict[str, Any]]) -> Any:
        """Later settings show only where they are set, so that earlier studies keep their keys and MLflow runs."""
        fields = ReaderSettings.model_fields
        unset = [name for name in ("lines", "columns", "quoted") if getattr(self, name) is fields[name].default]
        return {name: value for name, value in dump(self).items() if name not in unset}

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides what is read from a given file. It is part of the key of every stored table."""
        return self.model_dump(exclude={"path"})
