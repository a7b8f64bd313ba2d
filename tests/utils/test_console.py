"""Messages go to the standard `moekit` logger, which a program can quieten or redirect."""

import subprocess
import sys

import pytest

from moekit.utils import console

INFO = "Working…\n"
WARNING = "the dataset: unused columns: id.\n"
LOG_BOTH = """
from moekit.data.reader import DatasetReader
from moekit.utils import console
with console.progress_bar("Working", 1):
    list(DatasetReader([{"text": "a", "id": 1}]).iter_documents())
"""
REDIRECT = "logger.handlers.clear(); logger.propagate = True"
ROOT_TO_STDOUT = "logging.basicConfig(stream=sys.stdout, format='%(message)s')"


@pytest.mark.parametrize(
    ("setup", "stdout", "stderr"),
    [
        pytest.param("import moekit", "", INFO + WARNING, id="default"),
        pytest.param(f"{ROOT_TO_STDOUT}; import moekit", "", INFO + WARNING, id="no duplicates"),
        pytest.param("import moekit; logger.setLevel('WARNING')", "", WARNING, id="warnings only"),
        pytest.param("import moekit; logger.setLevel('ERROR')", "", "", id="quiet"),
        pytest.param("logger.setLevel('ERROR'); import moekit", "", "", id="quiet before import"),
        pytest.param(
            f"import moekit; {ROOT_TO_STDOUT}; {REDIRECT}", INFO + WARNING, "", id="root logger"
        ),
        pytest.param(
            "import moekit; logger.handlers = [logging.StreamHandler(sys.stdout)]",
            INFO + WARNING,
            "",
            id="replaced handler",
        ),
        pytest.param(
            "logger.addHandler(logging.StreamHandler(sys.stdout)); import moekit",
            INFO + WARNING,
            "",
            id="handler before import",
        ),
    ],
)
def test_messages_follow_the_loggers_configuration(setup, stdout, stderr):
    program = f"import logging, sys; logger = logging.getLogger('moekit'); {setup}{LOG_BOTH}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == (stdout, stderr)


@pytest.fixture
def terminal(monkeypatch):
    """Make rich treat the captured stderr as a terminal."""
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")


@pytest.mark.usefixtures("terminal")
def test_a_progress_bars_description_is_not_markup(capsys):
    with console.progress_bar("Packing [red]model[/x]", 1) as advance:
        advance(1)
    assert "Packing [red]model[/x]" in capsys.readouterr().err


@pytest.mark.usefixtures("terminal")
def test_a_level_above_info_hides_progress_bars(capsys, caplog):
    with caplog.at_level("WARNING", "moekit"):
        with console.progress_bar("Packing", 1) as advance:
            advance(1)
        with console.progress_counter("Tracing", "tokens") as advance:
            advance(1)
    assert capsys.readouterr().err == ""
