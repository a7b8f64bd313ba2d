"""Documents, conversations and preference pairs as examples that fit the context."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from moekit.data import dataset_formats
from moekit.data.dataset_formats import Conversation
from moekit.data.reader import Document
from moekit.training.conversations import ConversationEncoder

Example = list[np.ndarray]
"""The sequences that stay together: a conversation's, or a pair's chosen and then rejected."""

DEFAULT_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{{ 'Assistant: ' + m.content + eos_token }}{% else %}"
    "{{ m.role | capitalize + ': ' + m.content + '\n\n' }}{% endif %}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
"""For a model that has none yet."""


class ExampleEncoder:
    """`notes` counts the records that were skipped or changed, by what happened to them."""

    def __init__(self, conversations: ConversationEncoder) -> None:
        self._conversations, self.max_seq_len = conversations, conversations.max_seq_len
        self._tokenizer, self._chat = conversations.tokenizer, conversations.chat_format
        self.warning_counts: Counter[str] = Counter()

    def encode_document(self, document: Document) -> np.ndarray:
        """Threads may share this method."""
        text, opens, closes = document
        if opens and closes and not text.strip():
            return np.empty(0, np.int32)
        ids = self._tokenizer.encode(text) if opens else self._tokenizer.encode_continuation(text)
        before = self._conversations.bos_ids if opens else []
        after = [self._conversations.eos_id] if closes else []
        return np.array([*before, *ids, *after], np.int32)

    def encode_sft(self, source: Conversation | Document) -> list[Example]:
        """A conversation is one example, unless it is skipped. A text is one for each window."""
        if isinstance(source, Conversation):
            example = self._fitted(self._sequences(source)) if self._has_prompt(source) else []
            if example and source.messages[-1]["role"] != "assistant":
                self.warning_counts[
                    "with messages after the last answer, which are not learned"
                ] += 1
            return [example] if example else []
        ids = self.encode_document(source)
        self.warning_counts["skipped as empty"] += not len(ids)
        starts = range(0, len(ids) - 1, self.max_seq_len)
        return [[ids[start : start + self.max_seq_len + 1]] for start in starts]

    def encode_preference_pair(self, sides: Sequence[Conversation]) -> list[Example]:
        """A preference is one example, unless it is skipped."""
        chosen, rejected = sides
        if chosen == rejected:
            self.warning_counts["skipped as both sides are the same"] += 1
            return []
        if not self._has_prompt(chosen):
            return []
        first, second = map(self._sequences, sides)
        if len(first) > 1 or len(second) > 1:
            self.warning_counts[
                "compared by their last answers, as the template rewrites earlier ones"
            ] += 1
        example = self._fitted([first[-1], second[-1]] if first and second else [], least=2)
        return [example] if example else []

    def is_key_rendered(self, dialogue: Conversation, index: int, key: str) -> bool:
        """Whether this key of the message at `index` goes into the ids."""
        return not self._lacks_tool_format(dialogue) and self._conversations.is_key_rendered(
            dialogue, index, key
        )

    def _has_prompt(self, dialogue: Conversation) -> bool:
        """A table's empty cell would teach an answer to nothing. Raw text may begin anywhere."""
        asked = [m["content"].strip() for m in dialogue.messages if m["role"] == "user"]
        has_prompt = not (self._chat and asked) or any(asked)
        self.warning_counts["skipped for having no prompt"] += not has_prompt
        return has_prompt

    def _fitted(self, sequences: Example, least: int = 1) -> Example:
        cut = [sequence[: self.max_seq_len + 1] for sequence in sequences]
        kept = [sequence for sequence in cut if (sequence[1:] >= 0).any()]
        if not sequences:
            self.warning_counts["skipped for having no answer"] += 1
        elif len(kept) < least:
            self.warning_counts["skipped as the prompt fills --context"] += 1
        elif sum(map(len, cut)) < sum(map(len, sequences)):
            self.warning_counts["truncated to --context"] += 1
        return kept if len(kept) >= least else []

    def _sequences(self, dialogue: Conversation) -> Example:
        if self._lacks_tool_format(dialogue):
            self.warning_counts[
                "with tools written as plain text, as the model has no format for them"
            ] += 1
            dialogue = dataset_formats.render_tools_as_text(dialogue)
        return self._conversations.encode(dialogue)

    def _lacks_tool_format(self, dialogue: Conversation) -> bool:
        uses_tools = dialogue.tools or any("tool_calls" in m for m in dialogue.messages)
        return bool(uses_tools) and not (self._chat and self._chat.tool_call_format)
