"""The user's own function: one that a config names as `file.py:name` or `package.module:name`, or a callable."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from keepline import local_modules
from keepline.errors import InputError
from keepline.files import digest
from keepline.local_modules import Module
from keepline.snapshots import Snapshot, snapshot


def _reference(value: Any, info: ValidationInfo) -> str | Snapshot:
    if isinstance(value, Snapshot):
        return value
    if callable(value):
        return snapshot(value)
    module, _, name = str(value).rpartition(":")
    if not module or not name.isidentifier():
        raise ValueError("write it as file.py:function or package.module:function, or from Python give the function")
    if module.endswith(".py"):
        module = os.path.abspath(os.path.join((info.context or {}).get("base", ""), module))
        if not os.path.isfile(module):
            raise ValueError(f"{module} does not exist; relative paths start at the config file")
    return f"{module}:{name}"


# What is recorded goes through JSON, and so has only a callable's name.
FunctionName = Annotated[
    str | Snapshot,
    PlainValidator(_reference),
    PlainSerializer(lambda reference, info: str(reference) if info.mode_is_json() else reference),
]


# It ends the entries that are put on `sys.path` here, so that a process which inherits them knows them too.
_OURS = f"{os.sep}."
# Each function, with the state in which it was last loaded.
_loaded: dict[str, tuple[str, Callable[..., Any]]] = {}


def _modules(reference: str) -> list[Module]:
    """The function's own module, then the local ones that it imports."""
    name = reference.rpartition(":")[0]
    roots = [Path(entry).absolute() for entry in sys.path if not str(entry).endswith(_OURS)]
    if name.endswith(".py"):
        name, file = "", Path(name)
    elif name in (local := dict(local_modules.find(name, roots))):
        file = local[name]
    else:
        try:
            (file := Path(importlib.util.find_spec(name).origin)).stat()  # type: ignore[union-attr, arg-type]
        except ImportError, AttributeError, TypeError, ValueError, OSError:
            raise InputError(f"cannot find the module of {reference} as a file") from None
    home = file.parents[name.count(".") + (bool(name) and file.stem == "__init__")]
    return [(name, file), *local_modules.imported_by([(name, file)], [*roots, home])]


def version(reference: str | Snapshot) -> str:
    """Changes when the function's own file does, or a local module that it imports."""
    if isinstance(reference, Snapshot):
        return reference.version
    (_, file), *imported = _modules(reference)
    return digest(reference.rpartition(":")[2], file.read_bytes().hex(), *local_modules.contents(imported))


def _forget(modules: list[Module]) -> None:
    """Have the next import read these local modules again."""
    local_modules.drop_stale_bytecode(one for one in modules if not local_modules.is_installed(one[1]))
    # A package holds on to its modules, so it goes whole.
    packages = {name.partition(".")[0] for name, _ in modules} - {"", "__main__", "keepline"}
    places = {
        name: list(filter(None, [getattr(module, "__file__", None), *getattr(module, "__path__", ())]))
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in packages
    }
    for name, own in places.items():
        if own and not any(map(local_modules.is_installed, own)):
            del sys.modules[name]
    importlib.invalidate_caches()


def _run_file(path: str) -> Any:
    # Its folder shadows nothing but those of other such files, whose neighbours may have the same names.
    entries = dict.fromkeys([os.path.dirname(path) + _OURS, *sys.path])
    sys.path[:] = sorted(entries, key=lambda entry: str(entry).endswith(_OURS))
    name = f"keepline_user_{digest(path)}"
    module = sys.modules[name] = type(sys)(name)
    module.__file__ = path
    exec(compile(Path(path).read_bytes(), path, "exec"), module.__dict__)
    return module


def load_function(reference: str | Snapshot, state: str) -> Callable[..., Any]:
    """It is loaded again, with its local modules, whenever `state` differs from the last time."""
    if isinstance(reference, Snapshot):
        return reference.function
    if reference not in _loaded or _loaded[reference][0] != state:
        location, _, name = reference.rpartition(":")
        try:
            _forget(_modules(reference))
            module = _run_file(location) if location.endswith(".py") else importlib.import_module(location)
            _loaded[reference] = state, getattr(module, name)
        except Exception as error:
            raise InputError(f"cannot load {reference}: {type(error).__name__}: {error}") from None
    return _loaded[reference][1]
