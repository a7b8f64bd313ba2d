"""The examples in the README and the docs run, in order and as they are written."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
from checkpoints import TEMPLATE, SmallModel
from transformers import AutoModelForCausalLM

import moekit
from moekit.cli import app
from moekit.engine.outputs import TokenDelta
from moekit.training.tokenizer_training import train_tokenizer

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
TEXT = (ROOT / "LICENSE").read_text()
PAIRS = [{"prompt": f"{n} + {n}?", "chosen": f"{2 * n}", "rejected": "No."} for n in range(9)]
STAND_INS = moekit.DEFAULT_MODEL, "mistralai/Mixtral-8x7B-Instruct-v0.1"
"""Folders of these names hold a small model. A folder goes before the hub."""

ONLY_PARSED = ("serve", "chat", "eval tasks", "eval mt-bench", "eval lm-eval")
"""These wait for input, or need data or a judge from elsewhere. Other tests run them."""


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    model = SmallModel(folder / STAND_INS[0], "mixtral", vocab_size=400, num_local_experts=32)
    train_tokenizer([[TEXT]], 400, model.folder)
    (model.folder / "chat_template.jinja").write_text(TEMPLATE)
    shutil.copytree(model.folder, folder / STAND_INS[1])
    moekit.convert(model.folder, folder / "mixtral-8x7b.Q4_K_M.gguf", weights="q4")
    for name in ("novel.txt", "text.txt", "french.txt", "books/one.txt", "code/one.py"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(TEXT[:7000])
    for name, records in (("chats", PAIRS), ("pairs", PAIRS), ("papers", [{"text": TEXT[:900]}])):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    (folder / "tickets.csv").write_text("subject,body,queue,agent\nKettle,It leaks,repairs,Ann\n")
    return folder


@pytest.fixture
def beside_the_files(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    monkeypatch.setattr("signal.signal", lambda *_: None)


def commands(page):
    for line in "".join(examples(page, "sh")).replace("\\\n", " ").splitlines():
        if found := re.match(r"(torchrun .* -m )?moekit (.*)", line):
            yield shlex.split(found[2], comments=True), bool(found[1])


def parse(arguments):
    command, words = typer.main.get_command(app), list(arguments)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    return command.make_context("moekit", words).params


@pytest.mark.usefixtures("beside_the_files")
@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))])
def test_commands(page):
    for arguments, needs_ranks in commands(page):
        if needs_ranks or " ".join(arguments).startswith(ONLY_PARSED):
            assert parse(arguments) is not None
        else:
            assert not app(arguments, standalone_mode=False), arguments


@pytest.mark.usefixtures("beside_the_files")
@pytest.mark.parametrize("page", ["training.md", "analysis.md"])
def test_python_with_a_small_model(page):
    given = {"dataset": PAIRS, "name": STAND_INS[0], "AutoModelForCausalLM": AutoModelForCausalLM}
    for code in examples(page, "python"):
        exec(code, {"moekit": moekit, **given})
    for recipe in examples(page, "toml"):
        Path("recipe.toml").write_text(recipe)
        assert moekit.train(recipe="recipe.toml", dry_run=True)["fits"]


@pytest.mark.usefixtures("granite")
@pytest.mark.parametrize("page", ["README.md", "usage.md"])
def test_python_with_the_default_model(page, capsys):
    for code in examples(page, "python"):
        exec(code, {})
        assert capsys.readouterr().out.strip()


def test_no_page_has_python_that_goes_unrun():
    pages = {page for page in PAGES if examples(page, "python")}
    assert pages == {"README.md", "usage.md", "training.md", "analysis.md"}


def test_a_streamed_token_has_the_attributes_that_the_manual_lists():
    (sentence,) = re.findall(r"token with its ([^.]*)\.", PAGES["usage.md"].read_text())
    names = re.findall(r"`(\w+)`", sentence)
    assert "calls" in names
    assert [name for name in names if not hasattr(TokenDelta(1), name)] == []


def test_architecture_page_matches_the_source():
    source = ROOT / "src/moekit"
    family_file = source / "checkpoint/families/qwen3_moe.py"
    assert examples("architecture.md", "py") == [family_file.read_text()]
    for path in re.findall(r"`(\w+/[\w/]*\.py)`", PAGES["architecture.md"].read_text()):
        assert (source / path).exists() or (ROOT / path).exists(), path


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
