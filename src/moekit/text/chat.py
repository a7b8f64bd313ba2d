"""Conversations, as the token ids that the model was tuned on."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from enum import Enum, auto
from functools import cached_property
from typing import Any

from moekit.errors import MoekitError
from moekit.text.messages import Message, normalize_messages
from moekit.text.mistral import encode_mistral
from moekit.text.parsers import (
    GRANITE_TOOL_FORMAT,
    HERMES_TOOL_FORMAT,
    MISTRAL_TOOL_FORMAT,
    THINK_END,
    THINK_START,
    ReasoningState,
    Tool,
    ToolCallFormat,
)
from moekit.text.template import ChatTemplate
from moekit.text.tokenizer import Tokenizer

NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
RESERVED = ("messages", "tools", "add_generation_prompt", *NAMED_TOKENS)
CUT = "moekitcut7d1e "
"""Marks where an open message ends. If its space vanishes, the template trims messages."""


class PromptEnding(Enum):
    """What follows a conversation's last message."""

    GENERATION_PROMPT = auto()  # the opening of a new turn of the assistant's
    CLOSED_MESSAGE = auto()  # only the end of its own turn
    OPEN_MESSAGE = auto()  # nothing, so that the model continues it

    @classmethod
    def from_options(
        cls, add_generation_prompt: Any, continue_final_message: Any
    ) -> "PromptEnding":
        """From transformers' two options, either of which may be `None`."""
        match add_generation_prompt, continue_final_message:
            case True | None, False | None:
                return cls.GENERATION_PROMPT
            case False, False | None:
                return cls.CLOSED_MESSAGE
            case False | None, True:
                return cls.OPEN_MESSAGE
        raise MoekitError(
            "add_generation_prompt and continue_final_message take true or false, and cannot both "
            "be true. Leave one of them out."
        )


