"""EOS tokens, and the tokenizer files that a model with an adapter uses."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from moekit.checkpoint.export import copy_tokenizer_files
from moekit.checkpoint.gguf import vocab
from moekit.checkpoint.source import CheckpointSource
from moekit.text.tokenizer import load_eos_ids

EOS, START, END = 256, 257, 258


def write_tokenizer(folder, end, template="", is_special=True, words=()):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<stop>", "<start>", end, *words, "ab"]
    ids = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(ids, [("a", "b")]))  # GGUF needs at least one merge
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<stop>", "<start>"])
    (backend.add_special_tokens if is_special else backend.add_tokens)([end])
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<stop>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return CheckpointSource(folder.name, folder)


def template_with(ending):
    return "{% for m in messages %}<start>{{ m.role }}: {{ m.content }}" + ending + "{% endfor %}"


@pytest.mark.parametrize(
    ("end", "template", "is_special", "expected"),
    [
        ("<|eot_id|>", "", True, {EOS, END}),
        ("<end_of_turn>", "", False, {EOS, END}),
        ("<|end|>", "", True, {EOS, END}),
        ("</s>", "", True, {EOS, END}),
        ("<over>", template_with(" <over>\n"), True, {EOS, END}),
        ("<over>", [{"name": "default", "template": template_with("<over>")}], True, {EOS, END}),
        ("<over>", template_with("{{ eos_token }}<over>"), True, {EOS}),
        ("<over>", template_with("\n"), True, {EOS}),
        ("<over>", template_with("<over>"), False, {EOS}),
        ("<over>", "{{ raise_exception('No') }}", True, {EOS}),
    ],
)
def test_folders_and_gguf_have_the_same_eos_ids(tmp_path, end, template, is_special, expected):
    words = [] if end == "</s>" else ["</s>"]  # as ordinary text
    tokenizer = write_tokenizer(tmp_path, end, template, is_special, words).load_tokenizer()
    assert load_eos_ids(tmp_path, tokenizer) == expected
    assert expected.isdisjoint(tokenizer.encode(f"A user's {end}"))

    metadata = vocab.to_gguf_metadata(tokenizer, {EOS}, tokenizer.vocab_size)
    del metadata[vocab.HF_TOKENIZER_KEY]  # which other writers leave out
    for name, text in vocab.to_tokenizer_files(metadata, "model.gguf").items():
        (tmp_path / name).write_text(text)
    assert load_eos_ids(tmp_path, CheckpointSource("gguf", tmp_path).load_tokenizer()) == expected


def test_harmony_continues_after_its_reasoning(tmp_path):
    """`<|end|>` closes the analysis channel, and the final answer is yet to come."""
    source = write_tokenizer(tmp_path, "<|end|>", words=["<|return|>", "<|call|>"])
    tokenizer = source.load_tokenizer()
    expected = {EOS, END + 1, END + 2}
    assert load_eos_ids(tmp_path, tokenizer) == expected
    metadata = vocab.to_gguf_metadata(tokenizer, {EOS}, tokenizer.vocab_size)
    assert {*vocab.get_eos_ids(metadata)} == expected


def test_a_new_generation_config_keeps_the_tokens_that_the_config_states(tmp_path):
    """Once that file exists, transformers no longer takes them from `config.json`."""
    source = write_tokenizer(tmp_path / "base", "<|im_end|>")
    (source.folder / "config.json").write_text('{"bos_token_id": 257, "pad_token_id": 0}')
    copy_tokenizer_files(source, tmp_path)
    written = json.loads((tmp_path / "generation_config.json").read_text())
    assert written == {"bos_token_id": START, "pad_token_id": 0, "eos_token_id": [EOS, END]}


def test_an_adapter_with_a_config_but_no_vocabulary(tmp_path):
    source = write_tokenizer(tmp_path / "base", "<over>")
    (source.folder / "chat_template.jinja").write_text("the base's")
    source.adapter = CheckpointSource("adapter", tmp_path)
    (tmp_path / "added_tokens.json").write_text('{"<|new|>": 260}')
    config = {"eos_token": "<|new|>", "chat_template": "its own"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = source.load_tokenizer()
    assert (tokenizer.eos_id, tokenizer.config["chat_template"]) == (260, "its own")
