"""A study's rewrites: those that the user has, or those that their function or command makes for the proxies."""

import json
import subprocess
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from keepline import user_code
from keepline.errors import InputError, log
from keepline.files import digest, read_table, write_text
from keepline.filtering.corpus import Corpus
from keepline.filtering.dedup.item_index import Guarded
from keepline.filtering.readers.documents import read_documents
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.rewrites import Rewrites, content_names, join_rewrites
from keepline.filtering.scored import ScoredCorpus
from keepline.filtering.tables.shard_table import ShardTable, TableColumns
from keepline.filtering.text.ngrams import scramble
from keepline.filtering.workspace import Workspace
from keepline.quantities import short
from keepline.rules import Portion
from keepline.sweep.config.corpus import REWRITES
from keepline.sweep.config.settings import Config
from keepline.sweep.config.trainer_code import command_version, program_name
from keepline.sweep.planning.tally import CONTROL, Tally

# Chosen: documents for one call. Each call's rewrites are kept, so a stopped run loses no more than that.
BATCH_DOCUMENTS = 64


def rewriter_version(config: Config) -> str:
    settings = config.corpus.rewrites
    assert settings
    return (
        user_code.version(settings.function)
        if settings.function
        else command_version(settings.command or (), config.base)
    )


def _folder(config: Config, workspace: Workspace) -> Path:
    return workspace.storage / REWRITES / digest(rewriter_version(config))


def open_rewrites(
    config: Config, workspace: Workspace, tally: Tally, guarded: Sequence[Guarded], path: tuple[str, ...] | None = None
) -> Rewrites | None:
    """None while none have been made. Those at `path` stand in for the config's."""
    if not (settings := config.corpus.rewrites):
        return None
    if path := path or settings.path:
        reading = settings.reading(path)
    elif any((folder := _folder(config, workspace)).glob("*.jsonl")):
        reading = ReaderSettings(path=(str(folder),))
    else:
        return None
    corpus = Corpus.open(reading, workspace, source=REWRITES)
    rewritten = ScoredCorpus.of(workspace, corpus, tally.scored.tokenizer, {CONTROL.label: CONTROL.score}, guarded)
    sampled = any(pool.is_sample for pool in config.corpus.pools.values())
    tables, key = tally.tables_under([tally.base]), tally.key_of(REWRITES, tally.base)
    return join_rewrites(workspace, rewritten, tables, tally.base, key, not path, sampled)


def _by_command(command: Sequence[str], folder: str, texts: list[str]) -> list[object]:
    asked = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    name = f"corpus.rewrites.command ({program_name(command)})"
    try:
        done = subprocess.run(command, cwd=folder or None, input=asked, stdout=subprocess.PIPE)
    except (OSError, ValueError) as error:
        raise InputError(f"{name} cannot start: {getattr(error, 'strerror', error)}") from None
    if done.returncode:
        raise InputError(f"{name} exited with status {done.returncode}")
    try:
        return [json.loads(line)["text"] for line in done.stdout.splitlines() if line.strip()]
    except ValueError, KeyError, TypeError:
        raise InputError(f'{name} must print a line like {{"text": "..."}} for each line that it reads') from None


def _rewritten(config: Config, texts: list[str]) -> list[str]:
    settings = config.corpus.rewrites
    assert settings
    if settings.function:
        function = user_code.load_function(settings.function, user_code.version(settings.function))
        try:
            found = list(function(texts))
        except Exception as error:
            raise InputError(f"{settings.function} failed: {type(error).__name__}: {str(error)[:200]}") from None
    else:
        found = _by_command(settings.command or (), config.base, texts)
    if len(found) != len(texts) or not all(isinstance(text, str | None) for text in found):
        raise InputError(
            f"corpus.rewrites was given a list of {len(texts)} texts, and must give back as many, each a text or None"
        )
    return [str(text or "") for text in found]


def _waiting(portion: Portion, done: set[str], table: ShardTable) -> np.ndarray:
    """Of each document that has no rewrite yet: its turn, shard, row and tokens."""
    columns = TableColumns(table)
    rows = np.flatnonzero(columns.holds(portion))
    rows = rows[np.array([name not in done for name in content_names(columns).take(rows).to_pylist()], bool)]
    turns = (scramble(columns.get("hash_high")[rows]) >> np.uint64(1)).astype(np.int64)
    return np.column_stack([turns, np.full(len(rows), table.index), rows, columns.get("tokens")[rows]])


def _texts(table: ShardTable, rows: np.ndarray) -> Iterator[tuple[str, str]]:
    names = content_names(TableColumns(table))
    for batch in read_documents(table.shard, table.reading, ()):
        for row in rows[(batch.start <= rows) & (rows < batch.rows.stop)].tolist():
            yield names[row].as_py(), batch.texts[row - batch.start]


def rewrite(config: Config, workspace: Workspace, tally: Tally, originals: Portion, tokens: float) -> bool:
    """Have a further, seeded `tokens` of `originals` rewritten. False if none was left."""
    made = tally.rewrites.scored.shard_tables if tally.rewrites else ()
    done = {name for one in made for name in read_table(next(iter(one.scores.values())))["document"].to_pylist()}
    tables = tally.tables_under([originals.rule])
    waiting = np.concatenate(list(workspace.workers.map(partial(_waiting, originals, done), tables)))
    waiting = waiting[np.argsort(waiting[:, 0])]
    if not len(chosen := waiting[: np.searchsorted(np.cumsum(waiting[:, 3]), tokens) + 1]):
        return False
    log.info("Rewriting %s documents, of %s tokens", f"{len(chosen):,}", short(chosen[:, 3].sum()))
    texts = dict(pair for at in np.unique(chosen[:, 1]) for pair in _texts(tables[at], chosen[chosen[:, 1] == at, 2]))
    for start in range(0, len(texts), BATCH_DOCUMENTS):
        names = list(texts)[start : start + BATCH_DOCUMENTS]
        pairs = zip(names, _rewritten(config, [texts[name] for name in names]), strict=True)
        lines = "".join(json.dumps({"id": name, "text": text}) + "\n" for name, text in pairs)
        write_text(_folder(config, workspace) / f"{digest(names)}.jsonl", lines)
    return True
