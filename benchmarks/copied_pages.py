"""A pool in which the best-scored pages come in near-copies, in clusters of heavy-tailed sizes."""

import json
import random
from pathlib import Path

from stop_words import score

# Shares of the text: what is copied, and what its copies come to.
ORIGINALS, COPIES = 0.055, 0.37
FEWEST, MOST, TAIL = 3, 60, 1.5
WORDS_PER_EDIT = 500
FILES = 40


def near_copy(text: str, generator: random.Random) -> str:
    """With a number of its own at the end, and in place of an occasional word."""
    words = [*text.split(" "), str(generator.getrandbits(30))]
    for place in generator.sample(range(len(words)), len(words) // WORDS_PER_EDIT):
        words[place] = str(generator.getrandbits(16))
    return " ".join(words)


def write_pool(lines: list[bytes], folder: Path) -> float:
    """About as much text as `lines` hold. Returns the score that only the copied pages reach."""
    generator = random.Random(0)
    pages = sorted(dict.fromkeys(json.loads(line)["text"] for line in lines), key=score, reverse=True)
    total, made = sum(map(len, pages)), []
    while sum(map(len, made)) < COPIES * total:
        # A very long page would be most of the copies by itself.
        if len(page := pages.pop(0)) < 30_000:
            made += [near_copy(page, generator) for _ in range(min(MOST, int(FEWEST * generator.paretovariate(TAIL))))]
    threshold = round((score(page) + score(pages[0])) / 2, 4) - 0.001
    rest = [page for page in pages if score(page) < threshold]
    made += generator.sample(rest, round(len(rest) * (1 - COPIES) / (1 - ORIGINALS)))
    generator.shuffle(made)
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(FILES):
        (folder / f"{index}.jsonl").write_text("".join(json.dumps({"text": one}) + "\n" for one in made[index::FILES]))
    return round(threshold, 4)
