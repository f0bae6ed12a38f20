"""Datasets on a local Hub: which files are read, how many of their bytes are fetched, and what a refusal says."""

import gzip
import io
import json
import random
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from local_hub import card, parquet, serving
from samples import TESTS, ids_by_tier, snapshot, token_counts, yields

import keepline
from keepline import InputError
from keepline.cli import main
from keepline.filtering.hub import hub_files, ranges
from keepline.filtering.readers import hub as listing
from keepline.filtering.readers.documents import read_documents
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.readers.shards import list_shards

DATASET, FOOTER = "hf:owner/name", 1 << 16
BY_QUALITY = {"filter": {"score": {"column": "quality"}, "keep": "above", "thresholds": ["50%"]}}


def forget():
    """As a new process would."""
    for cache in (hub_files._in_memory, listing._tree, listing._configs):
        cache.cache_clear()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    from huggingface_hub import constants
    from huggingface_hub.utils import _http

    with serving() as hub:
        hub.waits = []
        monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=hub.waits.append))
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield hub
    forget()


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def texts(location):
    reading = ReaderSettings(path=location)
    batches = (batch for shard in list_shards(reading).shards for batch in read_documents(shard, reading))
    return [text for batch in batches for text in batch.texts]


def on_hub(config, **corpus):
    return config | BY_QUALITY | {"corpus": {"path": DATASET, "source_field": "source"} | corpus}


LAYOUTS = [
    ("a.jsonl b/c.jsonl notes.csv .d/e.jsonl __f/g.jsonl config.json", []),
    ("data/train-00000-of-00001.jsonl data/extra-00000-of-00001.jsonl test.jsonl", []),
    ("train/a.jsonl x/my_val/b.jsonl contest/c.jsonl test.jsonl", []),
    ("x/train_1.jsonl a.dev.jsonl eval.jsonl strain.jsonl", []),
    ("a/1.jsonl a/x/2.jsonl b/3.jsonl", [{"config_name": "default", "data_files": "a/*"}]),
    (
        "a/1.jsonl a/x/2.jsonl b/train.jsonl b/test.jsonl c/3.jsonl",
        [
            {"config_name": "a", "data_files": [{"split": "train", "path": ["a/**"]}, {"split": "x", "path": "c/*"}]},
            {"config_name": "b", "data_dir": "b", "default": True},
            {"config_name": "c", "data_dir": "a", "data_files": ["x/2.jsonl"]},
        ],
    ),
]


