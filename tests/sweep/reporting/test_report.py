import csv
from dataclasses import replace
from pathlib import Path

import pytest
from samples import write_jsonl
from simulation import arm_of

import keepline
from keepline.quantities import short
from keepline.sweep.method.budget import Budget, effective
from keepline.sweep.reporting import report
from keepline.sweep.reporting.sentences import loss_text

HOSTILE = '</script><img src=x onerror="window.hacked=1"><script>window.hacked=1</script>\x1b[31m'
CLIPPED = """() => [...document.querySelectorAll('.chart svg text')].filter(text => {
    const box = text.getBoundingClientRect(), frame = text.closest('svg').getBoundingClientRect();
    const shown = box.width && text.getAttribute('opacity') != '0';
    return shown && (box.left < frame.left - 1 || box.right > Math.min(frame.right, innerWidth) + 1);
}).map(text => text.textContent)"""
LEAST_CONTRAST = """() => {
    const red = colour => Number(colour.match(/\\d+/)[0]), page = red(getComputedStyle(document.body).backgroundColor);
    return Math.min(...[...document.querySelectorAll('.chart svg text')].map(text =>
        Math.abs(red(getComputedStyle(text)[text.getAttribute('fill') == 'currentColor' ? 'color' : 'fill']) - page)));
}"""
COLOURS = """() => {
    const found = {};
    for (const mark of document.querySelectorAll('.chart .role-mark path')) {
        const arm = mark.__data__?.datum?.arm, colour = mark.getAttribute('fill') ?? mark.getAttribute('stroke');
        if (arm && colour?.startsWith('#')) found[arm] = [...new Set([...found[arm] ?? [], colour])];
    }
    return found;
}"""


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


def test_an_axis_that_ends_just_past_a_tick_is_not_cut_off(tmp_path, browser):
    if not browser:
        pytest.skip("no Chromium on PATH")
    budget = Budget(500_000, 10_000_000, 3e13)
    found = report.Findings([arm_of(share, 27.5e6, budget) for share in (1, 0.31)], budget, None, None, ())
    found = replace(found, arms=[replace(arm, id=f"{arm.id:_<26}", effective_tokens=1e7) for arm in found.arms])
    (tmp_path / "a.html").write_text(report.page("a", found, report.draw(found), report.origin_of({})))
    for width in (360, 390, 412):
        (page := browser.new_page(viewport={"width": width, "height": 844})).goto((tmp_path / "a.html").as_uri())
        page.wait_for_function("() => document.querySelectorAll('.chart svg').length == 2")
        assert page.evaluate(CLIPPED) == []


def test_the_report_in_a_browser(runnable, launched, untracked, documents, tmp_path, browser):
    if not browser:
        pytest.skip("no Chromium on PATH")
    marked = [
        one | {"text": HOSTILE + one["text"][:300], "source": "=1+1" + HOSTILE, "quality": 2.0}
        for one in documents[:15]
    ]
    write_jsonl(tmp_path / "data" / "c.jsonl", marked)
    runnable["eval"] = {"=news</script>": runnable["eval"]["speeches"]}
    runnable["budget"] = {"params": "37k", "tokens": "20k"}
    runnable["filter"] |= {"name": "<b>q</script>", "thresholds": [2, 3.3]}
    outcome = keepline.run(runnable, "audit.documents=400", "sweep={map: true, seeds: 2, confirm: 1}", "trainer=null")
    out, problems = Path(runnable["out"]), []

    page = browser.new_page(viewport={"width": 390, "height": 844}, has_touch=True)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
    page.goto((out / "report.html").as_uri())
    page.wait_for_function("() => document.querySelectorAll('.chart svg').length == 8")
    assert page.inner_text("h1") == f"Keep {outcome.decision.pick.id}"
    assert outcome.decision.pick.id in page.inner_text("#pick")
    assert HOSTILE.replace("\x1b", "\\x1b") in page.inner_text("body")
    assert page.evaluate("() => [window.hacked, document.documentElement.scrollWidth]") == [None, 390]

    decision, first_screen = outcome.decision, page.inner_text("#answer")
    shown = [loss_text(decision.relative_gain.value), loss_text(decision.regret_bound), "Safe to keep", "code"]
    assert all(text in first_screen for text in shown)
    assert page.locator("details th.name").first.inner_text().startswith(f"the pick: {decision.pick.id}")
    chart = page.locator("[data-chart=forecast]").bounding_box()
    assert chart["y"] + chart["height"] < 844

    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(CLIPPED) == [] and page.evaluate(LEAST_CONTRAST) > 100
    assert all(len(colours) == 1 for colours in page.evaluate(COLOURS).values())
    for name, said in (("results", "seed"), ("curves", "nats")):
        page.locator(f"[data-chart={name}] .mark-symbol.role-mark").last.locator("path").last.tap(force=True)
        assert all(text in page.inner_text(f"[data-chart={name}] + .tip") for text in (said, "36.9k parameters"))

    page.locator("#budget").fill(page.get_attribute("#budget", "max"))
    assert page.inner_text("#at-budget tr[data-arm] td:nth-child(4)") == "56.2"
    for typed, tokens in (("45k", 45e3), ("1,200,000", 1.2e6), ("0.3 M", 3e5)):
        page.locator("#tokens").fill(typed)
        worth = effective(tokens, outcome.plan.all_arms[0].unique_tokens)
        assert page.inner_text("#at-budget tr[data-arm] td:nth-child(6)") == short(float(worth))
        assert page.inner_text("#pick") == f"Pick: {outcome.budget_map.at(tokens).pick}"
        assert page.inner_text("#basis") == "(forecast)"
    assert len(outcome.answer) < 8
    assert all(decision.pick.id in warning for warning in outcome.plan.audit.warnings) and outcome.plan.audit.warnings
    assert not problems
    for name in ("audit.csv", "trials.csv"):
        cells = [cell for row in csv.reader((out / name).open()) for cell in row]
        assert any(cell.startswith("'=") for cell in cells) and not any(cell.startswith("=") for cell in cells)

    keepline.plan(runnable, "audit.documents=400", "trainer=null")
    assert "Verdict" in (out / "report.html").read_text()
    keepline.plan(runnable, "budget.tokens=90k")
    assert "no decision yet" in (out / "report.html").read_text()
