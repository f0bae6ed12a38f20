import json
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from samples import read_jsonl, write_jsonl

import keepline
from keepline import InputError, TrialsFailed
from keepline.filtering.tables.shard_table import TableColumns
from keepline.sweep.config.loading import load_config
from keepline.sweep.execution import worker
from keepline.sweep.study.store import locked_study

pytestmark = pytest.mark.usefixtures("untracked")


def stored(config, name):
    return json.loads(Path(config["out"], name).read_text())


def builtin(config):
    return config | {
        "trainer": {},
        "budget": {"params": "37k", "tokens": "20k"},
        "sweep": {"seeds": 2, "confirm": 1, "map": False},
    }


def test_the_main_job_finds_the_prose(runnable, launched):
    outcome = keepline.run(runnable)

    decision, trials = stored(runnable, "decision.json"), pd.read_csv(Path(runnable["out"], "trials.csv"))
    assert (decision["verdict"], outcome.decision.pick.share) == ("clear", pytest.approx(0.65, abs=0.01))
    assert decision["threshold"] == outcome.threshold and decision["gain"]["low"] > 0
    assert decision["flops_spent"] == trials.flops.sum()
    assert all(arm["low"] < arm["score"] < arm["high"] for arm in decision["arms"])
    assert len(trials) == len(launched) == len(outcome.trials) and trials.speeches.notna().all()
    assert "speeches (held.jsonl)" in outcome.summary[1] and "split of the corpus" not in " ".join(outcome.summary)


def test_arms_are_matched_on_tokens_and_keep_the_real_runs_epochs(runnable, launched, monkeypatch):
    fed = {}

    def spy(job, feed):
        fed[job.key] = (len(feed.read(0, feed.tokens)), sum(one.unique_tokens for one in job.phases[0]))
        return run(job, feed)

    run = worker.custom_trainer.run
    monkeypatch.setattr(worker.custom_trainer, "run", spy)
    outcome = keepline.run(
        runnable,
        "budget={params: 10M, tokens: 20M}",
        "corpus.total_tokens=5M",
        "corpus.unique_share=1",
        "sweep.flops=6e11",
    )

    top = outcome.decision.rung
    assert top.tokens / top.params == pytest.approx(2, rel=0.01)
    for result in outcome.results:
        tokens, unique = fed[result.key]
        assert tokens == result.trial.rung.tokens
        if result.trial.role == "race":
            assert tokens / unique == pytest.approx(20e6 / (5e6 * result.trial.arm.share), rel=1e-3)


def test_arms_that_trained_on_different_token_counts_are_not_compared(runnable, launched):
    keepline.run(runnable)
    record = json.loads(launched[1].stored.record_file.read_text())
    launched[1].stored.record_file.write_text(json.dumps(record | {"tokens_trained": record["tokens_trained"] - 1}))
    with pytest.raises(TrialsFailed, match="not matched on tokens"):
        keepline.run(runnable)
    assert not Path(runnable["out"], "decision.json").exists()


def test_finished_trials_are_reused_and_a_change_redoes_what_depends_on_it(runnable, launched, tmp_path):
    first = keepline.run(runnable)
    count = len(launched)
    runnable["out"] = str(shutil.move(runnable["out"], tmp_path / "moved"))
    assert keepline.run(runnable, "sweep.search_again=true").decision == first.decision
    assert len(launched) == count

    wider = keepline.run(runnable, "filter.thresholds=[90%, 65%, 20%]", "sweep.seeds=4")
    assert len({job.key for job in launched}) == len(launched) > count
    assert {result.key for result in first.results if result.trial.seed == 0} <= {
        result.key for result in wider.results
    }

    count = len(launched)
    changed = keepline.run(runnable, "trainer.weight_decay=0.1")
    assert len(launched) - count == len(changed.results)


def test_failed_trials_leave_no_decision_and_the_rest_are_kept(runnable, launched, monkeypatch):
    def flaky(jobs):
        if jobs[0].seed == 1:
            raise MemoryError("out of memory")
        run_jobs(jobs)

    run_jobs = worker.run_jobs
    monkeypatch.setattr(worker, "run_jobs", flaky)
    with pytest.raises(TrialsFailed, match="3 of 6 trials failed.*out of memory"):
        keepline.run(runnable)
    assert not Path(runnable["out"], "decision.json").exists()
    monkeypatch.setattr(worker, "run_jobs", run_jobs)
    launched.clear()
    keepline.run(runnable)
    assert 0 not in {job.seed for job in launched}


