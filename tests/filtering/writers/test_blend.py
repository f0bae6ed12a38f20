"""A whole plan, handed to other people's readers."""

import json
import os
import shlex
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import yaml
from mixtures import SIZES, WORDS, judged_by, rewrites_of
from samples import ids_by_tier, read_jsonl, write_jsonl
from tokenizers import Tokenizer

import keepline

TOKENS = {"export.end_token": "</s>"}


@pytest.fixture
def annealed(traced, launched, untracked):
    """A study whose pick cuts web alone, and anneals."""
    traced["filter"]["thresholds"] = [{"by_source": {"web": "50%"}}]
    settings = [traced, judged_by({"web": 0.2}, last=0.3), "budget.anneal=25%"]
    pick = keepline.run(*settings).decision.pick
    assert pick.plan.anneal and pick.rule.cut
    return settings, pick


def check_draws(drawn, pick, tokenizer):
    """`drawn` has the tokens of each phase. Each source has its weight, and each document the epochs of its part."""
    names = {at: name for name, at in Tokenizer.from_file(tokenizer).get_vocab().items()}
    assert [len(tokens) for tokens in drawn] == pytest.approx([30_720, 10_240], rel=0.01)
    for part in pick.parts:
        own = Counter(names[at] for at in drawn[part.phase].tolist() if names[at].startswith(part.source))
        # Proxies and trainers both count end tokens towards the budget, and U leaves them out.
        assert sum(own.values()) * (WORDS + 1) / WORDS == pytest.approx(part.share * 40_960, rel=0.02)
        assert max(int(name.removeprefix(part.source)) for name in own) < part.unique_tokens / WORDS
        assert np.ptp(list(own.values())) <= WORDS + 2
        assert sum(own.values()) / part.unique_tokens == pytest.approx(part.epochs, rel=0.04)


def test_drawing_by_the_blend_from_datatroves_reader_gives_the_plan(annealed):
    from datatrove.utils.dataset import DatatroveFolderDataset

    settings, pick = annealed
    export = keepline.export(*settings, TOKENS, "export.tokens=datatrove")
    blend = json.loads((export.folder / "blend.json").read_text())
    stages, drawn = yaml.safe_load((export.folder / "nanotron.yaml").read_text())["data_stages"], []
    for stage, phase in zip(stages, blend["phases"], strict=True):
        data, parts = stage["data"]["dataset"], [one for one in blend["parts"] if one["phase"] == phase["name"]]
        assert sum(data["dataset_weights"]) == pytest.approx(1) == sum(one["weight"] for one in parts)
        pieces = []
        for folder, weight, part in zip(data["dataset_folder"], data["dataset_weights"], parts, strict=True):
            dataset = DatatroveFolderDataset(folder, seq_len=7, token_size=2)
            tokens = np.concatenate([dataset[at]["input_ids"] for at in range(len(dataset))])
            assert (len(tokens), len(part["files"])) == (part["unique_tokens"], 1)
            pieces.append(np.resize(tokens, round(weight * phase["tokens"])))
            assert len(pieces[-1]) / len(tokens) == pytest.approx(part["epochs"], rel=1e-3)
        drawn.append(np.concatenate(pieces))
    assert [phase["start_token"] for phase in blend["phases"]] == [0, 30_720]
    check_draws(drawn, pick, settings[0]["tokenizer"])


MEGATRON = """import json, sys
import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import get_blend_from_list
prefixes, weights = get_blend_from_list(sys.argv[2:])
texts = [np.concatenate([one[at] for at in range(len(one))]) for one in map(IndexedDataset, prefixes)]
drawn = [np.resize(text, round(weight * int(sys.argv[1]))) for text, weight in zip(texts, weights)]
print(json.dumps(np.concatenate(drawn).tolist()))
"""


