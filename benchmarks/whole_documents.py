"""A poor filter on purpose, to show what happens when filtering loses.

It is keepline's classifier, trained on passages but asked about whole documents, which marks long ones down.
"""

import gzip
import json
from pathlib import Path

from keepline.filtering.corpus import Corpus
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.scorers.classifier import TRAINING_CHARS, features, fit, passages
from keepline.filtering.workspace import Workspace
from keepline.workers import LocalWorkers


def write_scored(corpus: Path, reference: Path, field: str, target: Path) -> Path:
    """A copy of a JSON Lines corpus, with this score in `field`."""
    workspace = Workspace(target.with_suffix(".work"), LocalWorkers())
    good, pool = (Corpus.open(ReaderSettings(path=path), workspace) for path in (reference, corpus))
    samples = good.sample(TRAINING_CHARS, workspace.workers), pool.sample(TRAINING_CHARS, workspace.workers, seed=1)
    model, files = fit(*map(passages, samples)), [shard.urls[0] for shard in pool.shards]
    records = [json.loads(line) for file in files for line in (gzip.open if file.endswith(".gz") else open)(file, "rb")]
    scores = model.predict_proba(features([record["text"] for record in records]))[:, 1]
    lines = (json.dumps(record | {field: score}) + "\n" for record, score in zip(records, scores, strict=True))
    target.write_text("".join(lines))
    return target
