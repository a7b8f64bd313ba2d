"""Conversation encoding: each answer follows the ids that serving uses, found in linear time."""

import json

import numpy as np
import pytest
from checkpoints import WEATHER
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import PREFERENCE_PAIRS, interrupt

import moekit
from moekit.data.dataset_formats import Conversation
from moekit.text.chat import ChatFormat
from moekit.text.tokenizer import Tokenizer
from moekit.training.conversations import ConversationEncoder, unmask_ids


def template(content="m.content", label="m.role", prompt="assistant:\\n"):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}{{ " + label + " }}:\n{{ " + content
        + " }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>"
        "{% endfor %}{{ eos_token }} {% endfor %}{{ '" + prompt + "' if add_generation_prompt }}"
    )  # fmt: skip


WITHOUT_REASONING = "m.content.split('</think>')[-1]"
TEMPLATES = {
    "appends": template(),
    "drops earlier reasoning": template(f"m.content if loop.last else {WITHOUT_REASONING}"),
    "drops old reasoning": template(f"m.content if loop.revindex < 6 else {WITHOUT_REASONING}"),
    "numbers the turns": template("m.content ~ loop.index"),
    "marks the last question": template(
        label="'ask' if loop.last and m.role == 'user' else m.role"
    ),
    "opens the reasoning": template(prompt="assistant:\\n<think>"),
}
TEXTS = st.lists(
    st.sampled_from(["a", "ing", " b", "\n", "é", "x</think>y"]), min_size=1, max_size=3
)
TOOL_CALL = {"function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}


@st.composite
def conversations(draw):
    def message(role, **more):
        return {"role": role, "content": "".join(draw(TEXTS)) + ".", **more}

    messages = [message("system")] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 9))):
        messages.append(message("user"))
        for _ in range(draw(st.sampled_from([0, 0, 0, 2]))):
            messages += [message("assistant", tool_calls=[TOOL_CALL]), message("tool")]
        messages.append(message("assistant", weight=draw(st.sampled_from([1, 1, 1, 0]))))
    return Conversation(messages, draw(st.sampled_from([(), (WEATHER,)])))


@pytest.fixture(scope="module")
def tokenizers(granite, reasoner):
    return {
        "byte-level": Tokenizer.from_folder(granite),
        "sentencepiece": Tokenizer.from_folder(reasoner.folder),
    }


def make_encoder(tokenizer, source, max_seq_len=10**6, **options):
    tokenizer.config["chat_template"] = source
    chat_format = ChatFormat(tokenizer)
    return chat_format, ConversationEncoder(
        tokenizer, chat_format, {tokenizer.eos_id}, max_seq_len, **options
    )


def get_answer_indices(conversation):
    messages = enumerate(conversation.messages)
    return [i for i, m in messages if m["role"] == "assistant" and m.get("weight", 1)]


def encode_turn_by_turn(encoder, conversation):
    """The quadratic method: encode the whole conversation so far for every answer."""
    sequences = []
    for sequence in (
        encoder.encode_turn(conversation, index) for index in get_answer_indices(conversation)
    ):
        before = sequences[-1] if sequences else []
        if sequences and np.array_equal(unmask_ids(before), unmask_ids(sequence[: len(before)])):
            sequence[: len(before)] = sequences.pop()
        sequences.append(sequence)
    return sequences


def truncate(sequences, max_seq_len):
    """Truncate the sequences, and keep those that still have a label."""
    truncated = (sequence[: max_seq_len + 1] for sequence in sequences)
    return [sequence.tolist() for sequence in truncated if (sequence >= 0).any()]