def test_run_stops_and_asks(runnable, launched):
    with pytest.raises(InputError, match="epochs of the unfiltered corpus.*corpus.total_tokens"):
        keepline.run(runnable, "budget={params: 1.4B, tokens: 28B}")
    with pytest.raises(InputError, match="needs .* unique tokens.*larger sample"):
        keepline.run(runnable, "budget={params: 1.4B, tokens: 28B}", "corpus.total_tokens=15T", "corpus.unique_share=1")
    with pytest.raises(InputError, match="needs eval"):
        keepline.run(runnable, "eval=null")
    with pytest.raises(InputError, match="no filter to compare.*keeps nothing"):
        keepline.run(runnable, "filter.thresholds=[99]")
    assert not launched


def test_an_arm_that_the_sample_cannot_feed_is_shown_and_skipped(runnable, launched):
    changes = ["budget={params: 28B, tokens: 28B}", "corpus.total_tokens=3T", "corpus.unique_share=1"]
    outcome = keepline.run(runnable, *changes, "filter.thresholds=auto", "sweep={flops: 1e11, seeds: 1, map: false}")
    skipped = [arm for arm in stored(runnable, "plan.json")["arms"] if arm["skipped"]]
    assert (
        skipped[-1]["epochs"] == pytest.approx(1, abs=0.3)
        and "unique tokens for a test model" in skipped[-1]["skipped"]
    )
    assert skipped[-1]["id"] not in set(outcome.trials.arm) and skipped[-1]["id"] in " ".join(outcome.summary)


def test_overlap_is_kept_out_of_training_and_a_split_of_the_corpus_is_named(runnable, launched, documents, tmp_path):
    leaked = [{"text": one["text"].upper().replace(",", " ,")} for one in documents[:5]]
    write_jsonl(tmp_path / "data" / "a.jsonl", documents[:5] + documents[70:150])
    target = write_jsonl(tmp_path / "split.jsonl", leaked + documents[5:70])
    outcome = keepline.run(runnable, f"eval.speeches={target}")
    assert "looks like a split of the corpus" in " ".join(outcome.summary)

    assert TableColumns(outcome.plan.scored.shard_tables[0]).overlapping[:5].tolist() == [True] * 5
    assert 5 <= outcome.plan.counts["overlap"] < 12


def test_adding_or_reweighting_an_evaluation_trains_nothing(
    runnable, launched, documents, mixture, tmp_path, monkeypatch
):
    config = builtin(runnable)
    first = keepline.run(config)
    assert first.trials.tokens_trained.nunique() == 1

    monkeypatch.setattr("keepline.trainers.loop.train", None)
    seen = [{"text": one["text"][:900]} for one in documents if one["source"] == "addresses"][:4]
    unseen = [{"text": f"def f{n}(self, key):\n    return self._cache[key] + {n}\n" * 8} for n in range(20)]
    config["eval"] |= {"code": str(write_jsonl(tmp_path / "code.jsonl", seen + unseen))}
    watched = keepline.run(config)
    assert watched.decision.pick == first.decision.pick
    assert len(watched.evaluations[1].items) == 20
    assert "disagree: code, which is only watched, prefers no filter" in " ".join(watched.summary)

    reweighted = keepline.run(config, "eval.code.weight=9", "eval.speeches.weight=1")
    assert (reweighted.threshold, reweighted.decision.unit) == (None, "weighted relative loss")


def test_a_masked_lm_with_a_suite_where_chance_cannot_decide(runnable, launched, held_out, tmp_path):
    sentences = [one["text"][:60] for one in read_jsonl(held_out)]
    files = {
        "choice": [{"query": "Pick:", "choices": ["one", "two"], "gold": n % 2} for n in range(20)],
        "completion": [{"context": text, "continuation": "the"} for text in sentences[:9]],
        "pairs": [{"sentence_good": "of the", "sentence_bad": f"zq xv{n}"} for n in range(20)],
    }
    evals = {name: {"path": str(write_jsonl(tmp_path / f"{name}.jsonl", rows))} for name, rows in files.items()}
    (tmp_path / "glue").mkdir()
    for split in ("train", "dev"):
        (tmp_path / "glue" / f"{split}.tsv").write_text(
            "sentence\tlabel\n" + "".join(f'"a b\t{n % 2}\n' for n in range(40))
        )
    evals["choice"] |= {"metric": "accuracy", "weight": 5}
    evals |= {"glue": str(tmp_path / "glue"), "speeches": runnable["eval"]["speeches"] | {"weight": 1}}

    outcome = keepline.run(builtin(runnable) | {"eval": evals}, "trainer.objective=mlm", "filter.thresholds=[65%]")

    assert [one.kind for one in outcome.evaluations] == ["choice", "completion", "pairs", "finetune", "text"]
    assert outcome.decision.decided_by == ["speeches"]
    assert [one.name for one in outcome.decision.evaluations if one.at_chance] == ["choice", "glue"]
    assert (outcome.trials.pairs == 1).all()


