"""Input processing, which turns a user's prompt and options into a `PreparedRequest`.

Tokenization, validation and grammar compilation all happen here, on the caller's thread, so bad
input is refused before it reaches the engine.
"""

import operator
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from moekit.config import ModelConfig
from moekit.engine.routing import build_routing_rule
from moekit.engine.sampling import SamplingParams
from moekit.errors import MoekitError, PromptTooLongError
from moekit.text.chat import ChatFormat, PromptEnding
from moekit.text.parsers import (
    DEFAULT_OUTPUT_FORMAT,
    OutputFormat,
    ReasoningState,
    Tool,
    ToolConfig,
)
from moekit.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from moekit.text.structured_output.grammar import GrammarCompiler
    from moekit.text.structured_output.matcher import CompiledGrammar

Prompt = str | Sequence[int] | np.ndarray | torch.Tensor

CHAT_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "template_options",
    "reasoning_effort",
    "add_generation_prompt",
    "continue_final_message",
)
"""The options that apply only to a conversation. All others are fields of `SamplingParams`."""

MAX_CHARACTERS_PER_TOKEN = 64
"""Text that would need longer tokens than this to fit the context is refused untokenized."""

SLICE_CHARACTERS = 2**16
"""The tokens of a long text are first counted in slices of this length."""

SLICE_SLACK_TOKENS = 64
"""Cutting the text between two slices may add this many tokens to the count."""


def is_batch(prompt: object) -> bool:
    """Return whether this is a list of prompts or conversations, rather than a single one."""
    if isinstance(prompt, np.ndarray | torch.Tensor):
        return prompt.ndim > 1
    if not isinstance(prompt, list | tuple):
        return False
    return not prompt or isinstance(prompt[0], str | list | tuple) or np.ndim(prompt[0]) > 0


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


