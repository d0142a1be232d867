"""Formats, the ways that people save them, and the places that files come from."""

import csv
import gzip
import json
import random
import re
import subprocess
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data.driver import DRIVER, Data, Driver, Refused, chat, chatml

ROWS = [{"prompt": "007", "completion": "NA"}, {"prompt": 'a, "b";\nc', "completion": "é\t1.50"}]
TEXTS = [chatml(*row.values()) for row in ROWS]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = 'prompt,completion\n007,NA\n"a, ""b"";\nc","é\t1.50"\n'
SEMICOLONS = 'Prompt;COMPLETION \n007;NA\n"a, ""b"";\nc";é\t1.50'
SAVED = {
    "lines.jsonl": JSONL,
    "windows.JSONL": "\ufeff\n" + JSONL.replace("\n", "\r\n\r\n"),
    "lines.json": JSONL.rstrip(),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "indented.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "lines.jsonl.gz": gzip.compress(JSONL.encode()),
    "plain.csv": CSV,
    "plain.csv.gz": gzip.compress(CSV.encode()),
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n") + "\r\n,\r\n",
    "semicolons.csv": SEMICOLONS,
    "titled.csv": "Export of May, 2 rows\n;\n" + SEMICOLONS,
    "tabs.tsv": 'prompt\tcompletion\n007\tNA\t\n"a, ""b"";\nc"\t"é\t1.50"\n',
}