def test_scorers_dedup_map_and_checks_in_one_study(runnable, launched):
    extras = [
        "filter.compare={thresholds: [65%]}",
        "sweep={map: true, control: true, curriculum: 30%, check_weight_decay: 0.1}",
    ]
    outcome = keepline.run(runnable, *extras)
    assert {arm.arm.rule.cut and arm.arm.rule.cut.scorer for arm in outcome.decision.arms} == {
        None,
        "quality",
        "tokens_per_char",
    }
    checks = {check.kind: check for check in outcome.decision.checks}
    assert checks["control"].gain.low > 0 and checks["curriculum"].gain.value > 0 and "weight decay" in checks
    mapped = outcome.trials[outcome.trials.arm.isin(outcome.trials[outcome.trials.role == "map"].arm)]
    assert (mapped.groupby("arm").epochs.nunique() >= 3).tolist() == [True] * 3

    launched.clear()
    assert keepline.budget_map(runnable, *extras).at(10_000).pick != "no-filter"
    assert keepline.plan(runnable, *extras, "budget.tokens=9k").from_map.pick != "no-filter"
    assert not launched


def test_a_command_as_trainer_with_a_metric_of_its_own(runnable, launched, tmp_path):
    script = tmp_path / "my trainer.py"
    script.write_text(
        "import os, sys\nprint('noise')\nprint('{\"size\": %d}' % (os.path.getsize(sys.argv[1]) + int(sys.argv[2])))\n"
    )
    runnable["trainer"] = {"command": [sys.executable, str(script), "{token_file}", "{seed}"]}
    runnable["eval"] = {"size": {"kind": "reported", "higher_is_better": True}}
    outcome = keepline.run(runnable, "sweep.seeds=2", "sweep.confirm=1")
    assert outcome.trials["size"].tolist() == (2 * outcome.trials.tokens_trained + outcome.trials.seed).tolist()
    assert (outcome.verdict, outcome.threshold) == ("tie", None)


def test_backtest_scores_the_pick_and_its_rivals(runnable, launched):
    result = keepline.backtest(
        runnable, "filter={thresholds: [65%, 25%]}", "budget={params: 85k, tokens: 170k}", "sweep.flops=5e11"
    )
    table, full = (
        result.table.set_index("method"),
        pd.read_csv(Path(runnable["out"], "backtest.csv")).query("role == 'backtest'"),
    )
    means = full.groupby("arm").speeches.mean()
    assert len(table) == 6 and len(full) == 4 * 3 and not result.outcome.decision.is_real
    assert table.regret.tolist() == pytest.approx((means[table.pick] - means.min()).tolist())
    assert table.pick["copied 0.25"] == "tokens_per_char<=0.25"
    assert not set(full.seed) & set(result.outcome.trials.seed)


def test_two_commands_cannot_share_a_study(config):
    with locked_study(load_config(config)), pytest.raises(InputError, match="another keepline command"):
        keepline.plan(config)


def test_a_folder_of_someone_elses_or_of_a_newer_format_is_refused(config):
    out = Path(config["out"])
    out.mkdir()
    (out / "report.html").write_text("mine")
    with pytest.raises(InputError, match="not a keepline study"):
        keepline.plan(config)
    (out / "study.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="format 99"):
        keepline.plan(config)
    assert (out / "report.html").read_text() == "mine"


def test_one_seed_gives_no_interval_and_no_false_certainty(runnable, launched):
    outcome = keepline.run(runnable, "sweep={seeds: 1, flops: 3e10}")
    assert (len(launched), outcome.verdict) == (3, "unresolved")
    assert outcome.decision.limited_by == "seeds"
    assert stored(runnable, "decision.json")["arms"][1]["low"] is None
