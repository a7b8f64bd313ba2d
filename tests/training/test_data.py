"""Training data: dataset formats, loss masking, the eval_indices-out split and mixtures."""

import json
import shutil
from datetime import datetime
from pathlib import Path

import pytest
from checkpoints import WEATHER, SmallModel, mistral_tokenizer
from hypothesis import given
from hypothesis import strategies as st
from runs import LICENSE, PREFERENCE_PAIRS, TINY_MODEL_OPTIONS, write_jsonl

import moekit
from moekit.data.reader import DatasetReader
from moekit.text.chat import ChatFormat
from moekit.text.tokenizer import Tokenizer, encode_in_chunks
from moekit.training import token_store
from moekit.training.conversations import ConversationEncoder, unmask_ids
from moekit.training.dataset import Corpus, TrainingDataset
from moekit.training.encoding import ExampleEncoder

USER = {"role": "user", "content": "Q"}
ANSWER = {"role": "assistant", "content": "A"}
REFUSAL = {"role": "assistant", "content": "No"}


def make_encoder(folder, max_seq_len=2048):
    tokenizer = Tokenizer.from_folder(folder)
    encoder = ConversationEncoder(tokenizer, ChatFormat(tokenizer), {tokenizer.eos_id}, max_seq_len)
    return tokenizer, ExampleEncoder(encoder)


def parse_conversation(fields):
    ((_, conversation),) = DatasetReader([fields]).iter_examples(lambda *_: True)
    return conversation


def get_learned_texts(folder, **fields):
    """Return the text of each sequence that is not masked from the loss."""
    tokenizer, encoder = make_encoder(folder)
    (example,) = encoder.encode_sft(parse_conversation(fields))
    return [b"".join(map(tokenizer.token_bytes, s[s >= 0].tolist())).decode() for s in example]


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
        {"instruction": "Q", "prompt": "Q", "output": "A", "text": "### Q ### A"},
        {"instruction": "Q", "input": float("nan"), "output": "A"},
        {"messages": None, "prompt": "Q", "completion": "A", "text": None},
        {"prompt": "Q", "text": "A"},
    ],
)
def test_conversation_formats(fields):
    assert parse_conversation(fields).messages == [USER, ANSWER]


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "No"},
        {"instruction": "Q", "input": "", "output": "No", "chosen": "A", "rejected": "No"},
        {"prompt": [USER], "chosen": [ANSWER], "rejected": [REFUSAL]},
        {"prompt": "Q", "chosen": [USER, ANSWER], "rejected": [USER, REFUSAL]},
        {"messages": [USER, ANSWER], "chosen": "A", "rejected": "No"},
        {"conversations": [USER], "chosen": {"from": "gpt", "value": "A"}, "rejected": REFUSAL},
        {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: No"},
    ],
)
def test_preference_formats(fields):
    ((_, sides),) = DatasetReader([fields]).iter_preference_pairs(lambda *_: True)
    assert sides == [([USER, ANSWER], (), 1), ([USER, REFUSAL], (), 1)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": }\n', r"a.jsonl, line 3 is not JSON"),
        (
            "a.json",
            '[\n{"text": "a"},\n{"title": "b"}\n]',
            r"a.json, line 3: Its columns are title",
        ),
        ("a.json", '[{"text": "a"}', "middle of its list"),
        ("a.jsonl", '{"messages": [{"role": "usr", "content": "a"}]}', "line 1: .* role is 'usr'"),
        ("a.jsonl", '{"prompt": "a", "completion": {"b": 1}}', "line 1: Its completion is"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "a.csv, line 4 is malformed"),
        ("a.json", json.dumps([USER, ANSWER]), "line 1: It is a single message"),
        ("a.csv", "a,b\n1,2\n", "columns are a, b, .* --columns prompt=a,completion=b"),
        ("a.jsonl", '{"text": ' + "[" * 20000 + "]" * 20000 + "}", "line 1"),
        ("a.jsonl", '{"text": "a", "b": ' + "[" * 990 + "]" * 990 + "}", "line 1"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "'text' has two values"),
        ("a.jsonl", '{"text": "a", "Text": "b"}', "two columns named text"),
        ("a.jsonl", json.dumps({"messages": [USER, ANSWER | {"weight": 0.5}]}), "0 or 1"),
        ("a.tsv", 'prompt\tcompletion\na\t"b\nc\td\ne\t5"\n', "line 2 .* joins 3 lines"),
        ("a.csv", f'prompt,completion\nQ,"{[ANSWER]}"', "as Python prints them"),
        ("a.txt", "\udcff", "not UTF-8"),
        ("a.jsonl", '{"prompt": "a", "completion": " "}', "nothing to train on; 1 skipped"),
    ],
    ids=lambda value: value[:30],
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
        contents = [message["content"] for message in parse_conversation(fields).messages]
        assert contents == ["Do\n\nWhat?", completion]


