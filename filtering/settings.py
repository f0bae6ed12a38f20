"""The building blocks of a config, and the settings that say how a corpus is read."""

import os
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationInfo,
    model_serializer,
)

from keepline.settings import Settings

HUB_PREFIX = "hf:"


def is_hub_dataset(location: str) -> bool:
    return location.startswith(HUB_PREFIX) and "://" not in location


def _anchor(location: str, info: ValidationInfo) -> str:
    if not location.strip():
        raise ValueError("is empty; give a path")
    if "://" in location or is_hub_dataset(location):
        return location
    return os.path.abspath(os.path.join((info.context or {}).get("base", ""), os.path.expanduser(location)))


def _anchor_if_local(name: str, info: ValidationInfo) -> str:
    """Only what cannot be a path is taken for a Hub name, so that a mistyped path goes nowhere."""
    path = _anchor(name, info)
    looks_local = name.startswith((".", "/", "~")) or name.endswith(".json") or name.count("/") > 1
    in_local_folder = "/" in name and os.path.isdir(os.path.dirname(path))
    if (looks_local or in_local_folder) and not os.path.exists(path):
        raise ValueError(f"{path} does not exist; give an existing path or a Hugging Face name")
    return path if os.path.exists(path) else name


def _existing(path: str) -> str:
    if not os.path.exists(path):
        raise ValueError(f"{path} does not exist; relative paths start at the config file")
    return path


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def shorthand(key: str) -> BeforeValidator:
    """Let a bare value stand for `{key: value}`."""
    return BeforeValidator(lambda value: value if isinstance(value, dict | BaseModel) else {key: value})


Location = Annotated[str, BeforeValidator(_as_text), AfterValidator(_anchor)]
Locations = Annotated[tuple[Location, ...], BeforeValidator(as_list), Field(min_length=1)]
LocalFile = Annotated[Location, AfterValidator(_existing)]
PathOrHubName = Annotated[str, BeforeValidator(_as_text), AfterValidator(_anchor_if_local)]
Dedup = Annotated[Literal["none", "exact", "near", "substring"], BeforeValidator(lowered)]
Direction = Annotated[Literal["below", "above"], BeforeValidator(lowered)]


class Reading(Settings):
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
        fields = Reading.model_fields
        unset = [name for name in ("lines", "columns", "quoted") if getattr(self, name) is fields[name].default]
        return {name: value for name, value in dump(self).items() if name not in unset}

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides what is read from a given file. It is part of the key of every stored table."""
        return self.model_dump(exclude={"path"})
