"""Encodes one completion as an entry of OpenAI's `choices`, either whole or a token at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from moekit.engine.outputs import Completion, FinishReason, TokenDelta, new_tool_call_id
from moekit.engine.sampling import SamplingParams
from moekit.llm import LLM
from moekit.server.codec import JsonObject

MIN_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON cannot express."""


class ChoiceEncoder(ABC):
    """The parts of a choice that both endpoints share: index, finish reason and experts."""

    id_prefix: str
    object_type: str
    chunk_object_type: str

    def __init__(self, index: int, params: SamplingParams, llm: LLM) -> None:
        self._index = index
        self._has_logprobs = params.logprobs is not None
        self._has_experts = params.return_experts
        self._llm = llm

    def encode_full(self, completion: Completion, deltas: Sequence[TokenDelta]) -> JsonObject:
        content = self._encode_completion(completion)
        return self._encode_choice(content, deltas, completion.finish_reason)

    def encode_first_chunk(self) -> JsonObject | None:
        return None

    def encode_chunk(self, delta: TokenDelta) -> JsonObject | None:
        """Encode one token, or return `None` if it has nothing to show yet."""
        has_content = delta.text or delta.reasoning or delta.calls
        if not (has_content or self._has_logprobs or self._has_experts):
            return None
        return self._encode_choice(self._encode_delta(delta), [delta])

    def encode_final_chunk(self, finish_reason: FinishReason | None) -> JsonObject:
        empty_delta = TokenDelta(token_id=0)
        return self._encode_choice(self._encode_delta(empty_delta), [], finish_reason)

    @abstractmethod
    def _encode_completion(self, completion: Completion) -> JsonObject: ...

    @abstractmethod
    def _encode_delta(self, delta: TokenDelta) -> JsonObject: ...

    @abstractmethod
    def _encode_logprobs(self, deltas: Sequence[TokenDelta]) -> JsonObject: ...

    def _encode_choice(
        self,
        content: JsonObject,
        deltas: Sequence[TokenDelta],
        finish_reason: FinishReason | None = None,
    ) -> JsonObject:
        choice = {
            "index": self._index,
            **content,
            "logprobs": self._encode_logprobs(deltas) if self._has_logprobs and deltas else None,
            "finish_reason": finish_reason,
        }
        if self._has_experts and deltas:
            choice["experts"] = [
                {
                    "token": self._token_text(delta.token_id),
                    "token_id": delta.token_id,
                    "layers": delta.experts,
                }
                for delta in deltas
            ]
        return choice

    def _token_text(self, token_id: int) -> str:
        """Decode a token. Partial characters are escaped, so different tokens stay different."""
        return self._llm.token_bytes(token_id).decode(errors="backslashreplace")


class ChatChoiceEncoder(ChoiceEncoder):
    """A choice of `/v1/chat/completions`."""

    id_prefix = "chatcmpl"
    object_type = "chat.completion"
    chunk_object_type = "chat.completion.chunk"

    def encode_first_chunk(self) -> JsonObject:
        return self._encode_choice({"delta": {"role": "assistant", "content": ""}}, [])

    def _encode_completion(self, completion: Completion) -> JsonObject:
        message = completion.message | {"refusal": None}
        if completion.tool_calls and not completion.text.strip():
            message["content"] = None
        return {"message": message}

    def _encode_delta(self, delta: TokenDelta) -> JsonObject:
        tool_calls = []
        for call in delta.calls:
            entry: JsonObject = {"index": call.call_index}
            if call.name:  # Only the first piece of a tool call has its name.
                function = {"name": call.name, "arguments": call.arguments}
                entry |= {"id": new_tool_call_id(), "type": "function", "function": function}
            else:
                entry["function"] = {"arguments": call.arguments}
            tool_calls.append(entry)
        fields = {
            "reasoning_content": delta.reasoning,
            "content": delta.text,
            "tool_calls": tool_calls,
        }
        return {"delta": {name: value for name, value in fields.items() if value}}

    def _encode_logprobs(self, deltas: Sequence[TokenDelta]) -> JsonObject:
        content = []
        for delta in deltas:
            if delta.logprob is None or delta.token_id in self._llm.eos_ids:  # EOS is not content.
                continue
            entry = self._encode_logprob(delta.token_id, delta.logprob.logprob)
            entry["top_logprobs"] = [
                self._encode_logprob(token_id, logprob)
                for token_id, logprob in delta.logprob.top.items()
            ]
            content.append(entry)
        return {"content": content, "refusal": None}

    def _encode_logprob(self, token_id: int, logprob: float) -> JsonObject:
        return {
            "token": self._token_text(token_id),
            "logprob": max(logprob, MIN_LOGPROB),
            "bytes": list(self._llm.token_bytes(token_id)),
        }


class CompletionChoiceEncoder(ChoiceEncoder):
    """A choice of `/v1/completions`."""

    id_prefix = "cmpl"
    object_type = "text_completion"
    chunk_object_type = "text_completion"
    _text_offset = 0  # the number of characters that earlier chunks held

    def _encode_completion(self, completion: Completion) -> JsonObject:
        return {"text": completion.text}

    def _encode_delta(self, delta: TokenDelta) -> JsonObject:
        return {"text": delta.text}

    def _encode_logprobs(self, deltas: Sequence[TokenDelta]) -> JsonObject:
        text_offsets: list[int] = []
        token_logprobs: list[float | None] = []
        top_logprobs: list[dict[str, float] | None] = []
        for delta in deltas:
            text_offsets.append(self._text_offset)
            self._text_offset += len(delta.text)
            if delta.logprob is None:  # The first token of an echoed prompt has none.
                token_logprobs.append(None)
                top_logprobs.append(None)
                continue
            token_logprobs.append(max(delta.logprob.logprob, MIN_LOGPROB))
            # This API lists the token itself among the top logprobs.
            top = delta.logprob.top | {delta.token_id: delta.logprob.logprob}
            top_logprobs.append(
                {self._token_text(i): max(logprob, MIN_LOGPROB) for i, logprob in top.items()}
            )
        return {
            "tokens": [self._token_text(delta.token_id) for delta in deltas],
            "token_logprobs": token_logprobs,
            "top_logprobs": top_logprobs,
            "text_offset": text_offsets,
        }
