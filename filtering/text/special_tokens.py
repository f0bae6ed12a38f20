"""The tokens that steer a model: which ones a tokenizer declares, and how text is kept from spelling them."""

import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from keepline.errors import InputError
from keepline.files import digest, read_json, write_json
from keepline.filtering.text.hub_models import Pinned

Spec = dict[str, Any]
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


class Declared(NamedTuple):
    """What the files beside a tokenizer.json say. `end_id` is from the model's config."""

    special: tuple[str, ...] = ()
    end: str | None = None
    end_id: int | None = None


def _contents(value: Any) -> list[str]:
    """A token is written as its text or as an object, alone or among several."""
    if isinstance(value, dict):
        return _contents(value.get("content", list(value.values())))
    if isinstance(value, list):
        return [token for one in value for token in _contents(one)]
    return [value] if isinstance(value, str) and value else []


def _declared(locate: Callable[[str], Path | None]) -> Declared:
    special, ends, end_id = set[str](), [], None
    for file in filter(None, map(locate, ("tokenizer_config.json", "special_tokens_map.json"))):
        try:
            settings = dict(read_json(file))
        except (ValueError, TypeError) as error:
            raise InputError(f"{file} is not a JSON object ({error}); mend it or remove it") from None
        ends += _contents(settings.get("eos_token"))
        special.update(_contents([one for key, one in settings.items() if key.endswith(("_token", "special_tokens"))]))
        special.update(
            _contents([one for one in settings.get("added_tokens_decoder", {}).values() if one.get("special")])
        )
    if not ends and (config := locate("config.json")):
        with suppress(ValueError, TypeError, LookupError):  # a file of so common a name may be about something else
            ids = read_json(config)["eos_token_id"]
            end_id = int(ids[0] if isinstance(ids, list) else ids)
    return Declared(tuple(sorted(special)), next(iter(ends), None), end_id)


def declared_beside(path: str) -> Declared:
    folder = Path(path) if os.path.isdir(path) else Path(path).parent
    return _declared(lambda name: folder / name if (folder / name).is_file() else None)


def declared_on_hub(pinned: Pinned, cache: Path) -> Declared:
    note = cache / "hub" / f"{digest('declared', pinned.mark)}.json"
    with suppress(FileNotFoundError, ValueError):
        return Declared(*read_json(note))
    declared = _declared(pinned.optional_file)
    if pinned.online:
        write_json(note, declared)
    return declared


def vocabulary(spec: Spec) -> dict[str, int]:
    entries = spec["model"]["vocab"]
    own = entries if isinstance(entries, dict) else {entry[0]: index for index, entry in enumerate(entries)}
    return own | {token["content"]: token["id"] for token in spec.get("added_tokens", [])}


def _layout(processor: Spec | None) -> list[str | None]:
    """The tokens that a post-processor puts round one text, with None for the text."""
    if not processor:
        return [None]
    if "sep" in processor:
        return [processor["cls"][0], None, processor["sep"][0]]
    if "single" in processor:
        named = (piece.get("SpecialToken", {}).get("id") for piece in processor["single"])
        return [token for name in named for token in (processor["special_tokens"][name]["tokens"] if name else [None])]
    layout: list[str | None] = [None]
    for step in processor.get("processors", []):
        layout = [token for one in _layout(step) for token in ([one] if one else layout)]
    return layout


def unknown_token(spec: Spec) -> str | None:
    model = spec["model"]
    return model.get("unk_token") if model.get("unk_id") is None else model["vocab"][model["unk_id"]][0]


def is_byte_level(spec: Spec) -> bool:
    return "ByteLevel" in str(spec.get("pre_tokenizer"))


def special_in(spec: Spec) -> set[str]:
    """The special tokens that a tokenizer.json shows by itself."""
    marked = (token["content"] for token in spec.get("added_tokens", []) if token["special"])
    return set(filter(None, (*marked, *_layout(spec.get("post_processor")), unknown_token(spec))))


def declared_end(spec: Spec, declared: Declared) -> str | None:
    by_id = (token for token, index in vocabulary(spec).items() if index == declared.end_id)
    return declared.end or _layout(spec.get("post_processor"))[-1] or next(by_id, None)


def marked_special(spec: Spec, tokens: Iterable[str]) -> str | None:
    """The text of a tokenizer.json in which `tokens` are special too, or None if they are already."""
    ids = vocabulary(spec)
    if not (new := (set(tokens) & ids.keys()) - special_in(spec)):
        return None
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    added = [token for token in spec["added_tokens"] if token["content"] not in new]
    added += [{"id": ids[token], "content": token, **flags} for token in new]
    return json.dumps(spec | {"added_tokens": sorted(added, key=lambda token: token["id"])})


def hide_special(spec: Spec) -> None:
    """Rename the special tokens to what no text holds. Removing them would renumber the tokens that follow."""
    model, special, salt = spec["model"], special_in(spec), os.urandom(12).hex()
    entries = set(vocabulary({"model": model}))
    # Without an entry for each byte, some text could not be spelled at all.
    byte_level = is_byte_level(spec)
    alphabet = {token for token in special & entries if (byte_level and len(token) == 1) or _BYTE.fullmatch(token)}
    hidden = {token: f"<{salt}{index}>" for index, token in enumerate(special - alphabet)}
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hidden.get(token, token): index for token, index in model["vocab"].items()}
    else:
        model["vocab"] = [[hidden.get(token, token), score] for token, score in model["vocab"]]
    if model.get("unk_token") in hidden:
        model["unk_token"] = hidden[model["unk_token"]]
    if "merges" in model and not entries.isdisjoint(hidden):
        skip = len(model.get("continuing_subword_prefix") or "")
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [[a, b] for a, b in pairs if not (a in hidden or b in hidden or a + b[skip:] in hidden)]
    added = spec.get("added_tokens", [])
    last = max(
        (one["id"] for one in added if one["content"] not in special and one["content"] not in entries), default=-1
    )
    spec["added_tokens"] = [
        one | {"content": hidden.get(one["content"], one["content"])}
        for one in added
        if one["content"] not in special or (one["content"] not in entries and one["id"] < last)
    ]
