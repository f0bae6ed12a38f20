"""A score that is pure noise: the control that shows whether a real score does anything."""

from typing import ClassVar

import xxhash

from keepline.filtering.scorers.base import TextScorer


class Noise(TextScorer):
    keep: ClassVar[str | None] = "below"
    main_setting: ClassVar[str] = "seed"

    seed: int = 0

    def score_texts(self, texts: list[str]) -> list[float]:
        salt = f"noise {self.seed} ".encode()
        return [xxhash.xxh3_64_intdigest(salt + text.encode()) / 2**64 for text in texts]
