"""Token files that trainers read. A new format is a subclass and a line in TOKEN_FORMATS."""

import struct
from dataclasses import dataclass
from typing import IO

import numpy as np

from keepline.filtering.corpus import Corpus
from keepline.filtering.errors import InputError
from keepline.filtering.store import place, read_json
from keepline.filtering.tokenizer_files import TokenizerSettings

END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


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


def token_files(corpus: Corpus, settings: TokenizerSettings, layout: str, end_token: str | None) -> Tokens:
    tokenizer = corpus.tokenizer(settings)
    spec = read_json(place(tokenizer))
    entries = spec["model"]["vocab"]
    vocab = entries if isinstance(entries, dict) else {entry[0]: index for index, entry in enumerate(entries)}
    vocab |= {token["content"]: token["id"] for token in spec["added_tokens"]}
    end = next((token for token in ([end_token] if end_token else END_TOKENS) if token in vocab), None)
    if end is None:
        raise InputError("set export.end_token to the token of this tokenizer that ends a document")
    return Tokens(TOKEN_FORMATS[layout](max(vocab.values()) + 1), tokenizer, vocab[end])
