from pathlib import Path

import pytest
from checkpoints import TEMPLATE

import moekit
from moekit.training.vocabulary import train_tokenizer


@pytest.fixture(scope="session")
def text():
    return Path(__file__).parents[2] / "LICENSE"


@pytest.fixture(scope="session")
def reader(small, text):
    """`reader(family)` is a small model with a tokenizer that transformers reads just as we do."""

    def make(family="mixtral", **config):
        model = small(family, vocab_size=400, eos_token_id=0, **config)
        if not (model.folder / "tokenizer.json").exists():
            train_tokenizer([[text.read_text()]], 400, model.folder)
            (model.folder / "chat_template.jinja").write_text(TEMPLATE)
        return model

    return make


@pytest.fixture(scope="session")
def exact(reader):
    return moekit.load(reader().folder, "f32")
