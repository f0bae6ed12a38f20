import json

import pytest
from samples import yields

import keepline
from keepline import InputError


def test_a_corpus_on_s3(config, s3, tmp_path):
    expected = yields(keepline.plan(config))
    for file in (tmp_path / "data").iterdir():
        s3.upload_file(str(file), "bucket", f"web/{file.name}")
    for path in ("s3://bucket/web", "s3://bucket/web/*.jsonl*"):
        assert yields(keepline.plan(config, f"corpus.path={path}")) == expected
    s3.put_object(Bucket="bucket", Key="web/a.jsonl", Body=b'{"text": "changed"}\n')
    assert keepline.plan(config, "corpus.path=s3://bucket/web").documents == 151


def test_tables_trials_and_tiers_on_s3(runnable, launched, untracked, s3, tmp_path):
    runnable |= {"trainer": {}, "budget": {"params": "37k", "tokens": "20k"}, "sweep": {"map": False, "seeds": 1}}
    runnable["sweep"]["confirm"], runnable["filter"]["thresholds"] = 1, ["65%"]
    runnable["export"] = {"threshold": 2, "tokens": "nanogpt"}
    expected = keepline.run(runnable).decision.to_json(), keepline.export(runnable).manifest
    stored = runnable | {"out": str(tmp_path / "small"), "storage": "s3://bucket/study"}

    assert (keepline.run(stored).decision.to_json(), keepline.export(stored).manifest) == expected
    assert not [path for path in (tmp_path / "small").iterdir() if path.is_dir()]
    launched.clear()
    assert keepline.run(stored, f"out={tmp_path / 'another pod'}").decision.to_json() == expected[0] and not launched
    with pytest.raises(InputError, match="began with `storage`"):
        keepline.plan(stored, "storage=null")

    def keys():
        return {one["Key"] for one in s3.list_objects_v2(Bucket="bucket", Prefix="study/export/")["Contents"]}

    assert {f"study/export/{name}" for name in expected[1]["files"]} <= keys()
    keepline.export(stored, "export.threshold=-99")
    manifest = json.load(s3.get_object(Bucket="bucket", Key="study/export/manifest.json")["Body"])
    assert list(manifest["tiers"]) == ["kept"] and not [key for key in keys() if "/lower/" in key or "pending" in key]

    s3.put_object(Bucket="bucket", Key="study/export/kept/a.jsonl", Body=b"edited")
    with pytest.raises(InputError, match="would be overwritten"):
        keepline.export(stored)
    with pytest.raises(InputError, match="did not write"):
        keepline.export(stored, "export.path=s3://bucket/study/scores")
    with pytest.raises(InputError, match="cannot use storage s3://nowhere/x"):
        keepline.plan(stored, "storage=s3://nowhere/x")
