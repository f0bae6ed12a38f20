"""Look at a few records of a corpus for its text, sources, languages and scores, and beside it for side files."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import orjson

from keepline.errors import InputError
from keepline.filtering.formats import FORMATS, delimited
from keepline.filtering.formats.base import Shard, Wanted
from keepline.filtering.readers.documents import read_blocks
from keepline.filtering.readers.headers import TEXT_NAMES, layout
from keepline.filtering.readers.locations import expand
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.readers.shards import Listing, list_shards
from keepline.filtering.records.fields import label, leaves, number
from keepline.filtering.records.partitions import partition_of
from keepline.filtering.records.pieces import joined
from keepline.filtering.scorers.side_file import CONTAINERS
from keepline.filtering.scorers.spans import SIGNALS, are_flags

SHARDS_SEEN, RECORDS_SEEN, VALUES_SHOWN = 8, 300, 3
# Chosen: a field that fewer of the records have is only offered, since a cut drops those without it.
COMMON_SHARE = 0.9
SOURCE_NAMES = ("source", "pile_set_name", "redpajama_set_name", "subset", "dataset", "dump")
LANGUAGE_NAMES = ("language", "lang", "language_code", "lang_code")
# A published score in which higher is better, with a field that must be there too where its own name says little.
KNOWN_SCORES = {
    "score": ("int_score", "FineWeb-Edu's educational score"),
    "fasttext_openhermes_reddit_eli5_vs_rw_v2_bigram_200k_train_prob": ("", "DCLM's fastText probability"),
    "fasttext_score": ("", "a fastText probability, as DCLM names it"),
}
_SCORE_NAME = re.compile(r"score|prob|quality|perplexity|ppl|rating|toxic", re.I)
_LANGUAGE_SCORE = re.compile(r"(^|[._])(language|lang|lid)_(score|prob|confidence)$", re.I)
_LOWER_IS_BETTER = re.compile(r"perplexity|ppl|toxic|nsfw|dup", re.I)

Values = Mapping[str, Sequence[Any]]


class Score(NamedTuple):
    """`side` is the folder of side files that holds it, if the records do not."""

    name: str
    about: str
    side: str = ""


@dataclass(frozen=True)
class Survey:
    """`groups` describes each field that could be the source. The likeliest of them and of `scores` come first."""

    listing: Listing
    columns: tuple[str, ...] | None
    text: str
    groups: dict[str, str]
    source: str | None
    language: str | None
    partitions: list[str]
    audited: list[str]
    scores: list[Score]
    known: Score | None

    @property
    def language_score(self) -> Score | None:
        return next((score for score in self.scores if _LANGUAGE_SCORE.search(score.name)), None)


def _records(shards: Sequence[Shard]) -> Iterator[dict[str, Any]]:
    for shard in shards[:: max(1, len(shards) // SHARDS_SEEN)]:
        for _, block in islice(read_blocks(shard, Wanted(layout(shard)[0])), 1):
            yield from (record for record in block.records[:RECORDS_SEEN] if isinstance(record, dict))


def _values(records: Sequence[dict[str, Any]]) -> Values:
    """By dotted path. RedPajama on the Hub keeps its nested fields as JSON in a string."""
    values = defaultdict(list)
    for name, value in (leaf for record in records for leaf in leaves(record)):
        values[name].append(value)
        if isinstance(value, str) and value.startswith("{") and name.lower() not in TEXT_NAMES:
            with suppress(orjson.JSONDecodeError):
                for inner, within in leaves(orjson.loads(value), f"{name}."):
                    values[inner].append(within)
    return values


def _chars(value: Any) -> int:
    text = joined(value) if isinstance(value, list) else value
    return len(text) if isinstance(text, str) else 0


def _about(name: str, values: Sequence[Any], flags: bool) -> str | None:
    """The range of a field, if it holds numbers or spans that tell documents apart."""
    try:
        spans = [score for value in values if isinstance(value, list) for _, _, score in value]
        found = (*spans, *(value for value in values if not isinstance(value, list)))
        numbers = {score for score in map(number, found) if score == score}
    except ValueError, TypeError, OverflowError:
        return None
    if spans and flags and are_flags(values):
        return "the share that is flagged; probably keep: below"
    hint = "; probably keep: below" * bool(_LOWER_IS_BETTER.search(name))
    return f"{min(numbers):.3g} to {max(numbers):.3g}{hint}" if len(numbers) > 1 else None


def _scores(values: Values, side: str = "") -> list[Score]:
    about = {name: _about(name, found, SIGNALS not in side + name) for name, found in values.items()}
    return [Score(name, said, side) for name, said in about.items() if said and name.lower() not in ("id", "idx")]


def _side_files(shard: Shard, location: str) -> Iterator[tuple[str, str]]:
    """Each of a shard's side files, after the folder that holds its set. A store is asked only below `location`."""
    parent, documents, below = shard.urls[0].rpartition("/documents/")
    if not documents:
        return
    folder, slash, name = below.rpartition("/")
    twin = re.compile(rf"(.*)/{re.escape(folder + slash + name.partition('.')[0])}\.[^/]*")
    for top in (f"{parent}/{container}" for container in CONTAINERS):
        if top.startswith(location) if "://" in top else os.path.isdir(top):
            matches = (twin.fullmatch(file.url) for file in expand(top).files if file.kind in FORMATS)
            yield from {match[1]: match[0] for match in matches if match}.items()


