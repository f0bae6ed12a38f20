"""Sampling plans, from the config to the tokens that a proxy reads."""

import json
import random
import sys
from collections import Counter
from functools import partial

import numpy as np
import pytest
from mixtures import SIZES, WORDS, judged_by, rewrites_of, word
from samples import read_jsonl, write_jsonl
from tokenizers import Tokenizer

import keepline
from keepline import InputError
from keepline.sweep.commands.session import in_session
from keepline.sweep.execution.worker import feed_of
from keepline.sweep.method.trials import Trial


def sources_of(plan, name):
    return next(arm["sources"] for arm in plan.to_json()["arms"] if arm["id"] == name)


def test_each_source_has_its_own_yield_and_epochs(traced):
    traced["filter"] |= {"exempt": ["code"], "thresholds": [0.499, {"by_source": {"web": "25%"}}]}
    traced["corpus"]["path"]["wiki"] |= {"total_tokens": 10 * 160 * WORDS, "unique_share": 1}
    plan = keepline.plan(traced)
    for name, kept in (("no-filter", (240, 80, 1600)), ("rank<=0.499", (120, 80, 800)), ("25% of web", (60, 80, 1600))):
        found = sources_of(plan, name)
        assert [one["unique_tokens"] for one in found.values()] == [count * WORDS for count in kept]
        assert [one["tokens"] for one in found.values()] == [20_480, 12_288, 8192]
        assert all(one["epochs"] == pytest.approx(one["tokens"] / one["unique_tokens"]) for one in found.values())
    assert [one["threshold"] for one in sources_of(plan, "rank<=0.499").values()] == [0.499, None, 0.499]


def test_a_document_in_two_sources_counts_once_and_an_overdrawn_source_is_named(traced, tmp_path):
    write_jsonl(tmp_path / "wiki.jsonl", read_jsonl(tmp_path / "wiki.jsonl") + read_jsonl(tmp_path / "web.jsonl")[:40])
    plan = keepline.plan(traced, "budget.tokens=100k")
    assert sum(one["unique_tokens"] for one in sources_of(plan, "no-filter").values()) == sum(SIZES.values()) * WORDS
    assert (
        "code is repeated too often: a weight of 30% means 5.95 epochs even with no filter"
        in (tmp_path / "study" / "report.html").read_text()
    )


def test_weights_by_a_field_equal_those_by_name_and_a_source_may_have_its_own_scorer(traced, tmp_path):
    by_name = sources_of(keepline.plan(traced), "rank<=0.499")
    records = [
        {"text": one.get("text") or one["content"], "rank": one["rank"], "set": source}
        for source in SIZES
        for one in read_jsonl(tmp_path / f"{source}.jsonl")
    ]
    corpus = {
        "path": str(write_jsonl(tmp_path / "one.jsonl", records)),
        "source_field": "set",
        "weights": {"web": 5, "code": 3, "wiki": 2},
    }
    assert sources_of(keepline.plan(traced | {"corpus": corpus}), "rank<=0.499") == by_name

    traced["corpus"]["path"]["code"] |= {"score": {"python": lambda text: int(text.split()[0][4:])}, "keep": "above"}
    found = keepline.plan(traced, "filter.thresholds=[25%]").all_arms[1].sources
    assert (found["code"].threshold, found["code"].kept, found["web"].kept) == (60, 0.25, 0.25)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("corpus.weights={web: 50%, coed: 30%, wiki: 20%}", "no source is called 'coed'; did you mean code"),
        ("corpus.weights={web: 50%, code: 30%, wiki: 10%}", "add up to 90%"),
        ("corpus.weights={web: 70%, code: 30%}", "no weight for 'wiki'"),
        ("corpus.weights={web: 70%, code: 3, wiki: 0}", "every weight as a percentage"),
        ("corpus.weights={web: -1, code: 3, wiki: 0}", "web has the weight '-1'"),
        ("filter.thresholds=[{by_source: {news: 50%}}]", "no source is called 'news'"),
        ({"filter.before": {"score": lambda text: "web" in text, "keep": "above", "threshold": 1}}, "no text of code"),
        ("filter.score={python: 'builtins:len'}", "cannot find the module of builtins:len"),
        ("corpus.total_tokens=1B", "each source has a pool of its own"),
        ("corpus.path.web.total_tokens=1B", "web: a sample hides"),
        ("budget.anneal=90%", "up to 50%"),
    ],
)
def test_mistakes_are_named(traced, override, message):
    with pytest.raises(InputError, match=message):
        keepline.plan(traced, override)


