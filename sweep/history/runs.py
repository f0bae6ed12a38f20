"""From a table's rows to runs, with the reason for each row that cannot be used."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from keepline.errors import InputError
from keepline.filtering.records.fields import number
from keepline.quantities import parse_quantity, parse_share
from keepline.sweep.config.runs import TableSettings
from keepline.sweep.history.tables import Table, plain
from keepline.sweep.method.arms import NO_FILTER

# What a column means, and the names that it goes by unless `columns` gives another.
COLUMNS = {
    "params": ("params", "parameters", "n_params"),
    "tokens": ("tokens", "tokens_trained", "train_tokens"),
    "unique_tokens": ("unique_tokens",),
    "threshold": ("threshold",),
    "yield": ("yield", "share", "share_kept", "top_fraction"),
    "arm": ("arm",),
    "seed": ("seed",),
    "family": ("family", "corpus", "keepline.study"),
}
# Runs are compared only where these are equal, unless `same` names others.
HYPERPARAMETERS = ("model", "optimizer", "lr", "learning_rate", "wd", "weight_decay", "batch", "batch_size")
NO_THRESHOLD = ("", "none", "null", "nan", "no filter", "no-filter")
UNFINISHED = ("failed", "killed", "crashed", "running", "scheduled", "diverged")
SUMMARIES = ("total", "totals", "subtotal", "grand total")
# keepline's own optional checks change the recipe or the filter.
CHECKS = ("control", "curriculum", "weight decay")


@dataclass(frozen=True)
class Run:
    """`threshold` is None for no filter. `pool` is its arm's U, where the table knows it apart from the run's own.

    A run that `confirms` is one of keepline's own, trained to check a pick.
    """

    threshold: float | None
    share: float | None
    params: float
    tokens: float
    unique_tokens: float
    seed: str | None
    value: float
    label: str = ""
    settings: tuple[str, ...] = ()
    family: str = ""
    pool: float | None = None
    place: str = ""
    confirms: bool = False

    @property
    def arm(self) -> str:
        if self.share == 1 and self.threshold is None:
            return NO_FILTER
        if self.label or self.threshold is not None:
            return self.label or f"threshold {self.threshold:g}"
        return f"top {100 * self.share:.4g}%" if self.share else NO_FILTER


@dataclass
class Unused:
    """The places of the rows that were left out, by reason."""

    places: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def sentences(self) -> list[str]:
        return [
            f"{len(own):,} run{'s' * (len(own) > 1)} left out ({', '.join(own[:4])}{', ...' * (len(own) > 4)}): {why}."
            for why, own in self.places.items()
        ]


def _names(table: Table, settings: TableSettings) -> dict[str, str]:
    """The table's column for each meaning that it has."""
    columns, given = table.columns, {meaning: plain(name) for meaning, name in settings.columns.items()}
    has = f"it has {', '.join(columns[:40])}"
    for name in (*given.values(), *map(plain, (settings.metric, *settings.where, *(settings.same or ())))):
        if name not in columns:
            raise InputError(f"{table.name} has no column called {name!r}; {has}")
    found = {meaning: name for meaning, names in COLUMNS.items() for name in reversed(names) if name in columns} | given
    for needed in (("params",), ("tokens",), ("threshold", "yield", "arm")):
        if not found.keys() & needed:
            mend = f"name yours with columns.{needed[0]}=NAME"
            raise InputError(f"{table.name} needs a column called {' or '.join(needed)}; {has}. Or {mend}")
    return found


def _same_cell(cell: str) -> str:
    try:
        return repr(float(cell))
    except ValueError:
        return cell.casefold()


