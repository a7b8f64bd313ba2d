import json
import subprocess
import sys
from types import SimpleNamespace

import pexpect
import pytest
import typer
from commands import COMMAND, heed_ctrl_c, refuse, succeed

import moekit
from moekit.cli import app
from moekit.errors import require_extra

SEEDED = ["--max-tokens", 8, "--seed", 1, "--temperature", 1.5, "--top-k", 50]
OPTIONS = {"max_tokens": 8, "seed": 1, "temperature": 1.5, "top_k": 50}


@pytest.fixture(scope="module")
def llm(talker):
    return moekit.load(talker.folder)


def user(text):
    return {"role": "user", "content": text}


def test_generate(talker, llm):
    result = succeed("generate", "Hello", "-m", talker.folder, "--system", "Be brief", *SEEDED)
    expected = llm.chat([{"role": "system", "content": "Be brief"}, user("Hello")], **OPTIONS)
    assert result.stdout == expected.text + "\n"
    chosen, cut = result.stderr.splitlines()
    assert "q8 on cpu" in chosen
    assert "cut short by --max-tokens" in cut


def test_raw_json_from_stdin(talker, llm):
    arguments = "-", "-m", talker.folder, "--raw", "--json", "--logprobs", 2, "--stop", "zzz"
    done = json.loads(succeed("generate", *arguments, *SEEDED, stdin="\ufeffHello").stdout)
    expected = llm.generate("Hello", logprobs=2, **OPTIONS)
    assert (done["text"], done["token_ids"]) == (expected.text, expected.token_ids)
    assert [entry["logprob"] for entry in done["logprobs"]] == [
        e.logprob for e in expected.logprobs
    ]


def test_chat_keeps_its_history_until_cleared(talker, llm):
    result = succeed("chat", "-m", talker.folder, *SEEDED, stdin="a\n\nb\n/clear\nb\n")
    first = llm.chat([user("a")], **OPTIONS).text
    second = llm.chat([user("a"), {"role": "assistant", "content": first}, user("b")], **OPTIONS)
    assert result.stdout == f"{first}\n{second.text}\n{llm.chat([user('b')], **OPTIONS).text}\n"


def test_ctrl_c_stops_the_answer_only(small, tmp_path):
    model = small(vocab_size=32000, max_position_embeddings=2**18)
    model.add_tokenizer()
    arguments = [*COMMAND[1:], "chat", "-m", str(model.folder), "--top-k", "3", "--seed", "0"]
    terminal = pexpect.spawn(
        sys.executable, arguments, timeout=120, encoding="utf-8", preexec_fn=heed_ctrl_c
    )
    for _ in range(2):
        terminal.expect(">>>")
        terminal.send("Hello\r")
        terminal.expect(r"[^\x1b]{500}")
        terminal.sendintr()
        terminal.expect_exact("[stopped]")
    terminal.expect(">>>")
    terminal.sendeof()
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0


def test_info(small):
    folder = small("deepseek").folder
    facts = json.loads(succeed("info", "-m", folder, "--json").stdout)
    assert f"{facts['total_parameters']:,} total" in succeed("info", "-m", folder).stdout
    assert facts["total_parameters"] - facts["active_parameters"] == (12 - 3) * 3 * 96 * 40


def test_bench_from_a_config_alone(small, tmp_path):
    (tmp_path / "config.json").write_text((small().folder / "config.json").read_text())
    arguments = "-m", tmp_path, "--random", "--context", 600, "--repeats", 1, "--json"
    results = json.loads(succeed("bench", *arguments).stdout)["results"]
    assert [result["case"] for result in results] == ["prefill 512", "decode", "decode, 16 streams"]
    assert all(result["tokens_per_second"] > 0 < result["limit"] for result in results)


def test_cache(tmp_path):
    (tmp_path / f"model-q8.{'0' * 20}.moekit").write_bytes(bytes(5000))
    assert "5 kB  model-q8" in succeed("cache", MOEKIT_CACHE=str(tmp_path)).stdout
    succeed("cache", "--clear", MOEKIT_CACHE=str(tmp_path))
    assert (
        json.loads(succeed("cache", "--json", MOEKIT_CACHE=str(tmp_path)).stdout)["entries"] == []
    )


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["word " * 100, "--context", 64], "context holds 64"),
        (["a", "--top-p", 3], "top_p"),
        (["a", "--top-p", "high"], "--top-p"),
        (["a", "--colour"], "--colour"),
        (["a", "--device", "tpu"], "tpu"),
        ([" \n"], "empty"),
        (["caf\udce9"], "UTF-8"),
    ],
)
def test_bad_input_gets_one_line_before_any_loading(talker, tmp_path, arguments, named):
    assert named in refuse("generate", *arguments, "-m", talker.folder, MOEKIT_CACHE=str(tmp_path))
    assert not list(tmp_path.iterdir())


def commands_of(group, path=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands_of(command, (*path, name))
        else:
            yield (*path, name), command


def test_no_command_drops_a_repeated_option():
    refused = set()
    for path, command in commands_of(typer.main.get_command(app)):
        for option in command.params:
            first, last = option.opts[0], option.opts[-1]
            if option.param_type_name != "option" or option.multiple:
                continue
            if option.is_flag and not option.secondary_opts:
                continue
            both = [first, *option.secondary_opts] if option.is_flag else [f"{first}=1", last, "2"]
            with pytest.raises(typer.TyperException, match=f"{first}.* more than once"):
                command.make_context(path[-1], both)
            refused.add((*path, first))
    assert {("chat", "--adapter"), ("sft", "--full"), ("eval", "passkey", "--model")} <= refused


def test_a_repeat_that_drops_nothing_is_accepted():
    generate = typer.main.get_command(app).commands["generate"]
    arguments = "--stop --seed --stop b --seed 1 --seed 1 --json --json -- --seed"
    given = generate.make_context("generate", arguments.split()).params
    assert (list(given["stop"]), given["seed"], given["as_json"]) == (["--seed", "b"], 1, True)


@pytest.mark.parametrize(
    "arguments",
    [
        "eval tasks --data mmlu=a --data MMLU=b",
        "eval lm-eval --tasks a --tasks b --limit 1 --lim=2",
    ],
)
def test_repeats_within_an_option_and_in_the_harness(arguments):
    with pytest.raises(typer.TyperException, match=r"(--data MMLU|--limit) is given more"):
        app(arguments.split(), standalone_mode=False)


def test_a_repeated_option_gets_one_line():
    line = refuse("generate", "a", "--adapter", "a", "--adapter", "b")
    assert line.startswith("error: --adapter is given more than once")


def test_help_and_a_warm_start_import_nothing_heavy(talker, llm):
    def imported(program):
        program = f"import sys; {program}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())

    assert "torch" not in imported("import moekit.cli")
    warm = imported(
        f"import moekit; moekit.load({str(talker.folder)!r}).generate('a', max_tokens=1)"
    )
    assert not warm & {"numba", "transformers", "torch._dynamo", "sympy"}


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///src", "dir_info": {"editable": True}}, "'.[train]'"),
        ({"url": "file:///m.whl", "archive_info": {}}, "'moekit[train] @ file:///m.whl'"),
        (
            {"url": "file:///src", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "'moekit[train] @ git+file://localhost/src@abc'",
        ),
    ],
)
def test_a_missing_extra_names_its_install_command(origin, source, monkeypatch):
    installed = SimpleNamespace(read_text=lambda _: json.dumps(origin))
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [installed])
    with pytest.raises(moekit.MoekitError) as caught, require_extra("train"):
        import absent  # noqa: F401
    assert str(caught.value).endswith(f"pip install {source}")
