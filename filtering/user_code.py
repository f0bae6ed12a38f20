"""A function that a config names as `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, ValidationInfo

from keepline.filtering.errors import InputError
from keepline.filtering.store import digest


def _anchor(reference: str, info: ValidationInfo) -> str:
    module, _, name = reference.rpartition(":")
    if not module or not name.isidentifier():
        raise ValueError("write it as file.py:function or package.module:function")
    if module.endswith(".py"):
        module = os.path.abspath(os.path.join((info.context or {}).get("base", ""), module))
        if not os.path.isfile(module):
            raise ValueError(f"{module} does not exist; relative paths start at the config file")
    return f"{module}:{name}"


FunctionName = Annotated[str, AfterValidator(_anchor)]


def version(reference: str) -> str:
    """Changes when the function's own file does. Files that it imports are not followed."""
    module, _, name = reference.rpartition(":")
    if not module.endswith(".py"):
        try:
            module = importlib.util.find_spec(module).origin or ""  # type: ignore[union-attr]
        except (ImportError, AttributeError):
            raise InputError(f"cannot find the module of {reference}") from None
    return digest(name, Path(module).read_bytes().hex())


@lru_cache
def load_function(reference: str, version: str) -> Callable[..., Any]:
    location, _, name = reference.rpartition(":")
    try:
        if location.endswith(".py"):
            # Its folder goes last on the path, so that it can import its neighbours and shadows nothing.
            sys.path.append(os.path.dirname(location))
            module = sys.modules[f"keepline_user_{version}"] = type(sys)(f"keepline_user_{version}")
            module.__file__ = location
            exec(compile(Path(location).read_bytes(), location, "exec"), module.__dict__)
        else:
            module = importlib.import_module(location)
        function: Callable[..., Any] = getattr(module, name)
    except Exception as error:
        raise InputError(f"cannot load {reference}: {type(error).__name__}: {error}") from None
    return function
