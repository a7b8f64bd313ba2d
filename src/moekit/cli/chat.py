import logging
import re
import sys
from collections.abc import Iterator

from typer import Context

from moekit import DEFAULT_MODEL
from moekit.cli import options as o
from moekit.cli.generate import build_system_messages, open_stdin, print_stream
from moekit.cli.model_options import ModelOptions
from moekit.errors import MoekitError

logger = logging.getLogger(__name__)

HELP = "Ctrl-C stops an answer, /clear starts afresh, Ctrl-D leaves."


def chat(
    command: Context,
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    context: o.ContextLength = None,
    threads: o.Threads = None,
    memory: o.Memory = None,
    expert_parallel: o.ExpertParallel = 1,
    tensor_parallel: o.TensorParallel = 1,
    system: o.System = None,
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
) -> None:
    """Hold a conversation. Ctrl-C stops an answer, /clear starts afresh, Ctrl-D leaves."""
    sampling = o.parse_sampling_options(command)
    from moekit.engine.inputs import prepare_request

    loader = ModelOptions.from_context(command).build_loader()
    # Refuse a model without a chat template, or a bad option, before any weights are fetched.
    prepare_request(
        loader.input_processor,
        loader.default_sampling_params,
        [*build_system_messages(system), {"role": "user", "content": "Hi"}],
        True,
        sampling,
    )
    llm, history, interactive = loader.load(), build_system_messages(system), sys.stdin.isatty()
    for text in map(str.strip, _typed_lines() if interactive else open_stdin()):
        if text in ("/exit", "/quit"):
            break
        if text == "/clear":
            history = build_system_messages(system)
        elif re.fullmatch(r"/\w+", text):
            logger.info(HELP)
        elif text:
            stream, messages = None, [*history, {"role": "user", "content": text}]
            try:
                stream = llm.stream(messages, **sampling)
                print_stream(stream, max_tokens)
            except (KeyboardInterrupt, MoekitError) as error:
                if not interactive:
                    raise
                logger.info(f"error: {error} {HELP}" if str(error) else "[stopped]")
            if stream and stream.text:
                history = [*messages, {"role": "assistant", "content": stream.text}]


def _typed_lines() -> Iterator[str]:
    """Messages from the terminal, with line editing. A pasted block of lines is one message."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    logger.info(HELP)
    session: PromptSession[str] = PromptSession(output=create_output(always_prefer_tty=True))
    while True:
        try:
            yield session.prompt("\n>>> ")
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
