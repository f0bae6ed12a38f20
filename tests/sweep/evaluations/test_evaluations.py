import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import TESTS, write_jsonl

import keepline
from keepline import InputError
from keepline.devices import Device
from keepline.filtering.text.encoders import Encoder
from keepline.sweep.config.settings import EvalSettings
from keepline.sweep.evaluations import sets as evaluations
from keepline.sweep.execution.evaluation_tasks import question_of
from keepline.trainers.hardware import Hardware
from keepline.trainers.likelihood import score_choices
from keepline.trainers.tasks import ChoiceTask


def load(path, **settings):
    return evaluations.load_evaluation("set", EvalSettings(path=str(path), **settings))


@pytest.mark.parametrize(
    ("path", "kind", "items"),
    [
        ("bbc_news.jsonl.gz", "text", None),
        ("wiki.test.raw", "text", None),
        ("lambada_openai.jsonl", "completion", 5153),
        ("arc_easy.jsonl", "choice", 2376),
        ("piqa.jsonl", "choice", 1838),
        ("blimp/wh_*", "pairs", 8000),
        ("glue/CoLA", "finetune", 527),
        ("glue/MRPC", "finetune", None),
        ("glue/RTE", "finetune", None),
        ("glue/SST-2", "finetune", None),
    ],
)
def test_real_sets_load(shared, path, kind, items):
    found = load(shared / "eval" / path)
    assert (found.kind, found.higher_is_better) == (kind, kind in ("pairs", "finetune"))
    assert len(found.items) == items if items else len(found.items) > 100
    if kind == "finetune":
        assert len({item["label"] for item in found.items + found.train}) == 2


def test_the_hubs_layouts_load(tmp_path):
    arc = {"question": "Why?", "choices": {"text": ["a", "b"], "label": ["A", "B"]}, "answerKey": "B"}
    assert load(write_jsonl(tmp_path / "arc.jsonl", [arc])).items == (
        {"context": "Question: Why?\nAnswer:", "answers": [" a", " b"], "right": 1},
    )
    lambada = load(write_jsonl(tmp_path / "l.jsonl", [{"text": "the last word"}]), kind="completion")
    assert lambada.items == ({"context": "the last", "answers": [" word"], "right": 0},)
    pairs = write_jsonl(tmp_path / "rte.jsonl", [{"sentence1": "a", "sentence2": "b", "label": 1}])
    assert load(pairs, train=str(pairs)).train == ({"sentences": ["a", "b"], "label": "1"},)
    qnli = write_jsonl(tmp_path / "qnli.jsonl", [{"question": "a", "sentence": "b", "label": 1, "idx": 0}])
    assert load(qnli, train=str(qnli)).items == ({"sentences": ["a", "b"], "label": "1"},)


def test_an_unusable_set_says_why(tmp_path):
    for records, message in (
        ([{"body": "x"}], "set text_field to one of body"),
        ([{"query": "q", "choices": ["a"], "gold": 3}], "line 1: not a usable choice item"),
        ([], "nothing to evaluate on"),
    ):
        with pytest.raises(InputError, match=f"eval.set: .*{message}"):
            load(write_jsonl(tmp_path / "e.jsonl", records))


@given(st.lists(st.sampled_from(["word ", "\n", "x" * 700, "é"]), max_size=60))
def test_passages_lose_no_text(parts):
    text = "".join(parts) * 5
    assert "".join(evaluations._PASSAGE.findall(text)) == text


def test_likelihoods_agree_with_transformers_on_a_public_model(shared, tmp_path):
    import transformers

    try:
        public = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    tokenizer.backend_tokenizer.save(str(tmp_path / "t.json"))

    class Wrapped:
        shape, context, causal, head = SimpleNamespace(end_token=tokenizer.eos_token_id), 1024, True, public.lm_head

        def __call__(self, ids, lengths):
            return public.transformer(ids).last_hidden_state

    def direct(context, answer):
        start = tokenizer(context).input_ids or [tokenizer.eos_token_id]
        ids = torch.tensor([start + tokenizer(answer).input_ids])
        labels = ids.masked_fill(torch.arange(ids.size(1)) < len(start), -100)
        with torch.no_grad():
            return -float(public(ids, labels=labels).loss) * (ids.size(1) - len(start))

    for name in ("lambada_openai.jsonl", "arc_easy.jsonl", "blimp/wh_island.jsonl.gz"):
        items = load(shared / "eval" / name).items[:4]
        encoder = Encoder(str(tmp_path / "t.json"))
        task = ChoiceTask([question_of(item, encoder) for item in items])
        ours = score_choices(Wrapped(), task, Hardware(Device(), torch.float32, False))
        logs = [[direct(item["context"], answer) for answer in item["answers"]] for item in items]
        bits = -sum(own[item["right"]] for own, item in zip(logs, items, strict=True)) / math.log(2)
        assert ours["bits_per_byte"] == pytest.approx(
            bits / sum(len(item["answers"][item["right"]].encode()) for item in items), rel=1e-4
        )
        if len(logs[0]) > 1:
            assert (
                ours["accuracy"]
                == sum(max(own) == own[item["right"]] for own, item in zip(logs, items, strict=True)) / 4
            )


def test_the_transformers_example_reaches_a_decision(runnable, launched, untracked):
    runnable["trainer"] = {"function": f"{TESTS.parent / 'examples' / 'transformers_trainer.py'}:train"}
    outcome = keepline.run(runnable, "budget.tokens=16k", "filter.thresholds=[65%]", "sweep.seeds=2", "sweep.confirm=1")
    assert outcome.trials.tokens_trained.tolist() == [16_000] * len(outcome.trials)
    assert outcome.decision.arms[1].gain.value > 0
