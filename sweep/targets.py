"""Keep the evaluations honest: take their overlap out of training, and say when one mirrors the corpus."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from keepline.filtering import overlap
from keepline.filtering.corpus import Corpus
from keepline.filtering.errors import InputError
from keepline.filtering.scorers.classifier import features
from keepline.filtering.store import digest
from keepline.sweep.evaluations import PASSAGE_CHARS, Evaluation, item_text, load_evaluation
from keepline.sweep.scored import Scored
from keepline.sweep.study import Study

# Chosen. A true split leaves 10% of the corpus less target-like than the target's own lowest tenth.
LOOKS_ALIKE_BELOW = 0.25
COMPARED_TEXTS = 500


@dataclass(frozen=True)
class Targets:
    """`scored` has the overlap marked. `removed` names the stored sets whose overlap is out of training."""

    scored: Scored
    evaluations: list[Evaluation]
    removed: list[str]
    notes: list[str]


def removed_sets(study: Study, corpus: Corpus) -> list[str] | None:
    """The sets that were known when this corpus was first trained on. Changing them would void every trial."""
    found: list[str] | None = study.get("overlap", {}).get(corpus.key)
    return found


def _separability(evaluation: Evaluation, corpus: Corpus) -> float:
    """The share of the corpus that a cross-validated word classifier finds unlike nine tenths of the target."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    def middles(texts: Sequence[str]) -> list[str]:
        return [text[max(0, len(text) - PASSAGE_CHARS) // 2 :][:PASSAGE_CHARS] for text in texts[:COMPARED_TEXTS]]

    many = len(evaluation.documents) >= 30
    target = middles(sorted(evaluation.documents, key=digest) if many else [item["text"] for item in evaluation.items])
    own = set(target)
    pool = [text for text in middles(corpus.sample(4_000_000, seed=2)) if text not in own]
    if len(target) < 10 or len(pool) < 10:
        return float(len(target) < 10)
    matrix = features(target + pool)
    matrix = matrix[:, matrix.getnnz(axis=0) > 0]
    model = LogisticRegression(C=10, class_weight="balanced", solver="liblinear")
    likeness = cross_val_predict(model, matrix, [1] * len(target) + [0] * len(pool), method="decision_function")
    return float(np.mean(likeness[len(target) :] < np.quantile(likeness[: len(target)], 0.1)))


def mirrors_corpus(evaluation: Evaluation, corpus: Corpus) -> bool:
    key = digest("separability", evaluation.key, corpus.key)
    return float(corpus.remembered(key, lambda: str(_separability(evaluation, corpus)))) < LOOKS_ALIKE_BELOW


def load_targets(scored: Scored, study: Study) -> Targets:
    corpus, notes = scored.corpus, []
    evaluations = [load_evaluation(name, settings) for name, settings in scored.config.eval.items()]
    keys = {one.name: overlap.save_ngrams(one.documents, study.storage) for one in evaluations if one.documents}
    removed = removed_sets(study, corpus)
    removed = sorted(set(keys.values())) if removed is None else removed
    tables = overlap.find_overlap(corpus, sorted({*removed, *keys.values()}))
    for index, one in enumerate(evaluations):
        if one.kind == "text" and mirrors_corpus(one, corpus):
            notes.append(
                f"{one.name} looks like a split of the corpus itself, so it rewards not filtering; "
                "name text like what the model is for."
            )
        if one.documents and keys[one.name] not in removed:
            seen = overlap.seen_items(list(map(item_text, one.items)), keys[one.name], tables, removed)
            if len(seen) == len(one.items):
                raise InputError(
                    f"eval.{one.name} lies wholly inside text that this study has trained on; use a new `out`"
                )
            evaluations[index] = replace(one, items=tuple(item for at, item in enumerate(one.items) if at not in seen))
            if seen:
                notes.append(
                    f"{one.name} came after training, so its {len(seen):,} items that overlap the corpus were dropped."
                )
    clean = scored.without_overlap(removed)
    if count := clean.counts["overlap"]:
        notes.append(f"{count:,} documents overlap an evaluation and were kept out of training.")
    return Targets(clean, evaluations, removed, notes)
