"""Token files that trainers read. A new format is a subclass and a line in TOKEN_FORMATS."""

import struct
from dataclasses import dataclass
from typing import IO

import numpy as np

from keepline.errors import InputError
from keepline.files import read_json, to_path
from keepline.filtering.study_tokenizers import declared_tokens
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


class TokenFormat:
    """Bare little-endian tokens with an end token after each document, as nanoGPT reads them."""

    has_index = False

    def __init__(self, vocab_size: int) -> None:
        self.dtype: np.dtype[np.integer] = np.dtype("<u2" if vocab_size <= 2**16 else "<u4")

    def write_index(self, file: IO[bytes], lengths: np.ndarray) -> None:
        """Write the `.idx` file of a format that has one."""


class Megatron(TokenFormat):
    has_index = True

    def __init__(self, vocab_size: int) -> None:
        self.dtype = np.dtype("<u2" if vocab_size < 65_500 else "<i4")

    def write_index(self, file: IO[bytes], lengths: np.ndarray) -> None:
        code, count = 8 if self.dtype.itemsize == 2 else 4, len(lengths)
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, count, count + 1))
        file.write(lengths.astype("<i4").tobytes())
        file.write(((np.cumsum(lengths) - lengths) * self.dtype.itemsize).astype("<i8").tobytes())
        file.write(np.arange(count + 1, dtype="<i8").tobytes())


TOKEN_FORMATS: dict[str, type[TokenFormat]] = {"nanogpt": TokenFormat, "megatron": Megatron}


@dataclass(frozen=True)
class Tokens:
    layout: TokenFormat
    tokenizer: str
    end_token: int


def token_files(
    workspace: Workspace, tokenizer: str, settings: TokenizerSettings, layout: str, end_token: str | None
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
    return Tokens(TOKEN_FORMATS[layout](max(vocab.values()) + 1), tokenizer, vocab[end])
