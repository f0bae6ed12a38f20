"""The user's own trainer: a function or a command that gets a token file and returns metrics."""

import json
import math
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

from keepline import user_code
from keepline.errors import InputError
from keepline.files import atomic_file, fetched, remove, staged_folder, to_path, write_json
from keepline.sweep.config.trainer_code import masker, program_name
from keepline.sweep.execution.evaluation_tasks import task_of
from keepline.sweep.execution.jobs import Job
from keepline.sweep.study.trial_store import TrialRecord
from keepline.trainers.recipe import DECAY
from keepline.trainers.stream import Feed, token_dtype
from keepline.trainers.tasks import TextTask

WRITE_TOKENS = 1 << 22


def write_inputs(job: Job, feed: Feed, folder: Path, stack: ExitStack) -> dict[str, Any]:
    def local(file: Path) -> str:
        return str(stack.enter_context(fetched(file)))

    with atomic_file(folder / "tokens.bin") as file:
        for offset in range(0, feed.tokens, WRITE_TOKENS):
            file.write(feed.read(offset, min(WRITE_TOKENS, feed.tokens - offset)).tobytes())
    evaluations: dict[str, dict[str, Any]] = {}
    for index, (name, spec) in enumerate(job.evaluations.items()):
        evaluations[name] = {"metric": spec.metric, "items_file": local(spec.file), "items": spec.count}
        if spec.count and isinstance(task := task_of(spec, job.tokenizer, job.shape.end_token), TextTask):
            task.tokens.tofile(folder / f"eval-{index}.bin")
            evaluations[name] |= {"token_file": str(folder / f"eval-{index}.bin"), "bytes": task.text_bytes}
    shape, recipe = job.shape, job.recipe
    return {
        "token_file": str(folder / "tokens.bin"),
        "token_dtype": token_dtype(shape.end_token).str,
        "tokens": feed.tokens,
        "seed": job.seed,
        "params": shape.params,
        "width": shape.width,
        "layers": shape.layers,
        "vocab_size": shape.vocab,
        "end_token": shape.end_token,
        "tokenizer": local(to_path(job.tokenizer)),
        "sequence_length": recipe.context(shape),
        "batch_tokens": recipe.batch(shape, feed.tokens),
        "learning_rate": recipe.learning_rate,
        "weight_decay": recipe.weight_decay,
        "anneal_tokens": 0 if recipe.decay == DECAY else feed.tokens - feed.last_phase_start,
        "folder": str(folder),
        "evaluations": evaluations,
    }


def remove_tokens(folder: Path) -> None:
    for file in (folder / "tokens.bin", *folder.glob("eval-*.bin")):
        file.unlink(missing_ok=True)


def filled(command: Sequence[str], trial: Mapping[str, Any]) -> list[str]:
    """With the trial's values in place of their names in braces."""
    values = {**trial, "trial": str(Path(trial["folder"], "trial.json"))}
    return [re.sub(r"\{(\w+)\}", lambda name: str(values.get(name[1], name[0])), word) for word in command]


def start(words: Sequence[str], folder: str, **streams: Any) -> subprocess.Popen[bytes]:
    """No shell is involved."""
    try:
        return subprocess.Popen(words, cwd=folder or None, stdin=subprocess.DEVNULL, **streams)
    except (OSError, ValueError) as error:
        raise InputError(
            f"the trainer's command cannot start {program_name(words)} ({getattr(error, 'strerror', error)}); "
            "list the program first, then each argument by itself"
        ) from None


def logged(process: subprocess.Popen[bytes], messages: IO[bytes] | None, command: Sequence[str], log: Path) -> int:
    """The exit status. Messages reach the log as they come, without the command's arguments."""
    mask = masker(command)
    with process, staged_folder(log.parent) as folder, (folder / log.name).open("wb", 0) as file:
        try:
            for line in messages or ():
                file.write(os.fsencode(mask(os.fsdecode(line))))
            return process.wait()
        except BaseException:
            process.kill()
            raise


def metrics_in(output: bytes) -> dict[str, Any] | None:
    """The whole output if that is a JSON object, or else the last line that is one."""
    for text in (output, *reversed(output.splitlines())):
        with suppress(ValueError, RecursionError):
            if isinstance(metrics := json.loads(text), dict):
                return metrics
    return None


def _run_command(command: Sequence[str], folder: str, trial: dict[str, Any], log: Path) -> dict[str, Any]:
    write_json(Path(trial["folder"], "trial.json"), trial)
    with tempfile.TemporaryFile() as output:
        process = start(filled(command, trial), folder, stdout=output, stderr=subprocess.PIPE)
        if status := logged(process, process.stderr, command, log):
            raise InputError(f"trainer.command exited with status {status}; its messages are in {log}")
        output.seek(0)
        if (metrics := metrics_in(output.read())) is None:
            raise InputError(
                'trainer.command printed no metrics; end with a line like {"news": 1.23}. '
                "If it only queues a job, give it as trainer.submit"
            )
    return metrics


def record_of(job: Job, metrics: Any, seconds: float) -> TrialRecord:
    """A metric that is not finite means that the trial diverged."""
    assert job.custom
    try:
        values = {name: float(metrics[name]) for name in job.evaluations}
        trained = int(metrics.get("tokens_trained", job.tokens))
    except KeyError, TypeError, ValueError, OverflowError:
        shown = masker(job.custom.command or ())(repr(metrics))
        raise InputError(
            f"the trainer must return a number for each of {list(job.evaluations)}, not {shown:.200}"
        ) from None
    diverged = not all(map(math.isfinite, values.values()))
    results = {} if diverged else {spec.key: {spec.metric: values[name]} for name, spec in job.evaluations.items()}
    results = (earlier.results if (earlier := job.stored.read()) else {}) | results
    return TrialRecord(job.determinants, trained, diverged, seconds, "own trainer", (), results)


def run(job: Job, feed: Feed) -> TrialRecord:
    assert job.custom
    with ExitStack() as stack:
        folder = stack.enter_context(staged_folder(job.stored.folder / "work"))
        trial, started = write_inputs(job, feed, folder, stack), time.monotonic()
        if job.custom.function:
            metrics = user_code.load_function(job.custom.function, job.custom.version)(trial)
        else:
            metrics = _run_command(job.custom.command or (), job.custom.folder, trial, job.stored.log)
        remove_tokens(folder)
        if not job.keep_model:
            remove(folder)
    return record_of(job, metrics, time.monotonic() - started)
