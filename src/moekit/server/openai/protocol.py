"""The request bodies of OpenAI's API, with the extensions of vLLM and llama.cpp.

These models check types and sizes. `SamplingParams` checks the ranges of the sampling options.
"""

import json
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from moekit.engine.sampling import STRUCTURED_OUTPUT_OPTIONS, SamplingParams
from moekit.llm import CHAT_OPTIONS
from moekit.server.admission import MAX_CHOICES
from moekit.server.codec import JsonObject
from moekit.server.errors import ApiError
from moekit.server.openai.fields import check_unknown_fields

MAX_JSON_VALUES = 2**20
"""A body's values are counted by commas and brackets. Parsing can grow one 30 times in size."""

MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256
MAX_TOOLS = 128
MAX_SCHEMA_BYTES = 256 * 2**10
MAX_MESSAGES = 4096
MAX_TOP_LOGPROBS = 20

# llama.cpp's clients send -1 for both of these.
UNLIMITED_TOKENS = -1
RANDOM_SEED = -1

ROLES = ("system", "developer", "user", "assistant", "tool")

T = TypeVar("T")
# Without `fail_fast`, a million invalid items would each get an error of their own.
List = Annotated[list[T], Field(fail_fast=True)]
IntMap = Annotated[dict[int, T], Field(fail_fast=True)]
StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class JsonSchema(BaseModel):
    definition: JsonObject | None = Field(None, alias="schema")


