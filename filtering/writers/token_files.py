"""Token files that trainers read. A new format is a subclass and a line in TOKEN_FORMATS."""

import os
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keepline.errors import InputError
from keepline.files import read_json, to_path
from keepline.filtering.study_tokenizers import declared_tokens
from keepline.filtering.text.encoders import load_encoder
from keepline.filtering.text.special_tokens import (
    Declared,
    declared_end,
    is_byte_level,
    special_in,
    unknown_token,
    vocabulary,
)
from keepline.filtering.text.tokenizer_files import END_OF_TEXT, TokenizerSettings, with_special
from keepline.filtering.workspace import Workspace
from keepline.filtering.writers.blend import megatron_arguments, nanotron_stages
from keepline.quantities import short


class TokenFormat:
    """Bare little-endian tokens with an end token after each document, as nanoGPT reads them."""

    suffix = ".bin"

    def __init__(self, vocab_size: int) -> None:
        self.dtype: np.dtype[np.integer] = np.dtype("<u2" if vocab_size <= 2**16 else "<u4")

    def stem(self, index: int, shard_name: str) -> str:
        return shard_name

    def beside(self, lengths: np.ndarray, tokenizer_name: str) -> dict[str, bytes]:
        """The files that go with one of documents of these `lengths`, by their suffix."""
        return {}

    def for_trainer(self, blend: Mapping[str, Any], sizes: Mapping[str, int], root: str) -> dict[str, str]:
        """The files that go with the whole export, which lies in `root`."""
        return {}


class Megatron(TokenFormat):
    def __init__(self, vocab_size: int) -> None:
        self.dtype = np.dtype("<u2" if vocab_size < 65_500 else "<i4")

    def beside(self, lengths: np.ndarray, tokenizer_name: str) -> dict[str, bytes]:
        code, count = 8 if self.dtype.itemsize == 2 else 4, len(lengths)
        offsets = (np.cumsum(lengths) - lengths) * self.dtype.itemsize
        arrays = lengths.astype("<i4"), offsets.astype("<i8"), np.arange(count + 1, dtype="<i8")
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, count, count + 1)
        return {".idx": header + b"".join(array.tobytes() for array in arrays)}

    def for_trainer(self, blend: Mapping[str, Any], sizes: Mapping[str, int], root: str) -> dict[str, str]:
        return {"megatron.txt": megatron_arguments(blend, sizes, root)}


class Datatrove(TokenFormat):
    """nanotron looks for these in a folder itself, not below it, and loads the tokenizer that their metadata names."""

    suffix = ".ds"

    def stem(self, index: int, shard_name: str) -> str:
        return f"{index:05}"

    def beside(self, lengths: np.ndarray, tokenizer_name: str) -> dict[str, bytes]:
        metadata = f"{tokenizer_name}|{self.dtype.itemsize}\n{lengths.sum()}\n{short(lengths.sum())}"
        return {".ds.index": np.cumsum(lengths).astype("<u8").tobytes(), ".ds.metadata": metadata.encode()}

    def for_trainer(self, blend: Mapping[str, Any], sizes: Mapping[str, int], root: str) -> dict[str, str]:
        loadable = '{"tokenizer_class": "PreTrainedTokenizerFast"}\n'
        return {"nanotron.yaml": nanotron_stages(blend, sizes, root), "tokenizer_config.json": loadable}


TOKEN_FORMATS: dict[str, type[TokenFormat]] = {"nanogpt": TokenFormat, "megatron": Megatron, "datatrove": Datatrove}


@dataclass(frozen=True)
class Tokens:
    """`hub_name` is that of a tokenizer which is used just as the Hub has it."""

    layout: TokenFormat
    tokenizer: str
    end_token: int
    start_token: int | None = None
    hub_name: str | None = None

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        tokens, lengths = load_encoder(self.tokenizer).encode_ended(texts, self.end_token, self.layout.dtype)
        if self.start_token is None:
            return tokens, lengths
        return np.insert(tokens, np.cumsum(lengths) - lengths, self.start_token), lengths + 1


def token_files(
    workspace: Workspace,
    tokenizer: str,
    settings: TokenizerSettings,
    layout: str,
    end_token: str | None,
    start: str | None,
) -> Tokens:
    spec = read_json(to_path(tokenizer))
    vocab, unknown = vocabulary(spec), unknown_token(spec)
    # A fitted tokenizer is known by its one special token, also when it is named as a file.
    fitted = END_OF_TEXT if special_in(spec) - {unknown} == {END_OF_TEXT} else None
    end = end_token or declared_end(spec, declared_tokens(workspace, settings)) or fitted
    mend = "set export.end_token to the token of this tokenizer that ends a document"
    if end is None:
        raise InputError(f"{settings.name} declares no end token; {mend}")
    if end not in vocab:
        raise InputError(
            f"the end token {end!r} is not in the vocabulary of {settings.name or 'the tokenizer'}; {mend}"
        )
    if end == unknown and not (is_byte_level(spec) or spec["model"].get("byte_fallback")):
        raise InputError(f"{end!r} also stands for unknown text, so it would end documents early; {mend}")
    tokenizer = with_special(tokenizer, Declared(end=end))
    if start is not None and (start not in vocab or start not in {end, *special_in(read_json(to_path(tokenizer)))}):
        raise InputError(f"export.start_token: {start!r} is not a special token of {settings.name or 'the tokenizer'}")
    as_it_is = settings.name and not os.path.isabs(settings.name) and not settings.lowercase
    first = None if start is None else vocab[start]
    return Tokens(
        TOKEN_FORMATS[layout](max(vocab.values()) + 1),
        tokenizer,
        vocab[end],
        first,
        settings.name if as_it_is else None,
    )
