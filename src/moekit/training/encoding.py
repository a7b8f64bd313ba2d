"""Documents, conversations and preference pairs as examples that fit the context."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from moekit.text import layouts
from moekit.text.layouts import Dialogue
from moekit.text.records import Document
from moekit.training.conversations import ConversationEncoder

Example = list[np.ndarray]
"""The sequences that stay together: a conversation's, or a pair's chosen and then rejected."""

PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{{ 'Assistant: ' + m.content + eos_token }}{% else %}"
    "{{ m.role | capitalize + ': ' + m.content + '\n\n' }}{% endif %}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
"""For a model that has none yet."""


class Encoder:
    """`notes` counts the records that were skipped or changed, by what happened to them."""

    def __init__(self, conversations: ConversationEncoder) -> None:
        self._conversations, self.context = conversations, conversations.context
        self._tokenizer, self._chat = conversations.tokenizer, conversations.chat
        self.notes: Counter[str] = Counter()

    def text(self, document: Document) -> np.ndarray:
        """Threads may share this method."""
        text, opens, closes = document
        if opens and closes and not text.strip():
            return np.empty(0, np.int32)
        ids = self._tokenizer.encode(text) if opens else self._tokenizer.encode_within(text)
        before = self._conversations.bos if opens else []
        after = [self._conversations.eos] if closes else []
        return np.array([*before, *ids, *after], np.int32)

    def answers(self, source: Dialogue | Document) -> list[Example]:
        """A conversation is one example, unless it is skipped. A text is one for each window."""
        if isinstance(source, Dialogue):
            example = self._fitted(self._sequences(source)) if self._has_prompt(source) else []
            if example and source.messages[-1]["role"] != "assistant":
                self.notes["with messages after the last answer, which are not learned"] += 1
            return [example] if example else []
        ids = self.text(source)
        self.notes["skipped as empty"] += not len(ids)
        starts = range(0, len(ids) - 1, self.context)
        return [[ids[start : start + self.context + 1]] for start in starts]

    def pair(self, sides: Sequence[Dialogue]) -> list[Example]:
        """A preference is one example, unless it is skipped."""
        chosen, rejected = sides
        if chosen == rejected:
            self.notes["skipped as both sides are the same"] += 1
            return []
        if not self._has_prompt(chosen):
            return []
        first, second = map(self._sequences, sides)
        if len(first) > 1 or len(second) > 1:
            self.notes["compared by their last answers, as the template rewrites earlier ones"] += 1
        example = self._fitted([first[-1], second[-1]] if first and second else [], least=2)
        return [example] if example else []

    def is_rendered(self, dialogue: Dialogue, index: int, key: str) -> bool:
        """Whether this key of the message at `index` goes into the ids."""
        return not self._lacks_tool_format(dialogue) and self._conversations.is_rendered(
            dialogue, index, key
        )

    def _has_prompt(self, dialogue: Dialogue) -> bool:
        """A table's empty cell would teach an answer to nothing. Raw text may begin anywhere."""
        asked = [m["content"].strip() for m in dialogue.messages if m["role"] == "user"]
        has_prompt = not (self._chat and asked) or any(asked)
        self.notes["skipped for having no prompt"] += not has_prompt
        return has_prompt

    def _fitted(self, sequences: Example, least: int = 1) -> Example:
        cut = [sequence[: self.context + 1] for sequence in sequences]
        kept = [sequence for sequence in cut if (sequence[1:] >= 0).any()]
        if not sequences:
            self.notes["skipped for having no answer"] += 1
        elif len(kept) < least:
            self.notes["skipped as the prompt fills --context"] += 1
        elif sum(map(len, cut)) < sum(map(len, sequences)):
            self.notes["truncated to --context"] += 1
        return kept if len(kept) >= least else []

    def _sequences(self, dialogue: Dialogue) -> Example:
        if self._lacks_tool_format(dialogue):
            self.notes["with tools written as plain text, as the model has no format for them"] += 1
            dialogue = layouts.without_tools(dialogue)
        return self._conversations.sequences(dialogue)

    def _lacks_tool_format(self, dialogue: Dialogue) -> bool:
        uses_tools = dialogue.tools or any("tool_calls" in m for m in dialogue.messages)
        return bool(uses_tools) and not (self._chat and self._chat.call_format)
