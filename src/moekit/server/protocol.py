"""The bodies of requests, and the limits on them. `Sampling` checks the ranges of numbers."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from moekit.engine.inputs import CHAT_OPTIONS
from moekit.engine.sampling import STRUCTURED_OUTPUT_OPTIONS, SamplingParams
from moekit.server.errors import ApiError
from moekit.text.messages import maybe_parse_json

MAX_BODY_BYTES = 8 * 2**20
JSON_VALUES = 2**20
"""In a body, counted by its commas and brackets. Parsed, a value takes up to 30 times its bytes."""
MAX_CHOICES = 128
"""`n`, times the number of prompts."""
STOP_STRINGS, STOP_LENGTH = 16, 256
TOOLS, SCHEMA_BYTES = 128, 256 * 2**10
MESSAGES, TOP_LOGPROBS = 4096, 20
UNLIMITED = RANDOM_SEED = -1
"""As llama.cpp's clients send them."""

T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]
Table = Annotated[dict[int, T], Field(fail_fast=True)]
"""Without `fail_fast`, a million wrong items would each get an error of their own."""

StopString = Annotated[str, Field(max_length=STOP_LENGTH)]
JsonObject = dict[str, Any]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class JsonSchema(BaseModel):
    definition: JsonObject | None = Field(None, alias="schema")


