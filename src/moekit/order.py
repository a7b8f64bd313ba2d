"""A prompt and its options, checked and compiled. The engine's thread is left nothing to refuse."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from moekit.engine.sampling import Sampling
from moekit.engine.steering import routing_rule
from moekit.errors import MoekitError
from moekit.prompts import Prompts
from moekit.text.answer import Thinking
from moekit.text.tools import ToolUse

if TYPE_CHECKING:
    from moekit.text.grammar import Constraint

CHAT_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "template_options")


@dataclass(frozen=True)
class Order:
    prompts: Prompts
    ids: list[int]
    options: Sampling
    is_chat: bool = False
    rule: np.ndarray | None = None
    thinking: Thinking = "never"
    call_openers: tuple[str, ...] = ()
    constraint: "Constraint | None" = None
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
    rule = routing_rule(prompts.config, options.experts_per_token, options.disabled_experts)
    if options.return_experts and not prompts.config.sparse_layers:
        raise MoekitError("This model has no experts. Leave out the routing options.")

    use = ToolUse.of(chat["tools"], chat["tool_choice"], chat["parallel_tool_calls"])
    thinking: Thinking = "never"
    calls = constraint = None
    if is_chat:
        ids = prompts.conversation(prompt, use.offered, chat["template_options"])
        assert prompts.chat_format is not None
        thinking = prompts.chat_format.thinking_after(ids)
        calls = prompts.chat_format.call_format if use.callable else None
    else:
        ids = prompts.raw(prompt)
    if options.return_experts and options.max_tokens != 0 and len(ids) == prompts.context:
        raise MoekitError(
            "The prompt fills the context, so no new token can be routed. Shorten it."
        )
    if calls or options.json_schema is not None:
        constraint = prompts.grammars.constraint(options.json_schema, use, calls, thinking)
    openers = calls.openers if calls else ()
    is_json = options.json_schema is not None or use.required
    return Order(prompts, ids, options, is_chat, rule, thinking, openers, constraint, is_json)
