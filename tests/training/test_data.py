"""Files and layouts as people have them, and which tokens are learned."""

import csv
import gzip
import io
import json
import shutil
from datetime import datetime

import pytest
from checkpoints import SENTENCEPIECE, WEATHER, Small
from hypothesis import given
from hypothesis import strategies as st
from runs import LICENSE, NEW, SUMS, write_lines

import moekit
from moekit.text import layouts
from moekit.text.chat import ChatFormat
from moekit.text.records import Record, read_records
from moekit.text.tokenizer import Tokenizer
from moekit.training.data import Corpus, Examples
from moekit.training.encoding import Encoder, unmarked

ROWS = [
    {"prompt": 'Say "a;b", twice', "completion": "ä,b\n\nä,b"},
    {"prompt": "1", "completion": "2"},
]
USER, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
REFUSAL = {"role": "assistant", "content": "No"}


def table(rows, separator=",", above="", header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(
        [header, *((r["prompt"], r["completion"]) for r in rows)]
    )
    return above + text.getvalue()


def fields_in(path):
    return [record.fields for record in read_records(path, layouts.known_names)]


def encoder_of(folder, context=2048):
    tokenizer = Tokenizer.from_folder(folder)
    return tokenizer, Encoder(tokenizer, ChatFormat(tokenizer), {tokenizer.eos_id}, context)


def learned(folder, **fields):
    """For each sequence, the text that is learned."""
    tokenizer, encoder = encoder_of(folder)
    ((_, example),) = encoder.answers(Record("", fields))
    return [b"".join(map(tokenizer.token_bytes, s[s >= 0].tolist())).decode() for s in example]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(ROWS)),
        ("a.JSON", "\ufeff\n" + json.dumps(ROWS, indent=2, ensure_ascii=False)),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.json", "\r\n\r\n".join(map(json.dumps, ROWS))),
        ("a.jsonl", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
        ("a.jsonl.gz", "\n".join(json.dumps(row | {"system": None}) for row in ROWS)),
        ("a.csv", table(ROWS)),
        ("a.csv", "\ufeff" + table(ROWS, ";", header=(" Prompt", "COMPLETION")) + ";\r\n\r\n"),
        ("a.csv", table(ROWS, above="Text\n,\nMade in May, by us\n")),
        ("a.tsv", table(ROWS, "\t")),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    data = text.encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert fields_in(tmp_path / name) == fields_in(tmp_path) == ROWS


def test_parquet_a_frame_and_a_hub_id(tmp_path, monkeypatch):
    import datasets

    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "a.parquet")
    assert fields_in(tmp_path / "a.parquet") == ROWS
    assert fields_in(datasets.Dataset.from_list(ROWS).to_pandas()) == ROWS
    asked = []
    monkeypatch.setattr(datasets, "load_dataset", lambda *a, **k: asked.append((a, k)) or ROWS)
    assert fields_in("owner/name/english:test") == ROWS
    assert asked == [(("owner/name", "english"), {"split": "test", "streaming": True})]


