"""Reading datasets from files, folders and Python objects, and selecting their splits."""

import csv
import gzip
import io
import json

import datasets
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import TINY_MODEL_OPTIONS, write_jsonl

import moekit
from moekit.data.columns import normalize_column_name
from moekit.data.reader import DatasetReader

ROWS = [
    {"prompt": 'Say "a;b", twice', "completion": "ä,b\n\nä,b"},
    {"prompt": "1", "completion": "2"},
]


def format_csv(rows, separator=",", above="", header=("prompt", "completion")):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator)
    writer.writerow(header)
    writer.writerows((row["prompt"], row["completion"]) for row in rows)
    return above + text.getvalue()


def read_rows(data, for_training=True):
    records = DatasetReader(data, for_training=for_training).source.iter_records()
    return [
        {
            normalize_column_name(name): cell
            for name, cell in record.columns.items()
            if cell is not None
        }
        for record in records
    ]


def write_files(path, names):
    """Write these files, each of which holds its own name as a record or as text."""
    for name in names.split():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        is_record = name.endswith((".jsonl", ".json")) and "package" not in name
        (path / name).write_text(json.dumps({"text": name}) if is_record else name)
    return path


def read_texts(data, for_training=True):
    reader = DatasetReader(data, for_training=for_training)
    return [document.text for _, document in reader.iter_documents()]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(ROWS)),
        ("a.JSON", "\ufeff\n" + json.dumps(ROWS, indent=2, ensure_ascii=False)),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.json", "\r\n\r\n".join(map(json.dumps, ROWS))),
        ("a.jsonl", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
        ("a.jsonl.gz", "\n".join(json.dumps(row | {"system": None}) for row in ROWS)),
        ("a.csv", format_csv(ROWS)),
        ("a.csv", "\ufeff" + format_csv(ROWS, ";", header=(" Prompt", "COMPLETION")) + ";\r\n\r\n"),
        ("a.csv", format_csv(ROWS, above="Text\n,\nMade in May, by us\n")),
        ("a.tsv", format_csv(ROWS, "\t")),
        ("a.csv", """prompt, completion\n"Say ""a;b"", twice", "ä,b\n\nä,b"\n1, 2"""),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    data = text.encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert read_rows(tmp_path / name) == read_rows(tmp_path) == ROWS


@given(
    st.lists(
        st.fixed_dictionaries(
            {"prompt": st.text('a",;\n\t', min_size=1), "completion": st.just("b")}
        )
    ),
    st.sampled_from(",;\t|"),
)
def test_csv_cells_round_trip(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    path.write_text(format_csv(rows, separator), newline="")
    assert read_rows(path) == rows


@pytest.mark.parametrize(
    "text",
    [
        'prompt,completion\nfirst,1\nWrite a quiz,"Here:\nquestion,answer,points\n2+2,4,1"\nlast,3',
        "ticket,queue\nThe kettle leaks,content\nIt is late,text\n",
        "ticket;queue\nHot, wet, and late;a\nDry;b\n",
        ",prompt,completion\n0,a,b\n",
        ",ticket,queue\n0,a,b\n",
        'text\n"a\nquestion,answer"\nb\n',
    ],
)
def test_the_header_is_the_one_that_pandas_takes(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    frame = pd.read_csv(tmp_path / "a.csv", sep=";" if ";" in text else ",", dtype=str)
    assert read_rows(tmp_path / "a.csv") == frame.rename(columns=str.lower).to_dict("records")


def test_a_corrupt_gzip_file_is_named(tmp_path):
    packed = gzip.compress(json.dumps(ROWS * 99).encode())
    (tmp_path / "a.json.gz").write_bytes(packed[:10] + b"\xff" * 20 + packed[30:])
    with pytest.raises(moekit.MoekitError, match="is damaged"):
        read_rows(tmp_path / "a.json.gz")


@pytest.mark.parametrize("orient", ["columns", "index", "table", None])
def test_a_table_in_one_json_object_is_refused(tmp_path, orient):
    splits = json.dumps({"train": ROWS, "test": ROWS})
    (tmp_path / "a.json").write_text(
        pd.DataFrame(ROWS).to_json(orient=orient) if orient else splits
    )
    with pytest.raises(moekit.MoekitError, match='orient="records"'):
        read_rows(tmp_path / "a.json")


def tool_call_record(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [{"role": "user", "content": "Q"}, {"role": "bot", "tool_calls": [call]}]}


def test_the_null_keys_that_arrow_adds_are_dropped(tmp_path):
    rows = [tool_call_record({"harbour": "x"}), tool_call_record({"ticker": {"name": "y"}})]
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    files = tmp_path / "a.parquet", tmp_path / "saved", next(tmp_path.glob("saved/*.arrow"))
    for data in (*files, dataset, dataset.to_iterable_dataset(), dataset.to_pandas()):
        assert read_rows(data) == rows


def test_what_pandas_and_datasets_write(tmp_path):
    frame = pd.DataFrame(ROWS)
    dataset = datasets.Dataset.from_list(ROWS)
    frame.to_feather(tmp_path / "a.arrow")
    frame.to_parquet(tmp_path / "parts", partition_cols=["completion"])
    formats = [dataset.with_format(kind) for kind in ("pandas", "arrow", "numpy")]
    for data in (
        tmp_path / "a.arrow",
        tmp_path / "parts",
        {"train": tmp_path / "a.arrow"},
        *formats,
    ):
        assert read_rows(data) == ROWS


def test_an_index_that_pandas_saved_twice_is_reported(tmp_path, capsys):
    pd.DataFrame(ROWS).to_csv(path := tmp_path / "a.csv")
    pd.read_csv(path).to_csv(path)
    assert len(read_texts(path)) == 2
    assert ", ".join(pd.read_csv(path).columns[:2]).lower() in capsys.readouterr().err


def test_eval_data_that_is_also_trained_on_is_reported(talker, capsys):
    moekit.sft(tuple(ROWS), eval_data=ROWS[:1], model=talker.folder, dry_run=True)
    assert "1 of --eval-data's 1 examples" in capsys.readouterr().err


def test_a_json_column_keeps_its_nulls(tmp_path):
    rows = [tool_call_record({"harbour": None})]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    dataset = datasets.Dataset.from_list(rows, features)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for data in (dataset, tmp_path / "a.parquet", tmp_path / "saved"):
        assert read_rows(data) == rows


@pytest.mark.parametrize(
    ("name", "subset", "options", "rows"),
    [
        ("a/b/english:test", "english", {"split": "test", "streaming": True}, ROWS),
        ("a/b@v1.0", None, {"split": "train", "streaming": True, "revision": "v1.0"}, ROWS),
        ("a/b:train[:1]", None, {"split": "train", "streaming": True}, ROWS[:1]),
        ("a/b:train[:10%]", None, {"split": "train[:10%]", "streaming": False}, ROWS),
    ],
)
def test_hub_ids(monkeypatch, name, subset, options, rows):
    calls = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *args, **kwargs: calls.append((args, kwargs)) or ROWS
    )
    assert read_rows(name) == rows
    assert calls == [(("a/b", subset), options)]


@pytest.mark.parametrize(
    ("training", "others"),
    [
        ("train.jsonl", "test.jsonl prepare.py README.md"),
        ("train.txt", "test.txt LICENSE"),
        ("train.json", "dev.json all.json"),
        ("TRAIN/a.txt TRAIN/b.txt", "Test/a.txt Valid/a.txt"),
        ("data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl"),
        ("wiki.train.raw", "wiki.test.raw wiki.valid.raw"),
        ("chats.jsonl", "chatsEval.jsonl held-out.jsonl testset.jsonl val2017.jsonl"),
        ("train_test_split/train.jsonl", "train_test_split/test.jsonl"),
        ("train/a.py", "test/b.py"),
        ("python/train/a.py", "python/valid/b.py"),
        ("main.py", "test_output.txt"),
        ("train.md", "test.md"),
        ("prepare.py train.md", "test.md"),
        ("train.jsonl", "test.jsonl a_long_name.py another_script.py main.py"),
        ("train.txt", "raw/a.txt raw/b.txt raw/c.txt test.txt"),
        ("train.en", "newstest2014.en tst2013.en"),
        ("corpus.train", "corpus.test"),
        ("a.txt b.txt c.txt d.txt wiki/train.txt", "wiki/all.txt wiki/test.txt"),
        ("a.txt b.txt stories.txt", "stories_val.txt test-00001-of-00002.txt wiki_heldout.txt"),
        ("corpus.txt", "test_sentences.txt"),
        ("emma.txt poems.txt", "news_test_set.txt wiki_devset.txt"),
        ("train/train.jsonl", "test/test.jsonl train/val.jsonl"),
        ("unit_tests/train.jsonl", "unit_tests/test.jsonl"),
        ("web_dev_train.jsonl", "web_dev_test.jsonl"),
        ("train/emma.txt train/test_of_time.txt", "test/a.txt"),
        ("a.jsonl license_plates.jsonl", "LICENSE-MIT"),
        ("child_development.txt dev_diary.txt emma.txt test_pilot.txt", ""),
        ("emma.txt the_acid_test.txt the_great_train_robbery.txt", ""),
        ("dev-guide.md development/a.md index.md test-plan.md testing/b.md", ""),
        ("__init__.py eval/score.py model.py train/loop.py", ""),
        ("index.js test/a.js test/package-fixture.json", ""),
        ("latest.txt medieval.txt", ""),
        ("README.md development.md evaluation.md training.md", ""),
        ("README.md a.py package.json test_a.py tests/b.py tests/expected.txt train.py", ""),
        ("index.js package.json requirements-dev.txt test/a.js", ""),
        ("a_long_name.py another.py main.py", "data/test.jsonl"),
    ],
)
def test_a_held_out_split_is_never_trained_on(tmp_path, capsys, training, others):
    assert read_texts(write_files(tmp_path, f"{training} {others}")) == training.split()
    stderr = capsys.readouterr().err
    assert all(name in stderr for name in others.split()[:3])


def test_a_folder_of_only_a_test_split_is_read_only_if_asked(tmp_path):
    write_files(tmp_path, "test.jsonl README.md")
    with pytest.raises(moekit.MoekitError, match="only a test or validation split"):
        read_texts(tmp_path)
    assert read_texts(f"{tmp_path}:test") == read_texts(tmp_path, False) == ["test.jsonl"]
    with pytest.raises(moekit.MoekitError, match=r"no split train\. Its splits are test"):
        read_texts(f"{tmp_path}:train")


def test_a_name_that_is_read_though_it_says_test_is_reported(tmp_path, capsys):
    write_files(tmp_path, "emma.txt the_acid_test.txt test/a.txt")
    assert read_texts(tmp_path) == ["emma.txt", "the_acid_test.txt"]
    assert "a word like test (the_acid_test.txt)" in capsys.readouterr().err
    assert read_texts(tmp_path / "test") == ["test/a.txt"]
    assert "named like a test or validation split" in capsys.readouterr().err


def test_a_folder_without_splits_is_all_train(tmp_path):
    assert read_texts(f"{write_files(tmp_path, 'a.jsonl b.jsonl')}:train[:1]") == ["a.jsonl"]


def test_the_splits_of_a_dataset_dict(tmp_path):
    texts = {"train": ["a", "b"], "test": ["c"], "unsupervised": ["d"]}
    splits = {name: datasets.Dataset.from_dict({"text": rows}) for name, rows in texts.items()}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "cached beside the data"})
    for data in (datasets.DatasetDict(splits), tmp_path):
        assert (read_texts(data), read_texts(data, for_training=False)) == (["a", "b"], ["c"])
    assert read_texts(f"{tmp_path}:train[1:]") == ["b"]
    assert read_texts(f"{tmp_path}:unsupervised") == ["d"]


