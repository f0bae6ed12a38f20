import base64
import logging
import sys
from html.parser import HTMLParser

import pandas as pd
from samples import ids_by_tier, write_jsonl

import keepline
from keepline.errors import log
from keepline.prompt_log import progress_shown

MARKUP = "<script>alert(1)</script>\x1b[2J"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def shown(result, charts=1):
    text, page = repr(result), Page(result._repr_html_())
    assert text.startswith(f"{type(result).__name__}: ") and len(text) < 1300 and "\x1b" not in text
    assert "table" in page.tags <= {"div", "p", "table", "thead", "tbody", "tr", "th", "td", "img"}
    images = [base64.b64decode(source.removeprefix("data:image/png;base64,")) for source in page.sources]
    assert [image[1:4] for image in images] == [b"PNG"] * charts
    return page.texts


def test_a_studys_results_show_their_numbers_and_the_users_text_as_text(runnable, launched, untracked):
    runnable["filter"] |= {"name": MARKUP, "compare": {"score": "random", "thresholds": "50%"}, "thresholds": "65%"}
    backtest = keepline.backtest(runnable, {"sweep": {"seeds": 1, "confirm": 1}})
    outcome, export = backtest.outcome, keepline.export(runnable, {"export.threshold": 2})

    assert {"300", f"{outcome.plan.all_arms[1].documents}"} <= set(texts := shown(outcome.plan))
    assert "<script>alert(1)</script>\\x1b[2J" in " ".join(texts)
    assert f"{outcome.decision.arms[0].score:.4f}" in shown(outcome)
    assert str(len(ids_by_tier(export)["kept"])) in shown(export)
    assert f"{backtest.rivals[1].regret:.4f}" in shown(backtest)


def test_a_fit_its_map_and_a_new_config(tmp_path):
    runs = [
        {"threshold": threshold, "params": params, "tokens": 20 * params, "unique_tokens": unique, "cost": loss}
        for params, base in ((1e8, 3.4), (4e8, 3.1))
        for threshold, unique, loss in ((None, 1e12, base), (2, 5e11, base - 0.1))
    ]
    pd.DataFrame(runs).to_csv(tmp_path / "runs.csv", index=False)
    fit = keepline.fit(tmp_path / "runs.csv", {"metric": "cost", "higher_is_better": False})
    assert "threshold 2" in shown(fit) and "threshold 2" in shown(fit.budget_map)

    corpus = write_jsonl(tmp_path / "a.jsonl", [{MARKUP: "Some words."}])
    assert "<script>alert(1)</script>\\x1b[2J" in shown(keepline.init(corpus, tmp_path / "new.yaml"), charts=0)


def test_progress_shows_only_at_a_prompt_where_logging_is_not_set_up(monkeypatch, capsys):
    def printed():
        with progress_shown():
            for message in ("Round", "  1 of 2, slowly", "  2 of 2", "Done"):
                log.info(message)
        return capsys.readouterr().out

    monkeypatch.setattr(log, "propagate", False)
    monkeypatch.setattr(log, "level", logging.NOTSET)
    assert printed() == ""
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    assert printed() == printed() == "Round\n  1 of 2, slowly\r  2 of 2        \nDone\n"
    log.addHandler(logging.NullHandler())
    assert printed() == ""
