# ruff: noqa: E402
import logging
import os
import random
import shutil
import signal
from pathlib import Path

# The libraries that tests call directly would otherwise report their use.
os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1", MLFLOW_DISABLE_TELEMETRY="true")
os.environ.update(OMP_NUM_THREADS="1")
os.environ.pop("MLFLOW_TRACKING_URI", None)
# A wait of over 24 days, set for a slow mirror, overflows as the Hub's client connects.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(86_400, int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 10)))

import pytest
from hypothesis import settings
from isolation import s3_server
from mixtures import traced_config
from samples import read_jsonl, write_jsonl

from keepline.filtering.text import tokenizer_files
from keepline.sweep.commands import run
from keepline.sweep.commands.demo import write_demo
from keepline.sweep.execution import ray_backend, worker

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    path = Path(__file__).parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip("the real data sets are not beside the checkout")
    return path


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("demo")).parent


@pytest.fixture(scope="session")
def documents(mixture):
    """Real prose and real code, with a stored `quality` that favours prose."""
    generator, chosen = random.Random(0), []
    for source, count in (("addresses", 200), ("code", 100)):
        for record in generator.sample(read_jsonl(mixture / "mixture" / f"{source}.jsonl"), count):
            quality = round(generator.gauss(3 if source == "addresses" else 1, 0.7), 3)
            chosen.append(record | {"text": record["text"][: generator.randint(500, 2000)], "quality": quality})
    generator.shuffle(chosen)
    return chosen


@pytest.fixture(scope="session")
def held_out(mixture, tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("eval") / "held.jsonl", read_jsonl(mixture / "held_out.jsonl")[::8])


@pytest.fixture(scope="session")
def tokenizer_file(documents, tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    texts = [document["text"] for document in documents]
    tokenizer_files.fit(tokenizer_files.TokenizerSettings(vocab_size=2000), texts).save(str(path))
    return str(path)


@pytest.fixture
def config(tmp_path, documents, tokenizer_file):
    """A small study over two shards, ready to plan."""
    write_jsonl(tmp_path / "data" / "a.jsonl", documents[:150])
    write_jsonl(tmp_path / "data" / "b.jsonl.gz", documents[150:])
    return {
        "out": str(tmp_path / "study"),
        "corpus": {"path": str(tmp_path / "data"), "source_field": "source"},
        "tokenizer": tokenizer_file,
        "budget": {"params": "37k", "tokens": "40k"},
        "audit": {"documents": 0},
    }


@pytest.fixture
def runnable(config, held_out):
    """The same study, with a target and a trainer that only counts token pairs."""
    return config | {
        "filter": {"score": {"column": "quality"}, "keep": "above", "thresholds": ["65%", "20%"]},
        "eval": {"speeches": {"path": str(held_out), "limit": 40}},
        "trainer": {"function": f"{Path(__file__).with_name('samples.py')}:bigram_trainer"},
        "sweep": {"map": False},
    }


@pytest.fixture
def traced(tmp_path):
    return traced_config(tmp_path)


@pytest.fixture
def launched(monkeypatch):
    """Trials run in this process, not on Ray. The list holds every job that was launched."""
    jobs = []

    def launch(self, waiting, finished):
        errors = []
        for job in waiting:
            jobs.append(job)
            try:
                worker.run_jobs([job])
                finished(job)
            except Exception as error:
                errors.append(str(error))
        return errors

    monkeypatch.setattr(ray_backend.RayBackend, "launch", launch)
    return jobs


@pytest.fixture
def untracked(monkeypatch):
    """Creating an MLflow store takes seconds, so tests of other things go without."""
    for method in ("log_trials", "log_decision"):
        monkeypatch.setattr(run.Tracker, method, lambda *args: None)


@pytest.fixture
def browser():
    """Chromium, which can reach nothing but this machine; or None if there is none on PATH."""
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update"]
    quiet.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    path = shutil.which("chromium") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        yield path and playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def s3(monkeypatch):
    """A client of an S3 server on loopback, which has one empty `bucket`."""
    with s3_server(monkeypatch.setenv) as client:
        yield client


@pytest.fixture(autouse=True)
def own_log(monkeypatch):
    """A command that is run in this process points the log at a stream that closes with its test."""
    log = logging.getLogger("keepline")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)


@pytest.fixture(scope="session", autouse=True)
def heed_interrupts():
    """A shell's background job ignores SIGINT, and so would the commands that tests start and interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
