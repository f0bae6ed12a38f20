import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import ids_by_tier, read_jsonl, token_counts, write_jsonl

import keepline
from keepline.filtering.dedup import repeats
from keepline.filtering.text.ngrams import matching_words, split_words
from keepline.workers import LocalWorkers


@given(st.lists(st.text("ab \n,É“é" + "x" * 3, max_size=60), max_size=4), st.integers(1, 7))
def test_ngram_hashes_are_equal_exactly_when_their_words_are(texts, n):
    grams = [
        tuple(words[at : at + n])
        for text in texts
        for words in [re.findall(r"\w+", text.lower())]
        for at in range(len(words) - n + 1)
    ]
    hashes = split_words(texts).ngrams(n)[0].tolist()
    assert len(hashes) == len(grams)
    assert len(set(hashes)) == len(set(grams)) == len(set(zip(hashes, grams, strict=True)))


def test_unspaced_scripts_split_by_character_and_long_words_differ_to_their_end():
    assert split_words(["日本語です。ok", "한국어 말"]).counts.tolist() == [6, 2]
    assert len(set(split_words(["a" * 40 + "b " + "a" * 40 + "c " + "a" * 41]).hashes)) == 3


def test_repeats_match_a_dictionary_and_each_file_is_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr(repeats, "CHUNK_ROWS", 100)
    read = []
    monkeypatch.setattr(repeats, "readable", lambda path: read.append(path) or path)
    generator = np.random.default_rng(0)
    shards = [
        (generator.integers(400, size=size).astype(np.uint64), generator.random(size)) for size in (300, 0, 500, 1)
    ]

    def emit(shard, shard_split):
        for part in np.array_split(np.arange(len(shard[0])), 3):
            keys = shard[0][part]
            yield repeats.Keyed(keys, keys, np.zeros(len(part), np.int8), shard[1][part], keys, part)

    files = repeats.find_repeats(emit, shards, tmp_path, LocalWorkers())
    assert len(read) == len(set(read)) == len(shards)
    best = {}
    for keys, ranks in shards:
        for key, rank in zip(keys, ranks, strict=True):
            best[key] = min(rank, best.get(key, 1))
    for file, (keys, ranks) in zip(files, shards, strict=True):
        assert np.load(file).tolist() == [at for at, key in enumerate(keys) if ranks[at] > best[key]]


def test_each_kind_is_an_arm_and_near_copies_go(config, documents, tmp_path):
    long = [one for one in documents if len(one["text"].split()) > 200][:30]
    near = [one | {"text": one["text"] + " Share this page"} for one in long]
    halves = [{"text": one["text"][:400] + other["text"][-700:]} for one, other in zip(long, long[1:], strict=False)]
    write_jsonl(tmp_path / "data" / "c.jsonl", [*documents[:10], *near, *halves])
    plan = keepline.plan(config, "corpus.dedup=[exact, none, near]", "filter.thresholds=[]")
    assert {arm.id: arm.documents for arm in plan.all_arms} == {
        "no-filter": 359,
        "no-filter dedup none": 369,
        "no-filter dedup near": pytest.approx(329, abs=1),
    }


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_substring_dedup_leaves_no_long_repeat_and_records_its_cuts(config, tokenizer_file, tmp_path, suffix):
    import pandas as pd

    generator = random.Random(0)

    def words(count):
        return " ".join("".join(generator.choices("abcdé", k=5)) for _ in range(count))

    footer, short = words(60), words(40)
    records = [{"id": str(index), "text": f"{words(30)} {footer}\n{words(3)} {short} {words(2)}"} for index in range(6)]
    file = tmp_path / f"pages{suffix}"
    write_jsonl(file, records) if suffix == ".jsonl" else pd.DataFrame(records).to_parquet(file)
    config["corpus"] = {"path": str(file), "dedup": "substring"}

    export = keepline.export(config, "export.threshold=100%")

    kept_file = export.folder / "kept" / file.name
    kept = (
        [one["text"] for one in read_jsonl(kept_file)]
        if suffix == ".jsonl"
        else list(pd.read_parquet(kept_file)["text"])
    )
    assert sum(footer in text for text in kept) == 1
    assert all(short in text for text in kept)
    assert sum(token_counts(tokenizer_file, kept)) == keepline.plan(config).all_arms[0].unique_tokens
    for line in read_jsonl(*(export.folder / "cuts").iterdir()):
        index, (cut,) = line.get("line", line.get("row")) - 1, line["cuts"]
        left = kept[index].encode()
        assert left[: cut["start"]] + cut["text"].encode() + left[cut["start"] :] == records[index]["text"].encode()


