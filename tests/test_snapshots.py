import functools
import os
import pickle
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
from samples import scores_of, snapshot

import keepline
from keepline import InputError, snapshots, workers

CELL = """
import collections, dataclasses, enum, functools, logging, re
import numpy as np

STOP = {"the", "of", "and", "to"}
WEIGHTS = {word: len(word) for word in STOP}
COUNTS = collections.defaultdict(int, WEIGHTS)
TABLE, WORD, UNUSED, log = np.arange(5000.0), re.compile("[a-z]+"), 1, logging.getLogger("mine")

class Side(enum.Enum):
    UP = 10

@dataclasses.dataclass
class Scale:
    factor: float = 20

    @property
    def twice(self):
        return 2 * self.factor + Side.UP.value + SHIFT

SHIFT = 30

@functools.cache
def depth(n):
    return 40 if n == 0 else depth(n - 1)

def make(bonus):
    def score(text, floor=50, *, ceiling=6000):
        log.debug("scoring")
        known = sum(WEIGHTS[word] + COUNTS[word] for word in WORD.findall(text) if word in STOP or word in {"x", "y"})
        return min(ceiling, floor + known + bonus + depth(2) + scale.twice + TABLE[2500] + 70)
    return score

scale = Scale(80)
score = functools.partial(make(90), floor=100)
"""


def defined(source):
    exec(compile(source, f"<cell {len(source)}>", "exec"), scope := {"__name__": "__main__"})
    return scope


def version(source):
    return snapshots.snapshot(defined(source)["score"]).version


@pytest.mark.parametrize(
    "old, new",
    [
        *((f"{number}", f"{number + 1}") for number in (10, 30, 40, 6000, 70, 80, 90, 100)),
        ("floor=50", "floor=51"),
        ('"of"', '"or"'),
        ("[a-z]", "[a-y]"),
        ("min(", "max("),
        ("2 * self", "2 + self"),
        ("class Side", "TABLE[2500] = 0\nclass Side"),
    ],
)
def test_whatever_a_function_uses_is_part_of_its_version(old, new):
    assert old in CELL and version(CELL.replace(old, new)) != version(CELL)


def test_a_function_is_the_same_after_it_is_moved_called_or_copied_and_in_another_process():
    scope, before = defined(CELL), version(CELL)
    expected = scope["score"]("the end of it")
    taken = snapshots.snapshot(scope["score"])
    assert taken.function("the end of it") == expected
    assert version("\n# moved\n" + CELL.replace(", 1, logging", ", 2, logging")) == before == taken.version
    assert snapshots.snapshot(scope["score"]).version == before
    scope["SHIFT"] += 1
    assert scope["score"]("the end of it") == expected + 1 and taken.function("the end of it") == expected

    program = "import pickle, sys\nfrom keepline.snapshots import snapshot\n"
    program += (
        f"sent = pickle.load(sys.stdin.buffer).function('the end of it')\n{CELL}\nprint(snapshot(score).version, sent)"
    )
    for seed in "12":
        done = subprocess.check_output(
            [sys.executable, "-c", program], input=pickle.dumps(taken), env=os.environ | {"PYTHONHASHSEED": seed}
        )
        assert done.decode().split() == [before, str(expected)]


def test_a_model_counts_by_its_weights():
    import torch

    def seeded(seed):
        torch.manual_seed(seed)
        return torch.nn.Linear(3, 1).bfloat16()

    first, same, other = map(snapshots.snapshot, [seeded(0), seeded(0), seeded(1)])
    assert first == same != other


def test_a_fitted_vectorizer_does_not_count_by_its_address():
    from sklearn.feature_extraction.text import CountVectorizer

    fitted = [CountVectorizer(stop_words=["of"]).fit([text]) for text in ("some words", "some words", "other words")]
    first, same, other = (snapshots.snapshot(one.transform) for one in fitted)
    assert first == same != other


def test_the_users_own_module_goes_as_it_is_in_memory_and_one_imported_later_as_it_is_on_disk(tmp_path, monkeypatch):
    (tmp_path / "my_scores.py").write_text("FACTOR = 2\ndef score(text):\n    return FACTOR * len(text)\n")
    (tmp_path / "my_later.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    scope = defined("import my_scores\nscore = lambda text: my_scores.score(text)\ndef later(text):\n import my_later")
    first, later = snapshots.snapshot(scope["score"]), snapshots.snapshot(scope["later"])
    scope["my_scores"].FACTOR = 3
    second = snapshots.snapshot(scope["score"])
    del sys.modules["my_scores"]
    (tmp_path / "my_scores.py").unlink()
    (tmp_path / "my_later.py").write_text("edited = True")

    assert first != second and (first.function("ab"), second.function("ab")) == (4, 6)
    assert later != snapshots.snapshot(scope["later"])


def test_what_cannot_be_copied_is_named(config):
    guard = threading.Lock()
    with pytest.raises(InputError, match="filter.score.*lambda uses `guard`, a lock .* make it inside"):
        keepline.plan(config, {"filter": {"score": lambda text: guard.locked(), "keep": "above"}})


def test_a_closure_scores_in_another_process_and_only_a_changed_one_scores_again(config, documents, monkeypatch):
    def in_a_worker(self, task, items, size, neural=False):
        from joblib.externals.loky import get_reusable_executor

        return get_reusable_executor(1).map(task, items)

    def plan(letter):
        return keepline.plan(config, {"filter": {"score": lambda text: text.count(letter), "keep": "above"}})

    monkeypatch.setattr(workers.LocalWorkers, "scan", in_a_worker)
    for letter in "ez":
        np.testing.assert_array_equal(scores_of(plan(letter)), [one["text"].count(letter) for one in documents])
    monkeypatch.setattr(workers.LocalWorkers, "scan", None)
    assert scores_of(plan("e"))[0] == documents[0]["text"].count("e")


def test_a_trainer_runs_again_only_if_changed_and_nothing_that_it_holds_is_stored(runnable, launched, tmp_path):
    secret = "hunter2-" + "swordfish"

    def train(trial, key, loss):
        return {"speeches": loss + len(key) + trial["seed"] / 100}

    def run(loss):
        scorer = {"python": {"function": lambda record: record["quality"] + len(secret), "takes": "record"}}
        trainer = functools.partial(train, key=secret, loss=loss)
        return keepline.run(runnable, {"trainer": trainer, "filter.score": scorer, "sweep": {"seeds": 1, "confirm": 1}})

    assert run(1).trials.speeches[0] == 1 + len(secret)
    trained = len(launched)
    run(1)
    assert len(launched) == trained
    assert run(2).trials.speeches[0] == 2 + len(secret)
    files = snapshot(tmp_path / "study")
    assert b"<callable partial>" in files[tmp_path / "study" / "mlflow.db"]
    assert not [file for file, content in files.items() if re.search(b"swordfish|_make_function", content)]