class InputProcessor:
    """Encodes prompts and conversations as token ids that fit the vocabulary and the context."""

    def __init__(
        self,
        config: ModelConfig,
        max_model_len: int,
        tokenizer: Tokenizer | None = None,
        eos_ids: Collection[int] = (),
        is_mistral_format: bool = False,
    ) -> None:
        self.config = config
        self.max_model_len = max_model_len
        self.tokenizer = tokenizer
        self.eos_ids = eos_ids
        self.chat_format = ChatFormat(tokenizer, is_mistral_format) if tokenizer else None

    @property
    def supports_chat(self) -> bool:
        return self.chat_format is not None and self.chat_format.is_available

    @property
    def output_format(self) -> OutputFormat:
        return self.chat_format.output_format if self.chat_format else DEFAULT_OUTPUT_FORMAT

    @cached_property
    def grammar_compiler(self) -> "GrammarCompiler":
        # Requests without a structured output should not wait for this import.
        from moekit.text.structured_output.grammar import GrammarCompiler

        return GrammarCompiler(
            self.require_tokenizer(), self.config.vocab_size, self.eos_ids, self.output_format
        )

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise MoekitError(
                "This model has no tokenizer.json or tokenizer.model, so it cannot read or write "
                "text. Add one to its folder, or use token ids from Python."
            )
        return self.tokenizer

    def require_chat_format(self) -> ChatFormat:
        self.require_tokenizer()
        assert self.chat_format is not None
        return self.chat_format

    def encode_prompt(self, prompt: Any) -> list[int]:
        """Tokenize text, or convert token ids to a list, and validate the result."""
        if isinstance(prompt, str):
            self._check_text_length(prompt)
            return self._validate_prompt(self.require_tokenizer().encode_prompt(prompt))
        ids = prompt.tolist() if isinstance(prompt, np.ndarray | torch.Tensor) else prompt
        if isinstance(ids, list | tuple | range):
            with suppress(TypeError):
                return self._validate_prompt([operator.index(token) for token in ids])
        raise MoekitError(
            f"Cannot use {prompt!r:.50} as a prompt. Give text or a list of token ids; "
            "messages go to `chat`."
        )

    def encode_chat(
        self,
        messages: Any,
        tools: Sequence[Tool] = (),
        template_kwargs: Mapping[str, Any] | None = None,
        ending: PromptEnding = PromptEnding.GENERATION_PROMPT,
    ) -> list[int]:
        """Apply the chat template to a conversation, and tokenize and validate the result."""
        chat_format = self.require_chat_format()
        try:
            self._check_num_characters(len(str((messages, tools, template_kwargs))))
            ids = chat_format.encode(
                messages, tools, template_kwargs, ending, self._check_text_length
            )
            return self._validate_prompt(ids)
        except RecursionError:
            raise MoekitError("The conversation's JSON nests too deeply. Flatten it.") from None

    def validate_token_ids(self, ids: Collection[int]) -> None:
        if not ids:
            return
        for token_id in (min(ids), max(ids)):
            if not 0 <= token_id < self.config.vocab_size:
                raise MoekitError(
                    f"The token id {token_id} is outside the vocabulary. "
                    f"Use ids from 0 to {self.config.vocab_size - 1}."
                )

    def _validate_prompt(self, ids: list[int]) -> list[int]:
        if not ids:
            raise MoekitError("The prompt is empty. Give at least one token.")
        if len(ids) > self.max_model_len:
            raise self._too_long_error(f"{len(ids):,} tokens")
        self.validate_token_ids(ids)
        return ids

    def _check_text_length(self, text: str) -> None:
        """Refuse overlong text early, since tokenizing takes about 200 bytes for each character."""
        self._check_num_characters(len(text))
        if len(text) <= max(self.max_model_len, SLICE_CHARACTERS):
            return
        tokenizer = self.require_tokenizer()
        min_num_tokens = 0
        for start in range(0, len(text), SLICE_CHARACTERS):
            ids = tokenizer.encode_with_special_tokens(text[start : start + SLICE_CHARACTERS])
            min_num_tokens += len(ids) - SLICE_SLACK_TOKENS
            if min_num_tokens > self.max_model_len:
                raise self._too_long_error(f"more than {min_num_tokens:,} tokens")

    def _check_num_characters(self, num_characters: int) -> None:
        if num_characters > MAX_CHARACTERS_PER_TOKEN * max(self.max_model_len, 1024):
            raise self._too_long_error(f"about {num_characters:,} characters")

    def _too_long_error(self, length: str) -> PromptTooLongError:
        remedy = "Shorten it"
        if self.max_model_len < self.config.max_position_embeddings:
            remedy += f", or raise --context (up to {self.config.max_position_embeddings:,})"
        return PromptTooLongError(
            f"The prompt has {length}, and the context holds {self.max_model_len:,} tokens. "
            f"{remedy}."
        )


@dataclass(frozen=True)
class PreparedRequest:
    """A tokenized prompt with validated options. It can be run any number of times."""

    input_processor: InputProcessor
    prompt_token_ids: list[int]
    sampling_params: SamplingParams
    routing_rule: np.ndarray | None = None
    continue_final_message: bool = False  # The output continues the conversation's last message.
    strip_leading_space: bool = False  # The output starts a text, so SentencePiece adds a space.
    skipped_token_ids: Collection[int] = ()  # These tokens are left out of the text.
    reasoning_state: ReasoningState = "never"
    tool_call_start_tags: tuple[str, ...] = ()
    grammar: "CompiledGrammar | None" = None
    is_json: bool = False  # The output follows a schema or is a tool call, with no free text.

    def with_overrides(
        self, *, seed: int | None = None, max_tokens: int | None = None
    ) -> "PreparedRequest":
        """Return a copy with another seed or length limit. `None` keeps the present value."""
        params = self.sampling_params.with_overrides(seed=seed, max_tokens=max_tokens)
        return replace(self, sampling_params=params)


