"""Every setting of a study. docs/config.md describes them."""

import difflib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from keepline.files import to_path
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.scorers import SCORERS, Scorer, kind_of
from keepline.filtering.scorers.column import Column
from keepline.filtering.scorers.ratio import Ratio
from keepline.filtering.scorers.side_file import SideFile
from keepline.filtering.text.tokenizer_files import TokenizerChoice, TokenizerSettings
from keepline.filtering.writers.token_files import TOKEN_FORMATS
from keepline.quantities import Quantity, Share
from keepline.settings import Location, Locations, Settings, as_list, lowered, shorthand
from keepline.sweep.config.frames import Frame
from keepline.sweep.config.runs import JoinedRuns, Names
from keepline.sweep.config.thresholds import OneThreshold, Thresholds, ThresholdsOrAuto
from keepline.sweep.method.budget import BudgetSettings
from keepline.sweep.method.ladder import SweepSettings
from keepline.trainers.recipe import Recipe
from keepline.user_code import FunctionName

MAX_THRESHOLDS = 200
TRIAL_COLUMNS = {
    *("arm", "threshold", "seed", "params", "tokens_trained", "unique_tokens", "epochs", "flops"),
    *("role", "status", "seconds", "trial"),
}

Dedup = Annotated[Literal["none", "exact", "near", "substring"], BeforeValidator(lowered)]
Direction = Annotated[Literal["below", "above"], BeforeValidator(lowered)]


def _scorer(value: Any, info: ValidationInfo) -> Scorer:
    if isinstance(value, Scorer):
        return value
    if callable(value):
        value = {"python": value}
    if isinstance(value, dict) and len(value) != 1:
        raise ValueError(
            "name one scorer, as in {column: score}; its own settings go inside, as in {fasttext: {model: m}}"
        )
    written, options = next(iter(value.items())) if isinstance(value, dict) else (value, None)
    kind = str(lowered(written))
    if kind not in SCORERS:
        near = difflib.get_close_matches(kind, SCORERS, 1)
        hint = f"did you mean {near[0]}?" if near else f"for a field of the records write {{column: {written}}}"
        raise ValueError(f"{written!r} is not one of {', '.join(SCORERS)}; {hint}")
    if options is not None and not isinstance(options, dict):
        options = {SCORERS[kind].main_setting: options}
    return SCORERS[kind].model_validate(options or {}, context=info.context)


ScorerChoice = Annotated[
    Scorer,
    PlainValidator(_scorer),
    PlainSerializer(lambda scorer, info: {kind_of(scorer): scorer.model_dump(mode=info.mode)}),
]


class CorpusSettings(ReaderSettings):
    dedup: Annotated[tuple[Dedup, ...], BeforeValidator(as_list), Field(min_length=1)] = ("exact",)
    total_tokens: Quantity | None = None
    unique_share: Annotated[Literal["measure"] | Share | None, BeforeValidator(lowered)] = None
    sample: Share | None = None
    seed: int = Field(0, ge=0, lt=2**31)
    pool: Locations | None = None
    downloads: ByteSize = ByteSize(100 * 10**9)

    @property
    def reading(self) -> ReaderSettings:
        return ReaderSettings(**{name: getattr(self, name) for name in ReaderSettings.model_fields})

    @property
    def is_sample(self) -> bool:
        return bool(self.total_tokens or self.pool or (self.sample or 1) < 1)

    @model_validator(mode="after")
    def _describes_its_pool(self) -> Self:
        if self.is_sample and self.unique_share is None:
            raise ValueError(
                "a sample hides the pool's duplicates, so set unique_share: 1 for a deduplicated pool, "
                "the share that you know, or `measure` to hash the whole pool"
            )
        if self.unique_share is not None and not self.is_sample:
            raise ValueError("unique_share describes a larger pool; give total_tokens too, or leave it out")
        if self.unique_share == "measure" and not (self.pool or self.sample):
            raise ValueError("unique_share: measure reads the whole pool; name its files in corpus.pool")
        if self.pool and not self.total_tokens and self.unique_share != "measure":
            raise ValueError("with pool, give its total_tokens, or set unique_share: measure")
        return self


