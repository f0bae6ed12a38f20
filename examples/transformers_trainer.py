"""A trainer of your own: a Llama model under the transformers Trainer.

In a config:  trainer: {function: examples/transformers_trainer.py:train}
For a trial that waits in a folder, wherever that has been copied:  python transformers_trainer.py FOLDER
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainingArguments, set_seed


class Windows(torch.utils.data.Dataset):
    def __init__(self, token_file: str, dtype: str, length: int) -> None:
        self.windows = np.memmap(token_file, dtype, "r").reshape(-1, length)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        ids = torch.from_numpy(self.windows[index].astype(np.int64))
        return {"input_ids": ids, "labels": ids}


class InOrder(Trainer):
    """The token file is already shuffled and repeated as the arm requires, so it is read once, in order."""

    def _get_train_sampler(self, *args: object) -> torch.utils.data.Sampler:
        return torch.utils.data.SequentialSampler(self.train_dataset)


@torch.inference_mode()
def bits_per_byte(model: LlamaForCausalLM, evaluation: dict, dtype: str, length: int, end_token: int) -> float:
    targets = torch.from_numpy(np.fromfile(evaluation["token_file"], dtype).astype(np.int64))
    targets = torch.cat([targets, targets.new_full((-len(targets) % length,), end_token)]).to(model.device)
    inputs, nats = targets.roll(1).view(-1, length), 0.0
    for shown, wanted in zip(inputs.split(16), targets.view(-1, length).split(16), strict=True):
        logits = model(shown).logits.flatten(0, 1).float()
        nats += float(
            torch.nn.functional.cross_entropy(logits, wanted.flatten(), ignore_index=end_token, reduction="sum")
        )
    return nats / math.log(2) / evaluation["bytes"]


def train(trial: dict) -> dict[str, float]:
    set_seed(trial["seed"])
    length, width, dtype = trial["sequence_length"], trial["width"], trial["token_dtype"]
    size = LlamaConfig(
        vocab_size=trial["vocab_size"],
        hidden_size=width,
        intermediate_size=8 * width // 3,
        num_hidden_layers=trial["layers"],
        num_attention_heads=max(1, width // 64),
        max_position_embeddings=length,
        use_cache=False,
    )
    settings = TrainingArguments(
        output_dir=trial["folder"],
        num_train_epochs=1,
        per_device_train_batch_size=trial["batch_tokens"] // length,
        learning_rate=trial["learning_rate"] or min(5e-3, 0.5 / width),
        weight_decay=trial["weight_decay"],
        adam_beta2=0.95,
        warmup_steps=0.05,
        bf16=torch.cuda.is_available() or torch.cpu.get_capabilities().get("avx512_bf16", False),
        use_cpu=not torch.cuda.is_available(),
        seed=trial["seed"],
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    trainer = InOrder(LlamaForCausalLM(size), settings, train_dataset=Windows(trial["token_file"], dtype, length))
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    metrics = {
        name: bits_per_byte(trainer.model.eval(), one, dtype, length, trial["end_token"])
        for name, one in trial["evaluations"].items()
    }
    return metrics | {"tokens_trained": trainer.state.global_step * trial["batch_tokens"]}


if __name__ == "__main__":
    here = Path(sys.argv[1])
    waiting = json.loads((here / "trial.json").read_text()) | {"folder": str(here)}
    for part in (waiting, *waiting["evaluations"].values()):
        part["token_file"] = str(here / Path(part["token_file"]).name)
    print(json.dumps(train(waiting)))
