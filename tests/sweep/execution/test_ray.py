import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import yaml
from isolation import isolated, survivors
from samples import TESTS

import keepline


@pytest.fixture
def unbroken(runnable, launched, untracked, tmp_path):
    """The study, run without Ray or interruption."""
    runnable["corpus"]["dedup"] = "near"
    keepline.run(runnable, f"out={tmp_path / 'unbroken'}")
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(runnable))
    return tmp_path / "unbroken"


def same_files(tmp_path, *names):
    return all((tmp_path / "study" / name).read_text() == (tmp_path / "unbroken" / name).read_text() for name in names)


def test_a_run_stays_on_loopback_and_a_killed_worker_is_retried(unbroken, runnable, tmp_path):
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    for name in ("sweep.py", "trainers/__init__.py", "conf/__init__.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("raise SystemExit('shadowed')")
    (tmp_path / "fragile.py").write_text(
        f"import os, sys\nsys.path.append({str(TESTS)!r})\nfrom samples import bigram_trainer\n"
        f"def train(trial):\n    if not os.path.exists(mark := {str(tmp_path / 'died')!r}):\n"
        "        open(mark, 'w').close()\n        os.kill(os.getpid(), 9)\n    return bigram_trainer(trial)\n"
    )
    # MLflow's telemetry is off under pytest and CI, which would hide it.
    hidden = ("CI", "PYTEST_CURRENT_TEST", "MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK")
    environment = {key: value for key, value in os.environ.items() if key not in hidden} | {"HOME": str(tmp_path)}
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendto,sendmsg", "-o", tmp_path / "calls"]
    command = isolated(
        *trace, Path(sys.executable).with_name("keepline"), "run", "study.yaml", "trainer.function=fragile.py:train"
    )
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=400)

    assert done.returncode == 0, done.stderr
    assert (tmp_path / "died").exists() and same_files(tmp_path, "decision.json")
    assert "6 of 6 done" in done.stderr and "verdict is clear" in done.stdout
    addresses = set(re.findall(r'inet_(?:addr|pton)\((?:AF_INET6, )?"([^"]*)"', (tmp_path / "calls").read_text()))
    assert "127.0.0.1" in {address.removeprefix("::ffff:") for address in addresses} <= {"127.0.0.1", "::1"}
    assert not (tmp_path / ".ray").exists()


@pytest.mark.slow
def test_signals_then_the_same_command_end_in_the_unbroken_decision(unbroken, tmp_path):
    log, command = tmp_path / "trained", [sys.executable, "-m", "keepline", "run", str(tmp_path / "study.yaml")]
    log.touch()
    environment = os.environ | {"TRAINER_LOG": str(log), "TRAINER_SECONDS": "1"}
    finished = {}
    for sent, after in ((signal.SIGINT, 2), (signal.SIGTERM, 4), (signal.SIGKILL, 7)):
        with psutil.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as running:
            while len(log.read_text().splitlines()) < after:
                assert running.poll() is None, running.stderr.read()
                time.sleep(0.05)
            children = running.children(recursive=True)
            running.send_signal(sent)
            status = running.wait(60)
            alive = survivors(children, 30)
            if sent != signal.SIGKILL:
                assert (status, alive) == (130, [])
                assert "Traceback" not in running.stderr.read()
        finished = {file: file.stat().st_mtime_ns for file in tmp_path.glob("study/trials/*/record.json")} | finished

    subprocess.run(command, env=environment, check=True, capture_output=True, timeout=300)
    assert same_files(tmp_path, "decision.json")
    assert finished and all(file.stat().st_mtime_ns == time for file, time in finished.items())
    statuses = sqlite3.connect(tmp_path / "study" / "mlflow.db").execute("SELECT status FROM runs").fetchall()
    assert statuses == [("FINISHED",)] * (1 + len(list(tmp_path.glob("study/trials/*"))))


@pytest.mark.slow
def test_two_nodes_plan_as_one_machine_does_and_survive_losing_one(unbroken, tmp_path):
    # With this file in its home, Ray does not ask which cloud it is on.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    quiet = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_AUTH_MODE": "disabled",
    }
    # Notice a dead node in seconds, not in a minute.
    quiet |= {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "1000"}
    environment = (
        os.environ | quiet | {"HOME": str(tmp_path), "TRAINER_LOG": str(tmp_path / "trained"), "TRAINER_SECONDS": "2"}
    )
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        command = isolated(sys.executable, TESTS / "two_nodes.py", tmp_path / "study.yaml", scratch)
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-3000:]
    for name in ("plan.json", "decision.json"):
        # A remote file is known by its version mark, so only the key of the question differs.
        ours, theirs = (json.loads((tmp_path / study / name).read_text()) for study in ("study", "unbroken"))
        assert ours | {"question": ""} == theirs | {"question": ""}
    assert (tmp_path / "shared" / "plan.json").read_text() == (tmp_path / "unbroken" / "plan.json").read_text()
    trials, nodes = zip(*map(str.split, (tmp_path / "trained").read_text().splitlines()), strict=True)
    assert set(nodes) == {"head", "other"} and len(trials) == len(set(trials))


@pytest.mark.slow
def test_a_trial_that_is_always_killed_gets_a_message_and_a_stopped_command_leaves_no_trainer(runnable, tmp_path):
    """The trainer is a command. At first it kills its worker, as the kernel would for want of memory."""
    script = "if [ -e patient ]; then sleep 600; else echo >> tries; kill -9 $PPID; fi"
    runnable |= {"trainer": {"command": ["sh", "-c", script]}}
    runnable["sweep"]["seeds"], runnable["filter"]["thresholds"] = 1, ["65%"]
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(runnable))
    command = [sys.executable, "-m", "keepline", "run", str(tmp_path / "study.yaml")]

    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "2 of 2 trials failed" in done.stderr and "want of memory" in done.stderr
    assert len((tmp_path / "tries").read_text()) == 6 and not (tmp_path / "study" / "decision.json").exists()

    (tmp_path / "patient").touch()
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as running:
        while not any(child.name() == "sleep" for child in running.children(recursive=True)):
            assert running.poll() is None
            time.sleep(0.2)
        children = running.children(recursive=True)
        running.terminate()
        assert (running.wait(60), survivors(children, 20)) == (130, [])