class ResponseFormat(BaseModel, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    inline: JsonObject | None = Field(None, alias="schema")  # llama.cpp puts the schema here.
    strict: bool | None = None  # This is ignored, since a schema is always enforced.
    name: str | None = None

    def get_schema(self) -> JsonObject | None:
        """Return the JSON schema that the output must follow, or `None` for free text."""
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
    """vLLM's `structured_outputs`. Its tuning options are accepted only if they change nothing."""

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
    """The fields that both endpoints share. It implements `codec.RequestBody`."""

    model_config = ConfigDict(extra="allow")
    is_chat: ClassVar[bool]
    prompt_field: ClassVar[str]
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
    logit_bias: IntMap[float] | None = None
    seed: int | None = None
    stop: Annotated[List[StopString], Field(max_length=MAX_STOP_STRINGS)] | StopString | None = None
    stop_token_ids: Annotated[List[int], Field(max_length=MAX_STOP_STRINGS)] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    echo: bool | None = None
    speculate: bool | None = None
    experts_per_token: int | None = None
    disabled_experts: List[int] | IntMap[List[int]] | None = None
    return_experts: bool | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        if sum(map(data.count, b",[{")) > MAX_JSON_VALUES:
            message = (
                f"The body has over {MAX_JSON_VALUES:,} commas and brackets. Shorten or split it."
            )
            raise ApiError(400, message)
        try:
            body = cls.model_validate_json(data)
        except ValidationError as invalid:
            raise _to_bad_request(invalid) from None
        body_types: dict[str, type[OpenAIRequest]] = {
            "/v1/chat/completions": ChatCompletionRequest,
            "/v1/completions": CompletionRequest,
        }
        for path, body_type in body_types.items():
            for name, value in (body.model_extra or {}).items():
                if value and name in body_type.model_fields:
                    raise ApiError(400, f"{name} is a field of {path}. POST it there.", name)
        return body

    @property
    def use_prefix_cache(self) -> bool:
        return self.cache_prompt is not False

    @property
    def num_samples(self) -> int:
        return self.n or 1

    @property
    def has_grammar(self) -> bool:
        return bool(self._get_structured_output())

    def check_unknown_fields(self) -> list[str]:
        return check_unknown_fields(self.model_extra or {}, type(self).model_fields)

    def get_prompts(self) -> list[Any]:
        raise NotImplementedError

    def to_options(self) -> JsonObject:
        self._refuse_unsupported_values()
        names = type(self).model_fields.keys() & SamplingParams.__annotations__.keys()
        options = {
            name: getattr(self, name) for name in names.difference(STRUCTURED_OUTPUT_OPTIONS)
        }
        limits = (self.max_completion_tokens, self.max_tokens, self.default_max_tokens)
        max_tokens = next((limit for limit in limits if limit is not None), None)
        options["max_tokens"] = None if max_tokens == UNLIMITED_TOKENS else max_tokens
        options["seed"] = None if self.seed == RANDOM_SEED else self.seed
        options["temperature"] = 0 if self.do_sample is False else self.temperature
        options["stop"] = self.stop or None
        for name, value in self._get_structured_output().items():
            _check_schema_size(value, name)
            options[name] = value
        return options

    def _refuse_unsupported_values(self) -> None:
        if (self.best_of or 1) > self.num_samples:
            message = "best_of is not supported. Ask for n completions with logprobs."
            raise ApiError(400, message, "best_of")
        if self.add_special_tokens not in (None, self.adds_special_tokens):
            message = "add_special_tokens cannot be changed. Give the prompt as token ids."
            raise ApiError(400, message, "add_special_tokens")
        has_penalty = (
            self.presence_penalty
            or self.frequency_penalty
            or self.repetition_penalty not in (None, 1)
        )
        if has_penalty and self.repeat_last_n not in (None, -1):
            message = "repeat_last_n is not supported: penalties count all tokens. Leave it out."
            raise ApiError(400, message, "repeat_last_n")

    def _get_structured_output(self) -> JsonObject:
        """Return the structured output option, if any, whichever server's field it came in."""
        vllm = self.structured_outputs or StructuredOutputs.model_construct()
        candidates: dict[str, list[Any]] = {
            "json_schema": [
                self.response_format and self.response_format.get_schema(),
                {"type": "object"} if vllm.json_object else None,
                *map(_parse_schema, (self.json_schema, self.guided_json, vllm.json_schema)),
            ],
            "regex": [self.regex, self.guided_regex, vllm.regex],
            "choice": [self.choice, self.guided_choice, vllm.choice],
            "grammar": [self.grammar or None, self.guided_grammar, vllm.grammar],
        }
        given = [
            (name, value)
            for name, values in candidates.items()
            for value in values
            if value is not None
        ]
        if any(each != given[0] for each in given):
            raise ApiError(400, "The request has more than one structured output. Give only one.")
        return dict(given)


class ChatCompletionRequest(OpenAIRequest):
    """The body of `/v1/chat/completions`."""

    is_chat = True
    prompt_field = "messages"
    adds_special_tokens = False

    messages: Annotated[List[JsonObject], Field(max_length=MAX_MESSAGES)]
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    tools: Annotated[List[JsonObject], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: str | JsonObject | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: JsonObject | None = None
    documents: List[JsonObject] | None = None
    enable_thinking: bool | None = None
    think: bool | None = None  # Ollama's name for enable_thinking
    thinking: ThinkingConfig | bool | None = None  # Anthropic's and DeepSeek's name for it
    reasoning_effort: ReasoningEffort | None = None

    @property
    def has_grammar(self) -> bool:
        return super().has_grammar or bool(self.tools)

    def get_prompts(self) -> list[Any]:
        for role in (message.get("role") for message in self.messages):
            if role not in ROLES:
                raise ApiError(400, f"A role is {role!r:.30}. Use {', '.join(ROLES)}.", "messages")
        return [self.messages]

    def to_options(self) -> JsonObject:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs. Set that to true.", "top_logprobs")
        template_kwargs = self._merge_template_kwargs()
        options = super().to_options()
        _check_schema_size(self.tools, "tools")
        for name in type(self).model_fields.keys() & CHAT_OPTIONS:
            options[name] = getattr(self, name)
        options["logprobs"] = (self.top_logprobs or 0) if self.logprobs else None
        options["template_options"] = template_kwargs
        return options

    def _merge_template_kwargs(self) -> JsonObject:
        """Add the top-level fields that are template variables to `chat_template_kwargs`."""
        thinking = self.thinking
        if isinstance(thinking, ThinkingConfig):
            thinking = thinking.type == "enabled"
        template_kwargs = dict(self.chat_template_kwargs or {})
        for name, value in (
            ("documents", self.documents),
            ("enable_thinking", self.enable_thinking),
            ("enable_thinking", self.think),
            ("enable_thinking", thinking),
        ):
            if value is not None and template_kwargs.setdefault(name, value) != value:
                raise ApiError(400, f"{name} is given two different values. Give one.", name)
        return template_kwargs


class CompletionRequest(OpenAIRequest):
    """The body of `/v1/completions`."""

    is_chat = False
    prompt_field = "prompt"
    default_max_tokens = 16
    adds_special_tokens = True

    prompt: str | List[StrictInt] | List[str] | List[List[StrictInt]]
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None

    def get_prompts(self) -> list[Any]:
        is_single = (
            isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        )
        return [self.prompt] if is_single else list(self.prompt)


def _to_bad_request(invalid: ValidationError) -> ApiError:
    errors = invalid.errors(include_input=False)
    # A union fails once for each member. The member that matches the value's type says the most.
    error = next((each for each in errors if not each["type"].endswith("_type")), errors[0])
    param = str(error["loc"][0]) if error["loc"] else None
    if error["type"] in ("extra_forbidden", "none_required"):
        message = f"{param}.{error['loc'][-1]!s:.50} is not supported. Leave it out."
    else:
        message = f"{param or 'The body'}: {error['msg']}."
    return ApiError(400, message, param)


def _parse_schema(schema: JsonObject | str | None) -> Any:
    """Parse a schema that is given as JSON text, as vLLM allows. Bad text is refused later."""
    if isinstance(schema, str):
        with suppress(ValueError, RecursionError):
            return json.loads(schema)
    return schema


def _check_schema_size(value: Any, param: str) -> None:
    size = len(json.dumps(value))
    if size > MAX_SCHEMA_BYTES:
        message = (
            f"{param} takes {size:,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}. Shorten it."
        )
        raise ApiError(400, message, param)
