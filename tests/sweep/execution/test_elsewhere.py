import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from samples import TESTS, bigram_trainer, snapshot
from tokenizers import Tokenizer

import keepline
from keepline import InputError, TrialsPending
from keepline.cli import main

pytestmark = pytest.mark.usefixtures("untracked")

TRAIN = """
import json, sys, samples
for folder in sys.argv[1:]:
    result = samples.bigram_trainer(json.load(open(f"{folder}/trial.json")))
    open(f"{folder}/result.json", "w").write(json.dumps(result, indent=1))
"""


def waiting(config, *overrides):
    with pytest.raises(TrialsPending) as stopped:
        keepline.run(config, *overrides)
    return stopped.value.waiting


def train(*folders):
    subprocess.run([sys.executable, "-c", TRAIN, *folders], cwd=TESTS, check=True)


def test_late_and_malformed_results_end_in_the_decision_of_a_direct_run(runnable, launched, tmp_path):
    direct = keepline.run(runnable, f"out={tmp_path / 'direct'}", "sweep.map=true")
    config = runnable | {"trainer": {"elsewhere": True}, "sweep": {}}
    first, *rest = waiting(config)
    train(*reversed(rest))
    for text, named in (
        ('{"speeches": 2.', "not a whole"),
        ('{"news": 2}', "speeches"),
        ('{"speeches": 2, "tokens_trained": 5}', "5 tokens"),
    ):
        (first / "result.json").write_text(text)
        assert list(left := waiting(config)) == [first] and named in left[first]
    train(first)
    for _ in range(4):
        try:
            outcome = keepline.run(config)
            break
        except TrialsPending as stopped:
            train(*stopped.waiting)
    assert outcome.decision == direct.decision
    assert not list(Path(config["out"], "pending").iterdir())


def test_each_trial_is_submitted_once_unless_asked_again(runnable, tmp_path, capsys):
    queue, file = tmp_path / "queue", tmp_path / "study.yaml"
    script = "import sys; print(sys.argv[3]); print(sys.argv[2], file=open(sys.argv[1], 'a'))"
    runnable["trainer"] = {"submit": [sys.executable, "-c", script, str(queue), "{name}", "made-up-secret"]}
    file.write_text(yaml.safe_dump(runnable))
    assert [main(["run", str(file)]) for _ in range(2)] == [3, 3]
    names = queue.read_text().split()
    assert sorted(names) == sorted(one.name for one in Path(runnable["out"], "pending").iterdir()) and len(names) == 6
    assert f"{names[0]}: submitted, no result.json yet" in capsys.readouterr().err
    assert [main(["resubmit", str(file), name]) for name in (names[2], "../other")] == [0, 2]
    assert queue.read_text().split() == [*names, names[2]]
    assert not any(b"made-up-secret" in data for data in snapshot(Path(runnable["out"])).values())


def test_a_submission_that_failed_is_not_repeated_and_one_that_never_started_is(runnable):
    with pytest.raises(InputError, match="cannot start"):
        keepline.run(runnable | {"trainer": {"submit": ["no-such-program"]}})
    with pytest.raises(InputError, match="status 1.*keepline resubmit"):
        keepline.run(runnable | {"trainer": {"submit": ["false"]}})
    assert len(list(Path(runnable["out"]).glob("pending/*/submitted"))) == 1


def test_a_trials_folder_is_enough_to_train_from_in_a_tokenizer_of_any_size(
    runnable, tokenizer_file, documents, tmp_path
):
    spec = json.loads(Path(tokenizer_file).read_text())
    spec["model"]["vocab"] = {f"<unused{n}>": n for n in range(70_000)} | {
        token: number + 70_000 for token, number in spec["model"]["vocab"].items()
    }
    spec["added_tokens"] = []
    (large := tmp_path / "large.json").write_text(json.dumps(spec))
    changes = f"trainer={{elsewhere: true, tokenizer: {large}}}", "budget={params: 4M, tokens: 20k}"
    folder = next(iter(waiting(runnable, *changes)))
    copy = Path(shutil.copytree(folder, tmp_path / "another machine"))
    trial = json.loads((copy / "trial.json").read_text().replace(str(folder), str(copy)))
    shutil.rmtree(runnable["out"])
    ids = np.fromfile(trial["token_file"], trial["token_dtype"])
    assert (
        len(ids) == trial["tokens"]
        and ids.min() >= 70_000
        and Path(trial["evaluations"]["speeches"]["items_file"]).exists()
    )
    text = Tokenizer.from_file(trial["tokenizer"]).decode(ids[2:8].tolist())
    assert len(text) > 5 and any(text in one["text"] for one in documents)


def test_the_slurm_example_leaves_a_result(runnable, tmp_path):
    folder = next(iter(waiting(runnable | {"trainer": {"elsewhere": True}})))
    (script := tmp_path / "train.py").write_text(
        "import json, sys, samples\ntrial = json.load(open(sys.argv[1] + '/trial.json'))\n"
        "print(json.dumps(samples.bigram_trainer(trial)))"
    )
    environment = {
        "TRAINER": str(script),
        "PYTHONPATH": str(TESTS),
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
    }
    subprocess.run([TESTS.parent / "examples" / "slurm_trial.sh", folder], env=environment, check=True)
    assert json.loads((folder / "result.json").read_text()) == bigram_trainer(
        json.loads((folder / "trial.json").read_text())
    )
