"""Every setting of a study. docs/config.md describes them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    model_validator,
)

from keepline.files import to_path
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.scorers import Scorer, kind_of
from keepline.filtering.scorers.column import Column
from keepline.filtering.scorers.ratio import Ratio
from keepline.filtering.scorers.side_file import SideFile
from keepline.filtering.text.tokenizer_files import TokenizerChoice, TokenizerSettings
from keepline.filtering.writers.token_files import TOKEN_FORMATS
from keepline.quantities import Quantity, Share
from keepline.rules import Cut
from keepline.settings import AS_FUNCTION, Location, Locations, Settings, as_list, lowered, shorthand
from keepline.sweep.config.corpus import CorpusSettings
from keepline.sweep.config.frames import Frame
from keepline.sweep.config.runs import JoinedRuns, Names
from keepline.sweep.config.scoring import Direction, ScorerChoice, check_direction
from keepline.sweep.config.thresholds import BySource, OneThreshold, Thresholds, ThresholdsOrAuto
from keepline.sweep.method.budget import RunSettings
from keepline.sweep.method.ladder import SweepSettings
from keepline.trainers.recipe import Recipe
from keepline.user_code import FunctionName

MAX_THRESHOLDS = 200
MOST_REPEATS = 7  # cited: OLMo 3's cap on upsampling
TRIAL_COLUMNS = {
    *("arm", "threshold", "seed", "params", "tokens_trained", "unique_tokens", "epochs", "flops"),
    *("role", "status", "seconds", "trial"),
}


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
        check_direction(self.score, self.keep)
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


def _cap(value: Any) -> Any:
    return MOST_REPEATS if lowered(value) == "auto" or value is True else None if value is False else value


class FilterSettings(SweptFilter):
    upsample: Annotated[Annotated[float, Field(ge=1)] | None, BeforeValidator(_cap)] = None
    before: Annotated[tuple[FixedFilter, ...], BeforeValidator(as_list)] = ()
    compare: Annotated[tuple[SweptFilter, ...], BeforeValidator(as_list)] = ()

    @property
    def swept(self) -> tuple[SweptFilter, ...]:
        return (self, *self.compare)

    def swept_by(self, cut: Cut | None) -> SweptFilter:
        """The one that made `cut`, or the main one for no filter."""
        return next((one for one in self.swept if cut and one.label == cut.scorer), self)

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
    start_token: str | None = None
    end_token: str | None = None
    rewrites: Locations | None = None
    ids_only: bool = False


def _named(value: Any) -> Any:
    if not isinstance(value, dict):
        raise ValueError("give each evaluation a name, as in `eval: {news: data/news.jsonl}`")
    return {str(name): settings for name, settings in value.items() if settings is not None}


class Config(Settings):
    out: Location
    storage: Location | None = None
    corpus: Annotated[CorpusSettings, shorthand("path")]
    budget: RunSettings
    tokenizer: TokenizerChoice = Field(default_factory=TokenizerSettings)
    filter: FilterSettings = Field(default_factory=FilterSettings)
    eval: Annotated[dict[str, Annotated[EvalSettings, shorthand("path")]], BeforeValidator(_named)] = {}
    trainer: Annotated[TrainerSettings, AS_FUNCTION] = Field(default_factory=TrainerSettings)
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
            if (one.per_source or one.exempt) and not self.corpus.has_sources:
                raise ValueError("filter.per_source and filter.exempt need corpus.source_field, or sources by name")
        if self.sweep.curriculum and self.mixes:
            raise ValueError(
                "sweep.curriculum checks a plain threshold; leave it out of a study of sources or other plans"
            )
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
    def mixes(self) -> bool:
        """Whether it has arms that are more than a flat cut."""
        corpus, listed = self.corpus, [one for swept in self.filter.swept for one in swept.thresholds or ()]
        varied = corpus.sources or corpus.weights or corpus.rewrites or self.filter.upsample or self.budget.anneal
        return bool(varied) or any(isinstance(one, BySource) for one in listed)

    def filter_of(self, settings: ScoreSettings, source: str) -> ScoreSettings:
        """`settings` as they apply to one source, which may have a scorer of its own in place of the main one."""
        own = self.corpus.sources.get(source)
        if not own or settings.label != self.filter.label or not (own.score or own.keep):
            return settings
        return settings.model_copy(
            update={"name": settings.label, "score": own.score or settings.score, "keep": own.keep}
        )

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
