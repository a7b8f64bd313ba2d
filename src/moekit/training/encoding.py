"""Records as token ids, marked for which of them are to be learned.

An id that is only context is stored as its complement, `~id`, which is negative.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import takewhile

import numpy as np

from moekit.errors import MoekitError
from moekit.text import layouts
from moekit.text.chat import ChatFormat, Ending
from moekit.text.layouts import Dialogue
from moekit.text.records import Record
from moekit.text.tokenizer import Tokenizer

Example = list[np.ndarray]
"""The sequences that stay together: a conversation's, or a pair's chosen and then rejected."""

PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{{ 'Assistant: ' + m.content + eos_token }}{% else %}"
    "{{ m.role | capitalize + ': ' + m.content + '\n\n' }}{% endif %}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
"""For a model that has none yet."""


def unmarked(sequence: np.ndarray) -> np.ndarray:
    return np.where(sequence < 0, ~sequence, sequence)


class Encoder:
    """`notes` counts the records that were skipped or changed, by what happened to them."""

    def __init__(
        self, tokenizer: Tokenizer, chat: ChatFormat | None, eos_ids: Collection[int], context: int
    ) -> None:
        if not eos_ids:
            raise MoekitError("The tokenizer has no end-of-text token. Set its eos_token.")
        self._tokenizer, self._chat, self._ends, self.context = tokenizer, chat, eos_ids, context
        self._eos = min(eos_ids) if tokenizer.eos_id is None else tokenizer.eos_id
        self._bos = [tokenizer.bos_id or 0] * tokenizer.adds_bos
        self.notes: Counter[str] = Counter()

    def text(self, record: Record) -> np.ndarray:
        """Threads may share this method."""
        text, tokenizer = layouts.running_text(record.fields), self._tokenizer
        if record.opens and record.closes and not text.strip():
            return np.empty(0, np.int32)
        ids = self._bos + tokenizer.encode(text) if record.opens else tokenizer.encode_within(text)
        return np.array(ids + [self._eos] * record.closes, np.int32)

    def answers(self, record: Record) -> Iterator[tuple[str, Example]]:
        """Examples, each with the opening that decides on which side of a split it lies."""
        if dialogue := layouts.dialogue_of(record.fields):
            if self._has_prompt(dialogue) and (example := self._fitted(self._sequences(dialogue))):
                yield dialogue.opening, example
        elif "role" in record.fields:
            raise MoekitError(
                "It is a single message. Put each conversation's in a messages field."
            )
        elif (text := layouts.text_of(record.fields)) is not None:
            ids = self.text(record)
            self.notes["skipped as empty"] += not len(ids)
            for start in range(0, len(ids) - 1, self.context):
                yield text, [ids[start : start + self.context + 1]]
        else:
            raise layouts.unknown(record.fields, "messages, or a prompt and a completion")

    def pair(self, record: Record) -> Iterator[tuple[str, Example]]:
        chosen, rejected = layouts.preference_of(record.fields)
        if chosen == rejected:
            self.notes["skipped as both sides are the same"] += 1
            return
        if not self._has_prompt(chosen):
            return
        sides = [self._sequences(side)[-1:] for side in (chosen, rejected)]
        if example := self._fitted(sides[0] + sides[1] if all(sides) else [], least=2):
            yield chosen.opening, example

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
        """Each answer follows just the prompt that it would be served with.

        That is one sequence, unless the template rewrites earlier turns.
        """
        uses_tools = dialogue.tools or any("tool_calls" in m for m in dialogue.messages)
        if uses_tools and not (self._chat and self._chat.call_format):
            self.notes["with tools written as plain text, as the model has no format for them"] += 1
            dialogue = layouts.without_tools(dialogue)
        sequences: Example = []
        for index, message in enumerate(dialogue.messages):
            says_something = message["content"].strip() or "tool_calls" in message
            is_wanted = (
                index >= max(dialogue.given, 1) and message.get("weight", 1) and says_something
            )
            if message["role"] == "assistant" and is_wanted:
                sequence = self._turn(dialogue, index)
                before = sequences[-1] if sequences else sequence[:0]
                if sequences and np.array_equal(
                    unmarked(before), unmarked(sequence[: len(before)])
                ):
                    sequence[: len(before)] = sequences.pop()
                sequences.append(sequence)
        return sequences

    def _turn(self, dialogue: Dialogue, index: int) -> np.ndarray:
        messages = dialogue.messages[: index + 1]
        if self._chat:
            prompt = self._chat.encode(messages[:-1], dialogue.tools)
            whole = self._chat.encode(messages, dialogue.tools, ending=Ending.CLOSED_MESSAGE)
        else:
            *texts, answer = (message["content"] for message in messages)
            prompt = self._bos + self._tokenizer.encode("".join(texts))
            whole = self._bos + self._tokenizer.encode("".join(texts) + answer)
        given = sum(takewhile(bool, map(int.__eq__, prompt, whole)))
        # What a template writes after the end of the turn is never generated.
        ends = [at for at in range(given, len(whole)) if whole[at] in self._ends]
        sequence = np.array(whole[: ends[-1] + 1] if ends else [*whole, self._eos], np.int32)
        sequence[:given] = ~sequence[:given]
        return sequence
