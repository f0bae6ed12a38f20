"""Perplexity under a KenLM n-gram model, as in CCNet."""

from functools import lru_cache
from typing import Any, ClassVar

from keepline.errors import InputError
from keepline.filtering.scorers import ccnet
from keepline.filtering.scorers.base import TextScorer, require
from keepline.filtering.workspace import Workspace
from keepline.settings import LocalFile

INSTALLER = "examples/install_kenlm.sh"


@lru_cache(1)
def _load(model: str, pieces: str | None, fingerprints: tuple[str, ...]) -> tuple[Any, Any]:
    kenlm = require("kenlm", INSTALLER)
    config = kenlm.Config()
    config.show_progress, config.arpa_complain = False, kenlm.ARPALoadComplain.NONE
    try:
        splitter = pieces and require("sentencepiece", INSTALLER).SentencePieceProcessor(model_file=pieces)
        return kenlm.Model(model, config), splitter
    except (OSError, RuntimeError) as error:
        raise InputError(f"cannot load the KenLM model {model}: {error}") from None


class KenLM(TextScorer):
    """Words are split at white space, or by the `sentencepiece` model that the n-grams were counted with.

    `normalize` is CCNet's normalisation, which is the default with such a model.
    """

    keep: ClassVar[str | None] = "below"
    main_setting: ClassVar[str] = "model"

    model: LocalFile
    sentencepiece: LocalFile | None = None
    lowercase: bool = False
    normalize: bool | None = None

    @property
    def normalizes(self) -> bool:
        return bool(self.sentencepiece) if self.normalize is None else self.normalize

    def version(self, workspace: Workspace) -> tuple[str, ...]:
        return tuple(workspace.fingerprint(file) for file in (self.model, self.sentencepiece) if file)

    def identity(self) -> object:
        return self._version, "ccnet" if self.normalizes else self.lowercase

    def score_texts(self, texts: list[str]) -> list[float]:
        model, splitter = _load(self.model, self.sentencepiece, self._version)
        scores = []
        for text in map(ccnet.normalize, texts) if self.normalizes else texts:
            # KenLM would stop reading at a NUL.
            lines = (text.lower() if self.lowercase else text).replace("\0", " ").split("\n")
            if self.sentencepiece:
                lines = [" ".join(pieces) for pieces in splitter.encode(lines, out_type=str)]
            sentences = [(line, len(words)) for line in map(str.encode, lines) if (words := line.split())]
            predicted = sum(words + 1 for _, words in sentences)
            log10 = sum(model.score(line) for line, _ in sentences)
            scores.append(10 ** (-log10 / predicted) if predicted else float("nan"))
        return scores
