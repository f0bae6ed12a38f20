"""A model or tokenizer on the Hugging Face Hub, held at one revision."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from keepline.errors import Damaged, InputError
from keepline.files import digest, read_json, write_json

TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Pinned:
    """`revision` is None if the Hub has never been reached, and `online` says whether it answered this time."""

    name: str
    revision: str | None
    online: bool

    @property
    def mark(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def optional_file(self, file: str) -> Path | None:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision, local_files_only=not self.online))
        except Exception as error:  # the types differ between releases of the client
            answers = (getattr(one, "response", None) for one in (error, error.__cause__))
            if not self.online or any(getattr(answer, "status_code", None) in (403, 404) for answer in answers):
                return None
            raise InputError(f"cannot fetch {file} of {self.name} ({error}); try again") from None


def pin(name: str, file: str, cache: Path) -> Pinned:
    """The present revision of a repository that holds `file`. Offline: the one last seen here, or on this machine."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    note, seen, present = cache / "hub" / f"{digest(name, file)}.json", None, None
    with suppress(FileNotFoundError, Damaged):
        seen = read_json(note)
    with suppress(Exception):  # whatever keeps the Hub from answering; a wrong name is reported on loading
        present = get_hf_file_metadata(hf_hub_url(name, file), timeout=TIMEOUT_SECONDS).commit_hash
    revision = present or seen
    with suppress(ValueError):
        if not revision and isinstance(cached := try_to_load_from_cache(name, file), str):
            revision = Path(cached).parent.name
    if revision != seen:
        write_json(note, revision)
    return Pinned(name, revision, bool(present))
