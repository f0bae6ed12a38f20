"""The one rule for stored answers: each records what it rests on, and holds only while all of that is the same."""

from collections.abc import Iterable
from dataclasses import dataclass

from keepline.files import digest

# What each kind of answer rests on. A trial is known by its own content, and outlives all three.
MAP = ("pool", "target", "trainer")
DECISION = (*MAP, "budget")
SEARCH = ("pool", "trainer", "budget", "search")

_WORDS = {
    "pool": "corpus or filter",
    "budget": "budget",
    "target": "deciding evaluation",
    "trainer": "trainer",
    "search": "set of thresholds or sweep settings",
}


@dataclass(frozen=True)
class Basis:
    """A digest of each thing that an answer can rest on. `target` is None where the config names no evaluation."""

    pool: str
    budget: tuple[int, int]
    target: str | None
    trainer: str
    search: str

    @property
    def question(self) -> str:
        """Names the pool and the budget together."""
        return digest(self.pool, *self.budget)

    def change_from(self, stored: "Basis", parts: Iterable[str]) -> str | None:
        """In words, which of `parts` is not as it was. An evaluation that is merely left out changes nothing."""
        changed = (part for part in parts if getattr(self, part) not in (None, getattr(stored, part)))
        return " and ".join(_WORDS[part] for part in changed) or None
