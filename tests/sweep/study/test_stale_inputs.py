"""A remote file, a Hub model or the user's own code changes, and what was stored from it is not served."""

import hashlib
import json
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import pytest
from isolation import http_server
from samples import scores_of, token_counts, write_jsonl
from tokenizers import Tokenizer

import keepline
from keepline import user_code
from keepline.files import digest
from keepline.filtering.readers.fingerprints import fingerprints
from keepline.filtering.text import tokenizer_files
from keepline.sweep.config.loading import load_config
from keepline.sweep.config.trainer_code import own_trainer
from keepline.workers import LocalWorkers


@pytest.fixture
def web():
    """A server on loopback of `files` by path. It has a fixed Last-Modified, and ETags unless they are turned off."""
    site = SimpleNamespace(files={}, etags=True, headers={}, fetched=[])

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = site.files.get(self.path, b"")
            self.send_response(200 if self.path in site.files else 404)
            headers = {"Content-Length": len(content), "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
            headers |= {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'} if site.etags else {}
            for name, value in (headers | site.headers).items():
                self.send_header(name, str(value))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            site.fetched.append(self.path)
            self.wfile.write(site.files.get(self.path, b""))

        def log_message(self, *args):
            pass

    with http_server(Handler) as site.url:
        yield site


@pytest.mark.parametrize("etags", [True, False])
def test_a_corpus_at_a_url_is_rescored_when_it_changes(config, web, etags):
    web.etags = etags
    config |= {"corpus": f"{web.url}/a.jsonl", "filter": {"score": {"column": "q"}, "keep": "above"}}
    tables = []
    for score in (1, 2, 2):
        web.files["/a.jsonl"] = json.dumps({"text": "some words", "q": score}).encode()
        plan = keepline.plan(config)
        assert scores_of(plan).tolist() == [score]
        tables.append(plan.scored.shard_tables[0].scores["q"])
    assert tables[0] != tables[1] == tables[2]


def test_a_file_with_a_mark_is_known_by_it_alone(web, s3, tmp_path):
    def marks(content, **details):
        web.files["/a"] = content
        s3.put_object(Bucket="bucket", Key="a", Body=content, **details)
        return fingerprints([f"{web.url}/a", "s3://bucket/a"], tmp_path, LocalWorkers())

    first = marks(b"one")
    assert marks(b"one", ContentType="text/plain") == first
    assert set(marks(b"two").values()).isdisjoint(first.values()) and not web.fetched


@pytest.fixture
def hub(web, tmp_path, monkeypatch):
    """`publish` makes a commit of `owner/name`, whose files are served at that commit only."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "ENDPOINT", web.url)
    template = web.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    def publish(commit, files):
        web.headers["X-Repo-Commit"] = commit
        for name, content in files.items():
            web.files[f"/owner/name/resolve/{commit}/{name}"] = content.encode()
            web.files[f"/owner/name/resolve/main/{name}"] = b"not to be read"

    def go_offline():
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another machine"))
        web.files.clear()

    return SimpleNamespace(publish=publish, go_offline=go_offline)


def test_a_hub_tokenizer_follows_its_revision_and_opens_offline(config, hub, documents, tokenizer_file):
    texts = [one["text"] for one in documents]
    config |= {"tokenizer": "owner/name", "corpus": config["corpus"] | {"dedup": "none"}}
    for commit, file in (("a" * 40, tokenizer_file), ("b" * 40, tokenizer_files.shrink(tokenizer_file, 400))):
        hub.publish(commit, {"tokenizer.json": Path(file).read_text(), "tokenizer_config.json": '{"eos_token": "ing"}'})
        plan = keepline.plan(config)
        frozen = Tokenizer.from_file(file).to_str()
        assert (Path(config["out"], "tokenizers") / f"{digest(frozen)}.json").read_text() == frozen
        assert plan.all_arms[0].unique_tokens == pytest.approx(sum(token_counts(file, texts)), rel=0.03)
    hub.go_offline()
    again = keepline.plan(config)
    assert again.scored.key == plan.scored.key
    tokens = keepline.export(config, "export={threshold: 100%, tokens: nanogpt}").manifest["token_files"]
    assert tokens["end_token"] == Tokenizer.from_file(file).token_to_id("ing")


def test_a_hub_model_is_loaded_at_its_revision(config, hub, monkeypatch):
    from keepline.filtering.scorers import huggingface

    asked = []

    def from_pretrained(name, revision, **options):
        asked.append(revision)
        raise OSError("no such model")

    library = SimpleNamespace(AutoTokenizer=SimpleNamespace(from_pretrained=from_pretrained))
    library.logging = SimpleNamespace(disable_progress_bar=list, set_verbosity_error=list)
    monkeypatch.setattr(huggingface, "require", lambda *names: library)
    for commit in ("a" * 40, "b" * 40, None):
        hub.publish(commit, {"config.json": "{}"}) if commit else hub.go_offline()
        with pytest.raises(keepline.InputError, match="no such model"):
            keepline.plan(config, "filter.score={perplexity: owner/name}")
    assert asked == ["a" * 40, "b" * 40, "b" * 40]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def rescored(config, tmp_path):
    def plan(files, folder=tmp_path):
        write(folder, files)
        found = keepline.plan(config | {"filter": {"score": {"python": f"{folder}/mine.py:score"}, "keep": "above"}})
        return scores_of(found).tolist(), found.scored.shard_tables[0].scores["python"].parent.name

    return plan


def test_a_function_that_reads_a_file_is_rescored_when_that_changes(rescored, documents):
    code = "WORD = open(__file__[:-7] + 'word').read()\ndef score(text):\n    return WORD in text or None\n"
    folders = []
    for word in ("the", "Congress", "Congress", "the"):
        scores, folder = rescored({"mine.py": code, "word": word})
        assert [score == 1 for score in scores] == [word in one["text"] for one in documents]
        folders.append(folder)
    assert folders[0] == folders[3] != folders[1] == folders[2]


@pytest.mark.parametrize("noise", ["random.random() < 0.5", "OFFSET"])
def test_a_function_that_disagrees_with_itself_keeps_its_scores_until_they_move_further(rescored, noise):
    code = "import random\nSALT, BASE = random.randbytes(4), int(open(__file__[:-7] + 'base').read())\n"
    code += (
        f"def score(text):\n    OFFSET = random.Random(SALT + text.encode()).random()\n    return BASE + ({noise})\n"
    )
    first = rescored({"mine.py": code, "base": "0"})
    assert rescored({}) == first
    assert min(rescored({"base": "10"})[0]) >= 10


def test_an_edited_module_is_followed_and_reloaded(rescored, tmp_path):
    files = {
        "mine.py": "import numpy\ndef score(text):\n    from rules import inner\n    return inner.VALUE\n",
        "rules/__init__.py": "",
        "rules/inner.py": "from .deep import VALUE\n",
    }
    for folder, value in ((tmp_path, 1), (tmp_path, 2), (tmp_path / "other", 3), (tmp_path, 1)):
        assert set(rescored(files | {"rules/deep.py": f"VALUE = {value}\n"}, folder)[0]) == {value}


def test_code_that_imports_nothing_local_keeps_the_version_of_its_own_file(config, tmp_path):
    write(tmp_path, {"train.py": (code := "import json, numpy, keepline.filtering\n")})
    assert user_code.version(f"{tmp_path}/train.py:run") == digest("run", code.encode().hex())
    command = [sys.executable, str(tmp_path / "train.py")]
    described = own_trainer(load_config(config | {"trainer": {"command": command}}))
    assert described.version == digest(command, [code.encode().hex()])


@pytest.mark.parametrize(
    "trainer",
    [
        {"function": "train.py:run"},
        {"function": "lab.train:run"},
        {"function": "tools/far.py:run"},
        {"command": ["python", "train.py"]},
        {"command": ["python", "-m", "lab"]},
        {"command": ["torchrun", "-m", "lab.train"]},
        {"command": ["bash", "go.sh"]},
    ],
)
def test_a_trainers_version_covers_its_local_modules(config, tmp_path, monkeypatch, trainer):
    files = {"train.py": "import lab.train", "lab/__init__.py": "", "lab/__main__.py": "from . import train"}
    files |= {"lab/train.py": "from lab.model import WIDTH", "lab/model.py": "import lab.train\nWIDTH = 1"}
    files |= {"tools/far.py": "import sys\nsys.path.append('..')\n__import__('lab.model')", "go.sh": "python train.py"}
    write(tmp_path, files)
    monkeypatch.chdir(tmp_path)
    if trainer.get("function") == "lab.train:run":
        monkeypatch.syspath_prepend(tmp_path)

    def version(files):
        write(tmp_path, files)
        return own_trainer(load_config(config | {"trainer": trainer})).version

    assert version({}) == version({"lab/unused.py": "X = 1"}) != version({"lab/model.py": "WIDTH = 2"})


def test_a_damaged_list_of_fingerprints_is_rebuilt(tmp_path):
    files = [str(write_jsonl(tmp_path / "a.jsonl", [{}]))]
    before = fingerprints(files, tmp_path, LocalWorkers())
    (tmp_path / "fingerprints.json").write_text("{")
    assert fingerprints(files, tmp_path, LocalWorkers()) == before