def test_a_cut_that_empties_a_source_is_skipped(traced, tmp_path):
    write_jsonl(tmp_path / "wiki.jsonl", read_jsonl(tmp_path / "wiki.jsonl")[100:])
    assert keepline.plan(traced).all_arms[1].skipped == "leaves no text of wiki"


def expected_draws(arm, anneal, total):
    """Tokens for each document and phase, from the plan's definition and nothing of its parts."""
    plan, draws = arm.plan, [Counter(), Counter()]
    for source, count in SIZES.items():

        def kept(cut, n, source=source, count=count):
            return cut is None or cut.threshold(source) is None or n / count <= cut.threshold(source)

        rates = {
            word(source, n): plan.rise ** (sum(kept(band, n) for band in plan.bands) / 3)
            for n in range(count)
            if kept(arm.rule.cut, n)
        }
        last = {name: rate for name, rate in rates.items() if kept(plan.anneal, int(name.removeprefix(source)))}
        if plan.rewrites:
            rates |= {f"re{word(source, n)}": 1 for n in range(count) if not kept(arm.rule.cut, n)}
        for phase, own, share in ((0, rates, 1 - anneal), (1, last if plan.anneal else rates, anneal)):
            for name, rate in own.items():
                draws[phase][name] += total * share * plan.weights[source] * rate / sum(own.values())
    return draws


@pytest.mark.parametrize("seed", range(4))
def test_a_proxy_draws_what_its_plan_says(traced, tmp_path, seed):
    generator = random.Random(seed)
    anneal = generator.choice([0.125, 0.25]) * (seed > 0)
    traced["corpus"] |= {
        "weights": {source: generator.randint(1, 5) for source in SIZES},
        "rewrites": rewrites_of(tmp_path),
    }
    traced["filter"] |= {
        "upsample": 1000,
        "thresholds": [{"by_source": {source: f"{generator.randint(40, 90)}%" for source in SIZES}}],
    }
    traced["budget"] |= {"tokens": 2**20, "anneal": anneal or None}
    traced["sweep"] = {"max_epochs": 500}
    names = {at: name for name, at in Tokenizer.from_file(traced["tokenizer"]).get_vocab(False).items()}

    def check(session):
        plan, candidates = session.plan()
        arms, rung = plan.trainable, plan.outline.ladder.top
        arms += candidates.anneals(generator.choice(arms)) if anneal else []
        assert {arm.plan.extra for arm in arms} == {
            "",
            "upsample",
            "rewrite",
            "anneal" * bool(anneal),
        } and rung.tokens == 2**20
        runner = session.runner(candidates, [], 0)
        for arm in arms:
            with feed_of(runner.job(Trial(arm, rung, seed, "race", arm.epochs))) as feed:
                tokens, fork = feed.read(0, feed.tokens), round(feed.tokens * (1 - anneal))
            assert len(tokens) == rung.tokens
            for phase, expected in zip(np.split(tokens, [fork]), expected_draws(arm, anneal, rung.tokens), strict=True):
                found = Counter(names[at] for at in phase.tolist() if at in names)
                assert set(found) <= set(+expected)
                # Documents that the plan draws equally often are one band of one source.
                for rate in set(expected.values()):
                    band = [name for name, own in expected.items() if own == rate]
                    # The rest are end tokens, give or take one an epoch for the text and one for its rewrites.
                    words, epochs = rate * len(band) * WORDS / (WORDS + 1), rate / WORDS
                    assert sum(found[name] for name in band) == pytest.approx(words, abs=4 + 2 * epochs)

    in_session(check, traced)


