import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from keepline import InputError
from keepline.sweep.config.loading import load_config

BASE = {
    "out": "study",
    "corpus": "data",
    "budget": {"params": "1M", "tokens": "20M"},
    "filter": {"score": {"column": "quality"}, "keep": "above"},
    "eval": {"news": "news.jsonl"},
    "export": {"threshold": 3},
    "sweep": {"seeds": 7},
}


@pytest.mark.parametrize(
    "mapping, typed",
    [
        ({"budget.tokens": np.int64(5_000_000)}, "budget.tokens=5M"),
        ({"budget": {"tokens": np.array(5e6)}}, "budget.tokens=5M"),
        ({"sweep": {"map": np.False_}}, "sweep.map=false"),
        ({"sweep.seeds": None}, "sweep.seeds=null"),
        ({"filter.thresholds": np.array([0.1, 0.3], np.float32)}, "filter.thresholds=[0.1, 0.3]"),
        ({"filter.thresholds": pd.Series([1, 2])}, "filter.thresholds=[1, 2]"),
        ({"filter.thresholds": range(1, 3)}, "filter.thresholds=[1, 2]"),
        ({"filter": {"score": {"random": np.uint8(4)}}}, "filter.score={random: 4}"),
        ({"export": {"threshold": {"from": 1, "to": 2}}}, "export.threshold={from: 1, to: 2}"),
        ({"eval": {"news": {"weight": 2}}}, "eval.news.weight=2"),
        ({"eval": {"wiki.en": Path("wiki")}}, "eval={news: news.jsonl, wiki.en: wiki}"),
        ({"corpus": [Path("a"), Path("b")]}, "corpus=[a, b]"),
        ({"trainer.command": ("python", Path("train.py"))}, "trainer.command=[python, train.py]"),
    ],
)
def test_a_mapping_means_what_the_typed_override_does(mapping, typed):
    base = copy.deepcopy(BASE)
    assert load_config(base, [mapping]) == load_config(BASE, [typed]) != load_config(BASE)
    assert base == BASE


def test_later_overrides_keep_a_callable_and_a_frame():
    first = load_config(BASE, [{"filter.score": len, "trainer": sorted, "corpus": pd.DataFrame({"text": ["a"]})}])
    config = load_config(first, [{"trainer": {"weight_decay": 0.1}}, "filter.score.python.takes=record", "out=/other"])

    assert (config.filter.score.function.function, config.trainer.function.function) == (len, sorted)
    assert config.corpus.path == tuple(f"/other/{folder}" for folder in config.frames)
    bare = load_config(BASE, [{"filter.score": len}, {"filter": {"score": {"python": {"takes": "record"}}}}])
    assert bare.filter.score == config.filter.score


def test_mistakes():
    endless = {}
    endless["again"] = endless
    for override, message in (
        (["sweep.seeds=2"], "not a list; give each as an argument"),
        ({"budget": {"token": 1}}, "did you mean budget.tokens"),
        ({"budget.tokens": np.nan}, "budget.tokens: nan is not a positive quantity"),
        ({"filter.thresholds": np.eye(2)}, "filter.thresholds.0: .* is neither a score"),
        ({"trainer.function": 3}, "trainer.function: write it as"),
        ({"sweep": endless}, "sweep nests over 20 levels"),
    ):
        with pytest.raises(InputError, match=message):
            load_config(BASE, [override])
    with pytest.raises(InputError, match="a config is a YAML file's path or a mapping of settings, not a DataFrame"):
        load_config(pd.DataFrame())
