"""Whatever a user gives as a prompt, as token ids that the model can take."""

import operator
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from moekit.config import ModelConfig
from moekit.engine.routing import build_routing_rule
from moekit.engine.sampling import SamplingParams
from moekit.errors import MoekitError, PromptTooLongError
from moekit.text.chat import ChatFormat, PromptEnding
from moekit.text.parsers import THINK_END, THINK_START, ReasoningState, Tool, ToolConfig
from moekit.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from moekit.text.structured_output.grammar import GrammarCompiler

Prompt = str | Sequence[int] | np.ndarray | torch.Tensor

LONGEST_TOKEN = 64
"""Characters. Text that averages more than this for each token is refused without encoding it."""

SLICE_CHARACTERS, SLICE_SLACK = 2**16, 64
"""Long text is first counted in slices, each of whose cuts may cost this many tokens."""


def is_batch(prompt: object) -> bool:
    if isinstance(prompt, np.ndarray | torch.Tensor):
        return prompt.ndim > 1
    return isinstance(prompt, list | tuple) and all(
        isinstance(item, str | list | tuple) or np.ndim(item) for item in prompt[:1]
    )


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(m, Mapping) for m in prompt[:1])


class InputProcessor:
    def __init__(
        self,
        config: ModelConfig,
        max_model_len: int,
        tokenizer: Tokenizer | None = None,
        eos_ids: Collection[int] = (),
        mistral_layout: bool = False,
    ) -> None:
        self.config, self.max_model_len, self.tokenizer = config, max_model_len, tokenizer
        self.eos_ids = eos_ids
        self.chat_format = ChatFormat(tokenizer, mistral_layout) if tokenizer else None

    @property
    def supports_chat(self) -> bool:
        return self.chat_format is not None and self.chat_format.is_available

    @cached_property
    def grammars(self) -> "GrammarCompiler":
        from moekit.text.structured_output.grammar import (
            GrammarCompiler,  # which plain requests need not wait for
        )

        return GrammarCompiler(self.require_tokenizer(), self.config.vocab_size, self.eos_ids)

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
        if isinstance(prompt, str):
            self._refuse_long(prompt)
            return self._checked(self.require_tokenizer().encode_prompt(prompt))
        ids = prompt.tolist() if isinstance(prompt, np.ndarray | torch.Tensor) else prompt
        if isinstance(ids, list | tuple | range):
            with suppress(TypeError):
                return self._checked([operator.index(token) for token in ids])
        raise MoekitError(
            f"Cannot use {prompt!r:.50} as a prompt. Give text or a list of token ids; "
            "messages go to `chat`."
        )

    def encode_chat(
        self,
        messages: Any,
        tools: Sequence[Tool] = (),
        options: Mapping[str, Any] | None = None,
        ending: PromptEnding = PromptEnding.GENERATION_PROMPT,
    ) -> list[int]:
        chat_format = self.require_chat_format()
        try:
            self._refuse_huge(len(str((messages, tools, options))))
            ids = chat_format.encode(messages, tools, options, ending, self._refuse_long)
            return self._checked(ids)
        except RecursionError:
            raise MoekitError("The conversation's JSON nests too deeply. Flatten it.") from None

    def _refuse_long(self, text: str) -> None:
        """Tokenizing takes some 200 bytes a character, so stop once the context is passed."""
        self._refuse_huge(len(text))
        if len(text) <= max(self.max_model_len, SLICE_CHARACTERS):
            return
        tokenizer, count = self.require_tokenizer(), 0
        for start in range(0, len(text), SLICE_CHARACTERS):
            count += len(
                tokenizer.encode_with_special_tokens(text[start : start + SLICE_CHARACTERS])
            )
            if (count := count - SLICE_SLACK) > self.max_model_len:
                raise self._too_long(f"more than {count:,} tokens")

    def _refuse_huge(self, characters: int) -> None:
        if characters > LONGEST_TOKEN * max(self.max_model_len, 1024):
            raise self._too_long(f"about {characters:,} characters")

    def _checked(self, ids: list[int]) -> list[int]:
        if not ids:
            raise MoekitError("The prompt is empty. Give at least one token.")
        if len(ids) > self.max_model_len:
            raise self._too_long(f"{len(ids):,} tokens")
        self.validate_token_ids(ids)
        return ids

    def validate_token_ids(self, ids: Collection[int]) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.config.vocab_size:
                raise MoekitError(
                    f"The token id {token} is outside the vocabulary. "
                    f"Use ids from 0 to {self.config.vocab_size - 1}."
                )

    def _too_long(self, length: str) -> PromptTooLongError:
        raisable = self.max_model_len < self.config.max_position_embeddings
        remedy = (
            f", or raise --context (up to {self.config.max_position_embeddings:,})"
            if raisable
            else ""
        )
        return PromptTooLongError(
            f"The prompt has {length}, and the context holds {self.max_model_len:,} tokens. "
            f"Shorten it{remedy}."
        )


# A prompt and its options, checked and compiled. The engine's thread is left nothing to refuse.

if TYPE_CHECKING:
    from moekit.text.structured_output.matcher import CompiledGrammar

