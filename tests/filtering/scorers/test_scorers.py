import math
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from samples import read_jsonl, scores_of, write_jsonl
from scipy.special import logit
from tokenizers import Tokenizer

import keepline
from keepline import InputError


def scored(config, score, keep=None):
    return scores_of(keepline.plan(config | {"filter": {"score": score, "keep": keep}}))


@pytest.fixture
def texts(documents):
    return [one["text"] for one in documents]


def test_fasttext_equals_its_library(config, documents, texts, tmp_path):
    import fasttext

    lines = [" ".join(text.strip().splitlines()) for text in texts]
    labelled = [f"__label__{one['source']} {line}\n" for one, line in zip(documents, lines, strict=True)]
    (tmp_path / "train.txt").write_text("".join(labelled))
    # fastText leaves part of its matrix unset when it trains on fewer than ten threads.
    script = "import fasttext; fasttext.train_supervised('train.txt', dim=8, thread=12, verbose=0).save_model('m.bin')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    model = fasttext.load_model(str(tmp_path / "m.bin"))
    expected = [dict(zip(*model.predict(line, k=2), strict=True))["__label__addresses"] for line in lines]
    assert scored(config, {"fasttext": {"model": str(tmp_path / "m.bin"), "label": "addresses"}}) == pytest.approx(
        expected
    )
    with pytest.raises(InputError, match="no label 'hq'.*__label__code"):
        scored(config, {"fasttext": str(tmp_path / "m.bin")})


def test_the_trained_classifier_equals_scikit_learn_and_finds_the_reference(
    config, documents, texts, held_out, monkeypatch
):
    from keepline.filtering.scorers import classifier

    models, fit = [], classifier.fit
    monkeypatch.setattr(classifier, "fit", lambda *args: models.append(fit(*args)) or models[0])
    scores = scored(config, {"classifier": str(held_out)})
    assert scores == pytest.approx(models[0].predict_proba(classifier.features(texts))[:, 1])
    prose = np.array([one["source"] == "addresses" for one in documents])
    assert np.quantile(scores[prose], 0.1) > np.quantile(scores[~prose], 0.9)


def test_a_reference_may_be_one_long_text_file(config, documents, held_out, tmp_path):
    (reference := tmp_path / "reference.txt").write_text("\n".join(one["text"] for one in read_jsonl(held_out)))
    scores, prose = scored(config, {"classifier": str(reference)}), [one["source"] == "addresses" for one in documents]
    assert np.quantile(scores[prose], 0.1) > np.quantile(scores[np.logical_not(prose)], 0.9)


@pytest.fixture
def with_a_long_document(config, documents, tmp_path):
    """The last document is the ten before it, each one passage long."""
    parts = [one["text"].ljust(2000) for one in documents if one["source"] == "code"][:10]
    records = [*documents[100:], *({"text": text} for text in (*parts, "".join(parts)))]
    return config | {"corpus": {"path": str(write_jsonl(tmp_path / "long.jsonl", records))}}


def test_the_classifier_scores_a_long_document_as_it_does_its_passages(with_a_long_document, held_out):
    odds = logit(scored(with_a_long_document, {"classifier": str(held_out)}))
    assert odds[-1] == pytest.approx(odds[-11:-1].mean(), abs=1e-4)


def test_kenlm_equals_its_library(config, texts, tmp_path):
    kenlm = pytest.importorskip("kenlm")

    counts = Counter(word for text in texts for word in text.split() if word.isalpha())
    unigrams = [f"{math.log10(count / counts.total()):.4f}\t{word}\t-0.1" for word, count in counts.most_common(300)]
    unigrams += ["-5\t<unk>\t0", "-99\t<s>\t-0.1", "-1.5\t</s>\t0"]
    head, tail = "\\data\\\nngram 1=303\nngram 2=1\n\n\\1-grams:\n", "\n\n\\2-grams:\n-0.4\tof the\n\n\\end\\\n"
    arpa = head + "\n".join(unigrams) + tail
    (tmp_path / "m.arpa").write_text(arpa)
    model = kenlm.Model(str(tmp_path / "m.arpa"))
    lines = [[line for line in text.split("\n") if line.strip()] for text in texts]
    logs = [[log for line in document for log, *_ in model.full_scores(line)] for document in lines]
    assert scored(config, {"kenlm": str(tmp_path / "m.arpa")}) == pytest.approx(
        [10 ** -np.mean(one) for one in logs], rel=1e-4
    )


def test_kenlm_with_sentencepiece_reads_text_as_ccnet_does(config, texts, tmp_path):
    kenlm = pytest.importorskip("kenlm")
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix=tmp_path / "sp", vocab_size=200, model_type="bpe", minloglevel=2
    )
    splitter = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "sp.model"))
    unigrams = "".join(f"{-1 - index / 50}\t{splitter.id_to_piece(index)}\t0\n" for index in range(200))
    arpa = f"\\data\\\nngram 1=200\nngram 2=1\n\n\\1-grams:\n{unigrams}\n\\2-grams:\n-0.4\te t\n\n\\end\\\n"
    (tmp_path / "m.arpa").write_text(arpa)
    model = kenlm.Model(str(tmp_path / "m.arpa"))
    text, normal = " The CAFÉ—“No. 42”…\nCosts ５％\x07 ", 'the cafe - "no. 00"...costs 0%'
    config["corpus"] = str(write_jsonl(tmp_path / "one.jsonl", [{"text": text}]))
    files = {"model": str(tmp_path / "m.arpa"), "sentencepiece": str(tmp_path / "sp.model")}
    for options, lines in (({}, [normal]), ({"normalize": False}, text.split("\n"))):
        pieces = [" ".join(splitter.encode(line, out_type=str)) for line in lines]
        logs = [log for line in pieces for log, *_ in model.full_scores(line)]
        assert scored(config, {"kenlm": files | options}) == pytest.approx([10 ** -np.mean(logs)], rel=1e-4)


