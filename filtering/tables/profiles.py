"""What a seeded sample of the documents is like: language, domain, form, topic and words. Read once, for the audit."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from keepline.errors import InputError
from keepline.files import atomic, digest, read_table
from keepline.filtering.corpus import Corpus
from keepline.filtering.readers.documents import read_documents
from keepline.filtering.readers.sampling import shards_to_sample
from keepline.filtering.readers.shard_splits import ShardSplit, scan_splits
from keepline.filtering.records.fields import label, lookup
from keepline.filtering.tables.scoring import drawn_rows, usable_count
from keepline.filtering.tables.shard_table import ShardTable, TableColumns
from keepline.filtering.workspace import Workspace

URL_FIELDS = ("url", "metadata.url", "meta.url")
EXAMINED_CHARS, SHOWN_CHARS = 3000, 400
# Measured on web pages: three times the characters take twice the time, and change under 1% of the answers.
LANGUAGE_CHARS = 1000
LANGUAGE_CONFIDENCE = 0.2  # chosen; below it the language is "Unknown"
TOPICS, VOCABULARY = 12, 8000
_SALT = 104_729

_WORD = re.compile(r"[^\W\d_]{3,30}")
_MARKUP = re.compile(r"</?[a-zA-Z][^<>\n]{0,200}>|\\[a-zA-Z]{2,20}[{\[ ]|&#?\w{2,8};")
_CODE_LINE = re.compile(
    r"[;{}]\s*$|^\s*(def|class|import|from \S+ import|return|#include|//|/\*|\* )|^\s*[\w.]+ ?[-+:]?= |^\s+[\w.]+\("
)


def form_of(text: str) -> str:
    """A rough sorting by surface marks; each share below is chosen, not fitted."""
    lines = [line for line in text.splitlines() if line.strip()] or [text]
    if sum(bool(_CODE_LINE.search(line[:200] if len(line) < 200 else line[-200:])) for line in lines) > 0.3 * len(
        lines
    ):
        return "code"
    if sum(map(len, _MARKUP.findall(text))) > 0.08 * len(text):
        return "markup"
    if sum(map(text.count, "0123456789|\t")) > 0.15 * len(text):
        return "tables and numbers"
    return "prose" if sum(len(line) for line in lines if len(line) > 60) > 0.4 * len(text) else "lists and menus"


def middle_of(text: str, chars: int) -> str:
    return text[max(0, len(text) - chars) // 2 :][:chars]


@cache
def _languages() -> tuple[Any, dict[str, str]]:
    """The identifier, and English names for its codes. It takes over half a second to load."""
    from babel import Locale
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True, min_confidence=LANGUAGE_CONFIDENCE)
    return identifier, dict(Locale("en").languages) | {"und": "Unknown", "zxx": "Unknown"}


def language_of(text: str) -> str:
    identifier, names = _languages()
    code = identifier.classify(middle_of(text, LANGUAGE_CHARS))[0]
    return names.get(code, str(code))


def _domain(record: dict[str, Any]) -> str | None:
    url = next(filter(None, (label(lookup(record, field)) for field in URL_FIELDS)), "")
    try:
        return (urlsplit(url).hostname or "").removeprefix("www.") or None
    except ValueError:
        return None


def _length(chars: int) -> str:
    edges = {300: "under 300", 1000: "300 to 1k", 3000: "1k to 3k", 10_000: "3k to 10k", 30_000: "10k to 30k"}
    return next((name for edge, name in edges.items() if chars < edge), "over 30k") + " characters"


def _profile_shard(
    share: float, fields: Sequence[str], task: tuple[int, ShardTable], shard_split: ShardSplit
) -> list[dict[str, Any]]:
    index, table = task
    columns = TableColumns(table)
    chosen = drawn_rows(columns, share, _SALT)
    rows = []
    for batch in (
        read_documents(table.shard, table.reading, (*URL_FIELDS, *fields), shard_split) if chosen.any() else ()
    ):
        for at in np.flatnonzero(chosen[batch.rows]).tolist():
            text, record = batch.texts[at], batch.records[at]
            middle = middle_of(text, EXAMINED_CHARS)
            groups = {"language": language_of(middle), "form": form_of(middle), "length": _length(len(text))}
            named = {"web domain": _domain(record)} | {field: label(lookup(record, field)) for field in fields}
            rows.append(
                {"shard": index, "row": batch.start + at, "excerpt": middle[:SHOWN_CHARS], "source": batch.sources[at]}
                | {"words": sorted(set(_WORD.findall(middle.lower())))}
                | {f"by:{name}": value and value[:100] for name, value in (groups | named).items()}
            )
    return rows


def _topics(documents: list[list[str]]) -> list[str | None]:
    """Each document's strongest topic under a non-negative factorisation, named by its leading words."""
    if sum(map(bool, documents)) < 10 * TOPICS or len({word for words in documents for word in words}) < 10 * TOPICS:
        return [None] * len(documents)
    from sklearn.decomposition import NMF
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, TfidfVectorizer

    vectorizer = TfidfVectorizer(analyzer=lambda words: [word for word in words if word not in ENGLISH_STOP_WORDS])
    model = NMF(TOPICS, init="nndsvd", max_iter=60, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # a rough factorisation names the same topics
        weights = model.fit_transform(vectorizer.fit_transform(documents)) * np.linalg.norm(model.components_, axis=1)
    names = [", ".join(vectorizer.get_feature_names_out()[np.argsort(-topic)[:4]]) for topic in model.components_]
    return [names[row.argmax()] if row.any() else None for row in weights]


def _build(
    workspace: Workspace, corpus: Corpus, shard_tables: Sequence[ShardTable], documents: int, fields: Sequence[str]
) -> pa.Table:
    tasks = [(index, shard_tables[index]) for index in shards_to_sample(corpus.shards)]
    usable = sum(workspace.workers.map(usable_count, [table for _, table in tasks]))
    task = partial(_profile_shard, min(1.0, documents / max(1, usable)), fields)
    parts = scan_splits(workspace.workers, task, [table.shard for _, table in tasks], tasks)
    rows = sorted((row for part in parts for row in part), key=lambda row: (row["shard"], row["row"]))
    for field in fields:
        if not any(row[f"by:{field}"] for row in rows):
            raise InputError(f"audit.fields: no sampled record has {field!r}")
    counts = Counter(word for row in rows for word in row["words"])
    common = {word for word, count in counts.most_common(VOCABULARY) if count >= 5}
    for row in rows:
        row["words"] = [word for word in row["words"] if word in common]
    topics = _topics([row["words"] for row in rows])
    return pa.Table.from_pylist([row | {"by:topic": topic} for row, topic in zip(rows, topics, strict=True)])


def profile(
    workspace: Workspace, corpus: Corpus, shard_tables: Sequence[ShardTable], documents: int, fields: Sequence[str]
) -> pa.Table:
    """A row for each sampled document, with its `shard` and `row`. Columns named `by:...` sort it into groups."""
    shards = [shard.fingerprint for shard in corpus.shards]
    key = digest(shards, *corpus.identity, documents, fields, "py3langid")
    path = workspace.cache / "profiles" / f"{key}.parquet"
    if not path.exists():
        with atomic(path) as partial_path:
            pq.write_table(_build(workspace, corpus, shard_tables, documents, fields), partial_path)
    return read_table(path)
