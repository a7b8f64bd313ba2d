"""One answer as an entry of `choices`, whole or a token at a time, for each endpoint."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from moekit.completion import Update, new_call_id
from moekit.generation import Generation

Object = dict[str, Any]

UNLIKELY = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


class Choice(ABC):
    id_prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, index: int, generation: Generation) -> None:
        self.index, self.generation = index, generation
        self._tokenizer = generation.order.prompts.require_tokenizer()

    def whole(self) -> Object:
        return self._entry(self._all(), self.generation.history, is_last=True)

    def piece(self, update: Update) -> Object | None:
        """`None` for a token that has nothing to show yet."""
        if not any((update.text, update.reasoning, update.calls, self._has_details)):
            return None
        return self._entry(self._part(update), [update], is_last=False)

    def opening(self) -> Object | None:
        return None

    def ending(self) -> Object:
        return self._entry(self._part(Update(0)), [], is_last=True)

    @abstractmethod
    def _all(self) -> Object: ...

    @abstractmethod
    def _part(self, update: Update) -> Object: ...

    @abstractmethod
    def _logprobs(self, updates: Sequence[Update]) -> Object: ...

    @property
    def _has_details(self) -> bool:
        return self.generation.wants_logits or self.generation.wants_experts

    def _entry(self, content: Object, updates: Sequence[Update], is_last: bool) -> Object:
        generation = self.generation
        entry = {
            "index": self.index,
            **content,
            "logprobs": self._logprobs(updates) if generation.wants_logits and updates else None,
            "finish_reason": generation.finish_reason if is_last else None,
        }
        if generation.wants_experts and updates:
            entry["experts"] = [
                {"token": self._spelling(u.token_id), "token_id": u.token_id, "layers": u.experts}
                for u in updates
            ]
        return entry

    def _spelling(self, token: int) -> str:
        """Parts of a character are escaped, which keeps different tokens apart."""
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")


class ChatChoice(Choice):
    id_prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Object:
        return self._entry({"delta": {"role": "assistant", "content": ""}}, [], is_last=False)

    def _all(self) -> Object:
        done = self.generation.completion()
        message = done.message | {"refusal": None}
        if done.tool_calls and not done.text.strip():
            message["content"] = None
        return {"message": message}

    def _part(self, update: Update) -> Object:
        calls = [
            {
                "index": call,
                "id": new_call_id(),
                "type": "function",
                "function": {"name": name, "arguments": text},
            }
            if name
            else {"index": call, "function": {"arguments": text}}
            for call, name, text in update.calls
        ]
        delta = {"reasoning_content": update.reasoning, "content": update.text, "tool_calls": calls}
        return {"delta": {name: value for name, value in delta.items() if value}}

    def _logprobs(self, updates: Sequence[Update]) -> Object:
        def scored(token: int, logprob: float) -> Object:
            data = list(self._tokenizer.token_bytes(token))
            return {
                "token": self._spelling(token),
                "logprob": max(logprob, UNLIKELY),
                "bytes": data,
            }

        entries = [
            scored(token, logprob) | {"top_logprobs": [scored(*other) for other in top.items()]}
            for token, logprob, top in filter(None, (update.logprob for update in updates))
            if token not in self.generation.order.prompts.eos_ids  # which is no content
        ]
        return {"content": entries, "refusal": None}


class TextChoice(Choice):
    id_prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    _offset = 0

    def _all(self) -> Object:
        return {"text": "".join(update.text for update in self.generation.history)}

    def _part(self, update: Update) -> Object:
        return {"text": update.text}

    def _logprobs(self, updates: Sequence[Update]) -> Object:
        """An echoed prompt's first token has none. The others' tables include the token itself."""
        offsets: list[int] = []
        tables: list[dict[str, float] | None] = []
        for update in updates:
            offsets.append(self._offset)
            self._offset += len(update.text)
            top = entry.top | {entry.token_id: entry.logprob} if (entry := update.logprob) else {}
            tables.append({self._spelling(t): max(p, UNLIKELY) for t, p in top.items()} or None)
        return {
            "tokens": [self._spelling(update.token_id) for update in updates],
            "token_logprobs": [u.logprob and max(u.logprob.logprob, UNLIKELY) for u in updates],
            "top_logprobs": tables,
            "text_offset": offsets,
        }
