"""How the records of a file are found, and what their text and ids are."""

import csv
import json
import random
import uuid
from datetime import datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from samples import read_jsonl, write_jsonl

import keepline
from keepline import InputError
from keepline.filtering.readers.documents import read_documents
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.readers.shards import list_shards


def batches(path, fields=(), **settings):
    reading = ReaderSettings(path=path, **settings)
    return [batch for shard in list_shards(reading).shards for batch in read_documents(shard, reading, fields)]


def texts(path, **settings):
    return [text for batch in batches(path, **settings) for text in batch.texts]


def exported(config, path, *overrides, **settings):
    return keepline.export(
        config | {"corpus": {"path": str(path), **settings}}, "export.threshold=100%", *overrides
    ).folder


@pytest.mark.parametrize(
    "cells",
    [
        ['"An opening mark', "between", 'a screen of 27"', "last"],
        ['"Hello," she said.', "plain"],
        ['"Never closed', "plain"],
        ['"All of it"', 'a "word"'],
        ['"All of it"', "plain"],
        ['"Open', 'an empty "" pair', 'closed"', '"Go," he said'],
    ],
)
@pytest.mark.parametrize("row", ["{n}\t{text}\n", "{text}\t{n}\r\n"])
def test_quotation_marks_in_a_bare_tsv_are_text(tmp_path, cells, row):
    rows = [row.format(n=n, text=text) for n, text in [("n", "text"), *enumerate(cells)]]
    (tmp_path / "a.tsv").write_text("".join(rows), newline="")
    assert texts(tmp_path) == cells


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("cells", [["two\nlines", "plain"], ["a\ttab"], ['"Hi," I said', "code\n\tindented"], ["a"]])
@pytest.mark.parametrize("order", [["n", "text"], ["text", "n"]])
def test_a_tsv_from_pandas_is_unquoted(tmp_path, quoting, cells, order):
    pd.DataFrame({"text": cells, "n": 1})[order].to_csv(tmp_path / "a.tsv", sep="\t", index=False, quoting=quoting)
    assert texts(tmp_path) == cells


def test_a_tsv_with_two_readings_asks(tmp_path):
    (tmp_path / "a.tsv").write_text('text\n"one\ntwo"\n')
    with pytest.raises(InputError, match="a.tsv: .*corpus.quoted"):
        texts(tmp_path)
    assert texts(tmp_path, quoted=True) == ["one\ntwo"] and texts(tmp_path, quoted=False) == ['"one', 'two"']


@pytest.mark.parametrize(("name", "mark"), [("a.tsv", "\t"), ("a.csv", ","), ("a.csv", ";")])
def test_init_names_the_columns_of_a_table_without_a_header(tmp_path, name, mark):
    pages = [f"Page {number} tells of a mill, a weir and a barge." for number in range(12)]
    with (tmp_path / name).open("w", newline="") as file:
        csv.writer(file, delimiter=mark).writerows(["document", page] for page in pages)
    with pytest.raises(InputError, match="corpus.columns"):
        texts(tmp_path / name)
    starter = keepline.init(tmp_path / name, tmp_path / "study.yaml")
    assert "  columns: [column_1, text]" in starter.path.read_text() and starter.text_field == "text"
    assert texts(tmp_path / name, columns=["column_1", "text"]) == pages


def test_text_files_of_lines_are_noticed_and_read_by_a_setting(config, tmp_path):
    pages = [f"Line {number} is a page of its own." for number in range(20)]
    (file := tmp_path / "part.txt").write_text("\r\n".join([*pages[:5], "", *pages[5:]]), newline="")
    assert "corpus.lines: true" in list_shards(ReaderSettings(path=file)).notes[0] and len(texts(file)) == 1
    assert not list_shards(ReaderSettings(path=file, lines=True)).notes and texts(file, lines=True) == pages
    assert (exported(config, file, lines=True) / "keep_ids.txt").read_text().split()[4:6] == [
        "part.txt:5",
        "part.txt:7",
    ]
    file.write_text("\n\n".join(pages))
    assert not list_shards(ReaderSettings(path=file)).notes
    file.write_text("a line\n" * 50_000)
    assert [len(batch) for batch in batches(file, lines=True)] == [20_000, 20_000, 10_000]


def test_pieces_are_joined_by_newlines(tmp_path):
    parts = [{"type": "image_url", "image_url": "x"}, {"type": "text", "text": "b"}]
    forms = [
        ["a", None, "b"],
        [{"role": "user", "content": "a"}, {"role": "assistant", "content": None}, {"role": "user", "content": parts}],
        [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}],
        [],
    ]
    file = write_jsonl(tmp_path / "a.jsonl", [{"messages": form, "id": "x"} for form in forms])
    assert texts(file, text_field="messages") == ["a\nb", "a\nb", "a\nb", ""]
    with pytest.raises(InputError, match="line 1: 'text' holds list"):
        texts(write_jsonl(file, [{"text": [1, 2]}]))