@pytest.mark.parametrize("kind", ["regressor", "classifier", "causal"])
def test_hugging_face_scorers_equal_transformers_called_one_by_one(config, texts, tokenizer_file, tmp_path, kind):
    import torch
    import transformers

    torch.manual_seed(0)
    size = {
        "vocab_size": 2000,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "initializer_range": 0.5,
    }
    if kind == "causal":
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=16, **size))
    else:
        labels = 1 if kind == "regressor" else 3
        model = transformers.BertForSequenceClassification(
            transformers.BertConfig(intermediate_size=16, num_labels=labels, **size)
        )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_file(tokenizer_file))
    for part in (model.eval(), tokenizer):
        part.save_pretrained(tmp_path / "model")
    options = {"model": str(tmp_path / "model"), "max_tokens": 200}

    scores = scored(
        config, {"perplexity": options} if kind == "causal" else {"huggingface": options | {"label": "LABEL_2"}}
    )

    for text, score in list(zip(texts, scores, strict=True))[::7]:
        ids = tokenizer(text, truncation=True, max_length=200, return_tensors="pt")["input_ids"]
        with torch.no_grad():
            output = model(ids, labels=ids) if kind == "causal" else model(ids)
        expected = (
            output.loss.exp()
            if kind == "causal"
            else output.logits[0, 0]
            if labels == 1
            else output.logits.softmax(1)[0, 2]
        )
        assert score == pytest.approx(float(expected), rel=1e-3, abs=1e-4)
    if kind == "causal":
        with pytest.raises(InputError, match="no trained weights"):
            scored(config, {"huggingface": options})


def test_a_python_function_is_rescored_when_its_file_changes(config, documents, texts, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("def score(text):\n    return len(text)\n")
    assert scored(config, {"python": f"{file}:score"}, "above").tolist() == list(map(len, texts))
    file.write_text("def score(text):\n    return -len(text)\n")
    assert scored(config, {"python": f"{file}:score"}, "above")[0] == -len(texts[0])
    file.write_text("def score(record):\n    return record['quality']\n")
    by_record = {"python": {"function": f"{file}:score", "takes": "record"}}
    assert scored(config, by_record, "above").tolist() == [one["quality"] for one in documents]
    with pytest.raises(InputError, match=r"line 1: .*gave no number \(TypeError"):
        scored(config, {"python": f"{file}:score"}, "above")


def test_redpajama_side_files(config, documents, tmp_path):
    signals = [
        {"id": one["id"], "quality_signals": {"q": [[0, 10, one["quality"]], [10, 40, 1.0], [40, 50, None]]}}
        for one in documents
    ]
    for name, part in (("a", signals[:150]), ("b", signals[150:])):
        write_jsonl(tmp_path / "signals" / f"{name}.signals.json.gz", part)
    score = {"side_file": {"path": str(tmp_path / "signals"), "name": "q"}}
    assert scored(config, score, "above") == pytest.approx([(one["quality"] + 3) / 4 for one in documents])
    write_jsonl(tmp_path / "signals" / "b.signals.json.gz", signals[:149:-1])
    with pytest.raises(InputError, match="same documents in the same order"):
        scored(config, score, "above")


def test_real_dolma_attributes(config, shared):
    folder = shared / "formats" / "dolma"
    config["corpus"] = {"path": str(folder)}
    name = "sample__random_number_v1__random"
    expected = [one["attributes"][name][0][2] for one in read_jsonl(folder / "attributes" / "sample" / "000.json.gz")]
    assert (
        scored(config, {"side_file": {"path": str(folder / "attributes" / "sample"), "name": name}}, "below").tolist()
        == expected
    )


def test_datasets_and_datatrove_keep_the_same_documents(config, documents, tokenizer_file, tmp_path):
    import datasets
    from datatrove.pipeline.filters import LambdaFilter
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import TokensCounter

    write_jsonl(tmp_path / "data" / "c.jsonl", [one | {"id": f"copy {one['id']}"} for one in documents[:20]])
    export = keepline.export(config, "corpus.dedup=none", "export.threshold=0.31")
    ours = sorted(one["id"] for one in read_jsonl(*(export.folder / "kept").iterdir()))

    tokenizer = Tokenizer.from_file(tokenizer_file)
    dataset = datasets.Dataset.from_list(read_jsonl(*(tmp_path / "data").iterdir()))
    assert ours == sorted(
        dataset.filter(lambda one: len(tokenizer.encode(one["text"])) / len(one["text"]) <= 0.31)["id"]
    )
    stream = None
    keep = LambdaFilter(lambda one: one.metadata["token_count"] / len(one.text) <= 0.31)
    for step in (JsonlReader(str(tmp_path / "data")), TokensCounter(tokenizer_file), keep):
        stream = step(stream)
    assert ours == sorted(one.id for one in stream)
    assert 50 < len(ours) < 270
