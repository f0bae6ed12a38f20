"""Tokenizers and model scorers, against the best batched use of their libraries. keepline also plans."""

import json
import os
import runpy
from functools import partial
from pathlib import Path

import numpy as np
from against_datatrove import compare
from timing import CORES, Bench, command, on_every_core, records_in, timed

UNIGRAM_MODELS = ("FacebookAI/xlm-roberta-base", "google-t5/t5-small")


def _scores(bench: Bench, name: str) -> np.ndarray:
    import pyarrow.parquet as pq

    tables = [pq.read_table(file) for file in (bench.work / f"{name}-study").glob("scores/*/*.parquet")]
    return np.sort(np.concatenate([table["score"].drop_null().to_numpy() for table in tables]))


def _sentencepiece_bpe(bench: Bench) -> str:
    """Laid out as Llama 2's is."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.pre_tokenizer, reserved = pre_tokenizers.Metaspace(), ["<unk>", *(f"<0x{n:02X}>" for n in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=32_000, special_tokens=reserved, limit_alphabet=1000, show_progress=False)
    tokenizer.train_from_iterator((one["text"][:8000] for one in bench.records[1::8]), trainer)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    spec = json.loads(tokenizer.to_str()) | {"pre_tokenizer": None, "added_tokens": []}
    (file := bench.work / "sentencepiece.json").write_text(json.dumps(spec))
    return str(file)


def _count_files(file: str, corpus: Path, rank: int) -> int:
    os.environ["RAYON_NUM_THREADS"] = "1"
    from keepline.filtering.text.encoders import Encoder

    encode, files = Encoder(file).reference.encode_batch_fast, sorted(corpus.iterdir())[rank::CORES]
    batches = ([one["text"] for one in records_in(shard)] for shard in files)
    return sum(len(found) for texts in batches for found in encode(texts, add_special_tokens=False))


def unigram(bench: Bench) -> None:
    """A whole plan without the audit, against `tokenizers` only counting."""
    from huggingface_hub import hf_hub_download

    files = {name: hf_hub_download(name, "tokenizer.json") for name in UNIGRAM_MODELS}
    for number, (name, file) in enumerate((files | {"SentencePiece BPE": _sentencepiece_bpe(bench)}).items()):
        ours = command("plan", bench.config(f"pieces-{number}", bench.corpus(), tokenizer=file))
        theirs, counts = timed(on_every_core, partial(_count_files, file, bench.corpus()))
        apart = sum(counts) - bench.read(f"pieces-{number}", "plan.json")["arms"][0]["unique_tokens"]
        print(f"{name}: {theirs / ours:.1f}x ({ours:.1f} s against {theirs:.1f} s); the counts differ by {apart}")


def _predict(model: object, texts: list[str]) -> list[float]:
    found = model.predict([" ".join(text.strip().splitlines()) for text in texts], k=-1)
    return [values[labels.index("__label__hq")] for labels, values in zip(*found, strict=True)]


def _predict_files(model_file: Path, corpus: Path, rank: int) -> list[float]:
    from fasttext import load_model

    model, files = load_model(str(model_file)), sorted(corpus.iterdir())[rank::CORES]
    return [score for file in files for score in _predict(model, [one["text"] for one in records_in(file)])]


def fasttext(bench: Bench) -> None:
    from fasttext import load_model

    from keepline.filtering.scorers.fasttext_model import FastText

    web, wikipedia = (records_in(*sorted((bench.data / folder).iterdir())) for folder in ("web", "curated"))
    runpy.run_path(str(Path(__file__).parents[1] / "scorers.py"))["write_models"](web, wikipedia, bench.work)
    model, times = bench.work / "ft.bin", []
    for name, corpus in (("fasttext", bench.corpus()), ("fasttext-tiny", bench.tiny)):
        ours = command("plan", bench.config(name, corpus, filter={"score": {"fasttext": str(model)}}))
        theirs, scores = timed(on_every_core, partial(_predict_files, model, corpus))
        assert np.allclose(_scores(bench, name), np.sort(np.concatenate(scores)))
        times.append((ours, theirs))
    compare("fastText, the whole plan", times[0][0], times[1][0], times[0][1], times[1][1])

    texts, scorer, loaded = [one["text"] for one in bench.records], FastText(model=model), load_model(str(model))
    scorer.score_texts(texts[:1])
    ours, theirs = (
        min(timed(work, texts)[0] for _ in range(2)) for work in (scorer.score_texts, partial(_predict, loaded))
    )
    print(f"  the scorer alone, on text in memory: {theirs / ours:.2f}x ({ours:.1f} s against {theirs:.1f} s)")


def _direct(kind: str, tokenizer: object, model: object, texts: list[str], batch: int) -> np.ndarray:
    """Sorted by length, so that little is padding."""
    import torch

    texts, scores = sorted(texts, key=len), []
    for start in range(0, len(texts), batch):
        inputs = tokenizer(
            texts[start : start + batch], truncation=True, max_length=256, padding=True, return_tensors="pt"
        )
        with torch.inference_mode():
            logits = model(**inputs).logits
            if kind == "perplexity":
                wanted = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)[:, 1:]
                losses = torch.nn.functional.cross_entropy(
                    logits[:, :-1].flatten(0, 1), wanted.flatten(), reduction="none"
                )
                logits = (losses.view(wanted.shape).sum(1, keepdim=True) / (wanted >= 0).sum(1, keepdim=True)).exp()
        scores += logits[:, 0].tolist()
    return np.sort(scores)


MODELS = {
    "huggingface": ("AutoModelForSequenceClassification", "cross-encoder/ms-marco-MiniLM-L6-v2", 192),
    "perplexity": ("AutoModelForCausalLM", "distilbert/distilgpt2", 32),
}


def transformers(bench: Bench) -> None:
    """Through the Python API, with both models loaded beforehand."""
    import transformers as library

    import keepline

    for kind, (auto_class, name, documents) in MODELS.items():
        records = bench.records[:documents]
        score = {"score": {kind: {"model": name, "max_tokens": 256}}}
        keepline.plan(bench.config(f"{kind}-warm", bench.tiny, filter=score))
        ours, _ = timed(keepline.plan, bench.config(kind, bench.corpus(kind, records, 1), filter=score))
        tokenizer, model = (
            library.AutoTokenizer.from_pretrained(name),
            getattr(library, auto_class).from_pretrained(name),
        )
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        direct = partial(_direct, kind, tokenizer, model.eval())
        direct(["warm up"], 1)
        tried = {batch: timed(direct, [one["text"] for one in records], batch) for batch in (1, 4, 16)}
        best = min(tried, key=lambda batch: tried[batch][0])
        theirs, scores = tried[best]
        assert np.allclose(_scores(bench, kind), scores, rtol=1e-3, atol=1e-3)
        print(f"{kind}: {theirs / ours:.2f}x ({ours:.1f} s against {theirs:.1f} s in batches of {best})")
