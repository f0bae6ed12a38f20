"""GLUE's own files: a folder with tab-separated `train` and `dev` splits, some of them without a header."""

from pathlib import Path
from typing import Any

from keepline.errors import InputError
from keepline.filtering.formats.base import open_text

LABEL_NAMES = ("label", "quality", "gold_label", "is_duplicate")
SENTENCE_NAMES = ("sentence", "question", "sentence1", "sentence2", "question1", "question2", "#1 string", "#2 string")
# By number of columns: the label's, then the sentences'. CoLA has four and MRPC five.
HEADERLESS = {4: (1, [3]), 5: (0, [3, 4])}


def example(sentences: list[str], label: Any) -> dict[str, Any]:
    return {"sentences": [sentence.strip() for sentence in sentences], "label": str(label).strip().lower()}


def split_files(folder: str) -> tuple[Path, Path] | None:
    files = {file.name.lower().removeprefix("in_domain_"): file for file in Path(folder).iterdir()}
    return (files["train.tsv"], files["dev.tsv"]) if {"train.tsv", "dev.tsv"} <= files.keys() else None


def read(path: Path) -> list[dict[str, Any]]:
    with open_text(str(path)) as file:
        # Quotes in these files are part of the text, so they are not CSV.
        rows = [(number, line.rstrip("\r\n").split("\t")) for number, line in enumerate(file, 1) if line.strip()]
    first = [cell.strip().lower() for cell in rows[0][1]] if rows else []
    labels = [index for index, name in enumerate(first) if name in LABEL_NAMES]
    sentences = [index for index, name in enumerate(first) if name in SENTENCE_NAMES]
    if labels and sentences:
        label, rows = labels[-1], rows[1:]
    elif len(first) in HEADERLESS:
        label, sentences = HEADERLESS[len(first)]
    else:
        raise InputError(f"{path}: the first line should name the columns, such as sentence and label, between tabs")
    for number, cells in rows:
        if len(cells) <= max(label, *sentences):
            raise InputError(f"{path}, line {number}: {len(cells)} cells where {len(first)} are expected")
    return [example([cells[index] for index in sentences], cells[label]) for _, cells in rows]
