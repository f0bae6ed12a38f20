import re
from typing import get_args

import pytest
from pydantic import BaseModel
from samples import TESTS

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
