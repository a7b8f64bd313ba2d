"""`moekit generate`: one completion of one prompt."""

import dataclasses
import logging
import sys
from typing import TYPE_CHECKING, Annotated, TextIO

from typer import Argument, Option

from moekit.cli.formatting import print_json
from moekit.cli.model_options import ModelOptions
from moekit.cli.options import JsonFlag, SystemOption, option_group
from moekit.cli.sampling_options import SamplingOptions
from moekit.errors import MoekitError

if TYPE_CHECKING:
    from moekit.engine.request import Stream

logger = logging.getLogger(__name__)


@option_group("model_options", ModelOptions)
@option_group("sampling", SamplingOptions)
def generate(
    prompt: Annotated[str, Argument(help="The prompt. Pass - to read it from stdin.")],
    model_options: ModelOptions,
    sampling: SamplingOptions,
    raw: Annotated[
        bool, Option("--raw", help="Use the prompt as it is, without the chat template.")
    ] = False,
    system: SystemOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Generate a completion of a prompt, and stream it to stdout."""
    overrides = sampling.to_overrides()
    if (sampling.logprobs is not None or sampling.return_experts) and not as_json:
        flag = "--return-experts" if sampling.return_experts else "--logprobs"
        raise MoekitError(f"{flag} cannot be shown in plain text. Add --json.")
    if raw and system is not None:
        raise MoekitError("--system needs the chat template, which --raw skips. Leave one out.")
    model_options.continue_on_driver()
    text = open_stdin().read() if prompt == "-" else prompt
    if not text.strip() and not raw:
        raise MoekitError("The prompt is empty. Give some text.")
    from moekit.engine.inputs import prepare_request

    loader = model_options.build_loader()
    processor = loader.input_processor
    is_chat = not raw and (processor.supports_chat or system is not None)
    messages = [*build_system_messages(system), {"role": "user", "content": text}]
    inputs = messages if is_chat else text
    # Refuse a prompt that does not fit, or a bad option, before any weights are fetched.
    prepare_request(processor, loader.default_sampling_params, inputs, is_chat, overrides)
    if is_chat and processor.chat_format and processor.chat_format.is_fallback:
        logger.info("Using Mistral's instruction format. For a base model, add --raw.")

    stream = loader.load().stream(inputs, **overrides)
    if not as_json:
        print_stream(stream, sampling.max_tokens)
        return
    completion = stream.result()
    logprobs = [entry._asdict() for entry in completion.logprobs] if completion.logprobs else None
    print_json(dataclasses.asdict(completion) | {"logprobs": logprobs})


def build_system_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def print_stream(stream: "Stream", max_tokens: int | None) -> None:
    """Print a completion as it arrives, with reasoning on stderr, and warn if it is truncated."""
    try:
        for delta in stream.updates():
            print(delta.reasoning, end="", flush=True, file=sys.stderr)
            print(delta.text, end="", flush=True)
    finally:
        stream.close()
        print(flush=True)
    completion = stream.result()
    if completion.finish_reason == "length":
        reached_max_tokens = len(completion.token_ids) == max_tokens
        cause = "--max-tokens" if reached_max_tokens else "the end of the context"
        logger.warning(f"[cut short by {cause}]")


def open_stdin() -> TextIO:
    """Open stdin as UTF-8. Invalid bytes are passed on to the tokenizer, which refuses them."""
    return open(0, encoding="utf-8-sig", errors="surrogateescape", closefd=False)
