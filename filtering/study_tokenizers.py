"""The tokenizers of a study, each made once and then frozen with its tables."""

import os
from collections.abc import Callable
from pathlib import Path

from tokenizers import Tokenizer

from keepline.files import digest
from keepline.filtering.corpus import Corpus
from keepline.filtering.readers.sampling import sample_texts
from keepline.filtering.text import tokenizer_files
from keepline.filtering.text.special_tokens import Declared, declared_beside, declared_on_hub
from keepline.filtering.text.tokenizer_files import FIT_CHARS, TokenizerSettings
from keepline.filtering.workspace import Workspace


def _frozen(workspace: Workspace, key: str, make: Callable[[], dict[str, Tokenizer]]) -> dict[str, str]:
    folder = workspace.storage / "tokenizers"

    def freeze() -> dict[str, str]:
        return {name: Path(tokenizer_files.freeze(one.to_str(), folder)).name for name, one in make().items()}

    files = workspace.cached(key, freeze, lambda files: all((folder / file).exists() for file in files.values()))
    return {name: str(folder / file) for name, file in files.items()}


def declared_tokens(workspace: Workspace, settings: TokenizerSettings) -> Declared:
    """The special tokens that the files beside a named tokenizer declare."""
    if not (name := settings.name):
        return Declared()
    if os.path.isabs(name):
        return declared_beside(name)
    return declared_on_hub(workspace.pinned(name, "tokenizer.json"), workspace.cache)


def frozen_tokenizer(workspace: Workspace, corpus: Corpus, settings: TokenizerSettings) -> str:
    """The path of the tokenizer, which is fitted on a sample of the corpus unless it is named."""
    name = settings.name
    pinned = workspace.pinned(name, "tokenizer.json") if name and not os.path.isabs(name) else None
    origin = pinned.mark if pinned else workspace.fingerprint(name) if name else corpus.key

    def make() -> dict[str, Tokenizer]:
        if name:
            return {"": tokenizer_files.load(name, settings.lowercase, pinned.revision if pinned else None)}
        return {"": tokenizer_files.fit(settings, corpus.sample(FIT_CHARS, workspace.workers))}

    path = _frozen(workspace, digest("tokenizer", origin, settings.model_dump(exclude={"name"})), make)[""]
    return tokenizer_files.with_special(path, declared_tokens(workspace, settings))


def tokenizers_by_source(workspace: Workspace, corpus: Corpus, settings: TokenizerSettings) -> dict[str, str]:
    def make() -> dict[str, Tokenizer]:
        samples = sample_texts(corpus.listing, corpus.reading, FIT_CHARS // 4, workspace.workers, by_source=True)
        return {source: tokenizer_files.fit(settings, texts) for source, texts in samples.items()}

    return _frozen(
        workspace, digest("tokenizers", corpus.key, corpus.reading.source_field, settings.model_dump()), make
    )
