import re
import shlex
import shutil
from pathlib import Path
from typing import get_args

import pandas as pd
import pytest
from pydantic import BaseModel
from samples import TESTS, write_jsonl

from keepline.cli import WITH_CONFIG, main
from keepline.sweep.config.runs import FitSettings
from keepline.sweep.config.settings import Config, EvalSettings

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def keys_in(page):
    first_cells = re.findall(r"^\| ([^|]*)\|", (ROOT / "docs" / page).read_text(), re.M)
    return {key for cell in first_cells for key in re.findall(r"`([\w.]+)`", cell)}


def test_the_reference_has_every_key_and_no_other():
    keys = {"out", "storage", "runs", "tokenizer", *(f"eval.NAME.{name}" for name in EvalSettings.model_fields)}
    for section, field in Config.model_fields.items():
        if not get_args(field.annotation) and issubclass(field.annotation, BaseModel):
            keys |= {f"{section}.{name}" for name in field.annotation.model_fields}
        else:
            assert section in keys | {"eval"}
    assert keys_in("config.md") == keys
    assert keys_in("runs.md") >= set(FitSettings.model_fields)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor and target.exists() else []
        anchors = ["", *(re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings)]
        broken += [] if target.exists() and anchor in anchors else [f"{path}#{anchor}"]
    assert not broken


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_a_pages_commands_work(page, documents, held_out, launched, untracked, tmp_path, monkeypatch, capsys):
    """In order, on a small corpus of the same layout. A config that the page shows replaces the one from `init`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CXX", "none")  # `doctor` would take half a minute to compile
    prose, code = ([one for one in documents if one["source"] == name] for name in ("addresses", "code"))
    write_jsonl(tmp_path / "data" / "a.jsonl", documents)
    write_jsonl(tmp_path / "sample" / "wiki.jsonl.gz", prose[:80])
    write_jsonl(tmp_path / "sample" / "code.jsonl", [{"content": one["text"]} for one in code[:50]])
    (tmp_path / "sample" / "web").mkdir()
    pd.DataFrame(prose[80:] + code[50:]).to_parquet(tmp_path / "sample" / "web" / "000_00000.parquet")
    shutil.copy(held_out, "held_out.jsonl")
    small = ["budget.params=37k", "budget.tokens=30k", "sweep={map: false}", "tokenizer.vocab_size=1000"]
    small.append(f"trainer.function={TESTS / 'samples.py'}:bigram_trainer")

    for kind, block in re.findall(r"```(sh|yaml)\n(.*?)```", (ROOT / page).read_text(), re.S):
        if kind == "yaml":
            Path("keepline.yaml").write_text(block)
        for _, *words in (shlex.split(line, comments=True) for line in re.findall(r"^keepline .*", block, re.M)):
            assert main(words + small * (words[0] in WITH_CONFIG)) == 0, words

    said, export = capsys.readouterr().out, tmp_path / "runs" / "keepline" / "export"
    assert "The verdict is" in said and (export / "manifest.json").exists()
    assert "All is well" in said if page == "README.md" else "# anneal" in (export / "megatron.txt").read_text()
