"""Tokens per character (Geiping and Goldstein 2023): text that the tokenizer compresses badly scores high."""

from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from keepline.errors import InputError
from keepline.filtering.corpus import Corpus
from keepline.filtering.readers.documents import Batch
from keepline.filtering.scorers.base import Scorer, Scores
from keepline.filtering.study_tokenizers import frozen_tokenizer, tokenizers_by_source
from keepline.filtering.text.encoders import PLAIN, Encoded, load_encoder, unusual_characters
from keepline.filtering.text.special_tokens import is_byte_level, unknown_token
from keepline.filtering.text.tokenizer_files import TokenizerChoice, TokenizerSettings
from keepline.filtering.workspace import Workspace

LONG_WORD = 30
_IS_WORD = bytes(byte not in b" \t\n\r" for byte in range(256))


def _words(text: str, encoded: bytes, unusual: set[str]) -> tuple[bytes, np.ndarray, np.ndarray]:
    """What `text.split()` finds, far sooner: the text with one byte for each space, and its words' byte ranges."""
    for space in (spaces := [char for char in unusual if char.isspace()]):
        text = text.replace(space, " ")
    spaced = text.encode() if spaces else encoded
    edges = np.flatnonzero(np.diff(np.frombuffer(b"\0" + spaced.translate(_IS_WORD) + b"\0", bool)))
    return spaced, edges[::2], edges[1::2]


class TokenizerCoverage:
    """What a tokenizer fails to spell out, which would otherwise make the worst text look best.

    An unknown token counts once for each character that it hides. Characters that the tokenizer
    deletes, repeated white space among them, are left out of the length.
    """

    def __init__(self, path: str) -> None:
        self._encoder = encoder = load_encoder(path)
        model = encoder.spec["model"]
        unknown = unknown_token(encoder.spec)
        self.unknown = encoder.reference.token_to_id(unknown) if unknown else None
        self._folds_space = self._count("a" + " \n" * 100 + "a") <= self._count("a a")
        byte_level = is_byte_level(encoder.spec) and len(model["vocab"]) >= 256
        self.lossless = byte_level and encoder.spec["normalizer"] is None and self.unknown is None
        tried = encoder.reference.encode_batch([f"{char} a{char} {char * LONG_WORD}" for char in PLAIN.decode()])
        spelled = {byte for byte, found in zip(PLAIN, tried, strict=True) if self.unknown not in found.ids}
        self._is_doubtful = bytes(byte not in spelled for byte in range(256))
        self._seen: set[str] = set()
        self._deleted: set[str] = set()
        self._try(set(PLAIN.decode()))
        self._always_checked = frozenset(self._deleted)

    def _count(self, text: str) -> int:
        return len(self._encoder.reference.encode(text, add_special_tokens=False))

    def _try(self, characters: set[str]) -> None:
        for char in characters - self._seen:
            if not char.isspace() and self._count(f"a {char * 8} a") <= self._count("a  a"):
                self._deleted.add(char)
        self._seen |= characters

    def deleted(self, text: str, encoded: bytes) -> int:
        present = set(unusual_characters(encoded))
        self._try(present)
        spaces = 0
        if self._folds_space:
            spaced, starts, ends = _words(text, encoded, present)
            spaces = len(spaced) - int((ends - starts).sum()) - max(0, len(starts) - 1)
        return spaces + sum(map(text.count, present & self._deleted | self._always_checked))

    def holding_unknowns(self, ids: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Which of the encoded texts have an unknown token."""
        return np.unique(np.searchsorted(np.cumsum(counts), np.flatnonzero(ids == self.unknown), side="right"))

    def hidden(self, text: str, encoded: bytes) -> int:
        """The characters under unknown tokens, less the one that each such token already counts for.

        Only `tokenizers` tells what a token covers, and it is slow, so it sees just the words that could hold one.
        """
        spaced, starts, ends = _words(text, encoded, set(unusual_characters(encoded)))
        if len(starts):
            doubtful = np.logical_or.reduceat(np.frombuffer(spaced.translate(self._is_doubtful), bool), starts)
            suspect = doubtful | (ends - starts > LONG_WORD)
            starts, ends = starts[suspect], ends[suspect]
        words = b" ".join(spaced[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True))
        found = self._encoder.reference.encode(words.decode(), add_special_tokens=False)
        spans = (span for token, span in zip(found.ids, found.offsets, strict=True) if token == self.unknown)
        return sum(max(0, end - start - 1) for start, end in spans)


_coverage = lru_cache(16)(TokenizerCoverage)


def _ratios(path: str, texts: list[str], encoded: list[bytes], known: Encoded | None = None) -> Scores:
    coverage = _coverage(path)
    chars = np.fromiter(map(len, texts), np.int64, len(texts))
    ids, tokens = known or load_encoder(path).encode(texts, encoded)
    if coverage.lossless:
        return tokens / np.maximum(chars, 1)
    counted = tokens.copy()
    for index in coverage.holding_unknowns(ids, tokens):
        counted[index] += coverage.hidden(texts[index], encoded[index])
    chars -= np.fromiter(map(coverage.deleted, texts, encoded, strict=True), np.int64, len(texts))
    return np.where((chars > 0) & (counted > 0), counted / np.maximum(chars, 1), 1.0)


class Ratio(Scorer):
    """Without `tokenizer`, the study's counting tokenizer scores."""

    keep: ClassVar[str | None] = "below"
    main_setting: ClassVar[str] = "tokenizer"

    tokenizer: TokenizerChoice | None = None
    fit_per_source: bool = False

    _file: str = ""
    _source_files: dict[str, str] = {}

    def prepare(self, workspace: Workspace, corpus: Corpus, counting_tokenizer: str) -> Self:
        ready = self.model_copy()
        ready._file = frozen_tokenizer(workspace, corpus, self.tokenizer) if self.tokenizer else counting_tokenizer
        if self.fit_per_source:
            settings = self.tokenizer or TokenizerSettings()
            if settings.name or not (corpus.reading.source_field or corpus.sources):
                raise InputError("fit_per_source needs corpus.source_field, and a tokenizer that is fitted, not named")
            ready._source_files = tokenizers_by_source(workspace, corpus, settings)
        return ready

    def identity(self) -> object:
        return Path(self._file).name, {source: Path(file).name for source, file in self._source_files.items()}

    def score(self, batch: Batch) -> Scores:
        if not self._source_files:
            return _ratios(self._file, batch.texts, batch.encoded, batch.encodings.get(self._file))
        rows_of = defaultdict(list)
        for row, source in enumerate(batch.sources):
            rows_of[self._source_files.get(source, self._file)].append(row)
        scores = np.empty(len(batch))
        for file, rows in rows_of.items():
            scores[rows] = _ratios(file, [batch.texts[row] for row in rows], [batch.encoded[row] for row in rows])
        return scores
