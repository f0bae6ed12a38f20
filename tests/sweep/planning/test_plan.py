import json
import os
import random
import shutil
from pathlib import Path

import pytest
from samples import read_jsonl, token_counts, write_jsonl, yields

import keepline
from keepline import devices
from keepline.devices import Device
from keepline.filtering.readers import documents as documents_module
from keepline.sweep.config.loading import load_config


def test_yields_equal_a_slow_count(config, documents, tokenizer_file, tmp_path):
    odd = [{"text": "a <|endoftext|> b"}, {"text": ""}, {"text": None}, documents[0], documents[0] | {"id": "again"}]
    write_jsonl(tmp_path / "data" / "c.jsonl", odd)
    texts = sorted({record["text"] for record in [*documents, *odd] if record["text"]})
    counts = token_counts(tokenizer_file, texts)
    on_the_line = counts[7] / len(texts[7])

    plan = keepline.plan(config, f"filter.thresholds=[0.3, {on_the_line!r}, 70%]")

    assert plan.documents == 305
    assert [plan.counts[why] for why in ("empty", "no_text", "duplicates")] == [1, 1, 2]
    assert len(plan.all_arms) == 4
    for arm in plan.all_arms:
        kept = [n for n, text in zip(counts, texts, strict=True) if n / len(text) <= (arm.threshold or 99)]
        assert (arm.documents, arm.unique_tokens) == (len(kept), sum(kept))
        assert arm.epochs == 40_000 / sum(kept)


def test_yields_on_real_web_text_equal_a_slow_count(shared, tmp_path):
    files = [shared / "web" / name for name in ("scrapinghub.jsonl.gz", "dclm_labelled.jsonl.gz")]
    files.append(shared / "other" / "wikipedia_multilingual.jsonl.gz")
    plan = keepline.plan({"out": tmp_path, "corpus": {"path": files}, "budget": {"flops": 1e12}}, "audit.documents=0")
    texts = list({record["text"] for record in read_jsonl(*files) if record["text"]})
    counts = token_counts(plan.scored.tokenizer, texts)
    for arm in plan.all_arms:
        kept = [n for n, text in zip(counts, texts, strict=True) if n / len(text) <= (arm.threshold or 99)]
        assert arm.unique_tokens == sum(kept)


def test_automatic_candidates_are_placed_by_tokens_and_include_one_epoch(config):
    plan = keepline.plan(config, "budget.tokens=48k")
    written = json.loads(Path(config["out"], "plan.json").read_text())
    assert written["arms"][0]["threshold"] is None
    assert {"documents", "unique_tokens", "epochs", "effective_tokens", "id", "rule"} <= set(written["arms"][1])
    shares = [arm.share for arm in plan.all_arms]
    assert shares == sorted(shares, reverse=True)
    assert all(min(abs(share - wanted) for share in shares) < 0.01 for wanted in (1, 0.85, 0.7, 0.5, 0.3))
    assert min(abs(arm.epochs - 1) for arm in plan.all_arms) < 0.02


@pytest.mark.parametrize("dedup", ["exact", "near", "substring"])
def test_the_plan_does_not_depend_on_order_or_sharding(config, documents, tmp_path, dedup):
    copies = [one | {"quality": 9.0} for one in documents[:20]]
    edited = [one | {"text": one["text"] + " and more"} for one in documents[20:40]]
    settings = [
        "tokenizer={vocab_size: 600}",
        f"corpus.dedup={dedup}",
        "filter.compare={score: {column: quality}, keep: above}",
    ]
    plans = []
    for seed, shards in ((0, 1), (1, 7)):
        records = random.Random(seed).sample([*documents, *edited, *(one | {"id": "x"} for one in documents[:9])], 329)
        for index in range(shards):
            write_jsonl(tmp_path / f"data{seed}" / f"{index}.jsonl", records[index::shards])
        plans.append(
            keepline.plan(config, f"corpus.path={tmp_path}/data{seed}", f"out={tmp_path}/out{seed}", *settings)
        )
    assert yields(plans[0]) == yields(plans[1])

    # Copies that carry different stored scores: the best one counts, wherever it lies.
    for name in ("0.jsonl", "z.jsonl"):
        write_jsonl(tmp_path / "data" / name, copies)
        plan = keepline.plan(config, "filter={score: {column: quality}, keep: above, thresholds: [9]}")
        assert plan.all_arms[1].documents == 20
        (tmp_path / "data" / name).unlink()


