"""Token files that trainers read. A new format is a subclass and a line in TOKEN_FORMATS."""

import struct
from typing import IO

import numpy as np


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
