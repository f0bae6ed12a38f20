"""From a YAML file or a mapping, with overrides, to a checked config or one message about what is wrong."""

import copy
import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from keepline.errors import InputError, redact
from keepline.filtering.scorers import SCORERS
from keepline.settings import lowered
from keepline.sweep.config.settings import Config
from keepline.sweep.config.trainer_code import program_name

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 200_000

Model = TypeVar("Model", bound=BaseModel)
Source = Config | Mapping[str, Any] | str | os.PathLike[str]


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """YAML lets a later key silently replace an earlier one, and with it a whole section."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _parse(text: bytes | str, name: str) -> Any:
    try:
        # Sizes are added up from events, so that aliases cannot expand to something huge first.
        sizes: dict[str | None, int] = {}
        open_nodes: list[tuple[str | None, int]] = []
        total = 0
        for event in yaml.parse(text, _Loader):
            total += sizes.get(event.anchor, MAX_VALUES) if isinstance(event, yaml.AliasEvent) else 1
            if isinstance(event, yaml.CollectionStartEvent):
                open_nodes.append((event.anchor, total))
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, start = open_nodes.pop()
                sizes[anchor] = total - start
            elif isinstance(event, yaml.ScalarEvent):
                sizes[event.anchor] = 1
            if len(open_nodes) > MAX_DEPTH or total > MAX_VALUES:
                raise InputError(f"{name} nests over {MAX_DEPTH} levels or holds over {MAX_VALUES:,} values")
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{name}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{name}: not valid YAML in UTF-8: {str(error).splitlines()[0]}") from None


def ready_configs() -> dict[str, Path]:
    return {file.stem: file for file in sorted(Path(str(resources.files("keepline.conf"))).glob("*.yaml"))}


def _read(name: str) -> tuple[dict[str, Any], str]:
    """A config's values, and the folder at which its relative paths start."""
    path, base = Path(name), os.path.dirname(os.path.abspath(name))
    if not path.is_file():
        if name not in ready_configs():
            raise InputError(
                f"no config file at {name}. Write one with `keepline init`, or use {', '.join(ready_configs())}"
            )
        path, base = ready_configs()[name], os.getcwd()
    if path.stat().st_size > MAX_BYTES:
        raise InputError(
            f"{name} is over {MAX_BYTES:,} bytes, too large for a config; for a corpus, run `keepline init`"
        )
    values = _parse(path.read_bytes(), name)
    if not isinstance(values, dict):
        raise InputError(f"{name} holds no settings; it needs at least out, corpus and budget")
    return values, base


def _spelled_out(key: str, value: Any, above: str) -> dict[str, Any]:
    """What a bare value stands for, so that `eval.news.weight=2` keeps the path of `news: PATH`."""
    if not value or key == "score" or (key == "tokenizer" and lowered(value) == "fit"):
        return {}
    if above == "score" and key in SCORERS:
        return {SCORERS[key].main_setting: value}
    return {"name" if key == "tokenizer" else "path": value}


def overridden(values: Mapping[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """`values` with each `dotted.key=value` set. `null` unsets a key."""
    result = copy.deepcopy(dict(values))
    for override in overrides:
        path, equals, text = override.partition("=")
        if not equals or not path:
            raise InputError(f"{override!r} is not an override; write dotted.key=value")
        *parents, last = path.strip().split(".")
        node, above = result, ""
        for key in parents:
            if not isinstance(node.get(key), dict):
                node[key] = _spelled_out(key, node.get(key), above)
            above = key
            node = node[key]
        node[last] = text if text.startswith("*") else _parse(text, path)
    return result


def _explain(error: Any) -> str:
    key = ".".join(str(part) for part in error["loc"] if not str(part).startswith(("function-", "literal[", "tuple[")))
    if error["type"] == "unknown_key":
        unknown, known = error["ctx"]["key"], error["ctx"]["known"]
        prefix = f"{key}." if key else ""
        near = difflib.get_close_matches(unknown, known, 1)
        hint = f"did you mean {prefix}{near[0]}?" if near else f"the keys here are {', '.join(known)}"
        return f"unknown key {prefix}{unknown}; {hint}"
    if error["type"] == "missing":
        return f"{key} is missing; add it"
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}".removeprefix(": ")
    if error["type"] in ("model_type", "dict_type"):
        return f"{key} holds keys of its own, not {str(error['input'])[:60]!r}"
    return f"{key}: {error['msg'].replace('Input', 'it').replace('tuple', 'list')}, not {str(error['input'])[:60]!r}"


def validated(model: type[Model], values: Mapping[str, Any], base: str, name: str) -> Model:
    try:
        return model.model_validate(values, context={"base": base})
    except ValidationError as failure:
        first = min(
            failure.errors(), key=lambda error: (error["type"] != "unknown_key", error["type"] != "value_error")
        )
        raise InputError(f"{name}: {_explain(first)}") from None


def load_config(source: Source, overrides: Sequence[str] = ()) -> Config:
    name = "the config"
    if isinstance(source, Config):
        if not overrides:
            return source
        values, base = source.given, source.base
    elif isinstance(source, Mapping):
        values, base = dict(source), os.getcwd()
    else:
        name = os.fspath(source)
        values, base = _read(name)
    return validated(Config, overridden(values, overrides), base, name)


def _without_credentials(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_credentials(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_credentials, value))
    return redact(value) if isinstance(value, str) else value


def public(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as they may be recorded: a URL's place alone, a command's program alone, and no server's address."""
    shown: dict[str, Any] = _without_credentials(dict(settings))
    for key in ("command", "submit"):
        if command := shown.get("trainer", {}).get(key):
            shown["trainer"][key] = [program_name(command), "..."]
    for section in ("mlflow", "runs"):
        (shown.get(section) or {}).pop("uri", None)
    shown.get("ray", {}).pop("address", None)
    return shown


def as_yaml(settings: Mapping[str, Any]) -> str:
    return yaml.safe_dump(public(settings), sort_keys=False, width=1000)
