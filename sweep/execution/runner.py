"""Turns the trials that the search asks for into token files, jobs and records."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from keepline.errors import InputError, TrialsFailed, TrialsPending
from keepline.files import digest, remove, write_json
from keepline.filtering.study_tokenizers import frozen_tokenizer
from keepline.filtering.tables.yields import Yield
from keepline.filtering.text.tokenizer_files import TokenizerSettings, shrink
from keepline.filtering.workspace import Workspace
from keepline.filtering.writers.staging import StagingOrder, stage
from keepline.quantities import short
from keepline.rules import Portion, Tier
from keepline.sweep.config.settings import Config
from keepline.sweep.config.trainer_code import own_trainer
from keepline.sweep.execution.jobs import STAGED, EvaluationSpec, Job, Launcher, Supply, waves
from keepline.sweep.execution.progress import Progress
from keepline.sweep.method.ladder import Rung
from keepline.sweep.method.suite import Evaluation
from keepline.sweep.method.trials import Draw, Result, Trial, staged_share
from keepline.sweep.planning.candidates import Candidates
from keepline.trainers.stream import token_dtype

# Another vocabulary can leave an arm a little short. The trial then takes all of it.
SHORTFALL = 0.9
MORE_TEXT = "Give a larger sample, lower sweep.flops, or list looser filter.thresholds"


class StudyRunner:
    """`after_round` gets all results so far."""

    def __init__(
        self,
        config: Config,
        workspace: Workspace,
        candidates: Candidates,
        evaluations: Sequence[Evaluation],
        launcher: Launcher,
        progress: Progress,
        device: str,
        after_round: Callable[[Sequence[Result]], None] = lambda results: None,
    ) -> None:
        self._workspace, self._tally, self._evaluations = workspace, candidates.tally, evaluations
        self._device = device
        self._launcher, self._progress, self._after_round = launcher, progress, after_round
        self._storage, self._settings, self._custom = workspace.storage, config.trainer, own_trainer(config)
        self._yields: dict[str, Yield] = {}
        self._tokenizers: dict[int, str] = {}
        self.results: list[Result] = []
        self.at_share, self.at_levels = candidates.at_share, candidates.at_levels
        self.control, self.anneals = candidates.control, candidates.anneals
        for evaluation in evaluations:
            spec = {"kind": evaluation.kind, "items": evaluation.items, "train": evaluation.train}
            write_json(self._items_file(evaluation), spec)

    def _items_file(self, evaluation: Evaluation) -> Path:
        return self._storage / "cache" / "evaluations" / f"{evaluation.key}.json"

    def _tokenizer(self, vocab: int) -> str:
        """One tokenizer feeds every arm of a rung: the first merges of a BPE fitted on the unfiltered corpus."""
        if vocab not in self._tokenizers:
            fitted = frozen_tokenizer(
                self._workspace, self._tally.scored.corpus, self._settings.tokenizer or TokenizerSettings()
            )
            self._tokenizers[vocab] = fitted if self._settings.tokenizer else shrink(fitted, vocab - 2)
        return self._tokenizers[vocab]

    def _order(self, portion: Portion, rung: Rung) -> StagingOrder:
        if (asked := repr(portion)) not in self._yields:
            self._yields[asked] = sum(self._tally.of(portion).yields([portion])[0], Yield())
        kept, tokenizer = self._yields[asked], self._tokenizer(rung.shape.vocab)
        share, end = staged_share(kept.tokens, rung), rung.shape.end_token
        name = digest(kept.identity, share, Path(tokenizer).name, end)
        return StagingOrder(portion, share, tokenizer, end, token_dtype(end), self._storage / STAGED / name)

    def _stage(self, orders: Sequence[StagingOrder]) -> None:
        for tally in dict.fromkeys(self._tally.of(order.portion) for order in orders):
            own = [order for order in orders if self._tally.of(order.portion) is tally]
            stage(self._workspace.workers, tally.tables_under(order.portion.rule for order in own), own)

    def _sizes(self, orders: Sequence[StagingOrder]) -> list[int]:
        """Sizes are remembered, so that a finished study is replayed without tokenising anything."""
        stage_all = cache(partial(self._stage, orders))

        def measure(order: StagingOrder) -> int:
            stage_all()
            return (order.folder / "tokens.bin").stat().st_size // order.dtype.itemsize

        return [self._workspace.cached(f"staged-{order.folder.name}", partial(measure, order)) for order in orders]

    def _draws(self, trial: Trial) -> list[Draw]:
        return trial.draws(self._settings.recipe.batch(trial.rung.shape, trial.rung.tokens))

    def _orders(self, trials: Sequence[Trial]) -> list[StagingOrder]:
        return [self._order(draw.portion, trial.rung) for trial in trials for draw in self._draws(trial)]

    def _held(self, trial: Trial) -> list[tuple[Draw, int]]:
        return list(zip(self._draws(trial), self._sizes(self._orders([trial])), strict=True))

    def _scarcest(self, trial: Trial) -> tuple[Draw, int]:
        """A curriculum takes whatever discards there are."""
        needed = [pair for pair in self._held(trial) if not (trial.early_share and pair[0].portion.tier == Tier.LOWER)]
        return min(needed, key=lambda pair: pair[1] / pair[0].unique_tokens)

    def available_tokens(self, trial: Trial) -> float:
        draw, held = self._scarcest(trial)
        return max(1, held) * (trial.unique_tokens / draw.unique_tokens)

    def _shortfall(self, trial: Trial) -> str | None:
        draw, held = self._scarcest(trial)
        text = "rewritten tokens" if draw.portion.rewritten else "unique tokens"
        text += f" of {draw.portion.source}" if draw.portion.source else ""
        needs = f"needs {short(draw.unique_tokens)} {text} for a test model, and the corpus as read holds {short(held)}"
        return needs if held < SHORTFALL * draw.unique_tokens else None

    def _phases(self, trial: Trial) -> tuple[tuple[Supply, ...], ...]:
        if reason := self._shortfall(trial):
            raise InputError(f"{trial.arm.id} {reason}. {MORE_TEXT}")
        phases: dict[int, tuple[Supply, ...]] = {}
        for draw, held in self._held(trial):
            if not held:
                return self._phases(replace(trial, early_share=0.0))
            name, unique = self._order(draw.portion, trial.rung).folder.name, min(draw.unique_tokens, held)
            supply = Supply(name, draw.tokens, unique, draw.met_share, draw.seen_share)
            phases[draw.phase] = (*phases.get(draw.phase, ()), supply)
        return tuple(phases.values())

    def job(self, trial: Trial, trained_as: str = "") -> Job:
        recipe, evaluations = self._settings.recipe, {}
        if trial.arm.last_share:
            recipe = replace(
                recipe, decay=sum(one.tokens for one in self._draws(trial) if one.phase) / trial.rung.tokens
            )
        if trial.weight_decay is not None:
            recipe = replace(recipe, weight_decay=trial.weight_decay)
        for one in self._evaluations:
            count = trial.items(one.count)
            key = digest(one.key, count, *([one.name, one.metric] if self._custom else []))
            evaluations[one.name] = EvaluationSpec(key, one.metric, self._items_file(one), count)
        shape, keep = trial.rung.shape, self._settings.keep_models
        return Job(
            self._storage,
            shape,
            recipe,
            trial.seed,
            () if trained_as else self._phases(trial),
            self._tokenizer(shape.vocab),
            evaluations,
            keep,
            self._custom,
            trained_as,
            self._device,
            {"arm": trial.arm.id, "threshold": trial.arm.threshold, "role": trial.role},
        )

    def unfed(self, trials: Sequence[Trial]) -> dict[str, str]:
        """The arms for which there is too little text for one of `trials`, each with the reason."""
        self._sizes(self._orders(trials))  # in one pass
        return {trial.arm.id: reason for trial in trials if (reason := self._shortfall(trial))}

    def _jobs(self, trials: Sequence[Trial], keys: Sequence[str]) -> list[Job]:
        finished = [self.job(trial, key) for trial, key in zip(trials, keys, strict=False)]
        if finished and not any(job.needs_training() for job in finished):
            return finished
        self._sizes(self._orders(trials))  # in one pass
        return list(map(self.job, trials))

    def _result(self, trial: Trial, job: Job) -> Result:
        record = job.stored.read()
        assert record
        if not record.diverged and record.tokens_trained != trial.rung.tokens:
            raise TrialsFailed(
                f"{trial.arm.id} trained on {record.tokens_trained:,} tokens, not {trial.rung.tokens:,}; "
                "cuts that are not matched on tokens cannot be compared"
            )
        metrics = {} if record.diverged else {name: record.results[spec.key] for name, spec in job.evaluations.items()}
        details = (record.diverged, job.key, record.seconds, record.hardware, record.curve)
        return Result(trial, metrics, record.tokens_trained, record.unique_tokens, *details)

    def _collect(self, trials: Sequence[Trial], jobs: Sequence[Job]) -> list[Result]:
        results = [self._result(trial, job) for trial, job in zip(trials, jobs, strict=True) if job.is_done()]
        self.results += results
        self._after_round(self.results)
        return results

    def train(self, trials: Sequence[Trial], keys: Sequence[str] = ()) -> list[Result]:
        """With the `keys` that the trials had when they ran, they are only judged again, if all of them can be."""
        jobs = self._jobs(trials, keys)
        trial_of = {job.key: trial for job, trial in zip(jobs, trials, strict=True)}
        distinct = sorted({job.key: job for job in jobs}.values(), key=lambda job: -trial_of[job.key].rung.flops)
        waiting = [job for job in distinct if not job.is_done()]
        self._progress.begin([trial_of[job.key] for job in waiting], [trial_of[job.key] for job in distinct])
        errors: list[str] = []
        try:
            if waiting:
                self._stage(self._orders([trial_of[job.key] for job in waiting if job.needs_training()]))
            for wave in waves(waiting):
                errors += self._launcher.launch(wave, lambda job: self._progress.finish(trial_of[job.key]))
        except TrialsPending:
            self._collect(trials, jobs)
            raise
        results = self._collect(trials, jobs)
        if len(results) < len(trials):
            raise TrialsFailed(
                f"{len(trials) - len(results)} of {len(trials)} trials failed, so there is no decision. "
                "The finished ones are kept; run the same command to continue. "
                f"The first error: {errors[0] if errors else 'stopped'}"
            )
        return results

    def clear_staged(self) -> None:
        remove(self._storage / STAGED)