class ScoreSettings(Settings):
    score: ScorerChoice = Field(default_factory=Ratio)
    name: str | None = None
    keep: Direction | None = None
    missing: Annotated[Literal["drop", "keep"], BeforeValidator(lowered)] = "drop"
    per_source: bool = False
    exempt: Names = ()

    @property
    def label(self) -> str:
        if isinstance(self.score, Column):
            return self.name or self.score.field
        return self.name or (self.score.name if isinstance(self.score, SideFile) else kind_of(self.score))

    @property
    def higher_is_better(self) -> bool:
        return (self.keep or self.score.keep) == "above"

    @model_validator(mode="after")
    def _has_direction(self) -> Self:
        if not (self.keep or self.score.keep):
            raise ValueError("say which side to keep: `keep: above` if a higher score is better, else `keep: below`")
        return self


class FixedFilter(ScoreSettings):
    threshold: OneThreshold


class SweptFilter(ScoreSettings):
    thresholds: ThresholdsOrAuto = None

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if len(self.thresholds or ()) > MAX_THRESHOLDS:
            raise ValueError(f"thresholds takes at most {MAX_THRESHOLDS} values")
        return self


class FilterSettings(SweptFilter):
    before: Annotated[tuple[FixedFilter, ...], BeforeValidator(as_list)] = ()
    compare: Annotated[tuple[SweptFilter, ...], BeforeValidator(as_list)] = ()

    @property
    def swept(self) -> tuple[SweptFilter, ...]:
        return (self, *self.compare)

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        named: dict[str, Scorer] = {}
        for one in (*self.swept, *self.before):
            if named.setdefault(one.label, one.score) != one.score or (
                [other.label for other in self.swept].count(one.label) > 1
            ):
                raise ValueError(f"two scorers are both called {one.label!r}; give one a `name`")
        return self


class EvalSettings(Settings):
    path: Locations | None = None
    kind: Literal["text", "completion", "choice", "pairs", "finetune", "reported"] | None = None
    text_field: str = "text"
    train: Locations | None = None
    metric: Literal["bits_per_byte", "accuracy", "matthews"] | None = None
    higher_is_better: bool | None = None
    weight: float | None = Field(None, ge=0)
    limit: Quantity | None = None
    max_loss: Share | None = None

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not self.path and self.kind != "reported":
            raise ValueError("give the path of the held-out data")
        if (self.kind == "reported") != (self.higher_is_better is not None):
            raise ValueError("higher_is_better goes with `kind: reported`, and that kind needs it")
        return self


class TrainerSettings(Settings):
    objective: Annotated[Literal["causal", "mlm"], BeforeValidator(lowered)] = "causal"
    optimizer: Annotated[Literal["muon", "adamw"], BeforeValidator(lowered)] = "muon"
    learning_rate: float | None = Field(None, gt=0)
    weight_decay: float = Field(0.0, ge=0)
    sequence_length: int | None = Field(None, ge=8, le=65_536)
    batch_tokens: Quantity | None = None
    params: Quantity | None = None
    tokenizer: TokenizerChoice | None = None
    keep_models: bool = True
    function: FunctionName | None = None
    command: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    elsewhere: bool = False
    submit: Annotated[tuple[str, ...], Field(min_length=1)] | None = None

    @property
    def recipe(self) -> Recipe:
        batch = round(self.batch_tokens) if self.batch_tokens else None
        return Recipe(
            self.objective, self.optimizer, self.learning_rate, self.weight_decay, self.sequence_length, batch
        )

    @property
    def is_elsewhere(self) -> bool:
        return self.elsewhere or bool(self.submit)

    @property
    def is_custom(self) -> bool:
        return bool(self.function or self.command or self.is_elsewhere)

    @model_validator(mode="after")
    def _one_trainer(self) -> Self:
        if bool(self.function) + bool(self.command) + self.is_elsewhere > 1:
            raise ValueError("give one of function, command, and elsewhere or submit")
        return self


class RaySettings(Settings):
    address: str | None = None
    workers: int | None = Field(None, ge=1)
    cpus_per_trial: int = Field(1, ge=1)
    gpus_per_trial: float | None = Field(None, ge=0, le=1)


