"""A classifier trained here to tell the user's reference text from a sample of the pool, as for GPT-3."""

from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np

from keepline.errors import InputError
from keepline.files import digest, read_array, read_json, to_path, write_array, write_json
from keepline.filtering.corpus import Corpus
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.scorers.base import TextScorer
from keepline.filtering.text.ngrams import split_words
from keepline.filtering.workspace import Workspace
from keepline.settings import shorthand

FEATURE_BITS = 20
TRAINING_CHARS = 8_000_000
# Both classes are cut into passages of one length, so that length itself cannot tell them apart.
PASSAGE_CHARS = 2000


def features(texts: list[str]) -> Any:
    """Hashed counts of words and word pairs, log-scaled, each row of unit length."""
    from scipy import sparse
    from sklearn.preprocessing import normalize

    words = split_words(texts)
    pairs, starts = words.ngrams(2)
    rows = np.concatenate([words.documents, words.documents[starts]])
    columns = np.concatenate([words.hashes, pairs]) >> np.uint64(64 - FEATURE_BITS)
    counts = sparse.csr_matrix((np.ones(len(rows)), (rows, columns.astype(np.int32))), (len(texts), 2**FEATURE_BITS))
    counts.data = 1 + np.log(counts.data)
    return normalize(counts)


def passages(texts: list[str], chars: int = PASSAGE_CHARS) -> list[str]:
    return [text[start : start + chars] for text in texts for start in range(0, len(text), chars)]


def fit(reference: list[str], pool: list[str]) -> Any:
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(alpha=1 / 3, class_weight="balanced", solver="newton-cg")
    return model.fit(features(reference + pool), [1] * len(reference) + [0] * len(pool))


@lru_cache(2)
def _weights(path: str) -> np.ndarray:
    return read_array(to_path(path))


class Classifier(TextScorer):
    """The score is the probability of being reference text, from the mean log-odds of a document's passages.

    Read whole, a long document adds up more evidence than any training passage, so its length sways its score.
    """

    keep: ClassVar[str | None] = "above"
    main_setting: ClassVar[str] = "reference"

    reference: Annotated[ReaderSettings, shorthand("path")]

    _file: str = ""
    _passage_chars: int = PASSAGE_CHARS

    def prepare(self, workspace: Workspace, corpus: Corpus, counting_tokenizer: str) -> Self:
        reference, workers = Corpus.open(self.reference, workspace), workspace.workers
        # A model's card says how it reads, so that a stored threshold always keeps the same documents.
        card = workspace.storage / "classifiers" / f"{digest(reference.key, corpus.key)}.json"
        if not card.exists():
            write_json(card, {"weights": f"{card.stem}-passages.npy", "passage_chars": PASSAGE_CHARS})
        about, ready = read_json(card), self.model_copy()
        if not (file := card.with_name(about["weights"])).exists():
            if len(good := passages(reference.sample(TRAINING_CHARS, workers, whole=True))) < 10:
                where = ", ".join(self.reference.path)
                raise InputError(f"{where} is too little to train on; give 20 kB of text or more")
            model = fit(good, passages(corpus.sample(TRAINING_CHARS, workers, seed=1)))
            write_array(file, np.append(model.coef_[0], model.intercept_))
        ready._file, ready._passage_chars = str(file), about["passage_chars"]
        return ready

    def identity(self) -> object:
        return Path(self._file).name

    def score_texts(self, texts: list[str]) -> list[float]:
        weights = _weights(self._file)
        cut = [passages([text], self._passage_chars) for text in texts]
        pieces = [piece for own in cut for piece in own]
        owners, lengths = np.repeat(np.arange(len(cut)), list(map(len, cut))), list(map(len, pieces))
        odds = features(pieces) @ weights[:-1] + weights[-1]
        return list(1 / (1 + np.exp(-np.bincount(owners, odds * lengths) / np.bincount(owners, lengths))))