@pytest.mark.slow
def test_drawing_by_the_pasted_arguments_from_megatrons_reader_gives_the_plan(annealed, tmp_path):
    settings, pick = annealed
    install = ["uv", "pip", "install", "--python", sys.executable, "--no-deps", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", *install, "megatron-core", "triton"], check=True)
    export, drawn = keepline.export(*settings, TOKENS, "export.tokens=megatron"), []
    pasted = " ".join(shlex.split((export.folder / "megatron.txt").read_text().replace("\\\n", ""), comments=True))
    for words, tokens in zip(pasted.split("--data-path")[1:], (30_720, 10_240), strict=True):
        command = [sys.executable, "-c", MEGATRON, str(tokens), *words.split()]
        printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
        drawn.append(np.array(json.loads(printed.splitlines()[-1])))
    check_draws(drawn, pick, settings[0]["tokenizer"])


def test_a_start_token_goes_before_each_document(traced):
    export = keepline.export(traced, "export={threshold: 0.1, tokens: nanogpt, start_token: <s>}", TOKENS)
    vocab = Tokenizer.from_file(traced["tokenizer"]).get_vocab()
    rows = np.concatenate([np.fromfile(file, "<u2") for file in export.folder.rglob("*.bin")]).reshape(-1, WORDS + 2)
    assert (set(rows[:, 0]), set(rows[:, -1]), len(rows)) == ({vocab["<s>"]}, {vocab["</s>"]}, 25 + 9 + 17)
    with pytest.raises(keepline.InputError, match="'web1' is not a special token"):
        keepline.export(traced, "export={threshold: 0.1, tokens: nanogpt, start_token: web1}", TOKENS)


def test_a_pick_with_rewrites_exports_those_of_what_it_drops(traced, launched, untracked, tmp_path):
    settings = [traced, judged_by({}, rewritten=-0.5), {"corpus.rewrites": rewrites_of(tmp_path)}]
    assert keepline.run(*settings).decision.pick.plan.rewrites
    export = keepline.export(*settings, TOKENS, "export.tokens=nanogpt")
    tiers = ids_by_tier(export)
    assert (tiers["rewrites_used"], tiers["rewrites_unused"]) == (tiers["lower"], tiers["kept"])
    parts = json.loads((export.folder / "blend.json").read_text())["parts"]
    for part in parts:
        tokens = np.concatenate([np.fromfile(export.folder / file, "<u2") for file in part["files"]])[:: WORDS + 1]
        assert len(tokens) == SIZES[part["source"]] / 2
        assert set(tokens >= sum(SIZES.values())) == {"rewritten" in part["name"]}
    assert len(parts) == 6


@pytest.mark.parametrize(
    "cut",
    [
        "{score: tokens_per_char}",
        "{score: {column: quality}, keep: above, per_source: true}",
        "{score: {column: quality}, keep: above, exempt: [code], before: {score: tokens_per_char, threshold: 80%}}",
    ],
)
def test_the_datatrove_step_keeps_what_export_does(config, documents, tmp_path, cut):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    write_jsonl(tmp_path / "data" / "c.jsonl", [{"id": "unscored", "text": "No score.", "source": "addresses"}])
    held_out = write_jsonl(tmp_path / "held.jsonl", documents[::10])
    settings = [config, f"filter={cut}", "export.threshold=60%", {"eval.held": str(held_out)}]
    tiers = ids_by_tier(keepline.export(*settings))
    steps = [JsonlReader(str(tmp_path / "data")), keepline.datatrove_filter(*settings), JsonlWriter(f"{tmp_path}/kept")]
    LocalPipelineExecutor(steps, tasks=2, workers=1, logging_dir=str(tmp_path / "logs")).run()
    assert {one["id"] for one in read_jsonl(*(tmp_path / "kept").iterdir())} == tiers["kept"]
    assert tiers["overlap"] and tiers["lower"]


def test_the_datatrove_step_names_each_documents_parts(annealed):
    from datatrove.pipeline.readers import JsonlReader

    (settings, pick), found = annealed, Counter()
    with pytest.raises(keepline.InputError, match="say which source"):
        keepline.datatrove_filter(*settings)
    folder, name = os.path.split(settings[0]["corpus"]["path"]["web"]["path"])
    for one in keepline.datatrove_filter(*settings, source="web")(JsonlReader(folder, glob_pattern=name)()):
        found.update(one.metadata["keepline_parts"])
    assert list(found.values()) == [part.unique_tokens / WORDS for part in pick.parts if part.source == "web"]
