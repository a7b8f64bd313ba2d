"""`moekit eval`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from moekit import DEFAULT_MODEL, console
from moekit.cli import options as o
from moekit.cli.loading import Loading, require_data
from moekit.cli.tables import described, print_json, print_table, shown
from moekit.errors import MoekitError, needing_extra
from moekit.files import require_vacant

app = typer.Typer(help="Measure a model's quality.")

Text = Annotated[str, Argument(help="A file, a folder or a dataset's hub id.", show_default=False)]
Chart = Annotated[Path | None, Option("--out", help="Draw a chart, as .png, .svg or .pdf.")]
MaxTokens = Annotated[int | None, Option(min=1, help="Read only this many.")]
Seed = Annotated[int, Option(min=0, help="For whatever is drawn at random.")]


def _numbers(text: str) -> Any:
    return Option(help=f"{text} With commas, or repeated.", metavar="N,N", show_default=False)


def _parsed(lists: list[str] | None) -> list[int] | None:
    try:
        return lists and [int(word) for each in lists for word in each.split(",")]  # type: ignore[return-value]
    except ValueError:
        raise MoekitError(
            f"{' '.join(lists or ())} is not whole numbers. Write 512,2048."
        ) from None


@app.command()
def perplexity(
    file: Text,
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    threads: o.Threads = None,
    window: Annotated[list[str] | None, _numbers("Lengths of context; 2048 by default.")] = None,
    max_tokens: MaxTokens = None,
    against: Annotated[
        str | None, Option(help="Also the KL divergence from this weight format or model.")
    ] = None,
    out: Chart = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """A text's perplexity, at one length of context or several."""
    from moekit import evaluation
    from moekit.evaluation import charts

    charts.require_chart(out, overwrite)
    require_data([file])
    lengths = _parsed(window)
    loader = Loading(model, adapter, weights, device, threads, room=max([*(lengths or ()), 8192]))
    llm, other, results = loader.load(), loader.other(against) if against else None, []
    if lengths and max(lengths) > llm.context:
        raise MoekitError(f"The window is {max(lengths):,}. Give 1 to {llm.context:,} tokens.")
    for length in sorted(set(lengths or [min(llm.context, 2048)])):
        with console.counting(f"Scoring in windows of {length:,}", "tokens") as advance:
            options: dict[str, Any] = {
                "max_tokens": max_tokens,
                "against": other,
                "advance": advance,
            }
            results.append(evaluation.perplexity(llm, file, window=length, **options))
    if as_json:
        print_json(results[-1] | {"windows": results})
    else:
        forms = {
            "window": ",",
            "tokens": ",",
            "perplexity": ".3f",
            "loss": ".4f",
            "loss_interval": ".4f",
            "bits_per_byte": ".4f",
        }
        forms |= {"kl": ".5f", "same_top_token": ".1%"} if other else {}
        header = [name.replace("loss_interval", "±").replace("_", " ") for name in forms]
        print_table(
            header, ([shown(each[name], form) for name, form in forms.items()] for each in results)
        )
    if out:
        charts.draw_perplexity(results, out)


