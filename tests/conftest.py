import functools
import os
import shutil
from pathlib import Path

# Workers share the cores, and torch's spinning threads would hold them.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Inductor's worker processes would not see the GPU, which `no_gpu` hides from children.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import pytest
import torch
from hypothesis import settings

import moekit

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before transformers imports Triton

from checkpoints import TEMPLATE, SmallModel

from moekit.training.tokenizer_training import train_tokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """The tests never touch the user's cache. Parallel workers share one, and compile once."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    os.environ["MOEKIT_CACHE"] = str(folder)
    os.environ.pop("MOEKIT_ISA", None)
    return folder


def pytest_sessionfinish(session):
    """Gigabytes of packed weights go once every worker has ended: one may still be packing."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        for packed in session.config._tmp_path_factory.getbasetemp().glob("cache/granite*"):
            packed.unlink()


@pytest.fixture(scope="session", autouse=True)
def no_gpu():
    """Models and the commands that tests start stay on the CPU. Only `tests/gpu` uses the GPU."""
    with pytest.MonkeyPatch.context() as patch:
        if torch.cuda.is_available():
            torch.cuda.init()
            torch.cuda.device_count()  # which torch remembers from now on
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr("moekit.engine.memory.find_gpu", lambda index: None)
        yield


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """`small(family, **config)` is a saved random model with transformers' own beside it."""

    @functools.cache
    def make(family="mixtral", **config):
        return SmallModel(tmp_path_factory.mktemp(family), family, **config)

    return make


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A small Mixtral with the real tokenizer and a chat template."""
    model = SmallModel(tmp_path_factory.mktemp("talker"), "mixtral", vocab_size=32000)
    model.add_tokenizer()
    return model


@pytest.fixture(scope="session")
def reasoner(tmp_path_factory):
    """A model like `talker`, with special tokens for reasoning and tool calls."""
    model = SmallModel(tmp_path_factory.mktemp("reasoner"), "mixtral", vocab_size=32008)
    model.add_reasoning_tokenizer()
    return model


@pytest.fixture(scope="session")
def granite():
    """The default model's folder. The first run downloads it."""
    from moekit.checkpoint.resolve import resolve_source
    from moekit.text.tokenizer_files import TOKENIZER_FILES

    try:
        source = resolve_source(moekit.DEFAULT_MODEL)
        source.download([*source.get_weight_files(), *TOKENIZER_FILES])
    except moekit.MoekitError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
    return source.folder


@pytest.fixture
def browser():
    from selenium import webdriver

    if not (driver := shutil.which("chromedriver")) and not os.environ.get("CI"):
        pytest.skip("needs chromium and its driver")
    options = webdriver.ChromeOptions()
    for argument in ("--headless", "--no-sandbox", "--disable-background-networking"):
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture(scope="session")
def text():
    return Path(__file__).parents[1] / "LICENSE"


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