class MlflowSettings(Settings):
    uri: str | None = None
    experiment: str = "keepline"


class AuditSettings(Settings):
    documents: int = Field(4000, ge=0, le=200_000)
    fields: Names = ()
    probes: dict[str, Annotated[ReaderSettings, shorthand("path")]] = {}


def _token_format(name: str) -> str:
    if name not in TOKEN_FORMATS:
        raise ValueError(f"{name!r} is not one of {', '.join(TOKEN_FORMATS)}")
    return name


class ExportSettings(Settings):
    path: Location | None = None
    threshold: OneThreshold | None = None
    tiers: Thresholds = ()
    tokens: Annotated[str, BeforeValidator(lowered), AfterValidator(_token_format)] | None = None
    end_token: str | None = None
    ids_only: bool = False


def _named(value: Any) -> Any:
    if not isinstance(value, dict):
        raise ValueError("give each evaluation a name, as in `eval: {news: data/news.jsonl}`")
    return {str(name): settings for name, settings in value.items() if settings is not None}


def _trainer(value: Any) -> Any:
    return {"function": value} if callable(value) else value


class Config(Settings):
    out: Location
    storage: Location | None = None
    corpus: Annotated[CorpusSettings, shorthand("path")]
    budget: BudgetSettings
    tokenizer: TokenizerChoice = Field(default_factory=TokenizerSettings)
    filter: FilterSettings = Field(default_factory=FilterSettings)
    eval: Annotated[dict[str, Annotated[EvalSettings, shorthand("path")]], BeforeValidator(_named)] = {}
    trainer: Annotated[TrainerSettings, BeforeValidator(_trainer)] = Field(default_factory=TrainerSettings)
    sweep: SweepSettings = Field(default_factory=SweepSettings)
    ray: RaySettings = Field(default_factory=RaySettings)
    mlflow: MlflowSettings = Field(default_factory=MlflowSettings)
    runs: Annotated[JoinedRuns, shorthand("path")] | None = None
    audit: AuditSettings = Field(default_factory=AuditSettings)
    export: ExportSettings = Field(default_factory=ExportSettings)

    # Where relative paths started; a trainer's command runs there.
    _base: str = ""
    _frames: dict[str, Frame] = {}

    @model_validator(mode="after")
    def _consistent(self, info: ValidationInfo) -> Self:
        self._base = self._base or (info.context or {}).get("base", "")
        self._frames = self._frames or (info.context or {}).get("frames", {})
        if "://" in self.out:
            raise ValueError(
                "out is a folder on this machine; give the URL as `storage` to keep tables and tiers there"
            )
        for one in (*self.filter.swept, *self.filter.before):
            if (one.per_source or one.exempt) and not self.corpus.source_field:
                raise ValueError("filter.per_source and filter.exempt need corpus.source_field")
        for name, evaluation in self.eval.items():
            if name in TRIAL_COLUMNS:
                raise ValueError(f"eval.{name}: that name is a column of trials.csv; choose another")
            if evaluation.kind == "reported" and not self.trainer.is_custom:
                raise ValueError(f"eval.{name}: a reported metric comes from a trainer of your own")
        weights = [evaluation.weight for evaluation in self.eval.values() if evaluation.weight is not None]
        if weights and not any(weights) and len(weights) == len(self.eval):
            raise ValueError("every eval weight is 0; at least one evaluation must decide")
        return self

    @property
    def storage_root(self) -> Path:
        """Where all that workers read and write is kept."""
        return to_path(self.storage or self.out)

    @property
    def given(self) -> dict[str, Any]:
        """The settings that the user gave."""
        return self.model_dump(mode="json", exclude_unset=True)

    @property
    def evaluation_paths(self) -> list[str]:
        return [path for one in self.eval.values() for path in (*(one.path or ()), *(one.train or ()))]

    @property
    def base(self) -> str:
        return self._base

    @property
    def frames(self) -> dict[str, Frame]:
        """The data that was given in memory, by the folder below `storage_root` from which it is read."""
        return self._frames