@pytest.mark.parametrize(("paths", "configs"), LAYOUTS)
def test_configs_and_splits_have_the_files_that_datasets_gives_them(hub, tmp_path, paths, configs):
    import datasets

    files = {path: lines([{"text": path}]) for path in paths.split()} | (
        {"README.md": card(*configs)} if configs else {}
    )
    hub.commit(files)
    for path, content in files.items():
        (file := tmp_path / "repo" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    for name in [None, *(one["config_name"] for one in configs)]:
        builder = datasets.load_dataset_builder(str(tmp_path / "repo"), name, cache_dir=str(tmp_path / "cache"))
        for split, expected in builder.config.data_files.items():
            expected = [str(Path(file).relative_to(tmp_path / "repo")) for file in expected]
            assert texts(f"{DATASET}:{name or ''}:{split}") == expected


def test_a_plan_fetches_each_needed_byte_once_and_a_new_readme_redoes_nothing(hub, config, documents, held_out):
    noise = random.Random(0)
    wide = [{"html": noise.randbytes(4000)} | one for one in documents]
    data = {"data/a.parquet": parquet(wide[:150], 30), "data/b.parquet": parquet(wide[150:], 30)}
    splits = [{"split": "train", "path": "data/*"}, {"split": "test", "path": "held.jsonl.gz"}]
    readme = card({"config_name": "default", "data_files": splits})
    hub.commit(data | {"README.md": readme, "held.jsonl.gz": gzip.compress(held_out.read_bytes())})
    config |= BY_QUALITY | {"tokenizer": {"vocab_size": 400}, "audit": {"documents": 20}}
    expected = keepline.plan(config, f"eval.held={held_out}", f"out={config['out']}-local")

    config = on_hub(config) | {"eval": {"held": f"{DATASET}::test"}}
    assert yields(keepline.plan(config)) == yields(expected)
    assert set(hub.times_sent("held.jsonl.gz")) == {1}
    for path, content in data.items():
        sent, metadata = hub.times_sent(path), pq.read_metadata(io.BytesIO(content))
        assert sent.max() == 1
        for group in range(metadata.num_row_groups):
            html = metadata.row_group(group).column(0)
            assert not sent[:-FOOTER][html.data_page_offset - 100_000 : html.data_page_offset].any()

    stored = snapshot(*(Path(config["out"], name) for name in ("scores", "cache", "tokenizers")))
    hub.commit({"README.md": readme + b"More."}), hub.sent.clear(), forget()
    keepline.plan(config)
    assert set(hub.sent) == {"README.md", "held.jsonl.gz"}
    assert snapshot(*(Path(config["out"], name) for name in ("scores", "cache", "tokenizers"))) == stored


def test_a_sample_fetches_about_its_share_of_a_few_large_files(hub, config, documents, tokenizer_file):
    noise, words = random.Random(0), " ".join(one["text"] for one in documents[:50]).split()
    records = [
        {"id": str(at), "text": " ".join(noise.choices(words, k=100)), "quality": noise.random()} for at in range(1200)
    ]
    data = {
        f"{at}.parquet": parquet([one | {"pad": noise.randbytes(30)} for one in records[at::2]], 4) for at in (0, 1)
    }
    hub.commit(data)
    config = on_hub(config, sample="25%", unique_share=1, source_field=None) | {
        "budget": {"params": "9k", "tokens": "9k"}
    }
    plan = keepline.plan(config)
    footers = sum(pq.read_metadata(io.BytesIO(content)).serialized_size for content in data.values())
    sent, whole = [hub.times_sent(path) for path in data], sum(map(len, data.values()))
    assert max(one.max() for one in sent) == 1
    assert (sum(one.sum() for one in sent) - footers) / (whole - footers) == pytest.approx(0.25, rel=0.15)
    low, high = plan.all_arms[0].interval
    assert low < sum(token_counts(tokenizer_file, (one["text"] for one in records))) < high < 1.4 * low

    held = snapshot(Path(config["out"], "cache", "downloads"))
    export = keepline.export(config, "export.threshold=0.5")
    assert ids_by_tier(export)["kept"] == {one["id"] for one in records if one["quality"] >= 0.5}
    assert snapshot(Path(config["out"], "cache", "downloads")) == held


def test_downloads_stay_within_their_limit_and_damage_is_fetched_again(hub, config, documents, monkeypatch):
    monkeypatch.setattr(ranges, "FIRST_BYTES", 5000)
    monkeypatch.setattr(hub_files, "SMALL_BYTES", 0)
    data = {f"{at}.jsonl.gz": gzip.compress(lines(documents[at::3])) for at in range(3)}
    hub.commit(data)
    expected, folder = yields(keepline.plan(config | BY_QUALITY)), Path(config["out"], "cache", "downloads")
    limit = sum(map(len, data.values())) - 1
    assert yields(keepline.plan(config := on_hub(config, downloads=limit))) == expected
    assert limit / 2 < sum(map(len, snapshot(folder).values())) <= limit
    assert sorted(hub.times_sent(path).max() > 1 for path in data) == [False, False, True]
    for file, content in snapshot(folder).items():
        file.write_bytes(content[::-1])
    assert keepline.plan(config, "filter.score=random").documents == len(documents)
    keepline.plan(config, "corpus.downloads=0")
    assert not snapshot(folder)


def test_a_revision_is_pinned_and_an_evaluation_is_not_read_as_corpus(hub):
    hub.refs["refs/pr/1"] = first = hub.commit({"a.txt": b"one\n\ntwo\n"})
    hub.commit({"a.txt": b"three\n"} | {f"more/{at}.txt": b"" for at in range(60)})
    assert texts(f"{DATASET}@{first}") == texts(f"{DATASET}@refs/pr/1::train") == ["one", "two"]
    assert texts(DATASET) == ["three"] and len(list_shards(ReaderSettings(path=DATASET)).shards) == 61
    both = ReaderSettings(path=[DATASET, f"{DATASET}@{first}"])
    assert len(list_shards(both, [f"{DATASET}:default:train"]).shards) == 1


def test_a_rate_limit_is_waited_out_and_is_never_taken_for_damage(hub, documents):
    hub.commit({"a.parquet": parquet(documents)})
    hub.limited = ["/revision/", "README.md", "/tree/", "a.parquet"]
    assert texts(DATASET) == [one["text"] for one in documents]
    assert len(hub.waits) == 4 and all(77 <= wait < 80 for wait in hub.waits)
    hub.limited = ["a.parquet"] * 100
    forget()
    with pytest.raises(OSError, match="still limits requests"):
        texts(DATASET)


def test_a_gated_dataset_is_explained_and_its_token_is_not_stored(
    hub, config, documents, tmp_path, monkeypatch, capsys
):
    hub.commit({"a.parquet": parquet(documents)})
    hub.token = "hf_madeup"
    (file := tmp_path / "study.yaml").write_text(json.dumps(on_hub(config)))
    for token in ("", "hf_another"):
        monkeypatch.setenv("HF_TOKEN", token)
        assert main(["plan", str(file)]) == 2
        assert f"is gated. Accept its terms at {hub.url}/datasets/owner/name" in capsys.readouterr().err
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert main(["plan", str(file)]) == 0
    assert not any(b"hf_madeup" in content for content in snapshot(tmp_path / "study").values())


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("hf:owner/nmae", "no dataset 'owner/nmae'"),
        ("hf:owner/name@v9:a", "no such revision"),
        ("hf:owner/name", "several configs.*a, b"),
        ("hf:owner/name:c", "no config 'c'.*a, b"),
        ("hf:owner/name:a:test", "no split 'test'.*train"),
        ("hf:owner/name:b", "archives are not read"),
        ("hf:owner/name:a", "a.parquet is truncated or corrupt"),
    ],
)
def test_a_wrong_address_names_the_mend(hub, location, message):
    configs = ({"config_name": name, "data_files": f"{name}/*"} for name in "ab")
    hub.commit({"README.md": card(*configs), "a/a.parquet": b"PAR1 and no more", "b/b.zip": b"PK"})
    with pytest.raises(InputError, match=message):
        texts(location)


def test_a_study_of_a_released_version_keeps_its_sample_trials_and_decision(hub, launched, untracked, tmp_path):
    """Release 0.4.0 streamed `repo` from this server, drew 32 of its 40 files, and fitted WordPiece to 16 of those."""
    with tarfile.open(TESTS / "stored" / "hub" / "format-1.tar.xz") as stored:
        stored.extractall(tmp_path, filter="data")
    hub.commit({str(file.relative_to(tmp_path / "repo")): data for file, data in snapshot(tmp_path / "repo").items()})
    hub.commit({"README.md": b"Written since."})
    study = tmp_path / "study"
    decision, trials = json.loads((study / "decision.json").read_text()), snapshot(study / "trials")
    keepline.run(tmp_path / "study.yaml")
    again = json.loads((study / "decision.json").read_text())
    assert all(again[key] == decision[key] for key in ("id", "rule", "flops_spent"))
    assert not launched and snapshot(study / "trials") == trials
