import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from samples import write_jsonl

ROOT = Path(__file__).parents[1]
FOLDERS = ("conf", "filtering", "sweep", "trainers")


@pytest.fixture
def source(tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs", "keepline-demo")
    return shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)


@pytest.fixture
def wheel(source, tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    return next(tmp_path.glob("*.whl"))


def test_the_wheel_holds_every_file_under_one_name(source, wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.split("/")[0].split("-")[0] for name in names} == {"keepline"}
    assert {
        f"keepline/{file.relative_to(source)}" for folder in FOLDERS for file in (source / folder).rglob("*.*")
    } <= names


@pytest.mark.slow
def test_a_wheel_and_a_git_url_run_in_a_clean_environment_with_no_compiler(
    source, wheel, documents, held_out, tmp_path
):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    programs, work = tmp_path / "venv" / "bin", tmp_path / "work"
    for name in ("git", "git-upload-pack", "sh", "bash", "uname"):
        (programs / name).symlink_to(shutil.which(name))
    for name in ("sweep.py", "trainers/__init__.py", "conf/__init__.py"):
        (work / name).parent.mkdir(exist_ok=True)
        (work / name).write_text("raise SystemExit('shadowed')")
    environment = {name: value for name, value in os.environ.items() if name not in ("CC", "CXX", "PYTHONPATH")}

    def run(*words, cwd=work):
        done = subprocess.run(words, cwd=cwd, env=environment | {"PATH": str(programs)}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    install = ("pip", "install", "-q", "--no-compile", "--constraint", source / "constraints.txt")
    run(*install, wheel)
    assert "Keep tokens_per_char<=" in run("keepline", "demo", "sweep.flops=1.3e12", "sweep.map=false")

    run("git", "init", "-q", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "test", cwd=source)
    run("pip", "uninstall", "-qy", "keepline")
    before = set(tmp_path.glob("venv/lib/*/site-packages/*"))
    run(*install, f"git+{source.as_uri()}")
    assert {path.name.split("-")[0] for path in set(tmp_path.glob("venv/lib/*/site-packages/*")) - before} == {
        "keepline"
    }

    # A million tokens is where a trial would be compiled, if it could be.
    write_jsonl(work / "data.jsonl", documents)
    config = {"out": "own", "corpus": "data.jsonl", "budget": {"params": "37k", "tokens": "1.1M"}}
    config |= {
        "filter": {"thresholds": "65%"},
        "eval": {"a": str(held_out)},
        "sweep": {"seeds": 1, "confirm": 1, "map": False},
    }
    (work / "own.yaml").write_text(yaml.safe_dump(config))
    run("keepline", "run", "own.yaml")
    run("keepline", "export", "own.yaml")
    assert json.loads((work / "own" / "export" / "manifest.json").read_text())["records"] == len(documents)
