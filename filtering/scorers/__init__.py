"""Scorers. A new one is a file with a subclass of `Scorer`, and a line in SCORERS."""

from keepline.filtering.scorers.base import Scorer
from keepline.filtering.scorers.classifier import Classifier
from keepline.filtering.scorers.column import Column
from keepline.filtering.scorers.fasttext_model import FastText
from keepline.filtering.scorers.function import Function
from keepline.filtering.scorers.huggingface import Perplexity, SequenceClassifier
from keepline.filtering.scorers.kenlm_model import KenLM
from keepline.filtering.scorers.noise import Noise
from keepline.filtering.scorers.ratio import Ratio
from keepline.filtering.scorers.side_file import SideFile

SCORERS: dict[str, type[Scorer]] = {
    "tokens_per_char": Ratio,
    "column": Column,
    "side_file": SideFile,
    "fasttext": FastText,
    "classifier": Classifier,
    "huggingface": SequenceClassifier,
    "perplexity": Perplexity,
    "kenlm": KenLM,
    "python": Function,
    "random": Noise,
}


def kind_of(scorer: Scorer) -> str:
    return next(kind for kind, cls in SCORERS.items() if type(scorer) is cls)
