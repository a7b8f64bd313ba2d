"""Retrieving a number that is hidden in filler, after Mohtashami and Jaggi (arXiv 2305.16300)."""

import re
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from moekit.errors import MoekitError
from moekit.evaluation.scoring import generate_texts
from moekit.llm import LLM

INSTRUCTION = (
    "One important fact is hidden in the long text below. Remember it: you will be asked.\n"
)
FILLER = "The road is long. The hill is steep. The wind is cold. We walk on. Then we walk back. "
KEY = "\nThe pass key is {0}. Remember it. {0} is the pass key.\n"
QUESTION = "\nWhat is the pass key? The pass key is"
ANSWER_TOKENS = 10
LENGTHS = (1024, 2048, 4096, 8192, 16384, 32768)


def passkey(
    llm: LLM,
    *,
    lengths: Sequence[int] | None = None,
    positions: int = 5,
    trials: int = 3,
    seed: int = 0,
) -> dict[str, Any]:
    """The accuracy for each length, with the key at evenly spaced depths from first to last."""
    tokenizer, random = llm.input_processor.require_tokenizer(), np.random.default_rng(seed)
    lengths = sorted(
        set(lengths or [n for n in LENGTHS if n <= llm.max_model_len] or [llm.max_model_len])
    )
    if lengths[-1] > llm.max_model_len or positions < 1 or trials < 1:
        raise MoekitError(
            f"Give lengths of up to {llm.max_model_len:,}, and a position and a trial or more."
        )
    each = len(tokenizer.encode(FILLER * 2)) - len(tokenizer.encode(FILLER))

    def prompt(length: int, depth: float, key: int) -> list[int]:
        frame = len(tokenizer.encode_prompt(INSTRUCTION + KEY.format(key) + QUESTION))
        # Where the filler meets the rest, each of its two ends may take a token more.
        if (room := length - ANSWER_TOKENS - frame - 2) < 0:
            raise MoekitError(f"A length of {length} is too short. Give {length - room} or more.")
        before = round(room // each * depth)
        parts = FILLER * before, KEY.format(key), FILLER * (room // each - before)
        return tokenizer.encode_prompt(INSTRUCTION + "".join(parts) + QUESTION)

    depths = np.linspace(0, 1, positions).tolist() if positions > 1 else [0.5]
    keys = random.integers(1, 50001, (len(lengths), positions, trials))
    # Late keys come first: their filler is then in the cache for all the others.
    cells = sorted(product(*map(range, keys.shape)), reverse=True)
    prompts = [
        prompt(lengths[row], depths[column], keys[row, column, n]) for row, column, n in cells
    ]
    found = np.zeros(keys.shape, bool)
    texts = generate_texts(
        llm, [(ids, {"max_tokens": ANSWER_TOKENS}) for ids in prompts], max_concurrency=1
    )
    for cell, text in zip(cells, texts, strict=True):
        found[cell] = re.findall(r"\d+", text)[:1] == [str(keys[cell])]
    grid = {"lengths": lengths, "depths": depths, "trials": trials, "grid": found.mean(2).tolist()}
    return llm.model_info | {"accuracy": float(found.mean())} | grid
