import datasets
import pandas as pd
import pytest
from samples import read_jsonl, yields

import keepline
from keepline import InputError
from keepline.sweep.config import frames
from keepline.sweep.config.loading import load_config


def test_a_frame_and_a_dataset_are_the_corpus_that_their_files_are(
    runnable, documents, held_out, tmp_path, monkeypatch
):
    monkeypatch.setattr(frames, "BATCH_ROWS", 100)
    monkeypatch.setattr(frames, "SHARD_BYTES", 1)
    on_disk, frame = keepline.plan(runnable), pd.DataFrame(documents)
    indexed = frame[[*frame.columns[1:], "id"]].set_index("id")
    dataset = datasets.Dataset.from_list(documents[::-1]).select(range(299, -1, -1)).with_format("numpy")
    target = {"eval.speeches.path": pd.DataFrame(read_jsonl(held_out))}

    first, second = (keepline.plan(runnable, {"corpus.path": data}, target) for data in (indexed, dataset))

    assert yields(first) == yields(on_disk) and first.evaluations == on_disk.evaluations
    assert first.to_json() == second.to_json() and len(first.scored.corpus.shards) == 3
    assert len(list((tmp_path / "study" / "cache" / "frames").iterdir())) == 2
    assert indexed.equals(frame.set_index("id")) and dataset.format["type"] == "numpy"

    export = keepline.export(runnable, {"corpus.path": indexed, "export.threshold": 2})
    pd.testing.assert_frame_equal(
        pd.read_parquet(export.folder / "kept"), frame[frame.quality >= 2].reset_index(drop=True)
    )


def test_only_the_content_names_a_frame(config):
    def folder(data):
        return load_config(config, [{"corpus": data}]).corpus.path

    frame = pd.DataFrame({"text": ["a", "b", None], "score": [1.0, None, 2.0], "day": pd.Timestamp("2020-01-01")})
    assert folder(frame) == folder(frame.astype({"text": object}).set_axis([7, 8, 9]))
    assert folder(frame) == folder(pd.concat([frame[:1], frame[1:]]))
    others = frame.replace("b", "c"), frame.fillna({"score": 0}), frame.rename(columns={"day": "date"}), frame[::-1]
    assert len(set(map(folder, (frame, *others)))) == 5


def test_mistakes(config):
    dataset = datasets.Dataset.from_dict({"text": ["a"]})
    for data, message in (
        (pd.DataFrame({"text": ["a", "b"], "odd": [1, "x"]}), "corpus: cannot store.*column odd.*one type"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "corpus: cannot store.*a name of its own"),
        (pd.DataFrame({"text": ["a"], "meta": [{}]}), "corpus: cannot store.*meta"),
        (pd.DataFrame({"text": []}), "corpus: a DataFrame without rows"),
        (pd.DataFrame({"body": ["a"]}), "text_field"),
        (datasets.DatasetDict(train=dataset), "corpus: a DatasetDict .* choose a split"),
        (dataset.to_iterable_dataset(), "corpus: .*Dataset.from_list"),
        (dataset.with_transform(dict), "corpus: .* apply it with `map`"),
    ):
        with pytest.raises(InputError, match=message):
            keepline.plan(config, {"corpus": data})
    with pytest.raises(InputError, match="give data in memory to `plan`"):
        keepline.init(dataset)
