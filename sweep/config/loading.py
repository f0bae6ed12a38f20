"""From a YAML file or a mapping, with overrides, to a checked config or one message about what is wrong."""

import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from keepline.errors import InputError, redact
from keepline.sweep.config.frames import Frame
from keepline.sweep.config.settings import Config
from keepline.sweep.config.trainer_code import program_name
from keepline.sweep.config.values import MAX_DEPTH, assign, plain, with_paths

MAX_BYTES = 1_000_000
MAX_VALUES = 200_000

Source = Config | Mapping[str, Any] | str | os.PathLike[str]
Override = str | Mapping[str, Any]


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


def _override(text: str) -> tuple[str, Any]:
    path, equals, value = text.partition("=")
    if not equals or not path:
        raise InputError(f"{text!r} is not an override; write dotted.key=value")
    return path, value if value.startswith("*") else _parse(value, path)


def overridden(values: Mapping[str, Any], overrides: Iterable[Override]) -> dict[str, Any]:
    """A plain copy of `values` with each `dotted.key=value` set, and each mapping merged. `null` unsets a key."""
    result: dict[str, Any] = plain(values)
    for override in overrides:
        if isinstance(override, str):
            assign(result, *_override(override))
        elif isinstance(override, Mapping):
            for path, value in override.items():
                assign(result, str(path), plain(value, (path,)), merge=True)
        else:
            raise InputError(
                f"an override is a `dotted.key=value` string or a mapping, not a {type(override).__name__}; "
                "give each as an argument of its own"
            )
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


def validated[Model: BaseModel](
    model: type[Model], values: Mapping[str, Any], base: str, name: str, **context: Any
) -> Model:
    try:
        return model.model_validate(values, context={"base": base, **context})
    except ValidationError as failure:
        first = min(
            failure.errors(), key=lambda error: (error["type"] != "unknown_key", error["type"] != "value_error")
        )
        raise InputError(f"{name}: {_explain(first)}") from None


def load_config(source: Source, overrides: Sequence[Override] = ()) -> Config:
    name, frames = "the config", dict[str, Frame]()
    if isinstance(source, Config):
        if not overrides:
            return source
        values, base, frames = source.model_dump(exclude_unset=True), source.base, dict(source.frames)
    elif isinstance(source, Mapping):
        values, base = dict(source), os.getcwd()
    elif isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        values, base = _read(name)
    else:
        raise InputError(f"a config is a YAML file's path or a mapping of settings, not a {type(source).__name__}")
    return validated(Config, with_paths(overridden(values, overrides), frames), base, name, frames=frames)


def _without_credentials(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_credentials(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_credentials, value))
    return redact(value) if isinstance(value, str) else value


def public(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as they may be recorded: a URL's place alone, a command's program alone, and no server's address."""
    shown: dict[str, Any] = _without_credentials(dict(settings))
    for section in (shown.get("trainer", {}), shown.get("corpus", {}).get("rewrites") or {}):
        for key in ("command", "submit"):
            if command := section.get(key):
                section[key] = [program_name(command), "..."]
    for section in ("mlflow", "runs"):
        (shown.get(section) or {}).pop("uri", None)
    shown.get("ray", {}).pop("address", None)
    return shown


def as_yaml(settings: Mapping[str, Any]) -> str:
    return yaml.safe_dump(public(settings), sort_keys=False, width=1000)
