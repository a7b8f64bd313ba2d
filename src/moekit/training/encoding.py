"""Encoding of documents, conversations and preference pairs as examples of bounded length."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from moekit.data import dataset_formats
from moekit.data.dataset_formats import Conversation
from moekit.data.reader import Document
from moekit.training.conversations import ConversationEncoder

Example = list[np.ndarray]
"""An example is the sequences that stay together: a conversation's, or a chosen and a rejected one.

A sequence of n + 1 tokens gives n inputs and n labels. Negative ids are masked from the loss.
"""

DEFAULT_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{{ 'Assistant: ' + m.content + eos_token }}{% else %}"
    "{{ m.role | capitalize + ': ' + m.content + '\n\n' }}{% endif %}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
"""A model with no chat template is tuned with this one."""


class ExampleEncoder:
    """Encodes records. `warning_counts` counts those that were skipped or changed, by reason."""

    def __init__(self, conversation_encoder: ConversationEncoder) -> None:
        self.max_seq_len = conversation_encoder.max_seq_len
        self.warning_counts: Counter[str] = Counter()
        self._conversation_encoder = conversation_encoder
        self._tokenizer = conversation_encoder.tokenizer
        self._chat_format = conversation_encoder.chat_format

    def encode_document(self, document: Document) -> np.ndarray:
        """Tokenize a document, or one chunk of a long one. This method is thread-safe."""
        text, is_start, is_end = document
        if is_start and is_end and not text.strip():
            return np.empty(0, np.int32)
        if is_start:
            ids = [*self._conversation_encoder.bos_ids, *self._tokenizer.encode(text)]
        else:
            ids = self._tokenizer.encode_continuation(text)
        eos_ids = [self._conversation_encoder.eos_id] if is_end else []
        return np.array([*ids, *eos_ids], np.int32)

    def encode_sft(self, record: Conversation | Document) -> list[Example]:
        """Return one example for a conversation, unless it is skipped, or one for each window."""
        if isinstance(record, Conversation):
            if not self._check_prompt(record):
                return []
            example = self._truncate(self._encode_conversation(record))
            if example and record.messages[-1]["role"] != "assistant":
                self._count("with messages after the last answer, which are not learned")
            return [example] if example else []
        ids = self.encode_document(record)
        if len(ids) == 0:
            self._count("skipped as empty")
        starts = range(0, len(ids) - 1, self.max_seq_len)
        return [[ids[start : start + self.max_seq_len + 1]] for start in starts]

    def encode_preference_pair(self, pair: Sequence[Conversation]) -> list[Example]:
        """Return one example for the chosen and the rejected conversation, unless it is skipped."""
        chosen, rejected = pair
        if chosen == rejected:
            self._count("skipped as both sides are the same")
            return []
        if not self._check_prompt(chosen):
            return []
        chosen_sequences = self._encode_conversation(chosen)
        rejected_sequences = self._encode_conversation(rejected)
        if len(chosen_sequences) > 1 or len(rejected_sequences) > 1:
            self._count("compared by their last answers, as the template rewrites earlier ones")
        sequences = []
        if chosen_sequences and rejected_sequences:
            sequences = [chosen_sequences[-1], rejected_sequences[-1]]
        example = self._truncate(sequences, min_sequences=2)
        return [example] if example else []

    def is_key_rendered(self, conversation: Conversation, index: int, key: str) -> bool:
        """Whether this key of the message at `index` affects the token ids."""
        if self._lacks_tool_format(conversation):
            return False
        return self._conversation_encoder.is_key_rendered(conversation, index, key)

    def _check_prompt(self, conversation: Conversation) -> bool:
        """Return whether there is a prompt, and count the record as skipped if there is none.

        A table's empty cell would teach an answer to nothing. Raw text needs no prompt.
        """
        user_texts = [
            message["content"].strip()
            for message in conversation.messages
            if message["role"] == "user"
        ]
        if self._chat_format and user_texts and not any(user_texts):
            self._count("skipped for having no prompt")
            return False
        return True

    def _truncate(self, sequences: Example, min_sequences: int = 1) -> Example:
        """Truncate sequences, and keep those with a label left. Too few give an empty example."""
        truncated = [sequence[: self.max_seq_len + 1] for sequence in sequences]
        kept = [sequence for sequence in truncated if (sequence[1:] >= 0).any()]
        if not sequences:
            self._count("skipped for having no answer")
        elif len(kept) < min_sequences:
            self._count("skipped as the prompt fills --context")
        elif sum(map(len, truncated)) < sum(map(len, sequences)):
            self._count("truncated to --context")
        return kept if len(kept) >= min_sequences else []

    def _encode_conversation(self, conversation: Conversation) -> Example:
        if self._lacks_tool_format(conversation):
            self._count("with tools written as plain text, as the model has no format for them")
            conversation = dataset_formats.render_tools_as_text(conversation)
        return self._conversation_encoder.encode(conversation)

    def _lacks_tool_format(self, conversation: Conversation) -> bool:
        """Whether the conversation uses tools and the model has no format for tool calls."""
        has_tool_calls = any("tool_calls" in message for message in conversation.messages)
        has_format = self._chat_format and self._chat_format.tool_call_format
        return bool(conversation.tools or has_tool_calls) and not has_format

    def _count(self, warning: str) -> None:
        self.warning_counts[warning] += 1
