"""The command line: its commands, options, help, errors and start-up imports."""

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
from moekit.cli.formatting import print_fields, print_table
from moekit.errors import require_extra

SAMPLING_FLAGS = ["--max-tokens", 8, "--seed", 1, "--temperature", 1.5, "--top-k", 50]
SAMPLING_OPTIONS = {"max_tokens": 8, "seed": 1, "temperature": 1.5, "top_k": 50}


@pytest.fixture(scope="module")
def llm(talker):
    return moekit.load(talker.folder)


def user(text):
    return {"role": "user", "content": text}


def test_generate(talker, llm):
    result = succeed(
        "generate", "Hello", "-m", talker.folder, "--system", "Be brief", *SAMPLING_FLAGS
    )
    expected = llm.chat(
        [{"role": "system", "content": "Be brief"}, user("Hello")], **SAMPLING_OPTIONS
    )
    assert result.stdout == expected.text + "\n"
    loaded, truncated = result.stderr.splitlines()
    assert "q8 on cpu" in loaded
    assert "cut short by --max-tokens" in truncated


def test_raw_json_from_stdin(talker, llm):
    arguments = "-", "-m", talker.folder, "--raw", "--json", "--logprobs", 2, "--stop", "zzz"
    completion = json.loads(
        succeed("generate", *arguments, *SAMPLING_FLAGS, stdin="\ufeffHello").stdout
    )
    expected = llm.generate("Hello", logprobs=2, **SAMPLING_OPTIONS)
    assert (completion["text"], completion["token_ids"]) == (expected.text, expected.token_ids)
    logprobs = [entry["logprob"] for entry in completion["logprobs"]]
    assert logprobs == [entry.logprob for entry in expected.logprobs]


def test_chat_keeps_its_history_until_cleared(talker, llm):
    result = succeed("chat", "-m", talker.folder, *SAMPLING_FLAGS, stdin="a\n\nb\n/clear\nb\n")
    first = llm.chat([user("a")], **SAMPLING_OPTIONS).text
    second = llm.chat(
        [user("a"), {"role": "assistant", "content": first}, user("b")], **SAMPLING_OPTIONS
    )
    assert (
        result.stdout
        == f"{first}\n{second.text}\n{llm.chat([user('b')], **SAMPLING_OPTIONS).text}\n"
    )


def test_ctrl_c_stops_the_reply_but_not_the_chat(small, tmp_path):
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


def test_info_describes_latent_attention(small):
    folder = small("deepseek_v2").folder
    rank = json.loads((folder / "config.json").read_text())["kv_lora_rank"]
    assert f"latent attention (MLA) of rank {rank};" in succeed("info", "-m", folder).stdout


def test_bench_needs_only_a_config(small, tmp_path):
    (tmp_path / "config.json").write_text((small().folder / "config.json").read_text())
    arguments = "-m", tmp_path, "--random", "--context", 600, "--repeats", 1, "--json"
    results = json.loads(succeed("bench", *arguments).stdout)["results"]
    assert [result["case"] for result in results] == ["prefill 512", "decode", "decode, 16 streams"]
    assert all(result["tokens_per_second"] > 0 < result["limit"] for result in results)


