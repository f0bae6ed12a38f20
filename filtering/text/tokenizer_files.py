"""The tokenizers of a study: fitted on the corpus or brought by the user, then frozen with its tables."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from keepline.errors import InputError
from keepline.files import digest, read_json, to_path, write_text
from keepline.filtering.text.special_tokens import Declared, declared_end, marked_special
from keepline.settings import PathOrHubName, Settings, lowered

FIT_CHARS = 16_000_000  # chosen: enough for 32k merges, and a few seconds to fit
END_OF_TEXT = "<|endoftext|>"
# The trainers' time and memory grow with the square of a word's length.
_LONG_RUN = re.compile(r"(?<!\S)\S{200,}|\s{200,}")


class TokenizerSettings(Settings):
    """With no `name`, a tokenizer is fitted. `lowercase` also strips accents."""

    name: PathOrHubName | None = None
    model: Annotated[Literal["bpe", "wordpiece"], BeforeValidator(lowered)] = "bpe"
    vocab_size: int = Field(32_768, ge=300, le=1_000_000)
    lowercase: bool = False


def _expand(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return {} if lowered(value) == "fit" else {"name": value}
    return value


TokenizerChoice = Annotated[TokenizerSettings, BeforeValidator(_expand)]


def _folding() -> list[normalizers.Normalizer]:
    return [normalizers.NFD(), normalizers.Lowercase(), normalizers.StripAccents()]


def fit(settings: TokenizerSettings, texts: Sequence[str]) -> Tokenizer:
    if settings.model == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=settings.lowercase)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        trainer: trainers.Trainer = trainers.WordPieceTrainer(
            vocab_size=settings.vocab_size - 1, special_tokens=["[UNK]"], limit_alphabet=1000, show_progress=False
        )
    else:
        tokenizer = Tokenizer(models.BPE())
        if settings.lowercase:
            tokenizer.normalizer = normalizers.Sequence(_folding())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=settings.vocab_size - 1, initial_alphabet=alphabet, show_progress=False
        )
    tokenizer.train_from_iterator((_LONG_RUN.sub(lambda run: run[0][:200], text) for text in texts), trainer)
    tokenizer.add_special_tokens([END_OF_TEXT])
    return tokenizer


def load(name: str, lowercase: bool, revision: str | None = None) -> Tokenizer:
    try:
        if os.path.exists(name):
            file = Path(name, "tokenizer.json") if os.path.isdir(name) else Path(name)
            tokenizer = Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
        else:
            tokenizer = Tokenizer.from_pretrained(name, revision or "main")
    except Exception as error:  # `tokenizers` raises plain Exception
        raise InputError(
            f"cannot load the tokenizer {name}: {error}. Give `fit`, a tokenizer.json or a Hub name"
        ) from None
    if lowercase:
        own = [tokenizer.normalizer] if tokenizer.normalizer else []
        tokenizer.normalizer = normalizers.Sequence(_folding() + own)
    return tokenizer


def freeze(text: str, folder: Path) -> str:
    """Store a tokenizer under a name made from its content, and return the path."""
    path = folder / f"{digest(text)}.json"
    if not path.exists():
        write_text(path, text)
    return str(path)


def with_special(path: str, declared: Declared) -> str:
    """The frozen tokenizer itself if it marks all that is declared special, else a copy that does."""
    if declared == Declared():
        return path
    spec = read_json(to_path(path))
    text = marked_special(spec, filter(None, (*declared.special, declared_end(spec, declared))))
    return freeze(text, to_path(path).parent) if text else path


def shrink(path: str, size: int) -> str:
    """A fitted BPE cut to its first merges, with at most `size` entries and no control token."""
    spec = read_json(to_path(path))
    model = spec["model"]
    model["vocab"] = {token: index for token, index in model["vocab"].items() if index < size}
    model["merges"] = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= model["vocab"].keys()]
    spec["added_tokens"] = []
    return freeze(json.dumps(spec), to_path(path).parent)
