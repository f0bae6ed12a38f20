import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import time

import psutil
import pytest
import yaml
from isolation import survivors
from samples import read_jsonl, write_jsonl

RUN_AND_EXPORT = """
import sys
from keepline.cli import main
sys.exit(main(["run", *sys.argv[1:]]) or main(["export", *sys.argv[1:]]))
"""
STUDIES, KILLS = 4, 5


@pytest.mark.slow
def test_twenty_kills_at_seeded_moments_end_in_the_unbroken_decision(mixture, held_out, tmp_path):
    """The real command, Ray, trainer and MLflow. A kill comes once a seeded number of files have appeared."""
    for name in ("addresses", "code"):
        records = read_jsonl(mixture / "mixture" / f"{name}.jsonl")[:600]
        for shard in range(3):
            write_jsonl(tmp_path / "data" / f"{name}-{shard}.jsonl", records[shard::3])
    config = {
        "corpus": {"path": "data", "dedup": "near"},
        "tokenizer": {"vocab_size": 2000},
        "eval": {"a": str(held_out)},
    }
    config |= {"filter": {"thresholds": ["60%", "30%"]}, "budget": {"params": "37k", "tokens": "40k"}}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(config | {"sweep": {"map": False}}))

    def run(name, seen, until=None, sent=None):
        command = [sys.executable, "-c", RUN_AND_EXPORT, tmp_path / "study.yaml", f"out={name}"]
        with (tmp_path / "stderr").open("w") as errors:
            process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=errors, start_new_session=True)
        started = time.monotonic()
        while process.poll() is None:
            files = (os.path.join(folder, file) for folder, _, names in os.walk(tmp_path / name) for file in names)
            seen.update(file for file in files if not file.endswith(".partial") and "/tune/" not in file)
            if until and len(seen) >= until and time.monotonic() - started > 0.5:
                children = process.children(recursive=True)
                # A terminal sends Ctrl-C to the whole process group.
                os.killpg(process.pid, sent) if sent == signal.SIGINT else process.send_signal(sent)
                status, left = process.wait(60), [] if sent == signal.SIGKILL else survivors(children, 30)
                messages = (tmp_path / "stderr").read_text()
                print(name, sent.name, "at file", until, "after:", messages.strip().splitlines()[-2:])
                assert status != 0
                if sent != signal.SIGKILL:
                    assert (status, left) == (130, []) and "Traceback" not in messages, messages
                return None
            time.sleep(0.02)
        assert (until, process.wait()) == (None, 0), (tmp_path / "stderr").read_text()
        runs = sorted(sqlite3.connect(tmp_path / name / "mlflow.db").execute("SELECT name, status FROM runs"))
        results = [
            json.loads((tmp_path / name / file).read_text()) for file in ("decision.json", "export/manifest.json")
        ]
        return results, sorted((label.removeprefix(name), status) for label, status in runs)

    unbroken = run("unbroken", files := set())
    generator = random.Random(0)
    for study in range(STUDIES):
        seen, records = set(), {}
        for moment in sorted(generator.sample(range(1, len(files) * 8 // 10), KILLS)):
            run(f"s{study}", seen, moment, generator.choice([signal.SIGINT, signal.SIGTERM, *[signal.SIGKILL] * 2]))
            records = {
                file: file.with_name("model.safetensors").stat().st_mtime_ns
                for file in tmp_path.glob(f"s{study}/trials/*/record.json")
            } | records
        assert run(f"s{study}", seen) == unbroken
        assert records == {file: file.with_name("model.safetensors").stat().st_mtime_ns for file in records}