@given(
    st.lists(
        st.fixed_dictionaries(
            {"prompt": st.text('a",;\n\t', min_size=1), "completion": st.just("b")}
        )
    ),
    st.sampled_from(",;\t|"),
)
def test_any_cells_come_back(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    path.write_text(table(rows, separator), newline="")
    assert fields_in(path) == rows


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [USER, ANSWER]},
        {"messages": json.dumps([USER, ANSWER])},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "GPT", "value": "A"}]},
        {"instruction": "Q", "input": "", "output": "A"},
        {"instruction": "Q", "context": "", "response": "A", "category": "qa"},
        {"prompt": "Q", "completion": "A"},
        {"prompt": [USER], "completion": [ANSWER]},
        {"prompt": "Q", "messages": [USER, ANSWER], "chosen": [USER, ANSWER]},
        {"prompt": "Q", "messages": [USER, ANSWER], "response": "A"},
        {"question": "Q", "answer": "A"},
        {"messages": [USER, ANSWER], "answer": "Only the result"},
        {"instruction": "Q", "prompt": "### Instruction: Q", "output": "A"},
        {"prompt": "Q", "text": "A"},
    ],
)
def test_layouts_of_conversations(fields):
    assert layouts.dialogue_of(fields).messages == [USER, ANSWER]


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "No"},
        {"instruction": "Q", "input": "", "output": "Other", "chosen": "A", "rejected": "No"},
        {"prompt": [USER], "chosen": [ANSWER], "rejected": [REFUSAL]},
        {"prompt": "Q", "chosen": [USER, ANSWER], "rejected": [USER, REFUSAL]},
        {"messages": [USER, ANSWER], "chosen": "A", "rejected": "No"},
        {"conversations": [USER], "chosen": {"from": "gpt", "value": "A"}, "rejected": REFUSAL},
        {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: No"},
    ],
)
def test_layouts_of_preferences(fields):
    assert layouts.preference_of(fields) == (([USER, ANSWER], (), 1), ([USER, REFUSAL], (), 1))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": }\n', r"a.jsonl, line 3 is not JSON"),
        ("a.json", '[\n{"text": "a"},\n{"title": "b"}\n]', r"a.json, line 3: Its fields are title"),
        ("a.json", '[{"text": "a"}', "middle of its list"),
        ("a.jsonl", '{"messages": [{"role": "usr", "content": "a"}]}', "line 1: .* role is 'usr'"),
        ("a.jsonl", '{"prompt": "a", "completion": {"b": 1}}', "line 1: Its completion is"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "a.csv, line 4 is malformed"),
        ("a.json", json.dumps([USER, ANSWER]), "line 1: It is a single message"),
        ("a.csv", "a,b\n1,2\n", "no header"),
        ("a.txt", "\udcff", "not UTF-8"),
        ("a.jsonl", '{"prompt": "a", "completion": " "}', "nothing to train on; 1 skipped"),
    ],
)
def test_a_bad_record_is_named_before_anything_is_written(talker, tmp_path, name, text, message):
    (tmp_path / name).write_text(text, errors="surrogateescape")
    with pytest.raises(moekit.MoekitError, match=message):
        moekit.sft(tmp_path / name, tmp_path / "out", model=talker.folder)
    assert not (tmp_path / "out").exists()


def test_no_prompt_is_lost_and_json_stays_text():
    for completion in (
        '{"from": "Paris", "to": "Rome"}',
        json.dumps(ANSWER),
        '[{"role": "admin"}]',
    ):
        fields = {"instruction": "Do", "question": "What?", "completion": completion}
        assert [m["content"] for m in layouts.dialogue_of(fields).messages] == [
            "Do\n\nWhat?",
            completion,
        ]


def test_a_folder_gives_only_its_data(tmp_path):
    write_lines(tmp_path / "train.jsonl", ROWS)
    (tmp_path / "README.md").write_text("About")
    moekit.train(tmp_path, tmp_path / "out", steps=1, **NEW)
    assert fields_in(tmp_path) == ROWS
    write_lines(tmp_path / "test.jsonl", ROWS)
    with pytest.raises(moekit.MoekitError, match="both training and test"):
        fields_in(tmp_path)
    with pytest.raises(moekit.MoekitError, match="There is no file"):
        fields_in("Some text. " * 99)


def test_granite_learns_its_calls_and_its_end_but_no_spelled_token(granite):
    call = json.dumps({"name": "get_weather", "arguments": {"city": "Oslo"}})
    spoken = [
        ("human", "Rain?"),
        ("function_call", call),
        ("observation", "No"),
        ("gpt", "<|end_of_text|>"),
    ]
    turns = [{"from": speaker, "value": text} for speaker, text in spoken]
    fields = {"conversations": turns, "tools": json.dumps([WEATHER["function"]])}
    assert learned(granite, **fields) == [f"<|tool_call|>[{call}]" + "<|end_of_text|>" * 3]
    ((_, (sequence,)),) = encoder_of(granite)[1].answers(Record("", fields))
    assert (sequence == 0).sum() == 2


def test_mixtral_is_tuned_on_mistrals_own_ids(tmp_path):
    shutil.copy(SENTENCEPIECE / "tokenizer.model.v1", tmp_path / "tokenizer.model")
    tokenizer = Tokenizer.from_folder(tmp_path)
    messages = [USER | {"content": "a"}, ANSWER | {"content": "b"}] * 2
    encoder = Encoder(tokenizer, ChatFormat(tokenizer, True), {2}, 99)
    ((_, (sequence,)),) = encoder.answers(Record("", {"messages": messages}))
    turn = [733, 16289, 28793, 264, 733, 28748, 16289, 28793, 287, 2]
    assert unmarked(sequence).tolist() == [1, *turn, *turn]
    assert sequence[sequence >= 0].tolist() == [287, 2, 287, 2]


