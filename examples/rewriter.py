"""Rewrite documents with a small open instruction model. In a config:

    corpus:
      rewrites: {function: examples/rewriter.py:rewrite}

It needs `pip install '.[transformers]'`. A model this small shows the mechanics. For a real decision, use the model and
the prompt that will rewrite the real run's text.
"""

from functools import cache
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Rewrite this passage as clear, plain prose. Keep its facts.\n\n{passage}"
PASSAGE_CHARS, NEW_TOKENS, BATCH = 600, 140, 48


@cache
def _load() -> tuple[Any, Any]:
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    # The stored weights are bf16, which many CPUs emulate slowly.
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32 if device == "cpu" else "auto")
    return AutoTokenizer.from_pretrained(MODEL, padding_side="left"), model.to(device)


def _rewrite_passages(passages: list[str]) -> list[str]:
    tokenizer, model = _load()
    chats = [[{"role": "user", "content": PROMPT.format(passage=passage)}] for passage in passages]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    outputs = model.generate(**inputs.to(model.device), max_new_tokens=NEW_TOKENS, repetition_penalty=1.1)
    return list(tokenizer.batch_decode(outputs[:, inputs["input_ids"].size(1) :], skip_special_tokens=True))


def rewrite(texts: list[str]) -> list[str]:
    """One rewrite for each text, made a passage at a time."""
    starts = [(at, start) for at, text in enumerate(texts) for start in range(0, len(text), PASSAGE_CHARS)]
    pieces: list[list[str]] = [[] for _ in texts]
    for first in range(0, len(starts), BATCH):
        batch = starts[first : first + BATCH]
        passages = [texts[at][start : start + PASSAGE_CHARS] for at, start in batch]
        for (at, _), piece in zip(batch, _rewrite_passages(passages), strict=True):
            pieces[at].append(piece.strip())
    return ["\n".join(own) for own in pieces]
