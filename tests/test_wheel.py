import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = ("conf", "filtering", "sweep", "trainers")


def test_the_wheel_holds_every_file_under_one_name(tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs", "keepline-demo")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert {name.split("/")[0].split("-")[0] for name in names} == {"keepline"}
    assert {
        f"keepline/{file.relative_to(source)}" for folder in FOLDERS for file in (source / folder).rglob("*.*")
    } <= names
