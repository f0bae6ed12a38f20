"""Keep the evaluations honest: drop the items that were trained on, and say when one mirrors the corpus."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from keepline.errors import InputError
from keepline.files import digest
from keepline.filtering.corpus import Corpus
from keepline.filtering.dedup import overlap
from keepline.filtering.scored import ScoredCorpus
from keepline.filtering.scorers.classifier import features
from keepline.filtering.tables.profiles import middle_of
from keepline.filtering.workspace import Workspace
from keepline.sweep.evaluations.sets import PASSAGE_CHARS, guarded_of, own_words
from keepline.sweep.method.suite import Evaluation
from keepline.workers import Workers

# Chosen. A true split leaves 10% of the corpus less target-like than the target's own lowest tenth.
LOOKS_ALIKE_BELOW = 0.25
COMPARED_TEXTS = 500


def _separability(evaluation: Evaluation, corpus: Corpus, workers: Workers) -> float:
    """The share of the corpus that a cross-validated word classifier finds unlike nine tenths of the target."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    def middles(texts: Sequence[str]) -> list[str]:
        return [middle_of(text, PASSAGE_CHARS) for text in texts[:COMPARED_TEXTS]]

    many = len(evaluation.documents) >= 30
    target = middles(sorted(evaluation.documents, key=digest) if many else [item["text"] for item in evaluation.items])
    own = set(target)
    pool = [text for text in middles(corpus.sample(4_000_000, workers, seed=2)) if text not in own]
    if len(target) < 10 or len(pool) < 10:
        return float(len(target) < 10)
    matrix = features(target + pool)
    matrix = matrix[:, matrix.getnnz(axis=0) > 0]
    model = LogisticRegression(alpha=0.1, class_weight="balanced", solver="newton-cg")
    likeness = cross_val_predict(model, matrix, [1] * len(target) + [0] * len(pool), method="decision_function")
    return float(np.mean(likeness[len(target) :] < np.quantile(likeness[: len(target)], 0.1)))


def mirrors_corpus(evaluation: Evaluation, corpus: Corpus, workspace: Workspace) -> bool:
    key = digest("separability", evaluation.key, corpus.key)
    return workspace.cached(key, lambda: _separability(evaluation, corpus, workspace.workers)) < LOOKS_ALIKE_BELOW


def _unseen(evaluation: Evaluation, scored: ScoredCorpus, removed: Sequence[str]) -> Evaluation:
    if not evaluation.items or (key := digest(guarded_of(evaluation.items, evaluation.documents))) in removed:
        return evaluation
    texts = [" ".join(own_words(item)) for item in evaluation.items]
    seen = overlap.seen_texts(texts, key, [table.overlap for table in scored.shard_tables], removed)
    if len(seen) == len(texts):
        raise InputError(
            f"eval.{evaluation.name} lies wholly inside text that this study has trained on; "
            "set sweep.search_again: true to train without it"
        )
    return replace(evaluation, items=tuple(item for at, item in enumerate(evaluation.items) if at not in seen))


def fair_targets(
    workspace: Workspace, evaluations: Sequence[Evaluation], scored: ScoredCorpus, removed: Sequence[str]
) -> tuple[list[Evaluation], list[str]]:
    """The evaluations for trials from which the overlap of the sets in `removed` was kept, and notes on them."""
    fair, notes = [_unseen(one, scored, removed) for one in evaluations], []
    for whole, left in zip(evaluations, fair, strict=True):
        if whole.kind == "text" and mirrors_corpus(whole, scored.corpus, workspace):
            notes.append(
                f"{whole.name} looks like a split of the corpus itself, so it rewards not filtering; "
                "name text like what the model is for."
            )
        if seen := len(whole.items) - len(left.items):
            notes.append(f"{whole.name} came after training, so {seen:,} items that were trained on are left out.")
    return fair, notes
