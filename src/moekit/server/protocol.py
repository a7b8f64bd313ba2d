"""The bodies of requests, and the limits on them. `Sampling` checks the ranges of numbers."""

import json
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from moekit.engine.sampling import Sampling
from moekit.server.errors import ApiError

BODY_BYTES = 8 * 2**20
CHOICES = 128
"""`n`, times the number of prompts."""
STOP_STRINGS, STOP_LENGTH = 16, 256
TOOLS, SCHEMA_BYTES = 128, 256 * 2**10
MESSAGES, TOP_LOGPROBS = 4096, 20

UNSUPPORTED = {
    **dict.fromkeys(("suffix", "functions", "min_tokens"), ("", [], 0)),
    **dict.fromkeys(("audio", "web_search_options", "guided_regex", "guided_choice"), ()),
    "function_call": ("none",),
    "modalities": (["text"],),
}
"""Fields that would change the answer, unless they are null or have one of these values."""

FOREIGN = {
    **dict.fromkeys(("max_new_tokens", "max_output_tokens", "n_predict"), "max_tokens"),
    "repeat_penalty": "repetition_penalty",
    "guided_json": "response_format",
}
"""Other servers' names. Any other unknown field is ignored, unless it is a typo."""

StopString = Annotated[str, Field(max_length=STOP_LENGTH)]
Object = dict[str, Any]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class JsonSchema(BaseModel):
    definition: Object | None = Field(None, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def definition(self) -> Object | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None or self.json_schema.definition is None:
            raise ApiError(
                400, "response_format has no json_schema.schema. Add one.", "response_format"
            )
        return self.json_schema.definition


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: Annotated[list[StopString], Field(max_length=STOP_STRINGS)] | StopString | None = None
    stop_token_ids: Annotated[list[int], Field(max_length=STOP_STRINGS)] | None = None
    ignore_eos: bool | None = None
    speculate: bool | None = None
    experts_per_token: int | None = None
    disabled_experts: list[int] | dict[int, list[int]] | None = None
    return_experts: bool | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            body = cls.model_validate_json(data)
        except ValidationError as invalid:
            errors = invalid.errors()
            # A field of several types fails as each. The type that it does have says the most.
            error = next((e for e in errors if not e["type"].endswith("_type")), errors[0])
            param = str(error["loc"][0]) if error["loc"] else None
            raise ApiError(400, f"{param or 'The body'}: {error['msg']}.", param) from None
        for name, value in list((body.model_extra or {}).items())[:100]:
            if name in UNSUPPORTED and value not in (None, *UNSUPPORTED[name]):
                raise ApiError(400, f"{name} is not supported. Leave it out.", name)
            near = get_close_matches(name[:50], cls.model_fields, 1, cutoff=0.85)
            if value is not None and (meant := [FOREIGN[name]] if name in FOREIGN else near):
                raise ApiError(
                    400, f"Unknown field {name:.50}. Did you mean {meant[0]}?", name[:50]
                )
        return body

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def options(self) -> Object:
        """As `LLM` takes them."""
        names = type(self).model_fields.keys() & Sampling.__annotations__.keys()
        options = {name: getattr(self, name) for name in names}
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        schema = self.response_format and self.response_format.definition()
        return options | {
            "stop": self.stop or None,
            "json_schema": _within_limit(schema, "response_format"),
        }


ROLES = ("system", "developer", "user", "assistant", "tool")


class ChatBody(Body):
    messages: Annotated[list[Object], Field(max_length=MESSAGES)]
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=TOP_LOGPROBS)] | None = None
    tools: Annotated[list[Object], Field(max_length=TOOLS)] | None = None
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Object | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )

    def prompts(self) -> list[Any]:
        for role in (message.get("role") for message in self.messages):
            if role not in ROLES:
                raise ApiError(400, f"A role is {role!r:.30}. Use {', '.join(ROLES)}.", "messages")
        return [self.messages]

    def options(self) -> Object:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs. Set that to true.", "top_logprobs")
        thinking = {"enable_thinking": False} if self.reasoning_effort == "none" else {}
        return super().options() | {
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
            "tools": _within_limit(self.tools, "tools"),
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "template_options": thinking | (self.chat_template_kwargs or {}),
        }


class TextBody(Body):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    logprobs: Annotated[int, Field(ge=0, le=TOP_LOGPROBS)] | None = None
    echo: bool | None = None
    best_of: int | None = None

    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    def options(self) -> Object:
        if (self.best_of or 1) > (self.n or 1):
            raise ApiError(
                400, "best_of is not supported. Ask for n answers with logprobs.", "best_of"
            )
        options = super().options()
        return options | {"max_tokens": 16} if options["max_tokens"] is None else options


def _within_limit(schemas: Any, param: str) -> Any:
    if (size := len(json.dumps(schemas))) > SCHEMA_BYTES:
        message = f"{param} takes {size:,} bytes, and the limit is {SCHEMA_BYTES:,}. Shorten it."
        raise ApiError(400, message, param)
    return schemas
