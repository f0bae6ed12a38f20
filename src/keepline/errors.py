"""What can go wrong, the log, and how the user's text is made safe to show."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

log = logging.getLogger("keepline")

_USERINFO = re.compile(r"(?<=://)[^/\s]+@|(?<=://)[^/\s:@]+:(?!\d+(?:/|$))[^\s@]+@")
_QUERY = re.compile(r"(https?://[^\s?#]+[?#]|://[^\s?#]+\?(?=[^\s'\"=]+=))[^\s'\"]+", re.I)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def redact(text: str) -> str:
    """`text` without the credentials that a URL in it may carry."""
    return _QUERY.sub(r"\1***", _USERINFO.sub("***@", text))


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a terminal or page shows them and does not obey them."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class InputError(Exception):
    """A mistake in a config or file. The message names the place and the mend."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(redact(message)))

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a page of keepline's own frames."""
        return [f"InputError: {self}"]


class Damaged(InputError):
    """A file that keepline wrote cannot be read back."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged; restore it, or delete it and run the same command")
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return Damaged, (self.path,)


class TrialsFailed(Exception):
    """Some trials did not finish. The finished ones are kept, and no decision is made without the rest."""


class TrialsPending(Exception):
    """Trials that are trained elsewhere have not come back. `waiting` says of each one's folder what it lacks."""

    def __init__(self, waiting: Mapping[Path, str]) -> None:
        super().__init__(waiting)
        self.waiting = waiting

    def __str__(self) -> str:
        lines = [f"  {folder}: {reason}" for folder, reason in self.waiting.items()]
        count = f"{len(lines)} trial{'s' * (len(lines) > 1)}"
        return "\n".join([f"waiting for {count}. Run the same command again once each has its result.json.", *lines])
