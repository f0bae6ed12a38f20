"""Each document of a token file ends in the declared end token, and text never spells a special one."""

import json
import string

import numpy as np
import pytest
from samples import write_jsonl
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors

import keepline
from keepline import InputError
from keepline.filtering.text.encoders import Encoder

SPECIAL = ["<unk>", "<s>", "</s>"]
ENTRIES = [*SPECIAL, *string.printable[:95], "▁", "</", "s>", "<|endoftext|>", "cat"]
IDS = {token: index for index, token in enumerate(ENTRIES)}
TEXTS = ["cat </s> cat", "</s>", "<s> <unk> a</s>b", "<s>"]


def build(kind="ignore_merges"):
    tokenizer = Tokenizer(
        {
            "unigram": lambda: models.Unigram([(token, -1.0) for token in ENTRIES], 0),
            "wordpiece": lambda: models.WordPiece(IDS, unk_token="<unk>", continuing_subword_prefix=""),
            "wordlevel": lambda: models.WordLevel(IDS, "<unk>"),
            "ignore_merges": lambda: models.BPE(IDS, [], ignore_merges=True),
            "unsplit": lambda: models.BPE(IDS, [("<", "/"), ("s", ">"), ("</", "s>"), ("<", "s>")]),
        }[kind]()
    )
    if kind != "unsplit":
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


@pytest.fixture
def exported(config, tmp_path):
    def export(tokenizer, *overrides, texts=TEXTS, **beside):
        (folder := tmp_path / "tokenizer").mkdir(exist_ok=True)
        tokenizer.save(str(folder / "tokenizer.json"))
        for name, content in beside.items():
            (folder / f"{name}.json").write_text(json.dumps(content))
        corpus = write_jsonl(tmp_path / "in" / "a.jsonl", [{"text": text, "q": 1} for text in texts])
        config.update(corpus=str(corpus), tokenizer=str(folder), filter={"score": {"column": "q"}, "keep": "above"})
        done = keepline.export(config, "export={threshold: 0, tokens: nanogpt}", *overrides)
        return np.fromfile(next((done.folder / "tokens").iterdir()), "<u2").tolist()

    return export


@pytest.mark.parametrize("kind", ["unigram", "wordpiece", "wordlevel", "ignore_merges", "unsplit"])
@pytest.mark.parametrize("marked", [True, False])
def test_text_that_spells_a_special_token_stays_text(exported, config, kind, marked):
    tokenizer = build(kind)
    tokenizer.add_special_tokens(SPECIAL) if marked else tokenizer.add_tokens(SPECIAL)
    ids = exported(tokenizer, tokenizer_config={"eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"})
    assert ids.count(2) == len(TEXTS) and ids[-1] == 2 and 1 not in ids
    assert keepline.plan(config).all_arms[0].unique_tokens == len(ids) - len(TEXTS)
    if kind != "wordlevel":
        spelled = "".join(ENTRIES[index] if index != 2 else "\n" for index in ids)
        assert spelled.replace(" ", "").split() == [text.replace(" ", "") for text in TEXTS]


def test_added_tokens_keep_their_ids(tmp_path):
    tokenizer = build()
    tokenizer.add_tokens([AddedToken("<a>", special=True), "dog", AddedToken("<b>", special=True), "cow"])
    tokenizer.add_special_tokens(["<last>"])
    tokenizer.save(path := str(tmp_path / "t.json"))
    assert Encoder(path).encode(["cow dog cat"])[0].tolist() == tokenizer.encode("cow dog cat").ids
    assert max(Encoder(path).encode(["<a> <b> <last>"])[0]) < len(ENTRIES)


TEMPLATE = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])


@pytest.mark.parametrize(
    ("processor", "beside", "end"),
    [
        (processors.RobertaProcessing(("</s>", 2), ("<s>", 1)), {}, 2),
        (processors.BertProcessing(("</s>", 2), ("<s>", 1)), {"config": ["of something else"]}, 2),
        (processors.Sequence([processors.ByteLevel(), TEMPLATE]), {}, 2),
        (TEMPLATE, {"tokenizer_config": {"eos_token": "<s>"}}, 1),
        (None, {"special_tokens_map": {"eos_token": {"content": "</s>", "lstrip": False}}}, 2),
        (None, {"config": {"eos_token_id": [2, 1]}}, 2),
    ],
)
def test_the_end_token_is_the_declared_one(exported, processor, beside, end):
    tokenizer = build()
    tokenizer.post_processor = processor
    ids = exported(tokenizer, **beside)
    assert ids[-1] == end and ids.count(end) == len(TEXTS)


def test_an_undeclared_end_token_is_asked_for(exported):
    tokenizer = build("wordlevel")
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    with pytest.raises(InputError, match="declares no end token; set export.end_token"):
        exported(tokenizer)
    with pytest.raises(InputError, match="'<eos>' is not in the vocabulary"):
        exported(tokenizer, "export.end_token=<eos>")
    with pytest.raises(InputError, match="also stands for unknown text"):
        exported(tokenizer, "export.end_token=<unk>")
    assert exported(tokenizer, "export.end_token=</s>", texts=["cat </s>"]) == [IDS["cat"], 0, 2]
