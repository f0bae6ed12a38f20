"""A Hugging Face sequence regressor, as in FineWeb-Edu, or the probability of one label of a classifier."""

from typing import Any, ClassVar

from keepline.errors import InputError
from keepline.filtering.scorers.transformer_base import TransformerScorer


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
