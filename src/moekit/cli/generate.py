import dataclasses
import json
import logging
import sys
from typing import TYPE_CHECKING, Annotated, TextIO

import typer
from typer import Context

from moekit import DEFAULT_MODEL
from moekit.cli import options as o
from moekit.cli.model_options import ModelOptions
from moekit.errors import MoekitError

if TYPE_CHECKING:
    from moekit.engine.request import Stream

logger = logging.getLogger(__name__)


def generate(
    command: Context,
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read it from stdin.")],
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    context: o.ContextLength = None,
    threads: o.Threads = None,
    memory: o.Memory = None,
    expert_parallel: o.ExpertParallel = 1,
    tensor_parallel: o.TensorParallel = 1,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    system: o.System = None,
    as_json: o.Json = False,
    logprobs: Annotated[
        int | None, typer.Option(help="With --json: log-probabilities, and this many alternatives.")
    ] = None,
    return_experts: Annotated[
        bool, typer.Option("--return-experts", help="With --json: each token's experts.")
    ] = False,
    max_tokens: o.MaxTokens = None,
    min_tokens: o.MinTokens = None,
    temperature: o.Temperature = None,
    top_k: o.TopK = None,
    top_p: o.TopP = None,
    min_p: o.MinP = None,
    repetition_penalty: o.RepetitionPenalty = None,
    presence_penalty: o.PresencePenalty = None,
    frequency_penalty: o.FrequencyPenalty = None,
    seed: o.Seed = None,
    stop: o.Stop = None,
    json_schema: o.JsonSchema = None,
    regex: o.Regex = None,
    choice: o.Choice = None,
    grammar: o.Grammar = None,
    speculate: o.Speculate = True,
    experts_per_token: o.ExpertsPerToken = None,
    disabled_experts: o.DisabledExperts = None,
    ignore_eos: o.IgnoreEos = False,
) -> None:
    """Stream one answer to a prompt."""
    sampling = o.parse_sampling_options(command)
    if (logprobs is not None or return_experts) and not as_json:
        option = "--return-experts" if return_experts else "--logprobs"
        raise MoekitError(f"{option} has no place in plain text. Add --json.")
    if raw and system is not None:
        raise MoekitError("--system needs the chat template, which --raw skips. Leave one out.")
    loading = ModelOptions.from_context(command).continue_on_driver()
    text = open_stdin().read() if prompt == "-" else prompt
    if not text.strip() and not raw:
        raise MoekitError("The prompt is empty. Give some text.")
    from moekit.engine.inputs import prepare_request

    loader = loading.build_loader()
    prompts, messages = (
        loader.input_processor,
        [*build_system_messages(system), {"role": "user", "content": text}],
    )
    templated = not raw and (prompts.supports_chat or system is not None)
    # Refuse a prompt that does not fit, or a bad option, before any weights are fetched.
    prepare_request(
        prompts,
        loader.default_sampling_params,
        messages if templated else text,
        templated,
        sampling,
    )
    if templated and prompts.chat_format and prompts.chat_format.is_fallback:
        logger.info("Using Mistral's instruction format. For a base model, add --raw.")
    stream = loader.load().stream(messages if templated else text, **sampling)
    if not as_json:
        print_stream(stream, max_tokens)
        return
    result = stream.result()
    entries = [entry._asdict() for entry in result.logprobs] if result.logprobs else None
    print(json.dumps(dataclasses.asdict(result) | {"logprobs": entries}))


def build_system_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def print_stream(stream: "Stream", max_tokens: int | None) -> None:
    """Print an answer as it comes, with any thoughts on stderr, and say if it was cut short."""
    try:
        for update in stream.updates():
            print(update.reasoning, end="", flush=True, file=sys.stderr)
            print(update.text, end="", flush=True)
    finally:
        stream.close()
        print(flush=True)
    result = stream.result()
    if result.finish_reason == "length":
        cause = "--max-tokens" if len(result.token_ids) == max_tokens else "the end of the context"
        logger.info(f"[cut short by {cause}]")


def open_stdin() -> TextIO:
    """Bytes that are not UTF-8 survive until the tokenizer, which refuses them."""
    return open(0, encoding="utf-8-sig", errors="surrogateescape", closefd=False)