def _run(cells: Mapping[str, str], names: Mapping[str, str], same: Sequence[str], settings: TableSettings) -> Run | str:
    """The run, or why the row is left out."""
    own = {meaning: cells.get(names.get(meaning, ""), "") for meaning in COLUMNS}
    if any(
        _same_cell(cells.get(plain(name), "")) not in map(_same_cell, kept) for name, kept in settings.where.items()
    ):
        return "not selected by `where`"
    if (cells.get("status") or cells.get("state", "")).lower() in UNFINISHED:
        return "not finished"
    if any(cell.lower().rstrip(":") in SUMMARIES for cell in cells.values()):
        return "a spreadsheet's summary row"
    if cells.get("role") in CHECKS:
        return "one of keepline's optional checks"
    if not math.isfinite(value := number(cells.get(plain(settings.metric), ""))):
        return f"no finite {settings.metric}"
    if not (own["params"] and own["tokens"]):
        return "no params or tokens"
    share = parse_share(own["yield"].replace(",", ".")) if own["yield"] else settings.yields.get(own["arm"])
    threshold = None if own["threshold"].lower() in NO_THRESHOLD else number(own["threshold"])
    if threshold is not None and not math.isfinite(threshold):
        raise ValueError(f"the threshold is {own['threshold']!r}; give a number, or leave it empty for no filter")
    label = own["arm"] * (own["arm"].lower() not in NO_THRESHOLD)
    if share is None and threshold is None and (label or not names.keys() & {"threshold", "arm"}):
        return "no yield; `yields` gives one to a cut by name" if label else "no yield"
    unique = parse_quantity(own["unique_tokens"]) if own["unique_tokens"] else 0.0
    pool = parse_quantity(cells["unique_yield"]) if cells.get("unique_yield") else None
    sizes, alike = (
        (parse_quantity(own["params"]), parse_quantity(own["tokens"])),
        [cells.get(name, "") for name in same],
    )
    seed, share = (
        _same_cell(own["seed"]) or None,
        1.0 if "arm" in names and not (label or threshold or share) else share,
    )
    return Run(threshold, share, *sizes, unique, seed, value, label, tuple(map(_same_cell, alike)), own["family"], pool)


def _of_one_family(runs: Sequence[Run], settings: TableSettings, unused: Unused) -> Iterator[Run]:
    """A family is a pool and a scorer, as in `web/edu`. The unfiltered runs of a pool serve each of its families."""
    families = list(dict.fromkeys(run.family for run in runs if run.arm != NO_FILTER))
    chosen = settings.family or next(iter(families), "")
    if (chosen not in families) if settings.family else families[1:]:
        raise InputError(f"runs of different families are never compared; give family= as one of {', '.join(families)}")
    for run in runs:
        if run.family != chosen and (
            run.arm != NO_FILTER or run.family.split("/")[0] not in ("", chosen.split("/")[0])
        ):
            unused.places["of another family"].append(run.place)
        else:
            yield run


def _with_unique_tokens(runs: Sequence[Run], pool_tokens: float | None, table: Table) -> list[Run]:
    """A run without any had its yield of the pool, whose size the other runs may tell."""
    pools = [run.unique_tokens / run.share for run in runs if run.unique_tokens and run.share]
    pool = pool_tokens or (statistics.median(pools) if pools else 0)
    for run in runs:
        if not (run.unique_tokens or (pool and (run.share or run.arm == NO_FILTER))):
            mend = "add them, or give a yield column and pool_tokens=SIZE"
            raise InputError(f"{table.name}, {run.place}: it has no unique_tokens; {mend}")
    return [replace(run, unique_tokens=run.unique_tokens or (run.share or 1) * pool) for run in runs]


def runs_in(table: Table, settings: TableSettings, unused: Unused) -> list[Run]:
    names, runs = _names(table, settings), []
    usual = [name for name in HYPERPARAMETERS if name not in names.values()]
    same = usual if settings.same is None else list(map(plain, settings.same))
    for place, cells in table.rows:
        try:
            run = _run(cells, names, same, settings)
        except ValueError as error:
            raise InputError(f"{table.name}, {place}: {error}") from None
        if isinstance(run, str):
            unused.places[run].append(place)
        else:
            runs.append(replace(run, place=place, confirms=cells.get("role") == "confirm"))
    if len(runs := list(_of_one_family(runs, settings, unused))) < 2:
        reasons = " ".join(unused.sentences())
        raise InputError(
            f"{table.name} holds fewer than two usable runs with a value for {settings.metric!r}. {reasons}"
        )
    return _with_unique_tokens(runs, settings.pool_tokens, table)