class ChatFormat:
    def __init__(
        self, tokenizer: Tokenizer, mistral_by_default: bool = False, now: datetime | None = None
    ) -> None:
        now = now or datetime.now()
        self._tokenizer, self._mistral_by_default = tokenizer, mistral_by_default
        given = tokenizer.config.get("chat_template") or ""
        sources = (
            {n["name"]: n["template"] for n in given}
            if isinstance(given, list)
            else {"default": given}
        )
        constants: dict[str, Any] = {
            name: tokenizer.get_special_token(name) for name in NAMED_TOKENS
        }
        constants |= {"add_generation_prompt": True, "tools": None, "documents": None}
        self._template = ChatTemplate(sources.get("default", ""), constants, now)
        self._tool_template = (
            ChatTemplate(sources["tool_use"], constants, now)
            if "tool_use" in sources
            else self._template
        )

    @property
    def is_available(self) -> bool:
        return bool(self._template.source) or self._mistral_by_default

    @property
    def is_fallback(self) -> bool:
        """Mistral's own layout has no template, and does not say whether the model was tuned."""
        return self._mistral_by_default and not self._template.source

    @cached_property
    def tool_call_format(self) -> ToolCallFormat | None:
        source = self._tool_template.source
        if self._is_mistral or MISTRAL_TOOL_FORMAT.start_tags[0] in source:
            return (
                MISTRAL_TOOL_FORMAT
                if self._tokenizer.token_to_id(MISTRAL_TOOL_FORMAT.start_tags[0]) is not None
                else None
            )
        if (
            "<|start_of_role|>" in source
            and self._tokenizer.token_to_id(GRANITE_TOOL_FORMAT.start_tags[0]) is not None
        ):
            return GRANITE_TOOL_FORMAT
        return (
            HERMES_TOOL_FORMAT
            if HERMES_TOOL_FORMAT.start_tags[0] in source and "<function=" not in source
            else None
        )

    def build_template_kwargs(self, options: Any, reasoning_effort: Any = None) -> dict[str, Any]:
        """A request's variables for the template. One that would have no effect is refused."""
        if not isinstance(options := options or {}, Mapping) or options.keys() & set(RESERVED):
            raise MoekitError(f"Template options must be a mapping without {', '.join(RESERVED)}.")
        read = (
            set()
            if self._is_mistral
            else self._template.variable_names | self._tool_template.variable_names
        )
        variables = dict(options)

        def assign(name: str, value: Any) -> None:
            if variables.setdefault(name, value) != value:
                raise MoekitError(f"The options give {name} two different values. Keep one.")

        if reasoning_effort == "none":
            assign("enable_thinking", False)
        if reasoning_effort not in (None, "none") or (
            reasoning_effort and "reasoning_effort" in read
        ):
            assign("reasoning_effort", reasoning_effort)
        if "enable_thinking" in variables and "enable_thinking" not in read and "thinking" in read:
            assign("thinking", variables.pop("enable_thinking"))  # DeepSeek's and Granite's name
        # Clients switch thinking off whatever the model, and what is not there is off already.
        if unread := [name for name, value in variables.items() if value and name not in read]:
            raise MoekitError(
                f"This model's chat template does not read {unread[0]!s:.50}. Leave it out."
            )
        return variables

    def get_reasoning_state(
        self, prompt: list[int], continued: Message | None = None
    ) -> ReasoningState:
        """A template may open the model's thoughts for it, or close them to skip them."""
        if "think>" not in self._template.source:
            return "never"
        if continued and (begun := normalize_messages([continued])[0]["content"].lstrip()):
            return (
                "already" if begun.startswith(THINK_START) and THINK_END not in begun else "never"
            )
        ending = self._tokenizer.decode(prompt[-8:]).rstrip()
        if ending.endswith(THINK_END):
            return "never"
        return "already" if ending.endswith(THINK_START) else "maybe"

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        options: Mapping[str, Any] | None = None,
        ending: PromptEnding = PromptEnding.GENERATION_PROMPT,
        check_length: Callable[[str], None] = lambda text: None,
    ) -> list[int]:
        """The conversation's token ids, in which no message can spell a special token.

        `check_length` sees the text before it is tokenized, and may raise.
        """
        if not self.is_available:
            raise MoekitError(
                "This model has no chat template. Use `generate` with a plain prompt, "
                "or an instruction-tuned model."
            )
        plain, options = normalize_messages(messages), options or {}
        if (
            tools or any("tool_calls" in message for message in plain)
        ) and not self.tool_call_format:
            raise MoekitError(
                "This model has no format for tool calls that moekit knows. "
                "Leave out the tools, or use json_schema."
            )
        is_open = ending is PromptEnding.OPEN_MESSAGE
        if is_open and "tool_calls" in plain[-1]:
            raise MoekitError("A message with tool calls cannot be continued. Give it only text.")
        if self._is_mistral:
            check_length("".join(_texts(plain)))
            ids = encode_mistral(
                self._tokenizer, plain, tools, ending is not PromptEnding.GENERATION_PROMPT
            )
            return ids[:-1] if is_open else ids
        variables = self._guarded({**options, "messages": plain, "tools": list(tools) or None})
        if self.tool_call_format is GRANITE_TOOL_FORMAT:
            self._complete_for_granite(variables["messages"], variables["tools"])
        if is_open:
            variables["messages"][-1]["content"] += CUT
        template = self._tool_template if tools else self._template
        text = template.render(
            **variables, add_generation_prompt=ending is PromptEnding.GENERATION_PROMPT
        )
        check_length(text)
        return self._tokenizer.encode_prompt(_up_to_cut(text) if is_open else text)

    def _guarded(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._guarded(key): self._guarded(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._guarded(item) for item in value]
        return self._tokenizer.escape_special_tokens(value) if isinstance(value, str) else value

    def _complete_for_granite(
        self, messages: list[dict[str, Any]], tools: list[Tool] | None
    ) -> None:
        """Its templates drop earlier calls, and with a system message, how to make a call."""
        has_call_role = (
            "assistant_tool_call" in self._template.source
        )  # 3.0, which writes the opener
        for message in messages:
            if message["role"] == "tool":
                message["role"] = "tool_response"
            if calls := message.pop("tool_calls", None):
                written = json.dumps([call["function"] for call in calls], ensure_ascii=False)
                if has_call_role:
                    message |= {"role": "assistant_tool_call", "content": written}
                else:
                    message["content"] += GRANITE_TOOL_FORMAT.start_tags[0] + written
        if tools and messages[0]["role"] == "system" and self._tool_instruction:
            messages[0]["content"] += "\n\n" + self._tool_instruction

    @cached_property
    def _tool_instruction(self) -> str:
        """The sentences that tools add to the template's own system message."""
        messages, tool = (
            [{"role": "user", "content": ""}],
            {"type": "function", "function": {"name": "f"}},
        )
        texts = [self._template.render(messages=messages, tools=tools) for tools in ([tool], None)]
        parting = next((i for i, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), 0)
        start = texts[0].rfind(". ", 0, parting) + 2
        added = texts[0][start:].partition(self._tokenizer.get_special_token("eos_token"))[0]
        return added if GRANITE_TOOL_FORMAT.start_tags[0] in added else ""

    @cached_property
    def _is_mistral(self) -> bool:
        """Mistral's templates disagree on spaces. Its own encoding is used for all of them."""
        if not (source := self._template.source):
            return True
        if "[INST]" not in source or self._tokenizer.token_to_id("[SYSTEM_PROMPT]") is not None:
            return False
        roles = {"s": "system", "a": "user", "b": "assistant", "c": "user"}

        def rendered(texts: str) -> str | None:
            with suppress(MoekitError):
                messages = [{"role": roles[t], "content": t} for t in texts]
                return self._template.render(messages=messages).replace(" ", "")
            return None

        shape = "<s>[INST]{}a[/INST]b</s>[INST]{}c[/INST]"
        with_system = (None, shape.format("s\n\n", ""), shape.format("", "s\n\n"))
        return rendered("abc") == shape.format("", "") and rendered("sabc") in with_system


def _up_to_cut(text: str) -> str:
    before, cut, after = text.rpartition(CUT.strip())
    if not cut:
        raise MoekitError(
            "The model's chat template drops the last message, so it cannot be continued. "
            "Leave out continue_final_message."
        )
    return before if after.startswith(" ") else before.rstrip()


def _texts(messages: Sequence[Message]) -> Iterator[str]:
    for message in messages:
        yield message["content"]
        for call in message.get("tool_calls", ()):
            yield json.dumps(call["function"], ensure_ascii=False)
