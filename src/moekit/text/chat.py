"""Conversations, as the token ids that the model was tuned on."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moekit.errors import MoekitError
from moekit.text.tokenizer import Tokenizer

Message = Mapping[str, Any]


class ChatFormat:
    """The date that a template writes is fixed here, so a conversation's start never changes."""

    def __init__(self, tokenizer: Tokenizer, mistral_by_default: bool = False) -> None:
        self._tokenizer, self._mistral_by_default = tokenizer, mistral_by_default
        self._now = datetime.now()
        source = tokenizer.settings.get("chat_template")
        if isinstance(source, list):
            source = {named["name"]: named["template"] for named in source}.get("default")
        self._source: str | None = source

    @property
    def exists(self) -> bool:
        return bool(self._source) or self._mistral_by_default

    @property
    def is_assumed(self) -> bool:
        """Mistral's own layout has no template, and does not say whether the model was tuned."""
        return self._mistral_by_default and not self._source

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """Ends where the assistant's answer begins. No message can spell a special token."""
        if not self.exists:
            raise MoekitError(
                "This model has no chat template. Use `generate` with a plain prompt, "
                "or an instruction-tuned model."
            )
        plain = _checked(messages)
        if self._is_mistral:
            return self._encode_mistral(plain)
        return self._tokenizer.encode_prompt(self._render(self._guarded(plain)))

    def _guarded(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._guarded(key): self._guarded(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._guarded(item) for item in value]
        return self._tokenizer.guard(value) if isinstance(value, str) else value

    @cached_property
    def _template(self) -> jinja2.Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _Generation],
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": self._now.strftime}
        return environment.from_string(self._source or "")

    def _render(self, messages: list[Message]) -> str:
        names = ("bos_token", "eos_token", "unk_token", "pad_token")
        tokens = {name: self._tokenizer.named(name) for name in names}
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None, **tokens
            )
        except jinja2.TemplateSyntaxError as error:
            raise MoekitError(
                f"The model's chat template is not valid Jinja: {error} Correct or replace it."
            ) from error
        except (jinja2.TemplateError, TypeError) as error:
            raise MoekitError(
                f"The model's chat template refused this conversation: {error}. "
                "Check the roles and their order."
            ) from error

    @cached_property
    def _is_mistral(self) -> bool:
        """Mistral's templates disagree on spaces. Its own encoding is used for all of them."""
        if not self._source:
            return True
        if "[INST]" not in self._source or self._tokenizer.id_of("[SYSTEM_PROMPT]") is not None:
            return False
        roles = {"s": "system", "a": "user", "b": "assistant", "c": "user"}

        def rendered(texts: str) -> str | None:
            with suppress(MoekitError):
                messages: list[Message] = [{"role": roles[t], "content": t} for t in texts]
                return self._render(messages).replace(" ", "")
            return None

        shape = "<s>[INST]{}a[/INST]b</s>[INST]{}c[/INST]"
        with_system = (None, shape.format("s\n\n", ""), shape.format("", "s\n\n"))
        return rendered("abc") == shape.format("", "") and rendered("sabc") in with_system

    def _encode_mistral(self, messages: list[Message]) -> list[int]:
        tokenizer = self._tokenizer
        turns: list[list[str]] = []
        for message in messages:
            if turns and turns[-1][0] == message["role"]:
                turns[-1][1] += "\n\n" + message["content"]
            elif message["role"] != "system":
                turns.append([message["role"], message["content"]])
        roles = [role for role, _ in turns]
        if roles != ["user", "assistant"] * (len(roles) // 2) + ["user"]:
            raise MoekitError(
                "This model needs user and assistant turns that begin and end with the user's. "
                "Check the roles and their order."
            )
        # Where [INST] has become a special token, the system text has moved to the last turn.
        marked = tokenizer.id_of("[INST]") is not None
        host = turns[-1 if marked else 0]
        system = [m["content"] for m in messages if m["role"] == "system" and m["content"]]
        host[1] = "\n\n".join([*system, host[1]])

        markup, ids = tokenizer.encode_markup, tokenizer.encode_markup("<s>")
        for role, text in turns:
            if role == "assistant":
                ids += tokenizer.encode(text.rstrip(" ") if marked else text) + markup("</s>")
            elif marked:
                ids += markup("[INST]") + tokenizer.encode(text) + markup("[/INST]")
            else:
                ids += tokenizer.encode(f"[INST] {text} [/INST]")
        return ids


def _checked(messages: Sequence[Message]) -> list[Message]:
    def is_message(message: object) -> bool:
        fields = message if isinstance(message, Mapping) else {}
        return all(isinstance(fields.get(key), str) for key in ("role", "content"))

    if not isinstance(messages, list | tuple) or not messages or not all(map(is_message, messages)):
        raise MoekitError(
            'A conversation is a list of messages like {"role": "user", "content": "Hello"}. '
            "Give each a role and its text."
        )
    return list(messages)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
