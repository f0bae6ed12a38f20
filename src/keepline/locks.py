"""One command at a time in a folder, on a disk or in an object store."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from keepline.errors import InputError
from keepline.files import digest, remote

LOCK = ".lock"
# Chosen. A store cannot tell that a command was killed, so a lock there lapses unless it is renewed.
RENEWED_SECONDS, LAPSES_SECONDS = 20, 120


def _busy(folder: Path, more: str = "") -> InputError:
    return InputError(f"another keepline command is working in {folder}; wait for it, or choose another folder{more}")


@contextmanager
def _lease(file: Path, holder: str) -> Iterator[None]:
    def write(mode: str) -> None:
        with file.open(mode) as stream:
            stream.write(f"{holder} {time.time()}".encode())

    def renew() -> None:
        while not done.wait(RENEWED_SECONDS):
            with suppress(OSError):
                write("wb")

    try:
        with suppress(FileNotFoundError):
            other, _, renewed = file.read_text().partition(" ")
            if other != holder and time.time() - float(renewed or 0) <= LAPSES_SECONDS:
                raise FileExistsError
            file.unlink()
        write("xb")  # this settles a race, but not every store heeds it
    except FileExistsError:
        raise _busy(file.parent, f". If it was killed, wait {LAPSES_SECONDS} seconds") from None
    done, renewing = threading.Event(), threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield
    finally:
        done.set()
        renewing.join()
        file.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path, home: Path) -> Iterator[None]:
    """`home` is a local folder that the caller has locked, so a remote lock that was taken from there is a dead one."""
    if remote(folder):
        with _lease(folder / LOCK, digest(socket.gethostname(), str(home))):
            yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise _busy(folder) from None
    with held:
        yield