def test_a_small_proxy_keeps_each_sources_epochs(traced):
    def check(session):
        plan, candidates = session.plan()
        arm, rung = plan.all_arms[0], plan.outline.ladder.top
        job = session.runner(candidates, [], 0).job(Trial(arm, rung, 0, "race", arm.epochs))
        assert plan.budget.tokens > 10 * rung.tokens
        for supply, source in zip(job.phases[0], arm.sources.values(), strict=True):
            assert supply.tokens / supply.unique_tokens == pytest.approx(max(1, source.epochs), rel=1e-3)
        assert len({round(source.epochs) for source in arm.sources.values()}) == 3

    for source, size in zip(traced["corpus"]["path"].values(), ("1M", "300k", "100k"), strict=True):
        source |= {"total_tokens": size, "unique_share": 1}
    in_session(check, traced, ["budget={params: 10M, tokens: 4M}", "trainer.params=37k"])


def test_rewrites_of_unknown_documents_are_refused_and_evaluation_text_in_one_is_kept_out(traced, tmp_path):
    traced["corpus"]["rewrites"] = rewrites_of(tmp_path)
    before = keepline.plan(traced).all_arms[-1]
    assert (before.unique_tokens, before.rewritten_tokens) == (
        480 * WORDS,
        pytest.approx(240 * WORDS - 80 * WORDS * (1 - 8192 / 160 / WORDS), abs=1),
    )
    held_out = write_jsonl(tmp_path / "held.jsonl", [{"text": " ".join(["reweb200"] * WORDS)}])
    assert (
        keepline.plan(traced, {"eval.held": str(held_out)}).all_arms[-1].unique_tokens == before.unique_tokens - WORDS
    )
    write_jsonl(tmp_path / "rewritten" / "all.jsonl", [{"id": "web1", "text": "a"}, {"id": "nobody", "text": "b"}])
    with pytest.raises(InputError, match="1 of them name no document .* 'nobody'"):
        keepline.plan(traced)


REWRITER = """import json, sys
for line in sys.stdin:
    text = json.loads(line)["text"]
    print(text.split()[0], file=open("asked.txt", "a"))
    print(json.dumps({"text": " ".join("re" + word for word in text.split()[::2])}))
"""


