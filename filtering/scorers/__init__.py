"""Scorers. A new one is a file with a subclass of `Scorer`, and a line below."""

from pkgutil import resolve_name

from keepline.filtering.scorers.base import Scorer

_CLASSES = {
    "tokens_per_char": "ratio:Ratio",
    "column": "column:Column",
    "side_file": "side_file:SideFile",
    "fasttext": "fasttext_model:FastText",
    "classifier": "classifier:Classifier",
    "huggingface": "huggingface:SequenceClassifier",
    "perplexity": "huggingface:Perplexity",
    "kenlm": "kenlm_model:KenLM",
    "python": "function:Function",
    "random": "noise:Noise",
}
SCORERS: dict[str, type[Scorer]] = {kind: resolve_name(f"{__name__}.{name}") for kind, name in _CLASSES.items()}


def kind_of(scorer: Scorer) -> str:
    return next(kind for kind, cls in SCORERS.items() if type(scorer) is cls)
