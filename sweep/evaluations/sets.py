"""Evaluation sets: read from the user's files or the Hub into items of plain text."""

import os
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from keepline.errors import InputError
from keepline.files import digest
from keepline.filtering.dedup.item_index import Guarded
from keepline.filtering.formats.base import Broken, Shard, Wanted
from keepline.filtering.readers.documents import read_blocks, read_documents
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.readers.shards import list_shards
from keepline.filtering.records.fields import ABSENT, lookup
from keepline.sweep.config.settings import EvalSettings
from keepline.sweep.evaluations import glue
from keepline.sweep.method.suite import Evaluation, Item

PASSAGE_CHARS = 1000
MAX_CHARS = 500_000_000
# Measured on web pages: a passage that many pages share is nearly always made of shorter lines, or shorter itself.
PROSE_CHARS, PROSE_LINE_CHARS = 700, 55
METRICS = {
    "text": ("bits_per_byte",),
    "completion": ("bits_per_byte", "accuracy"),
    "choice": ("bits_per_byte", "accuracy"),
    "pairs": ("accuracy", "bits_per_byte"),
    "finetune": ("accuracy", "matthews"),
}
_LABEL = re.compile(r"^[ \t]*\w{1,20}:(?!\S)", re.M)
_PASSAGE = re.compile(
    rf".{{1,{PASSAGE_CHARS}}}\Z|.{{{PASSAGE_CHARS // 2},{PASSAGE_CHARS}}}(?=\s)|.{{{PASSAGE_CHARS}}}", re.S
)


def own_words(item: Item) -> list[str]:
    """An item's stretches of text, without the labels of a prompt, such as `Question:`."""
    if "answers" in item:
        return [*filter(str.strip, _LABEL.split(item["context"])), item["answers"][item["right"]]]
    return [item["text"]] if "text" in item else list(item["sentences"])


def _is_prose(passage: str) -> bool:
    lines = sum(bool(line.strip()) for line in passage.splitlines())
    return len(passage) > max(PROSE_CHARS, PROSE_LINE_CHARS * lines)


def guarded_of(items: Sequence[Item], documents: Sequence[str] = ()) -> Guarded:
    """What to keep out of training. Held-out text counts by the document, and by each passage that is no menu."""
    if documents:
        return Guarded(sorted({*documents, *filter(_is_prose, (item["text"] for item in items))}))
    wholes, parts = set[str](), set[str]()
    for pieces in map(own_words, items):
        wholes.add(whole := " ".join(pieces))
        for piece in pieces:
            (wholes if 2 * len(piece) > len(whole) else parts).add(piece)
    return Guarded(sorted(wholes), sorted(parts - wholes))


def _question(context: str, answers: list[str], right: Any) -> Item:
    """As in lm-evaluation-harness, the space between a context and its answer belongs to the answer."""
    stem = context.rstrip()
    gap = context[len(stem) :] or " "
    if not 0 <= int(right) < len(answers) or not all(answer.strip() for answer in answers):
        raise ValueError("the right answer is not among the choices, or a choice is empty")
    return {"context": stem, "answers": [gap * bool(stem) + answer.lstrip() for answer in answers], "right": int(right)}


def _arc(question: str, choices: dict[str, list[str]], key: str) -> Item:
    return _question(f"Question: {question}\nAnswer:", choices["text"], choices["label"].index(key))


def _example(*values: Any) -> Item:
    return glue.example(list(values[:-1]), values[-1])


