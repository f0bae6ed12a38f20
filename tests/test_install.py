import ast
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from samples import read_jsonl, write_jsonl

ROOT = Path(__file__).parents[1]
FOLDERS = ("conf", "filtering", "sweep", "trainers")
# Without bytecode, each of Ray's processes would compile its libraries again.
UNSET = ("CC", "CXX", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV")


def run(*words, cwd=None, **settings):
    environment = {name: value for name, value in os.environ.items() if name not in UNSET} | settings
    done = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def uv(*words):
    return run(sys.executable, "-m", "uv", *words)


def environment_with_torch(folder):
    """A new environment, and pins for what it borrows from this one: torch and its gigabytes of GPU libraries.

    An installer needs the pins, or it might remove those files through the links.
    """
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    borrowed = [one for one in metadata.distributions() if re.fullmatch(r"torch|triton|(nvidia|cuda)[-_].*", one.name)]
    for top in {one.locate_file(file.parts[0]) for one in borrowed for file in one.files if file.parts[0] != ".."}:
        # uv overlooks a package whose metadata is a link.
        (shutil.copytree if top.suffix == ".dist-info" else os.symlink)(top, packages / top.name)
    return [f"{one.name}=={one.version}" for one in borrowed]


@pytest.fixture
def source(tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs", "keepline-demo")
    return shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)


def test_every_package_that_the_source_imports_is_required():
    files = [file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")] + [*ROOT.glob("src/keepline/*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    imported = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"keepline"}
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    listed.append("datatrove")  # its one module is imported only after a check for the extra
    required = {canonicalize_name(Requirement(line).name) for line in listed}
    owners = metadata.packages_distributions()
    assert not [name for name in imported if required.isdisjoint(map(canonicalize_name, owners.get(name, ())))]


def test_the_wheel_installs_with_no_constraints_and_runs_the_four_commands(source, documents, held_out, tmp_path):
    uv("build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.split("/")[0].split("-")[0] for name in names} == {"keepline"}
    assert {
        f"keepline/{file.relative_to(source)}" for folder in FOLDERS for file in (source / folder).rglob("*.*")
    } <= names

    pins = environment_with_torch(tmp_path / "venv")
    uv("pip", "install", "--python", tmp_path / "venv", "--only-binary", ":all:", wheel, *pins)

    work, keepline = tmp_path / "work", tmp_path / "venv" / "bin" / "keepline"
    write_jsonl(work / "data" / "a.jsonl.gz", documents)
    run(keepline, "init", "data", "--eval", held_out, cwd=work)
    small = ["budget.params=37k", "budget.tokens=20k", "filter.thresholds=[65%]"]
    small += ["sweep.seeds=1", "sweep.confirm=1", "sweep.map=false", "ray.workers=1", "ray.gpus_per_trial=0"]
    for command in ("plan", "run", "export"):
        run(keepline, command, "keepline.yaml", *small, cwd=work)

    study = work / "runs" / "keepline"
    decision = json.loads((study / "decision.json").read_text())
    scores = {arm["id"]: arm["score"] for arm in decision["arms"]}
    assert len(scores) == 2 and scores[decision["leader"]] < scores["no-filter"] - 0.03  # the filter drops the code
    assert "English" in (study / "report.html").read_text()

    store = sqlite3.connect(study / "mlflow.db")
    trials = len(list(study.glob("trials/*/record.json")))
    assert store.execute("SELECT status FROM runs").fetchall() == [("FINISHED",)] * (1 + trials)
    assert store.execute("SELECT value FROM tags WHERE key = 'verdict'").fetchall() == [(decision["verdict"],)]
    losses = store.execute("SELECT MAX(value), MIN(value) FROM metrics WHERE key = 'train_loss' GROUP BY run_uuid")
    assert [highest > lowest + 0.5 for highest, lowest in losses] == [True] * trials

    exported = read_jsonl(*study.glob("export/*/a.jsonl.gz"))
    assert sorted(exported, key=json.dumps) == sorted(documents, key=json.dumps)
    manifest = json.loads((study / "export" / "manifest.json").read_text())
    assert (manifest["arm"], manifest["tiers"]["kept"]["tokens"]) == (decision["id"], decision["unique_tokens"])


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["x86_64-manylinux_2_28", "aarch64-manylinux_2_28", "aarch64-apple-darwin"])
def test_every_requirement_has_a_wheel(platform, monkeypatch):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "14.0")  # the oldest that torch is built for
    target = ("--python", sys.executable, "--python-platform", platform)
    uv("pip", "compile", *target, "--only-binary", ":all:", ROOT / "pyproject.toml")


@pytest.mark.slow
def test_pip_installs_a_git_url_with_no_constraints_and_it_runs_with_no_compiler(source, tmp_path):
    pins = environment_with_torch(tmp_path / "venv")
    programs, work = tmp_path / "venv" / "bin", tmp_path / "work"
    run(programs / "python", "-m", "ensurepip", "--default-pip")
    for name in ("git", "git-upload-pack", "sh", "bash", "uname"):
        (programs / name).symlink_to(shutil.which(name))
    run("git", "init", "-q", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "test", cwd=source)
    work.mkdir()
    bare = {"cwd": work, "PATH": str(programs)}

    run("pip", "install", "-q", "--no-compile", f"git+{source.as_uri()}", *pins, **bare)
    # A million tokens is where a trial would be compiled, if it could be.
    small = ["budget.params=37k", "budget.tokens=1.1M", "filter.thresholds=[65%]"]
    small += ["sweep.seeds=1", "sweep.confirm=1", "sweep.map=false"]
    run("keepline", "demo", *small, **bare)
    decision = json.loads((work / "keepline-demo" / "study" / "decision.json").read_text())
    assert decision["leader"].startswith("tokens_per_char<=") and decision["rung"]["tokens"] > 1e6
