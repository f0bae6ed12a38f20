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

from keepline import local_modules, user_code
from keepline.errors import InputError
from keepline.files import atomic_file, digest, fetched, remove, staged_folder, to_path, write_json
from keepline.sweep.config.command_words import masker, program_name, python_modules
from keepline.sweep.config.settings import Config
from keepline.sweep.execution.evaluation_tasks import task_of
from keepline.sweep.execution.jobs import CustomTrainer, Job
from keepline.trainers.stream import Feed
from keepline.trainers.tasks import TextTask

WRITE_TOKENS = 1 << 22
SCRIPT_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml")


def describe(config: Config) -> CustomTrainer | None:
    """A command's version covers its words, the scripts and configs that they name, and its local Python modules."""
    trainer = config.trainer
    if trainer.function:
        return CustomTrainer(trainer.function, None, user_code.version(trainer.function), config.base)
    if not trainer.command:
        return None
    files = [Path(config.base, word) for word in trainer.command if word.endswith(SCRIPT_SUFFIXES)]
    scripts = [file.read_bytes().hex() for file in files if os.path.isfile(file)]
    modules = [module for module in python_modules(trainer.command, Path(config.base)) if module[1] not in files]
    local_modules.drop_stale_bytecode(modules)
    version = digest(trainer.command, scripts, *local_modules.contents(modules))
    return CustomTrainer(None, trainer.command, version, config.base)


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


def run(job: Job, feed: Feed) -> dict[str, Any]:
    """The trial's record. A metric that is not finite means that the trial diverged."""
    assert job.custom
    with ExitStack() as stack:
        folder = stack.enter_context(staged_folder(job.folder / "work"))
        trial, started = _write_inputs(job, feed, folder, stack), time.monotonic()
        if job.custom.function:
            metrics = user_code.load_function(job.custom.function, job.custom.version)(trial)
        else:
            metrics = _run_command(job.custom, trial, job.folder / "stderr.log")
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
    return {
        **job.determinants,
        "tokens_trained": trained,
        "diverged": diverged,
        "seconds": time.monotonic() - started,
        "hardware": "own trainer",
        "curve": [],
        "results": (job.record() or {}).get("results", {}) | results,
    }