def _side_scores(shard: Shard, location: str) -> Iterator[Score]:
    for folder, url in _side_files(shard, location):
        values = defaultdict(list)
        with suppress(InputError):  # side files that cannot be read are no choice
            for record in _records(list_shards(ReaderSettings(path=(url,), text_field="id")).shards):
                for found in (record.get(container) for container in CONTAINERS):
                    for name, value in found.items() if isinstance(found, dict) else ():
                        values[name].append(value)
        yield from _scores(values, folder)


def _named(values: Values, names: Sequence[str]) -> list[str]:
    """The fields that end in one of `names` and hold words, in that order."""
    last = {name: name.rpartition(".")[2].lower() for name in values}
    found = (
        name for name in values if last[name] in names and any(isinstance(one, str) and one for one in values[name])
    )
    return sorted(found, key=lambda name: names.index(last[name]))


def _examples(values: Sequence[Any]) -> str:
    counts = Counter(filter(None, map(label, values)))
    shown = (" ".join(value.split())[:40] for value, _ in counts.most_common(VALUES_SHOWN))
    return ", ".join(shown) + ", ..." * (len(counts) > VALUES_SHOWN)


def _rank(score: Score) -> int:
    if _LANGUAGE_SCORE.search(score.name):
        return 2
    return 0 if _SCORE_NAME.search(score.name) else 1 if score.side else 3


def _listing(reading: ReaderSettings) -> tuple[Listing, tuple[str, ...] | None]:
    listing = list_shards(reading)
    tables = [shard for shard in listing.shards if FORMATS[shard.kind] is delimited.read]
    columns = layout(max(tables, key=lambda shard: shard.size))[1] if tables else None
    return list_shards(reading.model_copy(update={"columns": columns})) if columns else listing, columns


def survey(location: str) -> Survey:
    listing, columns = _listing(reading := ReaderSettings.model_validate({"path": location or " "}))
    values = _values(records := list(_records(listing.shards)))
    lengths = {name: sum(map(_chars, found)) for name, found in values.items()}
    if not any(lengths.values()):
        raise InputError(f"found no records with text in {location}")
    text = max(lengths, key=lambda name: (lengths[name] > 0 and name.lower() in TEXT_NAMES, lengths[name]))
    common = {name for name in values if sum(one is not None for one in values[name]) >= COMMON_SHARE * len(records)}

    partitions = defaultdict(list)
    for key, value in (pair for shard in listing.shards for pair in partition_of(shard.name).items()):
        partitions[key].append(value)
    sources, languages = _named(values, SOURCE_NAMES), _named(values, LANGUAGE_NAMES)
    groups = {name: partitions.get(name) or values[name] for name in (*sources, *partitions, *languages[:1])}
    varied = [name for name, found in groups.items() if len(set(map(label, found))) > 1]
    source = next(iter(sources or [name for name in partitions if name in varied and name in common]), None)

    own = _scores({name: found for name, found in values.items() if name != text and name not in groups})
    known = next(
        (
            one._replace(about=f"{entry[1]}, {one.about}")
            for one in own
            if (entry := KNOWN_SCORES.get(one.name)) and {one.name, entry[0] or one.name} <= common
        ),
        None,
    )
    scores = [known if known and one.name == known.name else one for one in own]
    scores += _side_scores(listing.shards[0], reading.path[0])
    scores.sort(key=lambda one: (one is not known, _rank(one)))
    return Survey(
        listing,
        columns,
        text,
        {name: _examples(found) for name, found in groups.items() if name == source or name in varied},
        source,
        next(iter(languages), None),
        list(partitions),
        [name for name in varied if name != source and name in common],
        scores,
        known,
    )
