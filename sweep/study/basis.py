"""The one rule for stored answers: each records what it rests on, and holds only while all of that is the same."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from keepline.errors import InputError
from keepline.files import digest
from keepline.sweep.config.settings import Config
from keepline.sweep.config.trainer_code import own_trainer
from keepline.sweep.evaluations.sets import target_of
from keepline.sweep.method.suite import Evaluation
from keepline.trainers.recipe import TRAINER_VERSION

# What each kind of answer rests on. A trial is known by its own content, and outlives all three.
MAP = ("pool", "target", "trainer")
DECISION = (*MAP, "budget")
SEARCH = ("pool", "trainer", "budget", "search", "top_rung")

_WORDS = {
    "pool": "corpus or filter",
    "budget": "budget",
    "target": "deciding evaluation or table of runs",
    "trainer": "trainer",
    "search": "set of thresholds or sweep settings",
    "top_rung": "size of test model",
}


def _joined(config: Config) -> str:
    if not (runs := config.runs):
        return ""
    content = Path(runs.path).read_bytes().hex() if runs.path and Path(runs.path).is_file() else ""
    return digest(runs.model_dump(mode="json", exclude={"path", "uri"}), content)


@dataclass(frozen=True)
class Basis:
    """A digest of each thing that an answer can rest on. `target` is None where the config names no evaluation."""

    pool: str
    budget: tuple[int, int]
    target: str | None
    trainer: str
    search: str
    top_rung: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, config: Config, pool: str, evaluations: Sequence[Evaluation], proxy_tokenizer: str | None) -> Self:
        budget, trainer, own = config.budget.resolve(), config.trainer, None
        with suppress(InputError):  # a plan needs no trainer, and `run` says that it is missing
            own = own_trainer(config)
        thresholds = [repr(one.thresholds) for one in config.filter.swept]
        # Later settings show only where they are set, so that stored answers still hold.
        sweep = config.sweep.model_dump(mode="json", exclude={"search_again", "backtest_seeds", "hours"})
        sweep |= {
            name: value
            for name, value in (("hours", config.sweep.hours), ("upsample", config.filter.upsample))
            if value
        }
        return cls(
            pool=pool,
            budget=(budget.params, budget.tokens),
            target=target_of(config.eval, [one.key for one in evaluations]) + _joined(config) if evaluations else None,
            trainer=digest(
                trainer.recipe.identity, proxy_tokenizer and Path(proxy_tokenizer).name, own and own.version
            ),
            search=digest(thresholds, config.corpus.dedup, sweep, trainer.params, TRAINER_VERSION),
        )

    @property
    def question(self) -> str:
        """Names the pool and the budget together."""
        return digest(self.pool, *self.budget)

    def change_from(self, stored: Basis, parts: Iterable[str]) -> str | None:
        """In words, which of `parts` is not as it was. An evaluation that is merely left out changes nothing."""
        changed = (part for part in parts if getattr(self, part) not in (None, getattr(stored, part)))
        return " and ".join(_WORDS[part] for part in changed) or None
