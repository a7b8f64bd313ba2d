"""A prompt and its options, checked and compiled. The engine's thread is left nothing to refuse."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from moekit.engine.sampling import Sampling
from moekit.engine.steering import routing_rule
from moekit.errors import MoekitError
from moekit.prompts import Prompts
from moekit.text.answer import END_THINK, THINK, Thinking
from moekit.text.chat import Ending
from moekit.text.tools import ToolUse

if TYPE_CHECKING:
    from moekit.text.constraint import CompiledGrammar

CHAT_OPTIONS = (
    *("tools", "tool_choice", "parallel_tool_calls"),
    *("template_options", "reasoning_effort", "add_generation_prompt", "continue_final_message"),
)


@dataclass(frozen=True)
class Order:
    prompts: Prompts
    ids: list[int]
    options: Sampling
    rule: np.ndarray | None = None
    continues: bool = False  # the answer goes on with the conversation's last message
    drops_space: bool = (
        False  # the text begins here, so SentencePiece's first space is no part of it
    )
    skipped_ids: Collection[int] = ()  # tokens that are left out of the text
    thinking: Thinking = "never"
    call_openers: tuple[str, ...] = ()
    grammar: "CompiledGrammar | None" = None
    is_json: bool = False  # a schema's or a call's, with no free text


def prepare(
    prompts: Prompts, defaults: Sampling, prompt: Any, is_chat: bool, given: Mapping[str, Any]
) -> Order:
    chat = {name: given.get(name) for name in CHAT_OPTIONS}
    options = defaults.updated(**{name: v for name, v in given.items() if name not in chat})
    if not is_chat and (misplaced := [name for name, v in chat.items() if v is not None]):
        raise MoekitError(f"{misplaced[0]} needs a conversation. Give messages to `chat`.")
    if is_chat and options.echo:
        raise MoekitError("echo needs a plain prompt. Use `generate`, or leave it out.")
    if options.stop:
        prompts.require_tokenizer()
    prompts.check_vocabulary(options.logit_bias.keys())
    prompts.check_vocabulary(options.stop_token_ids if options.min_tokens else ())
    rule = routing_rule(prompts.config, options.experts_per_token, options.disabled_experts)
    if options.return_experts and not prompts.config.sparse_layers:
        raise MoekitError("This model has no experts. Leave out the routing options.")

    use = ToolUse.of(chat["tools"], chat["tool_choice"], chat["parallel_tool_calls"])
    if use.callable and (kinds := options.structured_outputs.keys() - {"json_schema"}):
        raise MoekitError(f"{min(kinds)} cannot be combined with tools. Leave one of them out.")
    ending = Ending.of(chat["add_generation_prompt"], chat["continue_final_message"])
    continues = ending is Ending.OPEN_MESSAGE
    thinking: Thinking = "never"
    calls = grammar = None
    if is_chat:
        chat_format = prompts.require_chat_format()
        variables = chat_format.variables(chat["template_options"], chat["reasoning_effort"])
        ids = prompts.conversation(prompt, use.offered, variables, ending)
        thinking = chat_format.thinking_after(ids, prompt[-1] if continues else None)
        calls = chat_format.call_format if use.callable else None
        if False in (variables.get("enable_thinking"), variables.get("thinking")) and not continues:
            options, thinking = _without_thinking(prompts, options, thinking), "never"
    else:
        ids = prompts.raw(prompt)
    if options.return_experts and options.max_tokens != 0 and len(ids) == prompts.context:
        raise MoekitError(
            "The prompt fills the context, so no new token can be routed. Shorten it."
        )

    tokenizer, openers = prompts.tokenizer, calls.openers if calls else ()
    starts_message = is_chat and not (continues and prompt[-1].get("content"))
    drops_space = bool(tokenizer and tokenizer.adds_space) and (starts_message or options.echo)
    if calls or options.structured_outputs:
        output = next(iter(options.structured_outputs.items()), None)
        grammar = prompts.grammars.compile(output, use, calls, thinking, drops_space and is_chat)
    skipped_ids: Collection[int] = ()
    if tokenizer and options.skip_special_tokens:
        markers = [*map(tokenizer.id_of, (THINK, END_THINK, *openers))]  # which the parser needs
        skipped_ids = {i for i in tokenizer.special_ids if i is not None and i not in markers}
    return Order(
        prompts,
        ids,
        options,
        rule,
        continues=continues,
        drops_space=drops_space,
        skipped_ids=skipped_ids,
        thinking=thinking,
        call_openers=openers,
        grammar=grammar,
        is_json=options.json_schema is not None or use.required,
    )


def _without_thinking(prompts: Prompts, options: Sampling, thinking: Thinking) -> Sampling:
    """Where the template has not closed the model's thoughts, ban the token that opens them."""
    if thinking == "never":
        return options
    opener = prompts.require_tokenizer().id_of(THINK)
    if thinking == "already" or opener is None or opener >= prompts.config.vocab_size:
        raise MoekitError(
            "This model's thinking cannot be switched off. "
            "Leave out reasoning_effort and enable_thinking."
        )
    return options.updated(logit_bias={**options.logit_bias, opener: -100})
