"""What a function in memory depends on, as a digest that another process of the same Python arrives at too.

A pickle would not do: it holds file names, line numbers, the order of sets, and which objects happen to be shared.
"""

import dis
import functools
import hashlib
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from keepline.local_modules import is_installed

CachedFunction = type(functools.cache(len))
_PLAIN = (type(None), bool, int, float, complex, str, type(...), type(NotImplemented))
# scikit-learn's text vectorizers keep a memory address under this key.
_ADDRESS = repr("_stop_words_id")
_CODE = ("code", "consts", "names", "varnames", "freevars", "argcount", "kwonlyargcount", "flags", "exceptiontable")


class Unsendable(Exception):
    """The name and type of a variable that cannot be copied to another process."""


def _is_library(name: str) -> bool:
    if name == "__main__" or name not in sys.modules:
        return False
    module = vars(sys.modules[name])
    places = [module["__file__"]] if module.get("__file__") else module.get("__path__", ())
    # A compiled module has no values to copy.
    return name.partition(".")[0] == "keepline" or all(is_installed(one) or one.endswith(".so") for one in places)


def _named_in(code: CodeType, *operations: str) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in operations)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _named_in(inner, *operations)


def _variables(function: FunctionType) -> dict[str, Any]:
    code, scope = function.__code__, function.__globals__
    found = {name: scope[name] for name in _named_in(code, "LOAD_GLOBAL", "LOAD_NAME") if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            found[name] = cell.cell_contents
    return found


def _without_bookkeeping(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Python and libraries keep paths, line numbers and caches under special names."""
    return {
        name: value
        for name, value in namespace.items()
        if name != "__annotate_func__"  # it holds the whole namespace, line numbers included
        if not name.startswith(("__", "_abc_")) or isinstance(value, FunctionType | classmethod | staticmethod)
    }


class FunctionDigest:
    """The user's own functions, classes and modules count by what they hold now, and a library's by their names.

    `own_modules` gathers the former's modules, and `imports` the names that their functions import when called.
    """

    def __init__(self) -> None:
        self.own_modules: set[str] = set()
        self.imports: set[str] = set()
        self._is_library = functools.cache(_is_library)
        # Each value is kept, so that no other takes its id.
        self._seen: dict[int, tuple[Any, str]] = {}

    def of(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if type(value) is bytes:
            return hashlib.sha256(value).hexdigest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "loop"
            # Not a quick hash: a value may be a secret, and the digest is stored.
            self._seen[id(value)] = value, hashlib.sha256(ascii(self._parts(value)).encode()).hexdigest()
        return self._seen[id(value)][1]

    def _is_own(self, module: str) -> bool:
        if own := not self._is_library(module):
            self.own_modules.add(module)
        return own

    def _is_by_name(self, value: Any) -> bool:
        module = value.__module__
        found = functools.reduce(
            lambda owner, name: getattr(owner, name, None), value.__qualname__.split("."), sys.modules.get(module)
        )
        return not self._is_own(module) and (found is value or module == "builtins")

    def _named(self, values: Mapping[str, Any]) -> list[tuple[str, str]]:
        parts = []
        for name in sorted(values):
            try:
                parts.append((name, self.of(values[name])))
            except Unsendable:
                raise
            except Exception as error:  # each type refuses in a way of its own
                raise Unsendable(name, type(values[name]).__name__) from error
        return parts

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple):
            return kind.__name__, list(map(self.of, value))
        if kind is dict:
            pairs = ((self.of(key), self.of(item)) for key, item in value.items())
            return "dict", sorted(pair for pair in pairs if pair[0] != _ADDRESS)
        if isinstance(value, set | frozenset):
            return self.of(kind), sorted(map(self.of, value))
        if kind is CodeType:
            return "code", [self.of(getattr(value, f"co_{name}")) for name in _CODE]
        if isinstance(value, ModuleType):
            return value.__name__, self._is_own(value.__name__) and self._named(_without_bookkeeping(vars(value)))
        if isinstance(value, FunctionType | CachedFunction | type) and self._is_by_name(value):
            return value.__module__, value.__qualname__
        if kind is CachedFunction:
            return self.of(value.__wrapped__)
        if kind is FunctionType:
            self.imports.update(_named_in(value.__code__, "IMPORT_NAME"))
            own = value.__code__, value.__defaults__, value.__kwdefaults__, vars(value)
            return self.of(own), self._named(_variables(value))
        if isinstance(value, type):
            return value.__name__, self.of(value.__bases__), self._named(_without_bookkeeping(vars(value)))
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):  # its pickle holds an address
            flat = value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8)
            return str(value.dtype), tuple(value.shape), self.of(flat.numpy().tobytes())
        return self._reduced(value)

    def _reduced(self, value: Any) -> Any:
        """Any other object, as pickle would take it apart."""
        reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
        if isinstance(parts := reduce(value) if reduce else value.__reduce_ex__(4), str):
            return getattr(value, "__module__", None), parts
        make, arguments, state, items, pairs = (*parts, None, None, None)[:5]
        pairs = (list if isinstance(value, OrderedDict) else dict)(pairs or ())
        return self.of((make, arguments, state, list(items or ()), pairs))
