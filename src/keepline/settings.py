"""The building blocks of a config."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError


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
