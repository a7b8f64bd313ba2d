"""Column mapping: every column is used, is reported as unused, or causes an error."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import LICENSE, write_jsonl

import moekit
from moekit.cli import app
from moekit.data.reader import DatasetReader

PAIR = {"prompt": "Q", "completion": "A"}
USER = {"role": "user", "content": "Q"}
ANSWER = {"role": "assistant", "content": "A"}
SENTENCE = "The kettle leaks badly"


def never_rendered(*_):
    """Stand in for a chat template that renders no extra key of a message."""
    return False


def read_message_texts(record, **options):
    ((_, conversation),) = DatasetReader.from_data([record], **options).iter_examples(
        never_rendered
    )
    return [message["content"] for message in conversation.messages]


@pytest.mark.parametrize(
    ("record", "unused"),
    [
        ({"text": SENTENCE, "label": 0}, "label"),
        ({"text": SENTENCE, "category": "defect"}, "category"),
        ({"text": SENTENCE, "label_id": 3}, "label_id"),
        ({"instruction": "Classify", "text": SENTENCE, "category": "defect"}, "category"),
        ({"instruction": "Classify", "text": SENTENCE, "output": "defect"}, "text"),
        ({"question": "Q", "choices": ["A", "B"], "answer": "A"}, "choices"),
        ({"instruction": "Say", "question": "Say this: hi", "output": "A"}, "question"),
        (PAIR | {"passage": "x"}, "passage"),
        (PAIR | {"source": SENTENCE}, "source"),
        (PAIR | {"file": SENTENCE * 9}, "file"),
        (PAIR | {"answer": "B"}, "answer"),
        (PAIR | {"file": "今天天气很好" * 20}, "file"),
        (PAIR | {"source": [SENTENCE]}, "source"),
        (PAIR | {"meta": {"passage": SENTENCE * 9}}, "meta"),
        (PAIR | {"product_name": "Kettle"}, "product_name"),
        (PAIR | {"target_language": "French"}, "target_language"),
        (PAIR | {"chosen": False}, "chosen"),
        ({"question": "Who?", "answer": "Bob", "passage": "Who? Bob ate it."}, "passage"),
        ({"question": "2+2?", "answer": "4", "solution": "2+2? Add them: 4, we find"}, "solution"),
        ({"messages": [USER, ANSWER], "context": "x"}, "context"),
        ({"messages": [USER, ANSWER], "history": [["a", "b"]]}, "history"),
        ({"messages": [USER | {"role": "system"}, USER, ANSWER], "system": "x"}, "system"),
        ({"query": "Another", "chosen": [USER, ANSWER]}, "query"),
        ({"messages": [USER | {"image": "a.png"}, ANSWER]}, "messages.image"),
        ({"messages": [USER, ANSWER | {"train": False}]}, "messages.train"),
    ],
)
def test_an_unused_column_that_could_be_content_is_refused(record, unused):
    def read(**options):
        reader = DatasetReader.from_data([PAIR] * 300 + [record], **options)
        return list(reader.iter_examples(never_rendered))

    with pytest.raises(moekit.MoekitError, match=rf"row 301: .* --ignore-columns {unused}\.$"):
        read()
    assert len(read(ignore_columns=unused)) == 301


@pytest.mark.parametrize(
    "extra",
    [
        {"id": 7, "category": "Open question answering"},
        {"promptId": "a1", "created_at": "2020", "score_chosen": 8.5, "num_tokens": 9},
        {"source": "Stack Exchange", "meta": {"title": SENTENCE}, "Unnamed: 0": 0},
        {"notes": "", "copy": "A"},
        {"text": "Do as you are asked.\n\n### Task:\nQ\n\n### Reply:\nA", "model_name": "x"},
        {"text": "<s>[user] Q [/user] A </s>", "dataset": "alpaca_eval"},
    ],
)
def test_unused_metadata_is_reported_once(capsys, extra):
    reader = DatasetReader([PAIR, PAIR | extra, PAIR | extra])
    assert len(list(reader.iter_examples(never_rendered))) == 3
    assert capsys.readouterr().err == f"the dataset: unused columns: {', '.join(extra).lower()}.\n"


def test_a_document_loses_no_text(capsys):
    record = {"title": "Of kettles and pots", "text": SENTENCE, "label": 1, "category": "defect"}
    assert [document.text for _, document in DatasetReader([record]).iter_documents()] == [SENTENCE]
    assert "unused columns: title, label, category" in capsys.readouterr().err
    record["reply"] = "We are sorry"
    with pytest.raises(moekit.MoekitError, match="reply would go unused"):
        next(DatasetReader([record]).iter_documents())
    ((_, document),) = DatasetReader.from_data([record], "text=text,reply").iter_documents()
    assert document.text == f"{SENTENCE}\n\nWe are sorry"


NAMES = "instruction prompt question input context output answer chosen rejected text content"


@given(st.sets(st.sampled_from([*NAMES.split(), "system", "label", "id"]), min_size=1))
def test_no_value_is_dropped_silently(names):
    reader = DatasetReader([{name: f"<{name}>" for name in sorted(names)}])
    notes = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("moekit.data.sources.logger.warning", notes.append)
        try:
            ((_, example),) = reader.iter_examples(never_rendered)
        except moekit.MoekitError as error:
            assert "--columns" in str(error)
            return
    lost = {name for name in names if f"<{name}>" not in str(example)}
    assert lost == set(re.findall(r"\w+", "".join(notes).partition("columns:")[2]))
    assert lost <= {"id", "chosen", "rejected"}


@pytest.mark.parametrize(
    "columns",
    [
        "prompt=Question,choices,completion=label",
        ["prompt=question", "prompt=choices", "completion = label"],
        {"prompt": ["question", "choices"], "completion": "label"},
    ],
)
def test_columns_are_mapped(columns):
    record = {"question": "Which?", "choices": ["red", "blue"], "Label": 1}
    assert read_message_texts(record, columns=columns) == ["Which?\n\nred\nblue", "1"]
    assert read_message_texts(PAIR, columns=columns) == ["Q", "A"]
    with pytest.raises(moekit.MoekitError, match="output would go unused"):
        read_message_texts(record | {"output": "other"}, columns=columns)


def test_missing_cells_of_a_dataframe_are_empty():
    frame = pd.DataFrame([PAIR | {"input": "x"}, PAIR])
    for data in (frame, frame.convert_dtypes(), frame.to_dict("records")):
        examples = DatasetReader(data).iter_examples(never_rendered)
        assert [conversation.first_user_text for _, conversation in examples] == ["Q\n\nx", "Q"]


def test_pandas_values_and_indexes_are_read():
    frame = pd.DataFrame({"messages": [np.array([USER, ANSWER])]})
    assert read_message_texts(frame.to_dict("records")[0]) == ["Q", "A"]
    assert read_message_texts({"prompt": "Q", "input": pd.NA, "answer": np.int64(4)}) == ["Q", "4"]
    ((_, conversation),) = DatasetReader(pd.DataFrame([PAIR]).set_index("prompt")).iter_examples(
        print
    )
    assert conversation.messages == [USER, ANSWER]


@pytest.mark.parametrize("column", ["split", "data_split", "Set", "partition", "subset"])
def test_any_column_that_assigns_splits_is_obeyed(column):
    rows = [{"prompt": name, "completion": "A", column: name} for name in ("train", "test", "dev")]
    examples = DatasetReader(rows, for_training=True).iter_examples(never_rendered)
    assert [conversation.first_user_text for _, conversation in examples] == ["train"]


def test_text_that_is_taken_for_the_answer_is_reported(capsys):
    assert read_message_texts({"question": "Q", "text": "A"}) == ["Q", "A"]
    assert "its text is learned as the answer" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "method", "expected"),
    [
        ("label text", "iter_examples", "prompt=text,completion=label"),
        ("summary document id", "iter_examples", "prompt=document,completion=summary"),
        ("problem level type solution", "iter_examples", "prompt=problem,completion=solution"),
        ("source target", "iter_examples", "prompt=source,completion=target"),
        ("q,1 a", "iter_examples", "'prompt=q 1,completion=a'"),
        (
            "q rejected_a chosen_a",
            "iter_preference_pairs",
            "prompt=q,chosen=chosen_a,rejected=rejected_a",
        ),
        ("q bad good", "iter_preference_pairs", "prompt=q,chosen=good,rejected=bad"),
        ("q first second", "iter_preference_pairs", None),
    ],
)
def test_a_suggested_mapping_is_the_right_way_round(names, method, expected):
    def read(**options):
        reader = DatasetReader.from_data([{name: name for name in names.split()}], **options)
        return [*getattr(reader, method)(never_rendered)]

    with pytest.raises(moekit.MoekitError, match=f"--columns {expected or 'prompt=NAME'},"):
        read()
    assert not expected or read(columns=expected.strip("'"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "question"}, "Give FIELD=COLUMN"),
        ({"columns": "label=a"}, "one of messages, prompt"),
        ({"columns": "prompt=prompt,pasage"}, "pasage, which no record has"),
        ({"columns": "prompt=a", "ignore_columns": "a"}, "both mapped and ignored"),
        ({"ignore_columns": 5}, "Give their names"),
    ],
)
def test_invalid_column_options_are_refused(talker, options, message):
    with pytest.raises(moekit.MoekitError, match=message):
        moekit.sft([PAIR], model=talker.folder, dry_run=True, **options)


def test_a_messages_field_is_used_if_the_template_writes_it(talker, tmp_path, capsys):
    folder = talker.copy(tmp_path)
    data = [{"messages": [USER | {"name": "Ann"}, ANSWER | {"reasoning_content": "Hmm"}]}]
    with pytest.raises(moekit.MoekitError, match="the field reasoning_content"):
        moekit.sft(data, model=folder, dry_run=True)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.reasoning_content }} {{ m.content }}</s>{% endfor %}"
    )
    (pieces,) = moekit.sft(data, model=folder, dry_run=True)["example"]
    assert pieces[-1]["text"].strip() == "Hmm A</s>"
    assert "unused columns: messages.name" in capsys.readouterr().err


def test_the_suggested_mapping_works_as_flags_and_in_a_recipe(
    talker, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (tmp_path / "a.csv").write_text("id,Ticket text,queue\n1,It leaks,DEFECT\n")
    command = ["sft", "--data", str(tmp_path / "a.csv"), "-m", str(talker.folder), "--dry-run"]
    with pytest.raises(moekit.MoekitError) as refusal:
        app(command, standalone_mode=False)
    flags = shlex.split(re.search(r"--columns '.*'", str(refusal.value))[0])
    app([*command, *flags, "--json"], standalone_mode=False)
    example = json.loads(capsys.readouterr().out)["example"]
    assert "It leaks" in example[0][0]["text"]
    assert example[0][1]["text"] == "DEFECT</s>"
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('data = "a.csv"\n[columns]\nprompt = "Ticket text"\ncompletion = "queue"')
    assert moekit.sft(recipe=recipe, model=talker.folder, dry_run=True)["example"] == example


@pytest.mark.parametrize(
    "command",
    [
        "train --dry-run --data {}",
        "routing --json --max-tokens 20 {}",
        "eval perplexity --max-tokens 20 {}",
        "eval ablations --max-tokens 20 --disabled 1 --experts-per-token 1 {}",
        "convert --max-tokens 20 --out q4 --calibrate {}",
    ],
)
def test_every_command_takes_the_column_options(talker, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    write_jsonl(tmp_path / "a.jsonl", [{"body": LICENSE.read_text()[:900], "reply": SENTENCE}])
    words = [*command.format("a.jsonl").split(), "-m", str(talker.folder), "--columns", "text=body"]
    with pytest.raises(moekit.MoekitError, match="reply would go unused"):
        app(words, standalone_mode=False)
    assert not app([*words, "--ignore-columns", "reply"], standalone_mode=False)
