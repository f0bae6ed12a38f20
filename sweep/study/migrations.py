"""How a study of format 1 becomes one of format 2. Each step can be repeated, so an interrupted upgrade goes on."""

import csv
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter

from keepline.errors import Damaged
from keepline.files import digest, read_json, remove, write_json
from keepline.filtering.dedup.item_index import Guarded
from keepline.filtering.formats.base import MAX_RECORD_CHARS
from keepline.filtering.readers.shards import list_shards
from keepline.filtering.tables.yields import Yield
from keepline.filtering.writers import export_folder
from keepline.rules import Rule
from keepline.settings import is_hub_dataset
from keepline.snapshots import Snapshot
from keepline.sweep.config.loading import as_yaml, public
from keepline.sweep.config.settings import Config, EvalSettings
from keepline.sweep.evaluations.sets import guarded_of, load_evaluation, target_of
from keepline.sweep.method.budget import BudgetSettings
from keepline.sweep.method.trials import DECIDING_ROLES
from keepline.sweep.study.answer_migrations import upgrade_answers
from keepline.sweep.study.basis import Basis
from keepline.sweep.study.hub_migrations import keep_draw
from keepline.sweep.study.trial_store import StoredTrial

_PATHS = ("path", "pool", "model", "sentencepiece", "function", "name")
# A default that format 1 did not have.
_NEW = ("spans", "auto")


@dataclass(frozen=True)
class Present:
    """What a stored sweep is held against. `count` gives a rule's yield by shard, evaluation overlap and all."""

    basis: Basis
    config: Config
    count: Callable[[Sequence[Rule]], Sequence[Sequence[Yield]]]


def guarded_sets(storage: Path, config: Config) -> list[Guarded]:
    """Format 1 froze only hashes, made another way. The items that its trials were asked give the text back."""
    if not (files := list(storage.glob("cache/evaluations/*.json"))) and not any(storage.glob("overlap/*.npz")):
        return []
    named = {
        one.key: guarded_of(one.items, one.documents)
        for one in map(load_evaluation, config.eval, config.eval.values(), strict=True)
        if one.items
    }
    sets = [named[file.stem] for file in files if file.stem in named] if files else list(named.values())
    for file in files:
        with suppress(Damaged):
            if file.stem not in named and (items := read_json(file)["items"]):
                sets.append(guarded_of(items))
    return sets


def _trial_keys(trials: Sequence[Mapping[str, Any]], table: Path) -> list[str]:
    """Only trials.csv named the trials' folders. It has one row where two trials came down to one run."""
    with suppress(OSError, KeyError, ValueError), table.open(encoding="utf-8-sig", newline="") as file:
        rows, keys = list(csv.DictReader(file)), []
        for trial in trials:
            own = trial["arm"]["id"], str(trial["seed"]), str(trial["rung"]["params"])
            alike = [row for row in rows if (row["arm"], row["seed"], row["params"]) == own]
            alike = [row for row in alike if row["role"] == trial["role"]] or alike
            keys.append(min(alike, key=lambda row: abs(float(row["epochs"]) - max(1, trial["epochs"])))["trial"])
        return keys
    return []


def upgrade_results(out: Path, storage: Path, study: str, guarded: Sequence[str]) -> list[str]:
    export_folder.name_owner(storage / "export", study)
    with suppress(FileNotFoundError, Damaged):
        if "keys" not in (sweep := read_json(out / "sweep.json")):
            sweep |= {"keys": _trial_keys(sweep["trials"], out / "trials.csv"), "removed": guarded}
            sweep["origin"]["config"] = as_yaml(yaml.safe_load(sweep["origin"]["config"]))
            write_json(out / "sweep.json", sweep)
        upgrade_answers(out, storage, sweep)
    return ["Its trials and its decision are kept; `keepline run` adds the forecast, and trains nothing."] * (
        out / "decision.json"
    ).exists()


def keep_classifiers(out: Path, storage: Path) -> None:
    """A classifier that read documents whole goes on doing so: its card gives it passages of any length."""
    asked = (out / "sweep.json").exists() and b"whole_documents: true" in (out / "sweep.json").read_bytes()
    for weights in storage.glob("classifiers/*.npy"):
        if "-" not in weights.stem and (asked or not weights.with_stem(f"{weights.stem}-passages").exists()):
            write_json(weights.with_suffix(".json"), {"weights": weights.name, "passage_chars": MAX_RECORD_CHARS})


