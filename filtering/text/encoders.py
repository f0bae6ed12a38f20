"""Text to token ids, on a fast encoder wherever it agrees with `tokenizers`, which defines the right answer."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import orjson
from numpy.typing import DTypeLike, NDArray
from tokenizers import Tokenizer

from keepline.files import read_json, to_path
from keepline.filtering.text.special_tokens import hide_special

Encoded = tuple[NDArray[np.uint32], NDArray[np.int64]]
Encode = Callable[[Sequence[str], Sequence[bytes]], Encoded]

CHECKED_CHARS, CHECKED_EVERY_BYTES = 2000, 500_000
# `tokenizers` needs over 100 bytes of memory a token, so longer documents go to it in parts.
PART_CHARS = 1_000_000
# A fast encoder remembers every word that it meets, so it is replaced before that grows large.
RENEWED_AFTER_BYTES = 200_000_000
CHECK_TEXTS = (
    "Don't  stop:\tit's 1,234.56 €\r\n\r\n  DON'T  <|endoftext|> [UNK] [CLS] <s> </s>",
    " Ünïcödé ǅ İstanbul ΣΊΣΥΦΟΣ e\u0301 ﬁ ² 日本語のテキスト 한국어 🙂👩‍👩‍👧 \x00\x1f\x85\xa0\u200b\ufffd \n",
    " ".join(f"a{char}b {char}{char}" for char in map(chr, range(33, 127))),
    "x" * 150 + " https://a.example/b_c?d=1 " + "=" * 70,
)

PLAIN = b"\t\n\r" + bytes(range(32, 127))
_WORD_START = re.compile(r"(?<=\w)(?= \w)")
_NON_ASCII = re.compile(r"[^\x00-\x7f]+")
_CHARACTERWISE = {"NFD", "NFKD", "Lowercase", "StripAccents"}


def plain_spec(path: str) -> dict[str, Any]:
    """A tokenizer that reads a document as text alone: no control tokens, truncation, padding or dropout."""
    spec: dict[str, Any] = read_json(to_path(path))
    hide_special(spec)
    spec.update(truncation=None, padding=None, post_processor=None)
    if "dropout" in spec["model"]:
        spec["model"]["dropout"] = None
    return spec


def unusual_characters(encoded: bytes) -> str:
    """All but printable ASCII and its line ends: far quicker to look through than the whole text."""
    return encoded.translate(None, PLAIN).decode()


def _parts(text: str) -> list[str]:
    parts, start = [], 0
    while boundary := _WORD_START.search(text, start + PART_CHARS):
        parts.append(text[start : boundary.start()])
        start = boundary.start()
    return [*parts, text[start:]]


def _gigatoken(spec: dict[str, Any], reference: Tokenizer) -> Encode:
    import gigatoken

    steps = [step["type"] for step in (spec["normalizer"] or {}).get("normalizers", [])]
    # gigatoken has no lowercasing. With accents stripped it works a character at a time, so it can be done first.
    folds = {"Lowercase", "StripAccents"} <= set(steps) <= _CHARACTERWISE
    fold = lru_cache(1 << 16)(reference.normalizer.normalize_str) if folds else str
    fast = gigatoken.Tokenizer.from_json(orjson.dumps(spec | {"normalizer": None} if folds else spec))

    def encode(texts: Sequence[str], encoded: Sequence[bytes]) -> Encoded:
        if folds:
            encoded = [_NON_ASCII.sub(lambda run: fold(run[0]), text).encode().lower() for text in texts]
        # Its batch call is no faster on one core, and imports a library that takes most of a second to load.
        parts = list(map(fast.encode, encoded))
        return np.concatenate(parts), np.fromiter(map(len, parts), np.int64, len(parts))

    return encode


def _tokie(spec: dict[str, Any], reference: Tokenizer) -> Encode:
    import tokie

    fast = tokie.Tokenizer.json(orjson.dumps(spec).decode())
    fast.threads(1)

    def encode(texts: Sequence[str], encoded: Sequence[bytes]) -> Encoded:
        ids, ends = fast.batch(texts)
        lengths = np.diff(ends.astype(np.int64), prepend=0)
        # Under Unigram it gives the mark of a word's start for a text that holds no word.
        blank = [at for at in np.flatnonzero(lengths == 1).tolist() if not reference.encode(texts[at])]
        ids, lengths[blank] = np.delete(ids, (np.cumsum(lengths) - 1)[blank]), 0
        return ids, lengths

    return encode


FAST = {"BPE": _gigatoken, "WordPiece": _tokie, "Unigram": _tokie}


class Encoder:
    def __init__(self, path: str) -> None:
        self.spec = plain_spec(path)
        self.reference = Tokenizer.from_buffer(orjson.dumps(self.spec))
        self._tried: set[str] = set()
        self._disputed: set[str] = set()
        self._fed = self._next_check = 0

    def _build(self) -> Encode:
        return FAST[type(self.reference.model).__name__](self.spec, self.reference)

    @cached_property
    def fast(self) -> Encode | None:
        """None if no fast encoder takes this tokenizer, or one has been seen to disagree."""
        try:
            encode = self._build()
        except Exception:  # a refusal has no type of its own in either library
            return None
        added = [token["content"] for token in self.spec["added_tokens"]]
        return encode if self._agrees(encode, [*CHECK_TEXTS, *added]) else None

    def _agrees(self, encode: Encode, texts: Sequence[str]) -> bool:
        (ids, counts), right = encode(texts, [text.encode() for text in texts]), self.encode_slowly(texts)
        return np.array_equal(ids, right[0]) and np.array_equal(counts, right[1])

    def encode_slowly(self, texts: Sequence[str]) -> Encoded:
        ids: list[NDArray[np.uint32]] = [np.empty(0, np.uint32)]
        encode = self.reference.encode_batch_fast
        if max(map(len, texts), default=0) <= PART_CHARS:
            ids += [np.array(found.ids, np.uint32) for found in encode(list(texts), add_special_tokens=False)]
        else:
            for text in texts:
                parts = [encode([part], add_special_tokens=False)[0].ids for part in _parts(text)]
                ids.append(np.concatenate([np.array(part, np.uint32) for part in parts]))
        return np.concatenate(ids), np.array([len(document) for document in ids[1:]], np.int64)

    def _try_characters(self, fast: Encode, characters: list[str]) -> None:
        if self._agrees(fast, [f"a{char}b {char}{char} 1{char}.{char}'s" for char in characters]):
            return
        if len(characters) == 1:
            self._disputed.update(characters)
        else:
            self._try_characters(fast, characters[::2])
            self._try_characters(fast, characters[1::2])

    def _doubtful(self, fast: Encode, encoded: Sequence[bytes]) -> list[int]:
        """The texts with a character on which the encoders differ: libraries follow different Unicode versions."""
        present = set(unusual_characters(b"".join(encoded)))
        if new := sorted(present - self._tried):
            self._tried.update(new)
            self._try_characters(fast, new)
        if not (disputed := present & self._disputed):
            return []
        return [index for index, text in enumerate(encoded) if not disputed.isdisjoint(unusual_characters(text))]

    def encode(self, texts: Sequence[str], encoded: Sequence[bytes] | None = None) -> Encoded:
        """All ids end to end, and each text's count. `encoded` saves encoding the texts as UTF-8 again."""
        if self._fed > RENEWED_AFTER_BYTES and self.fast:
            self._fed, self._next_check, self.fast = 0, 0, self._build()
        if not (fast := self.fast) or not any(texts):
            return self.encode_slowly(texts)
        encoded = encoded or [text.encode() for text in texts]
        doubtful = self._doubtful(fast, encoded)
        sample = max((text for at, text in enumerate(texts[:64]) if at not in doubtful), key=len, default="")
        if sample and self._fed >= self._next_check:
            self._next_check = self._fed + CHECKED_EVERY_BYTES
            if not self._agrees(fast, [sample[:CHECKED_CHARS]]):
                self.fast = None
                return self.encode_slowly(texts)
        self._fed += sum(map(len, encoded))
        ids, lengths = fast(texts, encoded)
        if not doubtful:
            return ids, lengths
        parts = np.split(ids, np.cumsum(lengths))[:-1]
        for index in doubtful:
            parts[index] = self.encode_slowly([texts[index]])[0]
        return np.concatenate(parts), np.array(list(map(len, parts)), np.int64)

    def encode_ended(self, texts: Sequence[str], end_token: int, dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
        """As a trainer reads them: `end_token` follows each text, and counts towards its length."""
        ids, lengths = self.encode(texts)
        return np.insert(ids.astype(dtype), np.cumsum(lengths), end_token), lengths + 1

    def encode_each(self, texts: Sequence[str]) -> list[NDArray[np.uint32]]:
        ids, lengths = self.encode(texts)
        return np.split(ids, np.cumsum(lengths))[:-1]


@lru_cache(16)
def load_encoder(path: str) -> Encoder:
    """Tokenizer files are named by their content, so a path always means one tokenizer."""
    return Encoder(path)
