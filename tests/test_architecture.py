"""The page's examples, followed as a newcomer would: one new file and one line each."""

import json
import re
import shutil
import subprocess
import sys

from samples import TESTS


def test_a_scorer_and_a_format_are_added_as_the_page_says(tokenizer_file, tmp_path):
    package = shutil.copytree(TESTS.parent / "src" / "keepline", tmp_path / "keepline")
    page = (TESTS.parent / "docs" / "architecture.md").read_text()
    recipes = re.findall(
        r"in `(filtering/\w+)/`, and name it .*? as in `(\S+ \"(\w+):\w+\")`.*?```python\n(.*?)```", page, re.S
    )
    for folder, line, module, code in recipes:
        (package / folder / f"{module}.py").write_text(code)
        registry = package / folder / "__init__.py"
        registry.write_text(re.sub(r"(?m)^(?= +\".*:\w+\",$)", f"    {line},\n", registry.read_text(), count=1))
    (tmp_path / "a.fortune").write_text("Call 555 0100\n%\nBe kind\n%\n")
    config = {"out": "study", "corpus": "a.fortune", "tokenizer": tokenizer_file, "budget": {"flops": 1e12}}
    (tmp_path / "c.yaml").write_text(json.dumps(config | {"filter": {"score": "digits"}}))

    subprocess.run(
        [sys.executable, "-m", "keepline", "export", "c.yaml", "export.threshold=0.1"], cwd=tmp_path, check=True
    )

    assert (tmp_path / "study" / "export" / "kept" / "a.fortune").read_text() == "Be kind\n%\n"
