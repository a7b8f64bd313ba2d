"""A text's perplexity, in the rolling windows of lm-evaluation-harness."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from moekit.errors import MoekitError
from moekit.evaluation.intervals import Rate
from moekit.evaluation.scoring import Likelihoods
from moekit.llm import LLM
from moekit.text.columns import ColumnMap, Names
from moekit.text.documents import passages
from moekit.text.records import Data, DatasetReader


class Window(NamedTuple):
    document: int
    inputs: list[int]
    targets: list[int]  # for the last of the inputs


def opening_token(llm: LLM) -> int:
    """What a document's first token is predicted from."""
    tokenizer = llm.prompts.require_tokenizer()
    known = [t for t in (tokenizer.bos_id, tokenizer.eos_id, *sorted(llm.eos_ids)) if t is not None]
    if not known:
        raise MoekitError("The tokenizer has no BOS or end-of-text token. Set its eos_token.")
    return known[0]


def windows(llm: LLM, data: Data, length: int, max_tokens: int | None) -> Iterator[Window]:
    """Every token is predicted once. A document's last window reaches back to be full."""
    if not 1 <= length <= llm.context:
        raise MoekitError(f"The window is {length:,}. Give 1 to {llm.context:,} tokens.")
    last, before = None, [0]
    for document, ids in passages(data, llm.prompts.require_tokenizer(), length, max_tokens):
        llm.prompts.check_vocabulary(ids)
        before = before if document == last else [opening_token(llm)]
        yield Window(document, (before + ids[:-1])[-length:], ids)
        last, before = document, ids


def perplexity(
    llm: LLM,
    data: Data,
    *,
    window: int | None = None,
    max_tokens: int | None = None,
    against: LLM | None = None,
    columns: ColumnMap | None = None,
    ignore_columns: Names | None = None,
    advance: Callable[[int], object] = lambda _: None,
) -> dict[str, Any]:
    """With `against`, also the KL divergence of `llm` from that model, in nats."""
    window = min(llm.context, 2048) if window is None else window
    rate, tokens, size, tokenizer = Rate(), 0, 0, llm.prompts.require_tokenizer()
    pieces = windows(llm, DatasetReader.of(data, columns, ignore_columns), window, max_tokens)
    for piece, sums in _compared(llm, against, pieces) if against else _scored(llm, pieces):
        rate.add(piece.document, sums, len(piece.targets))
        tokens += len(piece.targets)
        size += sum(len(tokenizer.token_bytes(token)) for token in piece.targets)
        advance(len(piece.targets))
    (loss, *others), (interval, *_) = (each.tolist() for each in rate.estimate())
    result = {
        "window": window,
        "tokens": tokens,
        "perplexity": math.exp(min(loss, 700)),
        "loss": loss,
    }
    result |= {"loss_interval": None if math.isnan(interval) else interval}
    result |= {"bits_per_byte": loss * tokens / size / math.log(2)}
    if against:
        result |= dict(zip(("kl", "same_top_token"), others, strict=True), against=against.identity)
    return llm.identity | result


class _Scoring(Likelihoods):
    def __init__(self, window: Window) -> None:
        super().__init__(window.inputs, [window.targets])
        self.window, self.is_private = window, True


def _scored(llm: LLM, pieces: Iterator[Window]) -> Iterator[tuple[Window, np.ndarray]]:
    for done in llm.in_turn(map(_Scoring, pieces), 16):
        yield done.window, -done.log_probabilities.sum(0)


def _compared(
    llm: LLM, other: LLM, pieces: Iterator[Window]
) -> Iterator[tuple[Window, np.ndarray]]:
    texts = (
        each.prompts.require_tokenizer().encode("The same tokens, 123") for each in (llm, other)
    )
    if other.config.vocab_size != llm.config.vocab_size or len({*map(tuple, texts)}) > 1:
        raise MoekitError("The two models have different tokenizers. Compare like with like.")
    for piece in pieces:
        ours, theirs = (each.logits(piece.inputs)[-len(piece.targets) :] for each in (llm, other))
        sums, targets = np.zeros(3), torch.tensor(piece.targets)[:, None]
        for q, p, target in zip(ours.split(64), theirs.split(64), targets.split(64), strict=True):
            q, p = q.log_softmax(1), p.log_softmax(1)
            terms = -q.gather(1, target), p.exp() * (p - q), q.argmax(1) == p.argmax(1)
            sums += [term.sum().item() for term in terms]
        yield piece, sums
