"""Perplexity under a Hugging Face causal model."""

from typing import Any, ClassVar

from keepline.filtering.scorers.transformer_base import TransformerScorer


class Perplexity(TransformerScorer):
    """A document of one token predicts nothing, and so has no score."""

    keep: ClassVar[str | None] = "below"
    auto_class: ClassVar[str] = "AutoModelForCausalLM"

    def score_padded(self, model: Any, ids: Any, mask: Any) -> Any:
        logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, :-1]
        losses = logits.logsumexp(dim=2) - logits.gather(2, ids[:, 1:, None])[..., 0]
        return ((losses * mask[:, 1:]).sum(dim=1) / mask[:, 1:].sum(dim=1)).exp()