def prepare_request(
    processor: InputProcessor,
    defaults: SamplingParams,
    prompt: Any,
    is_chat: bool,
    options: Mapping[str, Any],
) -> PreparedRequest:
    """Tokenize a prompt or conversation, validate its options and compile its grammar."""
    chat_options = {name: options.get(name) for name in CHAT_OPTIONS}
    params = defaults.with_overrides(
        **{name: value for name, value in options.items() if name not in chat_options}
    )
    for name, value in chat_options.items():
        if value is not None and not is_chat:
            raise MoekitError(f"{name} needs a conversation. Give messages to `chat`.")
    if is_chat and params.echo:
        raise MoekitError("echo needs a plain prompt. Use `generate`, or leave it out.")
    if params.stop:
        processor.require_tokenizer()
    processor.validate_token_ids(params.logit_bias.keys())
    if params.min_tokens:  # It bans the stop tokens, whose ids then index the logits.
        processor.validate_token_ids(params.stop_token_ids)

    config = processor.config
    routing_rule = build_routing_rule(config, params.experts_per_token, params.disabled_experts)
    if params.return_experts and not config.num_moe_layers:
        raise MoekitError("This model has no experts. Leave out the routing options.")

    tool_config = ToolConfig.from_options(
        chat_options["tools"], chat_options["tool_choice"], chat_options["parallel_tool_calls"]
    )
    conflicts = params.structured_outputs.keys() - {"json_schema"}
    if tool_config.allowed_tools and conflicts:
        raise MoekitError(f"{min(conflicts)} cannot be combined with tools. Leave one of them out.")

    ending = PromptEnding.from_options(
        chat_options["add_generation_prompt"], chat_options["continue_final_message"]
    )
    continues_message = ending is PromptEnding.OPEN_MESSAGE
    reasoning_state: ReasoningState = "never"
    tool_call_format = None
    if is_chat:
        chat_format = processor.require_chat_format()
        template_kwargs = chat_format.build_template_kwargs(
            chat_options["template_options"], chat_options["reasoning_effort"]
        )
        ids = processor.encode_chat(prompt, tool_config.tools, template_kwargs, ending)
        open_message = prompt[-1] if continues_message else None
        reasoning_state = chat_format.get_reasoning_state(ids, open_message)
        if tool_config.allowed_tools:
            tool_call_format = chat_format.tool_call_format
        switches = (template_kwargs.get("enable_thinking"), template_kwargs.get("thinking"))
        if False in switches and not continues_message:
            params = _disable_reasoning(processor, params, reasoning_state)
            reasoning_state = "never"
    else:
        ids = processor.encode_prompt(prompt)
    if params.return_experts and params.max_tokens != 0 and len(ids) == processor.max_model_len:
        raise MoekitError(
            "The prompt fills the context, so no new token can be routed. Shorten it."
        )

    tokenizer = processor.tokenizer
    starts_message = is_chat and not (continues_message and prompt[-1].get("content"))
    adds_prefix_space = bool(tokenizer and tokenizer.add_prefix_space)
    strip_leading_space = adds_prefix_space and (starts_message or params.echo)

    grammar = None
    if tool_call_format or params.structured_outputs:
        grammar = processor.grammar_compiler.compile(
            next(iter(params.structured_outputs.items()), None),
            tool_config,
            tool_call_format,
            reasoning_state,
            strip_leading_space and is_chat,
        )

    start_tags = tool_call_format.start_tags if tool_call_format else ()
    skipped_ids: Collection[int] = ()
    if tokenizer and params.skip_special_tokens:
        # The output parser must still see the tags of reasoning and of tool calls.
        tags = (*processor.output_format.reasoning_tags, *start_tags)
        tag_ids = [tokenizer.token_to_id(tag) for tag in tags]
        skipped_ids = {i for i in tokenizer.special_ids if i is not None and i not in tag_ids}

    return PreparedRequest(
        processor,
        ids,
        params,
        routing_rule,
        continue_final_message=continues_message,
        strip_leading_space=strip_leading_space,
        skipped_token_ids=skipped_ids,
        reasoning_state=reasoning_state,
        tool_call_start_tags=start_tags,
        grammar=grammar,
        is_json=params.json_schema is not None or tool_config.required,
    )


def _disable_reasoning(
    processor: InputProcessor, params: SamplingParams, reasoning_state: ReasoningState
) -> SamplingParams:
    """Ban the token that starts reasoning, unless the template has already ruled reasoning out."""
    if reasoning_state == "never":
        return params
    start_id = processor.require_tokenizer().token_to_id(
        processor.output_format.reasoning_start_tag
    )
    if reasoning_state == "already" or start_id is None or start_id >= processor.config.vocab_size:
        raise MoekitError(
            "This model's reasoning cannot be switched off. "
            "Leave out reasoning_effort and enable_thinking."
        )
    return params.with_overrides(logit_bias={**params.logit_bias, start_id: -100})