def test_a_rewriter_is_asked_once_and_only_for_what_the_proxies_need(
    traced, tmp_path, launched, untracked, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rewriter.py").write_text(REWRITER)
    for source in traced["corpus"]["path"].values():
        source |= {"total_tokens": "10M", "unique_share": 1}
    traced["corpus"]["rewrites"] = {"command": [sys.executable, "rewriter.py", "--key=hunter2"]}
    traced["trainer"] |= {"function": lambda trial: {"loss": 1 + trial["seed"] / 100}, "params": "37k"}
    traced |= {"eval": {"loss": {"kind": "reported", "higher_is_better": False}}, "sweep": {"map": False}}
    traced["budget"] = {"params": "100M", "tokens": "10M"}
    keepline.plan(traced)
    assert not (tmp_path / "asked.txt").exists()
    outcome = keepline.run(traced)
    keepline.run(traced)
    asked = (tmp_path / "asked.txt").read_text().split()
    dropped = {word(source, n) for source, count in SIZES.items() for n in range(count // 2, count)}
    assert len(asked) == len(set(asked)) < len(dropped) / 2 and set(asked) < dropped
    arm = next(one for one in outcome.plan.all_arms if one.plan.rewrites)
    assert arm.unique_tokens == pytest.approx(15e6 * (1 + 32 / WORDS), rel=1e-3)
    assert any("did not clearly beat repeating" in said and "tokens rewritten" in said for said in outcome.remarks)
    assert "hunter2" not in (tmp_path / "study" / "report.html").read_text() + json.dumps(outcome.summary)


def test_the_search_finds_the_source_that_a_cut_helps_and_the_one_that_it_harms(traced, launched, untracked):
    del traced["filter"]["thresholds"]
    outcome = keepline.run(traced, judged_by({"web": 0.2, "code": -0.2, "wiki": -0.1}))
    kept = {name: one.kept for name, one in outcome.decision.pick.sources.items()}
    assert kept == {"web": pytest.approx(0.3, abs=0.01), "code": 1, "wiki": 1}
    assert sum(one.arm.threshold is not None for one in outcome.decision.arms) == 2
    assert len(outcome.decision.arms) <= 12 and outcome.verdict != "unresolved"


@pytest.mark.parametrize("helps", [False, True])
@pytest.mark.parametrize("extra", ["upsample", "anneal", "rewrite"])
def test_what_is_added_to_a_flat_cut_is_picked_only_if_it_helps(traced, launched, untracked, tmp_path, extra, helps):
    settings, effects = {
        "upsample": ({"filter.upsample": "auto"}, {"main": {"web": 0.3 * helps}}),
        "anneal": ({"budget.anneal": "25%"}, {"main": {}, "last": 0.3 * helps}),
        "rewrite": ({"corpus.rewrites": rewrites_of(tmp_path)}, {"main": {}, "rewritten": -0.5 * helps}),
    }[extra]
    outcome = keepline.run(traced, "filter.thresholds=[90%]", settings, judged_by(**effects))
    assert any(one.arm.plan.extra == extra for one in outcome.decision.arms)
    assert outcome.decision.pick.plan.extra == extra * helps
    assert any(("clearly beat" in said) and ("did not" in said) != helps for said in outcome.remarks)


def test_a_list_of_weightings_is_raced(traced, launched, untracked):
    def train(trial):
        tokens = np.fromfile(trial["token_file"], trial["token_dtype"])
        return {"loss": 1 + np.mean(tokens < SIZES["web"]) / 5 + tokens[trial["seed"]] / 1e6}

    weights = [traced["corpus"]["weights"], {"web": "30%", "code": "30%", "wiki": "40%"}]
    outcome = keepline.run(traced, judged_by({}), {"corpus.weights": weights, "trainer.function": train})
    assert outcome.decision.pick.plan.weights == {"web": 0.3, "code": 0.3, "wiki": 0.4}


def test_five_anneals_share_a_trunk_and_each_ends_as_an_unbroken_run_does(traced, launched, monkeypatch):
    from keepline.trainers.stack import Stack

    steps, step = [], Stack.step
    monkeypatch.setattr(Stack, "step", lambda *arguments: steps.append(1) or step(*arguments))

    def curves(chosen, session):
        plan, candidates = session.plan()
        arms = [plan.all_arms[0], *candidates.anneals(plan.all_arms[0])][chosen]
        trials = [Trial(arm, plan.outline.ladder.top, 0, "race", arm.epochs) for arm in arms]
        return [one.curve for one in session.runner(candidates, [], 0).train(trials)]

    traced["budget"] |= {"tokens": 10_240, "anneal": "10%"}
    (alone,), whole = in_session(partial(curves, slice(3, 4)), traced | {"out": traced["out"] + "-alone"}), len(steps)
    five = in_session(partial(curves, slice(5)), traced)
    assert len(steps) - whole == 1.4 * whole
    assert five[3] == alone and len({curve[-1][1] for curve in five}) == 5


def test_a_race_that_never_settles_leaves_enough_for_the_anneals(traced, launched, untracked):
    settings = [
        "budget.anneal=25%",
        "filter.thresholds=[90%, 80%]",
        "sweep={tolerance: 1e-6, seeds: 20, flops: 2.3e11}",
    ]
    arms = keepline.run(traced, *settings, judged_by({})).decision.arms
    assert sum(bool(one.arm.plan.anneal) for one in arms) == 4
