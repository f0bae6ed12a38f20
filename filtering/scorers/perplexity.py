"""Perplexity under a Hugging Face causal model."""

from typing import Any, ClassVar

from keepline.filtering.scorers.transformer_base import TransformerScorer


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
