"""A classifier trained here to tell the user's reference text from a sample of the pool, as for GPT-3."""

from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np

from keepline.errors import InputError
from keepline.files import digest, read_array, to_path, write_array
from keepline.filtering.corpus import Corpus
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.scorers.base import TextScorer
from keepline.filtering.text.ngrams import split_words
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


def passages(texts: list[str]) -> list[str]:
    return [text[start : start + PASSAGE_CHARS] for text in texts for start in range(0, len(text), PASSAGE_CHARS)]


def fit(reference: list[str], pool: list[str]) -> Any:
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(C=3.0, class_weight="balanced", solver="liblinear", dual=True, random_state=0)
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
    whole_documents: bool | None = None

    _file: str = ""

    def prepare(self, corpus: Corpus, counting_tokenizer: str) -> Self:
        reference = Corpus.open(self.reference, corpus.storage, corpus.workers)
        folder, name = corpus.storage / "classifiers", digest(reference.key, corpus.key)
        for_whole, for_passages = folder / f"{name}.npy", folder / f"{name}-passages.npy"
        # A study goes on scoring as it began, or its stored thresholds would keep other documents.
        whole = self.whole_documents
        if whole is None:
            whole = for_whole.exists() and not for_passages.exists()
        file = for_whole if whole else for_passages
        if not file.exists():
            good, pool = passages(reference.sample(TRAINING_CHARS)), passages(corpus.sample(TRAINING_CHARS, seed=1))
            if len(good) < 10:
                raise InputError(
                    f"{', '.join(self.reference.path)} is too little to train on; give 20 kB of text or more"
                )
            model = fit(good, pool)
            write_array(file, np.append(model.coef_[0], model.intercept_))
        ready = self.model_copy(update={"whole_documents": whole})
        ready._file = str(file)
        return ready

    def identity(self, corpus: Corpus) -> object:
        return Path(self._file).name

    def score_texts(self, texts: list[str]) -> list[float]:
        weights = _weights(self._file)
        cut = [[text] if self.whole_documents else passages([text]) for text in texts]
        pieces = [piece for own in cut for piece in own]
        owners, lengths = np.repeat(np.arange(len(cut)), list(map(len, cut))), list(map(len, pieces))
        odds = features(pieces) @ weights[:-1] + weights[-1]
        return list(1 / (1 + np.exp(-np.bincount(owners, odds * lengths) / np.bincount(owners, lengths))))
