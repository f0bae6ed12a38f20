import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from samples import write_jsonl

from keepline.cli import main
from keepline.sweep.config.loading import as_yaml, load_config, ready_configs


@pytest.fixture
def file(config, tmp_path):
    config |= {"out": "study", "corpus": {"path": "data"}}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(config))
    return str(tmp_path / "study.yaml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("corpus.path=nowhere", "no file at"),
        ("corpus.text_field=body", "no field 'body'; set text_field to one of: id, text"),
        ("corpus.source_field=origin", "has the field 'origin'"),
        ("corpus.paht=x", "unknown key corpus.paht; did you mean corpus.path?"),
        ("bugdet.tokens=1B", "did you mean budget?"),
        ("budget.tokens=null", "give two of params, tokens and flops"),
        ("budget.flops=1e30", "give two of the three"),
        ("budget.tokens=-5", "budget.tokens: -5 is not a positive quantity"),
        ("budget.params=1.4", "check the suffixes"),
        ("corpus.total_tokens=15T", "set unique_share"),
        ("filter.score={column: quality}", "say which side to keep"),
        ("filter={score: {column: qualty}, keep: above}", "has a score for 'qualty'"),
        ("filter={score: {column: source}, keep: above}", "line 1: 'source' is no score"),
        ("filter.score=quality", "{column: quality}"),
        ("filter.score={fasttext: {modle: m}}", "did you mean filter.score.model?"),
        ("filter.thresholds=0,25", "neither a score"),
        ("filter.thresholds=[150%]", "not a share"),
        ("filter.per_source=true", "need corpus.source_field"),
        ("tokenizer=data/missing.json", "does not exist"),
        ("corpus.dedup=fuzzy", "'none', 'exact', 'near' or 'substring'"),
        ("eval.epochs=x.jsonl", "column of trials.csv"),
        ("sweep.seeds=0", "sweep.seeds"),
        ("seeds", "dotted.key=value"),
        ("out=data", "corpus's own folder"),
    ],
)
def test_a_mistake_gets_one_clear_message(file, capsys, override, message):
    assert main(["plan", file, override]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("out: a\ncorpus:\n\tpath: b\n", "line 3: not valid YAML"),
        ("out: a\nout: b\n", "line 2: not valid YAML: 'out' is given twice"),
        ("", "holds no settings"),
        ("out: a\ncorpus: b\n", "budget is missing"),
        ("out: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a: " + "[" * 5000, "nests over"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "holds over"),
        ("#" * 2_000_000, "too large for a config"),
    ],
    ids=range(8),
)
def test_a_bad_config_file(tmp_path, capsys, content, message):
    (tmp_path / "c.yaml").write_text(content)
    assert main(["plan", str(tmp_path / "c.yaml")]) == 2
    assert message in capsys.readouterr().err


def test_a_config_as_windows_saves_it(file, tmp_path):
    text = Path(file).read_text().replace("budget", "Budget").replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "saved.yaml").write_bytes(text.encode(encoding))
        assert load_config(tmp_path / "saved.yaml") == load_config(file)


def test_relative_paths_start_at_the_config_file(file, capsys, tmp_path):
    assert main(["plan", file, "filter.thresholds=0.01,0.3"]) == 0
    assert "skipped: keeps nothing" in capsys.readouterr().out
    assert (tmp_path / "study" / "plan.json").exists()


def test_users_text_stays_text_in_the_terminal(file, capsys, documents, tmp_path):
    hostile = "\x1b[2J[bold red]x"
    write_jsonl(tmp_path / "data" / "a.jsonl", [one | {hostile: one["quality"]} for one in documents[:150]])
    assert main(["plan", file, 'filter={score: {column: "\\e[2J[bold red]x"}, keep: above}']) == 0
    shown = capsys.readouterr().out
    assert "\x1b" not in shown and "\\x1b[2J[bold red]x>=" in shown


def test_credentials_are_never_shown(file, capsys):
    assert main(["plan", file, "corpus.path=nosuch://me:hunter2@localhost/x.jsonl?sig=hunter2"]) == 2
    assert "hunter2" not in capsys.readouterr().err
    secrets = [
        "trainer.command=[env, HF_TOKEN=hunter2, go]",
        "mlflow.uri=db://hunter2",
        "eval.a=https://a/b.jsonl?hunter2",
    ]
    shown = as_yaml(load_config(file, secrets).given)
    assert "hunter2" not in shown and "- env" in shown and "https://a/b.jsonl" in shown


@pytest.mark.parametrize("name", ready_configs())
def test_every_ready_config_loads(name):
    config = load_config(name)
    assert config.budget.resolve().tokens > 1e9
    assert load_config(config) == config


def test_init_finds_the_fields_and_its_config_runs(documents, held_out, tmp_path, monkeypatch, capsys):
    records = [
        {"meta": {"source": one["source"], "edu score": one["quality"]}, "body": one["text"]} for one in documents
    ]
    write_jsonl(tmp_path / "my data" / "a.jsonl", records)
    monkeypatch.chdir(tmp_path)
    assert main(["init", "my data", "-o", "conf/mine.yaml", "--eval", str(held_out)]) == 0
    config = load_config("conf/mine.yaml")
    assert (config.corpus.text_field, config.corpus.source_field, list(config.eval)) == (
        "body",
        "meta.source",
        ["target"],
    )
    assert '{column: "meta.edu score"}' in Path("conf/mine.yaml").read_text()
    assert main(["plan", "conf/mine.yaml", "audit.documents=0"]) == 0
    assert "would stop" not in capsys.readouterr().out
    assert main(["init", "my data", "-o", "conf/mine.yaml"]) == 2
    assert main(["init", "my data", "--eval", "lambada"]) == 0
    assert list(load_config("keepline.yaml").eval) == ["lambada"]


def test_help_imports_nothing_heavy():
    script = "import sys, keepline.cli; print({'numpy', 'pydantic', 'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_a_full_disk_ends_in_a_message_and_the_same_command_continues(file, capsys, monkeypatch, tmp_path):
    def full(self, table):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("pyarrow.parquet.ParquetWriter.write_table", full)
        assert main(["plan", file]) == 1
    assert "No space left on device" in capsys.readouterr().err
    assert not list(tmp_path.glob("study/scores/*/*"))
    assert main(["plan", file]) == 0
