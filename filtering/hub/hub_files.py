"""A file of a Hugging Face dataset at one commit: asking the Hub for its bytes, and what a refusal means."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from keepline.errors import InputError, redact
from keepline.filtering.hub.ranges import Piece, PieceReader, Unfetched

TIMEOUT_SECONDS = 60
# Chosen. So small a file, such as an evaluation set, stays in memory for its next reader.
SMALL_BYTES, SMALL_FILES = 16 << 20, 8
LOG_IN = "run `hf auth login` or set HF_TOKEN, on every machine that reads it"


@contextmanager
def explained(dataset: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except errors.GatedRepoError:
        page = f"{constants.ENDPOINT}/datasets/{dataset}"
        raise InputError(f"hf:{dataset} is gated. Accept its terms at {page} and then {LOG_IN}") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"hf:{dataset} has no such revision; after @ give a branch, a tag or a commit") from None
    except errors.RemoteEntryNotFoundError:
        raise FileNotFoundError(f"a file of hf:{dataset} is not on the Hub") from None
    except Exception as error:  # the client's own HTTP library differs between its releases
        status = getattr(getattr(error, "response", None), "status_code", None)
        # The Hub gives one reply for a dataset that is missing and for one that is private.
        if status == 401 or isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            raise InputError(
                f"the Hub shows no dataset {dataset!r}. Mend the name; if it is private or your token is old, {LOG_IN}"
            ) from None
        if status == 429:
            raise Unfetched(f"the Hub still limits requests for hf:{dataset}; wait, or {LOG_IN}") from None
        raise Unfetched(f"cannot fetch hf:{dataset} from the Hub ({redact(str(error).strip())})") from None


def ask(dataset: str, address: str, **headers: str) -> Any:
    """The client's backoff waits for as long as a 429 asks. The token is looked up here, and never stored."""
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    with explained(dataset):
        reply = http_backoff("GET", address, headers=build_hf_headers() | headers, timeout=TIMEOUT_SECONDS)
        hf_raise_for_status(reply)
        return reply


@lru_cache(SMALL_FILES)
def _in_memory(address: str, folder: Path | None) -> dict[Piece, bytes]:
    return {}


class HubFile(str):
    """A URL that carries what its listing said, so that a worker opens it without a call to the Hub's API.

    Only `address` names the commit. `content` is the Hub's hash of the file, which outlives commits.
    """

    dataset: str
    address: str
    size: int
    content: str
    folder: Path | None = None
    keeps: bool = False

    @classmethod
    def of(cls, url: str, dataset: str, address: str, size: int, content: str) -> Self:
        file = cls(url)
        file.dataset, file.address, file.size, file.content = dataset, address, size, content
        return file

    def kept_in(self, downloads: Path, keeps: bool = True) -> Self:
        """The same file, read from `downloads` as far as it is there. It adds to that only if it `keeps`."""
        file = copy(self)
        file.folder, file.keeps = downloads / self.content, keeps
        return file

    def _fetch(self, start: int, end: int) -> bytes:
        reply = ask(self.dataset, self.address, range=f"bytes={start}-{end - 1}")
        # A mirror may ignore the range.
        content = bytes(reply.content if reply.status_code == 206 else reply.content[start:end])
        if len(content) != end - start:
            raise Unfetched(f"the Hub sent {len(content):,} bytes of {self} where {end - start:,} were asked for")
        return content

    def open(self) -> PieceReader:
        recent = _in_memory(self.address, self.folder) if self.size <= SMALL_BYTES and not self.keeps else {}
        return PieceReader(self.size, self._fetch, recent, self.folder, self.keeps)
