import gzip
import json
import os
import random
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import yaml
from isolation import isolated

import keepline
from keepline import workers

COMMAND = [sys.executable, "-m", "keepline"]


def test_the_folder_as_a_kill_would_leave_it_at_twenty_moments(runnable, launched, untracked, tmp_path, monkeypatch):
    """Just before a seeded choice of the renames and deletions in a run and export, the study is copied."""
    runnable["corpus"]["dedup"] = "near"
    monkeypatch.setattr(workers, "THREADS", 1)

    def finish(name):
        outcome = keepline.run(runnable, f"out={tmp_path / name}")
        return outcome.decision.to_json(), keepline.export(runnable, f"out={tmp_path / name}").manifest

    def watched(name, moments):
        steps = []

        def before(change):
            def step(*args, **options):
                if len(steps) in moments:
                    shutil.copytree(tmp_path / name, tmp_path / f"kill-{len(steps)}")
                steps.append(change)
                return change(*args, **options)

            return step

        with monkeypatch.context() as patch:
            for change in ("replace", "unlink", "rmdir"):
                patch.setattr(os, change, before(getattr(os, change)))
            return finish(name), len(steps)

    unbroken, steps = watched("unbroken", ())
    trials = {job.key for job in launched}
    watched("watched", moments := random.Random(0).sample(range(steps - 2), 20))
    for moment in moments:
        folder = tmp_path / f"kill-{moment}"
        done = {
            file: file.stat().st_ino
            for kind in ("scores/*/*.parquet", "trials/*/record.json")
            for file in folder.glob(kind)
        }
        launched.clear()
        assert finish(folder.name) == unbroken
        assert {job.key for job in launched} == trials - {file.parent.name for file in done}
        assert done == {file: file.stat().st_ino for file in done}
        assert not list(folder.glob("[cst]*/**/*.partial"))


def test_a_disk_that_really_fills(config, tmp_path):
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "study").mkdir()
    export = " ".join([*COMMAND, "export study.yaml export.threshold=0.3"])
    script = (
        f"mount -t tmpfs -o size=300k none study && {export}; echo status $?; ls study/export; "
        f"mount -o remount,size=20m study && {export} >&2 && cp study/export/manifest.json ."
    )
    done = subprocess.run(
        isolated("unshare", "--mount", "sh", "-c", script), cwd=tmp_path, capture_output=True, text=True
    )
    assert "status 1" in done.stdout and "manifest.json" not in done.stdout, done.stderr
    assert "No space left on device" in done.stderr and "Traceback" not in done.stderr
    assert json.loads((tmp_path / "manifest.json").read_text()) == json.loads(
        (keepline.export(config, "export.threshold=0.3").folder / "manifest.json").read_text()
    )


def endless(path, opening):
    """8 GB on one line, in a few megabytes of gzip."""
    path.write_bytes(gzip.compress(opening) + gzip.compress(b"x" * 2**24) * 512)
    return f"corpus.path={path}"


def nested(path):
    path.write_bytes(b'{"text": "x", "a": ' + b"[" * 10**7 + b"\n")
    return f"corpus.path={path}"


def test_each_limit_is_refused_under_a_cap_on_memory(config, held_out, tmp_path):
    """The cap is on the heap, at the 2 GB that one process may use."""
    laughs = "[&a0 [x], " + ", ".join(f"&a{n + 1} [*a{n}, *a{n}]" for n in range(60)) + "]"
    many = ",".join(f"{share}%" for share in range(10, 90))
    cases = {
        "line 1: over 256,000,000": ["plan", endless(tmp_path / "a.jsonl.gz", b'{"text": "')],
        "line 2: over 256,000,000": ["plan", endless(tmp_path / "a.csv.gz", b"text\n")],
        "a text file is one document": ["plan", endless(tmp_path / "a.txt.gz", b"")],
        "record 1: over 256,000,000": ["plan", endless(tmp_path / "a.json.gz", b'[{"text": "')],
        "nested more than": ["plan", nested(tmp_path / "deep.jsonl")],
        "holds over 200,000 values": ["plan", f"audit.fields={laughs}"],
        "limit of 5,000 trials": ["run", f"eval.a={held_out}", "sweep.seeds=100", f"filter.thresholds={many}"],
    }
    (file := tmp_path / "study.yaml").write_text(yaml.safe_dump(config))
    commands = [[name, str(file), *overrides] for name, *overrides in cases.values()]
    done = subprocess.run(
        [sys.executable, "-c", f"from keepline.cli import main; print(*map(main, {commands!r}))"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9)),
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["2"] * len(cases), done.stderr
    refusals = [line for line in done.stderr.splitlines() if line.startswith("keepline:")]
    assert [expected for expected, line in zip(cases, refusals, strict=True) if expected not in line] == []


def test_credentials_reach_no_file_of_the_study(runnable, launched, tmp_path, caplog):
    caplog.set_level("INFO", "keepline")
    trainer = "import json,sys; print(json.dumps(dict(speeches=1 + len(sys.argv[1]) % 2)))"
    runnable["trainer"] = {"command": [sys.executable, "-S", "-c", trainer, "{seed}", "--api-key", "hunter2"]}
    runnable["trainer"]["command"] += ["DB_PASS=hunter2", "https://me:hunter2@localhost/?sig=hunter2", "hunter2"]
    runnable["trainer"]["command"] += ["train --hf hunter2", "Authorization: Bearer hunter2", '{"a": "hunter2"}']
    keepline.run(runnable, "sweep.seeds=1")
    files = [file for file in Path(runnable["out"]).rglob("*") if file.is_file()]
    assert {"mlflow.db", "report.html", "config.yaml"} <= {file.name for file in files}
    assert not [file for file in files if b"hunter2" in file.read_bytes()] and "hunter2" not in caplog.text
