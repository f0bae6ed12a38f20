"""Which files of a folder are read, under what names, and which are passed over."""

import json
import os

import fsspec
import pytest
from samples import read_jsonl, write_jsonl

import keepline
from keepline import InputError
from keepline.files import digest
from keepline.filtering.readers.documents import read_documents
from keepline.filtering.readers.fingerprints import fingerprints
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.readers.shards import fingerprinted, list_shards
from keepline.workers import LocalWorkers


def make(folder, *names):
    for name in names:
        write_jsonl(folder / name, [{"text": name}])
    return folder


def listed(*paths, leave_out=(), **settings):
    return list_shards(ReaderSettings(path=paths, **settings), [str(path) for path in leave_out])


def names(listing):
    return [name for shard in listing.shards for name in shard.names]


def records(*paths, **settings):
    reading = ReaderSettings(path=paths, **settings)
    batches = (batch for shard in list_shards(reading).shards for batch in read_documents(shard, reading))
    return [record for batch in batches for record in batch.records]


def test_text_files_are_read_beside_records_and_the_rest_is_named(tmp_path):
    make(tmp_path, "a.jsonl", "books/b.txt", "books/README.md", ".git/a/b.json", ".git/c.txt", "x/logo.png")
    make(tmp_path, "documents/d.jsonl", "attributes/d.jsonl", "old/study.json", "old/export/kept/a.jsonl")
    (tmp_path / "x" / "stats.csv").write_text("rows\n1\n")
    assert names(listed(tmp_path)) == ["a.jsonl", "documents/d.jsonl", "books/b.txt"]
    assert listed(tmp_path).passed_over == {
        ".git/": "hidden",
        "attributes/": "side files of the documents",
        "books/README.md": "describes the data",
        "old/": "a keepline study",
        "x/logo.png": "not a known format",
        "x/stats.csv": "a table without 'text'",
    }
    assert names(listed(tmp_path / "**" / "*.jsonl")) == ["a.jsonl", "documents/d.jsonl"]
    assert names(listed(tmp_path / "**")) == names(listed(tmp_path))


@pytest.mark.parametrize(
    ("read", "held"),
    [
        ("data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl data/extra-00000-of-00001.jsonl"),
        ("en/c4-train.00000-of-01024.json", "en/c4-validation.00000-of-00008.json"),
        ("train/00.jsonl train/test-cases.jsonl", "val.jsonl test/00.jsonl my_eval/train.jsonl"),
        ("train_sft.jsonl web.jsonl latest.jsonl", "test_sft.jsonl dev1.jsonl"),
        ("training-data/train.jsonl", "training-data/valid.jsonl"),
        ("web.jsonl dev.to.jsonl unit-test-docs.jsonl", "test.jsonl"),
        ("wiki.train.raw", "wiki.test.raw wiki.valid.raw"),
        ("night_train.txt blood_test.txt test.txt", ""),
        ("validation.jsonl test.jsonl", ""),
    ],
)
def test_held_out_splits_are_passed_over_unless_named(tmp_path, read, held):
    listing = listed(make(tmp_path, *read.split(), *held.split()))
    assert {url for shard in listing.shards for url in shard.urls} == {str(tmp_path / name) for name in read.split()}
    assert listing.passed_over == dict.fromkeys(held.split(), "a held-out split")
    for name in held.split():
        assert len(names(listed(tmp_path, tmp_path / name))) == len(read.split()) + 1


def test_a_dataset_card_says_what_the_splits_are(tmp_path):
    files = [{"split": "train", "path": "a/*"}, {"split": "probe", "path": ["b/*.jsonl"]}]
    card = json.dumps({"configs": [{"config_name": "default", "data_files": files}]})
    (make(tmp_path, "a/0.jsonl", "b/0.jsonl") / "README.md").write_text(f"---\n{card}\n---\n# About\n")
    assert records(tmp_path) == [{"text": "a/0.jsonl"}]


