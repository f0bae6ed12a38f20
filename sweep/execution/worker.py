"""What a worker does with a stack of jobs: train those without a model, evaluate, and write each one's record."""

import time
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from keepline.devices import Device, usable
from keepline.files import atomic, atomic_file, fetched, readable
from keepline.sweep.execution import custom_trainer
from keepline.sweep.execution.evaluation_tasks import task_of
from keepline.sweep.execution.jobs import STAGED, Job
from keepline.sweep.study.trial_store import TrialRecord
from keepline.trainers.stream import SPAN_CONTEXTS, Feed, StagedText, Stream

if TYPE_CHECKING:
    from keepline.trainers.hardware import Hardware
    from keepline.trainers.loop import Snapshot
    from keepline.trainers.model import Transformer


@contextmanager
def feed_of(job: Job) -> Iterator[Feed]:
    context, phases = job.recipe.context(job.shape), list[list[tuple[Stream, int]]]()
    with ExitStack() as stack:
        for supplies in job.phases:
            earlier = [stream for phase in phases for stream, _ in phase]
            phases.append([])
            for one in supplies:
                text = StagedText.open(
                    stack.enter_context(fetched(job.storage / STAGED / one.staged)), job.shape.end_token
                )
                drawn = one.unique_tokens, SPAN_CONTEXTS * context, job.seed, one.met_share
                phases[-1].append((Stream(text, *drawn, earlier if one.seen_share else (), one.seen_share), one.tokens))
        yield Feed(*phases, turn=context)


def hardware_for(kind: str) -> Hardware:
    from keepline.trainers.hardware import detect

    if (device := Device() if kind == "cpu" else usable()).kind != kind:
        raise OSError("torch cannot use this node's GPU; run `keepline doctor` there, or set ray.gpus_per_trial: 0")
    return detect(device)


def _save(file: Path, snapshot: Snapshot) -> None:
    import torch

    with atomic_file(file) as partial_file:
        torch.save(snapshot, partial_file)


def _load(file: Path | None) -> Snapshot | None:
    """A file that is damaged, or holds something else, is passed over."""
    import torch

    if not (file and file.exists() and zipfile.is_zipfile(readable(file))):
        return None
    saved: Snapshot = torch.load(readable(file), weights_only=True, map_location="cpu")
    return saved if "state" in saved else None


def _train(jobs: Sequence[Job], hardware: Hardware) -> None:
    from safetensors.torch import save_file

    from keepline.trainers.loop import Run, train

    started, runs = time.monotonic(), []
    with ExitStack() as stack:
        for job in jobs:
            start, feed = _load(job.stored.checkpoint) or _load(job.trunk), stack.enter_context(feed_of(job))
            runs.append(
                Run(
                    feed,
                    job.seed,
                    start,
                    partial(_save, job.stored.checkpoint),
                    partial(_save, job.trunk) if job.trunk else None,
                )
            )
        results = train(runs, jobs[0].shape, jobs[0].recipe, hardware)
    seconds = (time.monotonic() - started) / len(jobs)
    for job, one in zip(jobs, results, strict=True):
        with atomic(job.stored.model_file) as file:
            save_file(one.model.state_dict(), file)
        job.stored.write(TrialRecord(job.determinants, one.tokens, one.diverged, seconds, hardware.label, one.curve))


def _model(job: Job) -> Transformer:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    from keepline.trainers.model import build_model

    model = build_model(job.shape, job.recipe, job.seed)
    try:
        with fetched(job.stored.model_file) as file:
            model.load_state_dict(load_file(file))
    except SafetensorError:
        job.stored.model_file.unlink()
        raise OSError(f"{job.stored.model_file} was damaged, and the next run trains it again") from None
    return model


def _evaluated(job: Job, hardware: Hardware) -> TrialRecord:
    from keepline.trainers.evaluate import evaluate

    job.stored.checkpoint.unlink(missing_ok=True)
    record, model = job.stored.read(), _model(job).to(hardware.kind)
    assert record
    for spec in () if record.diverged else job.evaluations.values():
        if spec.key not in record.results:
            task = task_of(spec, job.tokenizer, job.shape.end_token)
            record.results[spec.key] = evaluate(model, task, job.seed, hardware)
    return record


def _record(job: Job) -> TrialRecord:
    if not job.custom:
        return _evaluated(job, hardware_for(job.device))
    with feed_of(job) as feed:
        return custom_trainer.run(job, feed)


def run_jobs(jobs: Sequence[Job]) -> None:
    if untrained := [job for job in jobs if not job.custom and job.needs_training()]:
        _train(untrained, hardware_for(untrained[0].device))
    for job in (job for job in jobs if not job.is_done()):
        job.stored.write(_record(job))
        if not job.keep_model:
            job.stored.model_file.unlink(missing_ok=True)
