"""Options that several commands share, so that each has one name and one description."""

from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from moekit.errors import MoekitError
from moekit.utils.files import read_json


def _sampling(text: str) -> Any:
    return Option(help=text, rich_help_panel="Sampling", show_default=False)


def _routing(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Routing", show_default=False)


Model = Annotated[
    str,
    Option("--model", "-m", help="A folder, a GGUF file, or a hub id, id:Q4_K_M or id@revision."),
]
Adapter = Annotated[
    str | None,
    Option(help="Put this LoRA adapter on the model. -m alone finds an adapter's own base."),
]
Weights = Annotated[str, Option(help="auto, f32, bf16, q8, q4 or, on a GPU, fp8.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
ContextLength = Annotated[
    int | None,
    Option("--context", min=1, help="Bound the longest sequence and the cache, in tokens."),
]
Threads = Annotated[
    int | None, Option(min=1, max=1024, help="By default, the cores that this process may use.")
]
Memory = Annotated[
    str | None,
    Option(help="A budget for weights and cache, such as 12GB. Experts beyond it are paged in."),
]
ExpertParallel = Annotated[
    int, Option(min=1, help="Deal the experts to this many devices.", rich_help_panel="Devices")
]
TensorParallel = Annotated[
    int,
    Option(min=1, help="Cut the heads and each expert over this many.", rich_help_panel="Devices"),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a file that is in the way.")]
Limit = Annotated[
    int | None, Option(min=1, help="Take only this many of each subject, category or group.")
]
ColumnMap = Annotated[
    list[str] | None,
    Option(
        "--columns",
        help="Say which columns of the records make each field, as in "
        "--columns prompt=title,body --columns completion=label. The fields are prompt, "
        "completion, text, messages, chosen, rejected, system, history and tools.",
        metavar="FIELD=NAME,…",
        show_default=False,
    ),
]
IgnoreColumns = Annotated[
    list[str] | None,
    Option(
        help="Leave these columns of the records unused. messages.NAME is a field of the messages.",
        metavar="NAME,…",
        show_default=False,
    ),
]
System = Annotated[str | None, Option(help="A system message.")]

MaxTokens = Annotated[int | None, _sampling("By default, an answer runs to its end.")]
MinTokens = Annotated[int | None, _sampling("Do not end the answer before this many tokens.")]
Temperature = Annotated[float | None, _sampling("0 is greedy. The checkpoint's, else 0.7.")]
TopK = Annotated[int | None, _sampling("Keep this many of the likeliest tokens.")]
TopP = Annotated[float | None, _sampling("Keep the likeliest tokens up to this probability.")]
MinP = Annotated[float | None, _sampling("Drop tokens below this share of the likeliest.")]
RepetitionPenalty = Annotated[float | None, _sampling("Above 1 discourages tokens seen before.")]
PresencePenalty = Annotated[float | None, _sampling("Taken off any token in the answer so far.")]
FrequencyPenalty = Annotated[float | None, _sampling("Taken off for each use in the answer.")]
Seed = Annotated[int | None, _sampling("Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, _sampling("End before this text. May be repeated.")]
IgnoreEos = Annotated[
    bool, Option("--ignore-eos", help="Go on past the end of text.", rich_help_panel="Sampling")
]
JsonSchema = Annotated[
    Path | None,
    Option(
        help="Hold the answer to the JSON schema in this file.",
        rich_help_panel="Sampling",
        exists=True,
        dir_okay=False,
    ),
]
Regex = Annotated[str | None, _sampling("Hold the answer to this regular expression.")]
Choice = Annotated[list[str] | None, _sampling("Answer with one of these. May be repeated.")]
Grammar = Annotated[
    Path | None,
    Option(
        help="Hold the answer to the GBNF grammar in this file.",
        rich_help_panel="Sampling",
        exists=True,
        dir_okay=False,
    ),
]
Speculate = Annotated[
    bool,
    Option(
        help="Guess ahead from the context. The answer is the same, within rounding.",
        rich_help_panel="Sampling",
    ),
]
ExpertsPerToken = Annotated[int | None, _routing("By default, the model's own number.")]
DisabledExperts = Annotated[
    list[int] | None,
    _routing("An expert to leave out of every layer. May be repeated.", "--disable-expert"),
]


def parse_sampling_options(command: Context) -> dict[str, Any]:
    """Those of a command's arguments that are sampling options, checked before a model loads."""
    from moekit.engine.sampling import SamplingParams

    options = {
        name: v for name, v in command.params.items() if name in SamplingParams.__annotations__
    }
    if schema := options.get("json_schema"):
        options["json_schema"] = read_json(Path(schema))
    if grammar := options.get("grammar"):
        options["grammar"] = _read_grammar(Path(grammar))
    options["choice"] = options.get("choice") or None
    SamplingParams().with_overrides(**options)
    return options


def _read_grammar(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except ValueError as error:
        raise MoekitError(f"Cannot read {path} ({error}). Save it as UTF-8.") from error
