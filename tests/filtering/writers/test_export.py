import hashlib
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from samples import read_jsonl, token_counts, write_jsonl
from tokenizers import Tokenizer

import keepline
from keepline import InputError
from keepline.filtering.writers import export_folder

BY_QUALITY = "filter={score: {column: quality}, keep: above, thresholds: [2]}"


def tier(export, name):
    return read_jsonl(*sorted((export.folder / name).iterdir()))


def test_every_record_is_in_exactly_one_tier_unchanged(config, documents, tokenizer_file, tmp_path):
    import datasets

    extra = [documents[0] | {"id": "copy"}, {"id": "blank", "text": ""}, {"id": "unscored", "text": "no score here"}]
    write_jsonl(tmp_path / "data" / "deep" / "a.jsonl", extra)
    leaked = [next(one for one in documents[1:] if (one["quality"] > 2) == side) for side in (True, False)]
    config["eval"] = {"leak": str(write_jsonl(tmp_path / "leak.jsonl", leaked))}
    before = {file: file.read_bytes() for file in (tmp_path / "data").rglob("*.json*")}

    export = keepline.export(config, BY_QUALITY, "export.threshold=2", "export.tiers=[0, 1]")

    tiers = {name: read_jsonl(*(export.folder / name).rglob("*.json*")) for name in export.manifest["tiers"]}
    assert set(tiers) == {
        "kept",
        "lower_1",
        "lower_2",
        "lower",
        "unscored",
        "duplicates",
        "overlap",
        "overlap_lower",
        "unusable",
    }
    assert Counter(json.dumps(one) for found in tiers.values() for one in found) == Counter(
        map(json.dumps, documents + extra)
    )
    assert all(1 <= one["quality"] < 2 for one in tiers["lower_1"]) and all(
        0 <= one["quality"] < 1 for one in tiers["lower_2"]
    )
    kept = sum(token_counts(tokenizer_file, [one["text"] for one in tiers["kept"]]))
    assert kept == keepline.plan(config, BY_QUALITY).all_arms[1].unique_tokens
    assert sorted((export.folder / "keep_ids.txt").read_text().splitlines()) == sorted(
        one["id"] for one in tiers["kept"]
    )
    for name, entry in export.manifest["files"].items():
        assert hashlib.sha256((export.folder / name).read_bytes()).hexdigest() == entry["sha256"]
    for name, counts in export.manifest["tiers"].items():
        loaded = datasets.load_dataset(str(export.folder / name), split="train", cache_dir=str(tmp_path / "hf"))
        assert len(loaded) == counts["records"] == len(tiers[name])
    assert before == {file: file.read_bytes() for file in before}


def test_a_decision_on_a_sample_applies_to_the_pool_with_the_frozen_tokenizer(
    runnable, launched, untracked, documents, tmp_path
):
    del runnable["tokenizer"], runnable["filter"]
    runnable["corpus"] |= {
        "path": str(tmp_path / "data" / "a.jsonl"),
        "pool": str(tmp_path / "data"),
        "unique_share": "measure",
    }
    with pytest.raises(InputError, match="no decision"):
        keepline.export(runnable)
    outcome = keepline.run(runnable)
    export = keepline.export(runnable)
    counts = token_counts(outcome.plan.scored.tokenizer, [one["text"] for one in documents])
    expected = [
        one for one, count in zip(documents, counts, strict=True) if count / len(one["text"]) <= outcome.threshold
    ]
    assert tier(export, "kept") == expected
    with pytest.raises(InputError, match="another budget"):
        keepline.export(runnable, "budget.tokens=1M")


def test_an_export_resumes_and_never_overwrites_what_it_did_not_write(config, monkeypatch):
    folder, written = Path(config["out"], "export"), []

    def second_one_fails(job, task):
        written.append(task[0])
        if len(written) == 2:
            raise OSError("No space left on device")
        tier_shard(job, task)

    tier_shard = export_folder.tier_shard
    monkeypatch.setattr(export_folder, "tier_shard", second_one_fails)
    with pytest.raises(OSError, match="No space"):
        keepline.export(config, "export.threshold=0.3")
    assert not (folder / "manifest.json").exists()
    strict = keepline.export(config, "export.threshold=0.3")
    assert written == [0, 1, 1] and strict.manifest["records"] == 300

    (folder / "kept" / "notes.md").write_text("mine")
    everything = keepline.export(config, "export.threshold=9")
    assert list(everything.manifest["tiers"]) == ["kept"] and not (folder / "lower").exists()
    assert (folder / "kept" / "notes.md").read_text() == "mine"

    (folder / "kept" / "a.jsonl").write_text("edited")
    for threshold in (9, 0.3):
        with pytest.raises(InputError, match="would be overwritten"):
            keepline.export(config, f"export.threshold={threshold}")
    with pytest.raises(InputError, match="did not write"):
        keepline.export(config, "export.threshold=9", f"export.path={folder.with_name('scores')}")
    with pytest.raises(InputError, match="outside the corpus"):
        keepline.export(config, "export.threshold=9", f"export.path={config['corpus']['path']}/out")
    assert (folder / "kept" / "a.jsonl").read_text() == "edited"


@pytest.mark.parametrize("wide", [False, True])
def test_token_files_equal_datatroves_megatron_writer(config, tokenizer_file, tmp_path, wide):
    from datatrove.pipeline.tokens.megatron_tokenizer import MegatronTokenizedFile

    spec = json.loads(Path(tokenizer_file).read_text())
    if wide:
        spec["model"]["vocab"] |= {f"unused{n}": n for n in range(1999, 70_000)}
        spec["added_tokens"][0]["id"] = 70_000
    (tmp_path / "t.json").write_text(json.dumps(spec))
    tokenizer, config["tokenizer"] = Tokenizer.from_file(str(tmp_path / "t.json")), str(tmp_path / "t.json")

    export = keepline.export(config, "export.threshold=0.3", "export.tokens=megatron")

    end = tokenizer.token_to_id("<|endoftext|>")
    sequences = [[*tokenizer.encode(one["text"]).ids, end] for one in read_jsonl(export.folder / "kept" / "a.jsonl")]
    theirs = MegatronTokenizedFile(str(tmp_path), "theirs", token_size=4 if wide else 2)
    for sequence in sequences:
        theirs.write(sequence)
    theirs.close()
    for suffix in ("bin", "idx"):
        assert (export.folder / "tokens" / f"a.jsonl.{suffix}").read_bytes() == (
            tmp_path / f"theirs.{suffix}"
        ).read_bytes()
    bare = keepline.export(config, "export.threshold=0.3", "export.tokens=nanogpt")
    tokens = np.fromfile(bare.folder / "tokens" / "a.jsonl.bin", bare.manifest["token_files"]["dtype"])
    assert tokens.tolist() == [token for sequence in sequences for token in sequence]


def test_a_keep_list_alone(config, tmp_path):
    config["corpus"] = {
        "path": str(
            write_jsonl(
                tmp_path / "x.jsonl", [{"text": "a", "id": "two\nlines"}, {"text": "b", "id": 7}, {"text": "c"}]
            )
        )
    }
    export = keepline.export(config, "export.threshold=9", "export.ids_only=true")
    assert (export.folder / "keep_ids.txt").read_text() == '"two\\nlines"\n7\nx.jsonl:3\n'
    assert not (export.folder / "kept").exists()
