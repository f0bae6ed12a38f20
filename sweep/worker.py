"""What a worker does with one job: train unless a model is kept, evaluate, and write the record."""

import time
from typing import Any

from keepline.filtering.store import atomic, write_json
from keepline.sweep import custom_trainer
from keepline.sweep.exams import task_of
from keepline.sweep.jobs import Job, pool_folder
from keepline.trainers.stream import SPAN_CONTEXTS, Feed, Pool, Stream


def feed_of(job: Job) -> Feed:
    span = SPAN_CONTEXTS * job.recipe.context(job.shape)
    phases = []
    for phase in job.phases:
        pool = Pool.open(pool_folder(job.out, phase.pool))
        phases.append((Stream(pool, phase.unique_tokens, span, job.seed, phase.met_share), phase.tokens))
    return Feed(phases)


def _run_builtin(job: Job) -> dict[str, Any]:
    from safetensors.torch import load_file, save_file

    from keepline.trainers import hardware, loop
    from keepline.trainers.evaluate import evaluate

    machine, record, checkpoint = hardware.detect(), job.record(), job.folder / "checkpoint.pt"
    if record and job.model_file.exists():
        model = loop.build_model(job.shape, job.recipe, job.seed)
        model.load_state_dict(load_file(job.model_file))
        model.to(machine.device)
    else:
        started = time.monotonic()
        trained = loop.train(feed_of(job), job.shape, job.recipe, job.seed, machine, checkpoint)
        model = trained.model
        record = {
            **job.determinants,
            "tokens_trained": trained.tokens,
            "diverged": trained.diverged,
            "seconds": time.monotonic() - started,
            "hardware": machine.label,
            "curve": trained.curve,
            "results": {},
        }
        with atomic(job.model_file) as partial:
            save_file(model.state_dict(), partial)
        write_json(job.record_file, record)
    for leftover in job.folder.glob("checkpoint.*"):
        leftover.unlink()
    for exam in () if record["diverged"] else job.exams.values():
        if exam.key not in record["results"]:
            task = task_of(exam, job.tokenizer, job.shape.end_token)
            record["results"][exam.key] = evaluate(model, task, job.seed, machine)
    return record


def run_job(job: Job) -> None:
    if job.is_done():
        return
    job.folder.mkdir(parents=True, exist_ok=True)
    write_json(job.record_file, custom_trainer.run(job, feed_of(job)) if job.custom else _run_builtin(job))
    if not job.keep_model:
        job.model_file.unlink(missing_ok=True)