def test_a_template_that_rewrites_earlier_turns(talker, tmp_path):
    folder = talker.copy(tmp_path)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:\n{{ m.content if loop.last else m.content[-1] }}</s>"
        "{% endfor %}{{ 'assistant:\n' if add_generation_prompt }}"
    )
    answers = [ANSWER | {"content": text} for text in ("Hmm. A", "Well. B")]
    messages = [USER, answers[0], USER, answers[1], USER]
    assert learned(folder, messages=messages) == ["Hmm. A</s>", "Well. B</s>"]
    messages[1] |= {"weight": 0}
    assert learned(folder, messages=messages) == ["Well. B</s>"]


def test_a_date_is_kept_for_the_run(granite):
    tokenizer = Tokenizer.from_folder(granite)
    ids = ChatFormat(tokenizer, now=datetime(2001, 2, 3)).encode([USER])
    assert "February 03, 2001" in tokenizer.decode(ids)


def test_what_is_skipped_or_cut_is_counted(talker, tmp_path, capsys):
    long = "word " * 99
    sides = [("a", "b"), ("a", long), (long, "b"), ("a", ""), (" ", "b")]
    data = write_lines(
        tmp_path / "a.jsonl", [{"system": "Hi", "prompt": p, "completion": c} for p, c in sides]
    )
    plan = moekit.sft(data, model=talker.folder, context=40, dry_run=True)
    said = capsys.readouterr().err
    assert plan["examples"] == 2
    assert all(f"; 1 {what}" in said for what in ("truncated", "skipped as the"))
    assert all(f"; 1 skipped for having no {what}" in said for what in ("answer", "prompt"))


def test_a_shared_opening_stays_on_one_side(talker):
    records = [{"prompt": f"Q{n % 30}", "completion": f"A{n}"} for n in range(90)]
    examples = Examples("sft", encoder_of(talker.folder)[1], [Corpus(records)], [], 0.2, 0)
    held, kept = examples.held_out, examples.indices(0, examples.per_epoch)
    assert (len(held), sorted([*held, *kept])) == (18, list(range(90)))
    assert not {index % 30 for index in held} & {index % 30 for index in kept}


def test_a_long_text_is_the_same_in_pieces(talker, monkeypatch):
    def tokens():
        encoder = encoder_of(talker.folder, 100)[1]
        examples = Examples("train", encoder, [Corpus(LICENSE)], [], 0, 0)
        return [t for i in range(examples.per_epoch) for t in examples[i][0][1:].tolist()]

    whole = tokens()
    monkeypatch.setattr("moekit.text.records.PIECE_CHARACTERS", 500)
    assert tokens() == whole == [*encoder_of(talker.folder)[0].encode(LICENSE.read_text()), 2]


def test_a_mixture_takes_each_corpus_as_often_as_asked(tmp_path):
    copy = shutil.copy(LICENSE, tmp_path / "again.txt")
    plan = moekit.train([LICENSE, f"{copy}=3"], dry_run=True, held_out=0, **NEW)
    assert [each["share"] for each in plan["mixture"]] == pytest.approx([0.25, 0.75])


def test_a_base_model_gets_a_template_that_it_keeps(tmp_path):
    base = Small(tmp_path / "base", "llama", vocab_size=32000)
    shutil.copy(SENTENCEPIECE / "tokenizer.model.v1", base.folder / "tokenizer.model")
    moekit.sft(SUMS, tmp_path / "out", model=base.folder, steps=1)
    prompts = moekit.load(tmp_path / "out").prompts
    assert prompts.tokenizer.decode(prompts.conversation([USER])) == "<s> User: Q\n\nAssistant:"
    (pieces,) = moekit.sft(SUMS[:1], model=base.folder, raw=True, dry_run=True)["example"]
    assert [piece["text"] for piece in pieces] == ["<s> What is 0 and 0?", "It is 0.</s>"]
