"""Progress for someone at a prompt or in a notebook, where nothing has set up logging."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from keepline.errors import log, printable, redact


class _Lines(logging.Handler):
    """An indented message counts through a step, so each takes the place of the one before."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream, self._open = stream, 0

    def emit(self, record: logging.LogRecord) -> None:
        line = printable(redact(record.getMessage()))
        if line.startswith(" ") and record.levelno < logging.WARNING:
            self._stream.write("\r" * bool(self._open) + line.ljust(self._open))
            self._open = max(self._open, len(line))
        else:
            self.end_line()
            self._stream.write(line + "\n")
        self._stream.flush()

    def end_line(self) -> None:
        self._stream.write("\n" * bool(self._open))
        self._open = 0


@contextmanager
def progress_shown() -> Iterator[None]:
    """A script stays quiet, and a user's own handlers or level are left to decide."""
    if not hasattr(sys, "ps1") or log.hasHandlers() or log.level:
        yield
        return
    # As they are imported, tqdm and Ray ask for widgets that keepline does not use.
    warnings.filterwarnings("ignore", "IProgress not found")
    logging.getLogger("ray.widgets").setLevel(logging.WARNING)
    # Jupyter shows standard error in red.
    log.addHandler(lines := _Lines(sys.stdout))
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.setLevel(logging.NOTSET)
        log.removeHandler(lines)
        lines.end_line()