FILTERS = {
    "before": (
        "before: [{score: {column: ok}, keep: above, threshold: 1}]",
        2,
        lambda one: one["ok"] and one["q"] >= 2,
    ),
    "exempt": ("exempt: [b]", 2, lambda one: one["source"] == "b" or (one["q"] or 0) >= 2),
    "missing": ("missing: keep", 3, lambda one: one["q"] is None or one["q"] >= 3),
    "band": ("name: q", "{from: 1, to: 2}", lambda one: one["q"] in (1, 2)),
}


@pytest.mark.parametrize("kind", ["exact", "near", "substring"])
@pytest.mark.parametrize("name", FILTERS)
def test_a_copy_that_passes_stays_whenever_there_is_one(config, tmp_path, kind, name):
    generator, (setting, threshold, passes) = random.Random(name), FILTERS[name]
    texts = [" ".join(f"w{generator.getrandbits(30)}" for _ in range(300)) for _ in range(25)]
    records = [
        {"id": f"{text}-{copy}", "text": texts[text] + f" end{copy}" * (kind != "exact")}
        | {"q": generator.choice([0, 1, 2, 3, None if name != "before" else 0]), "ok": generator.randint(0, 1)}
        | {"source": generator.choice("aab")}
        for text in range(25)
        for copy in range(3)
    ]
    for shard in range(2):
        write_jsonl(tmp_path / "copies" / f"{shard}.jsonl", records[shard::2])
    config["corpus"] |= {"path": str(tmp_path / "copies"), "dedup": kind}

    export = keepline.export(
        config, f"filter={{score: {{column: q}}, keep: above, {setting}}}", f"export.threshold={threshold}"
    )

    kept = read_jsonl(*(export.folder / "kept").iterdir())
    whole = [one["id"].partition("-")[0] for one in kept if len(one["text"].split()) >= 300]
    assert sorted(whole) == sorted({one["id"].partition("-")[0] for one in records if passes(one)})
    assert all(map(passes, kept))


def test_near_copies_in_a_script_without_spaces(config, tmp_path):
    generator = random.Random(0)
    one, other = ("".join(generator.choices("กขคงจฉชซ", k=400)) for _ in range(2))
    texts = {"a": one, "b": one + "ครับ", "c": other}
    file = write_jsonl(tmp_path / "th.jsonl", [{"id": name, "text": text} for name, text in texts.items()])
    tiers = ids_by_tier(keepline.export(config, f"corpus={{path: {file}, dedup: near}}", "export.threshold=100%"))
    assert len(tiers["duplicates"]) == 1 and "c" in tiers["kept"]


@given(st.lists(st.text("ab กの語", max_size=40), max_size=4), st.integers(1, 5))
def test_a_run_is_the_fewest_letters_and_words_that_make_up_its_length(texts, n):
    sizes, grams = {"ก": 3, "の": 4, "語": 6}, []
    for words in (re.findall("[ab]+|[^ ]", text) for text in texts):
        for at in range(len(words)):
            through = np.cumsum([sizes.get(word, 12) for word in words[at:]])
            grams += [tuple(words[at : at + np.argmax(through >= 12 * n) + 1])] * bool(through[-1] >= 12 * n)
    hashes = matching_words(texts).ngrams(n)[0].tolist()
    assert len(set(hashes)) == len(set(grams)) == len(set(zip(hashes, grams, strict=True)))
