"""A callable as it was when a command began. It travels to workers in memory, and is never stored."""

import functools
import io
import os
import pickle
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from keepline import local_modules
from keepline.errors import InputError
from keepline.files import digest
from keepline.function_digest import CachedFunction, FunctionDigest, Unsendable

# Chosen: more than a config is likely to have, and few enough that a worker lets go of old models.
KEPT_BY_A_WORKER = 8
_IMPORT_SYSTEM = ("__builtins__", "__cached__", "__loader__", "__spec__", "__path__")
_MEND = "make it inside the function, or in a helper under functools.cache"


class Snapshot:
    """`taken` differs for each command, so that a worker starts afresh, as the calling process does.

    It is no dataclass, since pydantic would dump the fields of one, pickle and all.
    """

    def __init__(self, version: str, name: str, pickled: bytes, taken: bytes) -> None:
        self.version, self._name, self._pickled, self._taken = version, name, pickled, taken

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and other.version == self.version

    def __hash__(self) -> int:
        return hash(self.version)

    def __repr__(self) -> str:
        return f"<callable {self._name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.version, self._name, self._pickled, self._taken)

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        """A copy, in the calling process too, so that a function which keeps a count or a memo stays the same one."""
        try:
            return pickle.loads(self._pickled)
        except Exception as error:
            raise InputError(f"cannot load {self}: {type(error).__name__}: {error}") from None


@functools.lru_cache(KEPT_BY_A_WORKER)
def _received(*fields: Any) -> Snapshot:
    return Snapshot(*fields)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, own_modules: Collection[str]) -> None:
        super().__init__(file)
        self._own = own_modules

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CachedFunction) and value.__module__ in self._own:
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, ModuleType) and value.__name__ in self._own:
            members = {name: one for name, one in vars(value).items() if name not in _IMPORT_SYSTEM}
            return ModuleType, (value.__name__,), members
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            # With the id by which cloudpickle tracks a class, loading the copy would overwrite the user's own methods.
            make, (*definition, _, extra), *rest = reduced
            return make, (*definition, None, extra), *rest
        return reduced


def _pickled(function: Callable[..., Any], own_modules: Collection[str]) -> bytes:
    """The user's modules go by value: a worker may lack their files, or have imported them before an edit."""
    with ExitStack() as stack, io.BytesIO() as file:
        for name in {*own_modules} & {*sys.modules} - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        _Pickler(file, own_modules).dump(function)
        return file.getvalue()


def _imported_files(names: Collection[str]) -> list[Any]:
    roots = [Path(entry).absolute() for entry in sys.path]
    modules = [module for name in names for module in local_modules.find(name, roots)]
    return local_modules.contents([*modules, *local_modules.imported_by(modules, roots)])


def snapshot(function: Callable[..., Any]) -> Snapshot:
    """Raises ValueError, for a validator to place. No message or name shows a value, which could be a secret."""
    name, walk = getattr(function, "__name__", type(function).__name__).strip("<>"), FunctionDigest()
    try:
        content, pickled = walk.of(function), _pickled(function, walk.own_modules)
    except Unsendable as error:
        variable, kind = error.args
        raise ValueError(f"{name} uses `{variable}`, a {kind} that cannot be copied to a worker; {_MEND}") from None
    except Exception as error:  # each type refuses in a way of its own
        raise ValueError(f"{name} holds something that cannot be copied to a worker ({error}); {_MEND}") from None
    return Snapshot(digest(content, *_imported_files(walk.imports)), name, pickled, os.urandom(8))
