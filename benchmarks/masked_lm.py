"""Cramming's table at a small scale: unfiltered against filtered under masked LM, on three sources.

python benchmarks/masked_lm.py DATA WORK
"""

import sys
from pathlib import Path

import keepline
from keepline.sweep.forecasting.decision import Gain
from keepline.sweep.method.suite import compare, loss_of
from keepline.sweep.reporting.sentences import gain_text

SOURCES = {"raw web": "web/wcxb.jsonl.gz", "C4": "web/c4.jsonl.gz", "Wikipedia": "curated/wikipedia_en.jsonl.gz"}

if __name__ == "__main__":
    data, work = (Path(word).resolve() for word in sys.argv[1:3])
    for source, path in SOURCES.items():
        outcome = keepline.run(
            {
                "out": work / source,
                "corpus": {"path": data / path},
                "tokenizer": {"model": "wordpiece", "lowercase": True},
                "filter": {"thresholds": "70%"},
                "budget": {"params": "77k", "tokens": "950k"},
                "trainer": {"objective": "mlm"},
                "eval": {"news": data / "eval" / "bbc_news.jsonl.gz", "sst2": data / "eval" / "glue" / "SST-2"},
                "sweep": {"seeds": 3, "confirm": 1, "map": False},
                "audit": {"documents": 0},
            }
        )
        unfiltered, filtered = (arm.id for arm in outcome.plan.all_arms)
        for evaluation, summary in zip(outcome.evaluations, outcome.decision.evaluations, strict=True):
            own = compare(outcome.results, loss_of(evaluation))
            print(
                f"{source}, {evaluation.name}: {summary.means[unfiltered]:.3f} unfiltered, "
                f"{summary.means[filtered]:.3f} filtered, gain {gain_text(Gain.between(own, filtered, unfiltered))}, "
                f"{len(own.scores[filtered])} seeds{', at chance' * summary.at_chance}",
                flush=True,
            )