def test_granite_learns_tool_calls_and_eos_but_no_special_token_from_text(granite):
    call = json.dumps({"name": "get_weather", "arguments": {"city": "Oslo"}})
    transcript = [
        ("human", "Rain?"),
        ("function_call", call),
        ("observation", "No"),
        ("gpt", "<|end_of_text|>"),
    ]
    turns = [{"from": speaker, "value": text} for speaker, text in transcript]
    fields = {"conversations": turns, "tools": json.dumps([WEATHER["function"]])}
    assert get_learned_texts(granite, **fields) == [
        f"<|tool_call|>[{call}]" + "<|end_of_text|>" * 3
    ]
    ((sequence,),) = make_encoder(granite)[1].encode_sft(parse_conversation(fields))
    assert (sequence == 0).sum() == 2


def test_mixtral_is_tuned_on_mistrals_own_ids(tmp_path):
    shutil.copy(mistral_tokenizer("tokenizer.model.v1"), tmp_path / "tokenizer.model")
    tokenizer = Tokenizer.from_folder(tmp_path)
    messages = [USER | {"content": "a"}, ANSWER | {"content": "b"}] * 2
    encoder = ExampleEncoder(ConversationEncoder(tokenizer, ChatFormat(tokenizer, True), {2}, 99))
    ((sequence,),) = encoder.encode_sft(parse_conversation({"messages": messages}))
    turn = [733, 16289, 28793, 264, 733, 28748, 16289, 28793, 287, 2]
    assert unmask_ids(sequence).tolist() == [1, *turn, *turn]
    assert sequence[sequence >= 0].tolist() == [287, 2, 287, 2]


def test_a_template_that_rewrites_earlier_turns(talker, tmp_path):
    folder = talker.copy(tmp_path)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:\n{{ m.content if loop.last else m.content[-1] }}</s>"
        "{% endfor %}{{ 'assistant:\n' if add_generation_prompt }}"
    )
    answers = [ANSWER | {"content": text} for text in ("Hmm. A", "Well. B")]
    messages = [USER, answers[0], USER, answers[1], USER]
    assert get_learned_texts(folder, messages=messages) == ["Hmm. A</s>", "Well. B</s>"]
    messages[1] |= {"weight": 0}
    assert get_learned_texts(folder, messages=messages) == ["Well. B</s>"]


def test_a_date_is_kept_for_the_run(granite):
    tokenizer = Tokenizer.from_folder(granite)
    ids = ChatFormat(tokenizer, now=datetime(2001, 2, 3)).encode([USER])
    assert "February 03, 2001" in tokenizer.decode(ids)


def test_skipped_and_truncated_examples_are_counted(talker, tmp_path, capsys):
    long = "word " * 99
    sides = [("a", "b"), ("a", long), (long, "b"), ("a", ""), (" ", "b")]
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"system": "Hi", "prompt": p, "completion": c} for p, c in sides]
    )
    plan = moekit.sft(data, model=talker.folder, context=40, dry_run=True)
    stderr = capsys.readouterr().err
    assert plan["examples"] == 2
    assert all(f"; 1 {what}" in stderr for what in ("truncated", "skipped as the"))
    assert all(f"; 1 skipped for having no {what}" in stderr for what in ("answer", "prompt"))


def test_examples_with_the_same_prompt_stay_on_one_side_of_the_split(talker):
    records = [{"prompt": f"Q{n % 30}", "completion": f"A{n}"} for n in range(90)]
    dataset = TrainingDataset("sft", make_encoder(talker.folder)[1], [Corpus(records)], [], 0.2, 0)
    eval_indices = dataset.eval_indices
    train_indices = dataset.get_shuffled_indices(0, dataset.examples_per_epoch)
    assert len(eval_indices) == 18
    assert sorted([*eval_indices, *train_indices]) == list(range(90))
    assert not {index % 30 for index in eval_indices} & {index % 30 for index in train_indices}


