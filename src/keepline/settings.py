"""The building blocks of a config."""

import os
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

HUB_PREFIX = "hf:"


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        """Keys match in any letter case, and one left empty takes its default."""
        if not isinstance(values, dict):
            return values
        plain = {str(key).strip().lower().replace("-", "_"): value for key, value in values.items()}
        if len(plain) < len(values):
            raise ValueError("one key is given twice, in two spellings")
        for key in plain:
            if key not in cls.model_fields:
                raise PydanticCustomError("unknown_key", "unknown key", {"key": key, "known": list(cls.model_fields)})
        return {key: value for key, value in plain.items() if value is not None}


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


# For a section that a Python callable can stand for.
AS_FUNCTION = BeforeValidator(lambda value: {"function": value} if callable(value) else value)
Location = Annotated[str, BeforeValidator(_as_text), AfterValidator(_anchor)]
Locations = Annotated[tuple[Location, ...], BeforeValidator(as_list), Field(min_length=1)]
LocalFile = Annotated[Location, AfterValidator(_existing)]
PathOrHubName = Annotated[str, BeforeValidator(_as_text), AfterValidator(_anchor_if_local)]