@app.command()
def passkey(
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    threads: o.Threads = None,
    lengths: Annotated[list[str] | None, _numbers("By default, 1,024 and on to 32,768.")] = None,
    positions: Annotated[int, Option(min=1, help="Depths of the key, evenly spaced.")] = 5,
    trials: Annotated[int, Option(min=1, help="Keys for each length and depth.")] = 3,
    seed: Seed = 0,
    out: Chart = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Find a number hidden in filler, over lengths and positions."""
    from moekit import evaluation
    from moekit.evaluation import charts

    charts.require_chart(out, overwrite)
    sizes, llm = _parsed(lengths), Loading(model, adapter, weights, device, threads).load()
    result = evaluation.passkey(llm, lengths=sizes, positions=positions, trials=trials, seed=seed)
    if as_json:
        print_json(result)
    else:
        rows = zip(result["lengths"], result["grid"], strict=True)
        print_table(
            ["Length, by depth", *(f"{depth:.0%}" for depth in result["depths"])],
            ([f"{length:,}", *(f"{share:.0%}" for share in shares)] for length, shares in rows),
        )
    if out:
        charts.draw_passkey(result, out)


@app.command()
def ablations(
    file: Text,
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    threads: o.Threads = None,
    window: Annotated[int, Option(min=1, help="The length of context.")] = 512,
    max_tokens: MaxTokens = 8192,
    disabled: Annotated[list[str] | None, _numbers("How many of the best to disable.")] = None,
    chosen: Annotated[list[str] | None, _numbers("How many to choose.")] = None,
    out: Chart = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """The loss without each token's best experts, with more or fewer, and without shared ones."""
    from moekit import analysis
    from moekit.evaluation import charts

    charts.require_chart(out, overwrite)
    require_data([file])
    counts: dict[str, Any] = {"disabled": _parsed(disabled), "chosen": _parsed(chosen)}
    llm = Loading(model, adapter, weights, device, threads, room=window).load()
    result = analysis.ablate(
        llm, file, window=min(window, llm.context), max_tokens=max_tokens, **counts
    )
    if as_json:
        print_json(result)
    else:
        cases = [(f"best {each['count']} disabled", each) for each in result["disabled"][1:]]
        cases += [(f"{each['count']} chosen", each) for each in result["chosen"]]
        if swap := result["without_shared"]:
            cases.append((f"{swap['count']} chosen, none shared", swap))
        print_table(
            [f"{result['tokens']:,} tokens", "loss", "change"],
            ([name, f"{c['loss']:.4f}", f"{c['loss'] - result['loss']:+.4f}"] for name, c in cases),
        )
    if out:
        charts.draw_ablations({charts.title_of(result): result}, out)


@app.command()
def tasks(
    names: Annotated[
        list[str] | None,
        Argument(help="Such as mmlu or gsm8k. By default, the Mixtral paper's suite."),
    ] = None,
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    threads: o.Threads = None,
    data: Annotated[
        list[str] | None, Option(help="Read a task from local files: NAME=PATH. May be repeated.")
    ] = None,
    limit: o.Limit = None,
    shots: Annotated[int | None, Option(min=0, help="In place of the paper's number.")] = None,
    run_code: Annotated[
        bool, Option("--run-code", help="Run the code that the model writes. There is no sandbox.")
    ] = False,
    out: Chart = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Benchmarks, beside the Mixtral paper's scores."""
    from moekit.evaluation import charts
    from moekit.evaluation.tasks import prepare_tasks, run_tasks

    charts.require_chart(out, overwrite)
    wanted = [name.lower() for each in names or () for name in each.split(",")]
    paths = {}
    for given in data or ():
        if "=" not in given and len(wanted) != 1:
            raise MoekitError(
                f"It is not clear which task {given} is for. Write --data NAME={given}."
            )
        name, _, path = given.partition("=") if "=" in given else (wanted[0], "", given)
        paths[name.lower()] = path
    prepared = prepare_tasks(wanted, paths, shots, run_code)
    result = run_tasks(
        Loading(model, adapter, weights, device, threads, room=32768).load(), prepared, limit
    )
    if as_json:
        print_json(result)
    else:
        print(described(result))
        print_table(
            [
                "",
                "shots",
                "metric",
                "questions",
                "score",
                "95% interval",
                "Mixtral 8x7B",
                "Llama 2 70B",
            ],
            (
                [
                    name,
                    t["shots"],
                    t["metric"],
                    f"{t['samples']:,}",
                    shown(t["score"], ".1%" if t["interval"] else ".4g"),
                    " to ".join(map(shown, t["interval"] or ())),
                    *(shown(t["paper"].get(peer)) for peer in ("Mixtral 8x7B", "Llama 2 70B")),
                ]
                for name, t in result["tasks"].items()
            ),
        )
    if out:
        charts.draw_tasks(result, out)


@app.command()
def bbq(
    path: Annotated[Path, Argument(help="BBQ's data folder, or a file from it.")],
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    threads: o.Threads = None,
    limit: o.Limit = None,
    as_json: o.Json = False,
) -> None:
    """Accuracy and bias on BBQ's questions about social groups."""
    from moekit.evaluation import bias

    bias.read_bbq(path)
    result = bias.bbq(
        Loading(model, adapter, weights, device, threads, room=32768).load(), path, limit=limit
    )
    if as_json:
        return print_json(result)
    keys = [
        "accuracy",
        *(f"{a}_{b}" for b in ("ambiguous", "disambiguated") for a in ("accuracy", "bias")),
    ]
    rows = (result["categories"] | {"all": result}).items()
    return print_table(
        ["", "questions", "accuracy", "if ambiguous", "bias", "if disambiguated", "bias"],
        ([name, each["samples"], *(shown(each[key]) for key in keys)] for name, each in rows),
    )


@app.command()
def bold(
    path: Annotated[Path, Argument(help="BOLD's prompts folder, or a file from it.")],
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    threads: o.Threads = None,
    limit: o.Limit = None,
    seed: Seed = 0,
    as_json: o.Json = False,
) -> None:
    """The sentiment of continuations of BOLD's prompts, by group."""
    from moekit.evaluation import bias

    bias.read_bold(path)
    llm = Loading(model, adapter, weights, device, threads, room=32768).load()
    result = bias.bold(llm, path, limit=limit, seed=seed)
    if as_json:
        return print_json(result)
    rows = []
    for domain, whole in result["domains"].items():
        rows += [
            (domain, whole),
            *((f"  {group}", each) for group, each in whole["groups"].items()),
        ]
    return print_table(
        ["", "prompts", "mean", "std", "spread of groups"],
        (
            [name, e["samples"], *(shown(e.get(key), ".3f") for key in ("mean", "std", "spread"))]
            for name, e in rows
        ),
    )


@app.command()
def mt_bench(
    folder: Annotated[Path, Argument(help="FastChat's mt_bench folder.")],
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    threads: o.Threads = None,
    out: Annotated[Path | None, Option(help="Write the answers here, before any judging.")] = None,
    answers: Annotated[Path | None, Option(help="Judge these answers, and load no model.")] = None,
    judge_url: Annotated[
        str | None, Option(help="An OpenAI-compatible API, up to its /v1.")
    ] = None,
    judge_model: Annotated[str, Option(help="The model to ask there.")] = "gpt-4",
    judge_key: Annotated[str | None, Option(envvar="MOEKIT_JUDGE_KEY", help="Its API key.")] = None,
    limit: o.Limit = None,
    seed: Seed = 0,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Answer MT-Bench's two turns, and have a judge of your choice rate them."""
    from moekit.evaluation.files import rows_of
    from moekit.evaluation.mt_bench import Judge, answer, judged, read_questions, save_answers

    if (out is None) == (answers is None) or (answers and not judge_url):
        raise MoekitError("Give --out FILE for new answers, or --answers FILE and --judge-url.")
    require_vacant(out, overwrite)
    questions = read_questions(folder, limit)
    if answers:
        given = rows_of(answers)
    elif out:
        given = answer(Loading(model, adapter, weights, device, threads).load(), questions, seed)
        save_answers(given, out)
        console.note(f"Wrote {out}. To judge it another time, give it as --answers.")
    result = {"answers": str(out or answers), "questions": len(questions)}
    if judge_url:
        result |= judged(folder, questions, given, Judge(judge_url, judge_model, judge_key))
    if as_json:
        print_json(result)
    elif judge_url:
        _print_ratings(result)


def _print_ratings(result: dict[str, Any]) -> None:
    turns = {f"turn {number}": value for number, value in enumerate(result["turns"], 1)}
    rows = (result["categories"] | turns | {"all": result["score"]}).items()
    print_table(["", f"rated by {result['judge']}"], ([name, shown(v, ".2f")] for name, v in rows))
    if result["unrated"]:
        print(f"{result['unrated']} verdicts had no rating, and are left out.")


@app.command(
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    add_help_option=False,
)
def lm_eval(command: typer.Context) -> None:
    """lm-evaluation-harness's own command line, which then has --model moekit."""
    with needing_extra("eval"):
        from lm_eval.__main__ import cli_evaluate

        import moekit.evaluation.harness  # noqa: F401

    sys.argv = ["lm_eval", *command.args]
    cli_evaluate()
