"""The interface between the server and an HTTP API's wire format.

To add an API, implement these three classes and give the codec a route in `app.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from moekit.engine.outputs import RequestStats, StreamEvent
from moekit.llm import LLM, AsyncStream
from moekit.server.errors import ApiError

JsonObject = dict[str, Any]


class RequestBody(Protocol):
    """A parsed completion request. Any of its members may raise an `ApiError`."""

    is_chat: ClassVar[bool]
    prompt_field: ClassVar[str]  # the field to blame if the prompt is too long
    stream: bool | None
    cache_salt: str | None

    @property
    def use_prefix_cache(self) -> bool: ...

    @property
    def num_samples(self) -> int:
        """The number of completions for each prompt."""

    @property
    def has_grammar(self) -> bool:
        """Whether preparing the request compiles a grammar, which can be slow."""

    def check_unknown_fields(self) -> list[str]:
        """Refuse unknown fields that could change the output, and return the others' names."""

    def get_prompts(self) -> list[Any]:
        """Return the prompts or conversations, as `LLM.prepare_request` takes them."""

    def to_options(self) -> JsonObject:
        """Return the options, as `LLM.prepare_request` takes them."""


class ResponseEncoder(ABC):
    """Encodes one response, either as a JSON body or as server-sent events."""

    @abstractmethod
    def encode_full(self) -> bytes:
        """Encode the whole body, once every completion has finished."""

    @abstractmethod
    def encode_stream_start(self) -> bytes: ...

    @abstractmethod
    def encode_stream_events(self, events: Sequence[StreamEvent]) -> bytes: ...

    @abstractmethod
    def encode_stream_end(self) -> bytes: ...

    @abstractmethod
    def encode_stream_error(self, error: ApiError) -> bytes:
        """Encode an error that ends a stream whose headers have already been sent."""


BodyT = TypeVar("BodyT", bound=RequestBody)


class Codec(ABC, Generic[BodyT]):
    """The wire format of one completion endpoint."""

    @abstractmethod
    def parse(self, data: bytes) -> BodyT: ...

    @abstractmethod
    def create_encoder(
        self, body: BodyT, outputs: AsyncStream, llm: LLM, served_model_name: str
    ) -> ResponseEncoder:
        """Create the encoder for `outputs`, which has each prompt's samples next to each other."""

    @abstractmethod
    def encode_error(self, error: ApiError) -> JsonObject: ...


class TokenUsage(NamedTuple):
    """The token counts of one HTTP request. A prompt counts once, however many samples it has."""

    num_prompt_tokens: int
    num_cached_tokens: int
    num_output_tokens: int

    @classmethod
    def from_stats(cls, stats: Sequence[RequestStats], num_samples: int) -> "TokenUsage":
        first_samples = stats[::num_samples]
        return cls(
            num_prompt_tokens=sum(each.num_prompt_tokens for each in first_samples),
            num_cached_tokens=sum(each.num_cached_tokens for each in first_samples),
            num_output_tokens=sum(each.num_output_tokens for each in stats),
        )