CHAT_OPTIONS = (
    *("tools", "tool_choice", "parallel_tool_calls"),
    *("template_options", "reasoning_effort", "add_generation_prompt", "continue_final_message"),
)


@dataclass(frozen=True)
class PreparedRequest:
    input_processor: InputProcessor
    prompt_token_ids: list[int]
    sampling_params: SamplingParams
    routing_rule: np.ndarray | None = None
    continue_final_message: bool = False  # the answer goes on with the conversation's last message
    strip_leading_space: bool = (
        False  # the text begins here, so SentencePiece's first space is no part of it
    )
    skipped_token_ids: Collection[int] = ()  # tokens that are left out of the text
    reasoning_state: ReasoningState = "never"
    tool_call_start_tags: tuple[str, ...] = ()
    grammar: "CompiledGrammar | None" = None
    is_json: bool = False  # a schema's or a call's, with no free text


def prepare_request(
    prompts: InputProcessor,
    defaults: SamplingParams,
    prompt: Any,
    is_chat: bool,
    given: Mapping[str, Any],
) -> PreparedRequest:
    chat = {name: given.get(name) for name in CHAT_OPTIONS}
    options = defaults.with_overrides(**{name: v for name, v in given.items() if name not in chat})
    if not is_chat and (misplaced := [name for name, v in chat.items() if v is not None]):
        raise MoekitError(f"{misplaced[0]} needs a conversation. Give messages to `chat`.")
    if is_chat and options.echo:
        raise MoekitError("echo needs a plain prompt. Use `generate`, or leave it out.")
    if options.stop:
        prompts.require_tokenizer()
    prompts.validate_token_ids(options.logit_bias.keys())
    prompts.validate_token_ids(options.stop_token_ids if options.min_tokens else ())
    rule = build_routing_rule(prompts.config, options.experts_per_token, options.disabled_experts)
    if options.return_experts and not prompts.config.num_moe_layers:
        raise MoekitError("This model has no experts. Leave out the routing options.")

    use = ToolConfig.from_options(chat["tools"], chat["tool_choice"], chat["parallel_tool_calls"])
    if use.allowed_tools and (kinds := options.structured_outputs.keys() - {"json_schema"}):
        raise MoekitError(f"{min(kinds)} cannot be combined with tools. Leave one of them out.")
    ending = PromptEnding.from_options(
        chat["add_generation_prompt"], chat["continue_final_message"]
    )
    continues = ending is PromptEnding.OPEN_MESSAGE
    thinking: ReasoningState = "never"
    calls = grammar = None
    if is_chat:
        chat_format = prompts.require_chat_format()
        variables = chat_format.build_template_kwargs(
            chat["template_options"], chat["reasoning_effort"]
        )
        ids = prompts.encode_chat(prompt, use.tools, variables, ending)
        thinking = chat_format.get_reasoning_state(ids, prompt[-1] if continues else None)
        calls = chat_format.tool_call_format if use.allowed_tools else None
        if False in (variables.get("enable_thinking"), variables.get("thinking")) and not continues:
            options, thinking = _without_thinking(prompts, options, thinking), "never"
    else:
        ids = prompts.encode_prompt(prompt)
    if options.return_experts and options.max_tokens != 0 and len(ids) == prompts.max_model_len:
        raise MoekitError(
            "The prompt fills the context, so no new token can be routed. Shorten it."
        )

    tokenizer, openers = prompts.tokenizer, calls.start_tags if calls else ()
    starts_message = is_chat and not (continues and prompt[-1].get("content"))
    drops_space = bool(tokenizer and tokenizer.add_prefix_space) and (
        starts_message or options.echo
    )
    if calls or options.structured_outputs:
        output = next(iter(options.structured_outputs.items()), None)
        grammar = prompts.grammars.compile(output, use, calls, thinking, drops_space and is_chat)
    skipped_ids: Collection[int] = ()
    if tokenizer and options.skip_special_tokens:
        markers = [
            *map(tokenizer.token_to_id, (THINK_START, THINK_END, *openers))
        ]  # which the parser needs
        skipped_ids = {i for i in tokenizer.special_ids if i is not None and i not in markers}
    return PreparedRequest(
        prompts,
        ids,
        options,
        rule,
        continue_final_message=continues,
        strip_leading_space=drops_space,
        skipped_token_ids=skipped_ids,
        reasoning_state=thinking,
        tool_call_start_tags=openers,
        grammar=grammar,
        is_json=options.json_schema is not None or use.required,
    )


def _without_thinking(
    prompts: InputProcessor, options: SamplingParams, thinking: ReasoningState
) -> SamplingParams:
    """Where the template has not closed the model's thoughts, ban the token that opens them."""
    if thinking == "never":
        return options
    opener = prompts.require_tokenizer().token_to_id(THINK_START)
    if thinking == "already" or opener is None or opener >= prompts.config.vocab_size:
        raise MoekitError(
            "This model's thinking cannot be switched off. "
            "Leave out reasoning_effort and enable_thinking."
        )
    return options.with_overrides(logit_bias={**options.logit_bias, opener: -100})