class ResponseFormat(BaseModel, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    inline: JsonObject | None = Field(None, alias="schema")  # llama.cpp's place for it
    strict: bool | None = None  # which a schema always is
    name: str | None = None

    def definition(self) -> JsonObject | None:
        nested = self.json_schema and self.json_schema.definition
        match self.type, [schema for schema in (nested, self.inline) if schema is not None]:
            case "text", []:
                return None
            case "json_object", []:
                return {"type": "object"}
            case "json_object" | "json_schema", [schema]:
                return dict(schema)
            case "json_schema", []:
                message = "response_format has no json_schema.schema. Add one."
            case _:
                message = "response_format has a schema too many for its type. Leave it out."
        raise ApiError(400, message, "response_format")


class StructuredOutputs(BaseModel, extra="forbid"):
    """vLLM's. Its other options are accepted only where they are switched off."""

    json_schema: JsonObject | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: List[str] | None = None
    grammar: str | None = None
    disable_any_whitespace: Literal[False] | None = None
    disable_additional_properties: Literal[False] | None = None
    disable_fallback: bool | None = None
    whitespace_pattern: None = None
    structural_tag: None = None


class ThinkingConfig(BaseModel, extra="forbid"):
    type: Literal["enabled", "disabled"]


class OpenAIRequest(BaseModel):
    model_config = ConfigDict(extra="allow")
    default_max_tokens: ClassVar[int | None] = None
    adds_special_tokens: ClassVar[bool]

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    best_of: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    cache_prompt: bool | None = None
    add_special_tokens: bool | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    json_schema: JsonObject | None = None
    regex: str | None = None
    choice: List[str] | None = None
    grammar: str | None = None
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = None
    guided_grammar: str | None = None

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    do_sample: bool | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: int | None = None
    logit_bias: Table[float] | None = None
    seed: int | None = None
    stop: Annotated[List[StopString], Field(max_length=STOP_STRINGS)] | StopString | None = None
    stop_token_ids: Annotated[List[int], Field(max_length=STOP_STRINGS)] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    echo: bool | None = None
    speculate: bool | None = None
    experts_per_token: int | None = None
    disabled_experts: List[int] | Table[List[int]] | None = None
    return_experts: bool | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        if sum(map(data.count, b",[{")) > JSON_VALUES:
            message = f"The body has over {JSON_VALUES:,} commas and brackets. Shorten or split it."
            raise ApiError(400, message)
        try:
            body = cls.model_validate_json(data)
        except ValidationError as invalid:
            errors = invalid.errors(include_input=False)
            # A field of several types fails as each. The type that it does have says the most.
            error = next((e for e in errors if not e["type"].endswith("_type")), errors[0])
            param = str(error["loc"][0]) if error["loc"] else None
            if error["type"] in ("extra_forbidden", "none_required"):
                message = f"{param}.{error['loc'][-1]!s:.50} is not supported. Leave it out."
                raise ApiError(400, message, param) from None
            raise ApiError(400, f"{param or 'The body'}: {error['msg']}.", param) from None
        for path, other in (
            ("/v1/chat/completions", ChatCompletionRequest),
            ("/v1/completions", CompletionRequest),
        ):
            for name, value in (body.model_extra or {}).items():
                if value and name in other.model_fields:
                    raise ApiError(400, f"{name} is a field of {path}. POST it there.", name)
        return body

    @property
    def num_choices(self) -> int:
        return len(self.get_prompts()) * (self.n or 1)

    @property
    def has_grammar(self) -> bool:
        return bool(self._structured_output())

    def get_prompts(self) -> list[Any]:
        raise NotImplementedError

    def to_options(self) -> JsonObject:
        """As `LLM` takes them."""
        if (self.best_of or 1) > (self.n or 1):
            raise ApiError(
                400, "best_of is not supported. Ask for n answers with logprobs.", "best_of"
            )
        if self.add_special_tokens not in (None, self.adds_special_tokens):
            message = "add_special_tokens cannot be changed. Give the prompt as token ids."
            raise ApiError(400, message, "add_special_tokens")
        names = type(self).model_fields.keys() & SamplingParams.__annotations__.keys()
        options = {
            name: getattr(self, name) for name in names.difference(STRUCTURED_OUTPUT_OPTIONS)
        }
        limits = self.max_completion_tokens, self.max_tokens, self.default_max_tokens
        limit = next((each for each in limits if each is not None), None)
        options["max_tokens"] = None if limit == UNLIMITED else limit
        options["seed"] = None if self.seed == RANDOM_SEED else self.seed
        options["temperature"] = 0 if self.do_sample is False else self.temperature
        has_penalty = self.presence_penalty or self.frequency_penalty
        if self.repeat_last_n not in (None, -1) and (
            has_penalty or self.repetition_penalty not in (None, 1)
        ):
            message = "repeat_last_n is not supported: penalties count all tokens. Leave it out."
            raise ApiError(400, message, "repeat_last_n")
        output = {name: _limited(value, name) for name, value in self._structured_output().items()}
        return options | {"stop": self.stop or None} | output

    def _structured_output(self) -> JsonObject:
        """The structured output, under whichever server's name it came."""
        vllm = self.structured_outputs or StructuredOutputs.model_construct()
        spellings: dict[str, list[Any]] = {
            "json_schema": [
                self.response_format and self.response_format.definition(),
                {"type": "object"} if vllm.json_object else None,
                *map(_parsed_schema, (self.json_schema, self.guided_json, vllm.json_schema)),
            ],
            "regex": [self.regex, self.guided_regex, vllm.regex],
            "choice": [self.choice, self.guided_choice, vllm.choice],
            "grammar": [self.grammar or None, self.guided_grammar, vllm.grammar],
        }
        given = [(name, v) for name, values in spellings.items() for v in values if v is not None]
        if any(each != given[0] for each in given):
            raise ApiError(400, "The request has more than one structured output. Give only one.")
        return dict(given)


ROLES = ("system", "developer", "user", "assistant", "tool")


class ChatCompletionRequest(OpenAIRequest):
    adds_special_tokens = False

    messages: Annotated[List[JsonObject], Field(max_length=MESSAGES)]
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=TOP_LOGPROBS)] | None = None
    tools: Annotated[List[JsonObject], Field(max_length=TOOLS)] | None = None
    tool_choice: str | JsonObject | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: JsonObject | None = None
    documents: List[JsonObject] | None = None
    enable_thinking: bool | None = None
    think: bool | None = None  # Ollama's
    thinking: ThinkingConfig | bool | None = None  # Anthropic's and DeepSeek's
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )

    def get_prompts(self) -> list[Any]:
        for role in (message.get("role") for message in self.messages):
            if role not in ROLES:
                raise ApiError(400, f"A role is {role!r:.30}. Use {', '.join(ROLES)}.", "messages")
        return [self.messages]

    def to_options(self) -> JsonObject:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs. Set that to true.", "top_logprobs")
        variables = dict(self.chat_template_kwargs or {})
        thinking = (
            self.thinking.type == "enabled"
            if isinstance(self.thinking, ThinkingConfig)
            else self.thinking
        )
        switches = [("enable_thinking", on) for on in (self.enable_thinking, self.think, thinking)]
        for name, value in (("documents", self.documents), *switches):
            if value is not None and variables.setdefault(name, value) != value:
                raise ApiError(400, f"{name} is given two different values. Give one.", name)
        passed_on = type(self).model_fields.keys() & CHAT_OPTIONS
        return (
            super().to_options()
            | {name: getattr(self, name) for name in passed_on}
            | {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}
            | {"template_options": variables, "tools": _limited(self.tools, "tools")}
        )

    @property
    def has_grammar(self) -> bool:
        return super().has_grammar or bool(self.tools)


class CompletionRequest(OpenAIRequest):
    default_max_tokens = 16
    adds_special_tokens = True

    prompt: str | List[StrictInt] | List[str] | List[List[StrictInt]]
    logprobs: Annotated[int, Field(ge=0, le=TOP_LOGPROBS)] | None = None

    def get_prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


def _parsed_schema(schema: JsonObject | str | None) -> Any:
    """vLLM also takes a schema as JSON text."""
    return maybe_parse_json(schema) if isinstance(schema, str) else schema


def _limited(value: Any, param: str) -> Any:
    if (size := len(json.dumps(value))) > SCHEMA_BYTES:
        message = f"{param} takes {size:,} bytes, and the limit is {SCHEMA_BYTES:,}. Shorten it."
        raise ApiError(400, message, param)
    return value
