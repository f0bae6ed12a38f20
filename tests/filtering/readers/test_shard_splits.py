import os

import numpy as np
import pyarrow.parquet as pq
import pytest
from samples import write_jsonl, yields

import keepline
from keepline import workers
from keepline.filtering.formats import json_records
from keepline.filtering.formats.base import Shard
from keepline.filtering.readers import shard_splits


def test_only_a_file_that_would_leave_cores_idle_is_split():
    def counts(*sizes, url="/a"):
        found = shard_splits.split_shards([Shard((url,), ("a",), ".jsonl", size * 10**6) for size in sizes], slots=4)
        return [[index for index, _ in found].count(shard) for shard in range(len(sizes))]

    assert counts(100, 101, 99, 100) == [1, 1, 1, 1]
    assert counts(300, 50, 50, 0) == [3, 1, 1, 1]
    assert counts(400) == [4] and counts(3) == counts(400, url="s3://b/a") == [1]


def test_splits_change_no_table_trial_or_export(
    runnable, launched, untracked, documents, held_out, monkeypatch, tmp_path
):
    copies = [one | {"text": one["text"] + " And more."} for one in documents[:40]]
    file = write_jsonl(tmp_path / "one.jsonl.gz", [*documents, *copies, *documents[:5]])
    runnable |= {"corpus": {"path": str(file), "dedup": ["substring", "near"]}, "audit": {"documents": 100}}
    runnable["eval"]["leak"] = str(write_jsonl(tmp_path / "leak.jsonl", documents[::29]))
    runnable["filter"]["thresholds"] = ["65%"]

    def study(name):
        outcome = keepline.run(runnable, f"out={tmp_path / name}")
        (view,) = outcome.plan.scored.shard_tables
        repeats = {
            file.parent.name: np.load(file).tolist() for file in (tmp_path / name).glob("cache/duplicates/*/*/*")
        }
        assert len(repeats) == 4 and all(repeats.values()) and outcome.plan.counts["overlap"]
        table, manifest = (
            pq.read_table(view.scores["quality"]),
            keepline.export(runnable, f"out={tmp_path / name}").manifest,
        )
        return table, repeats, yields(outcome.plan), outcome.plan.audit, outcome.decision.to_json(), manifest["tiers"]

    whole = study("whole")
    monkeypatch.setattr(shard_splits, "SPLIT_BYTES", 1)
    monkeypatch.setattr(json_records, "BLOCK_CHARS", 30_000)
    monkeypatch.setattr(workers, "cores", lambda: 3)
    joined, join = [], shard_splits._join
    monkeypatch.setattr(shard_splits, "_join", lambda *args: joined.append(args[2]) or join(*args))
    assert study("splits") == whole
    assert joined == [3] * 6 and not list(tmp_path.glob("splits/**/*of3"))


def test_helper_processes_share_the_work_and_a_killed_one_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "cores", lambda: 2)
    parent = os.getpid()

    def task(item):
        import time

        mark = tmp_path / item.split()[0]
        if os.getpid() != parent:
            mark.touch()
            if "die" in item:
                os.kill(os.getpid(), 9)
        while not mark.exists():
            time.sleep(0.01)
        return item, os.getpid()

    items = [f"live {number}" for number in range(9)]
    returned, processes = zip(*workers.LocalWorkers().scan(task, items, 10**9), strict=True)
    assert list(returned) == items and len(set(processes)) == 2
    with pytest.raises(OSError, match="killed, most likely for want of memory"):
        list(workers.LocalWorkers().scan(task, ["die 1", "die 2"], 10**9))
