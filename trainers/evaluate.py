"""Score a trained model on any task."""

from keepline.trainers.finetune import score_finetuned
from keepline.trainers.hardware import Hardware
from keepline.trainers.likelihood import score_choices, score_text
from keepline.trainers.model import Transformer
from keepline.trainers.tasks import ChoiceTask, Metrics, Task, TextTask


def evaluate(model: Transformer, task: Task, seed: int, hardware: Hardware) -> Metrics:
    """Evaluation runs in full precision: bf16 would round away differences as small as those between arms."""
    if isinstance(task, TextTask):
        return score_text(model, task, hardware)
    if isinstance(task, ChoiceTask):
        return score_choices(model, task, hardware)
    return score_finetuned(model, task, seed, hardware)
