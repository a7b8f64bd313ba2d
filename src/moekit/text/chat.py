"""Applying a chat template: from a conversation to the token ids that a model was tuned on."""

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
    OutputFormat,
    ReasoningState,
    Tool,
    ToolCallFormat,
)
from moekit.text.template import ChatTemplate
from moekit.text.tokenizer import Tokenizer

SPECIAL_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")
RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", *SPECIAL_TOKEN_NAMES)
END_SENTINEL = "moekitcut7d1e "
"""This marks the end of a message to be continued. A template that trims drops its space."""


class PromptEnding(Enum):
    """What the prompt has after the conversation's last message."""

    GENERATION_PROMPT = auto()  # The prompt opens a new assistant turn.
    CLOSED_MESSAGE = auto()  # The prompt only closes the last message's turn.
    OPEN_MESSAGE = auto()  # Nothing follows, so the model continues the last message.

    @classmethod
    def from_options(
        cls, add_generation_prompt: Any, continue_final_message: Any
    ) -> "PromptEnding":
        """Interpret transformers' two options, either of which may be `None`."""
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
    """A checkpoint's chat template, and the output format that it implies.

    With `mistral_by_default`, a tokenizer without a chat template gets Mistral's instruction
    format. `now` is the date that the template sees.
    """

    def __init__(
        self, tokenizer: Tokenizer, mistral_by_default: bool = False, now: datetime | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._mistral_by_default = mistral_by_default
        configured = tokenizer.config.get("chat_template") or ""
        if isinstance(configured, list):
            sources = {entry["name"]: entry["template"] for entry in configured}
        else:
            sources = {"default": configured}
        defaults: dict[str, Any] = {"add_generation_prompt": True, "tools": None, "documents": None}
        defaults |= {name: tokenizer.get_special_token(name) for name in SPECIAL_TOKEN_NAMES}
        now = now or datetime.now()
        self._template = ChatTemplate(sources.get("default", ""), defaults, now)
        self._tool_template = self._template
        if "tool_use" in sources:
            self._tool_template = ChatTemplate(sources["tool_use"], defaults, now)

    @property
    def is_available(self) -> bool:
        return bool(self._template.source) or self._mistral_by_default

    @property
    def is_fallback(self) -> bool:
        """Whether Mistral's instruction format is assumed.

        A checkpoint in Mistral's own layout has no chat template, and does not say whether it was
        tuned for chat.
        """
        return self._mistral_by_default and not self._template.source

    @cached_property
    def output_format(self) -> OutputFormat:
        """How the model writes its reasoning and its tool calls."""
        return OutputFormat(tool_call_format=self._detect_tool_call_format())

    @property
    def tool_call_format(self) -> ToolCallFormat | None:
        return self.output_format.tool_call_format

    def build_template_kwargs(self, options: Any, reasoning_effort: Any = None) -> dict[str, Any]:
        """Return a request's template variables, and refuse any that would have no effect."""
        options = options or {}
        if not isinstance(options, Mapping) or options.keys() & set(RESERVED_VARIABLES):
            raise MoekitError(
                f"Template options must be a mapping without {', '.join(RESERVED_VARIABLES)}."
            )
        known: set[str] = set()
        if not self._is_mistral:
            known = self._template.variable_names | self._tool_template.variable_names
        variables = dict(options)

        def assign(name: str, value: Any) -> None:
            if variables.setdefault(name, value) != value:
                raise MoekitError(f"The options give {name} two different values. Keep one.")

        if reasoning_effort == "none":
            assign("enable_thinking", False)
            if "reasoning_effort" in known:
                assign("reasoning_effort", reasoning_effort)
        elif reasoning_effort is not None:
            assign("reasoning_effort", reasoning_effort)
        # DeepSeek's and Granite's templates name the switch `thinking`.
        if (
            "enable_thinking" in variables
            and "enable_thinking" not in known
            and "thinking" in known
        ):
            assign("thinking", variables.pop("enable_thinking"))
        # False values pass, since clients switch reasoning off even for models that have none.
        if unknown := [name for name, value in variables.items() if value and name not in known]:
            raise MoekitError(
                f"This model's chat template does not read {unknown[0]!s:.50}. Leave it out."
            )
        return variables

    def get_reasoning_state(
        self, prompt: list[int], continued: Message | None = None
    ) -> ReasoningState:
        """Return whether the completion of `prompt` starts inside reasoning, or may open it.

        A template may open the reasoning for the model, or close it so that the model skips it.
        `continued` is the last message, if the model is to continue it.
        """
        start_tag = self.output_format.reasoning_start_tag
        end_tag = self.output_format.reasoning_end_tag
        if start_tag.removeprefix("<") not in self._template.source:  # This matches either tag.
            return "never"
        if continued and (content := normalize_messages([continued])[0]["content"].lstrip()):
            is_open = content.startswith(start_tag) and end_tag not in content
            return "already" if is_open else "never"
        tail = self._tokenizer.decode(prompt[-8:]).rstrip()
        if tail.endswith(end_tag):
            return "never"
        return "already" if tail.endswith(start_tag) else "maybe"

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        options: Mapping[str, Any] | None = None,
        ending: PromptEnding = PromptEnding.GENERATION_PROMPT,
        check_length: Callable[[str], None] = lambda text: None,
    ) -> list[int]:
        """Return a conversation's token ids. No text in a message becomes a special token.

        `check_length` is called with the text before it is tokenized, and may raise.
        """
        if not self.is_available:
            raise MoekitError(
                "This model has no chat template. Use `generate` with a plain prompt, "
                "or an instruction-tuned model."
            )
        messages = normalize_messages(messages)
        uses_tools = tools or any("tool_calls" in message for message in messages)
        if uses_tools and not self.tool_call_format:
            raise MoekitError(
                "This model has no format for tool calls that moekit knows. "
                "Leave out the tools, or use json_schema."
            )
        is_open = ending is PromptEnding.OPEN_MESSAGE
        add_generation_prompt = ending is PromptEnding.GENERATION_PROMPT
        if is_open and "tool_calls" in messages[-1]:
            raise MoekitError("A message with tool calls cannot be continued. Give it only text.")
        if self._is_mistral:
            check_length("".join(_iter_texts(messages)))
            ids = encode_mistral(
                self._tokenizer, messages, tools, ends_with_assistant=not add_generation_prompt
            )
            return ids[:-1] if is_open else ids

        variables = {**(options or {}), "messages": messages, "tools": list(tools) or None}
        variables = self._escape(variables)
        if self.tool_call_format is GRANITE_TOOL_FORMAT:
            self._adapt_for_granite(variables["messages"], variables["tools"])
        if is_open:
            variables["messages"][-1]["content"] += END_SENTINEL
        template = self._tool_template if tools else self._template
        text = template.render(**variables, add_generation_prompt=add_generation_prompt)
        check_length(text)
        return self._tokenizer.encode_prompt(_cut_at_sentinel(text) if is_open else text)

    def _escape(self, value: Any) -> Any:
        """Return a deep copy of `value` in which special tokens are escaped in every string."""
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(item) for item in value]
        return self._tokenizer.escape_special_tokens(value) if isinstance(value, str) else value

    def _has_token(self, token: str) -> bool:
        return self._tokenizer.token_to_id(token) is not None

    def _detect_tool_call_format(self) -> ToolCallFormat | None:
        source = self._tool_template.source
        if self._is_mistral or MISTRAL_TOOL_FORMAT.start_tag in source:
            return MISTRAL_TOOL_FORMAT if self._has_token(MISTRAL_TOOL_FORMAT.start_tag) else None
        if "<|start_of_role|>" in source and self._has_token(GRANITE_TOOL_FORMAT.start_tag):
            return GRANITE_TOOL_FORMAT
        if HERMES_TOOL_FORMAT.start_tag in source and "<function=" not in source:
            return HERMES_TOOL_FORMAT
        return None

    def _adapt_for_granite(self, messages: list[dict[str, Any]], tools: list[Tool] | None) -> None:
        """Add to `messages` what Granite's chat templates would leave out.

        They drop earlier tool calls. Given a system message, they also drop the instruction that
        says how to call a tool.
        """
        # Granite 3.0 has a role for tool calls, for which its template writes the start tag.
        has_tool_call_role = "assistant_tool_call" in self._template.source
        for message in messages:
            if message["role"] == "tool":
                message["role"] = "tool_response"
            if tool_calls := message.pop("tool_calls", None):
                text = json.dumps([call["function"] for call in tool_calls], ensure_ascii=False)
                if has_tool_call_role:
                    message |= {"role": "assistant_tool_call", "content": text}
                else:
                    message["content"] += GRANITE_TOOL_FORMAT.start_tag + text
        if tools and messages[0]["role"] == "system" and self._granite_tool_instruction:
            messages[0]["content"] += "\n\n" + self._granite_tool_instruction

    @cached_property
    def _granite_tool_instruction(self) -> str:
        """The sentences that the template adds to its default system message when given tools."""
        messages = [{"role": "user", "content": ""}]
        tool = {"type": "function", "function": {"name": "f"}}
        with_tools = self._template.render(messages=messages, tools=[tool])
        without_tools = self._template.render(messages=messages, tools=None)
        pairs = enumerate(zip(with_tools, without_tools, strict=False))
        first_difference = next((index for index, (a, b) in pairs if a != b), 0)
        start = with_tools.rfind(". ", 0, first_difference) + 2
        added = with_tools[start:].partition(self._tokenizer.get_special_token("eos_token"))[0]
        return added if GRANITE_TOOL_FORMAT.start_tag in added else ""

    @cached_property
    def _is_mistral(self) -> bool:
        """Whether `encode_mistral` replaces the template.

        Mistral's published templates disagree on spaces, so any template that renders Mistral's
        format, spaces aside, gets the reference encoding.
        """
        if not (source := self._template.source):
            return True
        if "[INST]" not in source or self._has_token("[SYSTEM_PROMPT]"):
            return False
        roles = {"s": "system", "a": "user", "b": "assistant", "c": "user"}

        def render(letters: str) -> str | None:
            """Render one message for each letter, or return None if the template refuses."""
            with suppress(MoekitError):
                messages = [{"role": roles[letter], "content": letter} for letter in letters]
                return self._template.render(messages=messages).replace(" ", "")
            return None

        expected = "<s>[INST]{}a[/INST]b</s>[INST]{}c[/INST]"
        # A system message may be refused, or be put into the first or the last user turn.
        with_system = (None, expected.format("s\n\n", ""), expected.format("", "s\n\n"))
        return render("abc") == expected.format("", "") and render("sabc") in with_system


def _cut_at_sentinel(text: str) -> str:
    before, sentinel, after = text.rpartition(END_SENTINEL.strip())
    if not sentinel:
        raise MoekitError(
            "The model's chat template drops the last message, so it cannot be continued. "
            "Leave out continue_final_message."
        )
    return before if after.startswith(" ") else before.rstrip()


def _iter_texts(messages: Sequence[Message]) -> Iterator[str]:
    for message in messages:
        yield message["content"]
        for tool_call in message.get("tool_calls", ()):
            yield json.dumps(tool_call["function"], ensure_ascii=False)
