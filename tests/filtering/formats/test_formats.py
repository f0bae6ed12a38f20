import bz2
import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from samples import read_jsonl, write_jsonl, yields

import keepline
from keepline import InputError
from keepline.filtering.formats import base, json_records

BY_QUALITY = "filter={score: {column: quality}, keep: above, thresholds: [2], compare: {thresholds: [0.33]}}"


def jsonl(records, end="\n"):
    return "".join(json.dumps(record, ensure_ascii=False) + end for record in records).encode()


def table(records, delimiter=",", above="", header=str, number=str):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(map(header, records[0]))
    for record in records:
        writer.writerows([[number(value) if isinstance(value, float) else value for value in record.values()], []])
    return (above + text.getvalue()).encode()


def parquet(records):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), file, row_group_size=17)
    return file.getvalue()


FORMS = {
    "a.jsonl.zst": lambda records: b"".join(map(zstandard.compress, (jsonl(records[:9]), jsonl(records[9:])))),
    "a.json.gz": lambda records: gzip.compress(jsonl(records[:9])) + gzip.compress(jsonl(records[9:])),
    "a.jsonl.bz2": lambda records: bz2.compress(jsonl(records)),
    "a.ndjson.xz": lambda records: lzma.compress(jsonl(records)),
    "WINDOWS.JSONL": lambda records: b"\xef\xbb\xbf\r\n" + jsonl(records, "\r\n\r\n").rstrip(),
    "mac.jsonl": lambda records: jsonl(records, "\r"),
    "array.json": lambda records: b"\xef\xbb\xbf " + json.dumps(records, indent=2).encode(),
    "a.parquet": parquet,
    "a.csv": table,
    "array.jsonl": lambda records: json.dumps(records).encode(),
    "spaced.csv": lambda records: "".join(
        ", ".join('"{}"'.format(str(cell).replace('"', '""')) for cell in row) + "\n"
        for row in [records[0], *(record.values() for record in records)]
    ).encode(),
    "a.tsv": lambda records: table(records, "\t"),
    "excel.csv": lambda records: table(
        records, ";", "\ufeffMy corpus;;\r\n;;\r\n", str.upper, lambda x: f"{x:.4f}".replace(".", ",")
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_plan_and_exports_itself(config, documents, tmp_path, name, monkeypatch):
    monkeypatch.setattr("keepline.filtering.formats.json_records.BLOCK_CHARS", 999)
    monkeypatch.setattr(base, "BLOCK_CHARS", 50_000)
    expected = keepline.plan(config, BY_QUALITY)
    (tmp_path / name).write_bytes(FORMS[name](documents))
    config["corpus"]["path"] = str(tmp_path / name)
    assert yields(keepline.plan(config, BY_QUALITY)) == yields(expected)

    export = keepline.export(config, BY_QUALITY, "export.threshold=2")
    again = keepline.plan(config, f"corpus.path={export.folder / 'kept' / name}")
    assert again.all_arms[0].unique_tokens == expected.all_arms[1].unique_tokens


def test_text_folders_and_saved_datasets_give_the_same_plan(config, documents, tmp_path):
    import datasets

    expected = yields(keepline.plan(config))
    for index, one in enumerate(documents):
        file = tmp_path / "texts" / one["source"] / f"{index}.txt"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(one["text"], newline="\r\n")
    (tmp_path / "texts" / "README.md").write_text("about these files")
    dataset = datasets.Dataset.from_list(documents)
    datasets.DatasetDict(train=dataset, test=datasets.Dataset.from_list([{"text": "held out"}])).save_to_disk(
        tmp_path / "saved"
    )
    for path in (tmp_path / "texts", tmp_path / "saved"):
        assert yields(keepline.plan(config, f"corpus.path={path}")) == expected


def test_drifting_shards_and_stray_files_just_work(config, tmp_path):
    folder = tmp_path / "drift"
    write_jsonl(folder / "0.jsonl", [{"id": 1, "text": "first", "m": None}, {"id": 2**70, "text": None}])
    write_jsonl(folder / "1.jsonl", [{"id": "b", "text": "lone \ud800 half", "m": {"q": "0.5", "new": {"k": 1}}}])
    write_jsonl(folder / "2.jsonl", [{"text": "third", "m": {"q": 0.9}}, {"text": "fourth", "m": {"q": float("nan")}}])
    strays = {
        "README.md": "# hi",
        "_SUCCESS": "",
        "stats.json": '{\n"rows": 5\n}',
        "0.jsonl.crc": "x",
    }
    for name, content in (strays | {"3.jsonl": "", "4.parquet": "", "5.jsonl.gz": "", "6.csv.gz": ""}).items():
        (folder / name).write_text(content)
    config["corpus"] = {"path": str(folder)}
    plan = keepline.plan(
        config, "filter={score: {column: m.q}, keep: above, thresholds: [0.5, 0.6]}", f"out={folder}/study"
    )
    assert [arm.documents for arm in plan.all_arms] == [4, 2, 1]
    assert (plan.documents, plan.counts["no_text"], plan.counts["unscored:m.q"]) == (5, 1, 2)
    assert set(plan.scored.corpus.listing.passed_over) == {*strays, "study/"}
    assert keepline.plan(config, f"corpus.path=[{folder}, {folder}/**/*.jsonl]").documents == 5


@pytest.mark.parametrize(
    "name", ["a.json.gz", "a.jsonl.zst", "a.jsonl.bz2", "a.ndjson.xz", "a.parquet", "array.json", "a.csv"]
)
def test_a_truncated_shard_stops_with_its_name_and_finished_shards_are_kept(config, documents, tmp_path, name):
    whole = FORMS[name](documents[:60])
    (tmp_path / "data" / name).write_bytes(whole[: len(whole) * 2 // 3])
    with pytest.raises(InputError, match=f"{name}.*(truncated|cut short)"):
        keepline.plan(config, "corpus.skip_bad_records=true")
    assert list(Path(config["out"]).glob("scores/*/*.parquet"))
    assert not list(Path(config["out"]).rglob("*.partial"))


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'["text"]', "not a JSON object"),
        (b'{"text": 5}', "holds int"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "x", "a": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested"),
    ],
    ids=range(5),
)
def test_a_bad_record_is_named_or_skipped_and_counted(config, tmp_path, line, reason):
    (tmp_path / "data" / "c.jsonl").write_bytes(b'{"text": "good"}\n\n' + line + b"\n")
    with pytest.raises(InputError, match=f"c.jsonl, line 3: .*{reason}"):
        keepline.plan(config)
    export = keepline.export(config, "corpus.skip_bad_records=true", "export.threshold=0.33")
    assert (export.folder / "unusable" / "c.jsonl").read_bytes() == line + b"\n"


def test_a_record_over_the_limit_is_refused(config, monkeypatch):
    for module in (base, json_records):
        monkeypatch.setattr(module, "MAX_RECORD_CHARS", 1500)
    monkeypatch.setattr(json_records, "BLOCK_CHARS", 100)
    with pytest.raises(InputError, match="over 1,500 characters"):
        keepline.plan(config)


@pytest.mark.parametrize(
    ("path", "records"),
    [
        ("c4", None),
        ("dolma", None),
        ("dolma_cc", None),
        ("dpk", 100),
        ("fineweb", 25),
        ("hf_arrow/sst2_validation", 872),
        ("pile", None),
        ("warc", 1),
    ],
)
def test_init_writes_a_config_that_runs_on_real_formats(shared, tmp_path, path, records):
    folder = shared / "formats" / path
    starter = keepline.init(folder, tmp_path / "keepline.yaml")
    plan = keepline.plan(starter.path, "audit.documents=0", "tokenizer={vocab_size: 400}")
    if path == "pile":
        records = len(zstandard.open(folder / "00.jsonl.zst", "rt").readlines())
        assert starter.source_field == "meta.pile_set_name"
    assert plan.documents == (records or len(read_jsonl(*(Path(shard.urls[0]) for shard in plan.scored.corpus.shards))))
    export = keepline.export(starter.path, "tokenizer={vocab_size: 400}", "export.threshold=100%")
    assert (
        keepline.plan(
            starter.path, f"corpus.path={export.folder / 'kept'}", "tokenizer={vocab_size: 400}", "audit.documents=0"
        )
        .all_arms[0]
        .unique_tokens
        == plan.all_arms[0].unique_tokens
    )


def test_raw_html_is_turned_away(config, tmp_path):
    (tmp_path / "pages.warc.gz").write_bytes(gzip.compress(b"WARC/1.0\r\n"))
    with pytest.raises(InputError, match="Extract its text first"):
        keepline.plan(config, f"corpus.path={tmp_path / 'pages.warc.gz'}")
