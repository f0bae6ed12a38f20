"""Small random corpora, against the obvious way to do the same job."""

import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from samples import read_jsonl, token_counts, write_jsonl

import keepline
from keepline.filtering.formats import json_records
from keepline.filtering.formats.base import Shard, Wanted
from keepline.filtering.records.fields import column, lookup

SCORES = st.sampled_from([-1.5, 0.0, 0.1, 0.25, 2.0])
TEXTS = st.sampled_from(["", "one", "two words", "the State of the Union", "é日本"]) | st.text(min_size=1, max_size=20)
RECORDS = st.lists(st.fixed_dictionaries({"text": TEXTS, "q": SCORES | st.none()}), max_size=25)


@settings(max_examples=20)
@given(RECORDS, st.randoms(), st.sampled_from(["above", "below"]), SCORES)
def test_yields_and_tiers(tokenizer_file, records, generator, keep, threshold):
    sign = 1 if keep == "above" else -1
    records = [one | {"id": index} for index, one in enumerate([*records, {"text": "anchor", "q": sign * 9.0}])]
    best = {}
    for one in records:
        if one["text"] and one["q"] is not None:
            best[one["text"]] = max(best.get(one["text"], -99), sign * one["q"])
    tokens = dict(zip(best, token_counts(tokenizer_file, best), strict=True))

    with tempfile.TemporaryDirectory() as scratch:
        generator.shuffle(records)
        shards = generator.randint(1, 4)
        for shard in range(shards):
            write_jsonl(Path(scratch, "data", f"{shard}.jsonl"), records[shard::shards])
        config = {"out": f"{scratch}/out", "corpus": f"{scratch}/data", "tokenizer": tokenizer_file}
        config |= {"budget": {"params": "37k", "tokens": "40k"}, "audit": {"documents": 0}}
        config["filter"] = {"score": {"column": "q"}, "keep": keep, "thresholds": [-1.5, 0, 0.2, 2]}
        arms = keepline.plan(config).all_arms[1:]
        export = keepline.export(config, f"export.threshold={threshold}")
        tiers = {name: read_jsonl(*(export.folder / name).iterdir()) for name in export.manifest["tiers"]}

    found = [arm.unique_tokens for arm in sorted(arms, key=lambda arm: sign * arm.threshold)]
    assert found == sorted(found, reverse=True)
    for arm in arms:
        assert arm.unique_tokens == sum(tokens[text] for text in best if best[text] >= sign * arm.threshold)
    assert sorted((one for tier in tiers.values() for one in tier), key=str) == sorted(records, key=str)
    assert Counter(one["text"] for one in tiers["kept"]) == Counter(
        text for text in best if best[text] >= sign * threshold
    )
    assert all(sign * one["q"] < sign * threshold for one in tiers.get("lower", []))


ENDS = st.sampled_from(["\n", "\r\n", "\r", "\n\n", "\r\n \r\n"])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(ENDS, max_size=12), st.booleans(), st.integers(3, 40))
def test_lines_are_found_wherever_a_chunk_ends(tmp_path, ends, bom, chunk):
    text = "".join(f'{{"n": "é{number}"}}{end}' for number, end in enumerate([*ends, ""]))
    (file := tmp_path / "a.jsonl").write_bytes(text.encode("utf-8-sig" if bom else "utf-8"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "BLOCK_CHARS", chunk)
        blocks = list(json_records.read(Shard((str(file),), ("a",), ".jsonl", 1), Wanted("n")))
    assert [one for block in blocks for one in block.records] == [{"n": f"é{n}"} for n in range(len(ends) + 1)]
    expected = [number for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    assert [place for block in blocks for place in block.places] == expected


NAMES = st.sampled_from(["a", "A", " a ", "a.b", "b", "A.B"])


@given(st.lists(st.dictionaries(NAMES, st.integers() | st.dictionaries(NAMES, st.integers()))), NAMES)
def test_a_column_is_a_lookup_in_each_record(records, path):
    assert column(records, path) == [lookup(record, path) for record in records]
