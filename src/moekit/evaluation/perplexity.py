"""A text's perplexity, in the rolling windows of lm-evaluation-harness."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from moekit.data.columns import ColumnMap, ColumnNames
from moekit.data.reader import DatasetLike, DatasetReader
from moekit.data.token_chunks import iter_token_chunks
from moekit.errors import MoekitError
from moekit.evaluation.intervals import RateEstimator
from moekit.evaluation.scoring import LogLikelihoodRequest
from moekit.llm import LLM


class RollingWindow(NamedTuple):
    document: int
    inputs: list[int]
    targets: list[int]  # for the last of the inputs


def get_prefix_token_id(llm: LLM) -> int:
    """What a document's first token is predicted from."""
    tokenizer = llm.input_processor.require_tokenizer()
    known = [t for t in (tokenizer.bos_id, tokenizer.eos_id, *sorted(llm.eos_ids)) if t is not None]
    if not known:
        raise MoekitError("The tokenizer has no BOS or end-of-text token. Set its eos_token.")
    return known[0]


def windows(
    llm: LLM, data: DatasetLike, length: int, max_tokens: int | None
) -> Iterator[RollingWindow]:
    """Every token is predicted once. A document's last window reaches back to be full."""
    if not 1 <= length <= llm.max_model_len:
        raise MoekitError(f"The window is {length:,}. Give 1 to {llm.max_model_len:,} tokens.")
    last, before = None, [0]
    for document, ids in iter_token_chunks(
        data, llm.input_processor.require_tokenizer(), length, max_tokens
    ):
        llm.input_processor.validate_token_ids(ids)
        before = before if document == last else [get_prefix_token_id(llm)]
        yield RollingWindow(document, (before + ids[:-1])[-length:], ids)
        last, before = document, ids


def perplexity(
    llm: LLM,
    data: DatasetLike,
    *,
    window: int | None = None,
    max_tokens: int | None = None,
    against: LLM | None = None,
    columns: ColumnMap | None = None,
    ignore_columns: ColumnNames | None = None,
    advance: Callable[[int], object] = lambda _: None,
) -> dict[str, Any]:
    """With `against`, also the KL divergence of `llm` from that model, in nats."""
    window = min(llm.max_model_len, 2048) if window is None else window
    rate, tokens, size, tokenizer = RateEstimator(), 0, 0, llm.input_processor.require_tokenizer()
    pieces = windows(
        llm, DatasetReader.from_data(data, columns, ignore_columns), window, max_tokens
    )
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
        result |= dict(
            zip(("kl", "same_top_token"), others, strict=True), against=against.model_info
        )
    return llm.model_info | result


class _WindowRequest(LogLikelihoodRequest):
    def __init__(self, window: RollingWindow) -> None:
        super().__init__(window.inputs, [window.targets])
        self.window, self.skip_prefix_cache = window, True


def _scored(
    llm: LLM, pieces: Iterator[RollingWindow]
) -> Iterator[tuple[RollingWindow, np.ndarray]]:
    for done in llm.run_requests(map(_WindowRequest, pieces), 16):
        yield done.window, -done.target_logprobs.sum(0)


def _compared(
    llm: LLM, other: LLM, pieces: Iterator[RollingWindow]
) -> Iterator[tuple[RollingWindow, np.ndarray]]:
    texts = (
        each.input_processor.require_tokenizer().encode("The same tokens, 123")
        for each in (llm, other)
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
