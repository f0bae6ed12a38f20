"""Scores from a Hugging Face model: a regressor or classifier, as in FineWeb-Edu, or a causal model's perplexity."""

from functools import lru_cache
from typing import Any, ClassVar

from pydantic import Field

from keepline.errors import InputError
from keepline.filtering.scorers.base import TextScorer, require
from keepline.filtering.workspace import Workspace
from keepline.settings import PathOrHubName

# Only the start of a document is scored, so the rest need not be tokenised.
CHARS_PER_TOKEN_AT_MOST = 100


@lru_cache(1)
def _load(auto_class: str, name: str, version: str) -> tuple[Any, Any]:
    import torch

    from keepline.filtering.text.neural import on_every_device

    transformers = require("transformers")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    # A Hub model's version is name@revision.
    options = {"trust_remote_code": False, "revision": version.partition("@")[2] or "main"}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        model, found = getattr(transformers, auto_class).from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, **options
        )
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the model {name}: {error}") from None
    if found["missing_keys"]:
        raise InputError(f"{name} has no trained weights for {min(found['missing_keys'])}; it is another kind of model")
    return tokenizer, on_every_device(model)


class TransformerScorer(TextScorer):
    """Scores the first `max_tokens` of each document."""

    main_setting: ClassVar[str] = "model"
    neural: ClassVar[bool] = True
    auto_class: ClassVar[str]

    model: PathOrHubName
    max_tokens: int = Field(512, ge=2)

    def version(self, workspace: Workspace) -> str:
        return workspace.fingerprint(self.model)

    def identity(self) -> object:
        return self.model_dump() | {"model": self._version}

    def score_padded(self, model: Any, ids: Any, mask: Any) -> Any:
        """A tensor of one score for each row of right-padded `ids`."""
        raise NotImplementedError

    def score_texts(self, texts: list[str]) -> list[float]:
        from keepline.filtering.text.neural import score_rows

        tokenizer, models = _load(self.auto_class, self.model, self._version)
        limit = min(self.max_tokens, tokenizer.model_max_length)
        starts = [text[: limit * CHARS_PER_TOKEN_AT_MOST] for text in texts]
        return score_rows(models, tokenizer(starts, truncation=True, max_length=limit)["input_ids"], self.score_padded)


class SequenceClassifier(TransformerScorer):
    keep: ClassVar[str | None] = "above"
    auto_class: ClassVar[str] = "AutoModelForSequenceClassification"

    label: str | None = None

    def score_padded(self, model: Any, ids: Any, mask: Any) -> Any:
        logits = model(input_ids=ids, attention_mask=mask).logits
        if logits.size(1) == 1:
            return logits[:, 0]
        columns = {name: column for column, name in model.config.id2label.items()}
        if self.label not in columns:
            raise InputError(f"{self.model} has several labels; set `label` to one of: {', '.join(columns)}")
        return logits.softmax(dim=1)[:, columns[self.label]]


class Perplexity(TransformerScorer):
    """A document of one token predicts nothing, and so has no score."""

    keep: ClassVar[str | None] = "below"
    auto_class: ClassVar[str] = "AutoModelForCausalLM"

    def score_padded(self, model: Any, ids: Any, mask: Any) -> Any:
        from keepline.filtering.text.neural import perplexities

        return perplexities(model, ids, mask)
