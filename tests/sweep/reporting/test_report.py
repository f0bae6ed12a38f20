import csv
import shutil
from pathlib import Path

import pytest
from samples import write_jsonl

import keepline

HOSTILE = '</script><img src=x onerror="window.hacked=1"><script>window.hacked=1</script>\x1b[31m'


def test_the_audit_finds_the_german_and_japanese_pages(shared, tmp_path):
    config = {
        "out": tmp_path,
        "corpus": {"path": shared / "web"},
        "budget": {"flops": 3e13},
        "audit": {"documents": 3000},
    }
    warnings = " ".join(keepline.plan(config).audit.warnings)
    assert "language “German”" in warnings and "language “Japanese”" in warnings


def test_the_audit_names_what_is_wiped_out_and_what_would_save_it(config, documents, tmp_path):
    code = [one for one in documents if one["source"] == "code"]
    probe = write_jsonl(tmp_path / "probe.jsonl", code[:10] + [one for one in documents if one not in code][:10])
    settings = [
        "filter={score: {column: quality}, keep: above, thresholds: [2.4]}",
        f"audit={{probes: {{mine: {probe}}}}}",
    ]
    audit = keepline.plan(config, *settings).audit
    assert "filter.exempt: [code]" in audit.warnings[0]
    assert {"source", "language", "form", "length", "topic", "probe"} <= set(audit.groups)
    forms = {group.name: group.kept["quality>=2.4"] for group in audit.groups["form"]}
    assert forms["code"] < 0.1 < 0.5 < forms["prose"]
    survivors = sum(one["quality"] >= 2.4 for one in code[:10] + [one for one in documents if one not in code][:10])
    assert audit.groups["probe"][0].kept == {"quality>=2.4": survivors / 20}
    assert {"self", "def", "return"} & {word for word, _ in audit.words[:5]}
    shown = sorted(example["score"] for example in audit.examples["quality>=2.4"])
    scores = sorted(one["quality"] for one in documents)
    assert shown == [score for score in scores if score < 2.4][-3:] + [score for score in scores if score >= 2.4][:3]


def test_the_report_in_a_browser(runnable, launched, untracked, documents, tmp_path):
    from playwright.sync_api import sync_playwright

    if not (browser_path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    marked = [
        one | {"text": HOSTILE + one["text"][:300], "source": "=1+1" + HOSTILE, "quality": 2.0}
        for one in documents[:15]
    ]
    write_jsonl(tmp_path / "data" / "c.jsonl", marked)
    runnable["eval"] = {"=news</script>": runnable["eval"]["speeches"]}
    runnable["filter"] |= {"name": "<b>q</script>", "thresholds": [2, 3.3]}
    outcome = keepline.run(runnable, "audit.documents=400", "sweep.map=true")
    out, problems = Path(runnable["out"]), []

    with sync_playwright() as playwright:
        quiet = [
            "--disable-background-networking",
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ]
        page = playwright.chromium.launch(executable_path=browser_path, args=quiet).new_page(
            viewport={"width": 390, "height": 800}
        )
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
        page.goto((out / "report.html").as_uri())
        page.wait_for_function("() => document.querySelectorAll('.chart svg').length == 5")
        assert page.inner_text("h1") == f"Keep {outcome.decision.pick.id}".replace(">=", " ≥ ")
        assert outcome.decision.pick.id in page.inner_text("#pick")
        assert HOSTILE.replace("\x1b", "\\x1b") in page.inner_text("body")
        assert page.evaluate("() => [window.hacked, document.documentElement.scrollWidth]") == [None, 390]

        page.locator("#budget").fill(page.get_attribute("#budget", "max"))
        assert page.inner_text("#at-budget tr[data-arm] td:nth-child(4)") == "56.2"
        assert "extrapolated" in page.inner_text("#basis")
        assert outcome.budget_map.points()[-1].pick in page.inner_text("#at-budget .pick")
    assert not problems
    for name in ("audit.csv", "trials.csv"):
        cells = [cell for row in csv.reader((out / name).open()) for cell in row]
        assert any(cell.startswith("'=") for cell in cells) and not any(cell.startswith("=") for cell in cells)

    keepline.plan(runnable, "audit.documents=400")
    assert "Verdict" in (out / "report.html").read_text()
    keepline.plan(runnable, "budget.tokens=90k")
    assert "no decision yet" in (out / "report.html").read_text()
