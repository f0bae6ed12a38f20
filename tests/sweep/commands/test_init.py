"""`init` on corpora laid out as the public ones are. Each commented choice has to work when it is taken."""

import re

import pytest
import yaml
from samples import scores_of, write_jsonl

import keepline

DCLM = "fasttext_openhermes_reddit_eli5_vs_rw_v2_bigram_200k_train_prob"


@pytest.fixture
def pages(documents):
    return [{"text": one["text"][:200]} for one in documents[:8]]


def choices(starter, key):
    return [yaml.safe_load(line)[key] for line in re.findall(rf"^  # ({key}: .*)", starter.path.read_text(), re.M)]


def planned(starter, tokenizer_file, **filtering):
    settings = yaml.safe_load(starter.path.read_text())
    settings["filter"] |= filtering
    return keepline.plan(
        settings | {"out": str(starter.path.parent / "study"), "tokenizer": tokenizer_file, "audit": {"documents": 0}}
    )


@pytest.mark.parametrize(
    ("fields", "written"),
    [(["score", "int_score"], "score"), ([DCLM], DCLM), (["fasttext_score"], "fasttext_score"), (["score"], None)],
)
def test_a_published_score_is_written_in_and_another_is_offered(pages, tmp_path, tokenizer_file, fields, written):
    about = {"dump": "CC-MAIN-2024-10", "language": "en", "token_count": 5}
    records = [
        one | about | {"language_score": 0.61 + at / 50} | dict.fromkeys(fields, at / 2) for at, one in enumerate(pages)
    ]
    starter = keepline.init(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "study.yaml")
    assert (starter.score, starter.source_field, starter.language_field) == (written, "dump", "language")
    taken = {} if written else {"score": choices(starter, "score")[0], "keep": "above"}
    plan = planned(starter, tokenizer_file, before=choices(starter, "before"), **taken)
    assert scores_of(plan).tolist() == [at / 2 for at in range(8)] and plan.all_arms[0].documents == 6


@pytest.mark.parametrize("named", ["", "documents"])
@pytest.mark.parametrize(
    ("container", "file"),
    [
        ("attributes", "attributes/tagger/cc/en_head.json.gz"),
        ("quality_signals", "quality_signals/cc/en_head.signals.json.gz"),
    ],
)
def test_side_files_are_offered(pages, tmp_path, tokenizer_file, named, container, file):
    write_jsonl(tmp_path / "pool" / "documents" / "cc" / "en_head.json.gz", pages)
    lines = [{container: {"q": [[0, 200, at / 8]], "same": [[0, 200, 0.5]], "bucket": "head"}} for at in range(8)]
    write_jsonl(tmp_path / "pool" / file, lines)
    starter = keepline.init(tmp_path / "pool" / named, tmp_path / "study.yaml")
    (offered,) = choices(starter, "score")
    plan = planned(starter, tokenizer_file, score=offered, keep="above")
    assert scores_of(plan).tolist() == [at / 8 for at in range(8)]


def test_partitions_become_the_source_and_groups_of_the_audit(pages, tmp_path):
    for at, one in enumerate(pages):
        record = one | {"meta": f'{{"perplexity": {at}}}'}
        write_jsonl(tmp_path / "pool" / f"site={'ab'[at % 2]}" / f"year={2020 + at // 2}" / "0.jsonl", [record])
    starter = keepline.init(tmp_path / "pool", tmp_path / "study.yaml")
    settings = yaml.safe_load(starter.path.read_text())
    assert (settings["corpus"]["source_field"], settings["audit"]["fields"]) == ("site", ["year"])
    assert choices(starter, "source_field") == ["year"] and choices(starter, "score") == [{"column": "meta.perplexity"}]