def test_a_new_threshold_or_budget_rereads_no_text(config, monkeypatch, tmp_path):
    keepline.plan(config, "audit.documents=50")
    monkeypatch.setattr(documents_module, "FORMATS", {})
    moved = shutil.move(config["out"], tmp_path / "moved")
    plan = keepline.plan(config, "audit.documents=50", "filter.thresholds=[0.31]", "budget.tokens=1M", f"out={moved}")
    assert plan.all_arms[1].threshold == 0.31


def test_a_changed_shard_is_never_served_stale(config, tmp_path, monkeypatch):
    monkeypatch.setattr("keepline.filtering.readers.fingerprints.SETTLED_SECONDS", 0)
    before = keepline.plan(config)
    file = tmp_path / "data" / "a.jsonl"
    times = file.stat()
    file.write_bytes(file.read_bytes().replace(b" the ", b" xqz "))
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    after = keepline.plan(config)
    assert after.all_arms[0].unique_tokens > before.all_arms[0].unique_tokens
    assert len(list(Path(config["out"]).glob("scores/*/*.parquet"))) == 3


def test_an_empty_arm_is_shown_and_skipped(config):
    plan = keepline.plan(config, "filter.thresholds=[null, 0.01, 0.33, 50]")
    assert [arm.skipped for arm in plan.all_arms] == [None, "keeps the same text as no-filter", None, "keeps nothing"]
    assert plan.outline


def test_tied_scores_give_distinct_arms_and_missing_ones_are_not_zero(config, documents, tmp_path):
    records = [one | {"grade": [None, 0, 1, 1, "2"][index % 5]} for index, one in enumerate(documents)]
    config["corpus"]["path"] = str(write_jsonl(tmp_path / "graded.jsonl", records))
    below = keepline.plan(config, "filter={score: {column: grade}, keep: below}")
    assert [(arm.threshold, arm.documents) for arm in below.all_arms] == [(None, 300), (2, 240), (1, 180), (0, 60)]
    assert below.counts["unscored:grade"] == 60
    kept = keepline.plan(config, "filter={score: {column: grade}, keep: above, missing: keep, thresholds: [2]}")
    assert kept.all_arms[1].documents == 120


def test_bands_and_fixed_filters(config, documents):
    settings = "filter={score: {column: quality}, keep: above, thresholds: [{from: 1, to: 3}, {from: 20%, to: 70%}]}"
    plan = keepline.plan(config, settings)
    by_value = next(arm for arm in plan.all_arms if arm.id == "1<=quality<=3")
    by_share = next(arm for arm in plan.all_arms[1:] if arm is not by_value)
    assert by_value.documents == sum(1 <= one["quality"] <= 3 for one in documents)
    assert by_share.share == pytest.approx(0.5, abs=0.02)
    assert "threshold" not in by_share.to_json()

    fixed = keepline.plan(config, "filter.before=[{score: {column: quality}, keep: above, threshold: 2}]")
    assert fixed.all_arms[0].documents == sum(one["quality"] >= 2 for one in documents)
    assert fixed.all_arms[1].share == pytest.approx(0.85, abs=0.01)


def kept_code(plan):
    return next(group for group in plan.audit.groups["source"] if "code" in group.name).kept[plan.all_arms[1].id]


def test_per_source_cuts_keep_each_sources_share(config):
    base = ["audit.documents=20", "filter.thresholds=[60%]"]
    assert kept_code(keepline.plan(config, *base)) < 0.25
    assert kept_code(keepline.plan(config, *base, "filter.per_source=true")) == pytest.approx(0.6, abs=0.03)
    assert kept_code(keepline.plan(config, *base, "filter.exempt=code")) == 1
    fitted = "filter.score={tokens_per_char: {fit_per_source: true, tokenizer: {vocab_size: 2000}}}"
    assert kept_code(keepline.plan(config, *base, fitted)) > 0.3


def test_a_sample_is_scaled_to_its_pool_with_an_interval_that_covers(config, tmp_path):
    settings = ["filter.thresholds=[0.33]"]
    truth = keepline.plan(config, *settings).all_arms[1]
    stated = keepline.plan(config, *settings, "corpus.total_tokens=1B", "corpus.unique_share=50%")
    assert stated.all_arms[0].unique_tokens == 500_000_000
    assert stated.all_arms[1].unique_tokens == pytest.approx(5e8 * truth.share)

    shutil.copy(tmp_path / "data" / "a.jsonl", tmp_path / "data" / "copy.jsonl")
    covered = 0
    for seed in range(8):
        plan = keepline.plan(
            config, *settings, "corpus.sample=40%", "corpus.unique_share=measure", f"corpus.seed={seed}"
        )
        assert plan.documents < 260
        assert plan.scale.unique_share == pytest.approx(2 / 3, abs=0.02)
        covered += plan.all_arms[1].interval[0] <= truth.unique_tokens <= plan.all_arms[1].interval[1]
    assert covered >= 7


