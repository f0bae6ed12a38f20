"""Trials that someone else trains: each waits in a folder under `pending` until a result appears beside it."""

import shutil
import subprocess
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from keepline.errors import InputError, TrialsPending, log
from keepline.files import digest, read_json, write_json
from keepline.sweep.config.trainer_code import program_name
from keepline.sweep.execution import custom_trainer
from keepline.sweep.execution.jobs import Job
from keepline.sweep.execution.worker import feed_of

TRIAL, RESULT, SUBMITTED, SUBMIT_LOG = "trial.json", "result.json", "submitted", "submit.log"
MAX_RESULT_BYTES = 10_000_000


class Elsewhere:
    """A launcher that never waits. The folders of trials that have come back move from `pending` to `returned`."""

    def __init__(self, pending: Path, submit: Sequence[str] | None, base: str) -> None:
        self._pending, self._submit, self._base = pending, submit, base

    def _folder(self, job: Job) -> Path:
        asked = sorted(spec.key for spec in job.evaluations.values())
        return self._pending / f"seed{job.seed}-{digest(job.key, asked)[:10]}"

    def _write(self, job: Job, folder: Path) -> None:
        """Everything that the trial names is in its folder, so that the folder can be copied to another machine."""
        with suppress(FileNotFoundError, InputError):
            if read_json(folder / TRIAL)["folder"] == str(folder):
                return
        folder.mkdir(parents=True, exist_ok=True)
        with feed_of(job) as feed, ExitStack() as stack:
            trial = custom_trainer.write_inputs(job, feed, folder, stack)
            trial["tokenizer"] = str(shutil.copyfile(trial["tokenizer"], folder / "tokenizer.json"))
            for index, one in enumerate(trial["evaluations"].values()):
                one["items_file"] = str(shutil.copyfile(one["items_file"], folder / f"eval-{index}.json"))
        write_json(folder / TRIAL, trial)

    def _take(self, job: Job, folder: Path) -> str | None:
        """Record the trial's result, or say why it still waits."""
        if not (file := folder / RESULT).is_file():
            return f"{'submitted, ' * (folder / SUBMITTED).exists()}no {RESULT} yet"
        if file.stat().st_size > MAX_RESULT_BYTES or (metrics := custom_trainer.metrics_in(file.read_bytes())) is None:
            return f"{RESULT} is not a whole JSON object of up to {MAX_RESULT_BYTES:,} bytes; write it again"
        try:
            record = custom_trainer.record_of(job, metrics, 0.0)
        except InputError as error:
            return f"{RESULT} is not used: {error}"
        if not record.diverged and record.tokens_trained != job.tokens:
            return f"{RESULT} is not used: it trained on {record.tokens_trained:,} tokens, not {job.tokens:,}"
        job.stored.write(record)
        custom_trainer.remove_tokens(folder)
        with suppress(OSError):  # its result is recorded, so a folder that stays does no harm
            (returned := self._pending.with_name("returned")).mkdir(exist_ok=True)
            folder.rename(returned / folder.name)
        return None

    def _run_submit(self, folder: Path) -> None:
        """The mark is set first: after a kill, a job that may be missing is better than one that may run twice."""
        assert self._submit
        (folder / SUBMITTED).touch()
        words = custom_trainer.filled(self._submit, read_json(folder / TRIAL) | {"name": folder.name})
        try:
            process = custom_trainer.start(words, self._base, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        except InputError:
            (folder / SUBMITTED).unlink()
            raise
        if status := custom_trainer.logged(process, process.stdout, self._submit, folder / SUBMIT_LOG):
            raise InputError(
                f"{program_name(words)} exited with status {status}; its messages are in {folder / SUBMIT_LOG}. "
                f"If no job was queued, mend that and run `keepline resubmit CONFIG {folder.name}`"
            )
        log.info("Submitted %s", folder.name)

    def launch(self, jobs: Sequence[Job], finished: Callable[[Job], None]) -> list[str]:
        waiting = {}
        for job in jobs:
            self._write(job, folder := self._folder(job))
            if self._submit and not (folder / SUBMITTED).exists() and not (folder / RESULT).exists():
                self._run_submit(folder)
            if reason := self._take(job, folder):
                waiting[folder] = reason
            else:
                finished(job)
        if waiting:
            raise TrialsPending(waiting)
        return []

    def resubmit(self, names: Sequence[str]) -> None:
        if not self._submit:
            raise InputError("there is no trainer.submit to run; train the trial as you did the others")
        waiting = sorted(file.parent.name for file in self._pending.glob(f"*/{TRIAL}"))
        if not names or (set(names) - set(waiting)):
            raise InputError(f"name the trials to submit again; waiting now: {', '.join(waiting) or 'none'}")
        for name in dict.fromkeys(names):
            self._run_submit(self._pending / name)