def upgrade_storage(storage: Path, config: Config) -> list[str]:
    """Drop the tables and counts that format 1 could get wrong. They come back under the same names."""
    if all(map(is_hub_dataset, config.corpus.locations)):
        keep_draw(storage, config)
    unigram = any(b'"Unigram"' in file.read_bytes() for file in storage.glob("tokenizers/*.json"))
    misread = config.corpus.skip_bad_records or any(
        one.kind == ".tsv" for one in list_shards(config.corpus.reading).shards
    )
    patterns = ["*"] if unigram or misread else ["column-*", "side_file-*"]
    tables = [folder for pattern in patterns for folder in storage.glob(f"scores/{pattern}")]
    caches = [storage / "cache" / name for name in ("duplicates", "histograms", "overlap", "profiles", "yields")]
    for folder in (*tables, *caches):
        remove(folder)
    for note in [note for note in storage.glob("cache/notes/*") if not note.suffix]:
        text = note.read_text(encoding="utf-8")
        with suppress(ValueError):
            write_json(note.with_suffix(".json"), {"": text} if text.endswith(".json") else json.loads(text))
        note.unlink()
    kinds = " and ".join(sorted({folder.name.partition("-")[0] for folder in tables}))
    return [f"Duplicates, evaluation overlap{f' and the {kinds} scores' * bool(kinds)} are worked out again."]


def _placeless(value: Any, key: str = "") -> Any:
    """Settings without their paths, since a study may have moved."""
    if isinstance(value, dict):
        return {name: _placeless(item, name) for name, item in value.items() if item and (name, item) != _NEW}
    if isinstance(value, list):
        return [_placeless(item, key) for item in value]
    return "" if key in _PATHS and isinstance(value, str) and value.startswith("/") else value


def _same_counts(
    arms: Sequence[Mapping[str, Any]], count: Callable[[Sequence[Rule]], Sequence[Sequence[Yield]]]
) -> bool:
    """Another of two near copies may stay now, so those counts may move a little."""
    rules = [TypeAdapter(Rule).validate_python(arm["rule"]) for arm in arms]
    return all(
        abs(found.tokens - arm["sample_tokens"]) <= 0.01 * found.tokens * (rule.dedup in ("near", "substring"))
        for arm, rule, found in zip(arms, rules, (sum(parts, Yield()) for parts in count(rules)), strict=True)
    )


def _same_code(keys: Sequence[str], storage: Path, config: Config) -> bool:
    """Whether the user's trainer is as it was, by the digest of format 1, which did not follow imports."""
    if isinstance(config.trainer.function, Snapshot):
        return False
    if config.trainer.function:
        module, _, name = config.trainer.function.rpartition(":")
        spec = None if module.endswith(".py") else find_spec(module)
        version = digest(name, Path(spec and spec.origin or module).read_bytes().hex())
    elif command := config.trainer.command:
        files = [Path(config.base, word) for word in command if word.endswith((".py", ".sh", ".yaml", ".yml", ".toml"))]
        version = digest(command, [file.read_bytes().hex() for file in files if file.is_file()])
    else:
        return True
    records = (StoredTrial(storage, key).read() for key in keys[:1])
    return all(record.determinants["trainer"] == version for record in records if record)


def basis_of(sweep: Mapping[str, Any], storage: Path, now: Present) -> dict[str, Any]:
    """Format 1 kept one digest and the config. From them, each part is either the present one or unlike any."""
    then, given = yaml.safe_load(sweep["origin"]["config"]), public(now.config.given)
    raced = [trial for trial in sweep["trials"] if trial["role"] in DECIDING_ROLES]
    top = max((trial["rung"]["params"], trial["rung"]["tokens"]) for trial in raced)

    def same(section: str, *keys: str, but: Sequence[str] = ()) -> bool:
        old, new = (
            {key: value for key, value in one.get(section, {}).items() if key in (keys or [key]) and key not in but}
            for one in (then, given)
        )
        return bool(_placeless(old) == _placeless(new))

    budget = BudgetSettings.model_validate(then["budget"]).resolve()
    # Remote files, partitions and Hub models are known by other marks now, so there the counts have to tell.
    pool = sweep["question"] == digest(now.basis.pool, budget.params, budget.tokens) or (
        same("corpus", but=["downloads"])
        and same("filter", but=["thresholds"])
        and _same_counts([trial["arm"] for trial in raced], now.count)
    )
    trainer = same("trainer", but=["params", "keep_models"]) and _same_code(sweep["keys"], storage, now.config)
    search = same("filter", "thresholds", "compare") and same("corpus", "dedup") and same("trainer", "params")
    search &= same("sweep", but=["search_again", "backtest_seeds"])
    evaluations = {name: EvalSettings.model_validate(one) for name, one in then["eval"].items()}
    return asdict(now.basis) | {
        "pool": now.basis.pool * pool,
        "budget": (budget.params, budget.tokens),
        "target": target_of(evaluations, sweep["evaluations"]),
        "trainer": now.basis.trainer * trainer,
        "search": now.basis.search * search,
        "top_rung": top,
    }