def test_a_long_text_has_the_same_ids_when_read_in_chunks(talker, monkeypatch):
    def tokens():
        encoder = make_encoder(talker.folder, 100)[1]
        dataset = TrainingDataset("train", encoder, [Corpus(LICENSE)], [], 0, 0)
        return [t for i in range(dataset.examples_per_epoch) for t in dataset[i][0][1:].tolist()]

    whole = tokens()
    monkeypatch.setattr("moekit.data.file_formats.TEXT_CHUNK_CHARS", 500)
    assert tokens() == whole == [*make_encoder(talker.folder)[0].encode(LICENSE.read_text()), 2]


@pytest.fixture(scope="module", params=["talker", "granite"])
def tokenizer(request):
    model = request.getfixturevalue(request.param)
    return Tokenizer.from_folder(getattr(model, "folder", model))


PARTS = [
    "word",
    "ing",
    " ",
    "  ",
    "\n",
    "'s",
    "123",
    "東京。",
    "e\u0301",
    "</s>",
    "<|end_of_text|>",
]


@given(st.lists(st.sampled_from(PARTS), min_size=30, max_size=200).map("".join))
def test_a_text_has_the_same_ids_however_it_is_cut(tokenizer, text):
    whole = tokenizer.encode_with_special_tokens(text), tokenizer.encode(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("moekit.text.tokenizer.ENCODE_CHUNK_CHARS", 9)
        assert (tokenizer.encode_with_special_tokens(text), tokenizer.encode(text)) == whole


@pytest.mark.parametrize("unit", ["Some words. ", "x", "7"])
def test_a_long_text_is_never_tokenized_at_once(unit):
    text = unit * (500_000 // len(unit))
    sizes = []
    ids = encode_in_chunks(lambda piece: sizes.append(len(piece)) or [*piece], text)
    assert ids == [*text]
    assert max(sizes) < 140_000
    assert sum(sizes) < 1.02 * len(text)


def test_a_long_record_is_hashed_once(talker, monkeypatch):
    hashed = []
    monkeypatch.setattr(token_store, "_hash_group_key", lambda key: hashed.append(key) or 0)
    corpus = Corpus([{"text": LICENSE.read_text()}])
    dataset = TrainingDataset("sft", make_encoder(talker.folder, 32)[1], [corpus], [], 0, 0)
    assert dataset.examples_per_epoch > 50
    assert len(hashed) == 1


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_cache_disk_is_named(talker, monkeypatch):
    monkeypatch.setattr(
        "tempfile.TemporaryFile",
        lambda buffering, dir: Path("/dev/full").open("wb", buffering),  # noqa: SIM115
    )
    with pytest.raises(moekit.MoekitError, match=r"No space left.* MOEKIT_CACHE"):
        moekit.sft(PREFERENCE_PAIRS, model=talker.folder, dry_run=True)


def test_a_recipes_paths(talker, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    write_jsonl(tmp_path / "home/a.jsonl", PREFERENCE_PAIRS[:4])
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('data = "~/a.jsonl"\nout = "~/tuned"')
    assert moekit.sft(recipe=recipe, model=talker.folder)["out"] == str(tmp_path / "home/tuned")
    for text in ('data = "~/a.jsonl"\nout = 5', 'data = 5\nout = "new"'):
        recipe.write_text(text)
        with pytest.raises(moekit.MoekitError, match=r"is 5\. Give"):
            moekit.sft(recipe=recipe, model=talker.folder)


def test_a_mixture_takes_each_corpus_as_often_as_asked(tmp_path):
    copy = shutil.copy(LICENSE, tmp_path / "again.txt")
    plan = moekit.train([LICENSE, f"{copy}=3"], dry_run=True, held_out=0, **TINY_MODEL_OPTIONS)
    assert [each["share"] for each in plan["mixture"]] == pytest.approx([0.25, 0.75])


def test_a_base_model_gets_a_template_that_it_keeps(tmp_path):
    base = SmallModel(tmp_path / "base", "llama", vocab_size=32000)
    shutil.copy(mistral_tokenizer("tokenizer.model.v1"), base.folder / "tokenizer.model")
    moekit.sft(PREFERENCE_PAIRS, tmp_path / "out", model=base.folder, steps=1)
    inputs = moekit.load(tmp_path / "out").input_processor
    assert inputs.tokenizer.decode(inputs.encode_chat([USER])) == "<s> User: Q\n\nAssistant:"
    (pieces,) = moekit.sft(PREFERENCE_PAIRS[:1], model=base.folder, raw=True, dry_run=True)[
        "example"
    ]
    assert [piece["text"] for piece in pieces] == ["<s> What is 0 and 0?", "It is 0.</s>"]
