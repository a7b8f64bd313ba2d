"""Tokenization and loss masking of conversations.

Each answer is trained after exactly the token ids that serving would give its prompt. A sequence
holds its own loss mask: a token that is not trained on is stored as `~id`, which is negative.
"""

import operator
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, takewhile
from typing import Any

import numpy as np

from moekit.data.dataset_formats import Conversation, Messages
from moekit.errors import MoekitError
from moekit.text.chat import ChatFormat, PromptEnding
from moekit.text.tokenizer import Tokenizer

EXCERPT_CHARS = 64
"""An excerpt keeps this much of the end of the system message and of the question."""

MAX_ANSWERS_WITHOUT_EXCERPTS = 4
"""For so few answers, encoding the whole conversation for each is quicker than using excerpts."""

PLACEHOLDER_ANSWER = "\ue000"
"""This is a private-use character, so no real answer begins with it."""

WORD_BYTE = re.compile(rb"[\w\x80-\xff]")


def unmask_ids(sequence: np.ndarray) -> np.ndarray:
    """Return the plain token ids of a sequence that holds a loss mask."""
    return np.where(sequence < 0, ~sequence, sequence)


class ConversationEncoder:
    """Turns a conversation into loss-masked sequences.

    Without a chat format, the messages are joined as they are. Without `exact_prompts`, a token
    may span the end of the prompt, which some stored runs need in order to resume.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        chat_format: ChatFormat | None,
        eos_ids: Collection[int],
        max_seq_len: int,
        exact_prompts: bool = True,
    ) -> None:
        if not eos_ids:
            raise MoekitError("The tokenizer has no end-of-text token. Set its eos_token.")
        self.tokenizer = tokenizer
        self.chat_format = chat_format
        self.max_seq_len = max_seq_len
        self.eos_id = min(eos_ids) if tokenizer.eos_id is None else tokenizer.eos_id
        self.bos_ids = [tokenizer.bos_id or 0] if tokenizer.add_bos_token else []
        self._eos_ids = eos_ids
        self._exact_prompts = exact_prompts

    def encode(self, conversation: Conversation) -> list[np.ndarray]:
        """Return one sequence, plus a new one wherever the template rewrites earlier turns.

        Answers whose prompts exceed `max_seq_len` are left out, except for the first of them.
        """
        sequences: list[np.ndarray] = []
        for sequence in self._iter_turns(conversation):
            if sequences and _starts_with(sequence, sequences[-1]):
                prefix = sequences.pop()
                sequence[: len(prefix)] = prefix  # This keeps the earlier answers unmasked.
            sequences.append(sequence)
        return sequences

    def encode_turn(self, conversation: Conversation, index: int) -> np.ndarray:
        """Return the masked prompt of the message at `index`, followed by that message."""
        messages = conversation.messages[: index + 1]
        prompt = self._encode_messages(conversation, messages[:-1], is_answered=False)
        full_ids = self._encode_messages(conversation, messages, is_answered=True)
        num_shared = _common_prefix_length(prompt, full_ids)
        answer = full_ids[num_shared:]
        if num_shared == len(prompt) or not self._exact_prompts:
            prompt = full_ids[:num_shared]
        else:
            prompt_tail = self._to_bytes(prompt[num_shared:])
            if self._to_bytes(answer).startswith(prompt_tail):  # A token spans the prompt's end.
                answer = self._drop_leading_bytes(answer, len(prompt_tail))
            else:
                answer = self._find_rewritten_answer(conversation, messages, prompt, full_ids)

        # Whatever a template writes after the end of the turn is never generated.
        eos_positions = [i for i, token in enumerate(answer) if token in self._eos_ids]
        answer = answer[: eos_positions[-1] + 1] if eos_positions else [*answer, self.eos_id]
        return np.concatenate([~np.array(prompt, np.int32), np.array(answer, np.int32)])

    def is_key_rendered(self, conversation: Conversation, index: int, key: str) -> bool:
        """Whether a key of the message at `index` changes the ids up to the next answer's end."""
        messages = conversation.messages
        answers = (i for i in range(index, len(messages)) if messages[i]["role"] == "assistant")
        last = next(answers, len(messages) - 1)
        stripped = {name: value for name, value in messages[index].items() if name != key}
        without_key = [*messages[:index], stripped, *messages[index + 1 : last + 1]]
        is_answered = messages[last]["role"] == "assistant"
        ids = self._encode_messages(conversation, messages[: last + 1], is_answered)
        try:
            return self._encode_messages(conversation, without_key, is_answered) != ids
        except MoekitError:  # The template requires the key.
            return True

    def _iter_turns(self, conversation: Conversation) -> Iterator[np.ndarray]:
        """Yield `encode_turn` of each answer, or one sequence for several consecutive answers.

        Encoding the whole history for every answer takes quadratic time. So each further turn is
        encoded from a short excerpt and appended, and the result is kept only if the full
        encoding of its last turn confirms it.
        """
        answers = _get_answer_indices(conversation)
        questions = _get_latest_user_indices(conversation.messages)
        use_excerpts = len(answers) > MAX_ANSWERS_WITHOUT_EXCERPTS
        first = 0  # `first` and `last` are indices into `answers`.
        while first < len(answers):
            parts = [self.encode_turn(conversation, answers[first])]
            length = len(parts[0])
            last = first
            while use_excerpts and last + 1 < len(answers) and length <= self.max_seq_len:
                previous = answers[last]
                part = self._encode_from_excerpt(
                    conversation, questions[previous], previous, answers[last + 1]
                )
                if part is None:
                    break
                parts.append(part)
                length += len(part)
                last += 1

            sequence = np.concatenate(parts)
            if last > first:
                expected = self.encode_turn(conversation, answers[last])
                if not _is_same_turn(sequence, expected):
                    use_excerpts = False
                    sequence = parts[0]
                    last = first
            is_prompt_too_long = _last_answer_start(sequence) > self.max_seq_len
            first = last + 1
            yield sequence

            if is_prompt_too_long:
                if self._exceeds_max_seq_len(conversation, questions[answers[last]]):
                    return
                # The next question's prompt may be shorter, if the template drops the reasoning
                # between earlier tool calls.
                while first < len(answers) and questions[answers[first]] < answers[last]:
                    first += 1

    def _exceeds_max_seq_len(self, conversation: Conversation, question: int) -> bool:
        """Whether the conversation up to this question leaves no room for any later answer."""
        if conversation.messages[question]["role"] != "user":
            return False
        messages = conversation.messages[: question + 1]
        prompt = self._encode_messages(conversation, messages, is_answered=False)
        return len(prompt) > self.max_seq_len

    def _encode_from_excerpt(
        self, conversation: Conversation, question: int, previous: int, index: int
    ) -> np.ndarray | None:
        """Return what the answer at `index` appends to the `previous` answer's sequence.

        The result is `None` if the template does not simply append it.
        """
        messages = conversation.messages
        has_system_message = messages[0]["role"] == "system" and question != 0
        opening = [
            messages[i] | {"content": messages[i]["content"][-EXCERPT_CHARS:]}
            for i in ([0, question] if has_system_message else [question])
        ]
        excerpt = Conversation(opening + messages[previous : index + 1], conversation.tools[:1])
        try:
            before = self.encode_turn(excerpt, len(opening))
            after = self.encode_turn(excerpt, len(excerpt.messages) - 1)
        except MoekitError:  # The template requires more of the conversation.
            return None
        is_appended = _starts_with(after, before) and _last_answer_start(after) >= len(before)
        return after[len(before) :] if is_appended else None

    def _encode_messages(
        self, conversation: Conversation, messages: Messages, is_answered: bool
    ) -> list[int]:
        if self.chat_format:
            ending = PromptEnding.CLOSED_MESSAGE if is_answered else PromptEnding.GENERATION_PROMPT
            return self.chat_format.encode(messages, conversation.tools, ending=ending)
        text = "".join(message["content"] for message in messages)
        return self.bos_ids + self.tokenizer.encode(text)

    def _find_rewritten_answer(
        self, conversation: Conversation, messages: Messages, prompt: list[int], full_ids: list[int]
    ) -> list[int]:
        """Find the answer in `full_ids` when the text before it differs from the prompt.

        The answer begins where the conversation first differs from a copy with another answer.
        """
        other_messages = [*messages[:-1], {"role": "assistant", "content": PLACEHOLDER_ANSWER}]
        other_ids = self._encode_messages(conversation, other_messages, is_answered=True)
        num_shared = _common_prefix_length(full_ids, other_ids)
        num_shared_bytes = _common_prefix_length(
            self._to_bytes(full_ids[num_shared:]), self._to_bytes(other_ids[num_shared:])
        )
        answer = self._drop_leading_bytes(full_ids[num_shared:], num_shared_bytes)
        # If the prompt's <think> stayed open, serving would take the whole answer for reasoning.
        if self.chat_format and self.chat_format.get_reasoning_state(prompt) == "already":
            end_tag = self.chat_format.output_format.reasoning_end_tag
            if end_tag.encode() not in self._to_bytes(answer):
                answer = self.tokenizer.encode_continuation(end_tag) + answer
        return answer

    def _drop_leading_bytes(self, ids: list[int], num_bytes: int) -> list[int]:
        """Drop leading bytes. If that splits a token, the rest of its word is tokenized again."""
        pieces = [self.tokenizer.token_bytes(token) for token in ids]
        start = 0
        while num_bytes and num_bytes >= len(pieces[start]):
            num_bytes -= len(pieces[start])
            start += 1
        if not num_bytes:
            return ids[start:]
        stop = start + 1
        while stop < len(pieces) and WORD_BYTE.match(pieces[stop]):
            stop += 1
        word = b"".join(pieces[start:stop])[num_bytes:].decode(errors="replace")
        return self.tokenizer.encode_continuation(word) + ids[stop:]

    def _to_bytes(self, ids: list[int]) -> bytes:
        return b"".join(map(self.tokenizer.token_bytes, ids))


def _get_answer_indices(conversation: Conversation) -> list[int]:
    """Return the indices of the assistant's messages that are trained on."""
    return [
        index
        for index, message in enumerate(conversation.messages)
        if message["role"] == "assistant"
        and index >= max(conversation.num_prompt_messages, 1)
        and message.get("weight", 1)
        and (message["content"].strip() or "tool_calls" in message)
    ]


def _get_latest_user_indices(messages: Messages) -> list[int]:
    """For each message, return the index of the latest one from the user, or 0 if there is none."""
    indices = (i if message["role"] == "user" else 0 for i, message in enumerate(messages))
    return list(accumulate(indices, max))


def _last_answer_start(sequence: np.ndarray) -> int:
    return int(np.flatnonzero(sequence < 0).max(initial=-1)) + 1


def _starts_with(sequence: np.ndarray, prefix: np.ndarray) -> bool:
    return np.array_equal(unmask_ids(prefix), unmask_ids(sequence[: len(prefix)]))


def _is_same_turn(first: np.ndarray, second: np.ndarray) -> bool:
    has_same_ids = np.array_equal(unmask_ids(first), unmask_ids(second))
    return has_same_ids and _last_answer_start(first) == _last_answer_start(second)


def _common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))
