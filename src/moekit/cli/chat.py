"""`moekit chat`: a conversation in the terminal."""

import logging
import re
import sys
from collections.abc import Iterator

from moekit.cli.generate import build_system_messages, open_stdin, print_stream
from moekit.cli.model_options import ModelOptions
from moekit.cli.options import SystemOption, option_group
from moekit.cli.sampling_options import SamplingOptions
from moekit.errors import MoekitError

logger = logging.getLogger(__name__)

USAGE_HINT = "Ctrl-C stops a reply, /clear forgets the history, and Ctrl-D exits."


@option_group("model_options", ModelOptions)
@option_group("sampling", SamplingOptions, exclude=("ignore_eos", "logprobs", "return_experts"))
def chat(
    model_options: ModelOptions, sampling: SamplingOptions, system: SystemOption = None
) -> None:
    """Chat with a model in the terminal.

    Ctrl-C stops a reply, /clear forgets the history, and Ctrl-D exits.

    If stdin is a pipe, each line is a message.
    """
    overrides = sampling.to_overrides()
    from moekit.engine.inputs import prepare_request

    loader = model_options.build_loader()
    # Refuse a model without a chat template, or a bad option, before any weights are fetched.
    probe = [*build_system_messages(system), {"role": "user", "content": "Hi"}]
    prepare_request(loader.input_processor, loader.default_sampling_params, probe, True, overrides)

    llm = loader.load()
    history = build_system_messages(system)
    is_interactive = sys.stdin.isatty()
    for text in map(str.strip, _read_terminal_messages() if is_interactive else open_stdin()):
        if text in ("/exit", "/quit"):
            break
        if text == "/clear":
            history = build_system_messages(system)
        elif re.fullmatch(r"/\w+", text):
            logger.info(USAGE_HINT)
        elif text:
            messages = [*history, {"role": "user", "content": text}]
            stream = None
            try:
                stream = llm.stream(messages, **overrides)
                print_stream(stream, sampling.max_tokens)
            except (KeyboardInterrupt, MoekitError) as error:
                if not is_interactive:
                    raise
                logger.warning(f"error: {error} {USAGE_HINT}" if str(error) else "[stopped]")
            if stream and stream.text:
                history = [*messages, {"role": "assistant", "content": stream.text}]


def _read_terminal_messages() -> Iterator[str]:
    """Read messages with line editing. Several lines that are pasted at once are one message."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    logger.info(USAGE_HINT)
    session: PromptSession[str] = PromptSession(output=create_output(always_prefer_tty=True))
    while True:
        try:
            yield session.prompt("\n>>> ")
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
