import functools
import os

import pytest
from checkpoints import Small
from hypothesis import settings

import moekit

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """The tests never touch the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    os.environ["MOEKIT_CACHE"] = str(folder)
    os.environ.pop("MOEKIT_ISA", None)
    yield folder
    for packed in folder.glob("granite*"):
        packed.unlink()


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """`small(family, **config)` is a saved random model with transformers' own beside it."""

    @functools.cache
    def make(family="mixtral", **config):
        return Small(tmp_path_factory.mktemp(family), family, **config)

    return make


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A small Mixtral with the real tokenizer and a chat template."""
    model = Small(tmp_path_factory.mktemp("talker"), "mixtral", vocab_size=32000)
    model.add_tokenizer()
    return model


@pytest.fixture(scope="session")
def granite():
    """The default model's folder. The first run downloads it."""
    from moekit.checkpoint.source import locate
    from moekit.text.tokenizer_files import TOKENIZER_FILES

    try:
        source = locate(moekit.DEFAULT_MODEL)
        source.fetch([*source.weight_files(), *TOKENIZER_FILES])
    except moekit.MoekitError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
    return source.folder