def test_a_saved_dataset_is_read_as_datasets_loads_it(tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_list([{"text": name}]) for name in ("train", "val", "unseen")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    for split in datasets.load_from_disk(tmp_path).values():
        split.map(lambda row: {"text": "mapped"})
    datasets.load_from_disk(tmp_path / "train").map(dict, cache_file_name=str(tmp_path / "train" / "mine.arrow"))
    assert len(list(tmp_path.rglob("*.arrow"))) == 7
    assert records(tmp_path) == records(tmp_path / "*" / "*.arrow") == [{"text": "train"}]
    assert records(tmp_path / "val") == [{"text": "val"}]
    assert listed(tmp_path).passed_over["train/mine.arrow"] == "not among the saved dataset's files"


def test_partition_folders_are_fields_and_stay_in_an_export(config, tmp_path):
    parts = ["lang=hi/year=2020/p.jsonl", "lang=pt%2FBR/year=__HIVE_DEFAULT_PARTITION__/p.jsonl"]
    folder = tmp_path / "run=7" / "parts"
    for name in parts:
        write_jsonl(folder / name, [{"text": "the same bytes"}])
    expected = [{"lang": "hi", "year": "2020"}, {"lang": "pt/BR", "year": None}]
    expected = [one | {"text": "the same bytes"} for one in expected]
    assert records(folder) == expected
    for inside in ("lang=hi", "lang=hi/year=2020", parts[0], "lang=h*/*/*"):
        assert records(folder / inside) == expected[:1] and names(listed(folder / inside)) == parts[:1]
    assert len({shard.fingerprint for shard in fingerprinted(listed(folder), tmp_path, LocalWorkers()).shards}) == 2

    config["corpus"] = {"path": str(folder), "source_field": "lang", "dedup": "none"}
    kept = keepline.export(config, "export.threshold=100%").folder / "kept"
    assert records(kept) == expected and read_jsonl(kept / parts[1]) == [{"text": "the same bytes"}]
    texts = make(tmp_path / "texts", "source=a/1.txt", "source=b/1.txt")
    assert [one["source"] for one in records(texts) + records(texts, lines=True)] == list("abab")


def test_links_neither_stop_the_listing_nor_double_a_file(tmp_path):
    data = make(tmp_path / "data", "b.jsonl", "real/c.jsonl")
    make(tmp_path, "outside/d.jsonl", "unrelated.jsonl")
    links = {".#lock.jsonl": "gone", "gone": "gone", "a.jsonl": "b.jsonl", "alias": "real", "real/up": ".."}
    for name, target in (links | {"top": "..", "more": "../outside"}).items():
        (data / name).symlink_to(target)
    os.link(data / "b.jsonl", data / "hard.jsonl")
    for path in (data, data / "**" / "*.jsonl"):
        assert names(listed(path)) == ["b.jsonl", "more/d.jsonl", "real/c.jsonl"]
    assert {name.rstrip("/") for name in listed(data).passed_over} == {*links, "top", "hard.jsonl"}
    (data / "lost.jsonl").symlink_to("gone.jsonl")
    with pytest.raises(InputError, match="lost.jsonl is a link that leads nowhere"):
        listed(data)


def test_evaluation_sets_are_left_out_by_any_name(tmp_path):
    data = make(tmp_path / "data", "web/a.jsonl", "quiz/held.jsonl")
    (tmp_path / "link.jsonl").symlink_to(data / "quiz" / "held.jsonl")
    for location in (data / "quiz", data / "*" / "h*", tmp_path / "link.jsonl", f"file://{data}/quiz/held.jsonl"):
        listing = listed(data, leave_out=[location, "hf:owner/name", tmp_path / "absent"])
        assert (names(listing), listing.passed_over) == (["web/a.jsonl"], {"quiz/held.jsonl": "an evaluation set"})
    with pytest.raises(InputError, match="is an evaluation set"):
        listed(data, leave_out=[tmp_path])


def test_remote_files_are_sorted_out_alike_and_never_share_a_name(tmp_path):
    store = fsspec.filesystem("memory")
    store.pipe({f"{tmp_path}/{name}": b"{}" for name in ("a.jsonl", "quiz.jsonl", "test.jsonl", ".x/y.jsonl")})
    listing = listed(make(tmp_path, "a.jsonl"), f"memory://{tmp_path}", leave_out=[f"memory://{tmp_path}/q*"])
    store.rm(str(tmp_path), recursive=True)
    assert names(listing) == ["a.jsonl", "2-a.jsonl"]
    assert set(listing.passed_over) == {".x/", "quiz.jsonl", "test.jsonl"}


def test_keys_change_only_with_the_settings_for_a_layout(tmp_path):
    assert set(ReaderSettings(path="x").identity) == {"text_field", "source_field", "id_field", "skip_bad_records"}
    assert ReaderSettings(path="x", quoted=False).identity["quoted"] is False
    file = str(make(tmp_path, "a.tsv") / "a.tsv")
    usual, named = (
        fingerprinted(listed(file, **settings), tmp_path, LocalWorkers()).shards[0].fingerprint
        for settings in ({}, {"columns": ["text"]})
    )
    assert named != usual == digest(".tsv", (), [fingerprints([file], tmp_path, LocalWorkers())[file]])
