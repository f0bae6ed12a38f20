"""Libraries that only some scorers need."""

import importlib
from typing import Any

from keepline.errors import InputError


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"this scorer needs {module}; in keepline's folder run: pip install '.[{extra}]'") from None