def test_splits_that_a_card_or_a_column_declares(tmp_path):
    write_files(tmp_path, "a.jsonl b.jsonl")
    files = [{"split": "train", "path": "a.*"}, {"split": "test", "path": ["b.jsonl"]}]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {[{'data_files': files}]}\n---\n")
    assert read_texts(tmp_path) == ["a.jsonl"]
    assert read_texts([{"text": name, "split": name} for name in ("train", "Test")]) == ["train"]


def test_eval_data_inside_the_folder_is_not_trained_on(talker, tmp_path):
    write_files(tmp_path, "a.jsonl b.jsonl")
    plan = moekit.sft(tmp_path, eval_data=tmp_path / "b.jsonl", model=talker.folder, dry_run=True)
    assert (plan["examples"], plan["held_out"]) == (1, 1)


def test_a_table_with_its_own_columns_is_not_taken_for_code(tmp_path):
    (write_files(tmp_path, "a.py b.py") / "a.json").write_text(json.dumps([{"body": "A"}] * 2000))
    with pytest.raises(moekit.MoekitError, match="Its columns are body"):
        read_texts(tmp_path)


def test_a_blank_chunk_of_a_text_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("moekit.data.file_formats.TEXT_CHUNK_CHARS", 2)
    (tmp_path / "a.txt").write_text(text := "a" + "\n" * 20 + "b")
    assert "".join(read_texts(tmp_path / "a.txt")) == text


def test_binary_files_are_counted_and_links_are_followed(tmp_path, capsys):
    code = write_files(tmp_path / "code", "a.py")
    (code / "a.pyc").write_bytes(b"\xa7\r\r\n\0")
    (code / "linked").symlink_to(write_files(tmp_path / "other", "b.py"))
    (code / "loop").symlink_to(code)
    assert read_texts(code) == ["a.py", "b.py"]
    assert "1 left out as binary or not UTF-8 (a.pyc)" in capsys.readouterr().err


def test_the_output_of_a_training_run_is_not_read_as_data(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", ROWS)
    moekit.train(tmp_path, tmp_path / "out", steps=1, **TINY_MODEL_OPTIONS)
    assert read_rows(tmp_path) == ROWS
    with pytest.raises(moekit.MoekitError, match="There is no file"):
        read_rows("Some text. " * 99)
