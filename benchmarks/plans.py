"""Sampling plans on real text: a threshold for each source, an anneal, and rewrites.

    python benchmarks/plans.py DATA WORK [by_ratio by_stop_words anneal rewrites]

DATA is laid out as docs/evidence.md describes. Run again, it resumes. On two cores each part takes 5 to 30 minutes.
"""

import argparse
import gzip
import json
import logging
from pathlib import Path

import pandas as pd

import keepline
from keepline.filtering.tables.profiles import language_of
from keepline.sweep.commands.session import Session, in_session
from keepline.sweep.config.thresholds import parse_threshold
from keepline.sweep.method.ladder import Rung
from keepline.sweep.method.suite import compare
from keepline.sweep.method.trials import BACKTEST_SEEDS, trials_of
from keepline.sweep.planning.plan import question_of
from keepline.sweep.reporting.terminal import say, show_decision
from keepline.trainers.shapes import nearest_shape

QUIET = {"audit": {"documents": 0}, "sweep": {"map": False}}
# Each is one score for both sources, that keeps this share of all tokens.
SINGLE_CUTS = ["85%", "70%"]


def decided(config: dict) -> keepline.api.Outcome:
    outcome = keepline.run(config)
    show_decision(outcome.decision)
    say(outcome.summary)
    return outcome


def by_ratio(data: Path, work: Path) -> None:
    """Tokens per character under an English tokenizer. Junk scores worse than German does."""
    by_source(data, work / "sources", {"score": {"tokens_per_char": "openai-community/gpt2"}}, 307_200, 115_000)


def by_stop_words(data: Path, work: Path) -> None:
    """The share of English stop words. German scores as badly as junk."""
    scorer = {"score": {"python": f"{Path(__file__).resolve().with_name('stop_words.py')}:score"}, "keep": "above"}
    by_source(data, work / "stop-words", scorer, 208_896, 77_000)


def by_source(data: Path, out: Path, scorer: dict, params: int, proxy_params: int) -> None:
    """An English crawl with junk in it, and German pages."""
    pages = map(json.loads, gzip.decompress((data / "web" / "htmldate.jsonl.gz").read_bytes()).splitlines())
    paragraphs = [line for page in pages for line in page["text"].splitlines() if len(line) > 300]
    german = pd.DataFrame({"text": [text for text in dict.fromkeys(paragraphs) if language_of(text) == "German"]})
    junk = [data / "other" / f"{name}.jsonl.gz" for name in ("code_github", "arxiv_latex", "wikipedia_multilingual")]
    named = {
        "crawl": [data / "web" / "c4.jsonl.gz", data / "web" / "cleaneval_gtrends.jsonl.gz", *junk],
        "german": data / "web" / "trafilatura.jsonl.gz",
    }
    config = QUIET | {
        "out": out,
        "corpus": {"path": named, "weights": {"crawl": "75%", "german": "25%"}},
        "tokenizer": {"vocab_size": 2047},
        "filter": scorer,
        "budget": {"params": params, "tokens": round(20 * params, -5)},
        "eval": {
            "news": {"path": data / "eval" / "bbc_news.jsonl.gz", "weight": 1},
            "german": {"path": german, "weight": 1},
        },
        "trainer": {"params": proxy_params},
    }
    pick = decided(config).decision.pick

    def at_the_full_budget(session: Session) -> None:
        (plan, candidates), settings = session.plan(), session.config
        cuts = [candidates.candidate(settings.filter, parse_threshold(cut), "exact") for cut in SINGLE_CUTS]
        rivals = [plan.all_arms[0], *(arm for arm in candidates.measure(cuts) if not arm.skipped)]
        arms = [*(arm for arm in rivals if arm.id != pick.id), pick]
        real = Rung.of(nearest_shape(plan.budget.params), plan.budget.tokens, settings.trainer.recipe)
        trials = trials_of(arms, real, range(BACKTEST_SEEDS, BACKTEST_SEEDS + 3), "backtest")
        results = session.runner(candidates, plan.evaluations, len(trials) * real.flops).train(trials)
        truth = compare(results, question_of(settings, plan.evaluations, plan.outline.ladder).suite.score(results))
        for name in truth.means:
            lead = truth.gain(pick.id, name)
            print(
                f"{name}: {truth.means[name]:.4f}; the pick leads by {lead.value:.4f}, standard error {lead.error:.4f}"
            )

    in_session(at_the_full_budget, config)


def anneal(data: Path, work: Path) -> None:
    """The score is likeness to Wikipedia, and so is the target. The one other arm is a cut that drops little."""
    outcome = decided(
        QUIET
        | {
            "out": work / "anneal",
            "corpus": {"path": [data / "web", data / "curated"]},
            "filter": {"score": {"classifier": data / "eval" / "wiki.valid.raw"}, "thresholds": ["95%"]},
            "budget": {"params": "460k", "tokens": "10M", "anneal": "10%"},
            "eval": {"wikitext": data / "eval" / "wiki.test.raw"},
            "trainer": {"params": 115_000},
        }
    )
    runs = outcome.trials.query("seed == 1 and params < 200_000")
    branches = runs[runs.arm.str.contains("annealed")]
    whole = runs[runs.arm == branches.arm.iloc[0].partition(", annealed")[0]].seconds.iloc[0]
    print(f"{1 + len(branches)} arms took {1 + branches.seconds.sum() / whole:.2f} times one whole run of {whole} s")


def rewrites(data: Path, work: Path) -> None:
    """A run of six epochs, of which the cut makes twelve."""
    rewriter = f"{Path(__file__).resolve().parents[1] / 'examples' / 'rewriter.py'}:rewrite"
    decided(
        QUIET
        | {
            "out": work / "rewrites",
            "corpus": {"path": data / "web" / "c4.jsonl.gz", "rewrites": {"function": rewriter}},
            "tokenizer": {"vocab_size": 479},
            "filter": {"score": {"tokens_per_char": "openai-community/gpt2"}, "thresholds": ["50%"]},
            "budget": {"params": "1.1M", "tokens": "22M"},
            "eval": {"news": data / "eval" / "bbc_news.jsonl.gz"},
            "trainer": {"params": 37_000},
        }
    )


def main() -> None:
    parts = {part.__name__: part for part in (by_ratio, by_stop_words, anneal, rewrites)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("keepline").setLevel(logging.INFO)
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.parts or parts:
        parts[name](arguments.data.resolve(), arguments.work.resolve())


if __name__ == "__main__":
    main()