@pytest.mark.parametrize(
    ("command", "title", "row_name"),
    [
        ("eval perplexity text.txt --window 16 --against f32", "same top token", "16"),
        ("eval ablations text.txt --disabled 1 --experts-per-token 1", "change", "best 1 disabled"),
        ("eval passkey --lengths 100 --positions 2 --trials 1", "100%", "100"),
        ("routing text.txt --against f32", "tokens", "random"),
        ("bench --random --context 100 --repeats 1", "reached", "decode"),
    ],
)
def test_results_are_printed_as_tables(
    talker, tmp_path, monkeypatch, capsys, command, title, row_name
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("The kettle leaks badly. " * 6)
    assert not app([*command.split(), "-m", str(talker.folder)], standalone_mode=False)
    lines = capsys.readouterr().out.splitlines()
    header = next(line for line in lines if f"  {title}" in line)
    row = next(line for line in lines if line.startswith(f"{row_name}  "))
    assert len(row) == len(header)


def test_cache(tmp_path):
    (tmp_path / f"model-q8.{'0' * 20}.moekit").write_bytes(bytes(5000))
    assert "5 kB  model-q8" in succeed("cache", MOEKIT_CACHE=str(tmp_path)).stdout
    succeed("cache", "--clear", MOEKIT_CACHE=str(tmp_path))
    listing = json.loads(succeed("cache", "--json", MOEKIT_CACHE=str(tmp_path)).stdout)
    assert listing["entries"] == []


@pytest.mark.parametrize(
    ("arguments", "expected"),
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
def test_bad_input_gets_one_line_before_any_loading(talker, tmp_path, arguments, expected):
    assert expected in refuse(
        "generate", *arguments, "-m", talker.folder, MOEKIT_CACHE=str(tmp_path)
    )
    assert not list(tmp_path.iterdir())


def iter_commands(group, path=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from iter_commands(command, (*path, name))
        else:
            yield (*path, name), command


def test_every_command_and_option_has_help():
    for path, command in iter_commands(typer.main.get_command(app)):
        assert command.help, path
        assert [param.name for param in command.params if not param.help] == [], path


@pytest.mark.parametrize(
    ("path", "excluded"),
    [
        ("generate", ""),
        ("chat", ""),
        ("serve", ""),
        ("routing", "context"),
        ("info", "threads expert_parallel tensor_parallel"),
        ("bench", "expert_parallel tensor_parallel"),
        ("convert", "context threads memory expert_parallel tensor_parallel"),
        ("eval ablations", "context expert_parallel tensor_parallel"),
        *[(f"eval {name}", "context") for name in ("perplexity", "passkey", "tasks", "mt-bench")],
        *[(f"eval {name}", "context") for name in ("bbq", "bold")],
    ],
)
def test_each_command_has_the_model_options_that_apply_to_it(path, excluded):
    command = dict(iter_commands(typer.main.get_command(app)))[tuple(path.split())]
    defaults = {"model": moekit.DEFAULT_MODEL, "weights": "auto", "device": "auto"}
    defaults |= dict.fromkeys(["adapter", "context", "threads", "memory"])
    defaults |= {"expert_parallel": 1, "tensor_parallel": 1}
    actual = {param.name: param.default for param in command.params if param.name in defaults}
    assert actual == {name: defaults[name] for name in defaults.keys() - excluded.split()}


@pytest.mark.parametrize("terminal", ["xterm", "dumb"])
def test_a_piped_table_is_plain_and_complete(terminal, capsys, monkeypatch):
    for name, value in {"TERM": terminal, "COLUMNS": "20", "FORCE_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    name = "[red]data[/red] [/x] :smile: " + "long " * 60 + "name"
    print_table(["[b]", "tokens"], [[name, 5], ["  part", ""]])
    print_fields([("Note", name), ("", "short")])
    assert capsys.readouterr().out.splitlines() == [
        "[b]".ljust(len(name)) + "  tokens",
        f"{name}       5",
        "  part",
        f"Note  {name}",
        "      short",
    ]


def test_no_command_drops_a_repeated_option():
    refused = set()
    for path, command in iter_commands(typer.main.get_command(app)):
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


def test_repeating_an_option_with_the_same_value_is_accepted():
    generate = typer.main.get_command(app).commands["generate"]
    arguments = "--stop --seed --stop b --seed 1 --seed 1 --json --json -- --seed"
    params = generate.make_context("generate", arguments.split()).params
    assert (list(params["stop"]), params["seed"], params["as_json"]) == (["--seed", "b"], 1, True)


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
    for arguments in (["--help"], ["generate", "--help"], ["eval", "tasks", "--help"]):
        program = f"from moekit.cli import app; app({arguments}, standalone_mode=False)"
        assert "torch" not in imported(program)
    warm = imported(
        f"import moekit; moekit.load({str(talker.folder)!r}).generate('a', max_tokens=1)"
    )
    assert not warm & {"numba", "transformers", "torch._dynamo", "sympy"}


@pytest.mark.parametrize(
    ("direct_url", "source"),
    [
        ({"url": "file:///src", "dir_info": {"editable": True}}, "'.[train]'"),
        ({"url": "file:///m.whl", "archive_info": {}}, "'moekit[train] @ file:///m.whl'"),
        (
            {"url": "file:///src", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "'moekit[train] @ git+file://localhost/src@abc'",
        ),
    ],
)
def test_a_missing_extra_names_its_install_command(direct_url, source, monkeypatch):
    installed = SimpleNamespace(read_text=lambda _: json.dumps(direct_url))
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [installed])
    with pytest.raises(moekit.MoekitError) as caught, require_extra("train"):
        import absent  # noqa: F401
    assert str(caught.value).endswith(f"pip install {source}")
