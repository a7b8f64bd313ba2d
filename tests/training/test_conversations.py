"""Each answer is trained after the very ids that it would be served with, in linear time."""

import json

import numpy as np
import pytest
from checkpoints import WEATHER
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import SUMS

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


THOUGHTLESS = "m.content.split('</think>')[-1]"
TEMPLATES = {
    "appends": template(),
    "drops earlier thoughts": template(f"m.content if loop.last else {THOUGHTLESS}"),
    "drops old thoughts": template(f"m.content if loop.revindex < 6 else {THOUGHTLESS}"),
    "numbers the turns": template("m.content ~ loop.index"),
    "marks the last question": template(
        label="'ask' if loop.last and m.role == 'user' else m.role"
    ),
    "opens a thought": template(prompt="assistant:\\n<think>"),
}
TEXTS = st.lists(
    st.sampled_from(["a", "ing", " b", "\n", "é", "x</think>y"]), min_size=1, max_size=3
)
CALL = {"function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}


@st.composite
def dialogues(draw):
    def message(role, **more):
        return {"role": role, "content": "".join(draw(TEXTS)) + ".", **more}

    messages = [message("system")] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 9))):
        messages.append(message("user"))
        for _ in range(draw(st.sampled_from([0, 0, 0, 2]))):
            messages += [message("assistant", tool_calls=[CALL]), message("tool")]
        messages.append(message("assistant", weight=draw(st.sampled_from([1, 1, 1, 0]))))
    return Conversation(messages, draw(st.sampled_from([(), (WEATHER,)])))


@pytest.fixture(scope="module")
def tokenizers(granite, reasoner):
    return {
        "bytes": Tokenizer.from_folder(granite),
        "pieces": Tokenizer.from_folder(reasoner.folder),
    }


def encoder_with(tokenizer, source, context=10**6, **options):
    tokenizer.config["chat_template"] = source
    chat = ChatFormat(tokenizer)
    return chat, ConversationEncoder(tokenizer, chat, {tokenizer.eos_id}, context, **options)


def answers_of(dialogue):
    messages = enumerate(dialogue.messages)
    return [i for i, m in messages if m["role"] == "assistant" and m.get("weight", 1)]


def turn_by_turn(encoder, dialogue):
    """The quadratic method: encode the whole conversation so far for every answer."""
    sequences = []
    for sequence in (encoder.encode_turn(dialogue, index) for index in answers_of(dialogue)):
        before = sequences[-1] if sequences else []
        if sequences and np.array_equal(unmask_ids(before), unmask_ids(sequence[: len(before)])):
            sequence[: len(before)] = sequences.pop()
        sequences.append(sequence)
    return sequences


def learnable(sequences, context):
    cut = (sequence[: context + 1] for sequence in sequences)
    return [sequence.tolist() for sequence in cut if (sequence >= 0).any()]


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=15)
@given(dialogues(), st.sampled_from(["bytes", "pieces"]), st.sampled_from([10**6, 10**6, 150]))
def test_sequences_are_those_of_encoding_turn_by_turn(tokenizers, name, dialogue, kind, context):
    encoder = encoder_with(tokenizers[kind], TEMPLATES[name], context)[1]
    expected = learnable(turn_by_turn(encoder, dialogue), context)
    assert learnable(encoder.encode(dialogue), context) == expected


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=10)
@given(dialogues(), st.sampled_from(["bytes", "pieces"]))
def test_each_answer_follows_the_served_prompt(tokenizers, name, dialogue, kind):
    tokenizer = tokenizers[kind]
    chat, encoder = encoder_with(tokenizer, TEMPLATES[name])
    found = []
    for sequence in encoder.encode(dialogue):
        edges = np.flatnonzero(np.diff(sequence >= 0, append=False)) + 1
        for start, stop in edges.reshape(-1, 2):
            answer = b"".join(map(tokenizer.token_bytes, sequence[start:stop].tolist())).decode()
            found.append((unmask_ids(sequence[:start]).tolist(), answer))
    for index, (prompt, answer) in zip(answers_of(dialogue), found, strict=True):
        content = dialogue.messages[index]["content"]
        closing = "</think>" if name == "opens a thought" and "</think>" not in content else ""
        assert prompt == chat.encode(dialogue.messages[:index], dialogue.tools)
        # SentencePiece puts a space after an added token.
        assert answer.replace("</think> y", "</think>y").startswith(closing + content)
        assert answer.endswith(tokenizer.get_special_token("eos_token"))


@pytest.mark.parametrize(
    ("name", "context", "role"),
    [("appends", 10**6, "user"), ("appends", 10**6, "tool"), ("opens a thought", 200, "tool")],
)
def test_work_is_linear_in_the_turns(tokenizers, monkeypatch, name, context, role):
    chat, encoder = encoder_with(tokenizers["bytes"], TEMPLATES[name], context)
    encode, sizes = chat.encode, []
    monkeypatch.setattr(
        chat, "encode", lambda m, *a, **k: sizes.append(len(m)) or encode(m, *a, **k)
    )
    exchange = [{"role": "assistant", "content": "A"}, {"role": role, "content": "Q"}]
    encoder.encode(Conversation([{"role": "user", "content": "Q"}, *exchange * 200]))
    assert sum(sizes) < 20 * 200  # turn by turn, it is 400 for each


def test_work_is_linear_where_each_first_answer_is_not_learned(tokenizers, monkeypatch):
    chat, encoder = encoder_with(tokenizers["bytes"], TEMPLATES["appends"], context=200)
    encode, sizes = chat.encode, []
    monkeypatch.setattr(
        chat, "encode", lambda m, *a, **k: sizes.append(len(m)) or encode(m, *a, **k)
    )
    exchange = [
        {"role": role, "content": "A"} for role in ("user", "assistant", "tool", "assistant")
    ]
    exchange[1]["weight"] = 0
    encoder.encode(Conversation(exchange * 100))
    assert sum(sizes) < 4 * 100


def test_a_run_from_before_exact_prompts_resumes(talker, tmp_path, monkeypatch):
    def stop(metrics):
        raise KeyboardInterrupt

    data = [{"prompt": "walk", "completion": "ing"}, *SUMS[:3]]
    options = {"model": talker.folder, "raw": True, "batch_size": 2}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "moekit.training.plan.ConversationEncoder",
            lambda *given: ConversationEncoder(*given[:4], False),
        )
        moekit.sft(data, tmp_path, callbacks=[stop], **options)
    with pytest.raises(moekit.MoekitError, match="other data"):
        moekit.sft(data, tmp_path, **options)
    run = json.loads((tmp_path / "run.json").read_text())
    del run["identity"]["exact_prompts"]
    (tmp_path / "run.json").write_text(json.dumps(run))
    assert moekit.sft(data, tmp_path, **options)["step"] == 2