def record_encoded_sizes(chat_format, monkeypatch):
    """Return a list that gains the number of messages in each call of the chat template."""
    encode = chat_format.encode
    sizes = []

    def recording_encode(messages, *args, **kwargs):
        sizes.append(len(messages))
        return encode(messages, *args, **kwargs)

    monkeypatch.setattr(chat_format, "encode", recording_encode)
    return sizes


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=15)
@given(
    conversations(),
    st.sampled_from(["byte-level", "sentencepiece"]),
    st.sampled_from([10**6, 10**6, 150]),
)
def test_sequences_are_those_of_encoding_turn_by_turn(
    tokenizers, name, conversation, kind, max_seq_len
):
    encoder = make_encoder(tokenizers[kind], TEMPLATES[name], max_seq_len)[1]
    expected = truncate(encode_turn_by_turn(encoder, conversation), max_seq_len)
    assert truncate(encoder.encode(conversation), max_seq_len) == expected


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=10)
@given(conversations(), st.sampled_from(["byte-level", "sentencepiece"]))
def test_each_answer_follows_the_served_prompt(tokenizers, name, conversation, kind):
    tokenizer = tokenizers[kind]
    chat_format, encoder = make_encoder(tokenizer, TEMPLATES[name])
    found = []
    for sequence in encoder.encode(conversation):
        edges = np.flatnonzero(np.diff(sequence >= 0, append=False)) + 1
        for start, stop in edges.reshape(-1, 2):
            answer = b"".join(map(tokenizer.token_bytes, sequence[start:stop].tolist())).decode()
            found.append((unmask_ids(sequence[:start]).tolist(), answer))
    for index, (prompt, answer) in zip(get_answer_indices(conversation), found, strict=True):
        content = conversation.messages[index]["content"]
        closing = "</think>" if name == "opens the reasoning" and "</think>" not in content else ""
        assert prompt == chat_format.encode(conversation.messages[:index], conversation.tools)
        # SentencePiece puts a space after an added token.
        assert answer.replace("</think> y", "</think>y").startswith(closing + content)
        assert answer.endswith(tokenizer.get_special_token("eos_token"))


@pytest.mark.parametrize(
    ("name", "max_seq_len", "role"),
    [("appends", 10**6, "user"), ("appends", 10**6, "tool"), ("opens the reasoning", 200, "tool")],
)
def test_work_is_linear_in_the_turns(tokenizers, monkeypatch, name, max_seq_len, role):
    chat_format, encoder = make_encoder(tokenizers["byte-level"], TEMPLATES[name], max_seq_len)
    sizes = record_encoded_sizes(chat_format, monkeypatch)
    exchange = [{"role": "assistant", "content": "A"}, {"role": role, "content": "Q"}]
    encoder.encode(Conversation([{"role": "user", "content": "Q"}, *exchange * 200]))
    assert sum(sizes) < 20 * 200  # Encoding turn by turn would take 400 for each answer.


def test_work_is_linear_where_each_first_answer_is_not_learned(tokenizers, monkeypatch):
    chat_format, encoder = make_encoder(
        tokenizers["byte-level"], TEMPLATES["appends"], max_seq_len=200
    )
    sizes = record_encoded_sizes(chat_format, monkeypatch)
    exchange = [
        {"role": role, "content": "A"} for role in ("user", "assistant", "tool", "assistant")
    ]
    exchange[1]["weight"] = 0
    encoder.encode(Conversation(exchange * 100))
    assert sum(sizes) < 4 * 100


def test_a_run_without_exact_prompts_resumes(talker, tmp_path, monkeypatch):
    data = [{"prompt": "walk", "completion": "ing"}, *PREFERENCE_PAIRS[:3]]
    options = {"model": talker.folder, "raw": True, "batch_size": 2}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "moekit.training.plan.ConversationEncoder",
            lambda *given: ConversationEncoder(*given[:4], False),
        )
        moekit.sft(data, tmp_path, callbacks=[interrupt], **options)
    with pytest.raises(moekit.MoekitError, match="other data"):
        moekit.sft(data, tmp_path, **options)
    run = json.loads((tmp_path / "run.json").read_text())
    del run["identity"]["exact_prompts"]
    (tmp_path / "run.json").write_text(json.dumps(run))
    assert moekit.sft(data, tmp_path, **options)["step"] == 2
