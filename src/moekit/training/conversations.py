"""A conversation as training sequences, in which each answer follows the ids that serving uses.

An id that is only context is stored as its complement, `~id`, which is negative.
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
from moekit.text.parsers import THINK_END
from moekit.text.tokenizer import Tokenizer

EXCERPT_CHARACTERS = 64
FEW_ANSWERS = 4
"""Up to this many, it is quicker to encode the whole conversation for each than excerpts."""

STAND_IN = "\ue000"
"""A private-use character, with which no real answer begins."""

IN_A_WORD = re.compile(rb"[\w\x80-\xff]")


def unmask_ids(sequence: np.ndarray) -> np.ndarray:
    return np.where(sequence < 0, ~sequence, sequence)


class ConversationEncoder:
    """Without a chat format, the messages are joined as they are.

    Without `exact_prompts`, a token may span the prompt's end, as older runs need to resume.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        chat: ChatFormat | None,
        eos_ids: Collection[int],
        context: int,
        exact_prompts: bool = True,
    ) -> None:
        if not eos_ids:
            raise MoekitError("The tokenizer has no end-of-text token. Set its eos_token.")
        self.tokenizer, self.chat_format, self._ends, self.max_seq_len = (
            tokenizer,
            chat,
            eos_ids,
            context,
        )
        self._exact_prompts = exact_prompts
        self.eos_id = min(eos_ids) if tokenizer.eos_id is None else tokenizer.eos_id
        self.bos_ids = [tokenizer.bos_id or 0] if tokenizer.add_bos_token else []

    def encode(self, dialogue: Conversation) -> list[np.ndarray]:
        """Return one sequence, or a new one wherever the template rewrites earlier turns.

        Answers whose prompts are longer than the context are left out, but for the first.
        """
        sequences: list[np.ndarray] = []
        for sequence in self._turns(dialogue):
            if sequences and _begins_with(sequence, sequences[-1]):
                before = sequences.pop()
                sequence[: len(before)] = before
            sequences.append(sequence)
        return sequences

    def encode_turn(self, dialogue: Conversation, index: int) -> np.ndarray:
        """Return the prompt that the message at `index` is served with, and then that message."""
        messages = dialogue.messages[: index + 1]
        prompt = self._encode(dialogue, messages[:-1], answered=False)
        whole = self._encode(dialogue, messages, answered=True)
        shared = _common_length(prompt, whole)
        if shared == len(prompt) or not self._exact_prompts:
            prompt, answer = whole[:shared], whole[shared:]
        elif self._bytes(whole[shared:]).startswith(overhang := self._bytes(prompt[shared:])):
            answer = self._after(whole[shared:], len(overhang))  # a token spans the boundary
        else:
            answer = self._rewritten_answer(dialogue, messages, prompt, whole)
        # What a template writes after the end of the turn is never generated.
        ends = [at for at, token in enumerate(answer) if token in self._ends]
        answer = answer[: ends[-1] + 1] if ends else [*answer, self.eos_id]
        return np.concatenate([~np.array(prompt, np.int32), np.array(answer, np.int32)])

    def is_key_rendered(self, dialogue: Conversation, index: int, key: str) -> bool:
        """Whether a key of a message changes the ids, up to the answer that it is or precedes."""
        messages = dialogue.messages
        answers = (i for i in range(index, len(messages)) if messages[i]["role"] == "assistant")
        last = next(answers, len(messages) - 1)
        bare = {name: value for name, value in messages[index].items() if name != key}
        without = [*messages[:index], bare, *messages[index + 1 : last + 1]]
        answered = messages[last]["role"] == "assistant"
        ids = self._encode(dialogue, messages[: last + 1], answered)
        try:
            return self._encode(dialogue, without, answered) != ids
        except MoekitError:  # the template needs it
            return True

    def _turns(self, dialogue: Conversation) -> Iterator[np.ndarray]:
        """Yield what `turn` gives for each answer, or one sequence for a stretch of them.

        Encoding the conversation so far for every answer takes quadratic time. So each next turn
        is taken from a short excerpt, and the stretch is kept if its last turn confirms it.
        """
        answers, questions = _answer_indices(dialogue), _last_questions(dialogue.messages)
        uses_excerpts, first = len(answers) > FEW_ANSWERS, 0
        while first < len(answers):
            parts = [self.encode_turn(dialogue, answers[first])]
            length, last = len(parts[0]), first
            while uses_excerpts and last + 1 < len(answers) and length <= self.max_seq_len:
                previous, index = answers[last], answers[last + 1]
                part = self._continuation(dialogue, questions[previous], previous, index)
                if part is None:
                    break
                parts.append(part)
                length, last = length + len(part), last + 1
            stretch = np.concatenate(parts)
            if last > first and not _is_same_turn(
                stretch, self.encode_turn(dialogue, answers[last])
            ):
                uses_excerpts, stretch, last = False, parts[0], first
            is_past_context, first = _answer_start(stretch) > self.max_seq_len, last + 1
            yield stretch
            if is_past_context:
                if self._fills_context(dialogue, questions[answers[last]]):
                    return
                # The next question's prompt may be shorter, without the thoughts between calls.
                while first < len(answers) and questions[answers[first]] < answers[last]:
                    first += 1

    def _fills_context(self, dialogue: Conversation, question: int) -> bool:
        """Whether the conversation up to this question leaves no room for any later answer."""
        if dialogue.messages[question]["role"] != "user":
            return False
        prompt = self._encode(dialogue, dialogue.messages[: question + 1], answered=False)
        return len(prompt) > self.max_seq_len

    def _continuation(
        self, dialogue: Conversation, question: int, previous: int, index: int
    ) -> np.ndarray | None:
        """Return what a turn adds to the previous answer's, or None if it changes that one."""
        messages = dialogue.messages
        openers = [0] if messages[0]["role"] == "system" and question != 0 else []
        opening = [
            messages[at] | {"content": messages[at]["content"][-EXCERPT_CHARACTERS:]}
            for at in (*openers, question)
        ]
        excerpt = Conversation(opening + messages[previous : index + 1], dialogue.tools[:1])
        try:
            before = self.encode_turn(excerpt, len(opening))
            after = self.encode_turn(excerpt, len(excerpt.messages) - 1)
        except MoekitError:  # the template wants more of the conversation
            return None
        is_appended = _begins_with(after, before) and _answer_start(after) >= len(before)
        return after[len(before) :] if is_appended else None

    def _encode(self, dialogue: Conversation, messages: Messages, answered: bool) -> list[int]:
        if self.chat_format:
            ending = PromptEnding.CLOSED_MESSAGE if answered else PromptEnding.GENERATION_PROMPT
            return self.chat_format.encode(messages, dialogue.tools, ending=ending)
        return self.bos_ids + self.tokenizer.encode("".join(m["content"] for m in messages))

    def _rewritten_answer(
        self, dialogue: Conversation, messages: Messages, prompt: list[int], whole: list[int]
    ) -> list[int]:
        """Find the answer where the template writes the text before it unlike the prompt.

        It begins where the conversation parts from the same one with another answer.
        """
        stand_in = [*messages[:-1], {"role": "assistant", "content": STAND_IN}]
        other = self._encode(dialogue, stand_in, answered=True)
        shared = _common_length(whole, other)
        ours, theirs = self._bytes(whole[shared:]), self._bytes(other[shared:])
        answer = self._after(whole[shared:], _common_length(ours, theirs))
        # Serving would take the whole answer for reasoning, if the prompt's <think> stayed open.
        is_thinking = (
            self.chat_format is not None
            and self.chat_format.get_reasoning_state(prompt) == "already"
        )
        if is_thinking and THINK_END.encode() not in self._bytes(answer):
            answer = self.tokenizer.encode_continuation(THINK_END) + answer
        return answer

    def _after(self, ids: list[int], skipped_bytes: int) -> list[int]:
        """Drop leading bytes. If that cuts a token, the rest of its word is tokenized anew."""
        pieces, start = [self.tokenizer.token_bytes(token) for token in ids], 0
        while skipped_bytes and skipped_bytes >= len(pieces[start]):
            start, skipped_bytes = start + 1, skipped_bytes - len(pieces[start])
        if not skipped_bytes:
            return ids[start:]
        stop = start + 1 + sum(1 for _ in takewhile(IN_A_WORD.match, pieces[start + 1 :]))
        word = b"".join(pieces[start:stop])[skipped_bytes:].decode(errors="replace")
        return self.tokenizer.encode_continuation(word) + ids[stop:]

    def _bytes(self, ids: list[int]) -> bytes:
        return b"".join(map(self.tokenizer.token_bytes, ids))


def _answer_indices(dialogue: Conversation) -> list[int]:
    return [
        index
        for index, message in enumerate(dialogue.messages)
        if message["role"] == "assistant"
        and index >= max(dialogue.num_prompt_messages, 1)
        and message.get("weight", 1)
        and (message["content"].strip() or "tool_calls" in message)
    ]


def _last_questions(messages: Messages) -> list[int]:
    """For each message, return the index of the latest one from the user."""
    asked = (index if m["role"] == "user" else 0 for index, m in enumerate(messages))
    return list(accumulate(asked, max))


def _answer_start(sequence: np.ndarray) -> int:
    """Return where the last answer begins."""
    return int(np.flatnonzero(sequence < 0).max(initial=-1)) + 1


def _begins_with(sequence: np.ndarray, opening: np.ndarray) -> bool:
    return np.array_equal(unmask_ids(opening), unmask_ids(sequence[: len(opening)]))


def _is_same_turn(first: np.ndarray, second: np.ndarray) -> bool:
    has_same_ids = np.array_equal(unmask_ids(first), unmask_ids(second))
    return has_same_ids and _answer_start(first) == _answer_start(second)


def _common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))