def text_rows(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def words(prepared):
    return [text[1:].removesuffix("<|im_end|>»") for text in prepared.texts]


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(data, name):
    assert data.prepare(data.write(name, SAVED[name])).texts == TEXTS


def test_spaces_after_every_separator_are_not_part_of_the_cells(data):
    assert data.prepare(data.write("typed.csv", "prompt, completion\n007, NA\n")).texts == TEXTS[:1]
    with pytest.raises(Refused, match="typed.csv:2: a space stands before a cell's opening quote"):
        data.prepare(data.write("typed.csv", 'prompt, completion\n007, "NA"\n'))


def test_empty_rows_are_dropped_and_counted(data):
    prepared = data.rows([{"text": ""}, {}, {"text": "a"}, {"text": None}])
    assert words(prepared) == ["a"] and "3 rows dropped for being empty" in prepared.log


def test_random_cells_survive_csv_and_json(data):
    rng = random.Random(0)
    pieces = [",", '"', "\n", " ", "\\", "]", "{", "é", "a" * 3000]
    rows = [{"text": "x" + "".join(rng.choices(pieces, k=rng.randrange(9)))} for _ in range(700)]
    with open(data.folder / "cells.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, ["text"])
        writer.writeheader()
        writer.writerows(rows)
    files = [data.folder / "cells.csv", data.write("cells.json", json.dumps(rows, indent=1))]
    expected = data.prepare(
        data.write("cells.jsonl", text_rows(*(row["text"] for row in rows))), rows=False
    )
    assert {data.prepare(file, rows=False).fingerprint for file in files} == {expected.fingerprint}


def test_parquet_gives_what_json_does(data):
    calls = [
        {"role": "assistant", "function_call": {"name": "f", "arguments": {key: 1}}} for key in "xy"
    ]
    rows = [chat("q", call) for call in calls]
    template = "{% for m in messages %}{{ m.content }}{{ m.tool_calls }}{{ eos_token }}{% endfor %}"
    spec = {"data.chat_template": data.write("calls.jinja", template)}
    pq.write_table(pa.Table.from_pylist(rows), data.folder / "calls.parquet", row_group_size=1)
    assert data.prepare(data.folder / "calls.parquet", spec).texts == data.rows(rows, spec).texts

    table = pa.Table.from_pylist(ROWS)
    table = table.set_column(0, "prompt", table["prompt"].dictionary_encode())
    pq.write_table(table, data.folder / "rows.parquet", compression="zstd")
    assert data.prepare(data.folder / "rows.parquet").texts == TEXTS


@pytest.mark.parametrize("separator", [" ", "。\n"])
def test_a_large_text_file_is_one_document_tokenised_as_a_whole(data, separator):
    rng = random.Random(0)
    text = separator.join(rng.choices(["the", "cat", "a\n\nb", "1", "中"], k=150_000))
    from_file = data.prepare(data.write("book.txt", text.replace("\n", "\r\n")), rows=False)
    from_row = data.prepare(data.write("book.jsonl", text_rows(text)), rows=False)
    assert from_file.fingerprint == from_row.fingerprint


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.jsonl", "\n" + JSONL[:-9], "cut.jsonl:3: the JSON stops short"),
        ("python.jsonl", "{'text': 'a'}", "python.jsonl:1: bad JSON at column 2"),
        ("cut.json", json.dumps(ROWS, indent=1)[:-1], r"cut.json:\d+: .* is it cut off"),
        ("cut.jsonl.gz", SAVED["lines.jsonl.gz"][:-12], "damaged or cut off"),
        ("cut.csv", CSV[:-3], "cut.csv:3: a quote in this row is never closed"),
        ("cut.parquet", b"PAR1" + bytes(99), "cut.parquet: .*magic bytes"),
        ("wide.csv", CSV + "a,b,c\n", "wide.csv:5: the row has 3 cells and the header 2"),
        ("quote.tsv", 'text\n"Stop," she said\n', "quote.tsv:2: a cell goes on after its closing"),
        ("twice.csv", "text,text\na,b\n", 'two columns are named "text"'),
        ("latin.csv", "text\ncafé\n".encode("latin-1"), "latin.csv:2: the text is not UTF-8"),
        ("latin.txt", "a\ncafé\n".encode("latin-1"), "latin.txt:2: the text is not UTF-8"),
        ("wide.jsonl", JSONL.encode("utf-16"), "the file is UTF-16"),
        ("deep.jsonl", '{"text": ' + "[" * 999, "nested more than 100 levels"),
        ("empty.jsonl", "", "empty.jsonl: no rows to train on"),
        ("rows.xlsx", "", "unknown kind of file"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 14 else "",
)
def test_a_damaged_file_is_refused_with_its_cause(data, name, content, message):
    with pytest.raises(Refused, match=message):
        data.prepare(data.write(name, content))
    assert not [path for path in (data.folder / "cache/tokens").iterdir() if path.is_dir()]


def test_folders_globs_and_lists(data):
    for name in ("b.jsonl", "a/train.jsonl", "test.jsonl", ".hidden/c.jsonl"):
        data.write(f"set/{name}", text_rows(name, "more"))
    folder = data.folder / "set"
    whole = data.prepare(folder, {"data.eval": folder})
    assert words(whole) == ["a/train.jsonl", "more", "b.jsonl", "more"] and len(whole.eval) == 2
    assert (
        "data.train leaves out 1 of its files, as another split or not data: test.jsonl"
        in whole.log
    )
    sources = [{"path": folder / "**/t*.jsonl", "max_rows": 3}, folder / "[b].jsonl"]
    assert words(data.prepare(sources)) == [
        "a/train.jsonl",
        "more",
        "test.jsonl",
        "b.jsonl",
        "more",
    ]
    for missing, message in [("*.csv", "no file matches"), ("c.jsonl", "no such file")]:
        with pytest.raises(Refused, match=message):
            data.prepare(folder / missing)


CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train_sft, path: "en/a-*"}
  - {split: test, path: [en/b.jsonl]}
- config_name: de
  data_dir: de
---
"""


def test_a_hub_dataset_is_fetched_by_subset_and_split(hub, tmp_path, models):
    names = [
        "data/train-00000-of-00002.jsonl",
        "data/train-00001-of-00002.jsonl",
        "data/test-00000-of-00001.jsonl",
    ]
    hub.add("org/plain", {name: text_rows(name) for name in names}, kind="dataset")
    configured = {name: text_rows(name) for name in ("en/a-1.jsonl", "en/b.jsonl", "de/c.jsonl")}
    hub.add("org/card", configured | {"README.md": CARD}, kind="dataset")
    with closing(Driver()) as driver:
        data = Data(driver, tmp_path, models.weightless())
        assert words(data.prepare("org/plain")) == names[:2]
        assert not [request for request in hub.requests if "test-" in request.path]
        assert words(data.prepare({"path": "org/plain", "split": "test"})) == names[2:]
        assert words(data.prepare({"path": "org/card", "subset": "de"})) == ["de/c.jsonl"]
        source = {"path": "org/card", "subset": "en"}
        assert words(data.prepare(source | {"split": "train_sft"})) == ["en/a-1.jsonl"]
        with pytest.raises(
            Refused, match="no train split; set its split to one of: test, train_sft"
        ):
            data.prepare(source)
        with pytest.raises(Refused, match="set its subset to one of: en, de"):
            data.prepare("org/card")


def test_tls_does_not_run_on_the_openssl_inside_the_parquet_library():
    environment = {"LD_DEBUG": "bindings", "LD_BIND_NOW": "1"}
    log = subprocess.run([DRIVER], env=environment, input="", capture_output=True, text=True).stderr
    assert re.search(r"libssl.* to .*libcrypto", log)
    assert not re.search(r"libssl.* to .*libparquet", log)
