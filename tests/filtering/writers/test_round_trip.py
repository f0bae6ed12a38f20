"""Seeded corpora of every format through an export, read back by other libraries than keepline's readers."""

import csv
import gzip
import io
import json
import random
from decimal import Decimal
from itertools import product

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import zstandard
from warcio.archiveiterator import ArchiveIterator
from warcio.warcwriter import WARCWriter

import keepline

COUNT = 12
JSON_VALUES = ["1.10", "1e400", str(2**80 + 1), "-0", '"\\ud800"', '{"k": 1, "k": 2}', "NaN", "7" * 4400]
CELLS = ["007", "1.10", " padded ", "", "2024-13-45", "é"]


def carried(parquet):
    """Columns that Python cannot hold, or that Arrow cannot `take` from."""
    numbers = pa.array(range(COUNT))
    far = pc.add(numbers, 2**62).cast(pa.timestamp("ms"))
    words = [f"a value too long to be inlined {number}." for number in range(COUNT)]
    columns = [
        far,
        pc.add(numbers, 2**60).cast(pa.timestamp("ns", "UTC")),
        pc.add(numbers, 2**30).cast(pa.int32()).cast(pa.date32()),
        pa.array([Decimal(10**50 + number) for number in range(COUNT)], pa.decimal256(60, 2)),
        pa.array([[("k", number), ("k", None)] for number in range(COUNT)], pa.map_(pa.string(), pa.int8())),
        pa.array([bytes([number] * 16) for number in range(COUNT)], pa.uuid()),
        pa.array(words, pa.string_view()),
        pa.array([[word] for word in words], pa.list_(pa.string_view())),
        pa.array(["x", "y"] * (COUNT // 2)).dictionary_encode(),
        pa.StructArray.from_arrays([far, pa.array(words, pa.binary_view())], ["at", "raw"]),
        pa.nulls(COUNT),
    ]
    if not parquet:
        columns += [
            pc.run_end_encode(pc.divide(numbers, 5)),
            pa.array([[word] for word in words], pa.list_view(pa.string())),
            pa.UnionArray.from_sparse(pa.array([0, 1] * (COUNT // 2), pa.int8()), [far, pa.array(words)]),
        ]
    return columns


# A form writes `texts` as files, and reads files as (text, all else in the record).


class Json:
    def __init__(self, name, pieces=False):
        self.name, self.pieces, self.array = name, pieces, name.endswith(".json")

    def write(self, texts, generator):
        values = [[{"role": "user", "content": line} for line in text.split("\n")] for text in texts]
        rows = [
            f'{{"id": {n}, "x": {JSON_VALUES[n % 8]}, "text": {json.dumps(text)}, "x": {n}.0}}'
            for n, text in enumerate(values if self.pieces else texts)
        ]
        return {self.name: (f"[{','.join(rows)}]" if self.array else "\n".join(rows)).encode()}

    def read(self, name, data):
        load = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=list).decode
        for pairs in load(data.decode()) if self.array else map(load, data.decode().splitlines()):
            text = pairs.pop(2)[1]
            yield "\n".join(dict(turn)["content"] for turn in text) if self.pieces else text, repr(pairs)


class Table:
    def __init__(self, name, header=True, **dialect):
        self.name, self.header, self.dialect = name, header, dialect
        self.settings = {} if header else {"columns": ["id", "a", "text", "b"]}
        self.one_line = "quoting" in dialect

    def write(self, texts, generator):
        rows = [[n, generator.choice(CELLS), text, generator.choice(CELLS)] for n, text in enumerate(texts)]
        csv.writer(file := io.StringIO(), **self.dialect).writerows([["id", "x", "text", "x"]] * self.header + rows)
        return {self.name: file.getvalue().encode()}

    def read(self, name, data):
        for row in list(csv.reader(io.StringIO(data.decode(), newline=""), **self.dialect))[self.header :]:
            yield row.pop(2), repr(row)


class Arrow:
    def __init__(self, name, kind, new, load):
        self.name, self.kind, self.new, self.load = name, kind, new, load

    def write(self, texts, generator):
        if pa.types.is_list(self.kind):
            texts = [[{"content": line, "at": 2**62} for line in text.split("\n")] for text in texts]
        columns = [pa.array(texts, self.kind), pa.array(range(COUNT)), *carried(self.new is pq.ParquetWriter)]
        generator.shuffle(names := ["x", *(f"x{n}" for n in range(len(columns) - 4)), "x"])
        table = pa.Table.from_arrays(columns, ["text", "id", *names], metadata={"made by": "a test"})
        with self.new(file := io.BytesIO(), table.schema) as writer:
            writer.write_table(table, None if self.new is pq.ParquetWriter else 5)
        return {self.name: file.getvalue()}

    def read(self, name, data):
        table = self.load(pa.BufferReader(data))
        table.validate(full=True)
        for batch in table.to_batches():
            for row in range(len(batch)):
                text = batch[0][row]
                whole = (
                    "\n".join(one["content"].as_py() for one in text) if pa.types.is_list(self.kind) else text.as_py()
                )
                yield whole, (str(table.schema), table.schema.metadata, [column[row] for column in batch.columns[1:]])


class Wet:
    name = "a.warc.wet.gz"

    def write(self, texts, generator):
        writer = WARCWriter(file := io.BytesIO(), warc_version="1.1")
        for n, text in enumerate(map(str.encode, texts)):
            writer.write_record(writer.create_warc_record(f"urn:page:{n}", "conversion", io.BytesIO(text), len(text)))
        return {self.name: file.getvalue()}

    def read(self, name, data):
        for record in ArchiveIterator(io.BytesIO(data), check_digests="raise"):
            head = record.rec_headers
            yield record.content_stream().read().decode(), (head.protocol, head["WARC-Record-ID"], head["WARC-Date"])


class Texts:
    name = "files.txt"

    def write(self, texts, generator):
        return {f"{n % 2}/{n}.txt": text.encode() for n, text in enumerate(texts)}

    def read(self, name, data):
        yield data.decode(), name


class Lines:
    name, one_line, settings = "lines.txt.gz", True, {"lines": True}

    def write(self, texts, generator):
        return {self.name: "\n".join(texts).encode()}

    def read(self, name, data):
        return ((line, name) for line in data.decode().splitlines())


PARQUET = pq.ParquetWriter, lambda file: pq.ParquetFile(file).read()
STREAM = pa.ipc.new_stream, lambda file: pa.ipc.open_stream(file).read_all()
FILE = pa.ipc.new_file, lambda file: pa.ipc.open_file(file).read_all()
CODED = pa.dictionary(pa.int32(), pa.string())
FORMS = [
    Json("a.jsonl.zst"),
    Json("lang=sv/chat.jsonl.gz", pieces=True),
    Json("array.json"),
    Table("a.csv"),
    Table("pandas.tsv", delimiter="\t"),
    Table("bare.tsv", header=False, delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None),
    Arrow("view.parquet", pa.string_view(), *PARQUET),
    Arrow("lang=hi/chat.parquet", pa.list_(pa.struct({"content": pa.string(), "at": pa.timestamp("ms")})), *PARQUET),
    Arrow("stream.arrow", pa.string_view(), *STREAM),
    Arrow("runs.arrow", pa.run_end_encoded(pa.int32(), pa.string()), *STREAM),
    Arrow("file.arrow", CODED, *FILE),
    Arrow("file.feather.zst", pa.large_string(), *FILE),
    Wet(),
    Texts(),
    Lines(),
]
CODECS = {
    "gz": (gzip.compress, gzip.decompress),
    "zst": (zstandard.compress, lambda data: zstandard.open(io.BytesIO(data)).read()),
}


def codec(name):
    return CODECS.get("" if ".wet" in name else name.rpartition(".")[2], (bytes, bytes))


def made_up(generator, end):
    """Pages, among them a copy, a near copy, and three that share a passage."""

    def words(count):
        return " ".join("".join(generator.choices("aeioulmnrstå", k=generator.randint(2, 7))) for _ in range(count))

    pages = [f'"{words(generator.randint(9, 30))}," {words(5)}{end}{words(9)} 27"' for _ in range(COUNT - 6)]
    passage, long = words(60), words(300)
    pages += [f"{words(40)}{end}{words(3)} {passage} {words(40)}" for _ in range(3)] + [long, f"{long} more", pages[0]]
    generator.shuffle(pages)
    return pages


def files_in(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def records_in(form, folder):
    return [one for name, data in files_in(folder).items() for one in form.read(name, codec(name)[1](data))]


@pytest.mark.parametrize(
    ("seed", "form", "dedup"),
    [
        pytest.param(seed, form, dedup, id=f"{form.name}-{dedup}")
        for seed, (form, dedup) in enumerate(product(FORMS, ["none", "exact", "near", "substring"]))
    ],
)
def test_the_input_is_untouched_and_the_tiers_hold_each_record_once(config, tmp_path, monkeypatch, seed, form, dedup):
    monkeypatch.setattr("keepline.filtering.writers.tier_files.ROW_GROUP_BYTES", 1)
    generator, corpus = random.Random(seed), tmp_path / "corpus"
    for name, data in form.write(made_up(generator, " " if getattr(form, "one_line", 0) else "\n"), generator).items():
        (corpus / name).parent.mkdir(parents=True, exist_ok=True)
        (corpus / name).write_bytes(codec(name)[0](data))
    before, missing = files_in(corpus), records_in(form, corpus)
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to("disk")
    config["corpus"] = {"path": str(corpus), "dedup": dedup, **getattr(form, "settings", {})}
    config["export"] = {"threshold": "70%", "path": [None, f"{tmp_path}/other", f"{tmp_path}/link/out"][seed % 3]}
    export = keepline.export(config)

    assert files_in(corpus) == before and len(missing) == export.manifest["records"] == COUNT
    assert ("duplicates" in export.manifest["tiers"]) == (dedup != "none") and "lower" in export.manifest["tiers"]
    cuts = [
        json.loads(line)["cuts"] for data in files_in(export.folder / "cuts").values() for line in data.splitlines()
    ]
    assert bool(cuts) == (dedup == "substring")
    for tier, counts in export.manifest["tiers"].items():
        assert files_in(export.folder / tier).keys() <= before.keys()
        found = records_in(form, export.folder / tier)
        assert len(found) == counts["records"]
        for text, rest in found:
            whole = text
            if (text, rest) not in missing:
                sources = (one for one, other in missing if other == rest)
                whole, cut = next((one, cut) for one in sources for cut in cuts if without(one, cut) == text)
                cuts.remove(cut)
            missing.remove((whole, rest))
    assert not missing and not cuts
    # Views share their buffers, so a file could hold the values of records that went elsewhere.
    for name, data in files_in(export.folder / "kept").items():
        if name.endswith(".arrow"):
            held = [number for number in range(COUNT) if f"inlined {number}.".encode() in data]
            assert len(held) == export.manifest["tiers"]["kept"]["records"]


def without(text, cuts):
    encoded = text.encode()
    for cut in reversed(cuts):
        encoded = encoded[: cut["start"]] + encoded[cut["end"] :]
    return encoded.decode(errors="replace")