# GLUE's fields on the Hub. Pairs come first, since QNLI's has a `sentence` too.
SENTENCE_FIELDS = (
    ("question", "sentence"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("sentence",),
)
# The fields that mark each published layout, its kind, and how its values become an item.
LAYOUTS: tuple[tuple[tuple[str, ...], str, Callable[..., Item]], ...] = (
    (("context", "continuation"), "completion", lambda context, answer: _question(context, [answer], 0)),
    (("query", "choices", "gold"), "choice", _question),
    (("question", "choices", "answerKey"), "choice", _arc),
    (
        ("goal", "sol1", "sol2", "label"),
        "choice",
        lambda goal, a, b, right: _question(f"Question: {goal}\nAnswer:", [a, b], right),
    ),
    (("sentence_good", "sentence_bad"), "pairs", lambda good, bad: _question("", [good, bad], 0)),
    *(((*fields, "label"), "finetune", _example) for fields in SENTENCE_FIELDS),
    # LAMBADA on the Hub is whole passages, whose last word is the answer.
    (("text",), "completion", lambda text: _question(text.rpartition(" ")[0], [text.rpartition(" ")[2]], 0)),
)


def _records(shards: tuple[Shard, ...], column: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for shard in shards:
        for _, block in read_blocks(shard, Wanted(column)):
            for record, place in zip(block.records, block.places, strict=True):
                if isinstance(record, Broken):
                    raise InputError(f"{shard.name}, {block.unit} {place}: {record.reason}")
                yield f"{shard.name}, {block.unit} {place}", record


def _shards(paths: tuple[str, ...], column: str) -> tuple[Shard, ...]:
    return list_shards(ReaderSettings(path=paths, text_field=column)).shards


def _structured(paths: tuple[str, ...], kind: str | None) -> tuple[str, list[Item]]:
    column = {"pairs": "sentence_good", "finetune": "label", "completion": "context"}.get(kind or "", "query")
    items = []
    for place, record in _records(_shards(paths, column), column):
        fitting = (
            (found, make, values)
            for fields, found, make in LAYOUTS
            if kind in (None, found) and ABSENT not in (values := [lookup(record, field) for field in fields])
        )
        if not (layout := next(fitting, None)):
            known = "; ".join(" + ".join(fields) for fields, found, _ in LAYOUTS if kind in (None, found))
            raise InputError(f"{place}: set text_field to one of {', '.join(record)}, or use the fields {known}")
        kind, make, values = layout
        try:
            items.append(make(*values))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"{place}: not a usable {kind} item ({error})") from None
    return kind or "text", items


def read_texts(reading: ReaderSettings) -> list[str]:
    texts: list[str] = []
    chars = 0
    for shard in list_shards(reading).shards:
        for batch in read_documents(shard, reading, ()):
            texts += filter(str.strip, batch.texts)
            chars += sum(map(len, batch.texts))
            if chars > MAX_CHARS:
                raise InputError(f"{', '.join(reading.path)} is over {MAX_CHARS:,} characters; name a part of it")
    return texts


def _is_text(settings: EvalSettings, paths: tuple[str, ...]) -> bool:
    if settings.kind or settings.train:
        return settings.kind == "text"
    reading = ReaderSettings(path=paths, text_field=settings.text_field)
    first = next((batch for shard in list_shards(reading).shards for batch in read_documents(shard, reading)), None)
    return first is None or any(lookup(record, settings.text_field) is not ABSENT for record in first.records)


def _shuffled(items: list[Item]) -> tuple[Item, ...]:
    """An order that depends on the items alone, not on how their files were split or sorted."""
    ordered = sorted(items, key=digest)
    random.Random(0).shuffle(ordered)
    return tuple(ordered)


def _read(settings: EvalSettings, paths: tuple[str, ...]) -> tuple[str, list[Item], list[Item], list[str]]:
    """The kind, the items, those to fine-tune on, and the documents of held-out text."""
    train: list[Item] = []
    if os.path.isdir(paths[0]) and (files := glue.split_files(paths[0])):
        kind, (train, items) = "finetune", map(glue.read, files)
    elif _is_text(settings, paths):
        texts = read_texts(ReaderSettings(path=paths, text_field=settings.text_field))
        return "text", [{"text": passage} for text in texts for passage in _PASSAGE.findall(text)], [], texts
    else:
        kind, items = _structured(paths, "finetune" if settings.train else settings.kind)
        train = _structured(settings.train, kind)[1] if settings.train else []
    return kind, items, train, []


def load_evaluation(name: str, settings: EvalSettings) -> Evaluation:
    if settings.kind == "reported" or not settings.path:
        higher = bool(settings.higher_is_better)
        return Evaluation(name, "reported", "reported", higher, key=digest(name), max_loss=settings.max_loss)
    try:
        kind, items, train, documents = _read(settings, settings.path)
        if not items:
            raise InputError(f"{', '.join(settings.path)} holds nothing to evaluate on")
        if kind == "finetune" and not train:
            raise InputError("fine-tuning needs examples to learn from; set `train`")
        if settings.metric not in (None, *METRICS[kind]):
            raise InputError(f"a {kind} evaluation's metric is one of: {', '.join(METRICS[kind])}")
    except InputError as error:
        raise InputError(f"eval.{name}: {error}") from None
    metric, limit = settings.metric or METRICS[kind][0], settings.limit and max(1, round(settings.limit))
    ordered = _shuffled(items), _shuffled(train), tuple(sorted(documents))
    return Evaluation(
        name,
        kind,
        metric,
        metric != "bits_per_byte",
        *ordered,
        int(limit) if limit else None,
        digest(kind, *ordered[:2]),
        settings.max_loss,
    )


def weights_of(settings: Mapping[str, EvalSettings]) -> dict[str, float]:
    """The first evaluation decides unless weights are given; one without a weight is only watched."""
    weights = {name: one.weight or 0.0 for name, one in settings.items()}
    if not any(weights.values()):
        weights[next(name for name, one in settings.items() if one.weight is None)] = 1.0
    return weights


def target_of(settings: Mapping[str, EvalSettings], keys: Sequence[str]) -> str:
    """A digest of all that the deciding evaluations ask. `keys` stand for their content, in order."""
    weights = weights_of(settings)
    return digest(
        sorted(
            repr((key, one.metric, one.higher_is_better, one.limit, weights[name] / sum(weights.values())))
            + str(one.max_loss or "")
            for (name, one), key in zip(settings.items(), keys, strict=True)
            if weights[name] or one.max_loss
        )
    )
