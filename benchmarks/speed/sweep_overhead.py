"""What a sweep spends on anything but training."""

import logging
from functools import partial

from timing import CORES, Bench, command, timed


def sweep(bench: Bench) -> None:
    """Five arms of a score that is pure noise. The tolerance is never met, so that there are several rounds."""
    import pandas as pd

    config = bench.config(
        "sweep",
        bench.data / "web",
        filter={"score": "random", "thresholds": ["85%", "70%", "50%", "30%"]},
        budget={"params": 51_456, "tokens": 1_400_000},
        eval={"news": str(bench.data / "eval" / "bbc_news.jsonl.gz")},
        sweep={"seeds": 4, "tolerance": 1e-6, "map": False},
    )
    command("plan", config)
    wall, seconds = command("run", config), pd.read_csv(bench.work / "sweep-study" / "trials.csv").seconds
    print(
        f"sweep: {wall * CORES / seconds.sum():.2f} ({wall:.0f} s for {len(seconds)} trials of {seconds.mean():.0f} s)"
    )


def _evaluation(bench: Bench, items: int) -> float:
    import numpy as np

    from keepline.filtering.text.encoders import load_encoder
    from keepline.filtering.text.tokenizer_files import shrink
    from keepline.trainers import evaluate, hardware, recipe, shapes, tasks
    from keepline.trainers.model import build_model

    shape, texts = shapes.nearest_shape(115_000), [one["text"][:1000] for one in bench.records[:items]]
    model, encoder = (
        build_model(shape, recipe.Recipe(), 0),
        load_encoder(shrink(bench.tokenizer(), shape.vocab - 2)),
    )
    task = tasks.TextTask(encoder.encode_ended(texts, shape.end_token, np.uint16)[0], len("".join(texts).encode()))
    return timed(evaluate.evaluate, model, task, 0, hardware.detect())[0]


def bookkeeping(bench: Bench) -> None:
    """Evaluation, the report and MLflow, each at its usual size and at ten times that."""
    from keepline.sweep.commands.session import Session, in_session
    from keepline.sweep.method import trials
    from keepline.sweep.reporting import tracking

    def publish_and_log(count: int, session: Session) -> tuple[float, ...]:
        made, candidates = session.plan()
        trial = trials.Trial(made.all_arms[0], made.outline.ladder.top, 0, "race", 1)
        results = [
            trials.Result(trial, {}, 1, 1, key=str(key), curve=[(step, 3.0) for step in range(40)])
            for key in range(count)
        ]
        log = tracking.Tracker(session.config, session.study, made, [], 0.0).log_trials
        return timed(session.publish, made, candidates)[0], timed(log, [])[0], timed(log, results)[0]

    logging.getLogger("keepline").setLevel(logging.WARNING)
    for scale in (1, 10):
        shares = [f"{share * 90 / (4 * scale):g}%" for share in range(1, 4 * scale + 1)]
        config = bench.config(f"books-{scale}", bench.corpus(), filter={"thresholds": shares}, audit={})
        command("plan", config)
        page, opening, logged = in_session(partial(publish_and_log, 20 * scale), config)
        print(
            f"evaluating {300 * scale} passages {_evaluation(bench, 300 * scale):.1f} s; the report of {4 * scale} "
            f"thresholds {page:.1f} s; a new MLflow store {opening:.1f} s, and {20 * scale} trials in it {logged:.1f} s"
        )
