"""The user's own trainer: a function or a command that gets a token file and returns metrics."""

import json
import math
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from keepline import user_code
from keepline.errors import InputError
from keepline.files import atomic_file, fetched, remove, staged_folder, to_path, write_json
from keepline.sweep.config.trainer_code import CustomTrainer, masker, program_name
from keepline.sweep.execution.evaluation_tasks import task_of
from keepline.sweep.execution.jobs import Job
from keepline.sweep.study.trial_store import TrialRecord
from keepline.trainers.stream import Feed
from keepline.trainers.tasks import TextTask

WRITE_TOKENS = 1 << 22


def _write_inputs(job: Job, feed: Feed, folder: Path, stack: ExitStack) -> dict[str, Any]:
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
        "folder": str(folder),
        "evaluations": evaluations,
    }


def _execute(words: Sequence[str], trainer: CustomTrainer, log: Path) -> tuple[int, bytes]:
    """The exit status and the output. Messages reach the log as they come, without the command's arguments."""
    mask = masker(trainer.command or ())
    with (
        staged_folder(log.parent) as folder,
        (folder / log.name).open("wb", 0) as errors,
        tempfile.TemporaryFile() as output,
    ):
        try:
            process = subprocess.Popen(
                words, cwd=trainer.folder or None, stdout=output, stderr=subprocess.PIPE, stdin=subprocess.DEVNULL
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"trainer.command cannot start {program_name(words)} ({getattr(error, 'strerror', error)}); "
                "list the program first, then each argument by itself"
            ) from None
        with process:
            try:
                for line in process.stderr or ():
                    errors.write(os.fsencode(mask(os.fsdecode(line))))
                process.wait()
            except BaseException:
                process.kill()
                raise
        output.seek(0)
        return process.returncode, output.read()


def _run_command(trainer: CustomTrainer, trial: dict[str, Any], log: Path) -> Any:
    """No shell is involved. The metrics are the last line of output that is a JSON object."""
    values = trial | {"trial": str(Path(trial["folder"], "trial.json"))}
    write_json(Path(values["trial"]), trial)
    words = [
        re.sub(r"\{(\w+)\}", lambda name: str(values.get(name[1], name[0])), word) for word in trainer.command or ()
    ]
    status, output = _execute(words, trainer, log)
    if status:
        raise InputError(f"trainer.command exited with status {status}; its messages are in {log}")
    for line in reversed(output.splitlines()):
        try:
            if isinstance(metrics := json.loads(line), dict):
                return metrics
        except ValueError:
            continue
    raise InputError('trainer.command printed no metrics; end with a line like {"news": 1.23}')


def run(job: Job, feed: Feed) -> TrialRecord:
    """The trial's record. A metric that is not finite means that the trial diverged."""
    assert job.custom
    with ExitStack() as stack:
        folder = stack.enter_context(staged_folder(job.stored.folder / "work"))
        trial, started = _write_inputs(job, feed, folder, stack), time.monotonic()
        if job.custom.function:
            metrics = user_code.load_function(job.custom.function, job.custom.version)(trial)
        else:
            metrics = _run_command(job.custom, trial, job.stored.log)
        for file in (Path(trial["token_file"]), *folder.glob("eval-*.bin")):
            file.unlink(missing_ok=True)
        if not job.keep_model:
            remove(folder)
    try:
        values = {name: float(metrics[name]) for name in job.evaluations}
        trained = int(metrics.get("tokens_trained", feed.tokens))
    except (KeyError, TypeError, ValueError):
        shown = masker(job.custom.command or ())(repr(metrics))
        raise InputError(
            f"the trainer must return a number for each of {list(job.evaluations)}, not {shown:.200}"
        ) from None
    diverged = not all(map(math.isfinite, values.values()))
    results = {} if diverged else {spec.key: {spec.metric: values[name]} for name, spec in job.evaluations.items()}
    seconds = time.monotonic() - started
    results = (earlier.results if (earlier := job.stored.read()) else {}) | results
    return TrialRecord(job.determinants, trained, diverged, seconds, "own trainer", (), results)