def test_the_ladder_keeps_tokens_per_parameter_and_epochs(config):
    scaled = ["corpus.total_tokens=10B", "corpus.unique_share=1", "budget={params: 1.4B, tokens: 28B}"]
    plan = keepline.plan(config, *scaled)
    outline = plan.to_json()["sweep"]
    assert 0 < outline["outlook"]["regret_bound"] < outline["outlook"]["half_width"]
    assert outline["likely_flops"] <= outline["allowance"]
    epochs = {arm.id: arm.epochs for arm in plan.all_arms}
    for trial in outline["first_trials"]:
        assert trial["tokens"] / trial["params"] == pytest.approx(20, rel=0.01)
        assert trial["tokens"] / trial["unique_tokens"] == pytest.approx(epochs[trial["arm"]], rel=1e-4)


def test_flops_alone_also_gives_each_arms_best_split(config):
    plan = keepline.plan(config, "corpus.total_tokens=25B", "corpus.unique_share=1", "budget={flops: 1e22}")
    splits = [plan.best_split(arm) for arm in plan.all_arms]
    assert splits[0]["params"] == pytest.approx(7.022e9, rel=0.005)
    assert splits[-1]["params"] < splits[0]["params"]


def test_on_real_text_a_global_cut_removes_the_code_and_a_per_source_cut_does_not(shared, tmp_path):
    config = {"out": tmp_path, "corpus": {"path": shared / "web" / "c4.jsonl.gz"}, "budget": {"flops": 3e13}}
    knows_no_code = keepline.plan(config, "audit.documents=0").scored.tokenizer
    config["corpus"] = {"path": [shared / "web", shared / "other"], "source_field": "source"}
    settings = [f"tokenizer={knows_no_code}", "filter.thresholds=50%", "audit.documents=20"]
    assert kept_code(keepline.plan(config, *settings)) < 0.1
    assert kept_code(keepline.plan(config, *settings, "filter.per_source=true")) == pytest.approx(0.5, abs=0.05)


def test_a_setting_under_a_bare_value_keeps_that_value(tokenizer_file, tmp_path):
    config = load_config("fineweb_edu", ["tokenizer.lowercase=true"])
    assert (config.tokenizer.name, config.tokenizer.lowercase) == ("openai-community/gpt2", True)
    bare = {"out": "a", "corpus": "b", "budget": {"flops": 1e15}, "filter": {"score": {"perplexity": "c/d"}}}
    assert load_config(bare, ["filter.score.perplexity.max_tokens=9"]).filter.score.model == "c/d"


def test_intervals_cover_when_the_pools_size_is_itself_estimated(config):
    config["filter"] = {"score": {"column": "quality"}, "keep": "above", "thresholds": [2, 4]}
    truth, covered = keepline.plan(config).all_arms, []
    for seed in range(12):
        plan = keepline.plan(config, "corpus.sample=10%", "corpus.unique_share=1", f"corpus.seed={seed}")
        intervals = {arm.id: arm.interval for arm in plan.all_arms}
        covered += [intervals[arm.id][0] <= arm.unique_tokens <= intervals[arm.id][1] for arm in truth]
    assert sum(covered) >= 0.92 * len(covered)


@pytest.mark.parametrize(
    ("found", "asked", "device"),
    [("cuda", "null", "gpu"), ("cuda", 0, "cpu"), ("cpu", "null", "cpu"), ("cpu", 1, None)],
)
def test_a_sweep_is_sized_for_a_gpu_only_if_it_will_have_one(config, found, asked, device, monkeypatch):
    monkeypatch.setattr("keepline.sweep.execution.ray_backend.probe", lambda: Device(found, "a card"))
    written = keepline.plan(config, f"ray.gpus_per_trial={asked}").to_json()
    if device:
        assert (written["sweep"]["device"], written["sweep"]["allowance"] > 1e15) == (device, device == "gpu")
    else:
        assert "torch can use none" in written["obstacle"]


def test_a_driver_without_a_usable_gpu_means_the_cpu(monkeypatch):
    monkeypatch.setattr(devices, "DRIVERS", [__file__])
    assert devices.probe.__wrapped__() == devices.usable()
