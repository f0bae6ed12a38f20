"""Tokenise an evaluation for one proxy vocabulary."""

from functools import lru_cache

from keepline.files import read_json
from keepline.filtering.text.encoders import Encoder, load_encoder
from keepline.sweep.execution.jobs import EvaluationSpec
from keepline.sweep.method.suite import Item
from keepline.trainers.stream import token_dtype
from keepline.trainers.tasks import ChoiceTask, Example, FinetuneTask, Question, Task, TextTask

TRAINING_ITEMS_PER_DEV_ITEM = 4


def question_of(item: Item, encoder: Encoder) -> Question:
    """An answer is tokenised with its context and split off after it, as lm-evaluation-harness does."""
    context, *wholes = encoder.encode_each([item["context"], *(item["context"] + answer for answer in item["answers"])])
    answers = [whole[len(context) :].tolist() or whole[-1:].tolist() for whole in wholes]
    return Question(context.tolist(), answers, item["right"], len(item["answers"][item["right"]].encode()))


@lru_cache(32)
def task_of(spec: EvaluationSpec, tokenizer: str, end_token: int) -> Task:
    stored, encoder = read_json(spec.file), load_encoder(tokenizer)
    items = stored["items"][: spec.count]
    if stored["kind"] == "text":
        texts = [item["text"] for item in items]
        tokens, _ = encoder.encode_ended(texts, end_token, token_dtype(end_token))
        return TextTask(tokens, sum(len(text.encode()) for text in texts))
    if stored["kind"] != "finetune":
        return ChoiceTask([question_of(item, encoder) for item in items])
    labels = sorted({item["label"] for item in (*stored["items"], *stored["train"])})

    def example(item: Item) -> Example:
        return Example([ids.tolist() for ids in encoder.encode_each(item["sentences"])], labels.index(item["label"]))

    train = stored["train"][: spec.count * TRAINING_ITEMS_PER_DEV_ITEM]
    return FinetuneTask(list(map(example, train)), list(map(example, items)), len(labels))
