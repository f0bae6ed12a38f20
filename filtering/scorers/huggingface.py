"""Scores from a Hugging Face model: a regressor or classifier, as in FineWeb-Edu, or a causal model's perplexity."""

from functools import lru_cache
from typing import Any, ClassVar

from pydantic import Field

from keepline.errors import InputError
from keepline.filtering.scorers.base import TextScorer, require
from keepline.filtering.workspace import Workspace
from keepline.settings import PathOrHubName

BATCH_TOKENS = {"cpu": 1024, "cuda": 16_384}
# Only the start of a document is scored, so the rest need not be tokenised.
CHARS_PER_TOKEN_AT_MOST = 100


@lru_cache(1)
def _load(auto_class: str, name: str, version: str) -> tuple[Any, Any]:
    import torch

    transformers = require("transformers", "transformers")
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
    return tokenizer, model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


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
        import torch

        tokenizer, model = _load(self.auto_class, self.model, self._version)
        limit = min(self.max_tokens, tokenizer.model_max_length)
        starts = [text[: limit * CHARS_PER_TOKEN_AT_MOST] for text in texts]
        encoded = tokenizer(starts, truncation=True, max_length=limit)["input_ids"]
        waiting = sorted((index for index, ids in enumerate(encoded) if ids), key=lambda index: -len(encoded[index]))
        scores, done = [float("nan")] * len(texts), 0
        while done < len(waiting):
            rows = waiting[done : done + max(1, BATCH_TOKENS[model.device.type] // len(encoded[waiting[done]]))]
            tensors = [torch.tensor(encoded[row]) for row in rows]
            ids = torch.nn.utils.rnn.pad_sequence(tensors, True, model.config.pad_token_id or 0).to(model.device)
            mask = torch.nn.utils.rnn.pad_sequence(list(map(torch.ones_like, tensors)), True).to(model.device)
            with torch.inference_mode():
                for row, score in zip(rows, self.score_padded(model, ids, mask).tolist(), strict=True):
                    scores[row] = score
            done += len(rows)
        return scores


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
        import torch
        from torch.nn.functional import cross_entropy

        logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits
        # A document at a time, so that no second tensor as large as the logits is made.
        rows = zip(logits, ids, mask.sum(dim=1).tolist(), strict=True)
        return torch.stack([cross_entropy(own[: length - 1], tokens[1:length]) for own, tokens, length in rows]).exp()
