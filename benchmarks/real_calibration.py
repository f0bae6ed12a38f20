"""The calibration again, with real training in place of simulated noise.

    python benchmarks/real_calibration.py DATA WORK [--studies 4]

Each study has its own random half of web/, and asks two questions: whether a score of pure noise wins, and whether a
small true gain is found among three such scores. The true filter drops seven pages in ten of the two sources that are
mostly German, for a gain of three to four seed deviations.
"""

import argparse
import gzip
import json
import random
from pathlib import Path

import pandas as pd

import keepline

GERMAN_SOURCES = ("htmldate", "trafilatura")
PARAMS, TOKENS, TRIALS = 36_864, 400_000, 25


def write_half(data: Path, file: Path, seed: int) -> None:
    records = [
        json.loads(line) | {"wanted": int(number % 10 < 3 or not shard.name.startswith(GERMAN_SOURCES))}
        for shard in sorted((data / "web").iterdir())
        for number, line in enumerate(gzip.decompress(shard.read_bytes()).splitlines())
    ]
    half = random.Random(seed).sample(records, len(records) // 2)
    file.write_text("".join(json.dumps(one) + "\n" for one in half))


def study(data: Path, work: Path, seed: int) -> dict:
    write_half(data, file := work / f"half-{seed}.jsonl", seed)
    config = {
        "out": work / f"study-{seed}",
        "corpus": {"path": file},
        "tokenizer": {"vocab_size": 1023},
        "budget": {"params": PARAMS, "tokens": TOKENS},
        "eval": {"news": data / "eval" / "bbc_news.jsonl.gz"},
        "sweep": {"flops": TRIALS * 6 * PARAMS * TOKENS, "map": False},
        "audit": {"documents": 0},
    }
    noise = {"score": {"random": {"seed": seed}}, "thresholds": ["85%", "70%", "50%", "30%"]}
    wanted = {"score": {"column": "wanted"}, "keep": "above", "thresholds": [1]}
    null = keepline.run(config | {"filter": noise}).decision
    real = keepline.run(config | {"filter": wanted | {"compare": [noise | {"thresholds": ["85%", "70%", "50%"]}]}})
    gains = [one.gain for one in null.arms if one.arm.rule.cut]
    true = next(one for one in real.decision.arms if one.arm.id.startswith("wanted"))
    losses = real.trials.pivot(index="seed", columns="arm", values="news")
    return {
        "study": seed,
        "noise_verdict": null.verdict,
        "noise_pick": null.pick.id,
        "noise_intervals": len(gains),
        "covering_zero": sum(gain.low <= 0 <= gain.high for gain in gains),
        "verdict": real.verdict,
        "pick": real.decision.pick.id,
        "gain": true.gain.value,
        "low": true.gain.low,
        "high": true.gain.high,
        "seed_variance": (losses["no-filter"] - losses[true.arm.id]).var() / 2,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--studies", type=int, default=4)
    arguments = parser.parse_args()
    data, work = arguments.data.resolve(), arguments.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame([study(data, work, seed) for seed in range(arguments.studies)])
    table.to_csv(Path(__file__).with_name("results") / "calibration.csv", index=False, float_format="%.4g")

    filtered, gain = table.noise_pick != "no-filter", table.gain.mean()
    found = (table.verdict == "clear") & table["pick"].str.startswith("wanted")
    print(table.to_string(index=False))
    print(f"noise is called clear in {(filtered & (table.noise_verdict == 'clear')).sum()}, picked in {filtered.sum()}")
    print(f"{table.covering_zero.sum()} of {table.noise_intervals.sum()} intervals of a noise filter's gain cover zero")
    print(
        f"a gain of {gain:.3f}, {gain / table.seed_variance.mean() ** 0.5:.1f} seed deviations: clear in {found.sum()}"
    )
    print(f"{((table.low <= gain) & (gain <= table.high)).sum()} intervals of that gain cover its mean over studies")


if __name__ == "__main__":
    main()
