"""What a worker does with one job: train unless a model is kept, evaluate, and write the record."""

import time
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from keepline.files import atomic, fetched, readable
from keepline.sweep.execution import custom_trainer
from keepline.sweep.execution.evaluation_tasks import task_of
from keepline.sweep.execution.jobs import STAGED, Job
from keepline.sweep.study.trial_store import TrialRecord
from keepline.trainers.stream import SPAN_CONTEXTS, Feed, StagedText, Stream


@contextmanager
def feed_of(job: Job) -> Iterator[Feed]:
    span, phases = SPAN_CONTEXTS * job.recipe.context(job.shape), []
    with ExitStack() as stack:
        for phase in job.phases:
            text = StagedText.open(
                stack.enter_context(fetched(job.storage / STAGED / phase.staged)), job.shape.end_token
            )
            phases.append((Stream(text, phase.unique_tokens, span, job.seed, phase.met_share), phase.tokens))
        yield Feed(phases)


def _run_builtin(job: Job) -> TrialRecord:
    from safetensors import SafetensorError
    from safetensors.torch import load_file, save_file

    from keepline.trainers import hardware, loop
    from keepline.trainers.evaluate import evaluate

    machine, record, checkpoint = hardware.detect(), job.stored.read(), job.stored.checkpoint
    if record and job.stored.model_file.exists():
        model = loop.build_model(job.shape, job.recipe, job.seed)
        try:
            with fetched(job.stored.model_file) as file:
                model.load_state_dict(load_file(file))
        except SafetensorError:
            job.stored.model_file.unlink()
            raise OSError(f"{job.stored.model_file} was damaged, and the next run trains it again") from None
        model.to(machine.device)
    else:
        started = time.monotonic()
        if checkpoint.exists() and not zipfile.is_zipfile(readable(checkpoint)):
            checkpoint.unlink()
        with feed_of(job) as feed:
            trained = loop.train(feed, job.shape, job.recipe, job.seed, machine, checkpoint)
        model = trained.model
        seconds = time.monotonic() - started
        record = TrialRecord(job.determinants, trained.tokens, trained.diverged, seconds, machine.label, trained.curve)
        with atomic(job.stored.model_file) as partial:
            save_file(model.state_dict(), partial)
        job.stored.write(record)
    checkpoint.unlink(missing_ok=True)
    for spec in () if record.diverged else job.evaluations.values():
        if spec.key not in record.results:
            task = task_of(spec, job.tokenizer, job.shape.end_token)
            record.results[spec.key] = evaluate(model, task, job.seed, machine)
    return record


def _run_custom(job: Job) -> TrialRecord:
    with feed_of(job) as feed:
        return custom_trainer.run(job, feed)


def run_job(job: Job) -> None:
    if job.is_done():
        return
    job.stored.write(_run_custom(job) if job.custom else _run_builtin(job))
    if not job.keep_model:
        job.stored.model_file.unlink(missing_ok=True)
