"""The sampling, structured-output and routing options of `generate` and `chat`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from moekit.errors import MoekitError
from moekit.utils.files import read_json


def _sampling(description: str, *flags: str) -> Any:
    return Option(*flags, help=description, rich_help_panel="Sampling")


def _structured(description: str, **checks: Any) -> Any:
    return Option(help=description, rich_help_panel="Structured output", **checks)


def _routing(description: str, *flags: str) -> Any:
    return Option(*flags, help=description, rich_help_panel="Routing")


SpeculateFlag = Annotated[
    bool,
    _sampling(
        "Use speculative decoding, with n-gram drafts from the context. The output is the same, "
        "within rounding."
    ),
]


@dataclass(frozen=True)
class SamplingOptions:
    """The fields of `SamplingParams` that have a flag. `None` leaves the model's default."""

    max_tokens: Annotated[
        int | None,
        _sampling("Generate at most this many tokens. By default, only the context limits them."),
    ] = None
    min_tokens: Annotated[int | None, _sampling("Generate at least this many tokens.")] = None
    temperature: Annotated[
        float | None,
        _sampling(
            "The sampling temperature, where 0 is greedy. The default is the checkpoint's, or 0.7."
        ),
    ] = None
    top_k: Annotated[int | None, _sampling("Sample from this many of the likeliest tokens.")] = None
    top_p: Annotated[
        float | None,
        _sampling("Sample from the likeliest tokens, up to this cumulative probability."),
    ] = None
    min_p: Annotated[
        float | None,
        _sampling("Drop tokens whose probability is below this fraction of the highest."),
    ] = None
    repetition_penalty: Annotated[
        float | None,
        _sampling("A value above 1 discourages tokens that occur in the prompt or the output."),
    ] = None
    presence_penalty: Annotated[
        float | None, _sampling("Subtract this from the logit of any token already in the output.")
    ] = None
    frequency_penalty: Annotated[
        float | None,
        _sampling("Subtract this from a token's logit for each time that it is in the output."),
    ] = None
    seed: Annotated[int | None, _sampling("Seed the sampler, for a repeatable output.")] = None
    stop: Annotated[list[str] | None, _sampling("Stop before this text. May be repeated.")] = None
    ignore_eos: Annotated[
        bool, _sampling("Keep generating after an end-of-text (EOS) token.", "--ignore-eos")
    ] = False
    logprobs: Annotated[
        int | None,
        _sampling("Report each token's log-probability and this many alternatives. Needs --json."),
    ] = None
    speculate: SpeculateFlag = True

    json_schema: Annotated[
        Path | None,
        _structured(
            "Constrain the output to the JSON schema in this file.", exists=True, dir_okay=False
        ),
    ] = None
    regex: Annotated[
        str | None, _structured("Constrain the output to match this regular expression.")
    ] = None
    choice: Annotated[
        list[str] | None,
        _structured("Constrain the output to one of these strings. Repeat the option for each."),
    ] = None
    grammar: Annotated[
        Path | None,
        _structured(
            "Constrain the output to the GBNF grammar in this file.", exists=True, dir_okay=False
        ),
    ] = None

    experts_per_token: Annotated[
        int | None,
        _routing("Route each token to this many experts. The default is the model's own top-k."),
    ] = None
    disabled_experts: Annotated[
        list[int] | None,
        _routing(
            "Disable the expert with this id in every layer. May be repeated.", "--disable-expert"
        ),
    ] = None
    return_experts: Annotated[
        bool,
        _routing(
            "Report the experts that each token was routed to. Needs --json.", "--return-experts"
        ),
    ] = False

    def to_overrides(self) -> dict[str, Any]:
        """Read any files, validate the options, and return them as keywords for `LLM.stream`."""
        from moekit.engine.sampling import SamplingParams

        overrides = asdict(self)
        if self.json_schema:
            overrides["json_schema"] = read_json(self.json_schema)
        if self.grammar:
            overrides["grammar"] = _read_grammar(self.grammar)
        overrides["choice"] = self.choice or None
        SamplingParams().with_overrides(**overrides)
        return overrides


def _read_grammar(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except ValueError as error:
        raise MoekitError(f"Cannot read {path} ({error}). Save it as UTF-8.") from error
