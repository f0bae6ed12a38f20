import base64
import io
import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import read_jsonl, scores_of, token_counts, write_jsonl
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

import keepline
from keepline.filtering.scorers import ratio
from keepline.filtering.text import encoders, tokenizer_files
from keepline.filtering.text.encoders import load_encoder

KINDS = {
    "bpe": {},
    "lowercased bpe": {"lowercase": True},
    "wordpiece": {"model": "wordpiece"},
    "lowercased wordpiece": {"model": "wordpiece", "lowercase": True},
}


def sentencepiece_rules(texts):
    from sentencepiece import SentencePieceTrainer, sentencepiece_model_pb2

    model = io.BytesIO()
    SentencePieceTrainer.train(sentence_iterator=iter(texts[:20]), model_writer=model, model_type="char", minloglevel=2)
    return sentencepiece_model_pb2.ModelProto.FromString(model.getvalue()).normalizer_spec.precompiled_charsmap


def unigram(texts):
    """Laid out as T5's and XLM-R's are."""
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.normalizer = normalizers.Precompiled(sentencepiece_rules(texts))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    settings = {"vocab_size": 1500, "unk_token": "<unk>", "special_tokens": ["<unk>"], "show_progress": False}
    tokenizer.train_from_iterator(texts[::4], trainers.UnigramTrainer(**settings))
    return tokenizer


@pytest.fixture(scope="module", params=[*KINDS, "unigram"])
def fitted(request, documents, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("fitted") / "tokenizer.json")
    texts = [one["text"] for one in documents] + list(encoders.CHECK_TEXTS) * 20
    settings = tokenizer_files.TokenizerSettings(vocab_size=1500, **KINDS.get(request.param, {}))
    (tokenizer_files.fit(settings, texts) if request.param in KINDS else unigram(texts)).save(path)
    return path


def test_the_fast_path_is_taken_and_agrees_on_real_text(fitted, documents):
    texts = [one["text"] for one in documents]
    assert load_encoder(fitted).encode(texts)[1].tolist() == token_counts(fitted, texts)
    assert load_encoder(fitted).fast


def test_it_agrees_on_many_languages(fitted, shared):
    texts = [one["text"] for one in read_jsonl(shared / "other" / "wikipedia_multilingual.jsonl.gz")]
    assert load_encoder(fitted).encode(texts)[1].tolist() == token_counts(fitted, texts)


@given(st.lists(st.text(st.characters(exclude_categories=["Cs"])) | st.text("ab 'sT\n\t1.é"), max_size=5))
def test_it_agrees_on_any_text(fitted, texts):
    texts = ["padding, so that the spot check looks elsewhere " * 9, *texts]
    assert load_encoder(fitted).encode(texts)[1].tolist() == token_counts(fitted, texts)


def test_a_fast_encoder_that_disagrees_is_dropped(tokenizer_file):
    encoder = encoders.Encoder(tokenizer_file)
    encoder.fast = lambda texts, encoded: (np.zeros(len(texts), np.uint32), np.ones(len(texts), np.int64))
    assert encoder.encode(["several words here"])[1].tolist() == token_counts(tokenizer_file, ["several words here"])


def test_a_long_document_is_encoded_in_parts_to_the_same_tokens(fitted, documents, monkeypatch):
    monkeypatch.setattr(encoders, "PART_CHARS", 100)
    text = "\n".join(one["text"] for one in documents[:20])
    assert load_encoder(fitted).encode_slowly([text])[1].tolist() == token_counts(fitted, [text])


def test_truncation_and_padding_in_the_file_do_not_change_counts(config, tokenizer_file, tmp_path):
    tokenizer = Tokenizer.from_file(tokenizer_file)
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=16)
    tokenizer.save(str(tmp_path / "clipped.json"))
    clipped = keepline.plan(config, f"tokenizer={tmp_path / 'clipped.json'}")
    assert clipped.all_arms[0].unique_tokens == keepline.plan(config).all_arms[0].unique_tokens


def test_unknown_or_deleted_text_does_not_lower_a_score(config, fitted, documents, tmp_path):
    prose = next(one["text"] for one in documents if one["source"] == "addresses").strip()
    junk = base64.b32encode(random.Random(0).randbytes(200)).decode()
    texts = [prose, junk, "ᚠᚢᚦᚨᚱᚲ" * 30, prose + "\x01\u0301" * 900, prose + " " * 2000 + "x", "\u0301" * 50]
    config["corpus"] = {"path": str(write_jsonl(tmp_path / "odd.jsonl", [{"text": text} for text in texts]))}
    scores = scores_of(keepline.plan(config, f"tokenizer={fitted}"))
    lossless = json.dumps(load_encoder(fitted).spec["pre_tokenizer"]).count("ByteLevel")
    assert min(scores[[1, 2, 5]]) > 2 * scores[0]
    assert scores[3] >= scores[0]
    assert lossless or scores[4] >= scores[0]


def test_a_shrunken_vocabulary_is_the_one_that_a_smaller_fit_gives(tokenizer_file, documents):
    texts = [one["text"] for one in documents]
    small = tokenizer_files.fit(tokenizer_files.TokenizerSettings(vocab_size=501), texts)
    ids, _ = load_encoder(tokenizer_files.shrink(tokenizer_file, 500)).encode(texts[:1])
    assert ids.tolist() == small.encode(texts[0]).ids


@given(st.text(st.sampled_from("ab é日\x00\x1c\t\n\x0b\x85\xa0\u2003")))
def test_words_are_those_that_python_splits(text):
    spaced, starts, ends = ratio._words(text, text.encode(), set(encoders.unusual_characters(text.encode())))
    assert [spaced[start:end].decode() for start, end in zip(starts, ends, strict=True)] == text.split()
    assert len(spaced.decode()) == len(text)


def test_a_renewed_encoder_gives_the_same_tokens(tokenizer_file, documents, monkeypatch):
    monkeypatch.setattr(encoders, "RENEWED_AFTER_BYTES", 1000)
    encoder, texts = encoders.Encoder(tokenizer_file), [one["text"] for one in documents[:5]]
    encoder.encode(texts)
    first = encoder.fast
    assert encoder.encode(texts)[1].tolist() == token_counts(tokenizer_file, texts)
    assert encoder.fast not in (first, None)