def test_a_cut_across_messages_leaves_each_speaker_their_own_words(config, tmp_path):
    first, second = (" ".join(f"{letter}{number}" for number in range(40)) for letter in "ab")
    chats = [
        [{"role": "user", "content": f"ask{n} {first}"}, {"role": "bot", "content": f"{second} end{n}"}] for n in "12"
    ]
    file = write_jsonl(tmp_path / "chat.jsonl", [{"messages": chat} for chat in chats])
    assert keepline.init(file, tmp_path / "study.yaml").text_field == "messages"
    kept = read_jsonl(exported(config, file, text_field="messages", dedup="substring") / "kept" / file.name)
    ((n, cut),) = [(n, one["messages"]) for n, one in enumerate(kept, 1) if one["messages"] not in chats]
    assert [(turn["role"], turn["content"].strip()) for turn in cut] == [("user", f"ask{n}"), ("bot", f"end{n}")]


def test_zstd_with_a_long_window_is_read_and_noticed_when_cut_short(tmp_path):
    pages = [random.Random(number).randbytes(200).hex() for number in range(100)]
    options = zstandard.ZstdCompressionParameters(window_log=31, compression_level=1)
    with zstandard.open(
        file := tmp_path / "a.jsonl.zst", "wt", zstandard.ZstdCompressor(compression_params=options)
    ) as out:
        out.writelines(json.dumps({"text": page}) + "\n" for page in pages)
    assert zstandard.get_frame_parameters(whole := file.read_bytes()).window_size == 2**31
    assert texts(file) == pages
    for damaged in (whole[:-1], whole + whole[:3], whole + b"not zstd"):
        file.write_bytes(damaged)
        with pytest.raises(InputError, match="truncated or corrupt"):
            texts(file)


def test_only_the_fields_that_are_needed_become_python_values(tmp_path):
    far = pa.array([2**62], pa.timestamp("ms"))
    meta = pa.StructArray.from_arrays([pa.array([0.5]), far], ["q", "seen"])
    pq.write_table(pa.table({"Text": ["a"], "meta": meta, "far": far}), tmp_path / "a.parquet")
    assert batches(tmp_path, ["meta.q"])[0].records == [{"Text": "a", "meta": {"q": 0.5}}]
    assert batches(tmp_path, None)[0].records == [{"Text": "a", "meta": {"q": 0.5, "seen": 2**62}, "far": 2**62}]
    with pytest.raises(InputError, match="one of: Text, meta.q, meta.seen, far"):
        texts(tmp_path, text_field="body")


@pytest.mark.parametrize("times", [pa.array([datetime(9999, 12, 31)]), pa.array([123456789], pa.timestamp("ns"))])
def test_timestamps_from_spark_keep_their_range_or_precision(config, tmp_path, times):
    table, file = pa.table({"text": ["a page"], "until": times}), tmp_path / "a.parquet"
    pq.write_table(table, file, use_deprecated_int96_timestamps=True, store_schema=False)
    kept = pq.ParquetFile(exported(config, file) / "kept" / file.name, coerce_int96_timestamp_unit=times.type.unit)
    assert kept.read().equals(table) and kept.schema.column(1).physical_type == "INT96"


def test_views_within_structs_are_written_back_beyond_one_batch(config, tmp_path):
    tags = pa.array([{"tag": f"tag {n}"} for n in range(1100)], pa.struct({"tag": pa.string_view()}))
    table = pa.table({"text": ["a page"] * len(tags), "meta": tags})
    pq.write_table(table, file := tmp_path / "a.parquet", write_batch_size=len(tags))
    assert pq.read_table(exported(config, file, dedup="none") / "kept" / file.name).equals(table)


def test_an_id_comes_out_as_it_went_in(config, tmp_path):
    written = ["1", "1.0", "1.10", "1e3", str(2**70 + 1), "9" * 5000, "true", f'[{2**70 + 1},"a"]', '" a "', '""']
    (folder := tmp_path / "ids").mkdir()
    (folder / "a.jsonl").write_text("".join(f'{{"id": {one}, "text": "page"}}\n' for one in written))
    key = uuid.UUID(int=2**100 + 7)
    typed = {
        str(2**64 - 1): pa.array([2**64 - 1], pa.uint64()),
        "00ff": pa.array([b"\x00\xff"]),
        str(key): pa.array([key.bytes], pa.uuid()),
        "0.00000010": pa.array([Decimal("0.00000010")]),
        "a b": pa.array(["a b"]),
    }
    for number, ids in enumerate(typed.values()):
        pq.write_table(pa.table({"id": ids, "text": ["page"]}), folder / f"b{number}.parquet")
    assert (exported(config, folder, dedup="none") / "keep_ids.txt").read_text().splitlines() == [*written, *typed]
