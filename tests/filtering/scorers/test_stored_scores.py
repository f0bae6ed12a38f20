"""Scores that a data set brings with it mean what its authors meant."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import scores_of, write_jsonl

import keepline
from keepline import InputError, workers
from keepline.filtering.formats import json_records
from keepline.filtering.readers import shard_splits
from keepline.filtering.scorers.spans import score_of_spans

TEXTS = [f"{number:03} " + "word " * 19 + "." for number in range(100)]
VALUES = ["0.1", "0.3", "0.7", "0.7", "0.9"]


@pytest.fixture
def plan(config, tmp_path):
    def plan(score, keep="above", thresholds=(0.5,), **corpus):
        settings = {"score": score, "keep": keep, "thresholds": list(thresholds)}
        return keepline.plan(config | {"corpus": {"path": str(tmp_path / "documents"), **corpus}, "filter": settings})

    (tmp_path / "documents").mkdir()
    return plan


def kept(plan):
    return sorted(arm.documents for arm in plan.all_arms[1:])


@pytest.mark.parametrize("kind", [np.float16, np.float32, np.float64, Decimal])
@pytest.mark.parametrize("place", ["q", "Meta.q", "pair.1", "side file"])
def test_a_threshold_compares_at_the_precision_of_its_column(plan, tmp_path, kind, place):
    values = pa.array([Decimal(value) for value in VALUES] if kind is Decimal else np.array(VALUES).astype(kind))
    nested = pa.StructArray.from_arrays([pa.array([0.5] * 5), values], ["other", "q"])
    pairs = pa.FixedSizeListArray.from_arrays(values.take(np.repeat(range(5), 2)), 2)
    pq.write_table(
        pa.table({"text": TEXTS[:5], "q": values, "meta": nested, "pair": pairs}), tmp_path / "documents/a.parquet"
    )
    pq.write_table(pa.table({"attributes": nested}), tmp_path / "a.parquet")
    score = {"side_file": {"path": str(tmp_path / "a.parquet"), "name": "q"}} if " " in place else {"column": place}
    pasted = float(kind("0.7"))
    assert kept(plan(score, "above", [0.1, 0.3, 0.7, 0.9, pasted, 1e300])) == sorted(
        [5, 4, 3, 1, 0] + [3] * (pasted != 0.7)
    )
    assert kept(plan(score, "below", [0.1, {"from": 0.3, "to": pasted}, 0.7])) == [1, 3, 4]
    for keep, share, bound, count in (("above", "60%", 0.7, 3), ("below", "40%", 0.3, 2)):
        arm = plan(score, keep, [share]).all_arms[1]
        assert (arm.threshold, arm.documents) == (bound, count)


def test_shards_of_different_precisions_and_missing_scores(plan, tmp_path):
    for at, kind in enumerate((np.float16, np.float32, np.float64)):
        scores = pa.array(np.array([0.7, 0.6, 0], kind), mask=np.array([False, False, True]))
        pq.write_table(pa.table({"text": TEXTS[at:9:3], "q": scores}), tmp_path / f"documents/{at}.parquet")
    found = plan({"column": "q"}, "above", [0.7])
    assert kept(found) == [3] and found.counts["unscored:q"] == 3


@pytest.mark.parametrize(
    ("container", "spans", "values", "expected"),
    [
        ("attributes", "auto", [[], [[0, 5, 1]], [[0, 100, 1]], [[10, 30, 1], [20, 40, 1]]], [0, 0.05, 1, 0.3]),
        ("attributes", "auto", [[[0, 5, 1]], [[0, 130, 1]]], [0.05, 1]),
        ("attributes", "auto", [None, [[50, 60, 0.5]]], [0, 0.05]),
        ("attributes", "auto", [[[0, 100, 0.4]], [[0, 7, 1]], None], [0.4, 1, np.nan]),
        ("attributes", "auto", [[[0, 3, 1], [4, 100, 0.5]], []], [51 / 99, 0]),
        ("attributes", "flags", [None, None], [0, 0]),
        ("attributes", "scores", [[], [[0, 5, 1]]], [np.nan, 1]),
        ("quality_signals", "auto", [[[0, 100, None]], [], [[0, 5, 1]]], [np.nan, np.nan, 1]),
    ],
)
def test_spans_are_flags_or_scores(plan, tmp_path, container, spans, values, expected):
    write_jsonl(tmp_path / "documents/a.jsonl", [{"text": text} for text in TEXTS[: len(values)]])
    sides = write_jsonl(tmp_path / "side/a.jsonl", [{container: {} if one is None else {"q": one}} for one in values])
    score = {"side_file": {"path": str(sides), "name": "q", "spans": spans}}
    assert scores_of(plan(score)) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("spans", "expected"),
    [("auto", [0, 0.05, 0.4, np.nan]), ("flags", [0, 0.05, 0.4, 0]), ("scores", [np.nan, 1, 0.4, np.nan])],
)
def test_spans_in_a_column(plan, tmp_path, spans, expected):
    records = [{"q": []}, {"q": [[0, 5, 1]]}, {"q": [[0, 100, 0.4]]}, {}]
    write_jsonl(tmp_path / "documents/a.jsonl", [one | {"text": TEXTS[at]} for at, one in enumerate(records)])
    assert scores_of(plan({"column": {"field": "q", "spans": spans}})) == pytest.approx(expected, nan_ok=True)


def test_a_flagged_share_equals_a_count_of_characters():
    generator = np.random.default_rng(0)
    for _ in range(50):
        spans = [[*sorted(generator.integers(0, 120, 2).tolist()), 1] for _ in range(3)]
        flagged = {at for start, end, _ in spans for at in range(start, min(end, 100))}
        assert score_of_spans(spans, "x" * 100, True) == pytest.approx(len(flagged) / 100)


@pytest.fixture
def redpajama(plan, tmp_path):
    def score(rows, signals, snapshot="2023-06", urls=True, **corpus):
        documents = [{"text": TEXTS[row]} | ({"url": f"u{row}"} if urls else {}) for row in rows]
        write_jsonl(tmp_path / "documents/2023-06/0000/en_head.json.gz", documents)
        lines = [
            {"id": f"{snapshot}/0000/en_head.json.gz/{row}", "metadata": {"url": f"u{row}"}}
            | {"quality_signals": {"q": [[0, 100, row]]}}
            for row in signals
        ]
        write_jsonl(tmp_path / "quality_signals/2023-06/0000/en_head.signals.json.gz", lines)
        return scores_of(plan({"side_file": {"path": str(tmp_path / "quality_signals"), "name": "q"}}, **corpus))

    return score


@pytest.mark.parametrize("how", ["whole", "sampled", "in splits"])
def test_side_files_have_a_line_for_each_document(redpajama, monkeypatch, how):
    corpus = {"sample": "50%", "unique_share": 1} if how == "sampled" else {}
    if how == "in splits":
        monkeypatch.setattr(shard_splits, "SPLIT_BYTES", 10)
        monkeypatch.setattr(json_records, "BLOCK_RECORDS", 7)
        monkeypatch.setattr(workers, "cores", lambda: 3)
    for rows, signals in ((range(90), range(100)), (range(10, 100), range(100)), (range(100), range(90))):
        for _ in range(2):
            with pytest.raises(InputError, match=f"{len(signals)} lines for {len(rows)} documents"):
                redpajama(rows, signals, **corpus)
    scores = redpajama(range(100), range(100), **corpus)
    known = np.flatnonzero(~np.isnan(scores))
    assert scores[known].tolist() == known.tolist() and len(known) > 30


def test_redpajama_ids_are_checked_against_their_documents(redpajama):
    assert redpajama([0, 1, 2], [0, 1, 2], urls=False).tolist() == [0, 1, 2]
    assert redpajama([0, 1, 2], [0, 1, 2], id_field="url").tolist() == [0, 1, 2]
    assert redpajama([0, 4, 7], [0, 4, 7]).tolist() == [0, 4, 7]
    with pytest.raises(InputError, match="line 2: the document is row 1 but"):
        redpajama([0, 1, 2], [0, 2, 1], urls=False)
    with pytest.raises(InputError, match="line 2: the document is from u2 but"):
        redpajama([0, 2, 1], [0, 1, 2])
    with pytest.raises(InputError, match="is in 2023-06/0000/en_head but"):
        redpajama([0, 1, 2], [0, 1, 2], snapshot="2022-49")


@pytest.mark.parametrize(
    ("name", "field", "lowest", "spread"),
    [
        ("fineweb_edu", "score", 2.5, 0.5),
        ("dclm", "fasttext_score", 0.018112, 0.1),
        ("dclm", "fasttext_openhermes_reddit_eli5_vs_rw_v2_bigram_200k_train_prob", 0.018112, 0.1),
    ],
)
def test_a_ready_config_cuts_its_data_set_as_released(tmp_path, tokenizer_file, name, field, lowest, spread):
    scores = lowest + np.random.default_rng(0).exponential(spread, 100)
    pq.write_table(pa.table({"text": TEXTS, "dump": ["a"] * 100, field: scores}), tmp_path / "a.parquet")
    places = (f"corpus.path={tmp_path / 'a.parquet'}", f"out={tmp_path / 'out'}", f"tokenizer={tokenizer_file}")
    arms = keepline.plan(name, *places, "budget={params: 37k, tokens: 4k}", "audit.documents=0").all_arms[1:]
    assert len(arms) == 4 and all(not arm.skipped and 0.05 < arm.share < 0.8 for arm in arms)
